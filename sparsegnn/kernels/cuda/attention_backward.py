# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs
"""Attention backward: one pass by rows and one by columns, each recomputing the weights.

With w an entry's weight before dropout and `kept` after it,

    d_score = kept * (grad[i] . v[j]) - w * (grad[i] . out[i])

The pass by rows leaves a `summary` [N, 4, H] of each row, so that the pass by columns finds it in one cache
line: the top score, 1 / total, grad[i] . out[i], and GAT's a[i].
"""

from functools import partial

import triton.language as tl
from torch import Tensor

from sparsegnn.kernels.cuda.blocks import (
    FEATURE,
    STEP,
    WALKER,
    advance,
    deliver,
    features,
    heads,
    leaky,
    per_head,
    read,
    segment,
    write,
)
from sparsegnn.kernels.cuda.hubs import merge, parts_for
from sparsegnn.kernels.cuda.launchers import launcher
from sparsegnn.kernels.cuda.scores import Formula, biased, dropped, keys_of, score_gradient, score_of
from sparsegnn.kernels.cuda.tiles import operand
from sparsegnn.kernels.cuda.work import Work
from sparsegnn.kernels.results import empty


@partial(launcher, sizes=["threshold"])
def _by_rows(
    segments, indices, order, d_a, a_parts, att_parts, d_scores, summary, out, stats, grad,
    a, b, v, att, bias, seed, factor: tl.float64, threshold, rescale: tl.float64,
    SCORE: tl.constexpr, BIAS_HEADS: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    row, start, length, slot = segment(segments, T)
    h, f, k = heads(T), features(T), tl.arange(0, T.key_block)[:, None, None, None]
    wide: tl.constexpr = stats.dtype.element_ty
    exists, i, scalar = row >= 0, row.to(tl.int64), tl.full((), factor, wide)
    mine, upstream = keys_of(a, i, exists, h, k, T), read(grad, i, exists, h, f, T.heads, T.width)
    if att is not None:
        att = read(att, tl.full((), 0, tl.int32), True, h, k, T.heads, T.keys)
    top, total = per_head(stats, 2 * i, exists, h, T), per_head(stats, 2 * i + 1, exists, h, T)
    inverse = 1 / tl.where(total == 0, 1, total)
    mean = tl.sum(upstream * read(out, i, exists, h, f, T.heads, T.width), FEATURE, keep_dims=True)
    # All parts of a hub write the same numbers.
    write(summary, 4 * i, exists, h, 0, T.heads, 1, top)
    write(summary, 4 * i + 1, exists, h, 0, T.heads, 1, inverse)
    write(summary, 4 * i + 2, exists, h, 0, T.heads, 1, mean)
    if SCORE == "gat":
        write(summary, 4 * i + 3, exists, h, 0, T.heads, 1, mine)

    d_mine = tl.full((T.key_block, T.head_block, T.walkers, 1), 0, wide)
    d_att = d_mine
    done, longest = 0, tl.max(length)
    while done < longest:
        col, entry, live = advance(indices, order, start, length, done, T)
        done += T.steps
        theirs = keys_of(b, col, live, h, k, T)
        message = theirs if v is None else read(v, col, live, h, f, T.heads, T.width)
        score = biased(score_of(mine, theirs, att, scalar, SCORE), bias, entry, live, h, BIAS_HEADS, T)
        weights = tl.exp(score - top) * inverse
        kept = dropped(weights, seed, threshold, rescale, entry, h)
        d_score = tl.where(
            live, kept * tl.sum(upstream * message, FEATURE, keep_dims=True) - weights * mean, 0
        )
        d_mine += score_gradient(d_score, mine, theirs, att, scalar, SCORE)
        if att is not None:
            d_att += tl.sum(d_score * leaky(mine + theirs, mine + theirs, scalar), STEP, keep_dims=True)
        if d_scores is not None:
            write(d_scores, entry, live, h, 0, T.heads, 1, d_score)

    deliver(d_a, a_parts, row, slot, h, k, T.heads, T.keys, d_mine)
    if att is not None:
        share = tl.sum(tl.where(length > 0, d_att, 0), WALKER, keep_dims=True)
        write(att_parts, tl.program_id(0) // T.count, True, h, k, T.heads, T.keys, share)


@partial(launcher, sizes=["threshold"])
def _by_columns(
    segments, indices, order, d_b, b_parts, d_v, v_parts, summary, grad,
    a, b, v, att, bias, seed, factor: tl.float64, threshold, rescale: tl.float64,
    SCORE: tl.constexpr, BIAS_HEADS: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    col, start, length, slot = segment(segments, T)
    h, f, k = heads(T), features(T), tl.arange(0, T.key_block)[:, None, None, None]
    wide: tl.constexpr = summary.dtype.element_ty
    scalar = tl.full((), factor, wide)
    mine = keys_of(b, col, col >= 0, h, k, T)
    message = mine if v is None else read(v, col, col >= 0, h, f, T.heads, T.width)
    if att is not None:
        att = read(att, tl.full((), 0, tl.int32), True, h, k, T.heads, T.keys)

    d_mine = tl.full((T.key_block, T.head_block, T.walkers, 1), 0, wide)
    d_message = tl.full((T.width_block, T.head_block, T.walkers, 1), 0, wide)
    done, longest = 0, tl.max(length)
    while done < longest:
        row, entry, live = advance(indices, order, start, length, done, T)
        done += T.steps
        i = row.to(tl.int64)
        upstream = read(grad, i, live, h, f, T.heads, T.width)
        theirs = per_head(summary, 4 * i + 3, live, h, T) if SCORE == "gat" else keys_of(a, i, live, h, k, T)
        top = per_head(summary, 4 * i, live, h, T)
        inverse = per_head(summary, 4 * i + 1, live, h, T)
        mean = per_head(summary, 4 * i + 2, live, h, T)
        score = biased(score_of(theirs, mine, att, scalar, SCORE), bias, entry, live, h, BIAS_HEADS, T)
        weights = tl.exp(score - top) * inverse
        kept = dropped(weights, seed, threshold, rescale, entry, h)
        d_score = tl.where(
            live, kept * tl.sum(upstream * message, FEATURE, keep_dims=True) - weights * mean, 0
        )
        d_mine += score_gradient(d_score, mine, theirs, att, scalar, SCORE)
        d_message += tl.sum(kept * upstream, STEP, keep_dims=True)

    if v is None:
        d_mine += d_message
    else:
        deliver(d_v, v_parts, col, slot, h, f, T.heads, T.width, d_message)
    deliver(d_b, b_parts, col, slot, h, k, T.heads, T.keys, d_mine)


def attend_backward(
    rows: Work,
    cols: Work,
    formula: Formula,
    out: Tensor,
    stats: Tensor,
    grad: Tensor,
    d_scores: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients for `a`, `b`, and `v` or `att`. `d_scores` is filled if it is given."""
    a, b, v, att = formula.a, formula.b, formula.v, formula.att
    assert a is not None and b is not None
    tile = formula.tile("gradient", out)
    summary = stats.new_empty(stats.shape[0], 4, tile.heads)
    shared = {**formula.arguments(), "grad": operand(grad), "summary": summary}

    d_a = empty(a.shape, a.dtype, a.device)
    a_parts = parts_for(rows, d_a)
    att_parts = None if att is None else att.new_empty(-(-rows.size // tile.walkers), *att.shape)
    _by_rows(
        tile, rows.size, segments=rows.segments, indices=rows.indices, order=rows.order, **shared,
        d_a=d_a, a_parts=a_parts, att_parts=att_parts, d_scores=d_scores, out=operand(out), stats=operand(stats),
    )  # fmt: skip
    merge(rows, "sum", d_a, a_parts)
    d_att = None if att_parts is None else att_parts.sum(0)
    del a_parts, att_parts  # the next pass can have their memory

    d_b = empty(b.shape, b.dtype, b.device)
    d_v = None if v is None else empty(v.shape, v.dtype, v.device)
    b_parts, v_parts = parts_for(cols, d_b), parts_for(cols, d_v)
    _by_columns(
        tile, cols.size, segments=cols.segments, indices=cols.indices, order=cols.order, **shared,
        d_b=d_b, b_parts=b_parts, d_v=d_v, v_parts=v_parts,
    )  # fmt: skip
    merge(cols, "sum", d_b, b_parts, d_v, v_parts)
    d_third = d_att if d_v is None else d_v
    assert d_third is not None
    return d_a, d_b, d_third
