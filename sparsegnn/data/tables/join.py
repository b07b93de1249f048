"""Joining the edge table to the node table."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparsegnn.data.errors import DataError, option
from sparsegnn.data.graph import RawGraph
from sparsegnn.data.options import TableOptions
from sparsegnn.data.splits import TEST, TRAIN, VAL
from sparsegnn.data.tables import ids, names
from sparsegnn.data.tables.edges import Edges, read_edges, refuse_totals
from sparsegnn.data.tables.features import FEW, encode_features, plan_features
from sparsegnn.data.tables.labels import read_labels, read_split
from sparsegnn.data.tables.layout import COMMENT
from sparsegnn.data.tables.names import listed
from sparsegnn.data.tables.table import Table


def read_tables(path: Path, options: TableOptions, saved: dict[str, Any] | None) -> RawGraph:
    """Nodes are numbered in the node table's order. Those that only edges name follow, sorted."""
    remembered = (saved or {}).get("columns", {})
    defaults = {role: name for role, name in remembered.items() if getattr(options, role) is None}
    label = defaults.pop("label", None)  # which a newer table may lack
    options = dataclasses.replace(options, **defaults)
    if options.decimal not in (None, ".", ","):
        raise DataError(option("decimal"), f" must be . or , but is {options.decimal!r}")
    if options.nodes is None and (saved or {}).get("plan"):
        raise DataError(
            "the model was trained on a node table's columns; give one with ", option("nodes", ...)
        )
    if options.nodes is None and (options.label is not None or options.ignore):
        raise DataError(
            option("label"),
            " and ",
            option("ignore"),
            " name columns of the node table; give it with ",
            option("nodes", ...),
        )

    known = [options.source, options.target, options.weight, *names.SOURCE, *names.TARGET]
    edge_table = Table(path, options, known, None)
    table = None
    if options.nodes is not None:
        known = [options.id, options.label, label, *options.ignore, *names.ID, *names.LABEL]
        table = Table(Path(options.nodes).expanduser(), options, known, edge_table.layout.comment != COMMENT)
    notes = edge_table.notes + (table.notes if table else [])
    edges = read_edges(edge_table, options, table, notes)
    pa.default_memory_pool().release_unused()

    id_column = None
    own_ids = pa.array([], pa.string())
    place = np.full(len(edges.ids), -1, np.int32)
    if table is not None:
        id_column, own_ids, place = _match(table, edges, options)
    extra = np.flatnonzero(place < 0)
    extra_ids = edges.ids.take(extra)
    numbers = ids.as_integers(edges.keys.take(extra))
    order = pc.sort_indices(extra_ids if numbers is None else numbers).to_numpy()
    place[extra[order]] = len(own_ids) + np.arange(len(extra))
    node_ids = ids.as_array(pa.concat_arrays([own_ids, extra_ids.take(order)]))
    source, target = place[edges.ends]
    raw = RawGraph(len(node_ids), source, target, edges.weight, node_ids=node_ids, notes=notes)
    raw.encoding["columns"] = edges.columns
    if table is not None and id_column is not None:
        notes.append(f"node ids from column {table.names[id_column]!r}")
        if len(extra):
            examples = listed(extra_ids[:3].to_pylist())
            notes.append(
                f"edge ends not in {table.path.name}, added as unlabelled nodes: {len(extra):,} ({examples})"
            )
        _describe_nodes(
            raw, table, id_column, _label_column(table, options, id_column, label, saved), options, saved
        )
    return raw


def _match(table: Table, edges: Edges, options: TableOptions) -> tuple[int, pa.Array, np.ndarray]:
    """The id column, its ids, and the row of each of the edges' ids, or -1."""
    if table.layout.unsure and len(table) > 1:
        first = [pa.array([cells[0].as_py()]) for cells in table.columns]
        seen = [pc.index(cells[1:], cells[0]).as_py() >= 0 for cells in table.columns if cells[0].as_py()]
        if not any(seen) and not pc.any(pc.is_in(edges.ids, pa.concat_arrays(first))).as_py():
            table.use_first_row_as_header()
    column = table.conventional(names.ID) if options.id is None else table.require_option("id", options.id)
    if column is None:
        label = None if options.label is None else table.find(options.label)
        column = 1 if label == 0 and len(table.names) > 1 else 0
        if not table.names[0] and len(table.names) > 1:  # pandas' index, which may only count the rows
            column = min((1, 0), key=lambda column: _missing(table, column, edges))
    own_ids = table.text(column).combine_chunks()
    refuse_totals(table, (column,))
    if fault := ids.damaged(own_ids, table.names):
        raise table.error(column, own_ids.index(fault[0]).as_py(), fault[1])
    own_keys = ids.keys(own_ids)
    place = ids.positions(edges.keys, own_keys)
    if (place < 0).any():
        _check_id_column(table, column, edges, edges.ids.filter(place < 0), guessed=options.id is None)
    first_row = ids.positions(own_keys, own_keys)
    if (repeated := first_row != np.arange(len(first_row))).any():
        raise table.error(
            column, repeated.argmax(), f"is also the id in row {table.row(first_row[repeated.argmax()])}"
        )
    return column, own_ids, place


