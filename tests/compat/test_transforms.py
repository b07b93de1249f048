"""Operators and matrices under `torch.func` and forward AD. The oracle is the eager result."""

import pytest
import torch
from programs import (
    close,
    each_program,
    inputs,
    on_values,
)
from torch.autograd import forward_ad

import sparsegnn.sparse as sp


@each_program
def test_func(program):
    indices, val, x = inputs()
    function, args = on_values(program, indices), (val.detach(), x.detach())
    # The transforms go first, so that the pattern is built under them and must serve eager calls afterwards.
    jacobians = [transform(function, (0, 1))(*args) for transform in (torch.func.jacrev, torch.func.jacfwd)]
    expected = torch.autograd.functional.jacobian(function, args)
    assert all(part.any() for part in expected)
    for jacobian in *jacobians, torch.autograd.functional.jacobian(function, args, vectorize=True):
        close(jacobian, expected)
    close(
        torch.func.grad(lambda val: function(val, args[1]).sum())(args[0]), expected[0].flatten(0, -2).sum(0)
    )

    batches = [torch.stack([arg, arg.sin()]) for arg in args]
    close(
        torch.func.vmap(function)(*batches),
        torch.stack([function(*pair) for pair in zip(*batches, strict=True)]),
    )
    close(torch.func.vmap(function, (0, None))(batches[0], x)[1], function(batches[0][1], x))
    close(torch.func.vmap(function, (None, 0))(val, batches[1])[1], function(val, batches[1][1]))

    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(
            function(forward_ad.make_dual(args[0], args[0].cos()), args[1])
        ).tangent
    close(tangent, expected[0] @ args[0].cos())


def test_matrix_as_an_argument_of_a_transform():
    indices, val, x = inputs()
    A = sp.spmatrix(indices, val, (7, 7))
    close(torch.func.vmap(sp.spmm, (None, 1), 1)(A, x), A @ x)
    close(torch.func.jacrev(sp.spmm, 1)(A, x[:, 0]), A.to_dense())
    close(torch.func.hessian(lambda v: (A @ v).square().sum())(x[:, 0]), 2 * A.to_dense().T @ A.to_dense())


@pytest.mark.filterwarnings("ignore:Sparse CS. tensor support")
@pytest.mark.parametrize("convert", [sp.to_torch_sparse_coo, sp.to_torch_sparse_csr, sp.to_torch_sparse_csc])
def test_torch_sparse_tensor_inside_a_transform(convert):
    indices, val, x = inputs()
    A = sp.spmatrix(indices, val.detach(), (7, 7))
    tensor = convert(A)
    for jacobian in torch.func.jacrev, torch.func.jacfwd:
        close(jacobian(lambda x: sp.spmm(tensor, x))(x[:, 0].detach()), A.to_dense())


def test_second_derivative():
    w = torch.tensor([1.0, 2.0], requires_grad=True)
    loss = (sp.from_edge_index(torch.tensor([[0, 1], [1, 0]]), w) @ torch.tensor([1.0, 2.0])).square().sum()
    (first,) = torch.autograd.grad(loss, w, create_graph=True)
    assert first.tolist() == [2, 16] and torch.autograd.grad(first.sum(), w)[0].tolist() == [2, 8]
