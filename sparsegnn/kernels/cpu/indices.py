"""Kernels that check, compare and sort indices. Their "rows" are entries."""

from collections.abc import Callable
from typing import Any

import numpy as np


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
            faults += (i < 0) | (i >= rows) | (j < 0) | (j >= cols)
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


def count() -> Callable[..., None]:
    """Fill `indptr`, and set `unsorted[0]` unless the entries are grouped by row already."""

    def kernel(block: int, first: int, last: int, row: Any, rows: int, indptr: Any, unsorted: Any) -> None:
        for i in range(rows + 1):
            indptr[i] = 0
        previous, falls = 0, False
        for entry in range(last):
            indptr[row[entry] + 1] += 1
            previous, falls = row[entry], falls | (row[entry] < previous)
        for i in range(rows):
            indptr[i + 1] += indptr[i]
        unsorted[0] = falls

    return kernel


def place() -> Callable[..., None]:
    """The second half of a counting sort. `indptr` serves as the cursors, and is put back."""

    def kernel(
        block: int, first: int, last: int, row: Any, col: Any, rows: int, indptr: Any, index: Any, order: Any
    ) -> None:
        for entry in range(last):
            position = indptr[row[entry]]
            indptr[row[entry]] = position + 1
            index[position], order[position] = col[entry], entry
        for i in range(rows, 0, -1):
            indptr[i] = indptr[i - 1]
        indptr[0] = 0

    return kernel
