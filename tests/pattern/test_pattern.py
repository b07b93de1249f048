import copy
import gc
import pickle
import weakref

import pytest
import scipy.sparse
import torch
from oracles import random_entries

from sparsegnn import Pattern, ops


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_order_duplicates_and_compression(backend, dtype):
    row, col = random_entries(9, 13, 200)
    pattern = Pattern(row.to(backend.device, dtype), col.to(backend.device, dtype), (9, 13))
    assert (pattern.shape, pattern.T.shape, pattern.nnz) == ((9, 13), (13, 9), 200)
    for side, first, second in (pattern, row, col), (pattern.T, col, row):
        assert side.row.tolist() == first.tolist() and side.col.tolist() == second.tolist()
        expected = scipy.sparse.csr_array(([1] * 200, (first, range(200))), shape=(side.shape[0], 200))
        indptr, indices, order = side.structure.csr
        assert indptr.tolist() == expected.indptr.tolist() and order.tolist() == expected.indices.tolist()
        assert indices.tolist() == second[expected.indices].tolist()


def test_nothing_that_a_user_holds_reaches_a_kernel():
    row, col = torch.tensor([0, 1], dtype=torch.int32), torch.tensor([1, 0], dtype=torch.int32)
    pattern = Pattern(row, col, (2, 2))
    for index in row, col, pattern.row, pattern.col:
        index += 10**6
    assert ops.spmm(pattern, None, torch.tensor([[1.0], [2.0]])).tolist() == [[2], [1]]


@pytest.mark.parametrize("how", ["in place", "numpy", "data", "dlpack", "inference"])
def test_the_cache_is_never_stale(how):
    with torch.inference_mode(how == "inference"):
        edge_index = torch.randint(50, (2, 100_000))
        first = Pattern.from_edge_index(edge_index, 51)
        assert Pattern.from_edge_index(edge_index, 51).structure.memo is first.structure.memo
        views = {
            "numpy": edge_index.numpy,
            "data": lambda: edge_index.data,
            "dlpack": lambda: torch.from_dlpack(edge_index),
        }
        view = views.get(how, lambda: edge_index)()
        view[1, -1] = 50
        assert Pattern.from_edge_index(edge_index, 51).row[-1] == 50 != first.row[-1]
        view[0, 0] += 2**32  # which int32 would not notice
        with pytest.raises(IndexError, match="entry 0 has column"):
            Pattern.from_edge_index(edge_index, 51)


def test_an_entry_dies_with_its_tensor_without_the_collector():
    gc.disable()
    try:
        edge_index = torch.randint(9, (2, 40))
        structure = Pattern.from_edge_index(edge_index, 9).structure
        assert structure.T.without_loops().with_loops().incidence.csr and structure.T.csr
        memo = weakref.ref(structure.memo)
        del structure
        assert memo() is not None
        del edge_index
        assert memo() is None
    finally:
        gc.enable()


def test_slices_of_one_tensor_do_not_pile_up():
    edges = torch.randint(9, (2, 1000))
    memos = [weakref.ref(Pattern.from_edge_index(edges[:, i : i + 10], 9).structure.memo) for i in range(100)]
    assert sum(memo() is not None for memo in memos) <= 8


def test_copies():
    pattern = Pattern(*random_entries(9, 13, 40), (9, 13))
    assert copy.deepcopy(pattern) is pattern.to("cpu") is pattern
    loaded = pickle.loads(pickle.dumps(pattern.T))
    assert (
        loaded.shape == (13, 9)
        and torch.equal(loaded.row, pattern.col)
        and torch.equal(loaded.col, pattern.row)
    )


@pytest.mark.parametrize(
    ("row", "col", "shape", "error", "message"),
    [
        ([0, 3], [0, 0], (3, 3), IndexError, r"entry 1 has row \(target node\) 3"),
        ([0, 0], [-1, 0], (3, 3), IndexError, r"entry 0 has column \(source node\) -1"),
        ([0], [0], (0, 0), IndexError, "outside the range"),
        ([0.0], [0.0], (3, 3), TypeError, "torch.float32"),
        ([0, 1], [0], (3, 3), ValueError, r"\[2\] and \[1\]"),
        ([0], [0], (3, -3), ValueError, "at least 0"),
        ([0], [0], (3, 3, 3), ValueError, "two sizes"),
        ([0], [0], (3, 2.5), TypeError, "integer"),
        ([0], [0], (3, 10**12), ValueError, "fewer than 2,147,483,647"),
    ],
)
def test_bad_input(backend, row, col, shape, error, message):
    with pytest.raises(error, match=message):
        Pattern(torch.tensor(row, device=backend.device), torch.tensor(col, device=backend.device), shape)
