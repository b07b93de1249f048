"""The typed product and its weights' gradient. The sums of a run of pairs stay in the cache, and are never stored."""

from collections.abc import Callable
from typing import Any, no_type_check

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from sparsegnn.kernels.cpu.runtime.abi import Floats, Int32s, Int64s
from sparsegnn.kernels.cpu.runtime.kernel import kernel_factory
from sparsegnn.kernels.cpu.runtime.threads import Grid
from sparsegnn.kernels.cpu.simd.vector import entry_at, fma, load, load_or, no_unroll, prefetch, store, zeros
from sparsegnn.kernels.cpu.templates.products import TILE, add_products
from sparsegnn.kernels.cpu.templates.rows import FEATURES_AHEAD
from sparsegnn.kernels.cpu.templates.search import first_above
from sparsegnn.kernels.cpu.templates.tiles import tile_size
from sparsegnn.kernels.entries import Entries
from sparsegnn.kernels.results import empty
from sparsegnn.kernels.typed import Pairs

_RUN = 48  # pairs whose sums are multiplied at once
_PARTS = 32  # into which the pairs are cut for the weights' gradient, beside the cuts between types


# fmt: off
@register_jitable(inline="always")
@no_type_check
def _sum_pairs(
    tile: Any, tile_width: int, low: int, high: int, sums: Any, place: int,
    indptr: Any, index: Any, order: Any, values: Any, x: Any, depth: int, nnz: int,
) -> None:
    """SpMM of the pairs `low` to `high`, into `sums` from `place` on. The last tile overlaps the one before."""
    scalar = zeros(x, 1, 1)
    for begin in range(0, depth, tile_width):
        start = min(begin, depth - tile_width)
        for pair in range(low, high):
            total = tile
            for position in range(np.int64(indptr[pair]), np.int64(indptr[pair + 1])):
                no_unroll()
                if position + FEATURES_AHEAD < nnz:
                    prefetch(x, index[position + FEATURES_AHEAD] * depth + start, tile)
                value = load_or(values, entry_at(order, position), scalar, scalar + 1)
                total = fma(value, load(x, index[position] * depth + start, tile), total)
            store(sums, place + (pair - low) * depth + start, total)


@kernel_factory
@no_type_check
def _product(gathered: int, tile_width: int, rest: int) -> Callable[..., None]:
    """Each block adds to its own rows of `out`, a type at a time. A head's width is whole tiles and the `rest`."""
    tail_width = rest or 1

    def kernel(
        block: int, first: int, last: int, indptr: Int32s, index: Int32s, order: Int32s | None, nnz: int,
        values: Floats | None, x: Floats, sums: Floats, rows: Int32s, heads: int, inner: int, width: int,
        out: Floats, weight: Floats, type_starts: Int32s, types: int,
    ) -> None:
        wide, tile, tail = zeros(x, 1, gathered), zeros(x, 1, tile_width), zeros(x, 1, tail_width)
        depth, stride, end = heads * inner, heads * width, width - rest
        place = block * _RUN * depth
        for kind in range(types):
            stop = np.int64(type_starts[kind + 1])
            start = first_above(rows, np.int64(type_starts[kind]), stop, first - 1)
            stop = first_above(rows, start, stop, last - 1)
            for low in range(start, stop, _RUN):
                high = min(low + _RUN, stop)
                _sum_pairs(wide, gathered, low, high, sums, place, indptr, index, order, values, x, depth, nnz)
                for head in range(heads):
                    summed, matrix = place - low * depth + head * inner, (kind * heads + head) * inner * width
                    for column in range(0, end, tile_width):
                        add_products(
                            tile, low, high, 0, inner, out, head * width + column, rows, stride, out, stride,
                            sums, summed, depth, 1, weight, matrix + column, None, width,
                        )
                    if rest:
                        add_products(
                            tail, low, high, 0, inner, out, head * width + end, rows, stride, out, stride,
                            sums, summed, depth, 1, weight, matrix + end, None, width,
                        )

    return kernel


