"""Kernels that check, compare and sort indices. Their "rows" are entries."""

from collections.abc import Callable
from typing import no_type_check

import numpy as np

from sparsegnn.kernels.cpu.runtime.abi import Floats, Int32s, Int64s, Integers
from sparsegnn.kernels.cpu.runtime.kernel import kernel_factory


# fmt: off
@kernel_factory
@no_type_check
def copy() -> Callable[..., None]:
    """Narrow to int32, and write each block's count of faults and of diagonal entries to `counts`."""

    def kernel(
        block: int, first: int, last: int, row: Integers, col: Integers, rows: int, cols: int,
        new_row: Int32s, new_col: Int32s, counts: Int64s,
    ) -> None:
        faults = loops = 0
        for entry in range(first, last):
            i, j = np.int64(row[entry]), np.int64(col[entry])
            faults += int((i < 0) | (i >= rows) | (j < 0) | (j >= cols))
            loops += i == j
            new_row[entry], new_col[entry] = i, j
        counts[2 * block], counts[2 * block + 1] = faults, loops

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
def compress() -> Callable[..., None]:
    """A counting sort by row. If the entries are grouped already it fills `indptr` alone, else sets `moved[0]`."""

    def kernel(
        block: int, first: int, last: int, row: Int32s, col: Int32s, rows: int,
        indptr: Int32s, index: Int32s, order: Int32s, moved: Int64s,
    ) -> None:
        for i in range(rows + 1):
            indptr[i] = 0
        previous = 0
        falls = False
        for entry in range(last):
            indptr[row[entry] + 1] += 1
            falls |= row[entry] < previous
            previous = row[entry]
        total = 0
        for i in range(1, rows + 1):
            # To be sorted, each row's slot holds its start, and serves as a cursor that ends at its stop.
            count = indptr[i]
            indptr[i] = total if falls else total + count
            total += count
        if falls:
            moved[0] = 1
            for entry in range(last):
                position = indptr[row[entry] + 1]
                indptr[row[entry] + 1] = position + 1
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
