"""Several kernels in one launch, and the sorting that is built on that."""

import pytest
import scipy.sparse
import torch
from oracles import random_entries

from sparsegnn import Pattern, ops
from sparsegnn.kernels.cpu import sorting
from sparsegnn.kernels.cpu.runtime import threads
from sparsegnn.kernels.cpu.runtime.abi import Floats
from sparsegnn.kernels.cpu.runtime.chain import Chain, Scratch, stage
from sparsegnn.kernels.cpu.runtime.kernel import kernel_factory
from sparsegnn.kernels.cpu.runtime.threads import Grid


@kernel_factory
def scale():
    def kernel(block, first, last, out: Floats, x: Floats, width: int, factor: float):
        for i in range(first * width, last * width):
            out[i] = x[i] * factor

    return kernel


def two_steps(width):
    halved = Scratch("halved", width)
    return Chain(
        stage(scale(), out=halved, x="x", width=width, factor=0.5),
        stage(scale(), out="out", x=halved, width=width, factor="factor"),
        stage(scale(), out="copy", x="out", width=width, factor=1),
    )


@pytest.mark.parametrize("width", [3, 3000], ids=["whole_runs", "shortened_runs"])
def test_stages_share_scratch_rows_and_are_skipped_without_their_arguments(width):
    chain, x = two_steps(width), torch.randn(401, width)
    for names in ["out"], ["out", "halved"], ["out", "copy"], ["out"]:
        results = {name: torch.zeros_like(x) for name in names}
        chain.launch(Grid(401, blocks=3), x=x, factor=6.0, **results)
        for name, result in results.items():
            assert torch.equal(result, x / 2 if name == "halved" else x / 2 * 6)


def test_a_wrong_stage_or_launch_is_an_error():
    with pytest.raises(TypeError, match=r"takes .*'factor'.* got"):
        stage(scale(), out="out", x="x", width=1, fatcor=2.0)
    with pytest.raises(TypeError, match="'x' takes Floats, got torch\\.int64"):
        two_steps(1).launch(Grid(2), x=torch.arange(2))
    with pytest.raises(ValueError, match="too wide"):
        two_steps(1 << 14).launch(Grid(0))


def test_a_small_graph_is_checked_copied_and_sorted_both_ways_in_one_launch(monkeypatch):
    launches, entry_point = [], threads._entry_point()
    monkeypatch.setattr(threads, "_entry_point", lambda: launches.append(1) or entry_point)
    row, col = random_entries(9, 13, 200)
    pattern = Pattern(row, col, (9, 13))
    assert len(launches) == 1
    dense = torch.zeros(9, 13).index_put((row, col), torch.ones(200), accumulate=True)
    assert torch.equal(ops.spmm(pattern, None, torch.eye(13)), dense)
    assert torch.equal(ops.spmm(pattern.T, None, torch.eye(9)), dense.T)
    assert len(launches) == 3


@pytest.mark.parametrize("nnz", [50, 20_000])
def test_the_copy_finds_whether_entries_are_coalesced(nnz):
    keys = torch.randperm(300 * 300)[:nnz].sort().values
    assert Pattern(keys // 300, keys % 300, (300, 300)).structure.memo.is_coalesced is True
    for place in 1, nnz // 3, nnz - 1:  # the second is where two blocks meet
        repeated = keys.index_put((torch.tensor(place),), keys[place - 1])
        assert Pattern(repeated // 300, repeated % 300, (300, 300)).structure.memo.is_coalesced is False


@pytest.mark.parametrize("order", ["random", "grouped", "grouped_in_each_part"])
def test_a_sort_in_parts_is_the_stable_one(monkeypatch, order):
    monkeypatch.setattr(sorting, "_LEAST_PART", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    row, col = random_entries(50, 70, 9000)
    if order != "random":
        row = row.view(1 if order == "grouped" else 3, -1).sort().values.flatten()
    indptr, indices, moved = Pattern(row, col, (50, 70)).structure.csr
    expected = scipy.sparse.csr_array(([1] * 9000, (row, range(9000))), shape=(50, 9000))
    assert indptr.tolist() == expected.indptr.tolist() and torch.equal(indices.long(), col[expected.indices])
    assert moved is None if order == "grouped" else moved.tolist() == expected.indices.tolist()
