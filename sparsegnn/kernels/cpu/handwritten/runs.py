"""Runs of sorted, distinct entries. Two of them meet in one pass, where torch would sort or search.

That pass records a byte for each step of the merge. Replaying the steps compares nothing and so waits for no load,
and it writes results of the exact size. No branch in either depends on which run comes next.
"""

from collections.abc import Callable
from typing import Any, no_type_check

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core.typing import signature
from numba.extending import intrinsic, register_jitable
from torch import Tensor

from sparsegnn.kernels.cpu.runtime.abi import Floats, Int32s, Int64s, Integers, counters
from sparsegnn.kernels.cpu.runtime.kernel import kernel_factory
from sparsegnn.kernels.cpu.runtime.threads import Grid
from sparsegnn.kernels.cpu.simd.vector import no_unroll
from sparsegnn.kernels.entries import Entries
from sparsegnn.kernels.host_algebra import Alignment, Run
from sparsegnn.kernels.results import empty

_BLOCK_ENTRIES = 1 << 14  # of both runs together. A block is two segments.
_MAX_BLOCKS = 256
_WORK_PER_ENTRY = 8

# A step holds 1 in its low half if it takes an entry of a, and in its high half if one of b. With single bits, LLVM
# would see that the masks made from them are conditions, and branch.
_TAKES_A, _TAKES_B = 1, 16
# A segment's words: its first entry in a and in b, and its numbers of steps and of shared positions.
_A_START, _B_START, _STEPS, _SHARED, _SEGMENT_WORDS = range(5)


def run_length(entries: Entries, start: int) -> int:
    """See `HostAlgebra.run_length`."""
    stop, address = counters(1)
    _run_end().launch(Grid(entries.nnz), row=entries.row, col=entries.col, start=start, stop=address)
    return stop[0] - start


def align_runs(a: Run, b: Run) -> Alignment:
    """See `HostAlgebra.align_runs`."""
    a_size, b_size = a[0].shape[0], b[0].shape[0]
    grid = _grid(a_size + b_size)
    steps = empty((a_size + b_size,), torch.uint8)
    segments = empty((grid.rows, _SEGMENT_WORDS), torch.int64)
    shared, address = counters(grid.blocks)
    _align().launch(
        grid, a_row=a[0], a_col=a[1], b_row=b[0], b_col=b[1], a_size=a_size, b_size=b_size,
        steps=steps, segments=segments, count=grid.rows, shared=address,
    )  # fmt: skip
    return Alignment(steps, segments, a_size, b_size, sum(shared))


def run_union(alignment: Alignment, a: Run, b: Run) -> Run:
    """See `HostAlgebra.run_union`."""
    steps, segments, a_size, b_size, shared = alignment
    size = (a_size + b_size - shared,)
    row, col = empty(size, torch.int32), empty(size, torch.int32)
    _union().launch(
        _grid(a_size + b_size), steps=steps, segments=segments,
        a_row=a[0], a_col=a[1], b_row=b[0], b_col=b[1], row=row, col=col,
    )  # fmt: skip
    return row, col


def union_slots(alignment: Alignment, dtype: torch.dtype) -> Tensor:
    """See `HostAlgebra.union_slots`."""
    steps, segments, a_size, b_size, _ = alignment
    slots = empty((a_size + b_size,), dtype)
    _slots().launch(_grid(a_size + b_size), steps=steps, segments=segments, a_size=a_size, slots=slots)
    return slots


def union_sum(alignment: Alignment, a_val: Tensor, b_val: Tensor) -> Tensor:
    """See `HostAlgebra.union_sum`."""
    steps, segments, a_size, b_size, shared = alignment
    tail = a_val.shape[1:]
    width = tail[0] if tail else 1
    out = empty((a_size + b_size - shared, *tail), a_val.dtype)
    _sum(width == 1).launch(
        _grid(a_size + b_size, width), steps=steps, segments=segments, a_val=a_val, b_val=b_val, width=width, out=out
    )  # fmt: skip
    return out


def run_intersection(alignment: Alignment, a: Run) -> tuple[Run, Tensor, Tensor]:
    """See `HostAlgebra.run_intersection`."""
    steps, segments, a_size, b_size, shared = alignment
    row, col, in_a, in_b = [empty((shared,), torch.int32) for _ in range(4)]
    _intersection().launch(
        _grid(a_size + b_size), steps=steps, segments=segments,
        a_row=a[0], a_col=a[1], row=row, col=col, in_a=in_a, in_b=in_b,
    )  # fmt: skip
    return (row, col), in_a, in_b


