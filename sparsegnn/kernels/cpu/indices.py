"""Kernels that check, compare and sort indices. Their "rows" are entries."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sparsegnn.kernels.cpu.vector import real


# fmt: off
def copy() -> Callable[..., None]:
    """Narrow to int32, and write each block's count of faults and of diagonal entries to `counts`."""

    def kernel(
        block: int, first: int, last: int, row: Any, col: Any, rows: int, cols: int,
        new_row: Any, new_col: Any, counts: Any,
    ) -> None:
        faults = loops = 0
        for entry in range(first, last):
            i, j = np.int64(row[entry]), np.int64(col[entry])
            faults += int((i < 0) | (i >= rows) | (j < 0) | (j >= cols))
            loops += i == j
            new_row[entry], new_col[entry] = i, j
        counts[2 * block], counts[2 * block + 1] = faults, loops

    return kernel


def compare() -> Callable[..., None]:
    """Set `differs[0]` if any entry does."""

    def kernel(
        block: int, first: int, last: int, row: Any, col: Any, old_row: Any, old_col: Any, differs: Any
    ) -> None:
        bits = 0
        for entry in range(first, last):
            bits |= (np.int64(row[entry]) ^ old_row[entry]) | (np.int64(col[entry]) ^ old_col[entry])
        if bits:
            differs[0] = 1

    return kernel


def compress() -> Callable[..., None]:
    """A counting sort by row. If the entries are grouped already it fills `indptr` alone, else sets `moved[0]`."""

    def kernel(
        block: int, first: int, last: int, row: Any, col: Any, rows: int,
        indptr: Any, index: Any, order: Any, moved: Any,
    ) -> None:
        for i in range(rows + 1):
            indptr[i] = 0
        previous, falls = 0, False
        for entry in range(last):
            indptr[row[entry] + 1] += 1
            previous, falls = row[entry], falls | (row[entry] < previous)
        total = 0
        for i in range(1, rows + 1):
            # To be sorted, each row's slot holds its start, and serves as a cursor that ends at its stop.
            indptr[i], total = total if falls else total + indptr[i], total + indptr[i]
        if falls:
            moved[0] = 1
            for entry in range(last):
                position = indptr[row[entry] + 1]
                indptr[row[entry] + 1] = position + 1
                index[position], order[position] = col[entry], entry

    return kernel


def count_power() -> Callable[..., None]:
    def kernel(block: int, first: int, last: int, indptr: Any, exponent: int, out: Any) -> None:
        power = real(exponent)
        for row in range(first, last):
            count = np.float64(indptr[row + 1] - indptr[row])
            scale = 1 / count if power == -1 else 1 / np.sqrt(count) if power == -0.5 else count
            out[row] = scale if count else 0

    return kernel
