"""C = A @ B on the CPU, row by row (Gustavson, 1978). Memory is that of C, however many terms it sums."""

from collections.abc import Callable
from typing import Any, no_type_check

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from sparsegnn.kernels.cpu.memory import empty
from sparsegnn.kernels.cpu.threads import launch
from sparsegnn.kernels.cpu.vector import entry_at
from sparsegnn.kernels.entries import Csr, Entries
from sparsegnn.kernels.storage import in_memory


def product_entries(a: Entries, b: Entries, check_count: Callable[[int], None]) -> tuple[Tensor, Csr]:
    """The positions that have a term, sorted: their rows, and their CSR. `check_count` may refuse their number."""
    shape, (blocks, work) = (a.shape[0], b.shape[1]), _share(a, b)
    words = (shape[1] >> 18) + 1  # in the top level of the bitmap
    bitmaps = torch.zeros((blocks, words * (1 + 64 + 64 * 64)), dtype=torch.int64, device="cpu")
    ends = torch.zeros(shape[0] + 1, dtype=torch.int64, device="cpu")
    operands = (*a.csr[:2], *b.csr[:2], bitmaps, words, ends)
    launch((_columns,), (*operands, None, None), shape[0], blocks, work, a.csr.indptr)
    nnz = int(ends.cumsum_(0)[-1])
    check_count(nnz)
    row, col = empty((nnz,), torch.int32), empty((nnz,), torch.int32)
    launch((_columns,), (*operands, row, col), shape[0], blocks, work, a.csr.indptr)
    return row, Csr(ends.int(), col, None)


def product(a: Entries, b: Entries, c: Entries, a_val: Tensor, b_val: Tensor) -> Tensor:
    """C's values."""
    c_val = empty((c.nnz,), a_val.dtype)
    _walk(False, a, b, c, a_val, b_val, c_val)
    return c_val


def left_gradient(a: Entries, b: Entries, c: Entries, b_val: Tensor, c_val: Tensor) -> Tensor:
    """C @ B.T at A's entries."""
    a_val = empty((a.nnz,), b_val.dtype)
    _walk(True, a, b, c, a_val, b_val, c_val)
    return a_val


def _walk(
    for_a: bool, a: Entries, b: Entries, c: Entries, a_val: Tensor, b_val: Tensor, c_val: Tensor
) -> None:
    (blocks, work), (b_indptr, b_index, b_order) = _share(a, b), b.csr
    in_order = b_val if b_order is None else in_memory(b_val).index_select(0, b_order)
    rows = torch.zeros((blocks, b.shape[1]), dtype=b_val.dtype, device="cpu")
    arguments = (*a.csr, a_val, b_indptr, b_index, in_order, *c.csr, c_val, rows, b.shape[1])
    launch((_values, for_a), arguments, a.shape[0], blocks, work, a.csr.indptr)


def _share(a: Entries, b: Entries) -> tuple[int, int]:
    """The number of blocks, each of which needs a dense row of C, and an estimate of the work."""
    terms = a.nnz * (b.nnz // max(b.shape[0], 1) + 1)
    return min(terms // (4 * b.shape[1] + 4096) + 1, 4 * torch.get_num_threads()), terms * 8


# fmt: off
@no_type_check
def _columns() -> Callable[..., None]:
    """Count each row's columns into `ends[1:]`, or with `out_col` list them from `ends[row]` on.

    They are marked in a bitmap with two levels of summary above it, and so come out sorted.
    """

    def kernel(
        block: int, first: int, last: int, a_indptr: Any, a_index: Any, b_indptr: Any, b_index: Any,
        bits: Any, words: int, ends: Any, out_row: Any, out_col: Any,
    ) -> None:
        top = block * words * (1 + 64 + 64 * 64)
        middle, bottom = top + words, top + words * 65
        for row in range(first, last):
            for p in range(np.int64(a_indptr[row]), np.int64(a_indptr[row + 1])):
                k = a_index[p]
                for q in range(np.int64(b_indptr[k]), np.int64(b_indptr[k + 1])):
                    j = np.int64(b_index[q])
                    bits[bottom + (j >> 6)] |= 1 << (j & 63)
                    bits[middle + (j >> 12)] |= 1 << (j >> 6 & 63)
                    bits[top + (j >> 18)] |= 1 << (j >> 12 & 63)
            count = 0
            for t in range(words if a_indptr[row] < a_indptr[row + 1] else 0):
                high, bits[top + t] = bits[top + t], 0
                while high:
                    m, high = t * 64 + trailing_zeros(high), high & (high - 1)
                    mid, bits[middle + m] = bits[middle + m], 0
                    while mid:
                        w, mid = m * 64 + trailing_zeros(mid), mid & (mid - 1)
                        low, bits[bottom + w] = bits[bottom + w], 0
                        while low:
                            if out_col is not None:
                                out_row[ends[row] + count] = row
                                out_col[ends[row] + count] = w * 64 + trailing_zeros(low)
                            count, low = count + 1, low & (low - 1)
            if out_col is None:
                ends[row + 1] = count

    return kernel


@no_type_check
def _values(for_a: bool) -> Callable[..., None]:
    """Write `c_val`, or `a_val`, through one dense row of C for each block. `b_val` is in CSR order."""

    def kernel(
        block: int, first: int, last: int, a_indptr: Any, a_index: Any, a_order: Any, a_val: Any,
        b_indptr: Any, b_index: Any, b_val: Any, c_indptr: Any, c_index: Any, c_order: Any, c_val: Any,
        dense: Any, cols: int,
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
                    c_val[entry_at(c_order, p)], dense[base + c_index[p]] = dense[base + c_index[p]], 0

    return kernel