def _grid(entries: int, width: int = 1) -> Grid:
    """A grid whose rows are the segments."""
    blocks = min(entries // _BLOCK_ENTRIES + 1, _MAX_BLOCKS)
    return Grid(2 * blocks, blocks, entries * max(_WORK_PER_ENTRY, width))


@intrinsic
def _masked(typing: Any, number: Any, mask: Any) -> Any:
    """A float if `mask` is -1, and +0 if it is 0. A conditional would branch, and a product would spread NaN."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        word = ir.IntType(number.bitwidth)
        bits = builder.and_(builder.bitcast(args[0], word), builder.trunc(args[1], word))
        return builder.bitcast(bits, args[0].type)

    return signature(number, number, types.int64), emit


# fmt: off
@register_jitable
@no_type_check
def _key(run: Any, entry: int) -> int:
    return np.int64(run[0][entry]) << 32 | run[1][entry]


@register_jitable
@no_type_check
def _split(a: Any, b: Any, a_size: int, b_size: int, before: int) -> tuple[int, int]:
    """How many entries of a and of b are among the first `before` of both. A shared position is not cut in two."""
    low, high = max(before - b_size, 0), min(before, a_size)
    while low < high:
        middle = (low + high) >> 1
        if _key(a, middle) <= _key(b, before - middle - 1):
            low = middle + 1
        else:
            high = middle
    j = before - low
    return low, j + (low > 0 and j < b_size and _key(a, low - 1) == _key(b, j))


@register_jitable
@no_type_check
def _step(a: Any, b: Any, i: int, j: int, steps: Any, n: int) -> tuple[int, int]:
    """Go past the smaller of the two next entries, or past both, and record that in `steps[n]`."""
    x, y = _key(a, i), _key(b, j)
    takes_a, takes_b = np.int64(x <= y), np.int64(y <= x)
    steps[n] = takes_a * _TAKES_A + takes_b * _TAKES_B
    return i + takes_a, j + takes_b


@register_jitable
@no_type_check
def _finish(a: Any, b: Any, start: Any, reached: Any, stop: Any, n: int, steps: Any, segments: Any, segment: int) -> int:
    """Take a segment's remaining steps from `steps[n]` on, describe it, and return how many positions are shared."""
    i, j = reached
    while i < stop[0] and j < stop[1]:
        i, j = _step(a, b, i, j, steps, n)
        n += 1
    end = n + stop[0] - i + stop[1] - j
    for rest in range(n, end):
        steps[rest] = _TAKES_A if i < stop[0] else _TAKES_B
    at, shared = segment * _SEGMENT_WORDS, stop[0] + stop[1] - end
    segments[at + _A_START], segments[at + _B_START] = start
    segments[at + _STEPS], segments[at + _SHARED] = end - start[0] - start[1], shared
    return shared


@register_jitable
@no_type_check
def _segment(segments: Any, segment: int) -> tuple[int, int, int, int]:
    """A segment's first entries i and j, its number of steps, and the number of shared positions before it.

    Its steps begin at i + j.
    """
    earlier = 0
    for other in range(segment):
        no_unroll()
        earlier += segments[other * _SEGMENT_WORDS + _SHARED]
    at = segment * _SEGMENT_WORDS
    return segments[at + _A_START], segments[at + _B_START], segments[at + _STEPS], earlier


@register_jitable
@no_type_check
def _masks(step: int) -> tuple[int, int]:
    """For a and for b, -1 if the step takes its entry and else 0. `entry & mask` is in range even past the end."""
    return -(np.int64(step) & 15), -(np.int64(step) >> 4)


@kernel_factory
@no_type_check
def _run_end() -> Callable[..., None]:
    def kernel(block: int, first: int, last: int, row: Int32s, col: Int32s, start: int, stop: Int64s) -> None:
        entry = start
        previous = -1
        while entry < last:
            key = _key((row, col), entry)
            if key <= previous:
                break
            previous = key
            entry += 1
        stop[0] = entry

    return kernel


@kernel_factory
@no_type_check
def _align() -> Callable[..., None]:
    """Merge a block's two segments in one loop, since each step waits for the loads of its segment's last."""

    def kernel(
        block: int, first: int, last: int, a_row: Int32s, a_col: Int32s, b_row: Int32s, b_col: Int32s,
        a_size: int, b_size: int, steps: Integers, segments: Int64s, count: int, shared: Int64s,
    ) -> None:
        a, b, size = (a_row, a_col), (b_row, b_col), a_size + b_size
        start = _split(a, b, a_size, b_size, size * first // count)
        middle = _split(a, b, a_size, b_size, size * (first + 1) // count)
        stop = _split(a, b, a_size, b_size, size * last // count)
        (i, j), (p, q) = start, middle
        n, gap = i + j, p + q - i - j
        while True:
            safe = min(middle[0] - i, middle[1] - j, stop[0] - p, stop[1] - q)  # steps that can pass no end
            if safe == 0:
                break
            for at in range(n, n + safe):
                no_unroll()
                i, j = _step(a, b, i, j, steps, at)
                p, q = _step(a, b, p, q, steps, at + gap)
            n += safe
        in_first = _finish(a, b, start, (i, j), middle, n, steps, segments, first)
        shared[block] = in_first + _finish(a, b, middle, (p, q), stop, n + gap, steps, segments, first + 1)

    return kernel


@kernel_factory
@no_type_check
def _union() -> Callable[..., None]:
    def kernel(
        block: int, first: int, last: int, steps: Integers, segments: Int64s,
        a_row: Int32s, a_col: Int32s, b_row: Int32s, b_col: Int32s, row: Int32s, col: Int32s,
    ) -> None:
        for segment in range(first, last):
            i, j, count, earlier = _segment(segments, segment)
            for n in range(i + j, i + j + count):
                no_unroll()  # which would spill the pointers
                in_a, in_b = _masks(steps[n])
                row[n - earlier] = a_row[i & in_a] & in_a | b_row[j & in_b] & in_b
                col[n - earlier] = a_col[i & in_a] & in_a | b_col[j & in_b] & in_b
                i -= in_a
                j -= in_b

    return kernel


@kernel_factory
@no_type_check
def _sum(is_scalar: bool) -> Callable[..., None]:
    def kernel(
        block: int, first: int, last: int, steps: Integers, segments: Int64s,
        a_val: Floats, b_val: Floats, width: int, out: Floats,
    ) -> None:
        size = 1 if is_scalar else width
        for segment in range(first, last):
            i, j, count, earlier = _segment(segments, segment)
            for n in range(i + j, i + j + count):
                in_a, in_b = _masks(steps[n])
                for d in range(size):
                    x, y = a_val[(i & in_a) * size + d], b_val[(j & in_b) * size + d]
                    out[(n - earlier) * size + d] = np.float32(0) + _masked(x, in_a) + _masked(y, in_b)
                i -= in_a
                j -= in_b

    return kernel


@kernel_factory
@no_type_check
def _slots() -> Callable[..., None]:
    """An entry that waits is written again on its turn."""

    def kernel(
        block: int, first: int, last: int, steps: Integers, segments: Int64s, a_size: int, slots: Integers,
    ) -> None:
        for segment in range(first, last):
            i, j, count, earlier = _segment(segments, segment)
            for side in range(2):
                entry, end = a_size + j if side else i, i + j + count
                while end > i + j and not _masks(steps[end - 1])[side]:  # the next entry is another segment's
                    end -= 1
                for n in range(i + j, end):
                    slots[entry] = n - earlier
                    entry -= _masks(steps[n])[side]

    return kernel


@kernel_factory
@no_type_check
def _intersection() -> Callable[..., None]:
    """Every step writes its entries, and only one that takes both keeps them."""

    def kernel(
        block: int, first: int, last: int, steps: Integers, segments: Int64s,
        a_row: Int32s, a_col: Int32s, row: Int32s, col: Int32s, in_a: Int32s, in_b: Int32s,
    ) -> None:
        for segment in range(first, last):
            i, j, _, start = _segment(segments, segment)
            stop = start + segments[segment * _SEGMENT_WORDS + _SHARED]
            n, place = i + j, start
            while place < stop:
                in_a[place], in_b[place] = i, j
                a_mask, b_mask = _masks(steps[n])
                i -= a_mask
                j -= b_mask
                place -= a_mask & b_mask
                n += 1
            for place in range(start, stop):
                entry = in_a[place]
                row[place], col[place] = a_row[entry], a_col[entry]

    return kernel
