# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs
"""Attention forward: one pass over each row, with an online softmax."""

from functools import partial

import torch
import triton.language as tl
from torch import Tensor

from sparsegnn.kernels.cuda.blocks import (
    FEATURE,
    STEP,
    advance,
    deliver,
    features,
    heads,
    per_head,
    read,
    segment,
)
from sparsegnn.kernels.cuda.hubs import parts_for
from sparsegnn.kernels.cuda.launchers import launcher
from sparsegnn.kernels.cuda.scores import Formula, biased, dropped, keys_of, score_of
from sparsegnn.kernels.cuda.tiles import tile_for
from sparsegnn.kernels.cuda.work import Work

_LOWEST_32, _LOWEST_64 = (tl.constexpr(torch.finfo(dtype).min) for dtype in (torch.float32, torch.float64))


@partial(launcher, sizes=["threshold"])
def _attend(
    segments, indices, order, out, parts, stats, part_stats,
    a, b, v, att, bias, seed, factor: tl.float64, threshold, rescale: tl.float64,
    SCORE: tl.constexpr, BIAS_HEADS: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    row, start, length, slot = segment(segments, T)
    h, f, k = heads(T), features(T), tl.arange(0, T.key_block)[:, None, None, None]
    wide: tl.constexpr = stats.dtype.element_ty
    if a is not None:
        mine = keys_of(a, row, row >= 0, h, k, T)
    if att is not None:
        att = read(att, tl.full((), 0, tl.int32), True, h, k, T.heads, T.keys)

    if out is None:
        result = tl.full((1, T.head_block, T.walkers, 1), 0, wide)
    else:
        # Zeros from a load that reads nothing, so that the statistics share the features' threads.
        result = read(out, row, row < -1, h, f, T.heads, T.width)
    total = tl.sum(result, FEATURE, keep_dims=True)
    top = total + tl.full((), _LOWEST_64 if wide == tl.float64 else _LOWEST_32, wide)
    done, longest = 0, tl.max(length)
    while done < longest:
        col, entry, live = advance(indices, order, start, length, done, T)
        done += T.steps
        if v is not None:
            message = read(v, col, live, h, f, T.heads, T.width)
        if SCORE == "parts":
            score = per_head(b, 2 * col, live, h, T)
        elif SCORE == "bias":
            score = tl.full((1, 1, 1, 1), 0, wide)
        else:
            theirs = keys_of(b, col, live, h, k, T)
            score = score_of(mine, theirs, att, tl.full((), factor, wide), SCORE)
            if v is None:
                message = theirs
        score = biased(score, bias, entry, live, h, BIAS_HEADS, T)
        higher = tl.maximum(top, tl.max(score, STEP, keep_dims=True))
        weights, shrink = tl.exp(score - higher), tl.exp(top - higher)
        if SCORE == "parts":
            weights *= per_head(b, 2 * col + 1, live, h, T)
        top, total = higher, total * shrink + tl.sum(weights, STEP, keep_dims=True)
        if out is not None:
            kept = dropped(weights, seed, threshold, rescale, entry, h)
            result = result * shrink + tl.sum(kept * message, STEP, keep_dims=True)

    if out is not None:
        deliver(out, parts, row, slot, h, f, T.heads, T.width, result / tl.where(total == 0, 1, total))
    deliver(stats, part_stats, 2 * row.to(tl.int64), 2 * slot, h, 0, T.heads, 1, top)
    deliver(stats, part_stats, 2 * row.to(tl.int64) + 1, 2 * slot + 1, h, 0, T.heads, 1, total)


def attend(work: Work, formula: Formula, out: Tensor | None, stats: Tensor) -> None:
    """Fill `stats`, and `out` if it is given. Two scores are known besides the public ones.

    "bias" is 0, which leaves the bias. "parts" merges hubs, which is attention again: over their parts'
    results `v`, each weighing what its statistics `b` say.
    """
    kind = "attention" if work.indices is not None else "merge"
    tile = tile_for(kind, stats.shape[2], 1, stats.element_size()) if out is None else formula.tile(kind, out)
    parts = parts_for(work, out)
    part_stats = parts_for(work, stats)
    _attend(
        tile, work.size, segments=work.segments, indices=work.indices, order=work.order,
        out=out, parts=parts, stats=stats, part_stats=part_stats, **formula.arguments(),
    )  # fmt: skip
    if work.hubs is not None:
        attend(work.hubs, Formula("parts", b=part_stats, v=parts), out, stats)
