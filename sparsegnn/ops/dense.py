"""Dense operators with a faster eager CPU kernel. Anywhere else they are torch's own."""

from typing import Any, overload

import torch
from torch import Tensor

from sparsegnn.compat import is_batched_gradient, outside_transient_modes, tracing, under_functorch, unwrapped
from sparsegnn.kernels import CPU, chosen, has_host_backend, host_backend, is_wrapper
from sparsegnn.ops.attention import draw_seed
from sparsegnn.ops.checks import are_plain
from sparsegnn.ops.nonzeros import Nonzeros
from sparsegnn.ops.routing import differentiable, needs_plain_torch
from sparsegnn.ops.spmm import scaled_spmm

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


@overload
def dropout(x: Tensor, p: float, torch_masks: bool = False) -> Tensor: ...
@overload
def dropout(x: Nonzeros, p: float) -> Nonzeros: ...
@overload
def dropout(x: Nonzeros, p: float, torch_masks: bool) -> Tensor | Nonzeros: ...
def dropout(x: Tensor | Nonzeros, p: float, torch_masks: bool = False) -> Tensor | Nonzeros:
    """Training-mode dropout. On the CPU it stores no mask, unless it is to be torch's: backward draws it again."""
    if isinstance(x, Nonzeros):
        if not torch_masks:
            return x.dropped(_seed(p), p) if p else x
        x = x.to_dense()
    if p == 0 or torch_masks or not _is_eager_cpu(x):
        return torch.nn.functional.dropout(x, p)
    return _dropout(x, _seed(p), float(p))


def _seed(p: float) -> int:
    return int(draw_seed(p, torch.device("cpu")))  # type: ignore[arg-type]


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


def linear(x: Tensor | Nonzeros, weight: Tensor, addend: Tensor | None = None) -> Tensor:
    """x @ weight.T + addend, where addend is a bias or has the shape of the result."""
    if (out := linear_on_kernel(x, weight, addend)) is not None:
        return out
    x = x.to_dense() if isinstance(x, Nonzeros) else x
    if addend is None or addend.dim() == 1:
        return torch.nn.functional.linear(x, weight, addend)
    if x.dim() == addend.dim() == 2 and x.dtype == addend.dtype and addend.shape[0] == x.shape[0]:
        return torch.addmm(addend, x, weight.t())
    return torch.nn.functional.linear(x, weight) + addend


def linear_on_kernel(x: Tensor | Nonzeros, weight: Tensor, addend: Tensor | None = None) -> Tensor | None:
    """`linear` if one of our kernels is faster than torch's, and else None."""
    if not isinstance(x, Nonzeros):
        return _linear(x, weight, addend) if _suits_kernel(x, weight, addend) else None
    if not (weight.dim() == 2 and weight.shape[1] == x.shape[1] and _fit(x, weight, addend, x.dtype)):
        return None
    return scaled_spmm(x.structure, x.values, transpose(weight), addend=addend)


def _fit(x: Tensor | Nonzeros, weight: Tensor, addend: Tensor | None, dtype: torch.dtype) -> bool:
    """Whether `weight` and `addend` are plain tensors of `dtype` on the CPU, and `addend` has a valid shape."""
    if addend is not None and addend.shape not in (weight.shape[:1], (x.shape[0], weight.shape[0])):
        return False
    return are_plain(dtype, CPU, weight, addend)


def _suits_kernel(x: Tensor, weight: Tensor, addend: Tensor | None) -> bool:
    if tracing() or x.dim() != 2 or weight.dim() != 2 or not (x.is_cpu and has_host_backend()):
        return False
    (rows, inner), (width, depth) = x.shape, weight.shape
    return (
        host_backend().beats_blas(rows, inner, width)
        and depth == inner
        and chosen.name in ("", "cpu")
        and not (under_functorch() or torch.is_autocast_enabled("cpu"))
        and are_plain(torch.float32, CPU, x)
        and _fit(x, weight, addend, torch.float32)
    )


def _linear_forward(ctx: Any, x: Tensor, weight: Tensor, addend: Tensor | None) -> Tensor:
    need_x, need_weight, _ = ctx.needs_input_grad
    ctx.save_for_backward(x if need_weight else None, weight if need_x else None)
    ctx.is_bias, ctx.sizes = addend is not None and addend.dim() == 1, (*x.shape, weight.shape[0])
    return host_backend().matmul(x, weight.T, addend)


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    need_addend, kernels = ctx.needs_input_grad[2], host_backend()
    need_bias = need_addend and ctx.is_bias
    is_plain = not (torch.is_grad_enabled() or is_batched_gradient(grad)) and _is_eager_cpu(grad)
    if is_plain and kernels.fuses_convolution(*ctx.sizes):
        d_x, d_weight, d_bias = kernels.linear_backward(grad, x, weight, need_bias)
    else:
        d_x = None if weight is None else kernels.matmul(grad, weight) if is_plain else grad @ weight
        d_weight, d_bias = None if x is None else grad.T @ x, grad.sum(0) if need_bias else None
    return d_x, d_weight, grad if need_addend and not need_bias else d_bias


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
    if x.stride(0) == 1:
        return x.T
    if _is_eager_cpu(x) and x.numel() >= _LEAST_TRANSPOSE and are_plain(torch.float32, CPU, x):
        return _transpose(x) if x.requires_grad and torch.is_grad_enabled() else host_backend().transposed(x)
    return x.T


def _transpose_forward(ctx: Any, x: Tensor) -> Tensor:
    return host_backend().transposed(x)


def _transpose_backward(ctx: Any, grad: Tensor) -> Tensor:
    return grad.T if is_batched_gradient(grad) else transpose(grad)


_transpose = differentiable("transpose", _transpose_forward, _transpose_backward)
