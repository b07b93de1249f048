"""C = A @ B on the CPU, row by row (Gustavson, 1978). Memory is that of C, however many terms it sums."""

from collections.abc import Callable
from typing import no_type_check

import numpy as np
import torch
from torch import Tensor

from sparsegnn.kernels.cpu.handwritten.column_set import add, drain, new_set, words_for
from sparsegnn.kernels.cpu.runtime.abi import Floats, Int32s, Int64s, counters
from sparsegnn.kernels.cpu.runtime.kernel import kernel_factory
from sparsegnn.kernels.cpu.runtime.threads import Grid
from sparsegnn.kernels.cpu.simd.vector import entry_at, no_unroll
from sparsegnn.kernels.entries import Csr, Entries
from sparsegnn.kernels.results import empty
from sparsegnn.kernels.storage import in_memory


def product(
    a: Entries,
    b: Entries,
    a_val: Tensor,
    b_val: Tensor,
    *,
    b_is_coalesced: bool,
    check_count: Callable[[int], None],
) -> tuple[Tensor, Csr, Tensor]:
    """See `HostAlgebra.product`."""
    grid, cols = _grid(a, b), b.shape[1]
    a_csr, b_csr = a.csr, b.csr
    words = words_for(cols)
    sets = empty((grid.blocks, words), torch.int64)
    operands = {
        "a_indptr": a_csr.indptr, "a_index": a_csr.indices, "b_indptr": b_csr.indptr, "b_index": b_csr.indices,
        "b_is_coalesced": int(b_is_coalesced), "cols": cols,
    }  # fmt: skip
    indptr = empty((a.shape[0] + 1,), torch.int32)
    totals, address = counters(grid.blocks)
    _count().launch(
        grid, **operands, last_row=sets.view(torch.int32), stride=2 * words, counts=indptr, totals=address
    )
    nnz = sum(totals)
    check_count(nnz)
    indptr.cumsum_(0)
    row, col, c_val = empty((nnz,), torch.int32), empty((nnz,), torch.int32), empty((nnz,), a_val.dtype)
    _entries().launch(
        grid._replace(starts=indptr.data_ptr()),
        **operands, a_order=a_csr.order, a_val=a_val, b_val=_in_csr_order(b_csr, b_val),
        c_indptr=indptr, c_row=row, c_index=col, c_val=c_val, sets=sets, dense=empty((grid.blocks, cols), a_val.dtype),
    )  # fmt: skip
    return row, Csr(indptr, col, None), c_val


def product_values(a: Entries, b: Entries, c: Entries, a_val: Tensor, b_val: Tensor) -> Tensor:
    """See `HostAlgebra.product_values`."""
    c_val = empty((c.nnz,), a_val.dtype)
    _walk(a, b, c, a_val, b_val, c_val, for_a=False)
    return c_val


def product_left_gradient(a: Entries, b: Entries, c: Entries, b_val: Tensor, c_val: Tensor) -> Tensor:
    """See `HostAlgebra.product_left_gradient`."""
    a_val = empty((a.nnz,), b_val.dtype)
    _walk(a, b, c, a_val, b_val, c_val, for_a=True)
    return a_val


def _walk(
    a: Entries, b: Entries, c: Entries, a_val: Tensor, b_val: Tensor, c_val: Tensor, *, for_a: bool
) -> None:
    grid = _grid(a, b)
    a_csr, b_csr, c_csr = a.csr, b.csr, c.csr
    dense = torch.zeros((grid.blocks, b.shape[1]), dtype=b_val.dtype, device="cpu")
    _values(for_a).launch(
        grid,
        a_indptr=a_csr.indptr, a_index=a_csr.indices, a_order=a_csr.order, a_val=a_val,
        b_indptr=b_csr.indptr, b_index=b_csr.indices, b_val=_in_csr_order(b_csr, b_val),
        c_indptr=c_csr.indptr, c_index=c_csr.indices, c_order=c_csr.order, c_val=c_val,
        dense=dense, cols=b.shape[1],
    )  # fmt: skip


def _in_csr_order(csr: Csr, val: Tensor) -> Tensor:
    return val if csr.order is None else in_memory(val.detach()).index_select(0, csr.order)


