"""How a kernel declares its parameters, and how their values reach it.

A kernel is `kernel(block, first, last, *parameters)` and handles the rows `first` to `last`. Each parameter is
annotated `int`, `float` or with one of the pointer types here. With `| None` it may be left out, and the kernel
is then compiled without the branches that use it.

A launch fills a *frame* of 64-bit words: a header for the threads, then one word for each parameter.
"""

import inspect
from array import array
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, get_args

import numpy as np
import torch
from numba import types

MAX_QUEUES = 8
QUEUE_WORDS = 8  # each queue's count of claimed blocks has a cache line to itself
# The places of the header's other words. The parameters start at ARGUMENTS.
TICKETS, QUEUES, KERNEL, ROWS, BLOCKS, FIRST_BLOCK, STARTS, ARGUMENTS = range(
    MAX_QUEUES * QUEUE_WORDS, MAX_QUEUES * QUEUE_WORDS + 8
)

_ELEMENTS = {
    torch.float32: types.float32,
    torch.float64: types.float64,
    torch.bfloat16: types.uint16,
    torch.uint8: types.uint8,
    torch.int16: types.int16,
    torch.int32: types.int32,
    torch.uint32: types.uint32,
    torch.int64: types.int64,
    torch.uint64: types.uint64,
}


class Pointer:
    """A parameter that takes a tensor or an `Address` of any of `dtypes`, and arrives as a pointer."""

    dtypes: ClassVar[tuple[torch.dtype, ...]] = tuple(_ELEMENTS)


class Floats(Pointer):
    """float16 is taken too, as a float32 copy: not every CPU can convert it."""

    dtypes = (torch.float32, torch.float64, torch.bfloat16)


def written_dtype(x: torch.Tensor) -> torch.dtype:
    """The dtype in which a kernel writes features like x. `rounded` converts them back."""
    return torch.float32 if x.dtype is torch.float16 else x.dtype


def rounded(out: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`out`, of `written_dtype(like)`, in the dtype of `like`."""
    return out.half() if like.dtype is torch.float16 else out


class Integers(Pointer):
    """Integers of any width, which the kernel widens."""

    dtypes = tuple(dtype for dtype in _ELEMENTS if not dtype.is_floating_point)


class Int32s(Pointer):
    """A pointer to int32."""

    dtypes = (torch.int32,)


class Int64s(Pointer):
    """A pointer to int64."""

    dtypes = (torch.int64,)


class Address(NamedTuple):
    """Contiguous numbers that the caller keeps alive. It costs a launch less than a tensor does."""

    address: int
    dtype: torch.dtype


_ARRAY_DTYPES = {
    np.dtype(name): getattr(torch, name)
    for name in ("uint8", "int32", "uint32", "int64", "float32", "float64")
}


def address_of(numbers: np.ndarray | None) -> Address | None:
    """That of a contiguous NumPy array, or None for None."""
    if numbers is None:
        return None
    if not numbers.flags.c_contiguous:
        raise TypeError("a kernel takes contiguous arrays only")
    return Address(numbers.ctypes.data, _ARRAY_DTYPES[numbers.dtype])


def counters(count: int) -> "tuple[array[int], Address]":
    """int64 zeros for a kernel's small results, which are cheaper to read than a tensor, and their address."""
    zeros = array("q", bytes(8 * count))
    return zeros, Address(zeros.buffer_info()[0], torch.int64)


class Parameter(NamedTuple):
    """A kernel's parameter, as its annotation declares it."""

    name: str
    kind: type  # int, float or a `Pointer`
    is_optional: bool

    def numba_type(self, given: Any) -> Any:
        """The type to compile for. `given` is a pointer's dtype, or None if the argument is left out."""
        if given is None:
            if not self.is_optional:
                raise TypeError(f"the kernel's {self.name!r} must not be None")
            return types.none
        if not issubclass(self.kind, Pointer):
            return types.float64 if self.kind is float else types.int64
        if given not in self.kind.dtypes:
            raise TypeError(f"the kernel's {self.name!r} takes {self.kind.__name__}, got {given}")
        return types.CPointer(_ELEMENTS[given])


def parameters_of(function: Callable[..., None]) -> list[Parameter]:
    """The parameters that follow `block`, `first` and `last`."""
    declared = list(inspect.signature(function, eval_str=True).parameters.values())
    if [parameter.name for parameter in declared[:3]] != ["block", "first", "last"]:
        raise TypeError("a kernel's first parameters must be block, first and last")
    return [_parameter(parameter.name, parameter.annotation) for parameter in declared[3:]]


def _parameter(name: str, annotation: Any) -> Parameter:
    choices = get_args(annotation) or (annotation,)
    kind, *others = (choice for choice in choices if choice is not type(None))
    if others or not (kind in (int, float) or (isinstance(kind, type) and issubclass(kind, Pointer))):
        raise TypeError(f"the kernel's {name!r} must be annotated int, float or with a pointer type")
    if name.startswith("_"):
        raise TypeError(
            f"the kernel's {name!r} must not start with an underscore, as a launcher's own names do"
        )
    return Parameter(name, kind, type(None) in choices)
