"""C = A @ B on the CPU, row by row (Gustavson, 1978). Memory is that of C, however many terms it sums."""

from collections.abc import Callable
from functools import partial
from typing import no_type_check

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from sparsegnn.kernels.cpu.runtime.abi import Floats, Int32s, Int64s
from sparsegnn.kernels.cpu.runtime.kernel import kernel_factory
from sparsegnn.kernels.cpu.runtime.threads import Grid
from sparsegnn.kernels.cpu.simd.vector import (
    entry_at,
)
from sparsegnn.kernels.entries import Csr, Entries
from sparsegnn.kernels.results import empty
from sparsegnn.kernels.storage import in_memory

_BITMAP_WORDS = 1 + 64 + 64 * 64  # in all three levels, for each word of the top one


def product_entries(a: Entries, b: Entries, check_count: Callable[[int], None]) -> tuple[Tensor, Csr]:
    """See `HostBackend.product_entries`."""
    grid = _grid(a, b)
    words = (b.shape[1] >> 18) + 1  # in the top level of the bitmap
    bitmaps = torch.zeros((grid.blocks, words * _BITMAP_WORDS), dtype=torch.int64, device="cpu")
    ends = torch.zeros(a.shape[0] + 1, dtype=torch.int64, device="cpu")
    launch = partial(
        _columns().launch, grid, a_indptr=a.csr.indptr, a_index=a.csr.indices,
        b_indptr=b.csr.indptr, b_index=b.csr.indices, bits=bitmaps, words=words, ends=ends,
    )  # fmt: skip
    launch()
    nnz = int(ends.cumsum_(0)[-1])
    check_count(nnz)
    row, col = empty((nnz,), torch.int32), empty((nnz,), torch.int32)
    launch(out_row=row, out_col=col)
    return row, Csr(ends.int(), col, None)


def product_values(a: Entries, b: Entries, c: Entries, a_val: Tensor, b_val: Tensor) -> Tensor:
    """See `HostBackend.product_values`."""
    c_val = empty((c.nnz,), a_val.dtype)
    _walk(a, b, c, a_val, b_val, c_val, for_a=False)
    return c_val


def product_left_gradient(a: Entries, b: Entries, c: Entries, b_val: Tensor, c_val: Tensor) -> Tensor:
    """See `HostBackend.product_left_gradient`."""
    a_val = empty((a.nnz,), b_val.dtype)
    _walk(a, b, c, a_val, b_val, c_val, for_a=True)
    return a_val


def _walk(
    a: Entries, b: Entries, c: Entries, a_val: Tensor, b_val: Tensor, c_val: Tensor, *, for_a: bool
) -> None:
    grid = _grid(a, b)
    a_csr, b_csr, c_csr = a.csr, b.csr, c.csr
    if b_csr.order is not None:
        b_val = in_memory(b_val).index_select(0, b_csr.order)
    dense = torch.zeros((grid.blocks, b.shape[1]), dtype=b_val.dtype, device="cpu")
    _values(for_a).launch(
        grid,
        a_indptr=a_csr.indptr, a_index=a_csr.indices, a_order=a_csr.order, a_val=a_val,
        b_indptr=b_csr.indptr, b_index=b_csr.indices, b_val=b_val,
        c_indptr=c_csr.indptr, c_index=c_csr.indices, c_order=c_csr.order, c_val=c_val,
        dense=dense, cols=b.shape[1],
    )  # fmt: skip


def _grid(a: Entries, b: Entries) -> Grid:
    """Few blocks, since each needs a dense row of C."""
    terms = a.nnz * (b.nnz // max(b.shape[0], 1) + 1)
    blocks = min(terms // (4 * b.shape[1] + 4096) + 1, 4 * torch.get_num_threads())
    return Grid(rows=a.shape[0], blocks=blocks, work=terms * 8, starts=a.csr.indptr.data_ptr())


# fmt: off
@kernel_factory
@no_type_check
def _columns() -> Callable[..., None]:
    """Count each row's columns into `ends[1:]`, or with `out_col` list them from `ends[row]` on.

    They are marked in a bitmap with two levels of summary above it, and so come out sorted.
    """

    def kernel(
        block: int, first: int, last: int, a_indptr: Int32s, a_index: Int32s, b_indptr: Int32s, b_index: Int32s,
        bits: Int64s, words: int, ends: Int64s, out_row: Int32s | None, out_col: Int32s | None,
    ) -> None:
        top = block * words * _BITMAP_WORDS
        middle, bottom = top + words, top + words * 65
        for row in range(first, last):
            for p in range(np.int64(a_indptr[row]), np.int64(a_indptr[row + 1])):
                k = a_index[p]
                for q in range(np.int64(b_indptr[k]), np.int64(b_indptr[k + 1])):
                    j = np.int64(b_index[q])
                    marks = bits[bottom + (j >> 6)]
                    bits[bottom + (j >> 6)] = marks | 1 << (j & 63)
                    if not marks:  # else each term would wait for the last one's store to the same summary
                        bits[middle + (j >> 12)] |= 1 << (j >> 6 & 63)
                        bits[top + (j >> 18)] |= 1 << (j >> 12 & 63)
            count = 0
            for t in range(words if a_indptr[row] < a_indptr[row + 1] else 0):
                high = bits[top + t]
                bits[top + t] = 0
                while high:
                    m = t * 64 + trailing_zeros(high)
                    high &= high - 1  # clears the lowest set bit
                    mid = bits[middle + m]
                    bits[middle + m] = 0
                    while mid:
                        w = m * 64 + trailing_zeros(mid)
                        mid &= mid - 1
                        low = bits[bottom + w]
                        bits[bottom + w] = 0
                        while low:
                            if out_col is not None:
                                out_row[ends[row] + count] = row
                                out_col[ends[row] + count] = w * 64 + trailing_zeros(low)
                            count += 1
                            low &= low - 1
            if out_col is None:
                ends[row + 1] = count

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
