"""The product of two sparse matrices.

With C's pattern fixed, the sum of a[i, k] * b[k, j] * c[i, j] is linear in each set of values. Its derivative
for c is the product, those for a and b are the gradients, and every higher one is one of the three again.
"""

from typing import Any

import torch
from torch import Tensor

from sparsegnn.kernels import host_backend, sum_dtype
from sparsegnn.pattern import AnyStructure, Pattern, Structure, structure_of, transformed
from sparsegnn.pattern.modes import is_batched_gradient
from sparsegnn.pattern.structure import check_size
from sparsegnn.sparse.coalescing import merge_of
from sparsegnn.sparse.formats import is_diagonal, on_cpu_kernels, unchecked
from sparsegnn.sparse.matrix import SparseMatrix, require_matrix, val_like
from sparsegnn.sparse.pairs import for_pair
from sparsegnn.sparse.segments import add_into, entries_in, spread, take

Triple = tuple[Structure, Structure, Structure]  # A, B and C


def spspmm(A: SparseMatrix, B: SparseMatrix) -> SparseMatrix:
    """A @ B for values of shape [E], coalesced. An entry whose terms cancel stays, as a stored zero.

    A square factor made by `diag` or `identity` only scales the other, which keeps its entries in order.
    """
    require_matrix(A, B)
    if A.shape[1] != B.shape[0]:
        raise ValueError(
            f"the matrices must have shapes [N, M] and [M, K], got {list(A.shape)} and {list(B.shape)}"
        )
    if A.val.dim() != 1 or B.val.dim() != 1:
        raise ValueError(f"both val must have shape [E], got {list(A.val.shape)} and {list(B.val.shape)}")
    if A.device != B.device:
        raise ValueError(f"the matrices are on {A.device} and {B.device}")
    if is_diagonal(A._origin) and A.shape[0] == A.shape[1]:
        return val_like(B, spread(B.pattern, A.val, B.val) * B.val)
    if is_diagonal(B._origin) and B.shape[0] == B.shape[1]:
        return val_like(A, A.val * spread(A.pattern.T, B.val, A.val))

    a, b, dtype = structure_of(A.pattern), structure_of(B.pattern), torch.promote_types(A.dtype, B.dtype)
    wide = sum_dtype(dtype) if dtype.is_floating_point else dtype
    left, right = A.val.to(wide), B.val.to(wide)
    if dtype.is_floating_point and on_cpu_kernels(a) and on_cpu_kernels(b) and _row_fits(a, b):
        c = for_pair("product", a, b, lambda: _structure_of_product(a, b))
        val = _Derivative.apply((a, b, c), 2, left, right)
    else:
        c, in_a, in_b, in_c = for_pair("terms", a, b, lambda: _terms(a, b))
        val = add_into(in_c, c.nnz, take(left, in_a) * take(right, in_b))
    return SparseMatrix(Pattern.wrap(c), val.to(dtype))


def _row_fits(a: Structure, b: Structure) -> bool:
    """Whether a dense row of C, which the kernels need, is in proportion to the operands."""
    return b.shape[1] <= 64 * (a.nnz + b.nnz) + 2**20


def _structure_of_product(a: Structure, b: Structure) -> Structure:
    shape = (a.shape[0], b.shape[1])
    row, csr = host_backend().product_entries(a, b, lambda nnz: check_size(shape, nnz))
    c = Structure.of(row, csr.indices, shape)
    c.derived("csr", lambda: csr)
    c.derived("merge", lambda: None)  # sorted and distinct already
    return c


def _terms(a: AnyStructure, b: AnyStructure) -> tuple[Any, Tensor, Tensor, Tensor]:
    """C's structure, and for every scalar product its entry in A, in B and in C."""
    in_a, in_b = entries_in(Pattern.wrap(b), Pattern.wrap(a).col)
    terms = unchecked(a.row[in_a], b.col[in_b], (a.shape[0], b.shape[1]))
    c, in_c = merge_of(terms) or (terms, torch.arange(terms.nnz, device=in_a.device))
    return c, in_a, in_b, in_c


class _Derivative(torch.autograd.Function):
    """The derivative for the values of `triple[which]`, given those of the other two in order."""

    @staticmethod
    def forward(ctx: Any, triple: Triple, which: int, first: Tensor, second: Tensor) -> Tensor:
        ctx.triple, ctx.which = triple, which
        ctx.save_for_backward(first, second)
        a, b, c = triple
        if which == 2:
            return host_backend().product_values(a, b, c, first, second)
        if which == 0:
            return host_backend().product_left_gradient(a, b, c, first, second)
        return host_backend().product_left_gradient(b.T, a.T, c.T, first, second)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values = list(ctx.saved_tensors)
        values.insert(ctx.which, grad)
        derivative = _by_terms if is_batched_gradient(grad) or transformed() else _Derivative.apply
        others = [k for k in range(3) if k != ctx.which]
        grads = [
            derivative(ctx.triple, k, *values[:k], *values[k + 1 :]) if needed else None
            for k, needed in zip(others, ctx.needs_input_grad[2:], strict=True)
        ]
        return None, None, *grads


def _by_terms(triple: Triple, which: int, first: Tensor, second: Tensor) -> Tensor:
    """`_Derivative` in plain torch, for gradients that are not plain memory."""
    places = list(for_pair("terms", triple[0], triple[1], lambda: _terms(triple[0], triple[1]))[1:])
    slots = places.pop(which)
    return add_into(slots, triple[which].nnz, take(first, places[0]) * take(second, places[1]))
