"""What all layers share: reading a call's graph and features into an `Adjacency`."""

from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from sparsegnn.compat import submodule, tracing
from sparsegnn.kernels import sum_dtype
from sparsegnn.nn import compiled, pyg
from sparsegnn.nn.adjacency import Adjacency, Call, Form
from sparsegnn.nn.fallback import (
    REDUCTIONS,
    Unsupported,
    pyg_forward,
    require_pyg_s_result,
    state_reason,
)
from sparsegnn.nn.features import Features, Pair, is_dense, pair
from sparsegnn.nn.graphs import Graph, Parsed, is_edge_index, is_pyg_form, parse, refuse_weights_beside
from sparsegnn.ops.checks import FLOATS, cast, check
from sparsegnn.ops.nonzeros import Nonzeros
from sparsegnn.pattern import structure_of_edges

Size = tuple[int, int] | None

_PYG_MATRICES = (Form.TORCH, Form.TORCH_SPARSE)


class Layer(compiled.MessagePassing):
    """The first base of each layer. The second is PyG's layer, for the constructor and the parameters."""

    _needs_scope = False
    _pyg_class: ClassVar[Any]
    _takes_pairs: ClassVar[bool] = False  # of (source, target) features
    _unweighted_forms: ClassVar[tuple[Form, ...]] = ()  # whose values PyG's layer does not take as weights
    _number_settings: ClassVar[tuple[str, ...]] = ()  # that the fast path cannot take as tensors
    _overridden: ClassVar[tuple[str, ...]] = ()  # steps of message passing, by a subclass
    _last_fallback: str | None = None  # why the last call's inputs needed PyG's path

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("sparsegnn.nn.conv."):
            cls._pyg_class = cls._unswapped_class = cls.__bases__[1]
        elif not hasattr(cls, "_pyg_class"):  # a base that several layers share
            return
        cls._overridden = pyg.overridden_steps(cls, cls._pyg_class)

    def __setstate__(self, state: dict[str, Any]) -> None:
        renamed = {"was_swapped": "_swapped", "strict_path": "_strict"}  # in pickles of 0.1.0
        super().__setstate__({renamed.get(name, name): value for name, value in state.items()})

    # The fallback

    def _fallback_reason(self) -> str | None:
        """Why this layer has to take PyG's path whatever its input, or None."""
        return state_reason(self, type(self), self._swapped)

    @staticmethod
    def _swap_reason(layer: MessagePassing) -> str | None:
        """A state of this kind of layer in which its fast path is not PyG's, or None."""
        return None

    def _fall_back(self, reason: str, arguments: dict[str, Any]) -> Any:
        out = pyg_forward(self, reason, arguments)
        if not tracing() and self._fallback_reason() is None:
            self._last_fallback = reason
        return out

    def _refuse(self, error: Exception) -> NoReturn:
        """Raise `error`, unless the layer is swapped and PyG accepts the input."""
        if self._swapped:
            raise Unsupported(str(error), error)
        raise error

    # Reading the graph

    @property
    def _is_flipped(self) -> bool:
        return self.flow == "target_to_source"

    @property
    def _reads_targets(self) -> bool:
        """Whether the layer uses the targets' own features or degrees."""
        return True

    @property
    def _maps_features(self) -> bool:
        """Whether a linear map reads the input features, and so gains if they are mostly zero."""
        return "in_channels" in self.__dict__

    def _follows_pyg_cache(self, graph: Graph) -> bool:
        """Whether `cached=True` means, as in PyG, that the first call's graph serves all later ones."""
        return self._swapped and is_pyg_form(graph)

    def _parse(self, graph: Graph, x: Features | Pair, size: Size) -> Parsed:
        """The graph under this layer's flow, with as many nodes as x and `size` say."""
        if isinstance(x, (tuple, list)) and not self._takes_pairs:
            raise ValueError(f"{type(self).__name__} takes one feature matrix, not a (source, target) pair")
        source, target = pair(x)
        sources = source.shape[self.node_dim]
        targets = None if target is None else target.shape[self.node_dim]
        if target is x and not self._reads_targets:  # so that a matrix may be rectangular
            targets = None
        if size is not None:
            given = [int(count) if isinstance(count, Tensor) and not tracing() else count for count in size]
            targets = given[1] if targets is None else targets
            if given[0] not in (None, sources) or given[1] not in (None, targets):
                raise ValueError(
                    f"size is {tuple(given)}, but the features have {sources} and {targets} nodes"
                )
        return parse(graph, sources, targets, self._is_flipped)

    def _adjacency(
        self,
        graph: Graph,
        x: Features | Pair,
        edge_weight: Tensor | None = None,
        size: Size = None,
        edge_attr: Tensor | None = None,
    ) -> Adjacency:
        """The graph as this layer applies it to x: under its flow, aggregation, node_dim and explainer mask."""
        try:
            if edge_weight is None and size is None and self._is_usual(graph, x):
                adjacency = self._read_usual(graph, x, edge_attr)
            else:
                adjacency = self._read(graph, x, edge_weight, size, edge_attr)
        except (TypeError, ValueError) as error:
            self._refuse(error)
        except IndexError as error:
            if self._swapped and is_edge_index(graph):  # PyG drops self-loops before it looks at them
                edges: Any = graph
                self._parse(edges[:, edges[0] != edges[1]], x, size)
            self._refuse(error)
        self._forget_last_call()
        return adjacency

    def _forget_last_call(self) -> None:
        """For `report`: this call takes the fast path."""
        if (self._last_fallback is not None or self._last_runs is not None) and not tracing():
            self._last_fallback = self._last_runs = None

    def _is_usual(self, graph: Any, x: Any) -> bool:
        """Whether this is a plain `edge_index` beside one plain feature matrix, for which `_read` decides nothing."""
        return (
            type(graph) is Tensor
            and type(x) is Tensor
            and graph.layout is torch.strided
            and graph.dtype is torch.int64
            and x.dtype in FLOATS
            and x.dim() == 2
            and self.node_dim in (0, -2)
            and not (self._is_flipped or self._torch_masks or pyg.is_explained(self))
        )

    def _read_usual(self, graph: Any, x: Any, edge_attr: Tensor | None) -> Adjacency:
        nodes, dtype = x.shape[0], x.dtype
        reduce = REDUCTIONS[type(submodule(self, "aggr_module"))]
        call = Call(Form.EDGES, False, self._swapped, x, dtype, False)
        structure = structure_of_edges(graph, (nodes, nodes))
        return Adjacency(structure, sum_dtype(dtype), reduce, self.node_dim, call, features=edge_attr)

    def _read(
        self, graph: Any, x: Features | Pair, weights: Tensor | None, size: Size, edge_attr: Tensor | None
    ) -> Adjacency:
        source, swapped = pair(x)[0], self._swapped
        reduce = REDUCTIONS[type(submodule(self, "aggr_module"))]
        repeats_show = reduce != "sum" or Form.TORCH in self._unweighted_forms
        if swapped and repeats_show and isinstance(graph, Tensor) and graph.layout is torch.sparse_coo:
            if graph.dense_dim() and not graph.is_coalesced():
                raise Unsupported(
                    "PyG averages the repeated entries of an uncoalesced tensor into its self-loops"
                )
            graph = graph.coalesce()
        form, structure, values = self._parse(graph, x, size)

        pyg_matrix = swapped and form in _PYG_MATRICES
        if form is not Form.EDGES:
            if not pyg_matrix:  # beside which PyG drops them
                refuse_weights_beside(form, weights)
            weights = values
        if form in self._unweighted_forms and values is not None:
            weights = None
            if edge_attr is None and (values.dim() > 1 or (form is Form.TORCH_SPARSE and not swapped)):
                edge_attr = values
        if source.dtype.is_complex or (isinstance(weights, Tensor) and weights.is_complex()):
            raise Unsupported("it was given complex numbers")

        mask = pyg.explainer_mask(self, structure.shape, structure.nnz)
        weight_dtype = None if pyg_matrix else source.dtype
        if swapped and not pyg_matrix and isinstance(weights, Tensor):
            weight_dtype = weights.dtype
        given = source.tensor if isinstance(source, Nonzeros) else source
        torch_masks = self._torch_masks and self.training and bool(getattr(self, "dropout", 0))
        call = Call(form, self._is_flipped, swapped, given, weight_dtype, torch_masks)
        adjacency = Adjacency(structure, sum_dtype(source.dtype), reduce, self.node_dim, call)
        if weights is not None:
            adjacency.values = _per_edge("edge_weight", weights, adjacency)
        if mask is not None:
            adjacency.mask = _per_edge("the explainer's edge mask", mask, adjacency)
        adjacency.features = edge_attr
        if swapped and (form is Form.EDGES or pyg_matrix):
            require_pyg_s_result(self, graph, x, adjacency, weights)
            if weights is not None and not (
                is_dense(source) and source.requires_grad and adjacency.is_linear
            ):
                return adjacency.with_own_values()  # which PyG's backward may then not read
        return adjacency


def _per_edge(name: str, weights: Tensor, adjacency: Adjacency) -> Tensor:
    nnz = adjacency.structure.nnz
    if isinstance(weights, Tensor):
        if weights.dim() != 1 or weights.shape[0] != nnz:  # PyG takes a row, a column or a single number
            weights = weights.reshape(()).expand(nnz) if weights.numel() == 1 else weights.squeeze()
        weights = cast(weights, adjacency.dtype)
    check(adjacency.structure, name, weights, (nnz,))
    return weights
