"""Launch settings. They depend on shapes alone, never on timing, so every run adds in the same order."""

from dataclasses import dataclass
from functools import cache

import triton
from torch import Tensor

from sparsegnn.kernels.storage import has_memory, in_memory

WIDEST_HEAD = 1024  # that a program can hold whole
ROW_BLOCK = 256  # numbers of one row in a program, unless it must hold a wider head
MAX_WALKERS = 256  # work lists are padded to a multiple of this, so that programs need no bounds check

# Warps, entries loaded at once by a walker, and 16-byte vectors of a row per thread.
SETTINGS = {
    "product": (4, 4, 1),
    "entries": (4, 1, 2),
    "merge": (4, 8, 1),
    "attention": (4, 4, 1),
    "gradient": (4, 2, 1),
    "nodes": (4, 8, 1),
}


@dataclass(frozen=True, eq=False)
class Tile:
    """The block [width_block, head_block, walkers, steps] that a program works on, for rows of [heads, width].

    A row takes `count` programs, `across` of them for each block of heads. Attention scores its entries
    from rows of [heads, keys].
    """

    heads: int
    width: int
    keys: int
    steps: int
    walkers: int
    head_block: int
    width_block: int
    key_block: int
    across: int
    count: int
    warps: int


# For kernels that have one index for each item, and no features.
FLAT = Tile(
    heads=1, width=1, keys=1, steps=1, walkers=512, head_block=1, width_block=1, key_block=1, across=1, count=1,
    warps=4,
)  # fmt: skip


@cache
def tile_for(kind: str, heads: int, width: int, itemsize: int, whole: bool = False, keys: int = 1) -> Tile:
    """The tile for a kind of kernel in `SETTINGS`. With `whole`, one program sees all features of a head."""
    warps, steps, vectors = SETTINGS[kind]
    width_block, key_block = triton.next_power_of_2(width), triton.next_power_of_2(keys)
    if not whole:
        width_block = min(width_block, ROW_BLOCK)
    widest = max(width_block, key_block)
    head_block = min(triton.next_power_of_2(heads), max(ROW_BLOCK // widest, 1))
    contiguous = heads if widest == 1 else max(width, keys)
    vector = min(contiguous & -contiguous, 16 // itemsize)  # as many numbers as one aligned load can take
    walkers = min(max(32 * warps * vector * vectors // (head_block * widest), 1), MAX_WALKERS)
    across = 1 if kind == "entries" else triton.cdiv(width, width_block)
    count = across * triton.cdiv(heads, head_block)
    return Tile(heads, width, keys, steps, walkers, head_block, width_block, key_block, across, count, warps)


def operand(x: Tensor | None) -> Tensor | None:
    """An operand as contiguous memory. Every tensor from a caller goes through here."""
    if x is None:
        return None
    x = x.contiguous()
    return x if has_memory(x) and not x.is_neg() else in_memory(x)
