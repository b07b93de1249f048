"""Tensor subclasses without memory, function modes, and the state of autograd around them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparsegnn.compat import private
from sparsegnn.compat.modes import autocast_dtype

Subclass = TypeVar("Subclass", bound=Tensor)

_LEAF_TYPES = (Tensor, int, float, str, type(None))

ignoring_overrides: Callable[[], AbstractContextManager[Any]] = private.ignoring_overrides
ignoring_modes: Callable[[], AbstractContextManager[Any]] = private.ignoring_modes


def without_memory(
    cls: type[Subclass], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Subclass:
    """An instance of `cls`, which must have `__torch_dispatch__`."""
    return private.wrapper_subclass(cls, shape, dtype=dtype, device=device)


def swap(a: Tensor, b: Tensor) -> bool:
    """Let each of two objects be the tensor that the other was, unless C++ holds a weak reference to one.

    A profiler that records shapes does, to every operator's inputs. Python's weak references stay with their
    objects; `torch.utils.swap_tensors` refuses those too.
    """
    with ignoring_modes():
        try:
            private.swap_tensors(a, b)
        except RuntimeError:
            return False
        a.__class__, b.__class__ = b.__class__, a.__class__
        a.__dict__, b.__dict__ = b.__dict__, a.__dict__
    return True


def without_functorch_support(apply: Any) -> Callable[..., Any]:
    """An autograd function's `apply` without the Python that prepares its arguments for `torch.func`."""
    bare = getattr(private.function_base, "__dict__", {}).get("apply")
    return apply if bare is None else bare.__get__(None, apply.__self__)


def innermost_mode() -> Any:
    """The function mode that sees calls first, or None."""
    depth = private.mode_depth()
    return private.mode_at(depth - 1) if depth else None


pop_mode: Callable[[], Any] = private.pop_mode
push_mode: Callable[[Any], None] = private.push_mode


def in_function() -> bool:
    """Whether this is the forward of an autograd function, or inference mode. `no_grad` alone is neither."""
    return not private.is_forward_grad_on()


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The innermost hooks for saved tensors, such as those of `checkpoint`."""
    return private.saved_tensor_hooks(True)


def autograd_state(device: str) -> tuple[bool, bool, torch.dtype | None, Any]:
    """Whether gradients are on, `in_function`, `autocast_dtype` and `saved_tensor_hooks`, in one call."""
    return (
        torch.is_grad_enabled(),
        not private.is_forward_grad_on(),
        autocast_dtype(device) if private.any_autocast() else None,
        private.saved_tensor_hooks(True),
    )


def leaves(tree: Any) -> list[Any]:
    """All that is inside nested tuples, lists and dicts."""
    if type(tree) not in (tuple, list, dict):
        return private.tree_leaves(tree)
    found: list[Any] = []
    for item in tree.values() if type(tree) is dict else tree:  # pytree takes a microsecond for each
        found += [item] if isinstance(item, _LEAF_TYPES) else leaves(item)
    return found


def map_only(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with `function` applied to its leaves of that `kind`."""
    return private.tree_map_only(kind, function, tree)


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
