"""Softmax and fused attention kernels. See `templates.rows` for the first parameters.

A tile is a group of whole heads. GAT is computed as GATv2 with keys of width 1 and `att` = 1.

A row goes in chunks of entries, whose scores wait on the stack. With few heads, one `exp` then serves several entries.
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
    load_per_head,
    no_unroll,
    on_stack,
    prefetch,
    repeated,
    store,
    where,
    zeros,
)
from sparsegnn.kernels.cpu.templates.rows import FEATURES_AHEAD

_CHUNK = 64  # entries


class Shape(NamedTuple):
    """What the fused kernels are compiled for."""

    heads: int
    tile_heads: int
    key_width: int
    width: int
    formula: str  # the `score` of `Backend.attention`
    bias_heads: int  # 1 if the heads share their bias
    lanes: int  # of a register

    @property
    def slot(self) -> int:
        """The numbers that an entry has in a chunk: its heads, padded so that entries tile a register."""
        return 1 << (self.tile_heads - 1).bit_length()

    @property
    def together(self) -> int:
        """The entries that share an `exp`."""
        return max(self.lanes // self.slot, 1)

    @property
    def summary_rows(self) -> int:
        """See `backward`."""
        return 4 if self.formula == "gat" else 3


@register_jitable(inline="always")
def _score(a: Any, b: Any, att: Any, factor: float, dot: bool) -> Any:
    sums = a + b
    return head_sums(a * b) * factor if dot else head_sums(where(sums > 0, sums, sums * factor) * att)


@register_jitable(inline="always")
def _bias(bias: Any, entry: int, head: int, heads: int, per_head: Any) -> Any:
    return per_head + bias[entry] if heads == 1 else load(bias, entry * heads + head, per_head)


@register_jitable(inline="always")
def _exponentiate(chunk: Any, count: int, slot: int, together: int, top: Any) -> None:
    """Replace the scores of `count` entries by exp(score - top). `top` is a block for entries that go `together`."""
    for place in range(0, count * slot, together * slot):
        no_unroll()
        store(chunk, place, exp(load(chunk, place, top) - top))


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
    """One pass, with a running maximum from chunk to chunk."""
    heads, tile_heads, key_width, width, formula, bias_heads, _ = shape
    dot, slot, together, chunk_size = formula == "dot", shape.slot, shape.together, _CHUNK * shape.slot
    has_values = formula != "gatv2"  # else `v` is `b`

    def kernel(
        block: int, first: int, last: int,
        starts: Int32s, stops: Int32s, index: Int32s, order: Int32s | None, prefetch_below: int,
        out: Floats, stats: Floats, a: Floats, b: Floats, v: Floats, lowest: float,
        att: Floats | None, factor: float, bias: Floats | None, seed: int | None, threshold: int, rescale: float,
    ) -> None:
        keys, tile, per_head = zeros(a, tile_heads, key_width), zeros(a, tile_heads, width), zeros(a, tile_heads, 1)
        chunk, several = on_stack(per_head, chunk_size), zeros(a, together, slot)
        for row in range(first, last):
            start, stop = np.int64(starts[row]), np.int64(stops[row])
            for head in range(0, heads, tile_heads):
                attend = load_or(att, head * key_width, keys, keys + 1)
                top = per_head + lowest
                total, mixed = per_head, tile
                low = start
                while low < stop:
                    high, before = min(low + _CHUNK, stop), top
                    query = load(a, (row * heads + head) * key_width, keys)
                    for position in range(low, high):
                        no_unroll()
                        if position < prefetch_below:
                            place = index[position + FEATURES_AHEAD] * heads + head
                            prefetch(b, place * key_width, keys)
                            if has_values:
                                prefetch(v, place * width, tile)
                            prefetch(bias, entry_at(order, position + FEATURES_AHEAD) * bias_heads, per_head)
                        key = load(b, (index[position] * heads + head) * key_width, keys)
                        score = _score(query, key, attend, factor, dot)
                        if bias is not None:
                            score = score + _bias(bias, entry_at(order, position), head, bias_heads, per_head)
                        store(chunk, (position - low) * slot, score)
                        top = where(score > top, score, top)
                    _exponentiate(chunk, high - low, slot, together, repeated(top, several))
                    if low > start:
                        fade = exp(before - top)
                        total, mixed = total * fade, mixed * fade
                    for position in range(low, high):
                        no_unroll()
                        place = (position - low) * slot
                        weight = load(chunk, place, per_head)
                        total = total + weight
                        if seed is not None:
                            is_kept = dropout_keep_mask(seed, entry_at(order, position), head, threshold, per_head)
                            store(chunk, place, where(is_kept, weight, 0))
                        value = load(v, (index[position] * heads + head) * width, tile)
                        mixed = fma(load_per_head(chunk, place, tile), value, mixed)
                    low = high

                store(out, (row * heads + head) * width, mixed * (_inverse(total) * rescale))
                store(stats, row * 2 * heads + head, top)
                store(stats, (row * 2 + 1) * heads + head, total)

    return kernel


@kernel_factory
@no_type_check
def backward(shape: Shape, side: str) -> Callable[..., None]:
    """The gradients of one side, with the weights recomputed: "rows" for `a`, "columns" for `b` and `v`.

    That side is walked, and the other is gathered. Rows bring their query and `grad`; columns bring their key and
    value. `d_att` has a zeroed [H, F] for each block. The pass by rows reads `stats` and `out`, and leaves side by side
    in `summary` all that the other needs of a row's heads: top, 1 / total, grad . out, and GAT's query.
    """
    heads, tile_heads, key_width, width, formula, bias_heads, _ = shape
    dot, slot, together, chunk_size = formula == "dot", shape.slot, shape.together, _CHUNK * shape.slot
    by_columns = side == "columns"
    key_is_value = formula == "gatv2" and by_columns
    summary_rows = shape.summary_rows
    # Where a gathered key lies in `gathered_keys`, which for GAT's columns is the summary.
    in_summary = formula == "gat" and by_columns
    key_stride, key_offset = (4 * heads, 3 * heads) if in_summary else (heads * key_width, 0)

    def kernel(
        block: int, first: int, last: int,
        starts: Int32s, stops: Int32s, index: Int32s, order: Int32s | None, prefetch_below: int,
        d_keys: Floats, d_v: Floats | None, d_att: Floats | None, d_scores: Floats | None,
        walked_keys: Floats, walked_features: Floats | None, gathered_keys: Floats, gathered_features: Floats | None,
        stats: Floats | None, out: Floats | None, summary: Floats | None,
        att: Floats | None, factor: float, bias: Floats | None, seed: int | None, threshold: int, rescale: float,
    ) -> None:
        keys, tile = zeros(walked_keys, tile_heads, key_width), zeros(walked_keys, tile_heads, width)
        per_head, several = zeros(walked_keys, tile_heads, 1), zeros(walked_keys, together, slot)
        chunk, d_chunk = on_stack(per_head, chunk_size), on_stack(per_head, chunk_size)
        for node in range(first, last):
            stop = np.int64(stops[node])
            for head in range(0, heads, tile_heads):
                here = node * heads + head
                walked = load(walked_keys, here * key_width, keys)
                walked_vector = load_or(walked_features, here * width, tile, walked)
                attend = load_or(att, head * key_width, keys, keys + 1)
                d_walked, d_attend, d_value = keys, keys, tile
                top = inverse = row_mean = per_head
                if stats is not None:
                    top = load(stats, node * 2 * heads + head, per_head)
                    inverse = _inverse(load(stats, (node * 2 + 1) * heads + head, per_head))
                    row_mean = head_sums(walked_vector * load(out, here * width, tile))
                    if summary is not None:
                        place = node * summary_rows * heads + head
                        store(summary, place, top)
                        store(summary, place + heads, inverse)
                        store(summary, place + 2 * heads, row_mean)
                        if summary_rows == 4:
                            store(summary, place + 3 * heads, walked)

                low = np.int64(starts[node])
                while low < stop:
                    high = min(low + _CHUNK, stop)
                    for position in range(low, high):
                        no_unroll()
                        if position < prefetch_below:
                            later = np.int64(index[position + FEATURES_AHEAD])
                            if not in_summary:
                                prefetch(gathered_keys, later * key_stride + head * key_width, keys)
                            prefetch(gathered_features, (later * heads + head) * width, tile)
                            if by_columns:
                                prefetch(summary, later * summary_rows * heads, zeros(walked_keys, heads, summary_rows))
                            prefetch(bias, entry_at(order, position + FEATURES_AHEAD) * bias_heads, per_head)
                        other = np.int64(index[position])
                        gathered = load(gathered_keys, other * key_stride + key_offset + head * key_width, keys)
                        score = _score(walked, gathered, attend, factor, dot)
                        if bias is not None:
                            score = score + _bias(bias, entry_at(order, position), head, bias_heads, per_head)
                        if by_columns:
                            top = load_or(summary, other * summary_rows * heads + head, per_head, top)
                        store(chunk, (position - low) * slot, score - top)
                    _exponentiate(chunk, high - low, slot, together, several)

                    for position in range(low, high):
                        no_unroll()
                        other, entry = np.int64(index[position]), entry_at(order, position)
                        gathered = load(gathered_keys, other * key_stride + key_offset + head * key_width, keys)
                        gathered_vector = load_or(gathered_features, (other * heads + head) * width, tile, gathered)
                        if by_columns:
                            inverse = load_or(summary, (other * summary_rows + 1) * heads + head, per_head, top)
                            row_mean = load_or(summary, (other * summary_rows + 2) * heads + head, per_head, top)
                        kept = weight = load(chunk, (position - low) * slot, per_head) * inverse
                        if seed is not None:
                            kept = weight * where(dropout_keep_mask(seed, entry, head, threshold, per_head), rescale, 0)
                        d_score = kept * head_sums(walked_vector * gathered_vector) - weight * row_mean
                        if d_scores is not None:
                            store(d_scores, entry * heads + head, d_score)
                        store(chunk, (position - low) * slot, kept)
                        store(d_chunk, (position - low) * slot, d_score)

                    # A loop of its own leaves the registers to the sums.
                    for position in range(low, high):
                        no_unroll()
                        other, place = np.int64(index[position]), (position - low) * slot
                        gathered = load(gathered_keys, other * key_stride + key_offset + head * key_width, keys)
                        d_keyed = load_per_head(d_chunk, place, keys)
                        if dot:
                            d_walked = fma(d_keyed, gathered, d_walked)
                        else:
                            d_sums = where(walked + gathered > 0, d_keyed, d_keyed * factor)
                            d_walked = d_walked + d_sums
                            d_attend = fma(d_sums, walked + gathered, d_attend)
                        gathered_vector = load_or(gathered_features, (other * heads + head) * width, tile, gathered)
                        d_value = fma(load_per_head(chunk, place, tile), gathered_vector, d_value)
                    low = high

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
