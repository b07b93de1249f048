"""Runs of sorted entries on the CPU. Two of them meet in one pass, where torch would sort or search."""

from collections.abc import Callable
from typing import Any, no_type_check

import numpy as np
import torch
from torch import Tensor

from sparsegnn.kernels.cpu.memory import empty
from sparsegnn.kernels.cpu.threads import launch
from sparsegnn.pattern import Structure


def run_length(structure: Structure, start: int) -> int:
    """How many entries from `start` on are sorted and distinct."""
    stop = empty((1,), torch.int64)
    launch((_run_end,), (structure.row, structure.col, start, stop), structure.nnz)
    return int(stop) - start


def union(structure: Structure, split: int) -> tuple[Structure, Tensor]:
    """The distinct positions of the two runs that meet at `split`, and the position of each entry."""
    row, col, slots = structure.row, structure.col, empty((structure.nnz,), torch.int64)
    runs = (row[:split], col[:split], row[split:], col[split:])
    return _meet(True, runs, structure.shape, structure.nnz, slots[:split], slots[split:]), slots


def intersection(a: Structure, b: Structure) -> tuple[Structure, Tensor, Tensor]:
    """The positions that two runs share, and the entry at each in `a` and in `b`."""
    most = min(a.nnz, b.nnz)
    in_a, in_b = empty((most,), torch.int64), empty((most,), torch.int64)
    shared = _meet(False, (a.row, a.col, b.row, b.col), a.shape, most, in_a, in_b)
    return shared, in_a[: shared.nnz], in_b[: shared.nnz]


def _meet(
    either: bool, runs: tuple[Tensor, ...], shape: tuple[int, int], most: int, *maps: Tensor
) -> Structure:
    row, col, count = empty((most,), torch.int32), empty((most,), torch.int32), empty((1,), torch.int64)
    launch((_walk, either), (*runs, len(runs[0]), len(runs[2]), row, col, *maps, count), 1)
    structure = Structure.of(row[: int(count)], col[: int(count)], shape)
    structure.derived("merge", lambda: None)
    return structure


# fmt: off
@no_type_check
def _run_end() -> Callable[..., None]:
    def kernel(block: int, first: int, last: int, row: Any, col: Any, start: int, stop: Any) -> None:
        entry, previous = start, -1
        while entry < last and (np.int64(row[entry]) << 31 | col[entry]) > previous:
            entry, previous = entry + 1, np.int64(row[entry]) << 31 | col[entry]
        stop[0] = entry

    return kernel


@no_type_check
def _walk(either: bool) -> Callable[..., None]:
    """Step past the smaller of two heads, or past both, with no branch that depends on which."""

    def kernel(
        block: int, first: int, last: int, a_row: Any, a_col: Any, b_row: Any, b_col: Any,
        a_size: int, b_size: int, row: Any, col: Any, a_map: Any, b_map: Any, count: Any,
    ) -> None:
        i = j = n = 0
        while (i < a_size or j < b_size) if either else (i < a_size and j < b_size):
            a = np.int64(a_row[i]) << 31 | a_col[i] if i < a_size else 1 << 62
            b = np.int64(b_row[j]) << 31 | b_col[j] if j < b_size else 1 << 62
            row[n], col[n] = min(a, b) >> 31, min(a, b) & 0x7FFFFFFF
            if either:  # the head that waits is written again on its turn
                if i < a_size:
                    a_map[i] = n
                if j < b_size:
                    b_map[j] = n
            else:
                a_map[n], b_map[n] = i, j
            i, j, n = i + (a <= b), j + (b <= a), n + (either | (a == b))
        count[0] = n

    return kernel
