"""Everything that rests on PyG's private API. pyproject.toml admits only versions that it is tested on."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

_ALL = torch.nn.modules.module
_STAGES = ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
_HOOKS = tuple(f"_{stage}_forward{when}_hooks" for stage in _STAGES for when in ("_pre", ""))
_TEMPLATED = ("propagate", "edge_updater")
_STEPS = (
    "message",
    "aggregate",
    "message_and_aggregate",
    "update",
    "edge_update",
    "explain_message",
    "__norm__",
)
_CACHES = ("_cached_edge_index", "_cached_adj_t", "_cached_x", "_cached_h")


class Untemplated(MessagePassing):
    """A `MessagePassing` that keeps out of PyG's generated code.

    PyG caches that code by class name, so a subclass named like its parent would break it for both.
    """

    propagate = _orig_propagate = _jinja_propagate = MessagePassing.propagate
    edge_updater = _orig_edge_updater = _jinja_edge_updater = MessagePassing.edge_updater

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        pass

    def _collect(self, args: Any, edge_index: Any, size: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        # The generated code reads a pair as (senders, receivers) under either flow; the generic code does not.
        if self.flow == "target_to_source":
            kwargs = {
                key: item[::-1] if isinstance(item, (tuple, list)) else item for key, item in kwargs.items()
            }
        return super()._collect(args, edge_index, size, kwargs)


def overridden_steps(cls: type, original: type) -> tuple[str, ...]:
    """The steps of message passing that `cls` defines otherwise than PyG's layer `original`."""
    changed = [name for name in _STEPS if getattr(cls, name, None) is not getattr(original, name, None)]
    return (
        *changed,
        *(name for name in _TEMPLATED if getattr(cls, name) is not getattr(MessagePassing, name)),
    )


def patched_step(layer: MessagePassing) -> str | None:
    """A step of message passing that this one instance replaces or hooks."""
    own = layer.__dict__
    for name in _HOOKS:
        if own[name]:
            return name.strip("_")
    for name in _STEPS:
        if name in own:
            return name
    for name in _TEMPLATED:
        if name in own and not _is_stock(layer, name):
            return name
    return None


def _is_stock(layer: MessagePassing, name: str) -> bool:
    """Whether an instance's own method is one that PyG's `explain` or `decomposed_layers` setter put there."""
    function = getattr(layer.__dict__[name], "__func__", None)
    return any(function is getattr(type(layer), f"{kind}{name}", False) for kind in ("_orig_", "_jinja_"))


def change_class(layer: MessagePassing, cls: type) -> None:
    for name in _TEMPLATED:
        if name in layer.__dict__ and _is_stock(layer, name):
            del layer.__dict__[name]
    layer.__class__ = cls
    if layer._explain or layer.decomposed_layers != 1:  # which generated code ignores
        layer.propagate = MessagePassing.propagate.__get__(layer)
    forget_graph(layer)


def forget_graph(layer: MessagePassing) -> None:
    """Empty the caches of `cached=True`, which PyG never checks against the next graph."""
    for name in _CACHES:
        if layer.__dict__.get(name) is not None:
            setattr(layer, name, None)


def explainer_mask(layer: MessagePassing) -> Tensor | None:
    if not layer._explain or "explain_message" in layer.__dict__:
        return None
    if layer._edge_mask is None:
        raise ValueError("the layer is being explained, but no edge mask has been set")
    return layer._edge_mask.sigmoid() if layer._apply_sigmoid else layer._edge_mask


def has_hooks(module: torch.nn.Module, globally: bool = True) -> bool:
    """Whether calling `module` runs hooks of its own or, with `globally`, hooks set on all modules."""
    own = (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )
    return bool(own or (globally and (_ALL._global_forward_hooks or _ALL._global_forward_pre_hooks)))
