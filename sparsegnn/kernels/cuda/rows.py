# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs
"""Reductions over each row's entries: SpMM, its maxima and minima, and their derivatives."""

import triton.language as tl
from torch import Tensor

from sparsegnn.kernels.cuda.blocks import (
    FEATURE,
    STEP,
    advance,
    deliver,
    features,
    fetch,
    gate,
    heads,
    leaky,
    per_head,
    read,
    running_max,
    segment,
    write,
)
from sparsegnn.kernels.cuda.hubs import merge, parts_for
from sparsegnn.kernels.cuda.launchers import launcher
from sparsegnn.kernels.cuda.tiles import operand, tile_for
from sparsegnn.kernels.cuda.work import Work


@launcher
def _reduce_rows(
    segments, indices, order, out, parts, dots,
    values, x, row_scale, col_scale, addend, own, other, gate_values, slope: tl.float64,
    MODE: tl.constexpr, ADDEND_ROWS: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    row, start, length, slot = segment(segments, T)
    h, f = heads(T), features(T)
    dtype: tl.constexpr = (x if x is not None else own).dtype.element_ty
    wide: tl.constexpr = tl.float64 if dtype == tl.float64 else tl.float32
    extreme: tl.constexpr = MODE == "max" or MODE == "min"
    sign: tl.constexpr = -1 if MODE == "min" else 1
    if own is not None:
        mine = read(own, row, row >= 0, h, f, T.heads, T.width)
    if row_scale is not None:
        scale = fetch(row_scale + row, row >= 0, T)

    result = tl.full((T.width_block, T.head_block, T.walkers, 1), -float("inf") if extreme else 0, wide)
    done, longest = 0, tl.max(length)
    while done < longest:
        col, entry, live = advance(indices, order, start, length, done, T)
        done += T.steps
        terms = read(x, col, live, h, f, T.heads, T.width) if x is not None else live.to(wide)
        if col_scale is not None:
            terms *= fetch(col_scale + col, live, T)
        if values is not None:
            coefficient = per_head(values, entry, live, h, T)
        if dots is not None:
            dot = tl.sum(mine * terms, FEATURE, keep_dims=True)
            if row_scale is not None:
                dot *= scale
            write(dots, entry, live, h, 0, T.heads, 1, dot)
        if values is not None:
            terms *= coefficient
        if other is not None:
            theirs = read(other, col, live, h, f, T.heads, T.width)
            if MODE == "slopes":
                terms = leaky(mine + theirs, terms, tl.full((), slope, wide))
            else:
                terms *= gate(gate_values, entry, live, h, mine, theirs, MODE == "flipped", T).to(wide)
        if extreme:
            result = running_max(result, sign * terms, live)
        else:
            result += tl.sum(terms, STEP, keep_dims=True)

    if out is not None:
        if extreme:
            result = tl.where(length > 0, sign * result, 0)
        if row_scale is not None:
            result *= scale
        if addend is not None:
            result += read(addend, row * ADDEND_ROWS, (row >= 0) & (slot < 0), h, f, T.heads, T.width)
        deliver(out, parts, row, slot, h, f, T.heads, T.width, result)


def reduce_rows(
    work: Work,
    out: Tensor | None,
    values: Tensor | None,
    x: Tensor | None,
    *,
    mode: str = "sum",
    row_scale: Tensor | None = None,
    col_scale: Tensor | None = None,
    addend: Tensor | None = None,
    own: Tensor | None = None,
    other: Tensor | None = None,
    gate_values: Tensor | None = None,
    slope: float = 0.0,
    dots: Tensor | None = None,
) -> None:
    """Fill `out` by reducing the terms coefficient[e] * x[j] within each row. Without `x` it stands for ones.

    `mode` is "sum", "max" or "min", or a sum that first compares own[i] with other[j]: "gated" and "flipped"
    keep the open terms, and "slopes" multiplies by leaky_relu'(own[i] + other[j]).
    `dots` receives the SDDMM of `own` and `x` from the same reads; `out` may then be None.
    """
    like = x if x is not None else own
    assert like is not None
    if out is not None and not out.numel():
        return
    shape = like.shape
    tile = tile_for("product", shape[1] if len(shape) == 3 else 1, shape[-1], like.itemsize, dots is not None)
    parts, addend = parts_for(work, out), operand(addend)
    _reduce_rows(
        tile, work.size, segments=work.segments, indices=work.indices, order=work.order,
        out=out, parts=parts, dots=dots,
        values=operand(values), x=operand(x), row_scale=operand(row_scale), col_scale=operand(col_scale),
        addend=addend, own=operand(own), other=operand(other), gate_values=operand(gate_values),
        slope=slope, MODE=mode, ADDEND_ROWS=int(addend is not None and addend.dim() == len(shape)),
    )  # fmt: skip
    if out is not None:
        merge(work, mode if mode in ("max", "min") else "sum", out, parts, addend=addend)
