"""Swapping PyG's layers for ours, in place."""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import torch
from torch_geometric.nn import MessagePassing

from sparsegnn.nn import conv, pyg
from sparsegnn.nn.fallback import state_reason
from sparsegnn.nn.layer import Layer

Model = TypeVar("Model", bound=torch.nn.Module)

_OURS: dict[type, type[Layer]] = {
    getattr(conv, name)._pyg_class: getattr(conv, name) for name in conv.__all__
}


class Row(NamedTuple):
    """One layer's line in a `Report`: its name, its class, the path that it takes, and why."""

    name: str  # as in `model.named_modules()`
    layer: str
    path: str  # "fast"; "fallback", our layer on PyG's path; or "left", not our layer
    reason: str


class Report(list[Row]):
    """One row for each message-passing layer. It prints as a table."""

    def __repr__(self) -> str:
        rows = [("name", "layer", "path", "reason"), *((row.name or "(model)", *row[1:]) for row in self)]
        widths = [max(len(row[column]) for row in rows) for column in range(4)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def accelerate(model: Model, strict: bool = False) -> Model:
    """Swap every supported PyG layer in `model` for ours, in place, and return the model.

    Parameters, hooks and state dicts stay as they are. Only PyG's exact types are swapped, never a subclass.
    With `strict`, a layer that cannot take the fast path is an error, now or when it is called, and an error
    now leaves the model unchanged.

    Example:
        >>> import torch
        >>> import sparsegnn
        >>> from torch_geometric.nn import GCN
        >>> model = GCN(16, 4, num_layers=2)
        >>> x, edge_index = torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]])
        >>> expected = model(x, edge_index)
        >>> torch.allclose(sparsegnn.accelerate(model)(x, edge_index), expected, atol=1e-5)
        True
    """
    swaps = [
        layer for _, layer in _layers(model) if not isinstance(layer, Layer) and _obstacle(layer) is None
    ]
    if strict:
        slow = [(name, _obstacle(layer) or _fallback_reason(layer)) for name, layer in _layers(model)]
        if problems := [f"{name or 'the model'}: {reason}" for name, reason in slow if reason]:
            raise ValueError("not every layer can be accelerated:\n  " + "\n  ".join(problems))
    for layer in swaps:
        pyg.change_class(layer, _OURS[type(layer)])
        layer._swapped = True
    for _, layer in _layers(model):
        if isinstance(layer, Layer):
            layer._strict = strict
    return model


def restore(model: Model) -> Model:
    """Give the layers that `accelerate` swapped their PyG classes back, and return the model.

    A layer whose class has changed since, as under `torch.nn.utils.parametrize`, stays as it is.
    """
    for _, layer in _layers(model):
        layer.__dict__.pop("_strict", None)
        layer.__dict__.pop("_last_fallback", None)
        if type(layer) in _OURS.values() and layer.__dict__.pop("_swapped", False):
            pyg.change_class(layer, layer._pyg_class)
    return model


def report(model: torch.nn.Module) -> Report:
    """Which path each message-passing layer of `model` takes, and why.

    Example:
        >>> import sparsegnn
        >>> from torch_geometric.nn import GCN
        >>> sparsegnn.report(sparsegnn.accelerate(GCN(16, 4, num_layers=2)))
        name     layer    path  reason
        convs.0  GCNConv  fast
        convs.1  GCNConv  fast
    """
    rows = Report()
    for name, layer in _layers(model):
        if isinstance(layer, Layer):
            reason = layer._fallback_reason()
            if reason is None and layer._last_fallback is not None:
                reason = f"in its last call, {layer._last_fallback}"
            rows.append(Row(name, type(layer).__name__, "fallback" if reason else "fast", reason or ""))
        else:
            rows.append(Row(name, type(layer).__name__, "left", _obstacle(layer) or "not accelerated"))
    return rows


def _layers(model: torch.nn.Module) -> Iterator[tuple[str, MessagePassing]]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    return ((name, module) for name, module in model.named_modules() if isinstance(module, MessagePassing))


def _obstacle(layer: MessagePassing) -> str | None:
    """Why a layer must keep its class, or None."""
    kind = type(layer)
    if isinstance(layer, Layer):
        return None
    if kind not in _OURS:
        parent = next((base.__name__ for base in kind.__mro__ if base in _OURS), None)
        return f"it is a subclass of {parent}" if parent else f"sparsegnn has no {kind.__name__}"
    if "forward" in layer.__dict__:
        return "its forward() is replaced"
    return None


def _fallback_reason(layer: MessagePassing) -> str | None:
    """Why a layer that is ours, or can be swapped, would take PyG's path."""
    if isinstance(layer, Layer):
        return layer._fallback_reason()
    return state_reason(layer, _OURS[type(layer)], swapped=True)
