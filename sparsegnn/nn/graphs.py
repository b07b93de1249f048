"""The adapter between a caller's graph, in any form and under either flow, and a structure with values."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from sparsegnn.compat import stored_count, tracing
from sparsegnn.nn.adjacency import Adjacency, Form
from sparsegnn.nn.trainable_adjacency import TrainableAdjacency
from sparsegnn.nn.trainable_matrix import TrainableSparseMatrix
from sparsegnn.pattern import AnyStructure, Pattern, structure_of, structure_of_edges
from sparsegnn.pattern.cache import cached
from sparsegnn.pattern.pattern import index_pairs, structure_of_entries
from sparsegnn.sparse import (
    SparseMatrix,
    from_torch_sparse,
    to_torch_sparse_coo,
    to_torch_sparse_csc,
    to_torch_sparse_csr,
)

_NARROW_INDICES = (torch.int16, torch.int8, torch.uint8)


class SparseTensor(Protocol):
    """torch_sparse's `SparseTensor`, which is recognised without importing its package."""

    def sparse_sizes(self) -> Sequence[int]:
        """(targets, sources)."""


class DGLGraph(Protocol):
    """DGL's graph or block with one relation, which is recognised without importing its package."""

    def num_dst_nodes(self, ntype: str) -> int:
        """The number of targets."""


Graph = Tensor | Pattern | SparseMatrix | TrainableAdjacency | TrainableSparseMatrix | SparseTensor | DGLGraph

GRAPH_FORMS = """The graph is an `edge_index` [2, E] with sources above targets, a DGL graph, or a matrix with a row for
each target: a `Pattern`, a `SparseMatrix`, a `TrainableAdjacency`, a `TrainableSparseMatrix`, a torch sparse
tensor or a `SparseTensor`. Features may be sparse too."""


class Parsed(NamedTuple):
    """A graph as `parse` reads it."""

    form: Form
    structure: AnyStructure  # rows are targets
    values: Tensor | None = None


def is_edge_index(graph: object) -> bool:
    """Whether `graph` is a dense tensor."""
    return isinstance(graph, Tensor) and graph.layout is torch.strided


def is_pyg_form(graph: object) -> bool:
    """Whether PyG's own layers take a graph of this type."""
    return isinstance(graph, Tensor) or hasattr(graph, "sparse_sizes")


def parse(graph: Any, sources: int, targets: int | None, flipped: bool) -> Parsed:
    """`graph`, or its reverse if `flipped`. With `targets` unknown the graph decides, or else is square."""
    if is_edge_index(graph):
        if targets is None:
            declared = declared_targets(graph, flipped)
            targets = sources if declared is None else declared
        if graph.dtype in _NARROW_INDICES:
            graph = graph.long()
        if flipped:
            return Parsed(Form.EDGES, structure_of_edges(graph, (sources, targets)).T)
        return Parsed(Form.EDGES, structure_of_edges(graph, (targets, sources)))
    form, structure, values = _parse_sized(graph)
    if flipped:
        structure = structure.T
    rows, cols = structure.shape
    if cols != sources or (targets is not None and rows != targets):
        wanted = f"{sources} sources" + ("" if targets is None else f" and {targets} targets")
        raise ValueError(f"the graph has {cols} sources and {rows} targets, but the features have {wanted}")
    return Parsed(form, structure, values)


def declared_targets(edge_index: Any, flipped: bool) -> int | None:
    """The number of targets, if `edge_index` is PyG's `EdgeIndex` and knows it."""
    return edge_index.sparse_size(0 if flipped else 1) if hasattr(edge_index, "sparse_size") else None


def _parse_sized(graph: Any) -> Parsed:
    """The forms that know their own size."""
    if isinstance(graph, Pattern):
        return Parsed(Form.EDGES, structure_of(graph))
    if isinstance(graph, SparseMatrix):
        return Parsed(Form.MATRIX, structure_of(graph.pattern), graph.val)
    if isinstance(graph, TrainableAdjacency):
        return Parsed(Form.LEARNED, structure_of(graph.pattern), graph.edge_weight)
    if isinstance(graph, TrainableSparseMatrix):
        return _parse_sized(graph.matrix())
    if isinstance(graph, Tensor):
        matrix = from_torch_sparse(graph)
        return Parsed(Form.TORCH, structure_of(matrix.pattern), matrix.val)
    if hasattr(graph, "sparse_sizes"):
        row, col, values = graph.coo()
        return Parsed(Form.TORCH_SPARSE, structure_of_entries(row, col, graph.sparse_sizes()), values)
    if hasattr(graph, "num_dst_nodes"):
        return Parsed(Form.EDGES, _structure_of_dgl(graph))
    raise TypeError(
        "the graph must be an edge_index, a sparse tensor, a Pattern, a SparseMatrix, a trainable matrix or a "
        f"DGL graph, got {type(graph).__name__}"
    )


