"""Write a sparse operator with its own backward: sparsemax attention, which gives most neighbours exactly 0.

The autograd function takes and returns value tensors. The matrix only says where those values are.
"""

from typing import Any

import torch
from torch import Tensor

import sparsegnn.sparse as sp


def row_sums(A: sp.SparseMatrix, val: Tensor) -> Tensor:
    """For each entry of A, the sum of `val` over its row."""
    return sp.val_like(A, val).sum(1)[A.row]


class Sparsemax(torch.autograd.Function):
    """Project each row's values onto the simplex (Martins and Astudillo, 2016)."""

    @staticmethod
    def forward(ctx: Any, A: sp.SparseMatrix, val: Tensor) -> Tensor:
        support = torch.ones_like(val)
        while True:  # shift the support so that it sums to 1, and drop what falls to 0 or below
            shifted = val - (row_sums(A, val * support) - 1) / row_sums(A, support)
            remaining = support * (shifted > 0)
            if torch.equal(remaining, support):
                break
            support = remaining
        ctx.A = A
        ctx.save_for_backward(support)
        return shifted * support

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        (support,) = ctx.saved_tensors
        return None, support * (grad - row_sums(ctx.A, grad * support) / row_sums(ctx.A, support))


def sparsemax(A: sp.SparseMatrix) -> sp.SparseMatrix:
    return sp.val_like(A, Sparsemax.apply(A, A.val))


torch.manual_seed(0)
small = sp.spmatrix(torch.randint(5, (2, 20)), torch.randn(20, dtype=torch.float64, requires_grad=True))
torch.autograd.gradcheck(lambda val: sparsemax(sp.val_like(small, val)).val, small.val)
print("the gradient agrees with finite differences")

# Each node has ten neighbours, and must learn to copy the features of the first.
nodes = 500
row, col = torch.arange(nodes).repeat_interleave(10), torch.randint(nodes, (nodes * 10,))
scores = torch.zeros(nodes * 10, requires_grad=True)
A, x = sp.from_coo(row, col, scores, (nodes, nodes)), torch.randn(nodes, 32)
optimizer = torch.optim.Adam([scores], lr=0.05)
for step in range(61):
    optimizer.zero_grad()
    weights = sparsemax(A)
    loss = (weights @ x - x[col[::10]]).square().mean()
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        zeros = (weights.val == 0).float().mean()
        print(f"step {step:2}: loss {loss.item():.4f}, {zeros:.0%} of the weights are 0")
