"""The Triton backend's own parts. The operator suite checks its numbers."""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from oracles import random_pattern

from sparsegnn import Pattern
from sparsegnn.kernels import reference
from sparsegnn.pattern import Structure

pytest.importorskip("triton")

import triton
import triton.language as tl

from sparsegnn.kernels.cuda import BACKEND, indices, launchers, probe
from sparsegnn.kernels.cuda.pairs import _normalize
from sparsegnn.kernels.cuda.tiles import FLAT, MAX_WALKERS, tile_for
from sparsegnn.kernels.cuda.work import SHORTEST_CUT, work_of

triton_only = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@triton_only
@pytest.mark.parametrize(
    "lengths",
    [
        [0, 0, 0],
        [SHORTEST_CUT] * 9,
        [SHORTEST_CUT + 1] * 300,
        [0, 20_000, 1, 0],
        list(range(200)),
        [1] * 9000 + [500],
        [SHORTEST_CUT, 0, 2 * SHORTEST_CUT, SHORTEST_CUT - 1, 2 * SHORTEST_CUT + 1, 0, 1089, 1090, 0],
    ],
    ids=["empty", "no_hubs", "most_hubs", "star", "every_length", "many_windows", "borders"],
)
def test_work_lists_cover_each_row_once(backend, lengths):
    row = torch.repeat_interleave(torch.tensor(lengths)).to(backend.device)
    structure = Pattern(row, torch.zeros_like(row), (len(lengths), 1)).structure
    work, indptr = work_of(structure), structure.csr.indptr.tolist()
    assert len(work.segments) % MAX_WALKERS == 0 and (work.segments[work.size :, 0] == -1).all()

    reached, slots = dict(enumerate(indptr[:-1])), {}
    for row, start, length, slot in sorted(work.segments.tolist()):
        if row < 0:
            assert (length, slot) == (0, -1)
            continue
        assert start == reached[row] and length <= max(SHORTEST_CUT, lengths[row] ** 0.5)
        reached[row] += length
        slots.setdefault(row, []).append(slot)
    assert list(reached.values()) == indptr[1:] and len(slots) == len(lengths)

    hubs = [] if work.hubs is None else work.hubs.segments[: work.hubs.size].tolist()
    merged = {row: list(range(first, first + count)) for row, first, count, _ in hubs if row >= 0}
    assert merged == {row: used for row, used in slots.items() if used != [-1]}
    used = [slot for run in merged.values() for slot in run]
    assert len(set(used)) == len(used) and all(0 <= slot < work.slots for slot in used)


@triton_only
@pytest.mark.parametrize(("nnz", "dtype"), [(0, torch.int64), (1, torch.int32), (1300, torch.int64)])
def test_indices_are_copied_compared_and_compressed_as_in_plain_torch(backend, monkeypatch, nnz, dtype):
    monkeypatch.setattr(indices, "_MOST_COUNTS", 2)  # so that programs take turns
    shape, plain = (600, 7), reference.BACKEND
    row, col = torch.randint(7, (nnz, 2), dtype=dtype, device=backend.device).T
    row = row * row
    *copies, loops = BACKEND.copy_indices(row, col, shape)[:3]
    *expected, expected_loops = plain.copy_indices(row, col, shape)[:3]
    assert loops == expected_loops and all(map(torch.equal, copies, expected))
    entries = Structure.of(*copies, shape)
    assert all(map(torch.equal, BACKEND.compress(entries), plain.compress(entries)))
    assert BACKEND.same_indices(entries, row, col)
    for index, size in zip((row, col), shape, strict=True) if nnz else ():
        kept = int(index[-1])
        for wrong in [-1, size, kept + 2**32][: 3 if dtype is torch.int64 else 2]:
            index[-1] = wrong
            assert BACKEND.copy_indices(row, col, shape) is None and not BACKEND.same_indices(
                entries, row, col
            )
        index[-1] = kept


