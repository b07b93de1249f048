"""Finding the non-zeros of a dense matrix in one read of it, and dropout on those alone."""

from collections.abc import Callable
from typing import no_type_check

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from sparsegnn.kernels.cpu.runtime.abi import Floats, Int32s, Int64s, counters
from sparsegnn.kernels.cpu.runtime.kernel import kernel_factory
from sparsegnn.kernels.cpu.runtime.threads import Grid, blocks_for
from sparsegnn.kernels.cpu.simd.vector import count_bits, load, mask_bits, zeros
from sparsegnn.kernels.results import empty

_WORD = 64  # numbers whose marks share an int64


# fmt: off
@kernel_factory
@no_type_check
def _mark() -> Callable[..., None]:
    """Its "rows" are words. It sets a bit of `marks` for each non-zero, and counts each block's."""

    def kernel(block: int, first: int, last: int, x: Floats, size: int, marks: Int64s, counts: Int64s) -> None:
        tile, count = zeros(x, 1, _WORD), 0
        for word in range(first, last):
            start, bits = word * _WORD, 0
            if start + _WORD <= size:
                bits = mask_bits(load(x, start, tile) != 0)
            else:
                for place in range(start, size):
                    bits |= np.int64(x[place] != 0) << (place - start)
            marks[word] = bits
            count += count_bits(bits)
        counts[block] = count

    return kernel


@kernel_factory
@no_type_check
def _collect() -> Callable[..., None]:
    """Write the marked numbers after those of the earlier blocks. It sets `faults[0]` if one is not finite."""

    def kernel(
        block: int, first: int, last: int, x: Floats, width: int, marks: Int64s, counts: Int64s,
        row: Int32s, col: Int32s, values: Floats, faults: Int64s,
    ) -> None:
        entry = 0
        for earlier in range(block):
            entry += counts[earlier]
        i = first * _WORD // width
        for word in range(first, last):
            bits = marks[word]
            while bits:
                place = word * _WORD + trailing_zeros(bits)
                bits &= bits - 1
                while place >= (i + 1) * width:
                    i += 1
                value = x[place]
                row[entry], col[entry], values[entry] = i, place - i * width, value
                if value - value != 0:
                    faults[0] = 1
                entry += 1

    return kernel
# fmt: on


def nonzeros(x: Tensor, most: int) -> tuple[Tensor, Tensor, Tensor] | None:
    """See `HostBackend.nonzeros`."""
    size = x.numel()
    grid = Grid(rows=-(-size // _WORD), blocks=min(blocks_for(size // 8), 64), work=size)
    marks, (counts, counts_address) = empty((grid.rows,), torch.int64), counters(grid.blocks)
    _mark().launch(grid, x=x, size=size, marks=marks, counts=counts_address)
    nnz = sum(counts)
    if nnz > most:
        return None
    row, col, values = empty((nnz,), torch.int32), empty((nnz,), torch.int32), empty((nnz,), x.dtype)
    faults, faults_address = counters(1)
    _collect().launch(
        grid, x=x, width=x.shape[1], marks=marks, counts=counts_address,
        row=row, col=col, values=values, faults=faults_address,
    )  # fmt: skip
    return None if faults[0] else (row, col, values)
