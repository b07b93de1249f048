"""Moving data between rows and their entries, for any dtype. The same input always gives the same bits."""

import torch
from torch import Tensor

from sparsegnn.kernels import sum_dtype
from sparsegnn.ops.compressed import csr_of
from sparsegnn.ops.spmm import spread_rows
from sparsegnn.pattern import Pattern, structure_of


def add_into(slots: Tensor, size: int, val: Tensor) -> Tensor:
    """out[slots[e]] += val[e]. Half precision is summed in float32."""
    wide = val.to(sum_dtype(val.dtype)) if val.is_floating_point() else val
    zeros = wide.new_zeros((size, *val.shape[1:]))
    # Each is the repeatable one on its device: the other uses atomics there.
    sums = zeros.index_add(0, slots, wide) if val.is_cpu else zeros.index_put((slots,), wide, accumulate=True)
    return sums.to(val.dtype)


def take(val: Tensor, slots: Tensor) -> Tensor:
    """val[slots], for slots that may repeat. Its backward is the sum that `add_into` would choose."""
    return val.index_select(0, slots) if val.is_cpu else val[slots]


def spread_rows_like(pattern: Pattern, per_row: Tensor, like: Tensor) -> Tensor:
    """`per_row[row[e]]` for each entry, shaped to broadcast against the values `like`."""
    if per_row.device != pattern.device:
        raise ValueError(f"the operands are on {per_row.device} and {pattern.device}")
    if per_row.is_floating_point():
        column = spread_rows(structure_of(pattern), per_row[:, None])
    else:
        column = per_row[pattern.row, None]
    return column if like.dim() == 2 else column.squeeze(1)


def entries_in(pattern: Pattern, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The entries of the listed rows, one row after another: each one's place in the list, and its number."""
    indptr, _, order = csr_of(pattern)
    starts = indptr[rows].long()
    counts = indptr[rows + 1] - starts
    place = torch.repeat_interleave(counts)
    positions = torch.arange(place.shape[0], device=rows.device) + (starts + counts - counts.cumsum(0))[place]
    return place, positions if order is None else order[positions].long()


def ranks(place: Tensor) -> Tensor:
    """How many equal numbers come before each of the sorted `place`."""
    return torch.arange(place.shape[0], device=place.device) - torch.searchsorted(place, place)
