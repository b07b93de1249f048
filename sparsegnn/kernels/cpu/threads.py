"""Running a kernel over blocks of rows, on as many threads as torch uses.

A kernel is `kernel(block, first, last, *arguments)`, and handles rows `first` to `last`. A thread claims
blocks from a lane of its own, which keeps its rows in its cache from call to call, and then from the others'.
The blocks depend on the input alone, so results do not depend on the thread count.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core.typing import signature
from numba.extending import intrinsic, register_jitable
from torch import Tensor

from sparsegnn.kernels.cpu.compiler import Kernel, build
from sparsegnn.kernels.cpu.frames import (
    ARGUMENTS,
    BLOCKS,
    FIRST_BLOCK,
    KERNEL,
    LANES,
    LINE,
    MAX_ARGUMENTS,
    MAX_LANES,
    ROWS,
    STARTS,
    TICKETS,
    Argument,
    Frame,
    layout,
)
from sparsegnn.kernels.forking import is_forked_child
from sparsegnn.kernels.storage import has_memory, in_memory

ROW_COST = 4  # what starting and storing a row costs, in entries
_WORK_PER_THREAD = 1 << 19  # numbers to touch; less does not repay moving them between cores

_code: dict[tuple[Any, ...], int] = {}
_contiguous, _address, _is_negated = Tensor.contiguous, Tensor.data_ptr, Tensor.is_neg
_offset = Tensor.storage_offset
_dtype = attrgetter("dtype")


@intrinsic
def _claim(typing: Any, frame: Any, word: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        return builder.atomic_rmw("add", builder.gep(args[0], [args[1]]), ir.IntType(64)(1), "monotonic")

    return signature(types.int64, frame, types.int64), emit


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
        slots = [KERNEL, *range(ARGUMENTS, ARGUMENTS + MAX_ARGUMENTS)]
        address, *words = [builder.load(builder.gep(args[0], [word(slot)])) for slot in slots]
        kind = ir.FunctionType(ir.VoidType(), [word] * (3 + MAX_ARGUMENTS))
        builder.call(builder.inttoptr(address, kind.as_pointer()), [*args[1:], *words])

    return signature(types.void, frame, types.int64, types.int64, types.int64), emit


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
        blocks, lanes, ticket = frame[BLOCKS], max(frame[LANES], 1), _claim(frame, TICKETS)
        for turn in range(lanes):
            lane = (ticket + turn) % lanes
            first, last = blocks * lane // lanes, blocks * (lane + 1) // lanes
            block = first + _claim(frame, lane * LINE)
            while block < last:
                _invoke(
                    frame, frame[FIRST_BLOCK] + block, _boundary(frame, block), _boundary(frame, block + 1)
                )
                block = first + _claim(frame, lane * LINE)

    return work


@cache
def _entry_point() -> Any:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(build(((_worker,), torch.int64)))


def _torch_openmp() -> Any:
    """`GOMP_parallel` of the very runtime that torch calls, whose threads are already awake."""
    if sys.platform != "linux" or is_forked_child():
        return None
    region = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    # The loader binds torch to the global scope first, where LD_PRELOAD puts Intel's or LLVM's runtime.
    region = region and getattr(ctypes.CDLL(None), "GOMP_parallel", region)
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
    number, pick_tensors, pick_words, pack, kinds = layout(tuple(map(type, arguments)))
    tensors = tuple(map(_contiguous, pick_tensors(arguments)))
    key: tuple[Any, ...] = (kernel, number, *map(_dtype, tensors))
    if (code := _code.get(key)) is None:
        if torch.float16 in key[2:]:  # not every CPU converts it, so torch does
            wide = [x.float() if isinstance(x, Tensor) and x.dtype is torch.float16 else x for x in arguments]
            return launch(kernel, wide, rows, blocks, work, indptr, first_block)
        code = _code[key] = build((kernel, int, int, int, *kinds(key[2:])))
    places = tuple(map(_address, tensors))
    may_lack_memory = 0 in places or any(map(_offset, tensors))
    if (may_lack_memory and not all(map(has_memory, tensors))) or any(map(_is_negated, tensors)):
        written_out = [in_memory(x) if isinstance(x, Tensor) else x for x in arguments]
        return launch(kernel, written_out, rows, blocks, work, indptr, first_block)
    frame, starts = Frame(), 0 if indptr is None else indptr.data_ptr()
    pack(frame, 8 * KERNEL, code, rows, blocks, first_block, starts, *pick_words((*arguments, *places)))
    if work < 2 * _WORK_PER_THREAD:
        _entry_point()(frame)
    else:
        _run(frame, min(work // _WORK_PER_THREAD, blocks))


def _run(frame: Any, useful: int) -> None:
    work = _entry_point()
    threads = 1 if useful == 1 else torch.get_num_threads()
    frame[LANES] = min(threads, MAX_LANES)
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
