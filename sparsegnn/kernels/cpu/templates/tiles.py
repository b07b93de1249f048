"""How a row's [heads, width] features are cut into tiles that fit the registers."""

from functools import cache
from typing import NamedTuple

import torch

from sparsegnn.kernels.backend import sum_dtype
from sparsegnn.kernels.cpu.simd.registers import REGISTER_BYTES

_TILE_REGISTERS = 8
# A product holds only its sums, and a few of those on the stack cost less than a second walk over the row.
_PRODUCT_REGISTERS = 16


class Tile(NamedTuple):
    """The block of features that a kernel is compiled for."""

    heads: int
    width: int
    is_whole_row: bool


Span = dict[str, int]  # the arguments `heads`, `width`, and `begin` and `end` of the features of each head


def tile_size(dtype: torch.dtype, registers: int = _TILE_REGISTERS) -> int:
    """How many numbers a kernel can accumulate in registers."""
    return registers * max(REGISTER_BYTES, 32) // sum_dtype(dtype).itemsize


@cache
def heads_per_tile(heads: int, width: int, dtype: torch.dtype, registers: int = _TILE_REGISTERS) -> int:
    """The most heads that fit in a tile and divide `heads`, and at least one."""
    most = min(heads, tile_size(dtype, registers) // max(width, 1))
    return next((count for count in range(most, 1, -1) if heads % count == 0), 1)


def tiles(heads: int, width: int, dtype: torch.dtype) -> list[tuple[Tile, Span]]:
    """The launches of a product that cover [heads, width] features with tiles of a bounded number of shapes."""

    def span(begin: int, end: int) -> Span:
        return {"heads": heads, "width": width, "begin": begin, "end": end}

    size = tile_size(dtype, _PRODUCT_REGISTERS)
    if not heads or not width:
        return []
    if width <= size:
        group = heads_per_tile(heads, width, dtype, _PRODUCT_REGISTERS)
        return [(Tile(group, width, is_whole_row=group == heads), span(0, width))]
    rest = width % size
    launches = [(Tile(1, size, is_whole_row=False), span(0, width - rest))]
    if rest:
        launches.append((Tile(1, rest, is_whole_row=False), span(width - rest, width)))
    return launches
