"""Copying ranges of a tensor one after another, as batching small graphs does."""

import math
from collections.abc import Callable
from typing import no_type_check

import numpy as np
import torch
from torch import Tensor

from sparsegnn.kernels.cpu.runtime.abi import Address, Int64s, Integers, address_of, counters
from sparsegnn.kernels.cpu.runtime.kernel import kernel_factory
from sparsegnn.kernels.cpu.runtime.threads import Grid
from sparsegnn.kernels.results import empty
from sparsegnn.kernels.storage import in_memory

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


# fmt: off
@kernel_factory
@no_type_check
def _copy() -> Callable[..., None]:
    """x is [lines, length, width], and `out` [lines, total, width]. A range outside x sets `faults[0]`."""

    def kernel(
        block: int, first: int, last: int, out: Integers, x: Integers, starts: Int64s, ends: Int64s,
        added: Int64s | None, lines: int, length: int, total: int, width: int, faults: Int64s,
    ) -> None:
        for part in range(first, last):
            start, place, size = starts[part], ends[part], ends[part + 1] - ends[part]
            if min(start, place, size) < 0 or start + size > length or place + size > total:
                faults[0] = 1
                continue
            for line in range(lines):
                source, target, shift = (line * length + start) * width, (line * total + place) * width, 0
                if added is not None:
                    shift = added[part * lines + line]
                for k in range(size * width):
                    out[target + k] = x[source + k] + shift

    return kernel
# fmt: on


def gather_ranges(
    x: Tensor, dim: int, starts: np.ndarray, ends: np.ndarray, added: np.ndarray | None
) -> Tensor:
    """See `Backend.gather_ranges`. x is contiguous, needs no gradient, and has items of at most 8 bytes."""
    x, total, word = in_memory(x), int(ends[-1]), _WORDS[x.itemsize]
    shape = x.shape
    out = empty((*shape[:dim], total, *shape[dim + 1 :]), x.dtype)
    faults, faults_address = counters(1)
    _copy().launch(
        Grid(len(starts), min(len(starts), 16), 2 * out.numel()),
        out=Address(out.data_ptr(), word), x=Address(x.data_ptr(), word),
        starts=address_of(starts), ends=address_of(ends), added=address_of(added), faults=faults_address,
        lines=math.prod(shape[:dim]), length=shape[dim], total=total, width=math.prod(shape[dim + 1 :]),
    )  # fmt: skip
    if faults[0]:
        raise IndexError(f"a range is outside the {shape[dim]} items of its tensor")
    return out
