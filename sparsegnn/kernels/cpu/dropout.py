"""Dropout of dense features. torch draws its CPU masks one number at a time, and stores them."""

from collections.abc import Callable
from typing import Any, no_type_check

import torch
from torch import Tensor

from sparsegnn.kernels.cpu.memory import empty
from sparsegnn.kernels.cpu.threads import launch, spread
from sparsegnn.kernels.cpu.vector import load, real, store, survivors, where, zeros
from sparsegnn.kernels.dropout import rescale, threshold

_GROUP = 16  # numbers that share an "entry" of the dropout hash


@no_type_check
def _dropout() -> Callable[..., None]:
    def kernel(
        block: int, first: int, last: int, out: Any, x: Any, size: int, seed: int, least: int, factor: int
    ) -> None:
        group, single = zeros(x, _GROUP, 1), zeros(x, 1, 1)
        for entry in range(first, last):
            start = entry * _GROUP
            if start + _GROUP <= size:
                kept = where(survivors(seed, entry, 0, least, group), real(factor), 0)
                store(out, start, load(x, start, group) * kept)
            else:
                for place in range(start, size):
                    one = where(survivors(seed, entry, place - start, least, single), real(factor), 0)
                    store(out, place, load(x, place, single) * one)

    return kernel


def dropout(x: Tensor, seed: int, p: float) -> Tensor:
    """Zero each number with probability p and rescale the rest. The mask depends on the seed and the shape."""
    out, size = empty(x.shape, torch.float32 if x.dtype is torch.float16 else x.dtype), x.numel()
    launch(
        (_dropout,),
        (out, x, size, seed, threshold(p), rescale(p)),
        -(-size // _GROUP),
        spread(size),
        size * 8,
    )
    return out.to(x.dtype)
