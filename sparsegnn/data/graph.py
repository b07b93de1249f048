"""What every file reader returns, and the steps that turn it into a `Dataset`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch_geometric.data import Data

from sparsegnn.data import drift
from sparsegnn.data.classes import renumbered
from sparsegnn.data.dataset import MASKS, OWN_SPLIT, Dataset, from_data
from sparsegnn.data.edge_statistics import edge_statistics, listed_both_ways
from sparsegnn.data.errors import DataError
from sparsegnn.data.limits import MAX_CLASSES, check_dense_size, check_graph_size


@dataclass
class RawGraph:
    """A graph as a file gave it: edges not yet merged, labels not yet numbered."""

    nodes: int
    source: np.ndarray  # [E]
    target: np.ndarray  # [E]
    weight: np.ndarray | None = None  # [E]
    x: Any = None  # [N, F]: an array, a memmap or a SciPy matrix
    y: np.ndarray | None = None  # [N] indices into class_names, -1 where unlabelled
    class_names: list[str] = field(default_factory=list)
    node_ids: np.ndarray | None = None
    rows: int | None = None  # how many nodes the source lists, if it lists them apart from the edges
    masks: list[Any] = field(default_factory=list)  # train, validation, test: [N], [N, S] or None
    split_description: str = OWN_SPLIT
    directed: bool = False  # whatever the user says, as adding reverses would cancel the weights
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    encoding: dict[str, Any] = field(default_factory=dict)
    table: Any = None  # the node table, if x was encoded from one


def to_dataset(raw: RawGraph, kind: str, name: str, directed: bool, saved: dict[str, Any] | None) -> Dataset:
    """Merge the edges, check everything, and number the classes as the `saved` encoding does."""
    if saved is None and len(raw.class_names) > MAX_CLASSES:
        raise DataError(f"the labels have {len(raw.class_names):,} classes; the limit is {MAX_CLASSES:,}")
    described = len(raw.x) if isinstance(raw.x, np.ndarray) and raw.x.size else 0
    check_graph_size(raw.nodes, len(raw.source), max(raw.rows or 0, described))
    if scipy.sparse.issparse(raw.x):
        check_dense_size("features", raw.x.shape)
        raw.x = raw.x.astype(np.float32).toarray()
    if saved is not None:
        raw.y = None if raw.y is None else renumbered(raw.y, raw.class_names, saved, raw.notes)
        raw.class_names = list(saved["classes"])
    _check_ends(raw)
    statistics = edge_statistics(raw.source, raw.target, raw.weight, raw.nodes, directed)
    edge_index, weight, both_ways = _merged_edges(raw, directed)
    masks = dict(zip(MASKS, raw.masks, strict=False))
    data = Data(x=raw.x, edge_index=edge_index, edge_weight=weight, y=raw.y, num_nodes=raw.nodes, **masks)
    dataset = from_data(data, name)
    x = dataset.data.x
    if x is not None and raw.rows is not None and raw.rows < raw.nodes:
        x = x[: raw.rows]  # the others are only named by edges
        dataset.encoding["profile"] = drift.profile(x)
    if saved is not None:
        dataset.check_width(saved)
        raw.warnings += drift.drift_warnings(x, saved)
        dataset.encoding |= {"version": saved["version"], "profile": saved.get("profile")}
    dataset.edge_statistics = torch.from_numpy(listed_both_ways(statistics) if both_ways else statistics)
    dataset.kind = kind
    dataset.notes = raw.notes
    dataset.warnings = raw.warnings
    dataset.split_description = raw.split_description
    dataset.class_names = raw.class_names
    dataset.encoding |= raw.encoding | {"classes": raw.class_names, "directed": directed}
    if raw.node_ids is not None:
        dataset.node_ids = raw.node_ids
    return dataset


def _merged_edges(raw: RawGraph, directed: bool) -> tuple[torch.Tensor, torch.Tensor | None, bool]:
    """Distinct edges, their weights, and whether an undirected graph listed every pair in both directions.

    The edges are sorted by target, so that a pattern built on them needs no permutation.
    """
    listed = len(raw.source)
    matrix = _adjacency(raw)
    if repeats := listed - matrix.nnz:
        added = "" if raw.weight is None else ", their weights added"
        raw.notes.append(f"repeated edges, merged{added}: {repeats:,}")
    if loops := np.count_nonzero(matrix.diagonal()):
        raw.notes.append(f"self-loops, kept: {loops:,}")
    one_way = matrix.nnz
    if not directed:
        matrix = matrix + matrix.T
        if matrix.nnz > one_way:
            raw.notes.append(f"reverse edges added to make the graph undirected: {matrix.nnz - one_way:,}")
    weight = None if raw.weight is None else torch.from_numpy(matrix.data.real / matrix.data.imag)
    edge_index = np.empty((2, matrix.nnz), np.int64)
    edge_index[0] = matrix.indices
    degree = np.diff(matrix.indptr)
    del matrix  # before the second row is touched, to keep the peak near the size of the result
    edge_index[1] = np.repeat(np.arange(raw.nodes, dtype=np.int32), degree)
    return torch.from_numpy(edge_index), weight, not directed and edge_index.shape[1] == one_way


def _check_ends(raw: RawGraph) -> None:
    for end in (raw.target, raw.source):
        if end.dtype.kind not in "iu":
            raise DataError(f"edges must be whole node numbers, got {end.dtype}")
        for node in (end.min(), end.max()) if len(end) else ():
            if not 0 <= node < raw.nodes:
                raise DataError(f"an edge names node {node}, but the graph has {raw.nodes:,} nodes, from 0")


def _adjacency(raw: RawGraph) -> scipy.sparse.csr_array:
    """Rows are targets. Takes the edge arrays out of `raw`, so that they are freed early.

    A weight w is stored as w + 1j. Zero weights then survive SciPy's addition, and after adding the
    transpose the imaginary part counts the directions to average over.
    """
    rows, columns = (end.astype(np.int32, copy=False) for end in (raw.target, raw.source))
    raw.source = raw.target = np.empty(0)
    values = np.ones(len(rows), bool) if raw.weight is None else raw.weight.astype(np.complex64) + 1j
    matrix = scipy.sparse.coo_array((values, (rows, columns)), shape=(raw.nodes, raw.nodes)).tocsr()
    if raw.weight is not None:
        matrix.data.imag = 1
    return matrix
