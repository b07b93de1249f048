"""Runs of sorted, distinct entries. Two of them meet in one pass, where torch would sort or search."""

from collections.abc import Callable
from typing import no_type_check

import numpy as np
import torch
from torch import Tensor

from sparsegnn.kernels.cpu.runtime.abi import Int32s, Int64s
from sparsegnn.kernels.cpu.runtime.kernel import kernel_factory
from sparsegnn.kernels.cpu.runtime.threads import Grid
from sparsegnn.kernels.entries import Entries
from sparsegnn.kernels.results import empty

Run = tuple[Tensor, Tensor]  # rows and columns


def run_length(entries: Entries, start: int) -> int:
    """See `HostBackend.run_length`."""
    stop = empty((1,), torch.int64)
    _run_end().launch(Grid(entries.nnz), row=entries.row, col=entries.col, start=start, stop=stop)
    return int(stop) - start


def run_union(entries: Entries, split: int) -> tuple[Tensor, Tensor, Tensor]:
    """See `HostBackend.run_union`."""
    slots = empty((entries.nnz,), torch.int64)
    a = entries.row[:split], entries.col[:split]
    b = entries.row[split:], entries.col[split:]
    return *_merge(a, b, slots[:split], slots[split:], union=True), slots


def run_intersection(a: Entries, b: Entries) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """See `HostBackend.run_intersection`."""
    most = min(a.nnz, b.nnz)
    in_a, in_b = empty((most,), torch.int64), empty((most,), torch.int64)
    row, col = _merge((a.row, a.col), (b.row, b.col), in_a, in_b, union=False)
    return row, col, in_a[: len(row)], in_b[: len(row)]


def _merge(a: Run, b: Run, a_map: Tensor, b_map: Tensor, *, union: bool) -> Run:
    a_size, b_size = len(a[0]), len(b[0])
    most = a_size + b_size if union else min(a_size, b_size)
    row, col, count = empty((most,), torch.int32), empty((most,), torch.int32), empty((1,), torch.int64)
    _merge_runs(union).launch(
        Grid(1), a_row=a[0], a_col=a[1], b_row=b[0], b_col=b[1], a_size=a_size, b_size=b_size,
        row=row, col=col, a_map=a_map, b_map=b_map, count=count,
    )  # fmt: skip
    return row[: int(count)], col[: int(count)]


# fmt: off
@kernel_factory
@no_type_check
def _run_end() -> Callable[..., None]:
    def kernel(block: int, first: int, last: int, row: Int32s, col: Int32s, start: int, stop: Int64s) -> None:
        entry = start
        previous = -1
        while entry < last:
            key = np.int64(row[entry]) << 31 | col[entry]
            if key <= previous:
                break
            previous = key
            entry += 1
        stop[0] = entry

    return kernel


@kernel_factory
@no_type_check
def _merge_runs(union: bool) -> Callable[..., None]:
    """Step past the smaller of the two next entries, or past both, with no branch that depends on which."""

    def kernel(
        block: int, first: int, last: int, a_row: Int32s, a_col: Int32s, b_row: Int32s, b_col: Int32s,
        a_size: int, b_size: int, row: Int32s, col: Int32s, a_map: Int64s, b_map: Int64s, count: Int64s,
    ) -> None:
        i = j = n = 0
        while (i < a_size or j < b_size) if union else (i < a_size and j < b_size):
            a = np.int64(a_row[i]) << 31 | a_col[i] if i < a_size else 1 << 62
            b = np.int64(b_row[j]) << 31 | b_col[j] if j < b_size else 1 << 62
            row[n], col[n] = min(a, b) >> 31, min(a, b) & 0x7FFFFFFF
            if union:  # the entry that waits is written again on its turn
                if i < a_size:
                    a_map[i] = n
                if j < b_size:
                    b_map[j] = n
            else:
                a_map[n], b_map[n] = i, j
            i += a <= b
            j += b <= a
            n += union | (a == b)
        count[0] = n

    return kernel
