"""The 64-bit words through which Python hands a launch to native code.

On a small graph a launch costs more than its kernel, so arguments are sorted and packed by C-level calls, in a
way that is worked out once for each sequence of argument types.
"""

import ctypes
import struct
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_ARGUMENTS = 36
MAX_LANES, LINE = 8, 8  # each lane's count of claimed blocks has a cache line, of 8 words, to itself
TICKETS, LANES, KERNEL, ROWS, BLOCKS, FIRST_BLOCK, STARTS, ARGUMENTS = range(
    MAX_LANES * LINE, MAX_LANES * LINE + 8
)

Frame = ctypes.c_int64 * (ARGUMENTS + MAX_ARGUMENTS)


class Int32s(int):
    """The address of int32 numbers that the caller keeps alive."""


class Int64s(int):
    """The address of int64 numbers that the caller keeps alive."""


def words(count: int) -> "tuple[array[int], Int64s]":
    """Zeros for a kernel's small results, which are cheaper to read than a tensor, and their address."""
    zeros = array("q", bytes(8 * count))
    return zeros, Int64s(zeros.buffer_info()[0])


Argument = Tensor | int | float | None

_KINDS: dict[type, Any] = {type(None): None, Int32s: torch.int32, Int64s: torch.int64}


class Layout(NamedTuple):
    number: object  # stands for the layout in keys
    tensors: Callable[[Sequence[Argument]], Sequence[Tensor]]  # picks them out of the arguments
    words: Callable[[Sequence[Any]], Sequence[Any]]  # picks words out of (*arguments, *addresses of tensors)
    pack: Callable[..., None]  # (frame, offset, the five words from KERNEL on, *words)
    kinds: Callable[[Sequence[torch.dtype]], list[Any]]  # each argument's type, from the tensors' dtypes


def _picker(places: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    return (
        itemgetter(*places)
        if len(places) > 1
        else itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
    )


@cache
def layout(types: tuple[type, ...]) -> Layout:
    assert len(types) <= MAX_ARGUMENTS
    tensors = [place for place, kind in enumerate(types) if issubclass(kind, Tensor)]
    given = [place for place, kind in enumerate(types) if kind is not type(None)]
    sources = [len(types) + tensors.index(place) if place in tensors else place for place in given]
    codes = ["8x" if kind is type(None) else "d" if issubclass(kind, float) else "q" for kind in types]

    def kinds(dtypes: Sequence[torch.dtype]) -> list[Any]:
        return [
            dtypes[tensors.index(i)] if i in tensors else _KINDS.get(kind, int)
            for i, kind in enumerate(types)
        ]

    pack = struct.Struct("=5q" + "".join(codes)).pack_into
    return Layout(object(), _picker(tensors), _picker(sources), pack, kinds)
