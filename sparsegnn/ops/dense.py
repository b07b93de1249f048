"""Dense operators with a faster eager CPU kernel. Anywhere else they are torch's own."""

from typing import Any

import torch
from torch import Tensor

from sparsegnn.kernels import chosen
from sparsegnn.kernels.cpu import dense
from sparsegnn.ops.attention import draw_seed
from sparsegnn.pattern import tracing, transformed
from sparsegnn.pattern.modes import is_batched_gradient, lasting, unwrapped


def _is_eager_cpu(x: Tensor) -> bool:
    return (
        not (tracing() or transformed()) and x.is_cpu and chosen.name in ("", "cpu") and x.is_floating_point()
    )


def dropout(x: Tensor, p: float) -> Tensor:
    """Training-mode dropout. On the CPU it stores no mask: backward draws it again."""
    if p == 0 or not _is_eager_cpu(x):
        return torch.nn.functional.dropout(x, p)
    return _Dropout.apply(x, int(draw_seed(p, x.device)), float(p))  # type: ignore[arg-type]


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, seed: int, p: float) -> Tensor:
        ctx.draw = seed, p
        return dense.dropout(x, seed, p)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if transformed() or is_batched_gradient(grad):
            ones = torch.ones(grad.shape, dtype=grad.dtype, device=grad.device)
            return grad * lasting(lambda: dense.dropout(unwrapped(ones), *ctx.draw)), None, None
        return _Dropout.apply(grad, *ctx.draw), None, None
