"""A stand-in's place in the autograd graph.

Autograd functions and TorchScript take a stand-in's node before any Python hook can turn it into a real tensor.
So each stand-in that needs a gradient has a node of its own, which is almost never run.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsegnn.compat import without_autocast
from sparsegnn.ops.generated import Run
from sparsegnn.ops.recorder.operands import Operand
from sparsegnn.ops.recorder.stand_in import StandIn, Value
from sparsegnn.ops.routing import differentiable
from sparsegnn.ops.sides import Sides


class Link:
    """From a stand-in's gradient to those of the `learning` slots. It holds no tape, which may come to hold it."""

    def __init__(
        self, sides: Sides, slots: list[Operand], scalars: list[float], value: Value, learning: list[int]
    ) -> None:
        self.sides, self.slots, self.scalars, self.value, self.learning = (
            sides,
            slots,
            scalars,
            value,
            learning,
        )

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


def linked(stand_in: StandIn, link: Link) -> StandIn:
    """`stand_in`, as the result of a node whose backward is `link`."""
    return _link([stand_in], link, *[link.slots[slot].tensor for slot in link.learning])


def _link_forward(ctx: Any, box: list[StandIn], link: Link, *_: Tensor) -> StandIn:
    ctx.link = link
    return box.pop()


_link = differentiable("stand_in", _link_forward, lambda ctx, grad: (None, None, *ctx.link.gradients(grad)))

# From a stand-in that has been given memory to a plain tensor on that memory, with the same history.
unwrapped = differentiable("unwrapped", lambda ctx, x: x.memory.detach(), lambda ctx, grad: grad)
