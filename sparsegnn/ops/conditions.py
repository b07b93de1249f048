"""Checks on the contents of a tensor that also hold in a compiled program.

Each returns a tensor for the caller to use, so the check can be neither dropped nor moved after that use. A compiled
kernel's own assertion would end the process.
"""

import torch
from torch import Tensor

from sparsegnn.compat import capturing, tracing, under_functorch
from sparsegnn.ops.routing import OpaqueOperator


def checked_passthrough(condition: Tensor, x: Tensor, message: str) -> Tensor:
    """A copy of x, or a ValueError if `condition` is false."""
    return _PASSTHROUGH.apply(condition, x, message)


def in_range(index: Tensor, size: int, name: str) -> Tensor:
    """A copy of `index` in int64, or an IndexError."""
    return _IN_RANGE.apply(index, size, name)


def positive(x: Tensor, message: str) -> Tensor:
    """The mask x > 0 of a vector that must not be negative. `message` has fields `index` and `value`."""
    if under_functorch() and tracing():
        return x > 0
    return _POSITIVE.apply(x.detach(), message)


def _copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _passthrough(condition: Tensor, x: Tensor, message: str) -> Tensor:
    if not condition:
        raise ValueError(message)
    return _copy(x, x.dtype)


def _in_range(index: Tensor, size: int, name: str) -> Tensor:
    index = _copy(index, torch.int64)
    outside = (index < 0) | (index >= size)
    if outside.any():
        raise IndexError(f"{name} holds {int(index[outside][0])}, outside the range [0, {size})")
    return index


def _positive(x: Tensor, message: str) -> Tensor:
    if x.numel() and not (capturing(x) or x.is_meta):
        plain = torch.func.debug_unwrap(x)
        if bool((plain < 0).any()):
            place = (plain < 0).nonzero()[0]
            raise ValueError(message.format(index=int(place[-1]), value=float(plain[tuple(place)])))
    return x > 0


_PASSTHROUGH = OpaqueOperator(
    "provided",  # the name in saved programs
    "(Tensor condition, Tensor x, str message) -> Tensor",
    run=_passthrough,
    fake=lambda condition, x, message: x.new_empty(x.shape),
    plain=lambda condition, x, message: _copy(x, x.dtype),
)
_IN_RANGE = OpaqueOperator(
    "in_range",
    "(Tensor index, SymInt size, str name) -> Tensor",
    run=_in_range,
    fake=lambda index, size, name: index.new_empty(index.shape, dtype=torch.int64),
    plain=lambda index, size, name: _copy(index, torch.int64),
)
_POSITIVE = OpaqueOperator(
    "positive",
    "(Tensor x, str message) -> Tensor",
    run=_positive,
    fake=lambda x, message: x > 0,
    plain=lambda x, message: x > 0,
)
