# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs
"""Kernels on index vectors: checking and copying them, comparing them with their copies, and compressing them."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsegnn.kernels.cuda.launchers import launcher
from sparsegnn.kernels.cuda.tiles import FLAT, operand
from sparsegnn.kernels.entries import Copied, Csr, Entries

_MOST_COUNTS = 512  # programs whose counts the host reads; enough to fill a large GPU


@triton.jit
def items(T: tl.constexpr):
    """The numbers of this program's items, for the tile `FLAT`."""
    return tl.program_id(0).to(tl.int64) * T.walkers + tl.arange(0, T.walkers)


@triton.jit
def count_below(ascending, size, bound, live):
    """How many of `size` ascending numbers are below each `live` bound: a binary search."""
    low, high = tl.full(bound.shape, 0, tl.int64), tl.where(live, size, 0).to(tl.int64)
    span = tl.max(high)
    while span > 0:
        middle, is_open = (low + high) >> 1, low < high
        is_below = tl.load(ascending + middle, is_open, 0) < bound
        low = tl.where(is_open & is_below, middle + 1, low)
        high = tl.where(is_open & is_below, high, middle)
        span >>= 1
    return low


@partial(launcher, sizes=["nnz", "rows", "cols"])
def _copy(row, col, new_row, new_col, counts, nnz, rows, cols, T: tl.constexpr):
    loops, faults = tl.full((T.walkers,), 0, tl.int32), tl.full((T.walkers,), 0, tl.int32)
    first = tl.program_id(0).to(tl.int64) * T.walkers
    while first < nnz:
        entry = first + tl.arange(0, T.walkers)
        live = entry < nnz
        i, j = tl.load(row + entry, live, 0), tl.load(col + entry, live, 0)
        tl.store(new_row + entry, i.to(tl.int32), live)
        tl.store(new_col + entry, j.to(tl.int32), live)
        faults |= (live & ((i < 0) | (i >= rows) | (j < 0) | (j >= cols))).to(tl.int32)
        loops += (live & (i == j)).to(tl.int32)
        first += tl.num_programs(0) * T.walkers
    tl.store(counts + tl.program_id(0), tl.where(tl.max(faults) > 0, -1, tl.sum(loops)))


@partial(launcher, sizes=["size"])
def _compare(same, copy, x, second_copy, second, size, T: tl.constexpr):
    item = items(T)
    live = item < size
    differs = tl.load(copy + item, live, 0) != tl.load(x + item, live, 0)
    if second is not None:
        differs |= tl.load(second_copy + item, live, 0) != tl.load(second + item, live, 0)
    if tl.max(differs.to(tl.int32)) > 0:  # programs that race here store the same
        tl.store(same, 0)


@partial(launcher, sizes=["nnz", "rows"])
def _compress(indptr, indices, order, sorted_rows, permutation, col, nnz, rows, T: tl.constexpr):
    item = items(T)
    live = item < nnz
    entry = tl.load(permutation + item, live, 0)
    tl.store(order + item, entry.to(tl.int32), live)
    tl.store(indices + item, tl.load(col + entry, live, 0), live)
    tl.store(indptr + item, count_below(sorted_rows, nnz, item, item <= rows).to(tl.int32), item <= rows)


def copy_indices(row: Tensor, col: Tensor, shape: tuple[int, int]) -> Copied | None:
    """`Backend.copy_indices`, in one launch and one wait."""
    nnz, device = row.shape[0], row.device
    programs = min(-(-nnz // FLAT.walkers), _MOST_COUNTS)
    new_row, new_col, counts = (
        torch.empty(n, dtype=torch.int32, device=device) for n in (nnz, nnz, programs)
    )
    _copy(
        FLAT, programs * FLAT.walkers,
        row=operand(row), col=operand(col), new_row=new_row, new_col=new_col, counts=counts,
        nnz=nnz, rows=shape[0], cols=shape[1],
    )  # fmt: skip
    loops = counts.tolist()
    return None if -1 in loops else Copied(new_row, new_col, sum(loops))


def compare(copy: Tensor, x: Tensor, second_copy: Tensor | None, second: Tensor | None) -> Tensor:
    """Whether integer vectors of one length equal their copies, as a scalar on the device."""
    same, size = torch.ones((), dtype=torch.int32, device=copy.device), copy.shape[0]
    _compare(
        FLAT, size, same=same, size=size,
        copy=operand(copy), x=operand(x), second_copy=operand(second_copy), second=operand(second),
    )  # fmt: skip
    return same


def compress(entries: Entries) -> Csr:
    """`Backend.compress`: torch's sort, and one launch."""
    rows, nnz = entries.shape[0], entries.nnz
    sorted_rows, permutation = torch.sort(entries.row, stable=True)
    indptr, indices, order = (sorted_rows.new_empty(size) for size in (rows + 1, nnz, nnz))
    _compress(
        FLAT, max(nnz, rows + 1), indptr=indptr, indices=indices, order=order,
        sorted_rows=operand(sorted_rows), permutation=operand(permutation), col=operand(entries.col),
        nnz=nnz, rows=rows,
    )  # fmt: skip
    return Csr(indptr, indices, order)
