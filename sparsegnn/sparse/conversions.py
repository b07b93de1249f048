"""To and from SciPy, PyG's `edge_index` and DGL graphs."""

from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsegnn.pattern import Pattern
from sparsegnn.pattern.pattern import index_pairs
from sparsegnn.sparse.construction import extent, from_coo, or_ones
from sparsegnn.sparse.matrix import SparseMatrix, require_matrix


def from_scipy(matrix: Any) -> SparseMatrix:
    """A copy of a SciPy matrix or array in any format, with its dtype, order, repeats and stored zeros."""
    import scipy.sparse

    if not scipy.sparse.issparse(matrix):
        raise TypeError(f"expected a SciPy sparse matrix or array, got {type(matrix).__name__}")
    if matrix.ndim != 2:
        raise ValueError(f"expected two dimensions, got shape {matrix.shape}")
    if matrix.format == "dia":  # whose own conversion drops the stored zeros
        places = np.arange(1, matrix.data.size + 1).reshape(matrix.data.shape)
        coo = scipy.sparse.dia_array((places, matrix.offsets), shape=matrix.shape).tocoo()
        data = matrix.data.ravel()[coo.data - 1]
    else:
        coo = matrix.tocoo()
        data = coo.data
    row, col = (torch.from_numpy(index.astype(np.int64)) for index in (coo.row, coo.col))
    return from_coo(row, col, torch.from_numpy(data.astype(data.dtype.newbyteorder("="))), matrix.shape)


def to_scipy(A: SparseMatrix, format: str = "coo") -> Any:
    """A copy as a SciPy sparse array. "coo" keeps order and repeats; "csr" and "csc" add repeats up."""
    import scipy.sparse

    require_matrix(A)
    if A.val.dim() != 1:
        raise ValueError(f"SciPy holds one number for each entry, but val has shape {list(A.val.shape)}")
    if A.dtype in (torch.float16, torch.bfloat16):
        raise TypeError(f"SciPy has no sparse {A.dtype}; convert with A.float() first")
    row, col, val = (x.numpy(force=True) for x in (A.pattern.row, A.pattern.col, A.val.clone()))
    return scipy.sparse.coo_array((val, (row, col)), shape=A.shape).asformat(format)


def from_edge_index(
    edge_index: Tensor, edge_weight: Tensor | None = None, num_nodes: int | tuple[int, int] | None = None
) -> SparseMatrix:
    """The matrix with a row for each target and a column for each source, so that `A @ x` passes messages.

    For a bipartite graph `num_nodes` is (sources, targets). It defaults to the largest index plus one.
    """
    if num_nodes is None:
        num_nodes = extent("edge_index", index_pairs("edge_index", edge_index))
    pattern = Pattern.from_edge_index(edge_index, num_nodes)
    return SparseMatrix(pattern, or_ones(edge_weight, pattern))


def to_edge_index(A: SparseMatrix) -> tuple[Tensor, Tensor]:
    """`edge_index`, with columns as sources and rows as targets, and the edge weights `A.val`."""
    require_matrix(A)
    return torch.stack([A.pattern.col, A.pattern.row]), A.val


def from_dgl(graph: Any, weight: str | Tensor | None = None, etype: Any = None) -> SparseMatrix:
    """A DGL graph's adjacency as dgl.sparse has it: **rows are sources** and columns are targets.

    So `A.T @ x` passes messages along the edges. Entries are in the order of the edge ids. `weight` is a
    tensor or the name of an edge feature; `etype` picks the relation of a graph that has several.
    """
    if not hasattr(graph, "to_canonical_etype"):
        raise TypeError(f"expected a DGL graph, got {type(graph).__name__}")
    relation = graph.to_canonical_etype(etype)
    val = graph.edges[relation].data[weight] if isinstance(weight, str) else weight
    shape = graph.num_src_nodes(relation[0]), graph.num_dst_nodes(relation[2])
    sources, targets = graph.formats("coo").edges(order="eid", etype=relation)  # only COO lists them by id
    return from_coo(sources, targets, val, shape)


def to_dgl(A: SparseMatrix, weight: str | None = "weight") -> Any:
    """A DGL graph with an edge from each entry's row to its column, and `A.val` as the edge feature `weight`.

    A matrix that is not square gives a bipartite graph with the relation ("_U", "_E", "_V").
    """
    require_matrix(A)
    dgl = import_module("dgl")
    edges, (rows, cols) = (A.pattern.row, A.pattern.col), A.shape
    if rows == cols:
        graph = dgl.graph(edges, num_nodes=rows)
    else:
        graph = dgl.heterograph({("_U", "_E", "_V"): edges}, {"_U": rows, "_V": cols})
    if weight is not None:
        graph.edata[weight] = A.val
    return graph
