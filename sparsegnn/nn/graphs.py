"""The adapter: every form of graph becomes a structure and, if it has them, values."""

from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsegnn.nn.trainable_adjacency import TrainableAdjacency
from sparsegnn.nn.trainable_matrix import TrainableSparseMatrix
from sparsegnn.pattern import AnyStructure, Pattern, structure_of, structure_of_edges, tracing
from sparsegnn.pattern.cache import cached
from sparsegnn.pattern.pattern import structure_of_entries
from sparsegnn.sparse import SparseMatrix, from_torch_sparse

# edge_index, EdgeIndex, a torch sparse or torch_sparse adj_t, Pattern, SparseMatrix, a trainable matrix, DGLGraph
Graph = Any


class Form(Enum):
    EDGES = "a list of edges"  # which has no values of its own
    MATRIX = "a SparseMatrix"
    LEARNED = "a TrainableAdjacency"
    TORCH = "a torch sparse tensor"
    TORCH_SPARSE = "a SparseTensor"


class Parsed(NamedTuple):
    form: Form
    structure: AnyStructure  # rows are targets
    values: Tensor | None = None


def parse(graph: Graph, sources: int, targets: int | None, flipped: bool) -> Parsed:
    """`graph`, or its reverse if `flipped`. With `targets` unknown the graph decides, or else is square."""
    if isinstance(graph, Tensor) and graph.layout is torch.strided:
        if targets is None:
            hint = (
                graph.sparse_size(0 if flipped else 1) if hasattr(graph, "sparse_size") else None
            )  # EdgeIndex
            targets = sources if hint is None else hint
        if flipped:
            return Parsed(Form.EDGES, structure_of_edges(graph, (sources, targets)).T)
        return Parsed(Form.EDGES, structure_of_edges(graph, (targets, sources)))
    form, structure, values = _sized(graph)
    if flipped:
        structure = structure.T
    rows, cols = structure.shape
    if cols != sources or (targets is not None and rows != targets):
        wanted = f"{sources} sources" + ("" if targets is None else f" and {targets} targets")
        raise ValueError(f"the graph has {cols} sources and {rows} targets, but the features have {wanted}")
    return Parsed(form, structure, values)


def _sized(graph: Graph) -> Parsed:
    """The forms that know their own size. Other libraries' types are recognised without importing them."""
    if isinstance(graph, Pattern):
        return Parsed(Form.EDGES, structure_of(graph))
    if isinstance(graph, SparseMatrix):
        return Parsed(Form.MATRIX, structure_of(graph.pattern), graph.val)
    if isinstance(graph, TrainableAdjacency):
        return Parsed(Form.LEARNED, structure_of(graph.pattern), graph.edge_weight)
    if isinstance(graph, TrainableSparseMatrix):
        return _sized(graph.matrix())
    if isinstance(graph, Tensor):
        matrix = from_torch_sparse(graph)
        return Parsed(Form.TORCH, structure_of(matrix.pattern), matrix.val)
    if hasattr(graph, "sparse_sizes"):
        row, col, values = graph.coo()
        return Parsed(Form.TORCH_SPARSE, structure_of_entries(row, col, graph.sparse_sizes()), values)
    if hasattr(graph, "num_dst_nodes"):
        if len(graph.canonical_etypes) != 1:
            raise ValueError(
                f"the DGL graph has the relations {graph.canonical_etypes}; pass one, as graph[etype]"
            )
        source, _, target = graph.canonical_etypes[0]
        (col, row), shape = (
            graph.edges(order="eid"),
            (graph.num_dst_nodes(target), graph.num_src_nodes(source)),
        )
        return Parsed(
            Form.EDGES, structure_of_entries(row, col, shape) if tracing() else cached(row, col, shape, graph)
        )
    raise TypeError(
        "the graph must be an edge_index, a sparse tensor, a Pattern, a SparseMatrix, a trainable matrix or a "
        f"DGL graph, got {type(graph).__name__}"
    )


def edge_index_of(structure: AnyStructure, flipped: bool) -> Tensor:
    """The int64 `edge_index` that `parse` would turn into `structure`."""
    return torch.stack([structure.row, structure.col] if flipped else [structure.col, structure.row]).long()
