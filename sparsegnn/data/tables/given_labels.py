"""Labels that are given as an array, a Series or a dict, rather than as a column."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sparsegnn.data.errors import DataError, option
from sparsegnn.data.tables import ids
from sparsegnn.data.tables.edges import Edges
from sparsegnn.data.tables.files import Request
from sparsegnn.data.tables.frames import table_of
from sparsegnn.data.tables.nodes import find_ids
from sparsegnn.data.tables.table import Table


def add_labels(keyed: list[tuple[Table, int]], own: Table | None, edges: Edges, request: Request) -> Request:
    """Make the labels a column of the first node table, or add a table of them to `keyed` if they go by id.

    Returns the request for that column. `own` is as for `join`.
    """
    options = request.options
    labels = options.label
    first = keyed[0][0] if keyed and own is None else own
    name = "label"
    node_ids: Any = None
    if isinstance(labels, Mapping):
        node_ids = list(labels)
        labels = list(labels.values())
    elif isinstance(labels, pd.Series):
        name = name if labels.name in (None, "id") else str(labels.name)
        if _is_column_of(labels, next(iter(options.node_tables), None), edges):
            first = keyed[0][0]
            labels = labels.reindex(options.node_tables[0].index)
        elif not labels.index.equals(pd.RangeIndex(len(labels))) or _counts_from_zero(labels, edges):
            node_ids = labels.index
    values = labels.tolist() if hasattr(labels, "tolist") else labels
    if node_ids is None and np.ndim(values) != 1:
        raise DataError(option("label"), " is a column, or a label for each node as an array, Series or dict")

    if node_ids is None and first is not None:
        if len(values) != len(first):
            raise DataError(f"there are {len(values):,} labels for the {len(first):,} rows of {first.name}")
        cells = table_of("the labels", [(name, list(values))]).columns[0]
        if name in first.names:
            first.columns[first.names.index(name)] = cells
        else:
            first.add(name, cells)
    else:
        node_ids = _numbered(len(values), edges) if node_ids is None else node_ids
        table = table_of("the labels", [("id", list(map(str, node_ids))), (name, list(values))])
        numbers = ids.as_integers(table.text(0).combine_chunks())
        if first is None and options.feature_matrix and numbers is not None and (np.diff(numbers) < 0).any():
            raise DataError(
                "the rows of the features may go by id or follow the labels; sort the labels by id"
            )
        keyed.append((table, find_ids(table, edges, replace(request, options=replace(options, id=0)), False)))
    return replace(request, options=replace(options, label=name))


def _is_column_of(labels: pd.Series, frame: Any, edges: Edges) -> bool:
    """Whether `labels` have the index of the DataFrame of nodes. In another order, they may still go by id."""
    if not isinstance(frame, pd.DataFrame) or len(labels) != len(frame):
        return False
    is_reordered = labels.index.is_unique and frame.index.isin(labels.index).all()
    return labels.index.equals(frame.index) or (
        is_reordered and not set(edges.ids.to_pylist()) <= set(map(str, labels.index))
    )


def _counts_from_zero(labels: pd.Series, edges: Edges) -> bool:
    """Whether the default index of `labels` can be ids: those of all the nodes, or of the first few."""
    numbers = ids.as_integers(edges.keys)
    return numbers is not None and (len(labels) < len(numbers) or numbers.to_numpy().max() < len(labels))


def _numbered(count: int, edges: Edges) -> range:
    """The ids of `count` labels in a row: from 0, or from 1 if the edges span exactly 1 to `count`."""
    if (numbers := ids.as_integers(edges.keys)) is not None:
        low, high = numbers.to_numpy().min(), numbers.to_numpy().max()
        start = int((low, high) == (1, count))
        if low >= 0 and high < start + count:
            return range(start, start + count)
    raise DataError(
        f"the edges do not number their nodes as the {count:,} labels are; give a dict or a Series by id"
    )
