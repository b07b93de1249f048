"""Reductions over the stored entries. Positions with no entry do not count, and no entries at all give 0.

`dim=1` gives one result for each row, `dim=0` one for each column, and None one for the whole matrix. Vector
values are reduced component by component. Each repeat of an entry counts on its own.
"""

import torch
from torch import Tensor

from sparsegnn import ops
from sparsegnn.pattern import Pattern, structure_of, transformed
from sparsegnn.sparse.matrix import SparseMatrix, require_matrix, rows_along, val_like
from sparsegnn.sparse.segments import add_into, ranks

_NAMES = {"sum": "sum", "smean": "mean", "smax": "amax", "smin": "amin", "sprod": "prod"}


def reduce(input: SparseMatrix, dim: int | None = None, rtype: str = "sum") -> Tensor:
    """Reduce along `dim` by "sum", "smean", "smax", "smin" or "sprod"."""
    require_matrix(input)
    if rtype not in _NAMES:
        raise ValueError(f"rtype must be one of {', '.join(map(repr, _NAMES))}, got {rtype!r}")
    how, val = _NAMES[rtype], input.val
    if not (val.is_floating_point() or val.is_complex()):
        val = (
            val.to(torch.get_default_dtype())
            if how == "mean"
            else val.long()
            if val.dtype is torch.bool
            else val
        )
    if dim is None:
        return val.sum(0) if how == "sum" or input.nnz == 0 else getattr(val, how)(0)
    pattern = rows_along(input, dim).pattern.T
    out = _reduce_rows(pattern, val if val.dim() == 2 else val[:, None], how)
    return out if val.dim() == 2 else out.squeeze(1)


def sum(input: SparseMatrix, dim: int | None = None) -> Tensor:
    """The sum of the entries."""
    return reduce(input, dim, "sum")


def smean(input: SparseMatrix, dim: int | None = None) -> Tensor:
    """The mean of the entries."""
    return reduce(input, dim, "smean")


def smax(input: SparseMatrix, dim: int | None = None) -> Tensor:
    """The largest entry. Ties share the gradient."""
    return reduce(input, dim, "smax")


def smin(input: SparseMatrix, dim: int | None = None) -> Tensor:
    """The smallest entry. Ties share the gradient."""
    return reduce(input, dim, "smin")


def sprod(input: SparseMatrix, dim: int | None = None) -> Tensor:
    """The product of the entries."""
    return reduce(input, dim, "sprod")


def softmax(input: SparseMatrix, dim: int = 1) -> SparseMatrix:
    """The softmax over the entries of each row, or with `dim=0` of each column."""
    require_matrix(input)
    return val_like(input, ops.edge_softmax(rows_along(input, dim).pattern.T, input.val))


def _reduce_rows(pattern: Pattern, val: Tensor, how: str) -> Tensor:
    """[E, D] to [N, D]."""
    if val.is_floating_point() and how != "prod":
        return ops.spmm(Pattern.wrap(structure_of(pattern).incidence), None, val, how.removeprefix("a"))
    if how == "sum":
        return add_into(pattern.row, pattern.shape[0], val)
    zeros = val.new_zeros((pattern.shape[0], val.shape[1]))
    if how == "prod" and transformed():  # torch's forward derivative of this reduction is silently zero
        return _add_row_products(zeros, pattern, val)
    return zeros.scatter_reduce(0, pattern.row[:, None].expand(val.shape), val, how, include_self=False)


def _add_row_products(zeros: Tensor, pattern: Pattern, val: Tensor) -> Tensor:
    row, order = pattern.row.sort(stable=True)
    rank, running = ranks(row)[:, None], val[order]
    for power in range(int(pattern.nnz).bit_length()):  # running products, doubling their reach each round
        running = running * torch.where(rank >= 2**power, running.roll(2**power, 0), 1)
    return zeros.index_add(0, row, torch.where(rank.roll(-1, 0) == 0, running, 0))
