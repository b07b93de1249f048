"""A layer's own `forward`, with its products of node features and weights on our dense kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparsegnn.compat import inside_compiled_call, subclasses
from sparsegnn.ops import dense


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return dense.linear_on_kernel(input, weight, bias) if bias is None or bias.dim() == 1 else None


def _matmul(input: Tensor, other: Tensor) -> Tensor | None:
    return dense.linear_on_kernel(input, other.T) if isinstance(other, Tensor) and other.dim() == 2 else None


# Each returns None to leave the call to torch.
_PRODUCTS: dict[Any, Callable[..., Tensor | None]] = dict.fromkeys(
    (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__), _matmul
)
_PRODUCTS[torch.nn.functional.linear] = _linear


class DenseMode(TorchFunctionMode):
    """It leaves alone what runs under a `checkpoint` that begins inside it, which backward repeats without it."""

    def __init__(self) -> None:
        super().__init__()
        self._hooks = subclasses.saved_tensor_hooks()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs:
            return func(*args, **kwargs)
        product = _PRODUCTS.get(func)
        if product is not None and subclasses.saved_tensor_hooks() == self._hooks:
            out = product(*args)
            if out is not None:
                return out
        return func(*args)


def with_dense_kernel(name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
    """The method `forward` of the class `name`, in a `DenseMode` if its first argument is tall enough to gain."""

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if inside_compiled_call():
            return forward(self, *args, **kwargs)
        x = args[0] if args else kwargs.get("x")
        if not dense.is_tall(x[0] if type(x) is tuple and x else x):
            return forward(self, *args, **kwargs)
        with DenseMode():
            return forward(self, *args, **kwargs)

    # Dynamo limits the recompilations of a code object, so each layer needs its own.
    wrapper.__code__ = wrapper.__code__.replace(co_qualname=f"{name}.forward")
    return functools.update_wrapper(wrapper, forward)