def _grid(a: Entries, b: Entries) -> Grid:
    """Few blocks, since each needs a dense row of C."""
    terms = a.nnz * (b.nnz // max(b.shape[0], 1) + 1)
    blocks = min(terms // (4 * b.shape[1] + 4096) + 1, 4 * torch.get_num_threads())
    return Grid(rows=a.shape[0], blocks=blocks, work=terms * 8, starts=a.csr.indptr.data_ptr())


# fmt: off
@kernel_factory
@no_type_check
def _count() -> Callable[..., None]:
    """Write each row's number of columns to `counts[1:]`, after a 0, and each block's sum to `totals`.

    `last_row` is room for each block to note the last row in which it met each column.
    """

    def kernel(
        block: int, first: int, last: int, a_indptr: Int32s, a_index: Int32s, b_indptr: Int32s, b_index: Int32s,
        b_is_coalesced: int, cols: int, last_row: Int32s, stride: int, counts: Int32s, totals: Int64s,
    ) -> None:
        base = block * stride
        for j in range(cols):
            last_row[base + j] = -1
        if block == 0:
            counts[0] = 0
        total = 0
        for row in range(first, last):
            start, stop = np.int64(a_indptr[row]), np.int64(a_indptr[row + 1])
            count = 0
            if b_is_coalesced and stop - start == 1:
                count += b_indptr[a_index[start] + 1] - b_indptr[a_index[start]]
            else:
                for p in range(start, stop):
                    k = a_index[p]
                    for q in range(np.int64(b_indptr[k]), np.int64(b_indptr[k + 1])):
                        no_unroll()
                        at = base + b_index[q]
                        count += last_row[at] != row
                        last_row[at] = row
            counts[row + 1] = count
            total += count
        totals[block] = total

    return kernel


@kernel_factory
@no_type_check
def _entries() -> Callable[..., None]:
    """Write C's rows, columns and values, through a dense row and a set of columns for each block.

    A row of A with one entry only scales a row of a coalesced B. `b_val` is in CSR order.
    """

    def kernel(
        block: int, first: int, last: int, a_indptr: Int32s, a_index: Int32s, a_order: Int32s | None, a_val: Floats,
        b_indptr: Int32s, b_index: Int32s, b_val: Floats, b_is_coalesced: int, cols: int,
        c_indptr: Int32s, c_row: Int32s, c_index: Int32s, c_val: Floats, sets: Int64s, dense: Floats,
    ) -> None:
        base = block * cols
        for j in range(cols):
            dense[base + j] = 0
        columns = new_set(sets, block * words_for(cols), cols)
        for row in range(first, last):
            start, stop = np.int64(a_indptr[row]), np.int64(a_indptr[row + 1])
            out, count = np.int64(c_indptr[row]), np.int64(c_indptr[row + 1] - c_indptr[row])
            if b_is_coalesced and stop - start == 1:
                factor, q = a_val[entry_at(a_order, start)], np.int64(b_indptr[a_index[start]])
                for n in range(count):
                    no_unroll()
                    c_row[out + n], c_index[out + n] = row, b_index[q + n]
                    c_val[out + n] = np.float32(0) + factor * b_val[q + n]  # as in a sum, -0 becomes 0
            elif count:
                for p in range(start, stop):
                    k, factor = a_index[p], a_val[entry_at(a_order, p)]
                    for q in range(np.int64(b_indptr[k]), np.int64(b_indptr[k + 1])):
                        no_unroll()
                        j = np.int64(b_index[q])
                        dense[base + j] += factor * b_val[q]
                        add(columns, j)
                listed = drain(columns)
                for n in range(count):
                    no_unroll()
                    j = np.int64(listed[n])
                    c_row[out + n], c_index[out + n], c_val[out + n] = row, j, dense[base + j]
                    dense[base + j] = 0

    return kernel


@kernel_factory
@no_type_check
def _values(for_a: bool) -> Callable[..., None]:
    """Write `c_val`, or `a_val`, through one dense row of C for each block. `b_val` is in CSR order."""

    def kernel(
        block: int, first: int, last: int, a_indptr: Int32s, a_index: Int32s, a_order: Int32s | None, a_val: Floats,
        b_indptr: Int32s, b_index: Int32s, b_val: Floats,
        c_indptr: Int32s, c_index: Int32s, c_order: Int32s | None, c_val: Floats, dense: Floats, cols: int,
    ) -> None:
        base = block * cols
        for row in range(first, last):
            start, stop = np.int64(c_indptr[row]), np.int64(c_indptr[row + 1])
            if for_a:
                for p in range(start, stop):
                    dense[base + c_index[p]] = c_val[entry_at(c_order, p)]
            for p in range(np.int64(a_indptr[row]), np.int64(a_indptr[row + 1])):
                k, entry = a_index[p], entry_at(a_order, p)
                if for_a:
                    total = 0.0
                    for q in range(np.int64(b_indptr[k]), np.int64(b_indptr[k + 1])):
                        total += b_val[q] * dense[base + b_index[q]]
                    a_val[entry] = total
                else:
                    factor = a_val[entry]
                    for q in range(np.int64(b_indptr[k]), np.int64(b_indptr[k + 1])):
                        dense[base + b_index[q]] += factor * b_val[q]
            if not for_a:
                for p in range(start, stop):
                    c_val[entry_at(c_order, p)] = dense[base + c_index[p]]
                    dense[base + c_index[p]] = 0

    return kernel
