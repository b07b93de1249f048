"""The one path from source to machine code, and its files."""

import errno
import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import llvmlite.binding
import numba
import pytest
import torch
from numba.core.compiler_lock import global_compiler_lock

import sparsegnn
from sparsegnn.kernels import forking
from sparsegnn.kernels.cpu.runtime import compiler, disk_cache
from sparsegnn.kernels.cpu.runtime.abi import Pointer
from sparsegnn.kernels.cpu.runtime.kernel import Kernel
from sparsegnn.kernels.cpu.runtime.threads import Grid
from sparsegnn.pattern.budget import ledger


def generated(source):
    namespace = {"Pointer": Pointer}
    exec(source, namespace)
    return namespace["kernel"]


def fill(number, dtype=torch.int64):
    """Run a kernel whose source has no file, as a new process would."""
    kernel = Kernel(generated, f"def kernel(block, first, last, out: Pointer):\n    out[0] = {number}")
    for key in [key for key in compiler._addresses if key.startswith("generated")]:
        del compiler._addresses[key]
    out = torch.zeros(1, dtype=dtype)
    kernel.launch(Grid(1), out=out)
    return out.item()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    fill(0)  # whatever a first launch builds goes to the usual place
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "counts", Counter())
    yield tmp_path / "sparsegnn"
    monkeypatch.undo()
    numba.config.reload_config()


def test_each_source_and_signature_has_its_own_entry(folder):
    for _ in range(2):
        assert [fill(7), fill(8), fill(7, torch.float32)] == [7, 8, 7]
    assert compiler.counts == {"compiled": 3, "loaded": 3} and len(list(folder.iterdir())) == 3


