"""A check on numbers that also runs inside a compiled program."""

import torch
from torch import Tensor

from sparsegnn.pattern import tracing, transformed
from sparsegnn.pattern.modes import ON_HOST, capturing, portable


def positive(x: Tensor, message: str) -> Tensor:
    """The mask x > 0 of a vector that must not be negative. `message` has fields `index` and `value`."""
    if tracing():
        return x > 0 if transformed() or portable() else torch.ops.sparsegnn.positive(x.detach(), message)
    return _positive(x.detach(), message)


def _positive(x: Tensor, message: str) -> Tensor:
    if x.numel() and not (capturing(x) or x.is_meta):
        plain = torch.func.debug_unwrap(x)
        if bool((plain < 0).any()):
            place = (plain < 0).nonzero()[0]
            raise ValueError(message.format(index=int(place[-1]), value=float(plain[tuple(place)])))
    return x > 0


_op = torch.library.custom_op("sparsegnn::positive", _positive, mutates_args=(), tags=ON_HOST)
_op.register_fake(lambda x, message: x > 0)
