"""Swapping PyG's layers for ours, in place."""

import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
import torch_geometric.nn
from torch.nn.utils import parametrize

from sparsegnn.nn import conv, pyg
from sparsegnn.nn.compiled import MessagePassing
from sparsegnn.nn.fallback import state_reason
from sparsegnn.nn.layer import Layer

Model = TypeVar("Model", bound=torch.nn.Module)

_HAND_WRITTEN: dict[type, type[Layer]] = {
    cls._pyg_class: cls for cls in (getattr(conv, name) for name in conv.__all__)
}
_OWN_STATE = ("_strict", "_last_fallback", "_last_runs")


class Row(NamedTuple):
    """What `report` says of one layer."""

    name: str  # as in `model.named_modules()`
    layer: str
    path: str  # "fast", "compiled", "fallback" or "left"
    reason: str
    fused: str  # how the last call's formulas ran
    per_edge: str  # what still had a row for each edge in the last call, and the operation that needed it


class Report(list[Row]):
    """One row for each message-passing layer. It prints as a table."""

    def __repr__(self) -> str:
        header = ("name", "layer", "path", "reason", "fused as", "a row per edge")
        rows = [header, *((row.name or "(model)", *row[1:]) for row in self)]
        columns = [column for column in zip(*rows, strict=True) if any(column[1:]) or not self]
        widths = [max(map(len, column)) for column in columns]
        return "\n".join(
            "  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True)
        )


def accelerate(model: Model, strict: bool = False) -> Model:
    """Make every message-passing layer in `model` run on our kernels, in place, and return the model.

    Each layer gets a subclass of its own class. Parameters, hooks, state dicts and results stay as they are.
    With `strict`, a layer that is left, or that falls back to PyG's `forward`, is an error, now or when it is
    called, and an error now leaves the model unchanged.

    >>> import torch_geometric.nn as pyg
    >>> model = accelerate(pyg.GCN(16, 32, num_layers=2))
    >>> [row.path for row in report(model)]
    ['fast', 'fast']
    """
    if strict:
        slow = [(name, _obstacle(layer) or _fallback_reason(layer)) for name, layer in _layers(model)]
        if problems := [f"{name or 'the model'}: {reason}" for name, reason in slow if reason]:
            raise ValueError("not every layer can be accelerated:\n  " + "\n  ".join(problems))
    swap_layers(model)
    ours = [layer for _, layer in _layers(model) if isinstance(layer, MessagePassing)]
    for layer in ours:
        layer._strict = strict
    if not ours:
        reasons = [f"{row.name or 'the model'}: {row.reason}" for row in report(model)]
        cause = "; ".join(reasons) or f"{type(model).__name__} has no MessagePassing layer"
        warnings.warn(f"accelerate changed nothing: {cause}", stacklevel=2)
    return model


def swap_layers(model: torch.nn.Module) -> None:
    """Give each layer that can have one its class of ours."""
    for _, layer in list(_layers(model)):
        if not isinstance(layer, MessagePassing) and _obstacle(layer) is None:
            pyg.change_class(layer, _class_for(layer))
            layer._swapped = True


def restore(model: Model) -> Model:
    """Give the layers that `accelerate` swapped their own classes back, and return the model.

    A layer whose class has changed since, as under `torch.nn.utils.parametrize`, stays as it is.
    """
    for _, layer in _layers(model):
        for name in _OWN_STATE:
            layer.__dict__.pop(name, None)
        if "_unswapped_class" in vars(type(layer)) and layer.__dict__.pop("_swapped", False):
            pyg.change_class(layer, layer._unswapped_class)
    return model


def report(model: torch.nn.Module) -> Report:
    """Which path each message-passing layer of `model` takes and why, and what its last call fused.

    >>> import torch_geometric.nn as pyg
    >>> layer = accelerate(pyg.EdgeConv(torch.nn.Linear(8, 4)))
    >>> _ = layer(torch.randn(3, 4), torch.tensor([[0, 1, 2], [1, 2, 0]]))
    >>> report(layer)
    name     layer     path      fused as
    (model)  EdgeConv  compiled  a kernel
    """
    return Report(_row(name, layer) for name, layer in _layers(model))


def _row(name: str, layer: Any) -> Row:
    kind = type(layer).__name__
    if not isinstance(layer, MessagePassing):
        return Row(name, kind, "left", _obstacle(layer) or "not accelerated", "", "")
    runs = (layer._last_runs or {}).values()
    fused, per_edge = (
        ", ".join(dict.fromkeys(filter(None, (run[field] for run in runs)))) for field in (0, 1)
    )
    if not isinstance(layer, Layer):
        return Row(name, kind, "compiled", "" if runs else "no eager call yet", fused, per_edge)
    reason = layer._fallback_reason()
    if reason is None and layer._last_fallback is not None:
        reason = f"in its last call, {layer._last_fallback}"
    if reason is None and not (runs and _has_own_forward(layer)):
        return Row(name, kind, "fast", "", "", "")
    # With no reason, a subclass's own `forward` has called `propagate`.
    return Row(name, kind, "compiled" if reason is None else "fallback", reason or "", fused, per_edge)


def _has_own_forward(layer: Layer) -> bool:
    return not type(layer).forward.__module__.startswith("sparsegnn.")


def _layers(model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    named = model.named_modules()
    return ((name, module) for name, module in named if isinstance(module, torch_geometric.nn.MessagePassing))


def _obstacle(layer: Any) -> str | None:
    """Why a layer must keep its class, or None."""
    if isinstance(layer, MessagePassing):
        return None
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
    if stock is None or "forward" in vars(layer) or not pyg.keeps_steps(cls, stock):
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

    def reduce(self: Any, protocol: Any) -> Any:
        parts = super(new, self).__reduce_ex__(protocol)
        is_default = type(self) is new and parts[1][:1] == (new,)
        stock = hand_written and hand_written._pyg_class
        return (_new_swapped, (cls, stock), *parts[2:]) if is_default else parts

    namespace = {
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
        "__reduce_ex__": reduce,
        "_unswapped_class": cls,
    }
    if hand_written is None:
        new: Any = type(cls)(cls.__name__, (MessagePassing, cls), namespace)
    else:
        new = type(cls)(cls.__name__, (cls, hand_written), namespace | pyg.untemplated_methods())
    return new


def _new_swapped(cls: type, stock: type | None) -> Any:
    """For pickle, which cannot find a swapped class by its name."""
    hand_written: Any = None if stock is None else _HAND_WRITTEN[stock]
    return object.__new__(_swapped_class(cls, hand_written))
