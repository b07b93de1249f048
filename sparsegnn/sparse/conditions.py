"""Checks on the contents of a tensor that also hold in a compiled program.

Each returns the tensor that it guards, so the check cannot be moved after its use. A compiled kernel's own
assertion would end the process.
"""

import torch
from torch import Tensor

from sparsegnn.pattern import tracing
from sparsegnn.pattern.modes import ON_HOST


def provided(condition: Tensor, x: Tensor, message: str) -> Tensor:
    """x, or a ValueError if `condition` is false."""
    return _traced_provided(condition, x, message) if tracing() else _provided(condition, x, message)


def in_range(index: Tensor, size: int, name: str) -> Tensor:
    """`index` as int64, or an IndexError."""
    return _traced_in_range(index, size, name) if tracing() else _in_range(index, size, name)


def _provided(condition: Tensor, x: Tensor, message: str) -> Tensor:
    if not condition:
        raise ValueError(message)
    return x.clone(memory_format=torch.contiguous_format)


def _in_range(index: Tensor, size: int, name: str) -> Tensor:
    index = index.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
    outside = (index < 0) | (index >= size)
    if outside.any():
        raise IndexError(f"{name} holds {int(index[outside][0])}, outside the range [0, {size})")
    return index


_traced_provided = torch.library.custom_op("sparsegnn::provided", _provided, mutates_args=(), tags=ON_HOST)
_traced_provided.register_fake(lambda condition, x, message: x.new_empty(x.shape))
_traced_in_range = torch.library.custom_op("sparsegnn::in_range", _in_range, mutates_args=(), tags=ON_HOST)
_traced_in_range.register_fake(lambda index, size, name: index.new_empty(index.shape, dtype=torch.int64))
