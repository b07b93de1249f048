"""The one place where a layer hands a call to PyG's `forward`, and the reasons for which it does."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing, aggr

from sparsegnn.compat import has_global_hooks, has_own_hooks, saves_operands, submodule, tracing
from sparsegnn.nn import pyg
from sparsegnn.nn.adjacency import Adjacency, Form
from sparsegnn.nn.features import Features, Pair, by_nonzeros, dense, pair
from sparsegnn.nn.graphs import GRAPH_FORMS, as_edge_index, declared_targets, is_edge_index, is_pyg_form
from sparsegnn.nn.scope import resume, suspend
from sparsegnn.ops.checks import PLAIN_TYPES
from sparsegnn.ops.nonzeros import make_dense

if TYPE_CHECKING:
    from sparsegnn.nn.layer import Layer

Forward = TypeVar("Forward", bound=Callable[..., Any])

REDUCTIONS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "max",
    aggr.MinAggregation: "min",
}


class Unsupported(Exception):
    """Only PyG's `forward` gives the right result for this call. Raise it before any module has been called.

    Its arguments are the reason and, optionally, the error to raise if PyG refuses the call as well.
    """


def with_fallback(fast: Forward) -> Forward:
    """Make `fast` a layer's `forward`, which goes to PyG's if the layer's state or `Unsupported` says so."""
    parameters = list(inspect.signature(fast).parameters.values())[1:]
    names = [parameter.name for parameter in parameters]
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}

    def forward(self: "Layer", *args: Any, **kwargs: Any) -> Any:
        scope = suspend()
        try:
            reason, errors = self._fallback_reason(), []
            if reason is None:
                try:
                    maps = not tracing() and bool(args) and self._maps_features
                    if scope is not None and scope.unwritten:
                        make_dense(args[maps:], kwargs)
                    if maps:
                        return fast(self, by_nonzeros(args[0]), *args[1:], **kwargs)
                    return fast(self, *args, **kwargs)
                except Unsupported as unsupported:
                    reason, *errors = unsupported.args
            arguments = {**defaults, **dict(zip(names, args, strict=False)), **kwargs}
            if not errors:
                return self._fall_back(reason, arguments)
            try:
                return self._fall_back(reason, arguments)
            except Exception as refusal:
                raise errors[0] from refusal
        finally:
            resume(scope)

    # Dynamo limits the recompilations of a code object, so each layer needs its own.
    forward.__code__ = forward.__code__.replace(co_qualname=fast.__qualname__)
    functools.update_wrapper(forward, fast)
    forward.__doc__ = f"{inspect.getdoc(fast)}\n\n{GRAPH_FORMS}"
    return forward  # type: ignore[return-value]


def pyg_forward(layer: "Layer", reason: str, arguments: dict[str, Any]) -> Any:
    """Run PyG's own `forward`. A graph in a form that PyG lacks becomes an `edge_index`."""
    name, x, graph = type(layer).__name__, arguments["x"], arguments["edge_index"]
    if layer._strict:
        raise RuntimeError(f"{name} was accelerated with strict=True, but needs PyG's path: {reason}")
    source, target = pair(x)
    arguments, given = dict(arguments), graph
    if not is_pyg_form(graph):
        layer._parse(graph, x, arguments.get("size"))  # which checks the sizes
        name = f"{name} needs PyG's path because {reason}, and there it"
        graph, arguments = as_edge_index(
            name, graph, arguments, "edge_weight" in arguments, "size" in arguments
        )
        arguments["edge_index"], graph = graph, given
        if isinstance(weights := arguments.get("edge_weight"), Tensor) and weights.is_floating_point():
            arguments["edge_weight"] = weights.to(source.dtype) if source.dtype.is_floating_point else weights
    elif is_edge_index(graph) and graph.dtype is torch.int32:
        arguments["edge_index"] = graph.long()
    if source is x:
        arguments["x"] = dense(source)
    else:
        arguments["x"] = dense(source), None if target is None else dense(target)
    if "x_0" in arguments:
        arguments["x_0"] = dense(arguments["x_0"])

    if layer._follows_pyg_cache(graph):
        return layer._pyg_class.forward(layer, **arguments)
    graph = arguments["edge_index"]
    improved = getattr(layer, "improved", False) and not layer._swapped
    if improved and is_edge_index(graph) and arguments["edge_weight"] is None:  # PyG would ignore `improved`
        arguments["edge_weight"] = graph.new_ones(graph.shape[1], dtype=source.dtype)
    with pyg.caches_set_aside(layer):
        return layer._pyg_class.forward(layer, **arguments)


