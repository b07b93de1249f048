"""From the columns of the node table to labels, a split and features."""

from dataclasses import replace

import numpy as np
import torch

from sparsegnn.data.errors import DataError, Wording, listed, option, phrase
from sparsegnn.data.graph import RawGraph
from sparsegnn.data.splits import stratified_split
from sparsegnn.data.tables import names
from sparsegnn.data.tables.features import encode_features
from sparsegnn.data.tables.files import Request
from sparsegnn.data.tables.labels import read_labels
from sparsegnn.data.tables.leaks import Leaks
from sparsegnn.data.tables.parts import read_split
from sparsegnn.data.tables.plan import Planner
from sparsegnn.data.tables.table import Table


def describe_nodes(raw: RawGraph, table: Table, id_column: int, request: Request) -> None:
    """Fill in the labels, the split and the features of `raw`, whose first nodes are the table's rows."""
    options = request.options
    saved = request.saved
    raw.rows = len(table)
    ignored = {
        column for name in options.ignore for column in _given(table, name, option("ignore", ...), request)
    }
    if ignored:
        raw.notes.append(f"left out, as asked: {listed([table.names[column] for column in sorted(ignored)])}")
    types = {
        column: kind
        for name, kind in options.types
        for column in _given(table, name, Wording("types=...", "--type"), request)
    }
    label = _label_column(table, id_column, request)
    raw.encoding["columns"]["label"] = None if label is None else table.reference(label)
    if label is not None:
        read_labels(raw, table, label, request, as_written=types.get(label) == "category")
    used = {id_column, label, *ignored}
    free = [column for column in range(len(table.names)) if column not in used]
    splits = read_split(raw, table, [column for column in free if column not in types], request)
    free = [column for column in free if column not in splits]
    if options.feature_matrix:
        if free:
            replaced = listed([table.names[column] for column in free])
            raw.notes.append(f"left out, in favour of the feature matrix: {replaced}")
        return

    # Kept for `load`, whose Data may later be read in another encoding.
    kept = [column for column in range(len(table.names)) if column not in ignored or column == id_column]
    raw.table = replace(table, names=[table.names[i] for i in kept], columns=[table.columns[i] for i in kept])
    raw.table.vectors = dict(table.vectors)
    notes: list[str] = []  # those that hold only for this encoding
    raw.table.notes = notes
    if saved is None:
        y = np.full(len(table), -1) if raw.y is None else raw.y
        leaks = Leaks(y, _training_nodes(raw, y, request.seed), len(free))
        raw.encoding["plan"] = plan = Planner(table, types, leaks, label).plan(free, notes, raw.warnings)
        planned = {step["name"].rpartition("[")[0] for step in plan}
        raw.encoding["vectors"] = {name: length for name, length in table.vectors.items() if name in planned}
    else:
        raw.encoding |= {"plan": saved.get("plan", []), "vectors": saved.get("vectors", {})}
    raw.x = encode_features(table, raw.encoding, raw.nodes, notes)
    raw.notes += notes


def _given(table: Table, name: str | int, purpose: Wording, request: Request) -> list[int]:
    """The column `name`, or all elements of the vector of that name. A newer table may lack it."""
    if elements := table.elements(name):
        return elements
    if request.saved is not None and table.find(name) is None:
        return []
    return [table.require(name, phrase("for ", purpose))]


def _label_column(table: Table, id_column: int, request: Request) -> int | None:
    if request.saved is not None:
        column = None if request.column("label") is None else table.find(request.column("label"))
        return None if column == id_column else column
    if (column := request.position(table, "label")) == id_column:
        raise DataError(
            f"column {table.names[id_column]!r} of {table.name} cannot be both id and label; give ",
            option("id", ...),
        )
    if column is not None:
        return column
    if (guess := table.conventional(names.LABEL)) is None:
        return None
    # Graph editors call a node's display name its label.
    distinct = len(table.columns[guess].unique())
    is_name = distinct > max(names.FEW, len(table) / 2) or table.text(guess).equals(table.text(id_column))
    return None if is_name else guess


def _training_nodes(raw: RawGraph, y: np.ndarray, seed: int) -> np.ndarray:
    """The mask that `Dataset.split(0, seed)` will train on."""
    if raw.masks:
        return raw.masks[0]
    try:
        return stratified_split(torch.from_numpy(y), seed).train.numpy()
    except DataError:  # too few labels to train on
        return np.zeros(len(y), bool)
