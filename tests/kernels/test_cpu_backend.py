"""Threads, processes, the disk cache, and CPUs other than this one."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracles import random_pattern

import sparsegnn
from sparsegnn import ops
from sparsegnn.kernels import backend_named
from sparsegnn.kernels.cpu import value_cache
from sparsegnn.kernels.cpu.runtime import threads
from sparsegnn.kernels.cpu.templates import rows


@pytest.fixture
def thread_count():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def work():
    """Results and gradients of several operators, on a graph with hubs."""
    pattern = random_pattern(300, 300, 400_000)
    assert rows.plan(pattern.structure).hubs is not None
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(300, 3, 5), (3, 5), (400_000, 3)]]
    x, att, values = inputs

    def compute():
        outs = [ops.spmm(pattern, values, x), ops.gatv2_attention(pattern, x, x, att)]
        return [t.detach().numpy().tobytes() for t in (*outs, *torch.autograd.grad(outs, inputs, outs))]

    return compute


@pytest.mark.parametrize("pool", ["OpenMP", "portable"])
def test_the_same_bits_at_any_thread_count(work, thread_count, monkeypatch, pool):
    if pool == "portable":
        monkeypatch.setattr(threads, "_openmp", None)
    thread_count(1)
    expected = work()
    for count in 2, 5:
        thread_count(count)
        assert work() == expected


def test_several_python_threads(work):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: work(), range(8))) == [work()] * 8


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_forked_child_of_a_threaded_parent(thread_count):
    thread_count(2)
    pattern, x = random_pattern(3000, 3000, 15_000), torch.randn(3000, 64)
    expected = ops.spmm(pattern, None, x).numpy()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(int((ops.spmm(pattern, None, x).numpy() != expected).any())), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_backward_runs_on_the_backend_of_forward(monkeypatch):
    pattern, x = random_pattern(4, 5, 9), torch.randn(5, 2, requires_grad=True)
    with sparsegnn.use_backend("reference"):
        out = ops.spmm(pattern, None, x)
    monkeypatch.setattr(backend_named("cpu", x.device), "spmm", None)
    out.sum().backward()
    assert x.grad[:, 0].tolist() == pattern.col.bincount(minlength=5).tolist()
    with pytest.raises(ValueError, match="unknown backend 'gpu'"), sparsegnn.use_backend("gpu"):
        pass


def test_a_pattern_can_be_built_where_the_chosen_backend_cannot_run(monkeypatch):
    monkeypatch.setattr(type(backend_named("reference", torch.device("cpu"))), "accepts", lambda *_: False)
    backend_named.cache_clear()
    with sparsegnn.use_backend("reference"):
        pattern = random_pattern(4, 5, 9)
        with pytest.raises(ValueError, match="cannot run on tensors on cpu"):
            ops.spmm(pattern, None, torch.ones(5, 2))


def test_a_large_result_owns_its_storage():
    out = ops.spmm(random_pattern(200_000, 5, 9), None, torch.ones(5, 7))
    assert out._base is None and out.untyped_storage().resizable()


SCRIPT = """
import sys, torch, sparsegnn
from sparsegnn import ops
from sparsegnn.kernels.cpu.runtime import compiler
pattern = sparsegnn.Pattern(torch.randint(9, (50,)), torch.randint(9, (50,)), (9, 9))
for name in sys.argv[1:]:
    dtype, heads, width = name.split(",")
    x = torch.randn(9, int(heads), int(width)).to(getattr(torch, dtype)).requires_grad_()
    results = []
    for backend in "cpu", "reference":
        torch.manual_seed(0)
        with sparsegnn.use_backend(backend):
            out = ops.spmm(pattern, None, x)
            if heads != "1":
                out = ops.dot_attention(pattern, x, x, x, dropout=0.3) + out
        results.append([out, *torch.autograd.grad(out, x, x)])
    for got, wanted in zip(*results):
        assert (got - wanted).norm() <= (1e-5 if dtype == "float32" else 2e-2) * wanted.norm()
print(compiler.counts["compiled"])
"""


def start(*shapes, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", SCRIPT, *shapes], env=os.environ | environment, stdout=subprocess.PIPE
    )


def compiled_kernels(process):
    output = process.communicate()[0]
    assert process.returncode == 0
    return int(output)


def test_processes_share_an_empty_cache_and_the_next_compiles_nothing(tmp_path):
    shapes = [f"float32,1,{width}" for width in (3, 20, 33)]
    processes = [start(*shapes[i:], *shapes[:i], NUMBA_CACHE_DIR=str(tmp_path)) for i in range(3)]
    assert sum(map(compiled_kernels, processes)) > 0
    assert compiled_kernels(start(*shapes, NUMBA_CACHE_DIR=str(tmp_path))) == 0


def test_with_nowhere_to_cache(tmp_path):
    (tmp_path / "file").touch()
    assert compiled_kernels(start("float32,1,3", NUMBA_CACHE_DIR=str(tmp_path / "file" / "cache"))) > 0


def test_a_cpu_with_only_the_baseline_instructions(tmp_path):
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert compiled_kernels(start("float32,3,7", "bfloat16,1,70", **generic)) > 0


def test_constant_values_are_reordered_once_and_never_stale():
    pattern, x = random_pattern(300, 300, 600_000), torch.randn(300, 7)
    values = torch.rand(pattern.nnz)
    for _ in range(2):
        expected = ops.spmm(pattern, values.clone(), x)
        assert all(torch.equal(ops.spmm(pattern, values, x), expected) for _ in range(30))
        assert value_cache.in_csr_order(pattern.structure, values) is not None
        values.numpy()[-1] += 1
        assert torch.equal(ops.spmm(pattern, values, x), ops.spmm(pattern, values.clone(), x))
    del values
    assert not pattern.structure.derived("constant values", None)
