"""SpMM and SDDMM, which walk each row once per tile of features. See `templates.rows` for the first parameters."""

from collections.abc import Callable
from functools import cache
from typing import no_type_check

import numpy as np
import torch

from sparsegnn.kernels.cpu.runtime.abi import Floats, Int32s
from sparsegnn.kernels.cpu.runtime.kernel import kernel_factory
from sparsegnn.kernels.cpu.simd.vector import (
    entry_at,
    fma,
    head_sums,
    load,
    load_or,
    no_unroll,
    prefetch,
    store,
    zeros,
)
from sparsegnn.kernels.cpu.templates.rows import FEATURES_AHEAD, VALUES_AHEAD, Passes, Roles
from sparsegnn.kernels.cpu.templates.tiles import Tile, tiles

ROLES = Roles(outputs=("out",), per_row=("sddmm_lhs", "row_scale"), once=("addend",))


@cache
def passes(heads: int, width: int, dtype: torch.dtype) -> Passes:
    """The launches of `product` that cover [heads, width] features."""
    return [(product(tile), span) for tile, span in tiles(heads, width, dtype)]


# fmt: off
@kernel_factory
@no_type_check
def product(shape: Tile) -> Callable[..., None]:
    """SpMM into `out`, SDDMM with `sddmm_lhs` into `dots`, or both on one gather of `x`."""
    tile_heads, tile_width, is_whole_row = shape
    is_narrow = tile_heads * tile_width <= 16  # one register: four accumulators hide the FMA latency

    def kernel(
        block: int, first: int, last: int,
        starts: Int32s, stops: Int32s, index: Int32s, order: Int32s | None, prefetch_below: int,
        out: Floats | None, x: Floats, values: Floats | None, row_scale: Floats | None, col_scale: Floats | None,
        addend: Floats | None, addend_stride: int, dots: Floats | None, sddmm_lhs: Floats | None,
        heads: int, width: int, begin: int, end: int,
    ) -> None:
        if is_whole_row:
            heads, width, begin, end = tile_heads, tile_width, 0, tile_width
        tile, per_head, scalar = zeros(x, tile_heads, tile_width), zeros(x, tile_heads, 1), zeros(x, 1, 1)
        stride = heads * width
        one = scalar + 1
        for row in range(first, last):
            for head in range(0, heads, tile_heads):
                for start in range(begin, end, tile_width):
                    offset = head * width + start
                    total = second = third = fourth = tile
                    scale = load_or(row_scale, row, scalar, one)
                    mine = load_or(sddmm_lhs, row * stride + offset, tile, tile) * scale

                    for position in range(np.int64(starts[row]), np.int64(stops[row])):
                        no_unroll()
                        if position < prefetch_below:
                            place = index[position + FEATURES_AHEAD] * stride + offset
                            prefetch(x, place, tile)
                            if order is not None:
                                place = order[position + VALUES_AHEAD] * heads + head
                                prefetch(values, place, per_head)
                                prefetch(dots, place, per_head)
                        col = index[position]
                        slot = entry_at(order, position) * heads + head
                        term = load(x, col * stride + offset, tile)
                        weight = load_or(col_scale, col, scalar, one)
                        if dots is not None:
                            dot = head_sums(mine * term) * weight
                            store(dots, slot, dot + load(dots, slot, per_head) if start else dot)
                        total = fma(weight * load_or(values, slot, per_head, one), term, total)
                        if is_narrow:
                            total, second, third, fourth = second, third, fourth, total

                    if out is not None:
                        if is_narrow:
                            total = (total + second) + (third + fourth)
                        extra = load_or(addend, row * addend_stride + offset, tile, tile)
                        store(out, row * stride + offset, fma(total, scale, extra))

    return kernel


@kernel_factory
@no_type_check
def dots_as_given(heads: int, width: int) -> Callable[..., None]:
    """SDDMM along the entries as they are given, for features that fit one tile. Its "rows" are entries."""
    size = heads * width

    def kernel(
        block: int, first: int, last: int, row: Int32s, col: Int32s, prefetch_below: int, dots: Floats,
        a: Floats, b: Floats,
    ) -> None:
        tile = zeros(a, heads, width)
        for entry in range(first, last):
            if entry < prefetch_below:
                prefetch(a, row[entry + FEATURES_AHEAD] * size, tile)
                prefetch(b, col[entry + FEATURES_AHEAD] * size, tile)
            store(dots, entry * heads, head_sums(load(a, row[entry] * size, tile) * load(b, col[entry] * size, tile)))

    return kernel
