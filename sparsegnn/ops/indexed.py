"""Pooling rows into groups, and gathering them back, eagerly and on the CPU. Each is the other's derivative.

Features are [rows, F] in float32 or float64, with F > 0. The index is an int64 vector, and one out of range is an
IndexError.
"""

from typing import Any

import torch
from torch import Tensor

from sparsegnn.kernels import host_backend
from sparsegnn.ops.routing import differentiable, needs_plain_torch


def _gather_forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
    ctx.groups = len(x)
    ctx.save_for_backward(index)
    return host_backend().gather_groups(x, index)


def _gather_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    (index,) = ctx.saved_tensors
    if needs_plain_torch(grad):
        return grad.new_zeros(ctx.groups, grad.shape[1]).index_add(0, index, grad), None
    return sum_groups(grad, index, ctx.groups), None


def _sum_forward(ctx: Any, x: Tensor, index: Tensor, groups: int) -> Tensor:
    ctx.save_for_backward(index)
    return host_backend().reduce_groups(x, index, groups, "sum")[0]


def _sum_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    (index,) = ctx.saved_tensors
    return grad.index_select(0, index) if needs_plain_torch(grad) else gather_rows(grad, index), None, None


def _extrema_forward(ctx: Any, x: Tensor, index: Tensor, start: Tensor, kind: str) -> Tensor:
    best, ties = host_backend().reduce_groups(x, index, len(start), kind)
    out = torch.where(ties == 0, start, best)
    # As in `scatter_reduce`, a start that equals the result takes a share of the gradient, and loses it.
    ctx.save_for_backward(x, index, best, ties.add_(start == best))
    return out


def _extrema_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
    x, index, best, ties = ctx.saved_tensors
    shares = grad / ties
    if torch.is_grad_enabled() or needs_plain_torch(grad):
        return shares.index_select(0, index) * (x == best.index_select(0, index)), None, None, None
    return host_backend().gather_groups(shares, index, (x, best)), None, None, None


# gather_rows(x, index) is x[index].
gather_rows = differentiable("gather_rows", _gather_forward, _gather_backward)
# sum_groups(x, index, groups) adds up the rows with the same index.
sum_groups = differentiable("sum_groups", _sum_forward, _sum_backward)
# group_extrema(x, index, start, "max" or "min") leaves an empty group its row of `start`, which is a constant.
group_extrema = differentiable("group_extrema", _extrema_forward, _extrema_backward)