def _structure_of_dgl(graph: Any) -> AnyStructure:
    if len(graph.canonical_etypes) != 1:
        raise ValueError(
            f"the DGL graph has the relations {graph.canonical_etypes}; pass one, as graph[etype]"
        )
    source, _, target = graph.canonical_etypes[0]
    shape = graph.num_dst_nodes(target), graph.num_src_nodes(source)
    # DGL lists edges in their own order only from COO, which a graph may have been told not to hold.
    has_coo = any("coo" in formats for formats in graph.formats().values())
    col, row = (graph if has_coo else graph.formats("coo")).edges(order="eid")
    return structure_of_entries(row, col, shape) if tracing() else cached(row, col, shape, graph)


def edge_index_of(structure: AnyStructure, flipped: bool = False) -> Tensor:
    """The int64 `edge_index` that `parse` would turn into `structure`."""
    return torch.stack([structure.row, structure.col] if flipped else [structure.col, structure.row]).long()


def as_edge_index(
    user: str, graph: Any, arguments: dict[str, Any], takes_weights: bool, takes_size: bool
) -> tuple[Tensor, dict[str, Any]]:
    """A graph as a plain `edge_index` for PyG's code, and `arguments` with its weights and size."""
    if is_edge_index(graph):
        return index_pairs("edge_index", graph), arguments
    form, structure, values = _parse_sized(graph)
    arguments = dict(arguments)
    if takes_size and arguments.get("size") is None and structure.shape[0] != structure.shape[1]:
        arguments["size"] = structure.shape[::-1]
    if values is not None and takes_weights:
        refuse_weights_beside(form, arguments.get("edge_weight"))
        arguments["edge_weight"] = values
    elif values is not None and (values.requires_grad or (values != 1).any()):
        raise ValueError(
            f"{user} takes no edge weights, but was given {form.value} whose values are not all 1"
        )
    return structure.derived("edge_index", lambda: edge_index_of(structure)), arguments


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


def in_pyg_form(name: str, arguments: dict[str, Any], weights: bool, size: bool) -> dict[str, Any]:
    """The arguments of PyG's layer `name`, with each graph in a form that it lacks as an `edge_index`.

    `weights` and `size` say whether it takes those. If no graph changes, the result is `arguments` itself.
    """
    for key, graph in list(arguments.items()):
        if key.endswith(("edge_index", "edge_index_dict")) and not _is_usable(name, graph):
            if isinstance(graph, dict):
                graph = {kind: as_edge_index(name, item, {}, False, False)[0] for kind, item in graph.items()}
            else:
                graph, arguments = as_edge_index(name, graph, arguments, weights, size)
            arguments = {**arguments, key: graph}
    return arguments


def refuse_weights_beside(form: Form, edge_weight: Tensor | None) -> None:
    """A graph that has values of its own takes no `edge_weight`."""
    if edge_weight is not None:
        raise ValueError(f"edge_weight cannot be given beside {form.value}: put the weights in its values")


def edge_count(graph: Any) -> tuple[int, torch.device]:
    """The number of edges of a graph in one of PyG's forms, or 0 if it is malformed, and its device."""
    if not isinstance(graph, Tensor):
        row = graph.coo()[0]
        return len(row), row.device
    if graph.layout is torch.strided:
        return graph.shape[1] if graph.dim() == 2 else 0, graph.device
    return stored_count(graph), graph.device


def with_attention_weights(graph: Any, adjacency: Adjacency, weights: Tensor, added_loops: bool) -> Any:
    """`weights` [E, H] on the edges of `adjacency`, in the form that PyG returns for this kind of `graph`."""
    structure = adjacency.as_given
    if adjacency.call.form is Form.TORCH_SPARSE:
        row, col = structure.row.long(), structure.col.long()
        return type(graph)(row=row, col=col, value=weights, sparse_sizes=structure.shape)
    if adjacency.call.form is not Form.TORCH:
        unchanged = adjacency.call.swapped and is_edge_index(graph) and not added_loops
        return graph if unchanged else edge_index_of(structure), weights
    matrix = SparseMatrix(Pattern.wrap(structure), weights).coalesce()
    if graph.layout is torch.sparse_coo:
        adj = to_torch_sparse_coo(matrix).coalesce()
    else:
        adj = (to_torch_sparse_csr if graph.layout is torch.sparse_csr else to_torch_sparse_csc)(matrix)
    return adj, adj.values()
