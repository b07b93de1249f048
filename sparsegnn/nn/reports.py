"""What `accelerate` has done to a model, and what its last call ran."""

from typing import Any, NamedTuple

import torch

from sparsegnn.nn.compiled import MessagePassing
from sparsegnn.nn.layer import Layer
from sparsegnn.nn.swap import layers_of, obstacle


class Row(NamedTuple):
    """What `report` says of one layer."""

    name: str  # as in `model.named_modules()`
    layer: str
    path: str  # "fast", "compiled", "fallback" or "left"
    reason: str
    fused: str  # how the last call's formulas ran
    per_edge: str  # what still had a row for each edge in the last call, and the operation that needed it


class Report(list[Row]):
    """One row for each message-passing layer. It prints as a table, followed by the `steps`."""

    # For each method, such as "encoder.forward": how often its last large call ran each step on our kernels.
    steps: dict[str, dict[str, int]]

    def __repr__(self) -> str:
        header = ("name", "layer", "path", "reason", "fused as", "a row per edge")
        rows = [header, *((row.name or "(model)", *row[1:]) for row in self)]
        columns = [column for column in zip(*rows, strict=True) if any(column[1:]) or not self]
        widths = [max(map(len, column)) for column in columns]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True)]
        steps = [
            f"{method}: {', '.join(step if count == 1 else f'{step} ({count})' for step, count in counts.items())}"
            for method, counts in self.steps.items()
        ]
        return "\n".join([*lines, "", *steps] if self and steps else steps or lines)


def report(model: torch.nn.Module) -> Report:
    """Which path each message-passing layer of `model` takes and why, and what its last call fused.

    >>> import torch_geometric.nn as pyg
    >>> from sparsegnn import accelerate
    >>> layer = accelerate(pyg.EdgeConv(torch.nn.Linear(128, 64)))
    >>> _ = layer(torch.randn(100, 64), torch.randint(100, (2, 20_000)))
    >>> report(layer)
    name     layer     path      fused as
    (model)  EdgeConv  compiled  a kernel
    """
    found = Report(_row(name, layer) for name, layer in layers_of(model))
    found.steps = {
        f"{name}.{method}".lstrip("."): counts
        for name, module in model.named_modules()
        for method, counts in vars(module).get("_last_steps", {}).items()
        if counts
    }
    return found


def _row(name: str, layer: Any) -> Row:
    kind = type(layer).__name__
    if not isinstance(layer, MessagePassing):
        return Row(name, kind, "left", obstacle(layer) or "not accelerated", "", "")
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
