"""A product's later calls skip its checks and its routing, and must never be taken for another kind of call."""

import gc
import weakref

import pytest
import torch
from oracles import random_pattern

import sparsegnn
from sparsegnn import Pattern, ops
from sparsegnn.kernels.cpu import products as launching
from sparsegnn.ops import products


def dense(pattern, values):
    matrix = torch.zeros(pattern.shape, dtype=torch.float64, device=pattern.device)
    return matrix.index_put((pattern.row, pattern.col), values.double(), accumulate=True)


def warmed(call, *arguments, **options):
    for _ in range(2):
        call(*arguments, **options)


@pytest.fixture
def unchecked(monkeypatch):
    """From its call on, a product that is not replayed fails."""
    return lambda: monkeypatch.setattr(products, "check", None)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize("width", [0, 7, 300])
def test_spmm_is_replayed_on_new_operands(backend, unchecked, reduce, width):
    pattern, options = random_pattern(9, 6, 40, backend.device), {"device": backend.device}
    for weights in None, torch.ones(40, **options):
        warmed(ops.spmm, pattern, weights, torch.ones(6, width, **options), reduce)
    unchecked()
    values, x = torch.randn(80, **options)[::2], torch.randn(width, 6, **options).T
    counts = pattern.row.bincount(minlength=9).clamp(min=1)[:, None] if reduce == "mean" else 1
    for given, weights in (values, values), (None, torch.ones_like(values)):
        expected = dense(pattern, weights) @ x.double() / counts
        torch.testing.assert_close(ops.spmm(pattern, given, x, reduce), expected.float())


@pytest.mark.parametrize("shape", [(7,), (3, 5), (300,)])
def test_sddmm_is_replayed_on_new_operands(backend, unchecked, shape):
    pattern = random_pattern(9, 6, 40, backend.device)
    a, b = (torch.randn(size, *shape, dtype=torch.float64, device=backend.device) for size in (9, 6))
    warmed(ops.sddmm, pattern, a * 0, b * 0)
    unchecked()
    torch.testing.assert_close(ops.sddmm(pattern, a, b), (a[pattern.row] * b[pattern.col]).sum(-1))


def test_another_kind_of_call_is_checked_and_routed():
    pattern, values, x = random_pattern(6, 6, 40), torch.randn(40), torch.randn(6, 4)
    warmed(ops.spmm, pattern, values, x)
    for wrong, error in [
        ((values[1:], x), ValueError),
        ((values, x[1:]), ValueError),
        ((values, x.to("meta")), ValueError),
        ((values.double(), x), TypeError),
        ((values, x.int()), TypeError),
        ((values, x.to_sparse()), TypeError),
        ((values.tolist(), x), TypeError),
    ]:
        with pytest.raises(error):
            ops.spmm(pattern, *wrong)
    matrix = dense(pattern, values).float()
    torch.testing.assert_close(ops.spmm(pattern.T, values, x), matrix.T @ x)
    torch.testing.assert_close(ops.spmm(pattern, values, torch._neg_view(x)), -matrix @ x)
    torch.testing.assert_close(
        torch.func.jvp(lambda x: ops.spmm(pattern, values, x), (x,), (x,))[1], matrix @ x
    )
    ops.spmm(pattern, values, x.requires_grad_()).sum().backward()
    torch.testing.assert_close(x.grad, matrix.T @ torch.ones(6, 4))


def test_a_replay_follows_the_chosen_backend(monkeypatch):
    pattern, x = random_pattern(6, 6, 40), torch.randn(6, 4)
    warmed(ops.spmm, pattern, None, x)
    monkeypatch.setattr("sparsegnn.kernels.reference.BACKEND.spmm", lambda *arguments: "reference")
    with sparsegnn.use_backend("reference"):
        assert ops.spmm(pattern, None, x) == "reference"


def test_a_replay_keeps_neither_its_operands_nor_its_pattern_alive():
    pattern, x = random_pattern(6, 6, 40), torch.randn(6, 4)
    warmed(ops.spmm, pattern, None, x, "mean")
    warmed(ops.sddmm, pattern, x, x)
    gc.disable()
    try:
        references = weakref.ref(x), weakref.ref(pattern.structure.memo)
        del pattern, x
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_dot_products_need_no_sort_and_do_not_depend_on_the_walk(monkeypatch):
    row, col = torch.randint(3000, (2, 9000))
    pattern, (a, b) = Pattern(row, col, (3000, 3000)), torch.randn(2, 3000, 4, 8)
    as_given = ops.sddmm(pattern, a, b)
    assert not pattern.structure.memo
    monkeypatch.setattr(launching, "_DENSE_ROW", 0)
    assert torch.equal(ops.sddmm(pattern, a, b), as_given) and pattern.structure.memo
