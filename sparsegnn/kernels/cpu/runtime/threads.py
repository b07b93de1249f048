"""Running a kernel over blocks of rows, on as many threads as torch uses.

A thread claims blocks from a queue of its own, which keeps its rows in its cache from call to call, and then
from the others'. The blocks depend on the input alone, so results do not depend on the thread count.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core.typing import signature
from numba.extending import intrinsic, register_jitable

from sparsegnn.compat import TORCH_EXTENSION
from sparsegnn.kernels.cpu.runtime.abi import (
    ARGUMENTS,
    BLOCKS,
    FIRST_BLOCK,
    KERNEL,
    MAX_QUEUES,
    QUEUE_WORDS,
    QUEUES,
    ROWS,
    STARTS,
    TICKETS,
)
from sparsegnn.kernels.cpu.runtime.compiler import build
from sparsegnn.kernels.forking import is_forked_child

ROW_COST = 4  # what starting and storing a row costs, in entries
_WORK_PER_THREAD = 1 << 17  # numbers to touch; less does not repay moving them between cores


class Grid(NamedTuple):
    """The rows of a launch, and how they are cut into blocks."""

    rows: int
    blocks: int = 1
    work: int = 0  # about how many numbers the launch touches, which decides the number of threads
    starts: int = 0  # the address of an int32 `indptr`, for blocks of equal work rather than of equal rows
    first_block: int = 0  # the number that the kernel sees for the first block


def blocks_for(size: int) -> int:
    """The number of blocks for `size` numbers in rows of equal cost."""
    return min(size // (1 << 13) + 1, 256)


@intrinsic
def _claim(typing: Any, frame: Any, word: Any) -> Any:
    """Add 1 to `frame[word]` atomically, and return what it held."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        return builder.atomic_rmw("add", builder.gep(args[0], [args[1]]), ir.IntType(64)(1), "monotonic")

    return signature(types.int64, frame, types.int64), emit


def pointer_to(element: Any) -> Any:
    """An intrinsic that takes a word as the address of numbers of that Numba type."""
    kind = types.CPointer(element)

    @intrinsic
    def pointer(typing: Any, word: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
            return builder.inttoptr(args[0], context.get_value_type(kind))

        return signature(kind, word), emit

    return pointer


_starts = pointer_to(types.int32)


@intrinsic
def invoke(typing: Any, kernel: Any, block: Any, first: Any, last: Any, words: Any, start: Any) -> Any:
    """Call the kernel at an address on one block. Its arguments are `words[start:]`."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
        arguments = [*args[1:4], builder.gep(args[4], [args[5]])]
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), arguments)

    word = types.int64
    return signature(types.void, word, word, word, word, words, word), emit


@register_jitable
def _boundary(frame: Any, block: int) -> int:
    """The first row of a block. Given row starts, blocks hold equal work rather than equal rows."""
    rows, blocks, starts = frame[ROWS], frame[BLOCKS], _starts(frame[STARTS])
    if frame[STARTS] == 0:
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
        blocks, queues = frame[BLOCKS], max(frame[QUEUES], 1)
        ticket = _claim(frame, TICKETS)
        for turn in range(queues):
            queue = (ticket + turn) % queues
            first, last = blocks * queue // queues, blocks * (queue + 1) // queues
            block = first + _claim(frame, queue * QUEUE_WORDS)
            while block < last:
                low, high = _boundary(frame, block), _boundary(frame, block + 1)
                invoke(frame[KERNEL], frame[FIRST_BLOCK] + block, low, high, frame, ARGUMENTS)
                block = first + _claim(frame, queue * QUEUE_WORDS)

    return work


@cache
def _entry_point() -> Any:
    address = build(_worker, (), types.void(types.CPointer(types.int64)), from_frame=False)
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)


def _torch_openmp() -> Any:
    """`GOMP_parallel` of the very runtime that torch calls, whose threads are already awake."""
    if sys.platform != "linux" or is_forked_child():
        return None
    linked = getattr(ctypes.CDLL(TORCH_EXTENSION), "GOMP_parallel", None)
    if linked is None:
        return None
    # The loader binds torch to the global scope first, where LD_PRELOAD puts Intel's or LLVM's runtime.
    parallel = getattr(ctypes.CDLL(None), "GOMP_parallel", linked)
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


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


def run(frame: Any, blocks: int, size: int) -> None:
    """Run the kernel of a filled frame to the end. `size` is the grid's `work`."""
    work = _entry_point()
    useful = 1 if size < 2 * _WORK_PER_THREAD else min(size // _WORK_PER_THREAD, blocks)
    if useful == 1:
        work(frame)
        return
    threads = torch.get_num_threads()
    frame[QUEUES] = min(threads, MAX_QUEUES)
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
