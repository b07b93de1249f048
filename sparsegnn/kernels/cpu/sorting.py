"""Checking, copying and sorting indices on the CPU. A small graph takes one launch for all of it."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from sparsegnn.kernels.cpu.handwritten import indices
from sparsegnn.kernels.cpu.handwritten.indices import ADD_UP, COUNT, PLACE
from sparsegnn.kernels.cpu.runtime.abi import Address, counters
from sparsegnn.kernels.cpu.runtime.chain import Chain, stage
from sparsegnn.kernels.cpu.runtime.threads import Grid, blocks_for
from sparsegnn.kernels.cpu.templates.rows import PLAN, Plan, int32s_of
from sparsegnn.kernels.entries import Copied, Csr, Entries
from sparsegnn.kernels.results import empty

# Up to this many entries, rows and columns, sorting a side that is never walked costs less than a later launch.
_SORTED_AT_ONCE = 1 << 13
_LEAST_PART = 1 << 15  # entries for each thread of a sort


def copy(row: Tensor, col: Tensor, shape: tuple[int, int], diagonal: int = 0) -> Copied | None:
    """See `Backend.copy_indices`. The first `diagonal` entries of the diagonal are appended."""
    rows, cols = shape
    given = row.shape[0]
    nnz = given + diagonal
    new_row, new_col = empty((nnz,), torch.int32), empty((nnz,), torch.int32)
    arguments = {
        "row": row, "col": col, "nnz": given, "rows": rows, "cols": cols, "new_row": new_row, "new_col": new_col,
    }  # fmt: skip
    if not (nnz and rows and cols) or nnz + rows + cols > _SORTED_AT_ONCE:
        blocks = blocks_for(nnz)
        counts, address = counters(3 * blocks)
        indices.copy().launch(Grid(nnz, blocks, nnz * 16), counts=address, **arguments)
        faults, loops, falls = sum(counts[::3]), sum(counts[1::3]), sum(counts[2::3])
        plans: dict[tuple[str, bool], Plan] = {}
    else:
        faults, loops, falls, plans = _copy_and_sort(arguments, nnz, rows, cols)
    return (
        None if faults else Copied(new_row, new_col, loops + diagonal, None if diagonal else not falls, plans)
    )


@cache
def _copying_and_sorting() -> Chain:
    def sorting(side: str, other: str) -> dict[str, str | int]:
        own = {name: f"{side}_{name}" for name in ("indptr", "index", "order", "moved")}
        return {
            "row": f"new_{side}",
            "col": f"new_{other}",
            "rows": f"{side}s",
            "cursors": own["indptr"],
            **own,
        }

    names = (parameter.name for parameter in indices.copy().parameters)
    return Chain(
        stage(indices.copy(), **{name: name for name in names}),
        stage(indices.sort(), steps=COUNT | ADD_UP | PLACE, parts=1, **sorting("row", "col")),
        stage(indices.sort(), steps=COUNT | ADD_UP | PLACE, parts=1, **sorting("col", "row")),
        run=1 << 31,  # all entries
    )


def _copy_and_sort(
    arguments: dict[str, Any], nnz: int, rows: int, cols: int
) -> tuple[int, int, int, dict[tuple[str, bool], Plan]]:
    """The counts of `indices.copy`, and both sides' plans. Their arrays share one tensor, and need no views."""
    memory = empty((4 * nnz + rows + cols + 2,), torch.int32)
    start = memory.data_ptr()
    row_index, row_order, col_index, col_order, row_indptr, col_indptr, row_stops, col_stops = [
        Address(start + 4 * place, torch.int32)
        for place in (0, nnz, 2 * nnz, 3 * nnz, 4 * nnz, 4 * nnz + rows + 1, 4 * nnz + 1, 4 * nnz + rows + 2)
    ]
    counts, address = counters(5)
    _copying_and_sorting().launch(
        Grid(nnz), counts=address, **arguments,
        row_indptr=row_indptr, row_index=row_index, row_order=row_order, row_moved=Address(address[0] + 24, torch.int64),
        col_indptr=col_indptr, col_index=col_index, col_order=col_order, col_moved=Address(address[0] + 32, torch.int64),
    )  # fmt: skip
    faults, loops, falls, rows_moved, cols_moved = counts
    new_row, new_col = arguments["new_row"], arguments["new_col"]
    held = memory, new_row, new_col
    by_row = (row_index, row_order) if rows_moved else (int32s_of(new_col), None)
    by_col = (col_index, col_order) if cols_moved else (int32s_of(new_row), None)
    plans = {
        (PLAN, False): Plan((row_indptr, row_stops, *by_row), held, rows, nnz),
        (PLAN, True): Plan((col_indptr, col_stops, *by_col), held, cols, nnz),
    }
    return faults, loops, falls, plans


def compress(entries: Entries) -> Csr:
    """See `Backend.compress`. The result does not depend on the parts, so they may follow the threads."""
    rows, nnz = entries.shape[0], entries.nnz
    parts = max(min(torch.get_num_threads(), nnz // max(2 * rows, _LEAST_PART)), 1)
    indptr, index, order = (
        empty((rows + 1,), torch.int32),
        empty((nnz,), torch.int32),
        empty((nnz,), torch.int32),
    )
    cursors = indptr if parts == 1 else empty((parts - 1, rows), torch.int32)
    moved, address = counters(1)
    for steps in [COUNT | ADD_UP | PLACE] if parts == 1 else [COUNT, ADD_UP, PLACE]:
        indices.sort().launch(
            Grid(nnz, 1 if steps == ADD_UP else parts, nnz * 32), row=entries.row, col=entries.col, rows=rows,
            steps=steps, parts=parts, cursors=cursors, indptr=indptr, index=index, order=order, moved=address,
        )  # fmt: skip
    return Csr(indptr, index, order) if moved[0] else Csr(indptr, entries.col, None)
