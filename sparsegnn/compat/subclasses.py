"""Tensor subclasses without memory, function modes, and the state of autograd around them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree

from sparsegnn.compat.modes import autocast_dtype

Subclass = TypeVar("Subclass", bound=Tensor)

_LEAF_TYPES = (Tensor, int, float, str, type(None))

ignoring_overrides: Callable[[], AbstractContextManager[Any]] = torch._C.DisableTorchFunctionSubclass
ignoring_modes: Callable[[], AbstractContextManager[Any]] = torch._C.DisableTorchFunction


def without_memory(
    cls: type[Subclass], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Subclass:
    """An instance of `cls`, which must have `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def swap(a: Tensor, b: Tensor) -> bool:
    """Let each of two objects be the tensor that the other was, unless C++ holds a weak reference to one.

    A profiler that records shapes does, to every operator's inputs. Python's weak references stay with their
    objects; `torch.utils.swap_tensors` refuses those too.
    """
    with ignoring_modes():
        try:
            torch._C._swap_tensor_impl(a, b)
        except RuntimeError:
            return False
        a.__class__, b.__class__ = b.__class__, a.__class__
        a.__dict__, b.__dict__ = b.__dict__, a.__dict__
    return True


def without_functorch_support(apply: Any) -> Callable[..., Any]:
    """An autograd function's `apply` without the Python that prepares its arguments for `torch.func`."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, apply.__self__)


def innermost_mode() -> Any:
    """The function mode that sees calls first, or None."""
    depth = torch._C._len_torch_function_stack()
    return torch._C._get_function_stack_at(depth - 1) if depth else None


pop_mode: Callable[[], Any] = torch._C._pop_torch_function_stack
push_mode: Callable[[Any], None] = torch._C._push_on_torch_function_stack


def in_function() -> bool:
    """Whether this is the forward of an autograd function, or inference mode. `no_grad` alone is neither."""
    return not torch._C._is_fwd_grad_enabled()


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The innermost hooks for saved tensors, such as those of `checkpoint`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def autograd_state(device: str) -> tuple[bool, bool, torch.dtype | None, Any]:
    """Whether gradients are on, `in_function`, `autocast_dtype` and `saved_tensor_hooks`, in one call."""
    return (
        torch.is_grad_enabled(),
        not torch._C._is_fwd_grad_enabled(),
        autocast_dtype(device) if torch._C._is_any_autocast_enabled() else None,
        torch._C._autograd._top_saved_tensors_default_hooks(True),
    )


def leaves(tree: Any) -> list[Any]:
    """All that is inside nested tuples, lists and dicts."""
    if type(tree) not in (tuple, list, dict):
        return _pytree.tree_leaves(tree)
    found: list[Any] = []
    for item in tree.values() if type(tree) is dict else tree:  # pytree takes a microsecond for each
        found += [item] if isinstance(item, _LEAF_TYPES) else leaves(item)
    return found


def map_only(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with `function` applied to its leaves of that `kind`."""
    return _pytree.tree_map_only(kind, function, tree)


_PROPERTIES = (
    "shape",
    "dtype",
    "device",
    "ndim",
    "layout",
    "requires_grad",
    "is_cuda",
    "is_cpu",
    "is_sparse",
)
_METHODS = ("size", "dim", "numel", "nelement", "ndimension", "is_floating_point", "is_complex", "__len__")
# What can be asked of a tensor without memory.
METADATA = frozenset(
    [
        *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
        *(getattr(Tensor, name) for name in _METHODS),
        *(torch.numel, torch.is_floating_point, torch.is_complex, torch.result_type),
    ]
)
