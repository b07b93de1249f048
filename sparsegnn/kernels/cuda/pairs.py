# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs
"""Kernels with one walker for each entry. They need no sorting, and hubs do not matter to them."""

from functools import partial

import triton.language as tl
from torch import Tensor

from sparsegnn.kernels.cuda.blocks import (
    FEATURE,
    features,
    fetch,
    gate,
    heads,
    leaky,
    per_head,
    read,
    walkers,
    write,
)
from sparsegnn.kernels.cuda.launchers import launcher
from sparsegnn.kernels.cuda.tiles import operand, tile_for
from sparsegnn.kernels.entries import Entries
from sparsegnn.kernels.results import like_entries


@partial(launcher, sizes=["nnz"])
def _reduce_pairs(
    rows, cols, nnz, out, a, b, row_scale, col_scale, att, slope: tl.float64, own, other, gate_values,
    FLIPPED: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    entry, h = walkers(T), heads(T)
    live = entry < nnz
    row, col = tl.load(rows + entry, live, 0), tl.load(cols + entry, live, 0)
    wide: tl.constexpr = out.dtype.element_ty
    sums = tl.full((T.width_block, T.head_block, T.walkers, 1), 0, wide)
    for first in range(0, T.width, T.width_block):
        f = first + features(T)
        left, right = read(a, row, live, h, f, T.heads, T.width), read(b, col, live, h, f, T.heads, T.width)
        if att is not None:
            weights = read(att, tl.full((), 0, tl.int32), True, h, f, T.heads, T.width)
            terms = weights * leaky(left + right, left + right, tl.full((), slope, wide))
        else:
            terms = left * right
        if own is not None:
            mine = read(own, row, live, h, f, T.heads, T.width)
            theirs = read(other, col, live, h, f, T.heads, T.width)
            terms *= gate(gate_values, entry, live, h, mine, theirs, FLIPPED, T).to(wide)
        sums += terms
    result = tl.sum(sums, FEATURE, keep_dims=True)
    if row_scale is not None:
        result *= fetch(row_scale + row, live, T)
    if col_scale is not None:
        result *= fetch(col_scale + col, live, T)
    write(out, entry, live, h, 0, T.heads, 1, result)


@partial(launcher, sizes=["nnz"])
def _normalize(rows, nnz, out, scores, stats, T: tl.constexpr):
    entry, h = walkers(T), heads(T)
    live = entry < nnz
    row = 2 * tl.load(rows + entry, live, 0).to(tl.int64)
    top, total = per_head(stats, row, live, h, T), per_head(stats, row + 1, live, h, T)
    weights = tl.exp(per_head(scores, entry, live, h, T) - top) / tl.where(total == 0, 1, total)
    write(out, entry, live, h, 0, T.heads, 1, weights)


def reduce_pairs(
    entries: Entries,
    a: Tensor,
    b: Tensor,
    *,
    row_scale: Tensor | None = None,
    col_scale: Tensor | None = None,
    att: Tensor | None = None,
    slope: float = 0.0,
    own: Tensor | None = None,
    other: Tensor | None = None,
    gate_values: Tensor | None = None,
    flipped: bool = False,
) -> Tensor:
    """SDDMM of any width; gated if `own` is given; with `att`, GATv2's scores instead."""
    out = like_entries(entries, a)
    if not out.numel() or not a.shape[-1]:
        return out.zero_()
    tile = tile_for("entries", a.shape[1] if a.dim() == 3 else 1, a.shape[-1], a.element_size())
    _reduce_pairs(
        tile, entries.nnz, rows=operand(entries.row), cols=operand(entries.col), nnz=entries.nnz,
        out=out, a=operand(a), b=operand(b), row_scale=operand(row_scale), col_scale=operand(col_scale),
        att=operand(att), slope=slope,
        own=operand(own), other=operand(other), gate_values=operand(gate_values), FLIPPED=flipped,
    )  # fmt: skip
    return out


def normalize(entries: Entries, scores: Tensor, stats: Tensor) -> Tensor:
    """The softmax weights of [E, H] scores, given their rows' statistics."""
    out = scores.new_empty(scores.shape)
    if out.numel():
        tile = tile_for("entries", scores.shape[1], 1, scores.element_size())
        _normalize(
            tile, entries.nnz,
            rows=operand(entries.row), nnz=entries.nnz, out=out, scores=operand(scores), stats=operand(stats),
        )  # fmt: skip
    return out
