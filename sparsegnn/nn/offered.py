"""PyG's layers that have no hand-written kernel, on our `propagate` and for every form of graph."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch_geometric.nn.conv

from sparsegnn.nn import conv
from sparsegnn.nn.compiled import MessagePassing
from sparsegnn.nn.graphs import GRAPH_FORMS, as_edge_index, is_edge_index, is_pyg_form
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
# The PyG code of these takes only a plain `edge_index`, or no torch sparse tensor.
_TAKE_EDGE_INDEX_ONLY = ("DirGNNConv", "HGTConv", "HypergraphConv", "MeshCNNConv", "WLConv")
_TAKE_NO_TORCH_MATRIX = ("MFConv", "PDNConv", "RGCNConv", "SuperGATConv", "WLConvContinuous")


def _is_usable(name: str, graph: Any) -> bool:
    """Whether PyG's layer of that name takes `graph` as it is."""
    if isinstance(graph, dict):
        return all(_is_usable(name, item) for item in graph.values())
    if graph is None or (is_edge_index(graph) and not hasattr(graph, "as_tensor")):
        return True
    if name in _TAKE_EDGE_INDEX_ONLY or not is_pyg_form(graph):
        return False
    if isinstance(graph, torch.Tensor):
        return is_edge_index(graph) or not (name in _TAKE_NO_TORCH_MATRIX or graph.layout is torch.sparse_csc)
    return name != "RGCNConv" or graph.has_value()  # whose values are the edges' types


def _taking_any_graph(name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
    """PyG's `forward`, with each graph in a form that it lacks turned into an `edge_index` first."""
    parameters = list(inspect.signature(forward).parameters)[1:]
    graphs = [parameter for parameter in parameters if parameter.endswith(("edge_index", "edge_index_dict"))]

    def converting(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = {**dict(zip(parameters, args, strict=False)), **kwargs}
        foreign = [key for key in graphs if not _is_usable(name, arguments.get(key))]
        if not foreign:
            return forward(self, *args, **kwargs)
        weights = "edge_weight" in parameters and not (name == "FAConv" and self.normalize)
        for key in foreign:
            if isinstance(graph := arguments[key], dict):
                graph = {
                    relation: as_edge_index(name, item, {}, False, False)[0]
                    for relation, item in graph.items()
                }
            else:
                graph, arguments = as_edge_index(name, graph, arguments, weights, "size" in parameters)
            arguments[key] = graph
        return forward(self, **arguments)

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
        namespace["forward"] = _taking_any_graph(name, original.forward)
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
