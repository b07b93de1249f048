"""Write docs/layers.md from what `report` says of each of PyG's layers: `python tests/layer_table.py`."""

from pathlib import Path
from unittest import mock

import compiled_cases
import layer_cases
import torch
import torch_geometric.nn as pyg

from sparsegnn import accelerate, nn, report

PAGE = Path(__file__).parents[1] / "docs/layers.md"
HEAD = """\
# Every PyG layer

This is what `sparsegnn.report` says of each layer in `torch_geometric.nn.conv`, after `accelerate` and one call with the
layer's default options. `python tests/layer_table.py` writes this page.

- `fast`: a hand-written `forward` runs. Some options [send it to PyG's](pyg.md#which-path-a-layer-takes).
- `compiled`: PyG's own `forward` runs, and [its messages are fused](your-own-layer.md) unless the call is small.
  The last two columns say [how, and what still has a row for each edge](your-own-layer.md#reading-the-report).

| Layer | Path | Fused as | A row per edge |
|---|---|---|---|
"""


def called(name):
    inputs = compiled_cases.Inputs()
    if name in layer_cases.LAYERS:
        layer = accelerate(layer_cases.build(pyg, name).to(torch.get_default_dtype()))
        layer_cases.call(layer, inputs.x(), inputs.graph)
    else:
        layer, arguments = compiled_cases.build(pyg, name)
        accelerate(layer)(*arguments(inputs))
    return layer


def cells(name):
    if name not in nn.__all__:
        return "not run: it needs a compiled extension", "", ""
    if name == "WLConv":
        return "it passes no messages", "", ""
    layer = called(name)
    if not isinstance(layer, pyg.MessagePassing):
        return "that of the layers inside it", "", ""
    row = report(layer)[0]
    return f"`{row.path}`", row.fused, row.per_edge and f"`{row.per_edge}`"


def page():
    names = sorted(set(pyg.conv.__all__) - {"MessagePassing"}, key=str.lower)
    with mock.patch("sparsegnn.nn.compiled._LEAST_FUSED", 0):
        return HEAD + "".join(f"| `{name}` | {' | '.join(cells(name))} |\n" for name in names)


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    PAGE.write_text(page())
