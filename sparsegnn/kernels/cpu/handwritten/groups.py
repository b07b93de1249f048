"""Reducing rows into groups, and gathering them back, by an index that is neither sorted nor checked beforehand."""

from collections.abc import Callable
from typing import Any, no_type_check

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from sparsegnn.kernels.cpu.runtime.abi import Floats, Int64s, counters
from sparsegnn.kernels.cpu.runtime.kernel import kernel_factory
from sparsegnn.kernels.cpu.runtime.threads import Grid, blocks_for
from sparsegnn.kernels.cpu.simd.vector import load, store, where, zeros
from sparsegnn.kernels.results import empty

_TILE = 16
_MOST_BLOCKS = 16  # each reads the whole index


# fmt: off
@register_jitable(inline="always")
@no_type_check
def _take_in(tile: Any, out: Any, ties: Any, place: int, x: Any, source: int, sign: int) -> None:
    old, new = load(out, place, tile), load(x, source, tile)
    if sign == 0:
        store(out, place, old + new)
    else:
        count = load(ties, place, tile)
        is_first = count == 0
        best = where(is_first, new, where(new != new, new, where(new * sign > old * sign, new, old)))
        store(out, place, best)
        store(ties, place, where(best == old, count, 0) + where(best == new, 1, where(best != best, best, 0)))


@kernel_factory
@no_type_check
def _reduce(rest: int, sign: int) -> Callable[..., None]:
    """Sums, or with `sign` 1 maxima and with -1 minima. A block takes in the rows of its own groups, in order."""
    last_width = rest or _TILE

    def kernel(
        block: int, first: int, last: int, out: Floats, ties: Floats, groups: int, x: Floats, index: Int64s,
        rows: int, width: int, faults: Int64s,
    ) -> None:
        tile, tail = zeros(x, 1, _TILE), zeros(x, 1, last_width)
        end = width - last_width
        for row in range(rows):
            group = index[row]
            if first <= group < last:
                for start in range(0, end, _TILE):
                    _take_in(tile, out, ties, group * width + start, x, row * width + start, sign)
                _take_in(tail, out, ties, group * width + end, x, row * width + end, sign)
            elif np.uint64(group) >= np.uint64(groups):
                faults[0] = 1

    return kernel


@register_jitable(inline="always")
@no_type_check
def _give_out(tile: Any, out: Any, own: Any, place: int, x: Any, best: Any, source: int, gated: bool) -> None:
    if gated:
        store(out, place, load(x, source, tile) * where(load(own, place, tile) == load(best, source, tile), 1, 0))
    else:
        store(out, place, load(x, source, tile))


@kernel_factory
@no_type_check
def _gather(rest: int, gated: bool) -> Callable[..., None]:
    last_width = rest or _TILE

    def kernel(
        block: int, first: int, last: int, out: Floats, own: Floats, x: Floats, best: Floats, groups: int,
        index: Int64s, width: int, faults: Int64s,
    ) -> None:
        tile, tail = zeros(x, 1, _TILE), zeros(x, 1, last_width)
        end = width - last_width
        for row in range(first, last):
            group = index[row]
            if np.uint64(group) >= np.uint64(groups):
                faults[0] = 1
                continue
            for start in range(0, end, _TILE):
                _give_out(tile, out, own, row * width + start, x, best, group * width + start, gated)
            _give_out(tail, out, own, row * width + end, x, best, group * width + end, gated)

    return kernel
# fmt: on


def _require(faults: Any, groups: int) -> None:
    if faults[0]:
        raise IndexError(f"an index is outside the range [0, {groups})")


def reduce_groups(x: Tensor, index: Tensor, groups: int, kind: str) -> tuple[Tensor, Tensor]:
    """See `HostBackend.reduce_groups`. A group's result does not depend on the blocks, so they follow the threads."""
    (rows, width), sign = x.shape, {"sum": 0, "max": 1, "min": -1}[kind]
    out = empty((groups, width), x.dtype).zero_()
    ties = empty(out.shape, x.dtype).zero_() if sign else out
    faults, faults_address = counters(1)
    _reduce(width % _TILE, sign).launch(
        Grid(groups, min(torch.get_num_threads(), _MOST_BLOCKS), rows * width * 4),
        out=out, ties=ties, groups=groups, x=x, index=index, rows=rows, width=width, faults=faults_address,
    )  # fmt: skip
    _require(faults, groups)
    return out, ties


def gather_groups(x: Tensor, index: Tensor, gate: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """See `HostBackend.gather_groups`."""
    groups, width = x.shape
    out, x = empty((len(index), width), x.dtype), x.contiguous()
    own, best = gate or (x, x)
    faults, faults_address = counters(1)
    _gather(width % _TILE, gate is not None).launch(
        Grid(len(index), blocks_for(out.numel()), out.numel() * 4),
        out=out, own=own, x=x, best=best, groups=groups, index=index, width=width, faults=faults_address,
    )  # fmt: skip
    _require(faults, groups)
    return out
