"""Softmax and fused attention kernels. See `schedule` for the leading arguments.

A tile is a group of whole heads. GAT is computed as GATv2 with keys of width 1 and `att` = 1.
"""

from collections.abc import Callable
from typing import Any, no_type_check

import numpy as np
from numba.extending import register_jitable

from sparsegnn.kernels.cpu.schedule import LOOKAHEAD
from sparsegnn.kernels.cpu.vector import (
    entry_at,
    exp,
    fma,
    head_sums,
    load,
    load_or,
    prefetch,
    real,
    rolled,
    store,
    survivors,
    where,
    zeros,
)


@register_jitable(inline="always")
def _score(a: Any, b: Any, att: Any, factor: float, dot: bool) -> Any:
    sums = a + b
    return head_sums(a * b) * factor if dot else head_sums(where(sums > 0, sums, sums * factor) * att)


@register_jitable(inline="always")
def _inverse(total: Any) -> Any:
    return where(total == 0, 0, 1 / total)


# fmt: off
@no_type_check
def softmax(tile_heads: int) -> Callable[..., None]:
    def kernel(
        block: int, first: int, last: int, starts: Any, stops: Any, index: Any, order: Any, ahead: int,
        scores: Any, weights: Any, heads: int, lowest: int,
    ) -> None:
        per_head = zeros(scores, tile_heads, 1)
        for row in range(first, last):
            begin, end = np.int64(starts[row]), np.int64(stops[row])
            for head in range(0, heads, tile_heads):
                top, total = per_head + real(lowest), per_head
                for position in range(begin, end):
                    rolled()
                    if position < ahead:
                        slot = entry_at(order, position + LOOKAHEAD) * heads + head
                        prefetch(scores, slot, per_head)
                        prefetch(weights, slot, per_head)
                    score = load(scores, entry_at(order, position) * heads + head, per_head)
                    top = where(score > top, score, top)
                for position in range(begin, end):
                    rolled()
                    total = total + exp(load(scores, entry_at(order, position) * heads + head, per_head) - top)
                inverse = _inverse(total)
                for position in range(begin, end):
                    rolled()
                    slot = entry_at(order, position) * heads + head
                    store(weights, slot, exp(load(scores, slot, per_head) - top) * inverse)

    return kernel


@no_type_check
def forward(
    heads: int, tile_heads: int, key_width: int, width: int, formula: str, bias_heads: int
) -> Callable[..., None]:
    """One pass with a running maximum."""
    dot = formula == "dot"

    def kernel(
        block: int, first: int, last: int, starts: Any, stops: Any, index: Any, order: Any, ahead: int,
        out: Any, stats: Any, a: Any, b: Any, v: Any, att: Any, factor: int, bias: Any,
        seed: Any, threshold: int, rescale: int, lowest: int,
    ) -> None:
        keys, tile, per_head = zeros(a, tile_heads, key_width), zeros(a, tile_heads, width), zeros(a, tile_heads, 1)
        for row in range(first, last):
            for head in range(0, heads, tile_heads):
                query = load(a, (row * heads + head) * key_width, keys)
                attend = load_or(att, head * key_width, keys, keys + 1)
                top, total, mixed = per_head + real(lowest), per_head, tile

                for position in range(np.int64(starts[row]), np.int64(stops[row])):
                    rolled()
                    if position < ahead:
                        place = index[position + LOOKAHEAD] * heads + head
                        prefetch(b, place * key_width, keys)
                        prefetch(v, place * width, tile)
                        prefetch(bias, entry_at(order, position + LOOKAHEAD) * bias_heads, per_head)
                    place, entry = index[position] * heads + head, entry_at(order, position)
                    key = load(b, place * key_width, keys)
                    value = load_or(v, place * width, tile, key)
                    score = _score(query, key, attend, real(factor), dot)
                    if bias is not None:
                        score = score + (bias[entry] if bias_heads == 1 else load(bias, entry * heads + head, per_head))
                    # Of the new weight and the factor for the old ones, one is always 1: a single exp serves.
                    rises = score > top
                    smaller = exp(where(rises, top - score, score - top))
                    fade, weight = where(rises, smaller, 1), where(rises, 1, smaller)
                    top, total = where(rises, score, top), fma(total, fade, weight)
                    if seed is not None:
                        weight = where(survivors(seed, entry, head, threshold, per_head), weight, 0)
                    mixed = fma(mixed, fade, weight * value)

                total = total + (top - top)  # NaN for a top score of +inf, whose weight was taken to be 1
                store(out, (row * heads + head) * width, mixed * (_inverse(total) * real(rescale)))
                store(stats, row * 2 * heads + head, top)
                store(stats, (row * 2 + 1) * heads + head, total)

    return kernel


