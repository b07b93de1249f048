"""Small programs over every operator and the algebra, for the tests of torch's modes."""

import pytest
import torch
from oracles import random_entries

import sparsegnn.sparse as sp
from sparsegnn import ops

close = torch.testing.assert_close


def heads(x):
    return x.unflatten(1, (2, 2))


def normalized(A):
    A = A**2 + sp.identity(A.shape, dtype=A.dtype)
    D = sp.diag(A.sum(0)) ** -0.5
    return D @ A @ D


# Each takes a square matrix and features [N, 4].
OPERATORS = {
    "spmm": lambda A, x: ops.spmm(A.pattern, A.val, x) + ops.spmm(A.pattern.T, None, x, "mean"),
    "spmm max": lambda A, x: ops.spmm(A.pattern, A.val, x, "max"),
    "sddmm": lambda A, x: ops.edge_softmax(A.pattern, ops.sddmm(A.pattern, x, x.cos()) * A.val),
    "dot": lambda A, x: ops.dot_attention(A.pattern, x, x.cos(), x, edge_bias=A.val),
    "gat": lambda A, x: ops.gat_attention(A.pattern, x[:, :2], x[:, 2:], heads(x), edge_bias=A.val),
    "gatv2": lambda A, x: ops.gatv2_attention(
        A.pattern, heads(x), heads(x.cos()), heads(x)[0], edge_bias=A.val
    ),
    "gatv2 scores": lambda A, x: (
        ops.gatv2_scores(A.pattern, heads(x), heads(x.cos()), heads(x)[0]) * A.val[:, None]
    ),
}
ALGEBRA = {
    "products": lambda A, x: sp.sddmm(A, x, x.T).softmax() @ x + (x.T @ A).T,
    "heads": lambda A, x: sp.bsddmm(A, heads(x), heads(x).transpose(0, 1)) @ heads(x),
    "reductions": lambda A, x: (A.sum(0) + A.smean(1) + A.smax(1) + A.sprod(0) + A.smin())[:, None] * x,
    "broadcast": lambda A, x: sp.sp_mul_v(x.sum() * -A / x.norm(), x[:, :1]).to_dense(),
    "masked": lambda A, x: sp.masked_matmul(x, x.T, A.indices()).val * A.val,
    "gcn": lambda A, x: normalized(A) @ x,
    "two matrices": lambda A, x: (A @ A - A * A.T + A / sp.val_like(A, A.val.exp())) @ x,
    "selection": lambda A, x: A.index_select(0, torch.tensor([2, 0, 2])).compact(0, [1])[0] @ x,
    "csr": lambda A, x: sp.from_csr(*A.csr()[:2], A.val, A.shape) @ x,
}
PROGRAMS = OPERATORS | ALGEBRA
each_program = pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)


def inputs(nodes=7, nnz=20, dtype=torch.float64):
    indices = torch.stack(random_entries(nodes, nodes, nnz, seed=nnz))
    return (
        indices,
        torch.randn(nnz, dtype=dtype, requires_grad=True),
        torch.randn(nodes, 4, dtype=dtype, requires_grad=True),
    )


def on_tensors(program):
    return lambda indices, val, x: program(sp.spmatrix(indices, val, (x.shape[0], x.shape[0])), x)


def on_values(program, indices, nodes=7):
    return lambda val, x: program(sp.spmatrix(indices, val, (nodes, nodes)), x)


def same_with_gradients(out, expected, leaves):
    close(out, expected)
    grad = torch.randn_like(expected)
    close(torch.autograd.grad(out, leaves, grad), torch.autograd.grad(expected, leaves, grad))


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)
