"""The typed product against a matrix for each edge."""

import pytest
import torch

from sparsegnn.ops.typed import Typed, mean_shares, typed_spmm
from sparsegnn.pattern.checking import checked


def graph(rows, cols, edges, types, device):
    row, col, kind = (torch.randint(size, (edges,), device=device) for size in (rows, cols, types))
    return Typed(checked(row, col, (rows, cols)), checked(kind, kind, (types, types))), row, col, kind


def naive(row, col, kind, values, x, weight, rows):
    messages = torch.einsum("ebk,ebkf->ebf", x[col], weight[kind]) * values[:, None, None]
    return x.new_zeros(rows, *messages.shape[1:]).index_add(0, row, messages)


def check(target, rows, cols, edges, types, blocks, inner, width, dtype=torch.float64):
    typed, *indices = graph(rows, cols, edges, types, target.device)
    values, x, weight = (
        torch.randn(shape, dtype=dtype, device=target.device)
        for shape in ((edges,), (cols, blocks, inner), (types, blocks, inner, width))
    )
    leaves = x.requires_grad_(), weight.requires_grad_()
    out, expected = typed_spmm(typed, values, x, weight), naive(*indices, values, x, weight, rows)
    grad = torch.randn_like(out)
    torch.testing.assert_close(
        (out, torch.autograd.grad(out, leaves, grad)),
        (expected, torch.autograd.grad(expected, leaves, grad)),
        **({} if dtype is torch.float64 else {"atol": 1e-3, "rtol": 1e-4}),
    )
    assert target.calls["typed_spmm"] == 2 and target.calls["typed_outer"] == 1


@pytest.mark.parametrize(
    "sizes", [(7, 9, 40, 3, 1, 5, 3), (4, 5, 9, 30, 2, 3, 2), (3, 3, 0, 2, 1, 5, 3)], ids=str
)
def test_small(backend, sizes):
    check(backend, *sizes)


@pytest.mark.parametrize(
    "sizes",
    [(900, 700, 9000, 2, 1, 70, 37), (500, 500, 6000, 300, 3, 5, 3), (2, 800, 3000, 4, 1, 70, 37)],
    ids=str,
)
def test_large(native, sizes):
    check(native, *sizes, dtype=torch.float32)


def test_second_derivatives(native):
    typed, *_ = graph(5, 6, 20, 3, native.device)
    x, weight = (
        torch.randn(shape, dtype=torch.float64, device=native.device, requires_grad=True)
        for shape in ((6, 5), (3, 5, 3))
    )
    shares = mean_shares(typed, torch.float64)
    assert torch.autograd.gradgradcheck(lambda x, weight: typed_spmm(typed, shares, x, weight), (x, weight))


def test_the_same_bits_at_any_thread_count():
    typed, *_ = graph(3000, 3000, 40_000, 5, "cpu")
    x, weight = torch.randn(3000, 70, requires_grad=True), torch.randn(5, 70, 37, requires_grad=True)
    results, before = [], torch.get_num_threads()
    for threads in 1, 3:
        torch.set_num_threads(threads)
        out = typed_spmm(typed, None, x, weight)
        results.append((out, *torch.autograd.grad(out, (x, weight), out)))
    torch.set_num_threads(before)
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_wrong_shapes_and_dtypes():
    typed, *_ = graph(5, 6, 20, 3, "cpu")
    with pytest.raises(ValueError, match=r"weight must have shape \[3, 4, F\]"):
        typed_spmm(typed, None, torch.ones(6, 4), torch.ones(2, 4, 4))
    with pytest.raises(TypeError, match="all float32 or all float64"):
        typed_spmm(typed, None, torch.ones(6, 4), torch.ones(3, 4, 4).double())
