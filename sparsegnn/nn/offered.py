"""PyG's layers that have no hand-written kernel, on our `propagate` and for every form of graph."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch_geometric.nn.conv

from sparsegnn.nn import conv
from sparsegnn.nn.compiled import MessagePassing
from sparsegnn.nn.forwards import replacement_for
from sparsegnn.nn.graphs import GRAPH_FORMS, in_pyg_form
from sparsegnn.nn.swap import swap_layers

# These need torch_cluster, torch_spline_conv, torch_sparse, dgNN or cuGraph.
_NEED_EXTENSIONS = (
    "DynamicEdgeConv",
    "GravNetConv",
    "XConv",
    "SplineConv",
    "PANConv",
    "FusedGATConv",
    "CuGraph",
)


def _taking_any_graph(name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
    """PyG's `forward`, with each graph in a form that it lacks turned into an `edge_index` first."""
    parameters = list(inspect.signature(forward).parameters)[1:]

    def converting(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = {**dict(zip(parameters, args, strict=False)), **kwargs}
        weights = "edge_weight" in parameters and not (name == "FAConv" and self.normalize)
        converted = in_pyg_form(name, arguments, weights, "size" in parameters)
        return forward(self, *args, **kwargs) if converted is arguments else forward(self, **converted)

    # Dynamo limits the recompilations of a code object, so each layer needs its own.
    converting.__code__ = converting.__code__.replace(co_qualname=f"{name}.forward")
    functools.update_wrapper(converting, forward)
    converting.__doc__ = f"The arguments and the result are those of PyG's `{name}.forward`.\n\n{GRAPH_FORMS}"
    return converting


def _offer(name: str, original: Any) -> type:
    namespace: dict[str, Any] = {
        "__module__": "sparsegnn.nn",
        "__doc__": f"PyG's `{name}`, with its arguments, parameters and results, and with fused messages.",
    }
    if issubclass(original, torch_geometric.nn.MessagePassing):
        namespace["forward"] = _taking_any_graph(name, replacement_for(original.forward) or original.forward)
        return type(name, (MessagePassing, original), namespace)

    @functools.wraps(original.__init__)
    def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        original.__init__(self, *args, **kwargs)
        swap_layers(self)

    namespace |= {"__init__": initialize, "forward": _taking_any_graph(name, original.forward)}
    namespace["__doc__"] = f"PyG's `{name}`, which accelerates the layers inside it."
    return type(name, (original,), namespace)


LAYERS: dict[str, type] = {
    name: _offer(name, getattr(torch_geometric.nn.conv, name))
    for name in torch_geometric.nn.conv.__all__
    if name not in (*conv.__all__, "MessagePassing") and not name.startswith(_NEED_EXTENSIONS)
}