@kernel_factory
@no_type_check
def _outer(gathered: int, tile_width: int, rest: int) -> Callable[..., None]:
    """Its "rows" are parts: pairs of one type, from one of `cuts` to the next. Each has a matrix in `out`."""
    tail_width = rest or 1

    def kernel(
        block: int, first: int, last: int, indptr: Int32s, index: Int32s, order: Int32s | None, nnz: int,
        values: Floats | None, x: Floats, sums: Floats, rows: Int32s, heads: int, inner: int, width: int,
        out: Floats, y: Floats, cuts: Int32s, slots: Int64s,
    ) -> None:
        wide, tile, tail = zeros(x, 1, gathered), zeros(x, 1, tile_width), zeros(x, 1, tail_width)
        depth, stride, end = heads * inner, heads * width, width - rest
        place = block * _RUN * depth
        for part in range(first, last):
            stop = np.int64(cuts[part + 1])
            for low in range(np.int64(cuts[part]), stop, _RUN):
                high = min(low + _RUN, stop)
                _sum_pairs(wide, gathered, low, high, sums, place, indptr, index, order, values, x, depth, nnz)
                for head in range(heads):
                    summed, matrix = place - low * depth + head * inner, (slots[part] * heads + head) * inner * width
                    for column in range(0, end, tile_width):
                        add_products(
                            tile, 0, inner, low, high, out, matrix + column, None, width, out, width,
                            sums, summed, 1, depth, y, head * width + column, rows, stride,
                        )
                    if rest:
                        add_products(
                            tail, 0, inner, low, high, out, matrix + end, None, width, out, width,
                            sums, summed, 1, depth, y, head * width + end, rows, stride,
                        )

    return kernel
# fmt: on


def _launch(
    kernel: Any, grid: Grid, pairs: Pairs, values: Tensor | None, x: Tensor, width: int, **arguments: Any
) -> None:
    _, heads, inner = x.shape
    indptr, index, order = pairs.entries.csr
    grid = grid._replace(work=(pairs.entries.nnz + pairs.rows.nnz * max(width, 16) // 8) * heads * inner)
    sums = empty((grid.blocks, _RUN, heads * inner), x.dtype)
    tile = min(TILE * 4 // x.itemsize, width)
    kernel(min(heads * inner, tile_size(x.dtype)), tile, width % tile).launch(
        grid, indptr=indptr, index=index, order=order, nnz=pairs.entries.nnz, values=values, x=x, sums=sums,
        rows=pairs.rows.row, heads=heads, inner=inner, width=width, **arguments,
    )  # fmt: skip


def typed_spmm(pairs: Pairs, values: Tensor | None, x: Tensor, weight: Tensor) -> Tensor:
    """See `Backend.typed_spmm`. A row's sum does not depend on the blocks, so they may follow the threads."""
    types, heads, _, width = weight.shape
    rows = pairs.rows.shape[0]
    out = empty((rows, heads, width), x.dtype).zero_()
    if out.numel() and weight.numel():
        blocks = max(min(pairs.rows.nnz // (4 * _RUN * types), 64), 2 * torch.get_num_threads())
        grid = Grid(rows, blocks, starts=pairs.rows.csr.indptr.data_ptr())
        arguments = {"weight": weight.contiguous(), "type_starts": pairs.types.csr.indptr, "types": types}
        _launch(_product, grid, pairs, values, x.contiguous(), width, out=out, **arguments)
    return out


def _parts(types: Entries) -> tuple[Tensor, Tensor, Tensor]:
    """The cuts between parts, each part's slot, and the type of each slot after the types' own."""
    starts = types.csr.indptr
    regular = torch.arange(0, types.nnz, max(types.nnz // _PARTS, 8 * _RUN), dtype=torch.int32, device="cpu")
    cuts = torch.cat([starts, regular]).unique()
    slots = types.row[cuts[:-1]].long()
    is_later = cuts[:-1] != starts[slots]
    owners = slots[is_later]
    slots[is_later] = types.shape[0] + torch.arange(len(owners), device="cpu")
    return cuts, slots, owners


def typed_outer(pairs: Pairs, values: Tensor | None, x: Tensor, y: Tensor) -> Tensor:
    """See `Backend.typed_outer`."""
    types = pairs.types.shape[0]
    cuts, slots, owners = pairs.types.derived("cpu parts", lambda: _parts(pairs.types))
    out = empty((types + len(owners), *x.shape[1:], y.shape[2]), x.dtype).zero_()
    if out.numel() and len(slots):
        grid = Grid(len(slots), min(len(slots), 2 * _PARTS), starts=cuts.data_ptr())
        _launch(_outer, grid, pairs, values, x.contiguous(), y.shape[2], out=out, y=y, cuts=cuts, slots=slots)
    out[:types].index_add_(0, owners, out[types:].clone())
    return out.resize_(types, *out.shape[1:])