def _missing(table: Table, column: int, edges: Edges) -> int:
    distinct = table.columns[column].unique()
    if len(distinct) < len(table):  # it cannot hold ids
        return len(edges.keys)
    return int((ids.positions(edges.keys, ids.keys(pc.cast(distinct, pa.string()))) < 0).sum())


def _check_id_column(table: Table, column: int, edges: Edges, lacking: pa.Array, guessed: bool) -> None:
    """Stop when most ends are missing, or when a guessed column lacks some that another one has."""
    missing = len(lacking)
    most = missing > len(edges.keys) / 2
    if not (most or guessed):
        return
    candidates = [other for other in range(len(table.names)) if most or names.names_an_id(table.names[other])]
    fewest, best = min(
        ((_missing(table, other, edges), other) for other in candidates), default=(missing, column)
    )
    problem = (
        f"{missing:,} of the {len(edges.keys):,} nodes in the edges, such as {lacking[0].as_py()!r:.60}, "
        f"are not in column {table.names[column]!r} of {table.path}"
    )
    if fewest == 0 or (most and fewest <= len(edges.keys) / 2):
        raise DataError(
            f"{problem}; column {table.names[best]!r} would match: give ", option("id", table.reference(best))
        )
    if most:
        ends = " and ".join(repr(edges.columns[role]) for role in ("source", "target"))
        raise DataError(
            f"{problem}, nor in any other; check that the edges' ends are the columns {ends} (",
            option("source", ...),
            ", ",
            option("target", ...),
            "), and give each unlabelled node a row with an empty label",
        )


def _label_column(
    table: Table, options: TableOptions, id_column: int, remembered: str | None, saved: dict[str, Any] | None
) -> int | None:
    if options.label is not None:
        if (column := table.require_option("label", options.label)) == id_column:
            raise DataError(
                f"column {table.names[column]!r} of {table.path} cannot be both id and label; give ",
                option("id", ...),
            )
        return column
    if saved is not None:
        return None if remembered is None else table.find(remembered)
    guess = table.conventional(names.LABEL)
    # Graph editors call a node's display name its label.
    return None if guess is None or len(table.columns[guess].unique()) > max(FEW, len(table) / 2) else guess


def _describe_nodes(
    raw: RawGraph,
    table: Table,
    id_column: int,
    label: int | None,
    options: TableOptions,
    saved: dict[str, Any] | None,
) -> None:
    """Fill in the labels, the split and the features."""
    extra = (0, raw.nodes - len(table))
    raw.rows = len(table)
    raw.encoding["columns"] |= {"id": table.reference(id_column), "label": None}
    if label is not None:
        y, raw.class_names = read_labels(table, label, raw.notes)
        raw.y = np.pad(y, extra, constant_values=-1)
        raw.encoding["columns"]["label"] = table.reference(label)
    if ignored := [table.require_option("ignore", column) for column in options.ignore]:
        raw.notes.append(f"left out, as asked: {listed([table.names[column] for column in ignored])}")
    used = {id_column, label, *ignored}
    split = table.conventional(names.SPLIT)
    if split is not None and split not in used and (parts := read_split(table, split, raw.notes)) is not None:
        raw.masks = [np.pad(parts == part, extra) for part in (TRAIN, VAL, TEST)]
        used.add(split)
    columns = [column for column in range(len(table.names)) if column not in used]
    if options.mapped_features:
        if columns:
            replaced = listed([table.names[column] for column in columns])
            raw.notes.append(f"left out, in favour of --features: {replaced}")
        return
    plan = saved.get("plan", []) if saved else plan_features(table, columns, label, raw.notes)
    raw.x = encode_features(table, plan, raw.nodes, raw.notes)
    raw.encoding["plan"] = plan