DAMAGE = {
    "emptied": lambda content, other: b"",
    "cut": lambda content, other: content[: len(content) // 2],
    "zeroed": lambda content, other: content[:300] + bytes(512) + content[812:],
    "another kernel's": lambda content, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_compiled_again_and_replaced(folder, damage):
    fill(7)
    (path,) = folder.iterdir()
    fill(8)
    (other,) = set(folder.iterdir()) - {path}
    path.write_bytes(DAMAGE[damage](path.read_bytes(), other.read_bytes()))
    assert fill(7) == 7 and compiler.counts == {"compiled": 3}
    assert fill(7) == 7 and compiler.counts == {"compiled": 3, "loaded": 1}


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failed_write_leaves_nothing_behind(folder, monkeypatch, code):
    def write_half(path, content, write=Path.write_bytes):
        write(path, content[: len(content) // 2])
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert [fill(7), fill(7)] == [7, 7]
    assert compiler.counts == {"compiled": 2} and not list(folder.iterdir())


def test_the_next_folder_serves_when_one_cannot_be_written(folder, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(disk_cache, "_folders", lambda: [tmp_path / "file" / "cache", folder])
    assert [fill(7), fill(7)] == [7, 7] and compiler.counts == {"compiled": 1, "loaded": 1}


@pytest.mark.parametrize("what", ["CPU name", "CPU features", "Python", "Numba", "llvmlite"])
def test_code_for_another_machine_is_not_loaded(folder, monkeypatch, what):
    fill(7)
    codegen = compiler.cpu_target.target_context.codegen()
    triple, name, features = codegen.magic_tuple()
    changes = {
        "CPU name": (codegen, "magic_tuple", lambda: (triple, "another", features)),
        "CPU features": (codegen, "magic_tuple", lambda: (triple, name, features + ",+another")),
        "Python": (sys, "version", sys.version + " another"),
        "Numba": (numba, "__version__", "another"),
        "llvmlite": (llvmlite, "__version__", "another"),
    }
    monkeypatch.setattr(*changes[what])
    assert fill(7) == 7 and compiler.counts == {"compiled": 2}


def test_idle_entries_and_those_beyond_the_limit_are_removed(folder, monkeypatch):
    def entry(name, days, size=1):
        (folder / name).write_bytes(bytes(size))
        os.utime(folder / name, (time.time() - days * 86400,) * 2)

    fill(7)
    (used,) = folder.iterdir()
    os.utime(used, (0, 0))
    fill(7)
    entry("idle.kernel", 31)
    entry("recent.kernel", 1)
    entry("not ours", 99)
    disk_cache._prune.cache_clear()
    disk_cache.write("new", b"code")
    assert {path.name for path in folder.iterdir()} == {used.name, "recent.kernel", "not ours", "new.kernel"}

    monkeypatch.setattr(disk_cache, "MAX_BYTES", 100_000)
    entry("large.kernel", 2, 100_000)
    disk_cache._prune.cache_clear()
    disk_cache.write("new", b"code")
    assert {path.name for path in folder.iterdir()} == {used.name, "recent.kernel", "not ours", "new.kernel"}


DROPOUT = """
import torch
from sparsegnn.kernels import dropout, host_backend
x = torch.ones(50, 16)
assert torch.equal(host_backend().dropout(x, 5, 0.5), dropout.factors(torch.tensor(5), 0.5, x))
"""


def test_an_edit_to_the_dropout_hash_reaches_the_kernels(tmp_path):
    package = Path(sparsegnn.__file__).parent
    shutil.copytree(package, tmp_path / "sparsegnn", ignore=shutil.ignore_patterns("__pycache__"))
    source, cache = tmp_path / "sparsegnn/kernels/dropout.py", tmp_path / "cache"
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(cache)}
    entries = []
    for step in "0x9E3779B9", "0x12345679 + 2":
        source.write_text(source.read_text().replace("0x9E3779B9", step))
        subprocess.run([sys.executable, "-c", DROPOUT], env=environment, cwd=tmp_path, check=True)
        entries.append(len(list(cache.rglob("*.kernel"))))
    assert entries[1] == 2 * entries[0] > 0


needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def exit_codes(*jobs):
    children = [multiprocessing.get_context("fork").Process(target=job, daemon=True) for job in jobs]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
    return [child.exitcode for child in children]


@needs_fork
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_processes_write_the_same_and_different_entries_at_once(folder):
    def job(dtypes):
        return lambda: sys.exit([fill(7, dtype) for dtype in dtypes] != [7, 7])

    dtypes = [torch.int32, torch.float32]
    assert exit_codes(job(dtypes), job(dtypes[::-1]), job(dtypes)) == [0, 0, 0]
    assert [fill(7, dtype) for dtype in dtypes] == [7, 7]
    assert compiler.counts == {"loaded": 2} and len(list(folder.iterdir())) == 2


LOCKS = {
    "import": forking.loading,
    "Numba": global_compiler_lock,
    "LLVM": llvmlite.binding.ffi.lib._lock,
    "pattern cache": ledger.lock,
}


@needs_fork
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
@pytest.mark.parametrize("lock", LOCKS)
def test_a_fork_while_another_thread_holds_a_lock(folder, lock):
    held = threading.Event()

    def hold():
        with LOCKS[lock]:
            held.set()
            time.sleep(0.2)

    def job():
        sparsegnn.kernels.backend_named.cache_clear()
        pattern = sparsegnn.Pattern.from_edge_index(torch.tensor([[0], [1]]), 2)
        sys.exit(fill(7) != 7 or pattern.nnz != 1)

    thread = threading.Thread(target=hold)
    thread.start()
    held.wait()
    assert exit_codes(job) == [0]
    thread.join()
    assert fill(8) == 8


@needs_fork
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_fork_while_another_thread_compiles(folder):
    compiling, results = threading.Event(), []

    def slow():
        if global_compiler_lock.is_locked():
            compiling.set()
            time.sleep(0.2)
        return generated("def kernel(block, first, last, out: Pointer):\n    out[0] = 9")

    def run():
        out = torch.zeros(1, dtype=torch.int64)
        Kernel(slow).launch(Grid(1), out=out)
        results.append(out.item())

    thread = threading.Thread(target=run)
    thread.start()
    assert compiling.wait(60)
    assert exit_codes(lambda: sys.exit(fill(7) != 7)) == [0]
    thread.join()
    assert results == [9]
