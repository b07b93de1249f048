"""Swapping PyG's layers for ours, in place."""

import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any, TypeVar

import torch
import torch_geometric.nn
from torch.nn.utils import parametrize

from sparsegnn.nn import conv, pyg
from sparsegnn.nn.compiled import MessagePassing
from sparsegnn.nn.fallback import state_reason
from sparsegnn.nn.forwards import replacement_for
from sparsegnn.nn.hetero_linear import HeteroLinear
from sparsegnn.nn.layer import Layer
from sparsegnn.nn.modules import is_swapped, namespace_like, new_subclass, swap_modules

Model = TypeVar("Model", bound=torch.nn.Module)

_HAND_WRITTEN: dict[type, type[Layer]] = {
    cls._pyg_class: cls for cls in (getattr(conv, name) for name in conv.__all__)
}
_OWN_STATE = ("_strict", "_last_fallback", "_last_runs", "_last_steps", "_torch_masks")


def accelerate(model: Model, strict: bool = False, torch_masks: bool = False) -> Model:
    """Make the layers of `model`, and its dropout, linear maps, pooling and decoders, run on our kernels.

    It works in place and returns the model. Each layer, and each module around them, gets a subclass of its own
    class. Parameters, hooks, state dicts and results stay as they are.

    Args:
        model: Any module that is built on PyG.
        strict: Make it an error if a layer is left, or falls back to PyG's `forward`: now, which leaves the model
            unchanged, or when it is called.
        torch_masks: Let dropout draw exactly torch's masks, so that a seeded run can be compared step by step.

    >>> import torch_geometric.nn as pyg
    >>> from sparsegnn import report
    >>> model = accelerate(pyg.GCN(16, 32, num_layers=2))
    >>> [row.path for row in report(model)]
    ['fast', 'fast']
    """
    if strict:
        slow = [(name, obstacle(layer) or _fallback_reason(layer)) for name, layer in layers_of(model)]
        if problems := [f"{name or 'the model'}: {reason}" for name, reason in slow if reason]:
            raise ValueError("not every layer can be accelerated:\n  " + "\n  ".join(problems))
    swap_layers(model)
    swap_modules(model)
    ours = [module for module in model.modules() if isinstance(module, MessagePassing) or is_swapped(module)]
    for module in ours:
        vars(module).update(_strict=strict, _torch_masks=torch_masks)
    if not (any(map(_is_pyg_s, ours)) or pyg.AGAINST_RECORDING):  # which has had its warning
        reasons = [f"{name or 'the model'}: {obstacle(layer)}" for name, layer in layers_of(model)]
        cause = "; ".join(reasons) or f"{type(model).__name__} has no MessagePassing layer"
        warnings.warn(f"accelerate changed {'no layer' if ours else 'nothing'}: {cause}", stacklevel=2)
    return model


def _is_pyg_s(module: torch.nn.Module) -> bool:
    return any(base.__module__.startswith("torch_geometric.") for base in type(module).__mro__)


def swap_layers(model: torch.nn.Module) -> None:
    """Give each layer that can have one its class of ours."""
    for _, layer in list(layers_of(model)):
        if not isinstance(layer, MessagePassing) and obstacle(layer) is None:
            pyg.change_class(layer, _class_for(layer))
            layer._swapped = True


def restore(model: Model) -> Model:
    """Give the modules that `accelerate` swapped their own classes back, and return the model.

    One whose class has changed since, as under `torch.nn.utils.parametrize`, stays as it is.
    """
    layers = {layer for _, layer in layers_of(model)}
    module: Any
    for module in model.modules():
        if module in layers or is_swapped(module) or isinstance(module, HeteroLinear):
            for name in _OWN_STATE:
                vars(module).pop(name, None)
        if is_swapped(module):
            module.__class__ = module._unswapped_class
        elif "_unswapped_class" in vars(type(module)) and vars(module).pop("_swapped", False):
            pyg.change_class(module, module._unswapped_class)
    return model


def layers_of(model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """The message-passing layers, with their names."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    named = model.named_modules()
    return ((name, module) for name, module in named if isinstance(module, torch_geometric.nn.MessagePassing))


def obstacle(layer: Any) -> str | None:
    """Why a layer must keep its class, or None."""
    if isinstance(layer, MessagePassing):
        return None
    if pyg.AGAINST_RECORDING:
        return pyg.AGAINST_RECORDING
    if parametrize.is_parametrized(layer):
        return "its parametrizations need its class as it is"
    return "its propagate() is replaced" if pyg.has_own_propagate(layer) else None


def _fallback_reason(layer: Any) -> str | None:
    """Why a layer that has a hand-written path, or will get one, would not take it."""
    if isinstance(layer, MessagePassing):
        return layer._fallback_reason() if isinstance(layer, Layer) else None
    ours = _class_for(layer)
    return state_reason(layer, ours, swapped=True) if issubclass(ours, Layer) else None


def _class_for(layer: Any) -> type[MessagePassing]:
    cls: Any = type(layer)
    stock = next((base for base in cls.__mro__ if base in _HAND_WRITTEN), None)
    if (
        stock is None
        or pyg.AGAINST_HAND_WRITTEN
        or "forward" in vars(layer)
        or not pyg.keeps_steps(cls, stock)
    ):
        return _swapped_class(cls, None)
    ours: Any = _HAND_WRITTEN[stock]
    # Our private names must not meet those of the user's subclass.
    added = {name for name in set(dir(ours)) - set(dir(stock)) if not name.endswith("_propagate")}
    return _swapped_class(cls, ours if added.isdisjoint(dir(layer)) else None)


@cache
def _swapped_class(cls: type, hand_written: type[Layer] | None) -> type[MessagePassing]:
    """A subclass of `cls` with our `propagate`, in which `super().forward` leads to `hand_written`."""
    if hand_written is not None and hand_written._pyg_class is cls:
        return hand_written

    namespace = namespace_like(cls, _new_swapped, cls, hand_written and hand_written._pyg_class)
    if hand_written is None:
        if (forward := replacement_for(cls.forward)) is not None:  # type: ignore[attr-defined]
            namespace["forward"] = forward
        return new_subclass(cls, (MessagePassing, cls), namespace)
    return new_subclass(cls, (cls, hand_written), namespace | pyg.untemplated_methods())


def _new_swapped(cls: type, stock: type | None) -> Any:
    """For pickle, which cannot find a swapped class by its name."""
    hand_written: Any = None if stock is None else _HAND_WRITTEN[stock]
    return object.__new__(_swapped_class(cls, hand_written))
