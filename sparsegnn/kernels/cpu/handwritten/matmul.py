"""Products of a tall matrix with a small one, as stages of a chain: a linear map and its gradients.

BLAS is tuned for square matrices, returns memory that faults page by page, and cannot take rows as another kernel
makes them.
"""

from collections.abc import Callable, Sequence
from typing import no_type_check

import torch
from torch import Tensor

from sparsegnn.kernels.cpu.runtime.abi import Floats
from sparsegnn.kernels.cpu.runtime.chain import Scratch, Stage, stage
from sparsegnn.kernels.cpu.runtime.kernel import kernel_factory
from sparsegnn.kernels.cpu.runtime.threads import Grid
from sparsegnn.kernels.cpu.simd.vector import load, store, zeros
from sparsegnn.kernels.cpu.templates.products import TILE, add_products
from sparsegnn.kernels.results import CPU

Source = str | Scratch

_BLOCK_ROWS = 192
_MOST_BLOCKS = 1024
_MOST_PARTS = 64


# fmt: off
@kernel_factory
@no_type_check
def _product(tile_width: int) -> Callable[..., None]:
    """The columns `begin` to `end` of out = addend + a @ b; or if `transposed`, of out[block] = addend + a.T @ b."""

    def kernel(
        block: int, first: int, last: int, out: Floats, a: Floats, b: Floats, addend: Floats | None,
        addend_stride: int, transposed: int, inner: int, width: int, begin: int, end: int,
    ) -> None:
        tile = zeros(b, 1, tile_width)
        if transposed:
            top, bottom = 0, inner  # the rows of the result
            first_term, last_term = first, last  # what each of them sums over
            row_step, step = 1, inner  # a's strides along those two
            base = block * inner * width
        else:
            top, bottom = first, last
            first_term, last_term = 0, inner
            row_step, step = inner, 1
            base = 0
        for start in range(begin, end, tile_width):
            add_products(
                tile, top, bottom, first_term, last_term, out, base + start, None, width, addend, addend_stride,
                a, 0, row_step, step, b, start, None, width,
            )

    return kernel


@kernel_factory
@no_type_check
def _row_sum(tile_width: int) -> Callable[..., None]:
    """The columns `begin` to `end` of out[block] += the sum of a's rows."""

    def kernel(block: int, first: int, last: int, out: Floats, a: Floats, width: int, begin: int, end: int) -> None:
        tile = zeros(a, 1, tile_width)
        for start in range(begin, end, tile_width):
            total = tile
            for row in range(first, last):
                total = total + load(a, row * width + start, tile)
            store(out, block * width + start, load(out, block * width + start, tile) + total)

    return kernel
# fmt: on


def _spans(width: int, dtype: torch.dtype) -> list[tuple[int, dict[str, int]]]:
    """The width of a tile and the columns that it covers: whole tiles, then a narrower one."""
    tile = TILE * 4 // dtype.itemsize
    rest = width % tile
    spans = [(tile, 0, width - rest), (rest, width - rest, width)]
    return [(size, {"width": width, "begin": begin, "end": end}) for size, begin, end in spans if begin < end]


def multiply(
    dtype: torch.dtype, inner: int, width: int, out: Source, a: Source, b: str, **addend: Source | int
) -> list[Stage]:
    """out = a [rows, inner] @ b [inner, width], plus `addend` with its `addend_stride` if they are given."""
    given = {"out": out, "a": a, "b": b, "addend_stride": 0, **addend}
    return [
        stage(_product(tile), transposed=0, inner=inner, **given, **span)
        for tile, span in _spans(width, dtype)
    ]


def add_outer(dtype: torch.dtype, inner: int, width: int, parts: str, a: Source, b: Source) -> list[Stage]:
    """parts[block] += a.T @ b for a [rows, inner] and b [rows, width]."""
    given = {"out": parts, "a": a, "b": b, "addend": parts, "addend_stride": width}
    return [
        stage(_product(tile), transposed=1, inner=inner, **given, **span)
        for tile, span in _spans(width, dtype)
    ]


def add_rows(dtype: torch.dtype, width: int, parts: str, a: Source) -> list[Stage]:
    """parts[block] += the sum of the rows of a [rows, width]."""
    return [stage(_row_sum(tile), out=parts, a=a, **span) for tile, span in _spans(width, dtype)]


def grid_of_rows(rows: int, inner: int, width: int, work: int = 0, starts: int = 0) -> Grid:
    """For products [rows, inner] @ [inner, width], beside other `work`."""
    return Grid(
        rows, min(rows // _BLOCK_ROWS + 1, _MOST_BLOCKS), work + rows * inner * max(width, 16) // 4, starts
    )


def grid_of_parts(rows: int, inner: int, width: int, widest: int, work: int = 0, starts: int = 0) -> Grid:
    """For their gradients. Each block adds to parts of its own, which together are smaller than the operands."""
    blocks = min(rows // max(2 * _BLOCK_ROWS, 8 * widest) + 1, _MOST_PARTS)
    blocks += blocks > 1 and blocks % 2
    return Grid(rows, blocks, work + rows * inner * max(width, 16) // 2, starts)


def zeroed_parts(grid: Grid, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A part of that shape for each block."""
    blocks = () if grid.blocks == 1 else (grid.blocks,)
    return torch.zeros(*blocks, *shape, dtype=dtype, device=CPU)


def added_up(grid: Grid, *parts: Tensor | None) -> Sequence[Tensor | None]:
    """The total of each of `zeroed_parts`."""
    return parts if grid.blocks == 1 else [None if part is None else part.sum(0) for part in parts]
