"""What all layers share: reading the graph, and handing over to PyG when only its path will do."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing, aggr

from sparsegnn.kernels import sum_dtype
from sparsegnn.nn import pyg
from sparsegnn.nn.adjacency import Adjacency
from sparsegnn.nn.graphs import Form, Graph, edge_index_of, parse
from sparsegnn.nn.linear import Features, dense, is_dense
from sparsegnn.ops.checks import cast, check

Pair = tuple[Features, Features | None]  # of sources and targets
Size = tuple[int, int] | None

_REDUCTIONS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "max",
    aggr.MinAggregation: "min",
}


def pair(x: Features | Pair) -> Pair:
    return (x[0], x[1]) if isinstance(x, (tuple, list)) else (x, x)


def detour(layer: MessagePassing) -> str | None:
    """What about a layer, ours or PyG's, only PyG's path can honour."""
    if overridden := getattr(type(layer), "overridden", ()):
        return f"{type(layer).__name__} overrides {overridden[0]}()"
    if (step := pyg.patched_step(layer)) is not None:
        return f"it has {step}" if step.endswith("hooks") else f"its {step}() is replaced"
    aggregation = layer._modules["aggr_module"]
    if type(aggregation) not in _REDUCTIONS:
        return f"its aggregation is {aggregation}"
    return "its aggregation has hooks" if pyg.has_hooks(aggregation, globally=False) else None


class Layer(pyg.Untemplated):
    """The first base of each layer. The second is PyG's layer, for the constructor and the parameters."""

    original: ClassVar[Any]  # PyG's layer
    overridden: ClassVar[tuple[str, ...]] = ()
    bipartite: ClassVar[bool] = False
    # The forms whose values PyG's layer does not take as edge weights.
    unweighted: ClassVar[tuple[Form, ...]] = ()
    strict_path = False  # set by `accelerate`

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.original = next(base for base in cls.__mro__ if base.__module__.startswith("torch_geometric."))
        cls.overridden = pyg.overridden_steps(cls, cls.original)

    def detour(self) -> str | None:
        """Why this layer has to take PyG's path now, or None."""
        return detour(self)

    @property
    def reads_targets(self) -> bool:
        """Whether the layer uses the targets' own features or degrees."""
        return True

    def adjacency(
        self,
        graph: Graph,
        x: Features | Pair,
        edge_weight: Tensor | None = None,
        size: Size = None,
        edge_attr: Tensor | None = None,
    ) -> Adjacency:
        """The graph as this layer applies it to x: under its flow, aggregation, node_dim and explainer mask."""
        if isinstance(x, (tuple, list)) and not self.bipartite:
            raise ValueError(f"{type(self).__name__} takes one feature matrix, not a (source, target) pair")
        source, target = pair(x)
        node_dim = self.node_dim
        sources, targets = source.shape[node_dim], None if target is None else target.shape[node_dim]
        if target is x and not self.reads_targets:  # so that a matrix may be rectangular
            targets = None
        if size is not None:
            targets = size[1] if targets is None else targets
            if size[0] not in (None, sources) or size[1] not in (None, targets):
                raise ValueError(
                    f"size is {tuple(size)}, but the features have {sources} and {targets} nodes"
                )
        form, structure, values = parse(graph, sources, targets, self.flow == "target_to_source")

        reduce = _REDUCTIONS.get(type(self._modules["aggr_module"]), "sum")
        adjacency = Adjacency(structure, sum_dtype(source.dtype), reduce, node_dim)
        if form is not Form.EDGES:
            if edge_weight is not None:
                raise ValueError(
                    f"edge_weight cannot be given beside {form.value}: put the weights in its values"
                )
            edge_weight, adjacency.trusted = None if form in self.unweighted else values, form is Form.LEARNED
            if edge_attr is None and form in self.unweighted and values is not None:
                edge_attr = values if form is Form.TORCH_SPARSE or values.dim() > 1 else None
        if edge_weight is not None:
            adjacency.values = _per_edge("edge_weight", edge_weight, adjacency)
        if (mask := pyg.explainer_mask(self)) is not None:
            adjacency.mask = _per_edge("the explainer's edge mask", mask, adjacency)
        adjacency.features = edge_attr
        return adjacency

    def via_pyg(self, x: Features | Pair, graph: Graph, **arguments: Any) -> Any:
        """Run PyG's own `forward`. A graph in a form that PyG lacks becomes an `edge_index`."""
        name, reason = type(self).__name__, self.detour()
        if self.strict_path and reason:
            raise RuntimeError(f"{name} was accelerated with strict=True, but needs PyG's path: {reason}")
        source, target = pair(x)
        if not is_dense(graph) or getattr(self, "improved", False):
            adjacency = self.adjacency(graph, x, arguments.get("edge_weight"), arguments.get("size"))
            if is_dense(graph) or not (isinstance(graph, Tensor) or hasattr(graph, "sparse_sizes")):
                graph = edge_index_of(adjacency.structure, self.flow == "target_to_source")
                if "size" in arguments and target is None:
                    arguments["size"] = adjacency.structure.shape[::-1]
                if "edge_weight" in arguments:  # also ones, without which PyG ignores `improved`
                    arguments["edge_weight"] = adjacency.weights().to(source.dtype)
                elif (weights := adjacency.values) is not None and (
                    weights.requires_grad or (weights != 1).any()
                ):
                    raise ValueError(
                        f"{name} needs PyG's path, which takes no edge weights, because {reason}"
                    )
        elif graph.dtype is torch.int32:
            graph = graph.long()
        given = dense(source) if source is x else (dense(source), None if target is None else dense(target))
        pyg.forget_graph(self)
        return self.original.forward(self, x=given, edge_index=graph, **arguments)


def _per_edge(name: str, weights: Tensor, adjacency: Adjacency) -> Tensor:
    nnz = adjacency.structure.nnz
    if isinstance(weights, Tensor):
        if weights.dim() != 1 or weights.shape[0] != nnz:  # PyG takes a row, a column or a single number
            weights = weights.reshape(()).expand(nnz) if weights.numel() == 1 else weights.squeeze()
        weights = cast(weights, adjacency.dtype)
    check(adjacency.structure, name, weights, (nnz,))
    return weights
