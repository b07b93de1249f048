"""Reductions of per-entry values of any dtype, by "sum", "mean", "amax", "amin" or "prod". No entries give 0."""

import torch
from torch import Tensor

from sparsegnn.compat import under_functorch
from sparsegnn.ops.products import spmm
from sparsegnn.ops.segments import add_into, ranks
from sparsegnn.pattern import Pattern, structure_of


def reduce_all(values: Tensor, how: str) -> Tensor:
    """From [E] to [], or from [E, D] to [D]."""
    values = _reducible(values, how)
    return values.sum(0) if how == "sum" or values.shape[0] == 0 else getattr(values, how)(0)


def reduce_by_row(pattern: Pattern, values: Tensor, how: str) -> Tensor:
    """From [E] to [N], or from [E, D] to [N, D]."""
    values = _reducible(values, how)
    if values.dim() == 1:
        return _reduce_rows(pattern, values[:, None], how).squeeze(1)
    return _reduce_rows(pattern, values, how)


def _reducible(values: Tensor, how: str) -> Tensor:
    if values.is_floating_point() or values.is_complex():
        return values
    if how == "mean":
        return values.to(torch.get_default_dtype())
    return values.long() if values.dtype is torch.bool else values


def _reduce_rows(pattern: Pattern, val: Tensor, how: str) -> Tensor:
    """[E, D] to [N, D]."""
    if val.is_floating_point() and how != "prod":
        return spmm(Pattern.wrap(structure_of(pattern).incidence), None, val, how.removeprefix("a"))
    if how == "sum":
        return add_into(pattern.row, pattern.shape[0], val)
    zeros = val.new_zeros((pattern.shape[0], val.shape[1]))
    if how == "prod" and under_functorch():  # torch's forward derivative of this reduction is silently zero
        return _add_row_products(zeros, pattern, val)
    return zeros.scatter_reduce(0, pattern.row[:, None].expand(val.shape), val, how, include_self=False)


def _add_row_products(zeros: Tensor, pattern: Pattern, val: Tensor) -> Tensor:
    row, order = pattern.row.sort(stable=True)
    rank = ranks(row)[:, None]
    running = val[order]
    for power in range(int(pattern.nnz).bit_length()):  # running products, doubling their reach each round
        running = running * torch.where(rank >= 2**power, running.roll(2**power, 0), 1)
    return zeros.index_add(0, row, torch.where(rank.roll(-1, 0) == 0, running, 0))