@no_type_check
def summarize(heads: int, tile_heads: int, width: int) -> Callable[..., None]:
    """What backward needs of each row, side by side in [N, 3, H]: top, 1 / total, and grad . out."""

    def kernel(block: int, first: int, last: int, summary: Any, stats: Any, out: Any, grad: Any) -> None:
        tile, per_head = zeros(out, tile_heads, width), zeros(out, tile_heads, 1)
        for row in range(first, last):
            for head in range(0, heads, tile_heads):
                source, target, place = row * 2 * heads + head, row * 3 * heads + head, (row * heads + head) * width
                store(summary, target, load(stats, source, per_head))
                store(summary, target + heads, _inverse(load(stats, source + heads, per_head)))
                store(summary, target + 2 * heads, head_sums(load(grad, place, tile) * load(out, place, tile)))

    return kernel


@no_type_check
def backward(
    heads: int, tile_heads: int, key_width: int, width: int, formula: str, bias_heads: int, by_rows: bool
) -> Callable[..., None]:
    """The gradients of one side, with the weights recomputed: by rows for `a`, by columns for `b` and `v`.

    "Near" is the side that is walked and "far" the side that is gathered. Rows bring their query, `grad` and
    summary; columns bring their key and value. `d_att` has a zeroed [H, F] for each block.
    """
    dot, key_is_value = formula == "dot", formula == "gatv2" and not by_rows

    def kernel(
        block: int, first: int, last: int, starts: Any, stops: Any, index: Any, order: Any, ahead: int,
        d_keys: Any, d_v: Any, near_keys: Any, near_features: Any, near_summary: Any,
        far_keys: Any, far_features: Any, far_summary: Any, att: Any, d_att: Any, d_scores: Any,
        factor: int, bias: Any, seed: Any, threshold: int, rescale: int,
    ) -> None:
        keys, tile = zeros(near_keys, tile_heads, key_width), zeros(near_keys, tile_heads, width)
        per_head = zeros(near_keys, tile_heads, 1)
        summary = near_summary if by_rows else far_summary
        for node in range(first, last):
            for head in range(0, heads, tile_heads):
                here = node * heads + head
                near = load(near_keys, here * key_width, keys)
                features = load_or(near_features, here * width, tile, near)
                attend = load_or(att, head * key_width, keys, keys + 1)
                d_near, d_attend, d_value = keys, keys, tile

                for position in range(np.int64(starts[node]), np.int64(stops[node])):
                    rolled()
                    if position < ahead:
                        later = np.int64(index[position + LOOKAHEAD])
                        prefetch(far_keys, (later * heads + head) * key_width, keys)
                        prefetch(far_features, (later * heads + head) * width, tile)
                        prefetch(far_summary, later * 3 * heads + head, zeros(near_keys, heads, 3))
                        prefetch(bias, entry_at(order, position + LOOKAHEAD) * bias_heads, per_head)
                    there, entry = index[position] * heads + head, entry_at(order, position)
                    far = load(far_keys, there * key_width, keys)
                    gathered = load_or(far_features, there * width, tile, far)
                    score = _score(near, far, attend, real(factor), dot)
                    if bias is not None:
                        score = score + (bias[entry] if bias_heads == 1 else load(bias, entry * heads + head, per_head))
                    place = (node if by_rows else index[position]) * 3 * heads + head
                    weight = exp(score - load(summary, place, per_head)) * load(summary, place + heads, per_head)
                    kept = weight
                    if seed is not None:
                        kept = weight * where(survivors(seed, entry, head, threshold, per_head), real(rescale), 0)
                    d_score = kept * head_sums(features * gathered) - weight * load(summary, place + 2 * heads, per_head)
                    if d_scores is not None:
                        store(d_scores, entry * heads + head, d_score)
                    if dot:
                        d_near = fma(d_score, far, d_near)
                    else:
                        d_sums = where(near + far > 0, d_score, d_score * real(factor))
                        d_near, d_attend = d_near + d_sums, fma(d_sums, near + far, d_attend)
                    d_value = fma(kept, gathered, d_value)

                d_near = d_near * real(factor) if dot else d_near * attend
                if d_v is not None:
                    store(d_v, here * width, d_value)
                if key_is_value:
                    d_near = d_near + d_value
                store(d_keys, here * key_width, d_near)
                if d_att is not None:
                    place = (block * heads + head) * key_width
                    store(d_att, place, load(d_att, place, keys) + d_attend)

    return kernel
