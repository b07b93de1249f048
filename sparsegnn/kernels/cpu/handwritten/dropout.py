"""Dropout of dense features. torch draws its CPU masks one number at a time, and stores them."""

from collections.abc import Callable
from typing import no_type_check

import torch
from torch import Tensor

from sparsegnn.kernels.cpu.runtime.abi import Floats, Int32s
from sparsegnn.kernels.cpu.runtime.kernel import kernel_factory
from sparsegnn.kernels.cpu.runtime.threads import Grid, blocks_for
from sparsegnn.kernels.cpu.simd.vector import (
    dropout_keep_mask,
    load,
    store,
    where,
    zeros,
)
from sparsegnn.kernels.dropout import rescale, threshold
from sparsegnn.kernels.entries import Entries
from sparsegnn.kernels.results import empty

_GROUP = 16  # numbers that share an "entry" of the dropout hash


@kernel_factory
@no_type_check
def _dropout() -> Callable[..., None]:
    def kernel(
        block: int,
        first: int,
        last: int,
        out: Floats,
        x: Floats,
        size: int,
        seed: int,
        least: int,
        factor: float,
    ) -> None:
        group, single = zeros(x, _GROUP, 1), zeros(x, 1, 1)
        for entry in range(first, last):
            start = entry * _GROUP
            if start + _GROUP <= size:
                kept = where(dropout_keep_mask(seed, entry, 0, least, group), factor, 0)
                store(out, start, load(x, start, group) * kept)
            else:
                for place in range(start, size):
                    one = where(dropout_keep_mask(seed, entry, place - start, least, single), factor, 0)
                    store(out, place, load(x, place, single) * one)

    return kernel


def dropout(x: Tensor, seed: int, p: float) -> Tensor:
    """See `HostBackend.dropout`."""
    out = empty(x.shape, torch.float32 if x.dtype is torch.float16 else x.dtype)
    size = x.numel()
    grid = Grid(rows=-(-size // _GROUP), blocks=blocks_for(size), work=size * 8)
    _dropout().launch(grid, out=out, x=x, size=size, seed=seed, least=threshold(p), factor=rescale(p))
    return out.to(x.dtype)


# fmt: off
@kernel_factory
@no_type_check
def _dropout_at() -> Callable[..., None]:
    def kernel(
        block: int, first: int, last: int, out: Floats, values: Floats, row: Int32s, col: Int32s, width: int,
        seed: int, least: int, factor: float,
    ) -> None:
        single = zeros(values, 1, 1)
        for entry in range(first, last):
            place = row[entry] * width + col[entry]
            kept = where(dropout_keep_mask(seed, place // _GROUP, place % _GROUP, least, single), factor, 0)
            store(out, entry, load(values, entry, single) * kept)

    return kernel
# fmt: on


def dropout_at(entries: Entries, values: Tensor, seed: int, p: float) -> Tensor:
    """See `HostBackend.dropout_at`."""
    out = empty(values.shape, values.dtype)
    _dropout_at().launch(
        Grid(entries.nnz, blocks_for(entries.nnz), entries.nnz * 32), out=out, values=values,
        row=entries.row, col=entries.col, width=entries.shape[1], seed=seed, least=threshold(p), factor=rescale(p),
    )  # fmt: skip
    return out
