"""Running a kernel over blocks of rows, on as many threads as torch uses.

A kernel is `kernel(block, first, last, *arguments)`, and handles rows `first` to `last`. Threads claim blocks
from an atomic counter. The blocks depend on the input alone, so results do not depend on the thread count.
"""

import ctypes
import os
import struct
import sys
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core.typing import signature
from numba.extending import intrinsic, register_jitable
from torch import Tensor

from sparsegnn.kernels.cpu.compiler import Kernel, addresses, build

Argument = Tensor | array | int | float | None

ROW_COST = 4  # what starting and storing a row costs, in entries
_WORK_PER_THREAD = 1 << 16  # numbers to touch; less does not repay waking a thread
_MAX_ARGUMENTS = 36
# The frame that threads share, in 64-bit words. The counter has a cache line to itself.
_COUNTER, _KERNEL, _ROWS, _BLOCKS, _FIRST_BLOCK, _STARTS, _ARGUMENTS = 0, 8, 9, 10, 11, 12, 13
_PADDING = [0] * _MAX_ARGUMENTS


@intrinsic
def _claim(typing: Any, frame: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        return builder.atomic_rmw("add", args[0], ir.IntType(64)(1), "monotonic")

    return signature(types.int64, frame), emit


@intrinsic
def _starts(typing: Any, word: Any) -> Any:
    kind = types.CPointer(types.int32)
    return signature(kind, word), lambda context, builder, sig, args: builder.inttoptr(
        args[0], context.get_value_type(kind)
    )


@intrinsic
def _invoke(typing: Any, frame: Any, block: Any, first: Any, last: Any) -> Any:
    """Every argument is one word, and on 64-bit systems a function ignores the words it does not declare."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
        word = ir.IntType(64)
        slots = [_KERNEL, *range(_ARGUMENTS, _ARGUMENTS + _MAX_ARGUMENTS)]
        address, *words = [builder.load(builder.gep(args[0], [word(slot)])) for slot in slots]
        kind = ir.FunctionType(ir.VoidType(), [word] * (3 + _MAX_ARGUMENTS))
        builder.call(builder.inttoptr(address, kind.as_pointer()), [*args[1:], *words])

    return signature(types.void, frame, types.int64, types.int64, types.int64), emit


@register_jitable
def _boundary(frame: Any, block: int) -> int:
    """The first row of a block. Given row starts, blocks hold equal work rather than equal rows."""
    rows, blocks, starts = frame[_ROWS], frame[_BLOCKS], _starts(frame[_STARTS])
    if frame[_STARTS] == 0:
        return rows * block // blocks
    wanted = (starts[rows] + ROW_COST * rows) * block // blocks
    low, high = 0, rows
    while low < high:
        middle = (low + high) >> 1
        if starts[middle] + ROW_COST * middle < wanted:
            low = middle + 1
        else:
            high = middle
    return low


def _worker() -> Callable[..., None]:
    def work(frame: Any) -> None:
        block = _claim(frame)
        while block < frame[_BLOCKS]:
            _invoke(frame, frame[_FIRST_BLOCK] + block, _boundary(frame, block), _boundary(frame, block + 1))
            block = _claim(frame)

    return work


@cache
def _entry_point() -> Any:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(build(((_worker,), torch.int64)))


def _torch_openmp() -> Any:
    """`GOMP_parallel` of the very runtime that torch loaded, whose threads are already awake."""
    if sys.platform != "linux":
        return None
    region = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if region is not None:
        region.argtypes, region.restype = (
            [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint],
            None,
        )
    return region


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="sparsegnn")


def _after_fork() -> None:
    """A child has none of its parent's threads, and OpenMP would wait for them for ever."""
    global _openmp
    _openmp = None
    _pool.cache_clear()


_openmp = _torch_openmp()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def spread(size: int) -> int:
    """The number of blocks for `size` numbers in rows of equal cost."""
    return min(size // (1 << 13) + 1, 256)


def launch(
    kernel: Kernel,
    arguments: Sequence[Argument],
    rows: int,
    blocks: int = 1,
    work: int = 0,
    indptr: Tensor | None = None,
    first_block: int = 0,
) -> None:
    """Run `kernel` to the end. Tensors that it writes must be contiguous, and not float16."""
    key: list[Any] = [kernel, int, int, int]
    words = [0] * _KERNEL + [0, rows, blocks, first_block, 0 if indptr is None else indptr.data_ptr()]
    alive = []
    for argument in arguments:
        if argument is None:
            key.append(None)
            words.append(0)
        elif isinstance(argument, int):
            key.append(int)
            words.append(argument)
        elif isinstance(argument, float):
            key.append(int)
            words.append(struct.unpack("q", struct.pack("d", argument))[0])
        elif isinstance(argument, array):  # of int64: small results, cheaper to read than a tensor's
            key.append(torch.int64)
            words.append(argument.buffer_info()[0])
        else:
            # Not every CPU converts float16, so torch does.
            tensor = (argument.float() if argument.dtype is torch.float16 else argument).contiguous()
            address = tensor.data_ptr()
            if not address and tensor.numel():
                raise TypeError(
                    f"a {type(argument).__name__} without memory of its own cannot be computed on"
                )
            alive.append(tensor)
            key.append(tensor.dtype)
            words.append(address)
    words[_KERNEL] = addresses.get(tuple(key)) or build(tuple(key))
    frame = array("q", words + _PADDING)
    _run(frame.buffer_info()[0], 1 if work < 2 * _WORK_PER_THREAD else min(work // _WORK_PER_THREAD, blocks))


def _run(frame: int, useful: int) -> None:
    work = _entry_point()
    threads = 1 if useful == 1 else torch.get_num_threads()
    if threads == 1:
        work(frame)
    elif _openmp is not None:
        _openmp(work, frame, threads, 0)  # torch's own team size: OpenMP is slow to resize a team
    else:
        helpers = [_pool().submit(work, frame) for _ in range(min(threads, useful) - 1)]
        try:
            work(frame)
        finally:  # the caller frees the frame and the tensors, also after Ctrl-C
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
