"""Kernels that walk each row once per tile of features. See `schedule` for the leading arguments."""

from collections.abc import Callable
from typing import Any, no_type_check

import numpy as np

from sparsegnn.kernels.cpu.schedule import FAR_AHEAD, LOOKAHEAD
from sparsegnn.kernels.cpu.vector import (
    entry_at,
    fma,
    head_sums,
    load,
    load_or,
    prefetch,
    real,
    rolled,
    store,
    where,
    zeros,
)


# fmt: off
@no_type_check
def product(tile_heads: int, tile_width: int, whole: bool, counting: bool, flipped: bool) -> Callable[..., None]:
    """SpMM into `out`, SDDMM with `mate` into `dots`, or both on one gather of `x`; gated if `own` is given."""
    narrow = tile_heads * tile_width <= 16  # one register: sums take turns, or each would wait for the last

    def kernel(
        block: int, first: int, last: int, starts: Any, stops: Any, index: Any, order: Any, ahead: int,
        out: Any, mate: Any, row_scale: Any, own: Any,
        x: Any, values: Any, col_scale: Any, dots: Any, other: Any, gate_values: Any, addend_stride: int,
        addend: Any, heads: int, width: int, begin: int, end: int,
    ) -> None:
        if whole:
            heads, width, begin, end = tile_heads, tile_width, 0, tile_width
        tile, per_head, scalar = zeros(x, tile_heads, tile_width), zeros(x, tile_heads, 1), zeros(x, 1, 1)
        stride, one = heads * width, scalar + 1
        for row in range(first, last):
            for head in range(0, heads, tile_heads):
                for start in range(begin, end, tile_width):
                    offset = head * width + start
                    total = second = third = fourth = tile
                    scale = load_or(row_scale, row, scalar, one)
                    mine = load_or(mate, row * stride + offset, tile, tile) * scale
                    reference = load_or(own, row * stride + offset, tile, tile)

                    for position in range(np.int64(starts[row]), np.int64(stops[row])):
                        rolled()
                        if position < ahead:
                            place = index[position + LOOKAHEAD] * stride + offset
                            prefetch(x, place, tile)
                            prefetch(other, place, tile)
                            if order is not None:
                                place = order[position + FAR_AHEAD] * heads + head
                                prefetch(values, place, per_head)
                                prefetch(dots, place, per_head)
                        col, slot = index[position], entry_at(order, position) * heads + head
                        term = tile + 1 if counting else load(x, col * stride + offset, tile)
                        if own is not None:
                            theirs = load(other, col * stride + offset, tile)
                            gate = load_or(gate_values, slot, per_head, one)
                            is_open = gate * reference == theirs if flipped else reference == gate * theirs
                            term = term * where(is_open, 1, 0)
                        weight = load_or(col_scale, col, scalar, one)
                        if dots is not None:
                            dot = head_sums(mine * term) * weight
                            store(dots, slot, dot + load(dots, slot, per_head) if start else dot)
                        total = fma(weight * load_or(values, slot, per_head, one), term, total)
                        if narrow:
                            total, second, third, fourth = second, third, fourth, total

                    if out is not None:
                        if narrow:
                            total = (total + second) + (third + fourth)
                        extra = load_or(addend, row * addend_stride + offset, tile, tile)
                        store(out, row * stride + offset, fma(total, scale, extra))

    return kernel


@no_type_check
def extremum(tile_heads: int, tile_width: int, whole: bool) -> Callable[..., None]:
    """Row maxima, or with `sign` -1 minima."""

    def kernel(
        block: int, first: int, last: int, starts: Any, stops: Any, index: Any, order: Any, ahead: int,
        out: Any, x: Any, values: Any, sign: int, heads: int, width: int, begin: int, end: int,
    ) -> None:
        if whole:
            heads, width, begin, end = tile_heads, tile_width, 0, tile_width
        tile, per_head = zeros(x, tile_heads, tile_width), zeros(x, tile_heads, 1)
        stride = heads * width
        for row in range(first, last):
            for head in range(0, heads, tile_heads):
                for start in range(begin, end, tile_width):
                    offset = head * width + start
                    best = tile - np.inf
                    for position in range(np.int64(starts[row]), np.int64(stops[row])):
                        rolled()
                        if position < ahead:
                            prefetch(x, index[position + LOOKAHEAD] * stride + offset, tile)
                        term = load(x, index[position] * stride + offset, tile) * sign
                        if values is not None:
                            term = term * load(values, entry_at(order, position) * heads + head, per_head)
                        best = where((term > best) | (term != term), term, best)
                    store(out, row * stride + offset, best * sign if stops[row] > starts[row] else tile)

    return kernel


@no_type_check
def gatv2(tile_heads: int, tile_width: int, whole: bool) -> Callable[..., None]:
    """GATv2's `scores` if `att` is given, else the sums of `grad` times the slopes into `out`."""

    def kernel(
        block: int, first: int, last: int, starts: Any, stops: Any, index: Any, order: Any, ahead: int,
        out: Any, a: Any, b: Any, att: Any, scores: Any, grad: Any, slope: int,
        heads: int, width: int, begin: int, end: int,
    ) -> None:
        if whole:
            heads, width, begin, end = tile_heads, tile_width, 0, tile_width
        tile, per_head = zeros(a, tile_heads, tile_width), zeros(a, tile_heads, 1)
        stride = heads * width
        for row in range(first, last):
            for head in range(0, heads, tile_heads):
                for start in range(begin, end, tile_width):
                    offset = head * width + start
                    mine, total = load(a, row * stride + offset, tile), tile
                    for position in range(np.int64(starts[row]), np.int64(stops[row])):
                        rolled()
                        if position < ahead:
                            prefetch(b, index[position + LOOKAHEAD] * stride + offset, tile)
                        slot = entry_at(order, position) * heads + head
                        sums = mine + load(b, index[position] * stride + offset, tile)
                        slopes = where(sums > 0, 1, real(slope))
                        if att is not None:
                            score = head_sums(sums * slopes * load(att, offset, tile))
                            store(scores, slot, score + load(scores, slot, per_head) if start else score)
                        if grad is not None:
                            total = fma(load(grad, slot, per_head), slopes, total)
                    if out is not None:
                        store(out, row * stride + offset, total)

    return kernel