def state_reason(layer: MessagePassing, ours: "type[Layer]", swapped: bool) -> str | None:
    """What about `layer`, whose class is or will be `ours`, only PyG's path can honour."""
    if pyg.AGAINST_HAND_WRITTEN:
        return pyg.AGAINST_HAND_WRITTEN
    if ours._overridden:
        return f"{ours.__name__} overrides {ours._overridden[0]}()"
    if (step := pyg.patched_step(layer)) is not None:
        return f"it has {step}" if step.endswith("hooks") else f"its {step}() is replaced"
    aggregation = submodule(layer, "aggr_module")
    if type(aggregation) not in REDUCTIONS:
        return f"its aggregation is {aggregation}"
    if has_own_hooks(aggregation):
        return "its aggregation has hooks"
    for name in ours._number_settings:
        if isinstance(getattr(layer, name), Tensor):
            return f"its {name} is a tensor"
    if swapped and has_global_hooks():
        return "all modules have hooks"
    return ours._swap_reason(layer) if swapped else None


def require_pyg_s_result(
    layer: "Layer", graph: Any, x: Features | Pair, adjacency: Adjacency, weights: Tensor | None
) -> None:
    """Raise `Unsupported` for the inputs on which a swapped layer's fast path and PyG part ways."""
    source, target = pair(x)
    rows, cols = adjacency.structure.shape
    for tensor in source, target, weights:
        if isinstance(tensor, Tensor) and type(tensor) not in PLAIN_TYPES and not tracing():
            raise Unsupported(f"it was given a {type(tensor).__name__}")
    if not source.dtype.is_floating_point:
        raise Unsupported(f"its features are {source.dtype}")
    if weights is not None and weights.dtype is torch.float64 and source.dtype is not torch.float64:
        raise Unsupported("its edge weights are float64, and its features are not")
    if adjacency.node_dim not in (-2, len(source.shape) - 2):
        raise Unsupported("PyG lines weights up with the second-last dimension, and the nodes are elsewhere")
    flips_pairs = adjacency.call.flipped and layer._takes_pairs
    if flips_pairs and (rows != cols or not pyg.uses_generated_code(layer)):
        raise Unsupported("PyG reads a pair of features in its own way under flow='target_to_source'")

    is_matrix = adjacency.call.form in (Form.TORCH, Form.TORCH_SPARSE)
    if hasattr(graph, "sparse_size") and not is_matrix:  # PyG trusts an `EdgeIndex` over any other size
        declared = declared_targets(graph, adjacency.call.flipped)
        if declared != rows and (declared is not None or (target is None and rows != cols)):
            raise Unsupported("its EdgeIndex has another size than the call")
        is_matrix = pyg.multiplies_edge_index(layer, graph)
        if is_matrix and adjacency.call.flipped:
            raise Unsupported("PyG ignores the flow on a sorted EdgeIndex")
    if is_matrix and pyg.has_matrix_product(layer):
        if not pyg.multiplies_matrices(layer, adjacency.reduce):
            raise Unsupported("PyG does not multiply by the matrix under this aggregation or an explainer")
        # PyG has no maximum over a torch sparse tensor on a GPU.
        exists = source.device.type == "cpu" or adjacency.call.form is not Form.TORCH
        if not adjacency.is_linear and saves_operands() and exists:
            raise Unsupported("over a matrix, PyG gives the whole gradient of a tied maximum to one edge")
    elif is_matrix and adjacency.mask is not None:
        raise Unsupported("it is being explained on a matrix")
