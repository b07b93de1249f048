"""A stand-in's place in the autograd graph.

Autograd functions and TorchScript take a stand-in's node before any Python hook can turn it into a real tensor.
So each stand-in that needs a gradient has a node of its own, which is almost never run.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsegnn.compat import subclasses, without_autocast
from sparsegnn.ops.generated import Run
from sparsegnn.ops.recorder.operands import Operands
from sparsegnn.ops.recorder.stand_in import StandIn, Value
from sparsegnn.ops.routing import differentiable
from sparsegnn.ops.sides import Sides


class Link:
    """From a stand-in's gradient to those of the `learning` slots. It holds no tape, which may come to hold it."""

    __slots__ = ("__weakref__", "learning", "scalars", "sides", "slots", "value")

    def __init__(self, sides: Sides, operands: Operands, value: Value, learning: tuple[int, ...]) -> None:
        self.sides = sides
        self.slots = operands.slots.copy()
        self.scalars = operands.scalars
        self.value = value
        self.learning = learning

    def protect(self) -> None:
        """Keep the operands' present numbers, since nothing sees later writes to them."""
        for operand in self.slots:
            operand.protect()

    def gradients(self, grad: Tensor) -> Sequence[Tensor | None]:
        """Compute the formula, and differentiate that."""
        create_graph, value = torch.is_grad_enabled(), self.value
        with torch.enable_grad(), without_autocast(grad.device.type):
            tensors = [operand.tensor.view_as(operand.tensor) for operand in self.slots]
            (rows,) = Run(self.sides, tensors, self.scalars, copies=False).results(
                ((value.expr, value.side),)
            )
            out = value.laid_out(rows, tuple(grad.shape), copy=False)
        wanted = [tensors[slot] for slot in self.learning]
        return torch.autograd.grad(out, wanted, grad, create_graph=create_graph, allow_unused=True)


def attach(stand_in: StandIn, link: Link) -> None:
    """Make `stand_in`, which has no history, the result of a node whose backward is `link`."""
    slots = link.slots
    _link([stand_in, link], *[slots[slot].tensor for slot in link.learning])


def _link_forward(ctx: Any, box: list[Any], *_: Tensor) -> StandIn:
    stand_in, ctx.link = box  # autograd would return a view of a stand-in that it saw as an argument
    return stand_in


_link = subclasses.without_functorch_support(
    differentiable("stand_in", _link_forward, lambda ctx, grad: (None, *ctx.link.gradients(grad)))
)

# From a stand-in that has been given memory to a plain tensor on that memory, with the same history.
unwrapped = differentiable("unwrapped", lambda ctx, x: x.memory.detach(), lambda ctx, grad: grad)
