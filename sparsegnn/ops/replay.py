"""Deciding once: a product of a kind that has been checked and routed before goes straight to its kernel.

The *kind* of a call is all that its checks, its route and its kernel depend on: the operator, the chosen backend,
and each operand's class, layout, device, dtype and shape. A replay serves eager calls that need no gradient.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsegnn.compat import capturing, tracing, under_functorch
from sparsegnn.kernels import backend_named, chosen
from sparsegnn.kernels.backend import Backend, Prepared
from sparsegnn.kernels.reference import DIFFERENTIABLE
from sparsegnn.ops.checks import PLAIN_TYPES
from sparsegnn.pattern import Pattern, Structure

_MOST_KINDS = 64  # for each pattern


class Call:
    """A call's kind, and where its replay is kept."""

    __slots__ = ("kind", "replays", "structure")

    def __init__(self, structure: Structure, replays: dict[Any, Prepared | None], kind: Any) -> None:
        self.structure, self.replays, self.kind = structure, replays, kind

    def checked(self, prepare: Callable[[Backend], Prepared]) -> None:
        """Say that this kind has passed its checks. If it has before, its later calls are replayed."""
        if capturing(self.structure.row):  # which computes nothing until the graph runs
            return
        if len(self.replays) >= _MOST_KINDS:
            self.replays.clear()
        is_repeated = self.kind in self.replays  # most graphs of a mini-batch are never used twice
        backend = backend_named(chosen.name, self.structure.device)
        self.replays[self.kind] = prepare(backend) if is_repeated and backend is not DIFFERENTIABLE else None


def replay(name: str, pattern: Any, a: Any, b: Any) -> Tensor | Call | None:
    """The result of the operator `name`, if it can be replayed; else its `Call`, if it ever can. `a` may be None."""
    if tracing() or type(pattern) is not Pattern or type(b) not in PLAIN_TYPES or under_functorch():
        return None
    structure = pattern.structure
    if type(structure) is not Structure or b.is_nested:
        return None
    if a is None:
        has_gradient, first = b.requires_grad, None
    elif type(a) in PLAIN_TYPES and not a.is_nested:
        has_gradient, first = a.requires_grad or b.requires_grad, (a.shape, a.dtype, a.device, a.layout)
    else:
        return None
    if has_gradient and torch.is_grad_enabled():
        return None
    memo = structure.memo
    kind = name, chosen.name, structure.flipped, first, b.shape, b.dtype, b.device, b.layout
    replays = memo.replays
    if replays is None:
        replays = memo.replays = {}
    prepared = replays.get(kind)
    if prepared is None:
        return Call(structure, replays, kind)
    return prepared(structure if memo.streams is None else structure.on_this_stream(), a, b)