@triton_only
@pytest.mark.parametrize("addend", [(3, 5), (6, 3, 5)], ids=["bias", "whole"])
def test_scales_and_addend_count_once_in_a_hub(backend, addend):
    entries = random_pattern(6, 5, 300, backend.device).structure
    values, x, grad, row_scale, col_scale, addend = (
        torch.randn(shape, dtype=torch.float64, device=backend.device)
        for shape in [(300, 3), (5, 3, 5), (6, 3, 5), (6,), (5,), addend]
    )
    for kernel, operands in [
        ("spmm", (values, x, row_scale, col_scale, addend)),
        ("sddmm", (grad, x, row_scale, col_scale)),
        ("spmm_backward", (values, x, grad, row_scale, col_scale)),
    ]:
        ours, theirs = (
            getattr(source, kernel)(entries, *operands) for source in (BACKEND, reference.BACKEND)
        )
        torch.testing.assert_close(ours, theirs)


@triton_only
def test_the_trial_kernel(backend):
    assert probe.launch_trial(backend.device).item() == 2


def test_a_launch_names_all_of_the_kernel_s_parameters():
    tile, x = tile_for("entries", 1, 1, 4), torch.ones(1, 1)
    with pytest.raises(TypeError, match=r"_normalize.*'stat'"):
        _normalize(tile, 1, rows=x, nnz=1, out=x, scores=x, stat=x)


def test_a_launch_is_replayed_only_where_triton_would_pick_the_same_kernel(monkeypatch):
    dispatched, replayed = [], []

    class OnGpu(torch.Tensor):
        is_cuda = True

        def get_device(self):
            return 0

    class Kernel:
        def __getitem__(self, grid):
            return self.run

        def run(self, *arguments, **options):
            dispatched.append(arguments)
            return SimpleNamespace(
                run=lambda *given: replayed.append(given),
                function=len(dispatched),
                packed_metadata="metadata",
            )

    def function(x, y, size, stride, scale: tl.float64, MODE: tl.constexpr, T: tl.constexpr): ...

    monkeypatch.setattr(triton, "jit", lambda function, do_not_specialize: Kernel())
    monkeypatch.setattr(torch.cuda, "device_of", nullcontext)
    for name, value in {
        "INTERPRETED": False,
        "current_gpu": lambda: 0,
        "stream_handle": lambda _: 77,
    }.items():
        monkeypatch.setattr(launchers, name, value)
    launch, x = (
        launchers.launcher(function, sizes=["size"], strides=["stride"]),
        torch.ones(9).as_subclass(OnGpu),
    )
    usual = {"x": x, "y": None, "size": 1, "stride": 3, "scale": 0.5, "MODE": "sum"}
    changes = [
        {}, {"y": x}, {"y": x[1:]}, {"x": x[1:]}, {"x": x.double()}, {"size": 2**31},
        {"stride": 1}, {"stride": 16}, {"stride": 2**31 + 1}, {"MODE": "max"},
    ]  # fmt: skip
    for change in 2 * changes:
        launch(FLAT, 1, **usual | change)
    assert [given[4] for given in replayed] == list(range(1, len(changes) + 1))
    launch(FLAT, FLAT.walkers + 1, **usual | {"x": x[4:], "size": 16, "stride": 5, "scale": 2.0})
    head, arguments = (2, 1, 1, 77, 1, "metadata", None, None, None), (None, 16, 5, 2.0, "sum", FLAT)
    assert replayed[-1] == (*head, x[4:].data_ptr(), *arguments) and len(dispatched) == len(changes)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests compile them for this GPU")
@pytest.mark.parametrize("capability", [pytest.param(80, marks=pytest.mark.exhaustive), 90])
def test_triton_kernels_compile(capability):
    script = Path(__file__).with_name("compile_triton.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, script, str(capability)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "triton/" not in done.stderr, done.stderr  # nor any warning from it
    assert set(done.stdout.split()) == {
        "_reduce_rows", "_reduce_pairs", "_normalize", "_attend", "_by_rows", "_by_columns", "_store",
        "_merge", "_cut_rows", "_copy", "_compare", "_compress", "_head_dots", "_head_dots_backward",
    }  # fmt: skip
