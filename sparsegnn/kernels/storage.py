"""Whether a tensor is memory that a kernel can read. A wrapper subclass, such as `DTensor`, is not."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor

from sparsegnn.compat import is_zero_tensor

Method = TypeVar("Method", bound=Callable[..., Any])


def is_wrapper(x: Tensor) -> bool:
    """Whether x is of a subclass that gives torch's operators a meaning of its own."""
    return type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_memory(x: Tensor) -> bool:
    """Whether x's numbers lie at its address. A slice of a tensor without memory has its offset for one."""
    address = x.data_ptr()
    return not x.numel() or (address != 0 and address != x.storage_offset() * x.itemsize)


def in_memory(x: Tensor) -> Tensor:
    """x, with the zeros and the negations that autograd only marks written out."""
    if is_zero_tensor(x):
        x = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    elif x.is_neg():
        x = x.resolve_neg()
    return x if has_memory(x) else _refuse(x)


def explains_wrappers(method: Method) -> Method:
    """For a backend's method in plain torch: a wrapper that it fails on gets the native kernels' TypeError."""

    @wraps(method)
    def explained(backend: Any, *args: Any, **options: Any) -> Any:
        try:
            return method(backend, *args, **options)
        except RuntimeError:
            if backend.name != "differentiable":  # whose wrappers are torch's own, for tracing
                for x in (*args, *options.values()):
                    if isinstance(x, Tensor) and is_wrapper(x):
                        _refuse(x)
            raise

    return cast(Method, explained)


def _refuse(x: Tensor) -> NoReturn:
    raise TypeError(
        f"a {type(x).__name__} without memory of its own cannot be computed on; pass a plain tensor"
    )
