"""Features that come apart from the graph, in a file or an array of their own."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from torch import Tensor

from sparsegnn.data.arrays import map_features
from sparsegnn.data.errors import DataError, option
from sparsegnn.data.graph import RawGraph
from sparsegnn.data.limits import check_dense_size, reading
from sparsegnn.data.options import TableOptions, is_path


def attach_features(raw: RawGraph, options: TableOptions, saved: dict[str, Any] | None) -> None:
    """Give `raw` the option `features`, if that is set."""
    if options.features is None:
        return
    if not is_path(options.features):
        _attach_matrix(raw, _own_matrix(options.features))
        return
    with reading(path := Path(options.features).expanduser()):
        if options.feature_matrix:
            _attach_matrix(raw, map_features(path))
            raw.notes.append(f"features memory-mapped from {path.name}")
        elif path.suffix.lower() == ".json":
            _attach_lists(raw, path, saved)
        else:
            raise DataError(
                option("features"), " takes a .npy or .json file; give a table with ", option("nodes", ...)
            )


def _own_matrix(given: Any) -> Any:
    """A copy of the user's matrix, unless it is mapped or sparse."""
    if isinstance(given, pd.DataFrame):
        raise DataError("give a DataFrame of features with ", option("nodes", ...), ", which joins it by id")
    x = given.detach().cpu().to_dense().float().numpy() if isinstance(given, Tensor) else given
    x = x if scipy.sparse.issparse(x) else np.asanyarray(x)
    if x.ndim != 2 or x.dtype.kind not in "biuf":
        raise DataError(f"the features must be numbers of shape [N, F], got {x.dtype} {list(x.shape)}")
    if scipy.sparse.issparse(x) or isinstance(x, np.memmap):
        return x
    check_dense_size("features", x.shape)
    return np.array(x, np.float32)


def _attach_matrix(raw: RawGraph, x: Any) -> None:
    """Row i belongs to the i-th node that the source lists; if it lists only edges, to the node with id i."""
    rows = x.shape[0]
    if raw.rows is None and raw.node_ids is not None:
        ids = raw.node_ids
        if ids.dtype.kind != "i" or ids.min() < 0 or ids.max() >= rows:
            raise DataError(
                "without ",
                option("nodes", ...),
                f", the edges must name the rows of the features, 0 to {rows - 1}",
            )
        raw.source = ids[raw.source]
        raw.target = ids[raw.target]
        raw.node_ids = None
    if raw.rows is None:
        raw.nodes = max(raw.nodes, rows)
    elif raw.rows < raw.nodes:
        raise DataError(
            f"the features have no rows for the {raw.nodes - raw.rows:,} edge ends that the node table lacks"
        )
    if rows != raw.nodes:
        raise DataError(f"the features have {rows:,} rows, but the graph has {raw.nodes:,} nodes")
    raw.x = x


def _attach_lists(raw: RawGraph, path: Path, saved: dict[str, Any] | None) -> None:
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
