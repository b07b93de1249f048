"""Softmax and fused attention kernels. See `templates.rows` for the first parameters.

A tile is a group of whole heads. GAT is computed as GATv2 with keys of width 1 and `att` = 1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, no_type_check

import numpy as np
from numba.extending import register_jitable

from sparsegnn.kernels.cpu.runtime.abi import Floats, Int32s
from sparsegnn.kernels.cpu.runtime.kernel import kernel_factory
from sparsegnn.kernels.cpu.simd.vector import (
    dropout_keep_mask,
    entry_at,
    exp,
    fma,
    head_sums,
    load,
    load_or,
    no_unroll,
    prefetch,
    store,
    where,
    zeros,
)
from sparsegnn.kernels.cpu.templates.rows import FEATURES_AHEAD


class Shape(NamedTuple):
    """What the fused kernels are compiled for."""

    heads: int
    tile_heads: int
    key_width: int
    width: int
    formula: str  # the `score` of `Backend.attention`
    bias_heads: int  # 1 if the heads share their bias


@register_jitable(inline="always")
def _score(a: Any, b: Any, att: Any, factor: float, dot: bool) -> Any:
    sums = a + b
    return head_sums(a * b) * factor if dot else head_sums(where(sums > 0, sums, sums * factor) * att)


@register_jitable(inline="always")
def _inverse(total: Any) -> Any:
    return where(total == 0, 0, 1 / total)


# fmt: off
@kernel_factory
@no_type_check
def softmax(tile_heads: int) -> Callable[..., None]:
    """Three passes over each row: for its top score, for its sum, and to write its weights."""

    def kernel(
        block: int, first: int, last: int,
        starts: Int32s, stops: Int32s, index: Int32s, order: Int32s | None, prefetch_below: int,
        scores: Floats, weights: Floats, heads: int, lowest: float,
    ) -> None:
        per_head = zeros(scores, tile_heads, 1)
        for row in range(first, last):
            begin, end = np.int64(starts[row]), np.int64(stops[row])
            for head in range(0, heads, tile_heads):
                top = per_head + lowest
                total = per_head
                for position in range(begin, end):
                    no_unroll()
                    if position < prefetch_below:
                        slot = entry_at(order, position + FEATURES_AHEAD) * heads + head
                        prefetch(scores, slot, per_head)
                        prefetch(weights, slot, per_head)
                    score = load(scores, entry_at(order, position) * heads + head, per_head)
                    top = where(score > top, score, top)
                for position in range(begin, end):
                    no_unroll()
                    total = total + exp(load(scores, entry_at(order, position) * heads + head, per_head) - top)
                inverse = _inverse(total)
                for position in range(begin, end):
                    no_unroll()
                    slot = entry_at(order, position) * heads + head
                    store(weights, slot, exp(load(scores, slot, per_head) - top) * inverse)

    return kernel


@kernel_factory
@no_type_check
def forward(shape: Shape) -> Callable[..., None]:
    """One pass with a running maximum."""
    heads, tile_heads, key_width, width, formula, bias_heads = shape
    dot = formula == "dot"

    def kernel(
        block: int, first: int, last: int,
        starts: Int32s, stops: Int32s, index: Int32s, order: Int32s | None, prefetch_below: int,
        out: Floats, stats: Floats, a: Floats, b: Floats, v: Floats | None, lowest: float,
        att: Floats | None, factor: float, bias: Floats | None, seed: int | None, threshold: int, rescale: float,
    ) -> None:
        keys, tile, per_head = zeros(a, tile_heads, key_width), zeros(a, tile_heads, width), zeros(a, tile_heads, 1)
        for row in range(first, last):
            for head in range(0, heads, tile_heads):
                query = load(a, (row * heads + head) * key_width, keys)
                attend = load_or(att, head * key_width, keys, keys + 1)
                top = per_head + lowest
                total, mixed = per_head, tile

                for position in range(np.int64(starts[row]), np.int64(stops[row])):
                    no_unroll()
                    if position < prefetch_below:
                        place = index[position + FEATURES_AHEAD] * heads + head
                        prefetch(b, place * key_width, keys)
                        prefetch(v, place * width, tile)
                        prefetch(bias, entry_at(order, position + FEATURES_AHEAD) * bias_heads, per_head)
                    place = index[position] * heads + head
                    entry = entry_at(order, position)
                    key = load(b, place * key_width, keys)
                    value = load_or(v, place * width, tile, key)
                    score = _score(query, key, attend, factor, dot)
                    if bias is not None:
                        score = score + (bias[entry] if bias_heads == 1 else load(bias, entry * heads + head, per_head))
                    # Of the new weight and the factor for the old ones, one is always 1: a single exp serves.
                    rises = score > top
                    smaller = exp(where(rises, top - score, score - top))
                    fade, weight = where(rises, smaller, 1), where(rises, 1, smaller)
                    top = where(rises, score, top)
                    total = fma(total, fade, weight)
                    if seed is not None:
                        weight = where(dropout_keep_mask(seed, entry, head, threshold, per_head), weight, 0)
                    mixed = fma(mixed, fade, weight * value)

                total = total + (top - top)  # NaN for a top score of +inf, whose weight was taken to be 1
                store(out, (row * heads + head) * width, mixed * (_inverse(total) * rescale))
                store(stats, row * 2 * heads + head, top)
                store(stats, (row * 2 + 1) * heads + head, total)

    return kernel


@kernel_factory
@no_type_check
def summarize(heads: int, tile_heads: int, width: int) -> Callable[..., None]:
    """What backward needs of each row, side by side in [N, 3, H]: top, 1 / total, and grad . out."""

    def kernel(block: int, first: int, last: int, summary: Floats, stats: Floats, out: Floats, grad: Floats) -> None:
        tile, per_head = zeros(out, tile_heads, width), zeros(out, tile_heads, 1)
        for row in range(first, last):
            for head in range(0, heads, tile_heads):
                source, target = row * 2 * heads + head, row * 3 * heads + head
                place = (row * heads + head) * width
                store(summary, target, load(stats, source, per_head))
                store(summary, target + heads, _inverse(load(stats, source + heads, per_head)))
                store(summary, target + 2 * heads, head_sums(load(grad, place, tile) * load(out, place, tile)))

    return kernel


@kernel_factory
@no_type_check
def backward(shape: Shape, side: str) -> Callable[..., None]:
    """The gradients of one side, with the weights recomputed: "rows" for `a`, "columns" for `b` and `v`.

    That side is walked, and the other is gathered. Rows bring their query, `grad` and summary; columns bring
    their key and value. `d_att` has a zeroed [H, F] for each block.
    """
    heads, tile_heads, key_width, width, formula, bias_heads = shape
    dot = formula == "dot"
    by_rows = side == "rows"
    key_is_value = formula == "gatv2" and not by_rows

    def kernel(
        block: int, first: int, last: int,
        starts: Int32s, stops: Int32s, index: Int32s, order: Int32s | None, prefetch_below: int,
        d_keys: Floats, d_v: Floats | None, d_att: Floats | None, d_scores: Floats | None,
        walked_keys: Floats, walked_features: Floats | None, walked_summary: Floats | None,
        gathered_keys: Floats, gathered_features: Floats | None, gathered_summary: Floats | None,
        att: Floats | None, factor: float, bias: Floats | None, seed: int | None, threshold: int, rescale: float,
    ) -> None:
        keys, tile = zeros(walked_keys, tile_heads, key_width), zeros(walked_keys, tile_heads, width)
        per_head = zeros(walked_keys, tile_heads, 1)
        summary = walked_summary if by_rows else gathered_summary
        for node in range(first, last):
            for head in range(0, heads, tile_heads):
                here = node * heads + head
                walked = load(walked_keys, here * key_width, keys)
                walked_vector = load_or(walked_features, here * width, tile, walked)
                attend = load_or(att, head * key_width, keys, keys + 1)
                d_walked, d_attend, d_value = keys, keys, tile

                for position in range(np.int64(starts[node]), np.int64(stops[node])):
                    no_unroll()
                    if position < prefetch_below:
                        later = np.int64(index[position + FEATURES_AHEAD])
                        prefetch(gathered_keys, (later * heads + head) * key_width, keys)
                        prefetch(gathered_features, (later * heads + head) * width, tile)
                        prefetch(gathered_summary, later * 3 * heads + head, zeros(walked_keys, heads, 3))
                        prefetch(bias, entry_at(order, position + FEATURES_AHEAD) * bias_heads, per_head)
                    there = index[position] * heads + head
                    entry = entry_at(order, position)
                    gathered = load(gathered_keys, there * key_width, keys)
                    gathered_vector = load_or(gathered_features, there * width, tile, gathered)
                    score = _score(walked, gathered, attend, factor, dot)
                    if bias is not None:
                        score = score + (bias[entry] if bias_heads == 1 else load(bias, entry * heads + head, per_head))
                    place = (node if by_rows else index[position]) * 3 * heads + head
                    weight = exp(score - load(summary, place, per_head)) * load(summary, place + heads, per_head)
                    kept = weight
                    if seed is not None:
                        kept = weight * where(dropout_keep_mask(seed, entry, head, threshold, per_head), rescale, 0)
                    row_mean = load(summary, place + 2 * heads, per_head)
                    d_score = kept * head_sums(walked_vector * gathered_vector) - weight * row_mean
                    if d_scores is not None:
                        store(d_scores, entry * heads + head, d_score)
                    if dot:
                        d_walked = fma(d_score, gathered, d_walked)
                    else:
                        d_sums = where(walked + gathered > 0, d_score, d_score * factor)
                        d_walked = d_walked + d_sums
                        d_attend = fma(d_sums, walked + gathered, d_attend)
                    d_value = fma(kept, gathered_vector, d_value)

                d_walked = d_walked * factor if dot else d_walked * attend
                if d_v is not None:
                    store(d_v, here * width, d_value)
                if key_is_value:
                    d_walked = d_walked + d_value
                store(d_keys, here * key_width, d_walked)
                if d_att is not None:
                    place = (block * heads + head) * key_width
                    store(d_att, place, load(d_att, place, keys) + d_attend)

    return kernel
