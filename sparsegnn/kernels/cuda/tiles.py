"""Launch settings. They depend on shapes alone, never on timing, so every run adds in the same order."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from sparsegnn.kernels.cuda.work import MAX_WALKERS
from sparsegnn.kernels.storage import has_memory, in_memory

WIDEST_HEAD = 1024  # that a program can hold whole
ROW_BLOCK = 256  # numbers of one row in a program, unless it must hold a wider head

Options = Mapping[str, bool]  # of Triton's compiler
FUSED: Options = {"enable_fp_fusion": True}  # Triton 3.9 warns that this will stop being its default

# Warps, entries loaded at once by a walker, and 16-byte vectors of a row per thread.
SETTINGS = {
    "product": (4, 4, 1),
    "entries": (4, 1, 2),
    "merge": (4, 8, 1),
    "attention": (4, 4, 1),
    "gradient": (4, 2, 1),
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


def launch(kernel: Any, tile: Tile, items: int, options: Options = FUSED, /, **arguments: Any) -> None:
    """Give each item a walker of `kernel`, on the current stream of the GPU that holds its first argument.

    `arguments` has all the kernel's parameters by name, but for the last, which is the tile.
    """
    names = _parameter_names(kernel.fn)
    if arguments.keys() != names.keys():
        raise TypeError(f"{kernel.fn.__name__} takes {sorted(names)}, got {sorted(arguments)}")
    if not items:
        return
    values = [arguments[name] for name in names]
    first = values[0]
    if first.is_cuda and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            return launch(kernel, tile, items, options, **arguments)
    programs = -(-items // tile.walkers) * tile.count
    kernel[(programs,)](*values, tile, num_warps=tile.warps, **options)


@cache
def _parameter_names(function: Any) -> dict[str, None]:
    return dict.fromkeys(list(inspect.signature(function).parameters)[:-1])


def operand(x: Tensor | None) -> Tensor | None:
    """An operand as contiguous memory. Every tensor from a caller goes through here."""
    if x is None:
        return None
    x = x.contiguous()
    return x if has_memory(x) and not x.is_neg() else in_memory(x)
