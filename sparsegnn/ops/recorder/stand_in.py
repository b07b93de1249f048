"""The tensor that holds a formula in place of its numbers."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol
from weakref import ref

import torch
from torch import Tensor

from sparsegnn.compat import inside_compiled_call, subclasses, without_dynamo
from sparsegnn.formula import Expr


class Owner(Protocol):
    """What a stand-in needs of its tape."""

    device: torch.device

    def realize(self, stand_in: "StandIn", cause: str) -> None:
        """Turn it into a real tensor."""

    def numbers_of(self, stand_in: "StandIn", cause: str) -> Tensor:
        """Its value, outside autograd."""


class Value(NamedTuple):
    """A tensor with a row for each edge, or for each row of an index. `expr` has size 1 in the rows' dimension."""

    expr: Expr
    side: int
    behind: int  # the number of dimensions after the rows', which broadcasting leaves alone
    dtype: torch.dtype

    @property
    def axis(self) -> int:
        """The rows' dimension."""
        return len(self.expr.shape) - 1 - self.behind

    def laid_out(self, rows: Tensor, shape: tuple[int, ...], copy: bool) -> Tensor:
        """Its numbers, which are given with the rows first, as a contiguous tensor of `shape`."""
        axis = self.axis
        first = (shape[axis], *shape[:axis], *shape[axis + 1 :])
        out = rows if rows.shape == first else rows.reshape(first)
        out = out.movedim(0, axis) if axis else out
        if copy or out.dtype is not self.dtype or not out.is_contiguous():
            return out.to(self.dtype, copy=True, memory_format=torch.contiguous_format)
        return out


class StandIn(Tensor):
    """It has a shape, a dtype and a place in the autograd graph, but no memory."""

    tape: Owner
    value: Value | None = None  # None for zeros that wait for a scatter
    base: "StandIn | None" = None  # of which it is a view
    replay: Callable[[Tensor], Tensor]  # from the real base to the real view
    views: "tuple[ref[StandIn], ...]" = ()
    memory: Tensor | None = None  # its numbers, once code that cannot be recorded has read them

    @staticmethod
    def make(tape: Owner, shape: tuple[int, ...], dtype: torch.dtype) -> "StandIn":
        """One without a value, which autograd does not know yet."""
        new = subclasses.without_memory(StandIn, shape, dtype, tape.device)
        new.tape = tape
        return new

    def live_views(self) -> list["StandIn"]:
        """The stand-ins that share its memory-to-be."""
        return [view for weak in self.views if type(view := weak()) is StandIn]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Outside its recording, as on another thread, a stand-in becomes real."""
        if func not in subclasses.METADATA:
            for stand_in in stand_ins_among(args, kwargs):
                make_real(stand_in, func.__name__)
        with subclasses.ignoring_overrides():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """TorchScript and C++ come here, below autograd, which reaches the operands through the stand-in."""

        def numbers(x: StandIn) -> Tensor:
            if x.memory is None:
                x.memory = x.tape.numbers_of(x, func.__name__)
            return x.memory

        args, kwargs = subclasses.map_only(StandIn, numbers, (args, kwargs or {}))
        return func(*args, **kwargs)


def make_real(x: Any, cause: str) -> None:
    """If x is a stand-in, turn that very object into a plain tensor. `cause` is the operation that needs it."""
    if type(x) is StandIn:
        (_realize_outside_dynamo if inside_compiled_call() else _realize)(x, cause)


def _realize(x: StandIn, cause: str) -> None:
    x.tape.realize(x, cause)


_realize_outside_dynamo = without_dynamo(_realize)


def stand_ins_among(args: Any, kwargs: Any) -> list[StandIn]:
    """The stand-ins in a call's arguments."""
    return [x for x in subclasses.leaves((args, kwargs)) if type(x) is StandIn]
