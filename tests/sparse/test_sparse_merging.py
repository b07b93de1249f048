"""The CPU's kernels between two matrices, at the ends of their blocks, against plain torch and SciPy."""

import operator

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import sparsegnn
import sparsegnn.sparse as sp
from sparsegnn.kernels import host_backend
from sparsegnn.kernels.cpu.handwritten import runs

SPECIAL = torch.tensor([0.0, -0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1.5, -1.5, 1e-3])


@pytest.fixture
def calls(monkeypatch):
    """The names of the kernels that ran."""
    names, backend = [], host_backend()
    for name in "union_sum", "run_intersection", "product", "product_values":

        def spy(*args, name=name, kernel=getattr(backend, name), **options):  # noqa: B008
            names.append(name)
            return kernel(*args, **options)

        monkeypatch.setattr(type(backend), name, staticmethod(spy))
    return names


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def coalesced(rng, shape, nnz, tail=(), dtype=torch.float32, special=False):
    places = torch.from_numpy(np.unique(rng.integers(shape[0] * shape[1], size=nnz)))
    size = (len(places), *tail)
    val = (
        SPECIAL[rng.integers(len(SPECIAL), size=size)] if special else torch.from_numpy(rng.normal(size=size))
    )
    return on_new_pattern(places // shape[1], places % shape[1], val.to(dtype), shape)


def on_new_pattern(row, col, val, shape):
    return sp.SparseMatrix(sparsegnn.Pattern(row, col, shape), val)


def in_plain_torch(combine, *matrices):
    with sparsegnn.use_backend("reference"):
        return combine(*(on_new_pattern(*A.coo(), A.val, A.shape) for A in matrices))


def assert_same(ours, expected):
    """To the bit, except for the kind of NaN."""
    assert torch.equal(ours.indices(), expected.indices())
    torch.testing.assert_close(ours.val, expected.val, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(*(A.val.nan_to_num().signbit() for A in (ours, expected)))


@pytest.mark.parametrize("block", [1, 7, 64, 1 << 14])
def test_any_overlap_and_any_cut(block, monkeypatch, calls):
    monkeypatch.setattr(runs, "_BLOCK_ENTRIES", block)
    rng = np.random.default_rng(block)
    for trial in range(40):
        shape, tail = tuple(rng.integers(1, 14, size=2).tolist()), [(), (), (1,), (3,), (0,)][trial % 5]
        A, B = (coalesced(rng, shape, rng.choice([0, 1, 2, 30, 900]), tail, special=True) for _ in range(2))
        for combine in operator.add, operator.sub, operator.mul:
            assert_same(combine(A, B), in_plain_torch(combine, A, B))
        both = on_new_pattern(*torch.cat([A.indices(), B.indices()], 1), torch.cat([A.val, B.val]), shape)
        assert_same(both.coalesce(), in_plain_torch(sp.SparseMatrix.coalesce, both))
    assert calls.count("union_sum") > 20 and calls.count("run_intersection") > 10


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (torch.float16, torch.float16),
        (torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.bfloat16),
        (torch.float32, torch.float64),
        (torch.int64, torch.float16),
        (torch.int32, torch.int64),
    ],
)
def test_dtypes(first, second):
    rng = np.random.default_rng(0)
    A, B = coalesced(rng, (9, 9), 50, dtype=first), coalesced(rng, (9, 9), 50, dtype=second)
    for combine in operator.add, operator.sub, operator.mul:
        assert_same(combine(A, B), in_plain_torch(combine, A, B))


def test_transposed_operands_and_strided_values():
    rng = np.random.default_rng(0)
    A, B = coalesced(rng, (9, 9), 50, (2,)), coalesced(rng, (9, 9), 50, (2,))
    A, B = sp.val_like(A, A.val[:, 0]), sp.val_like(B, B.val[:1, 0].expand(B.nnz))
    for pair in (A, B), (A.T, B), (A, B.T), (A, A.T), ((A + B).T, B):
        for combine in operator.add, operator.mul, operator.matmul:
            torch.testing.assert_close(combine(*pair).to_dense(), combine(*(X.to_dense() for X in pair)))


@pytest.mark.parametrize(
    ("combine", "tail", "kernel"),
    [
        (operator.sub, (), "union_sum"),
        (operator.add, (2,), "union_sum"),
        (operator.mul, (), "run_intersection"),
        (operator.matmul, (), "product"),
    ],
)
def test_derivatives_on_new_patterns(combine, tail, kernel, monkeypatch, calls):
    monkeypatch.setattr(runs, "_BLOCK_ENTRIES", 5)
    rng = np.random.default_rng(0)
    A, B = (coalesced(rng, (5, 5), 14, tail, torch.float64) for _ in range(2))

    def run(a, b):
        return combine(on_new_pattern(*A.coo(), a, A.shape), on_new_pattern(*B.coo(), b, B.shape)).val

    leaves = A.val.requires_grad_(), B.val.requires_grad_()
    assert gradcheck(run, leaves, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(run, leaves, fast_mode=True, check_batched_grad=True)
    assert gradcheck(lambda b: run(A.val.detach(), b), leaves[1], fast_mode=True)
    assert kernel in calls


def test_a_sum_cached_in_inference_mode_can_be_trained():
    rng = np.random.default_rng(0)
    A, B = coalesced(rng, (9, 9), 50), coalesced(rng, (9, 9), 50)
    with torch.inference_mode():
        A + B, A + B
    A.val.requires_grad_()
    (A + B).val.mul_(2).sum().backward()
    assert A.val.grad.eq(2).all()


@pytest.mark.parametrize("cols", [1, 63, 64, 65, 4096, 4097, 2**18, 2**18 + 1])
def test_a_product_has_the_same_bits_when_its_pattern_is_known(cols, calls):
    rng = np.random.default_rng(cols)
    A, B = coalesced(rng, (30, 6), 45, special=True), coalesced(rng, (6, cols), 400, special=True)
    ends = torch.arange(max(cols - 70, 0), cols)  # full words of the bitmap, and its last bit
    B = B + on_new_pattern(torch.zeros_like(ends), ends, torch.ones(len(ends)), B.shape)
    for right in B, on_new_pattern(B.row.repeat(2), B.col.repeat(2), B.val.repeat(2), B.shape):
        calls.clear()
        new, _, known = (A @ right for _ in range(3))
        assert calls == ["product", "product", "product_values"]
        assert_same(new, known)
        expected = in_plain_torch(operator.matmul, A, right)
        torch.testing.assert_close(
            (new.indices(), new.val), (expected.indices(), expected.val), equal_nan=True
        )


def test_on_threads(three_threads, calls):
    rng = np.random.default_rng(0)
    A, B = (coalesced(rng, (size, size), 80_000) for size in (900, 900))
    left, right = (coalesced(rng, (9000, 9000), 40_000) for _ in range(2))
    for ours, theirs, pair in (
        (operator.add, operator.add, (A, B)),
        (operator.mul, lambda a, b: a.multiply(b), (A, B)),
        (operator.matmul, operator.matmul, (left, right)),
    ):
        C, expected = (
            ours(*pair),
            theirs(*(sp.to_scipy(X, format="csr") for X in pair)).sorted_indices().tocoo(),
        )
        assert np.array_equal(C.indices(), np.stack(expected.coords))
        torch.testing.assert_close(C.val, torch.from_numpy(expected.data))
    assert calls == ["union_sum", "run_intersection", "product"]
