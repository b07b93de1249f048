"""Dense operators with a faster eager CPU kernel. Anywhere else they are torch's own."""

from typing import Any

import torch
from torch import Tensor

from sparsegnn.compat import is_batched_gradient, outside_transient_modes, tracing, under_functorch, unwrapped
from sparsegnn.kernels import chosen, has_host_backend, host_backend, is_wrapper
from sparsegnn.ops.attention import draw_seed
from sparsegnn.ops.routing import differentiable, needs_plain_torch

_LEAST_PRODUCT = 1 << 19  # multiply-adds, in whole registers; below that the call costs more than it saves
_LEAST_ROWS = 512
_MOST_WEIGHTS = 1 << 18  # a larger weight leaves the cache, and BLAS does better
_LEAST_TRANSPOSE = 1 << 14  # numbers
_LEAST_SUM = 1 << 20  # numbers


def _is_eager_cpu(x: Tensor) -> bool:
    return (
        not (tracing() or under_functorch())
        and x.is_cpu
        and x.is_floating_point()
        and not is_wrapper(x)
        and has_host_backend()
    )


def dropout(x: Tensor, p: float) -> Tensor:
    """Training-mode dropout. On the CPU it stores no mask: backward draws it again."""
    if p == 0 or not _is_eager_cpu(x):
        return torch.nn.functional.dropout(x, p)
    return _dropout(x, int(draw_seed(p, x.device)), float(p))  # type: ignore[arg-type]


def _dropout_forward(ctx: Any, x: Tensor, seed: int, p: float) -> Tensor:
    ctx.draw = seed, p
    return host_backend().dropout(x, seed, p)


def _dropout_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    if needs_plain_torch(grad):
        ones = torch.ones(grad.shape, dtype=grad.dtype, device=grad.device)
        return (
            grad * outside_transient_modes(lambda: host_backend().dropout(unwrapped(ones), *ctx.draw)),
            None,
            None,
        )
    return _dropout(grad, *ctx.draw), None, None


_dropout = differentiable("dropout", _dropout_forward, _dropout_backward)


def linear(x: Tensor, weight: Tensor, addend: Tensor | None = None) -> Tensor:
    """x @ weight.T + addend, where addend is a bias or has the shape of the result."""
    if _suits_kernel(x, weight, addend):
        return _linear(x, weight, addend)
    if addend is None or addend.dim() == 1:
        return torch.nn.functional.linear(x, weight, addend)
    if x.dim() == addend.dim() == 2 and x.dtype == addend.dtype and addend.shape[0] == x.shape[0]:
        return torch.addmm(addend, x, weight.t())
    return torch.nn.functional.linear(x, weight) + addend


def linear_on_kernel(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """`linear` if our kernel is the faster, and else None."""
    return _linear(x, weight, bias) if is_tall(x) and _suits_kernel(x, weight, bias) else None


def is_tall(x: object) -> bool:
    """Whether x is a plain tensor on the CPU with enough rows for the kernel."""
    return type(x) in _PLAIN and _has_kernel_rows(x)


def _has_kernel_rows(x: Any) -> bool:
    return (
        x.is_cpu
        and x.layout is torch.strided
        and not x.is_nested
        and x.dim() > 1
        and x.shape[0] >= _LEAST_ROWS
    )


def _suits_kernel(x: Tensor, weight: Tensor, addend: Tensor | None) -> bool:
    if torch.compiler.is_compiling() or x.dim() != 2 or weight.dim() != 2:
        return False
    (rows, inner), (width, depth) = x.shape, weight.shape
    return (
        _is_eager_cpu(x)
        and chosen.name in ("", "cpu")
        and rows * max(inner, 16) * max(width, 16) >= _LEAST_PRODUCT
        and rows >= max(4 * width, _LEAST_ROWS)
        and depth == inner
        and inner * width <= _MOST_WEIGHTS
        and host_backend().has_fast_matmul
        and not torch.is_autocast_enabled("cpu")
        and (addend is None or addend.shape in ((width,), (rows, width)))
        and all(
            t is None
            or (t.dtype is torch.float32 and t.is_cpu and type(t) in _PLAIN and t.layout is torch.strided)
            for t in (x, weight, addend)
        )
    )


_PLAIN = (Tensor, torch.nn.Parameter)


def _linear_forward(ctx: Any, x: Tensor, weight: Tensor, addend: Tensor | None) -> Tensor:
    need_x, need_weight, _ = ctx.needs_input_grad
    ctx.save_for_backward(x if need_weight else None, weight if need_x else None)
    ctx.is_bias = addend is not None and addend.dim() == 1
    kernels = host_backend()
    return kernels.matmul(
        x, kernels.transposed(weight) if weight.numel() >= _LEAST_TRANSPOSE else weight.T, addend
    )


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    _, _, need_addend = ctx.needs_input_grad
    if torch.is_grad_enabled() or not _is_eager_cpu(grad) or is_batched_gradient(grad):
        d_x = None if weight is None else grad @ weight
        d_weight = None if x is None else grad.T @ x
    else:
        grad = grad.contiguous()
        d_x = None if weight is None else host_backend().matmul(grad, weight)
        d_weight = None if x is None else host_backend().transposed_matmul(grad, x)
    d_addend = None
    if need_addend:
        d_addend = grad.sum(0) if ctx.is_bias else grad
    return d_x, d_weight, d_addend


_linear = differentiable("linear", _linear_forward, _linear_backward)


def add(x: Tensor, addend: Tensor) -> Tensor:
    """x + addend, with a large result on huge pages."""
    if (
        _is_eager_cpu(x)
        and x.numel() >= _LEAST_SUM
        and x.dtype == addend.dtype
        and not is_wrapper(addend)
        and addend.shape in (x.shape, x.shape[1:])
    ):
        return _add(x, addend)
    return x + addend


def _add_forward(ctx: Any, x: Tensor, addend: Tensor) -> Tensor:
    ctx.is_bias = addend.dim() < x.dim()
    return host_backend().add(x, addend)


def _add_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    return grad, grad.sum(0) if ctx.is_bias else grad


_add = differentiable("add", _add_forward, _add_backward)


def transpose(x: Tensor) -> Tensor:
    """x.T for a kernel that needs it contiguous, and whose gradient an optimiser needs contiguous again."""
    if _is_eager_cpu(x) and x.numel() >= _LEAST_TRANSPOSE and x.dtype is torch.float32 and type(x) in _PLAIN:
        return _transpose(x) if x.requires_grad and torch.is_grad_enabled() else host_backend().transposed(x)
    return x.T


def _transpose_forward(ctx: Any, x: Tensor) -> Tensor:
    return host_backend().transposed(x)


def _transpose_backward(ctx: Any, grad: Tensor) -> Tensor:
    return grad.T if is_batched_gradient(grad) else transpose(grad)


_transpose = differentiable("transpose", _transpose_forward, _transpose_backward)
