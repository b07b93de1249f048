"""Kernels that check, compare and sort indices. Their "rows" are entries."""

from collections.abc import Callable
from typing import no_type_check

import numpy as np
from numba.extending import register_jitable

from sparsegnn.kernels.cpu.runtime.abi import Floats, Int32s, Int64s, Integers
from sparsegnn.kernels.cpu.runtime.kernel import kernel_factory
from sparsegnn.kernels.cpu.simd.vector import no_unroll

COUNT, ADD_UP, PLACE = 1, 2, 4  # the steps of `sort`


@register_jitable(inline="always")
def _is_not_before(row: int, col: int, next_row: int, next_col: int) -> bool:
    return (row > next_row) | ((row == next_row) & (col >= next_col))


# fmt: off
@kernel_factory
@no_type_check
def copy() -> Callable[..., None]:
    """Narrow `nnz` entries to int32, and append the diagonal up to `last`. An entry out of range becomes (0, 0).

    `counts` has three words for each block: its faults, its entries on the diagonal, and whether one is out of order.
    """

    def kernel(
        block: int, first: int, last: int, row: Integers, col: Integers, nnz: int, rows: int, cols: int,
        new_row: Int32s, new_col: Int32s, counts: Int64s,
    ) -> None:
        faults = loops = 0
        stop = min(last, nnz)
        for entry in range(first, stop):
            i, j = np.int64(row[entry]), np.int64(col[entry])
            is_outside = (i < 0) | (i >= rows) | (j < 0) | (j >= cols)
            faults += is_outside
            loops += i == j
            new_row[entry], new_col[entry] = (0 if is_outside else i), (0 if is_outside else j)
        for entry in range(max(first, nnz), last):
            new_row[entry] = new_col[entry] = entry - nnz
        falls = False
        if 0 < first < stop:
            falls = _is_not_before(row[first - 1], col[first - 1], new_row[first], new_col[first])
        for entry in range(first + 1, stop):
            falls |= _is_not_before(new_row[entry - 1], new_col[entry - 1], new_row[entry], new_col[entry])
        counts[3 * block], counts[3 * block + 1], counts[3 * block + 2] = faults, loops, falls

    return kernel


@kernel_factory
@no_type_check
def compare() -> Callable[..., None]:
    """Set `differs[0]` if `x` differs from `copy`, or `second` from `second_copy`."""

    def kernel(
        block: int, first: int, last: int, copy: Integers, x: Integers,
        second_copy: Integers | None, second: Integers | None, differs: Int64s,
    ) -> None:
        bits = 0
        for entry in range(first, last):
            bits |= np.int64(x[entry]) ^ np.int64(copy[entry])
            if second is not None:
                bits |= np.int64(second[entry]) ^ np.int64(second_copy[entry])
        if bits:
            differs[0] = 1

    return kernel


@kernel_factory
@no_type_check
def sort() -> Callable[..., None]:
    """Some `steps` of a counting sort by row. Entries that are grouped already leave `moved[0]` at 0, and stay.

    The entries are cut into `parts`, each with a cursor for each row. The last part's are `indptr[1:]`, since they
    end where the rows do. `ADD_UP` runs in one block, once every part has counted.
    """

    def kernel(
        block: int, first: int, last: int, row: Int32s, col: Int32s, rows: int, steps: int, parts: int,
        cursors: Int32s, indptr: Int32s, index: Int32s, order: Int32s, moved: Int64s,
    ) -> None:
        mine, base = (indptr, 1) if block == parts - 1 else (cursors, block * rows)
        if steps & COUNT:
            for i in range(rows):
                mine[base + i] = 0
            previous, falls = row[first - 1] if first else 0, False
            for entry in range(first, last):
                current = row[entry]
                mine[base + current] += 1
                falls |= current < previous
                previous = current
            if falls:
                moved[0] = 1
        is_moved = moved[0]
        if steps & ADD_UP:
            indptr[0] = total = 0
            for i in range(rows):
                for part in range(parts - 1):
                    no_unroll()
                    cursors[part * rows + i], total = total, total + cursors[part * rows + i]
                count = indptr[i + 1]
                indptr[i + 1] = total if is_moved else total + count
                total += count
        if steps & PLACE and is_moved:
            for entry in range(first, last):
                position = mine[base + row[entry]]
                mine[base + row[entry]] = position + 1
                index[position], order[position] = col[entry], entry

    return kernel


@kernel_factory
@no_type_check
def count_power() -> Callable[..., None]:
    """See `Backend.count_power`."""

    def kernel(block: int, first: int, last: int, indptr: Int32s, exponent: float, out: Floats) -> None:
        for row in range(first, last):
            count = np.float64(indptr[row + 1] - indptr[row])
            if count == 0:
                out[row] = 0
            elif exponent == -1:
                out[row] = 1 / count
            elif exponent == -0.5:
                out[row] = 1 / np.sqrt(count)
            else:
                out[row] = count

    return kernel
