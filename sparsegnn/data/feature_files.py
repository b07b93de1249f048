"""Features that come in a file of their own."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from sparsegnn.data.arrays import map_features
from sparsegnn.data.errors import DataError, option
from sparsegnn.data.graph import RawGraph
from sparsegnn.data.limits import check_dense_size


def attach_matrix(raw: RawGraph, path: Path) -> None:
    """Row i belongs to the i-th node that the source lists; if it lists only edges, to the node with id i."""
    x = map_features(path)
    if raw.rows is None and raw.node_ids is not None:
        ids = raw.node_ids
        if ids.dtype.kind != "i" or ids.min() < 0 or ids.max() >= len(x):
            raise DataError(
                "without ", option("nodes", ...), f", the edges must name its rows, from 0 to {len(x) - 1}"
            )
        raw.source = ids[raw.source]
        raw.target = ids[raw.target]
        raw.node_ids = None
    if raw.rows is None:
        raw.nodes = max(raw.nodes, len(x))
    elif raw.rows < raw.nodes:
        raise DataError(
            f"it has no rows for the {raw.nodes - raw.rows:,} edge ends that the node table lacks"
        )
    if len(x) != raw.nodes:
        raise DataError(f"it has {len(x):,} rows, but the graph has {raw.nodes:,} nodes")
    raw.x = x
    raw.notes.append(f"features memory-mapped from {path.name}")


def attach_lists(raw: RawGraph, path: Path, saved: dict[str, Any] | None) -> None:
    """`{id: [index, ...]}` adds a column of 0 and 1 for each index."""
    lists = json.loads(path.read_bytes())
    if not isinstance(lists, dict):
        raise DataError("it must be one object from node id to a list of feature indices")
    for key, indices in lists.items():
        if not isinstance(indices, list) or not all(type(index) is int and index >= 0 for index in indices):
            raise DataError(f"node {key!r} must have a list of whole numbers from 0, its feature indices")
    width = 1 + max((max(indices, default=-1) for indices in lists.values()), default=-1)
    if saved is not None and width > saved.get("indices", 0):
        raw.notes.append("feature indices that the model does not know are left out")
    width = raw.encoding["indices"] = width if saved is None else saved.get("indices", 0)
    node_ids = range(raw.nodes) if raw.node_ids is None else raw.node_ids
    rows = [lists.get(str(node)) for node in node_ids]
    found = len(rows) - rows.count(None)
    if found < len(rows) / 2:
        raise DataError(f"its keys match only {found:,} of the {len(rows):,} node ids")
    own: Any = np.empty((raw.nodes, 0)) if raw.x is None else raw.x
    start = own.shape[1]
    check_dense_size("features", (raw.nodes, start + width))
    raw.x = np.zeros((raw.nodes, start + width), np.float32)
    raw.x[:, :start] = own.toarray() if scipy.sparse.issparse(own) else own
    for node, indices in enumerate(rows):
        raw.x[node, [start + index for index in indices or () if index < width]] = 1
    raw.notes.append(f"features from {path.name}: {width:,}, for {found:,} of its {len(lists):,} keys")
