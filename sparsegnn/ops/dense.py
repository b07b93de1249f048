"""Dense operators with a faster eager CPU kernel. Anywhere else they are torch's own."""

from typing import Any, overload

import torch
from torch import Tensor

from sparsegnn.compat import is_batched_gradient, outside_transient_modes, tracing, under_functorch, unwrapped
from sparsegnn.kernels import chosen, has_host_backend, host_backend, is_wrapper
from sparsegnn.ops.attention import draw_seed
from sparsegnn.ops.nonzeros import Nonzeros
from sparsegnn.ops.routing import differentiable, needs_plain_torch
from sparsegnn.ops.spmm import scaled_spmm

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
    return _is_plain(weight, dtype) and (addend is None or _is_plain(addend, dtype))


def _is_plain(x: Tensor, dtype: torch.dtype) -> bool:
    return type(x) in _PLAIN and x.dtype is dtype and x.is_cpu and x.layout is torch.strided


def _beats_blas(rows: int, inner: int, width: int) -> bool:
    kernels = host_backend()
    return kernels.has_faster_matmul or (kernels.has_fast_matmul and rows * max(inner, width) >= _LEAST_SUM)


def _suits_kernel(x: Tensor, weight: Tensor, addend: Tensor | None) -> bool:
    if torch.compiler.is_compiling() or x.dim() != 2 or weight.dim() != 2:
        return False
    (rows, inner), (width, depth) = x.shape, weight.shape
    return (
        _is_eager_cpu(x)
        and rows >= max(4 * width, _LEAST_ROWS)
        and chosen.name in ("", "cpu")
        and rows * max(inner, 16) * max(width, 16) >= _LEAST_PRODUCT
        and depth == inner
        and inner * width <= _MOST_WEIGHTS
        and _beats_blas(rows, inner, width)
        and not torch.is_autocast_enabled("cpu")
        and _is_plain(x, torch.float32)
        and _fit(x, weight, addend, torch.float32)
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
        if x is not None and host_backend().has_faster_matmul:
            d_weight = host_backend().transposed_matmul(grad, x)
        else:
            d_weight = None if x is None else grad.T @ x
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
    if x.stride(0) == 1:
        return x.T
    if _is_eager_cpu(x) and x.numel() >= _LEAST_TRANSPOSE and x.dtype is torch.float32 and type(x) in _PLAIN:
        return _transpose(x) if x.requires_grad and torch.is_grad_enabled() else host_backend().transposed(x)
    return x.T


def _transpose_forward(ctx: Any, x: Tensor) -> Tensor:
    return host_backend().transposed(x)


def _transpose_backward(ctx: Any, grad: Tensor) -> Tensor:
    return grad.T if is_batched_gradient(grad) else transpose(grad)


_transpose = differentiable("transpose", _transpose_forward, _transpose_backward)
