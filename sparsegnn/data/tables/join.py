"""Joining the edges to the node tables."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparsegnn.data.errors import DataError, listed, option
from sparsegnn.data.graph import RawGraph
from sparsegnn.data.tables import ids, names
from sparsegnn.data.tables.columns import describe_nodes
from sparsegnn.data.tables.edges import Edges, read_edges
from sparsegnn.data.tables.files import Request, edge_table, node_tables
from sparsegnn.data.tables.given_labels import add_labels
from sparsegnn.data.tables.merge import merged
from sparsegnn.data.tables.nodes import ROW_NUMBER, find_ids, likely_ids
from sparsegnn.data.tables.table import Table


def read_tables(source: Any, request: Request) -> RawGraph:
    """The graph of an edge table, which is a path or a DataFrame, and of the node tables of `request`."""
    options = request.options
    if options.nodes is None:
        if request.remembered("plan"):
            raise DataError(
                "the model was trained on a node table's columns; give one with ", option("nodes", ...)
            )
        for name in ("label", "ignore", "split", "split_by_time"):
            if name in options.given() and not (name == "label" and options.has_labels):
                raise DataError(
                    option(name), " names a column of the node table; give it with ", option("nodes", ...)
                )
    table = edge_table(source, request)
    tables = node_tables(request, table.hashtags)
    notes = list(table.notes)
    edges = read_edges(table, request, likely_ids(tables, request), notes)
    pa.default_memory_pool().release_unused()
    return join(edges, tables, request, notes, None)


def join(
    edges: Edges, tables: list[Table], request: Request, notes: list[str], own: Table | None
) -> RawGraph:
    """Nodes are numbered in the order of the node tables. Those that only edges name follow, sorted.

    `own` is the table that a networkx graph or a matrix has of its nodes, with their ids in its first column.
    """
    notes += [note for table in tables for note in table.notes]
    keyed = [(table, find_ids(table, edges, request, table is tables[0])) for table in tables]
    encoding = _how_it_was_read(edges, keyed, request, notes)
    if request.options.has_labels:
        request = add_labels(keyed, own, edges, request)
    warnings: list[str] = []
    if own is not None:
        _refuse_repeated_ids(own)
        keyed.insert(0, (own, 0))
    elif request.bipartite:
        remembered = request.remembered("bipartite")
        encoding["bipartite"] = prefixes = remembered if isinstance(remembered, list) else _prefixes(edges)
        for table, column in keyed:
            _move_to_its_side(table, column, edges, prefixes, warnings)
        edges = edges.in_two_spaces(prefixes)
        notes.append(f"two kinds of node, with ids such as {edges.ids[0]} and {edges.ids[-1]}")

    nodes, id_column = merged(keyed, notes) if keyed else (None, 0)
    own_ids = pa.array([], pa.string()) if nodes is None else nodes.text(id_column).combine_chunks()
    place, extra = _places(edges, own_ids)
    node_ids = pa.concat_arrays([own_ids, extra])
    if not request.legacy:
        in_first = int((nodes.parts[0][1] >= 0).sum()) if nodes is not None and nodes.parts else len(own_ids)
        _refuse_near_ids(node_ids, in_first, edges.hashtags)
    source, target = place[edges.ends]
    raw = RawGraph(len(node_ids), source, target, edges.weight, node_ids=ids.as_array(node_ids), notes=notes)
    raw.warnings = warnings
    raw.encoding = encoding
    if nodes is not None:
        if len(extra):
            examples = listed(extra[:3].to_pylist())
            notes.append(
                f"edge ends not in the node table, added as unlabelled nodes: {len(extra):,} ({examples})"
            )
        describe_nodes(raw, nodes, id_column, request)
    return raw


def _how_it_was_read(
    edges: Edges, keyed: list[tuple[Table, int]], request: Request, notes: list[str]
) -> dict[str, Any]:
    """The part of the encoding that lets a newer graph be read without options."""
    encoding: dict[str, Any] = {
        "columns": dict(edges.columns),
        "decimal": request.options.decimal or request.remembered("decimal"),
    }
    for number, (table, column) in enumerate(keyed):
        is_numbered = table.names[column] == ROW_NUMBER and table.added
        origin = "its row numbers" if is_numbered else f"column {table.names[column]!r}"
        notes.append(f"node ids from {origin}" + (f" of {table.name}" if len(keyed) > 1 else ""))
        if number == 0:
            encoding["columns"]["id"] = None if is_numbered else table.reference(column)
            encoding["first_row"] = pc.min(table.columns[column]).as_py() if is_numbered else None
    return encoding


def _places(edges: Edges, own_ids: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """The node number of each of the edges' ids, and in order those that are not among the tables' `own_ids`."""
    place = (
        ids.positions(edges.keys, ids.keys(own_ids))
        if len(own_ids)
        else np.full(len(edges.ids), -1, np.int32)
    )
    extra = np.flatnonzero(place < 0)
    numbers = ids.as_integers(edges.keys.take(extra))
    extra = extra[pc.sort_indices(edges.ids.take(extra) if numbers is None else numbers).to_numpy()]
    place[extra] = len(own_ids) + np.arange(len(extra))
    return place, edges.ids.take(extra)


def _refuse_repeated_ids(own: Table) -> None:
    codes, distinct = ids.factorize(own.text(0))
    if len(distinct) < len(own):
        raise DataError(
            f"two nodes of {own.name} have the id {distinct[np.bincount(codes).argmax()].as_py()!r}"
        )


def _refuse_near_ids(node_ids: pa.Array, vouched: int, hashtags: bool) -> None:
    """The first ids, which one table lists, are `vouched` for as distinct."""
    if vouched == len(node_ids) or (near := ids.near_keys(node_ids, hashtags)).equals(node_ids):
        return
    first = ids.positions(near[vouched:], near)
    if (repeated := first != np.arange(vouched, len(node_ids))).any():
        one, other = (
            node_ids[int(at)].as_py() for at in (vouched + repeated.argmax(), first[repeated.argmax()])
        )
        raise DataError(
            f"the ids {one!r:.60} and {other!r:.60} differ only in how they are written; write them alike "
            "if they are one node, or give each a row in the first node table if they are two"
        )


def _prefixes(edges: Edges) -> list[str]:
    """The names of the two columns, unless they are mere positions."""
    prefixes = [str(edges.columns[role]) for role in ("source", "target")]
    return ["source", "target"] if any(prefix.isdigit() for prefix in prefixes) else prefixes


def _move_to_its_side(
    table: Table, column: int, edges: Edges, prefixes: list[str], warnings: list[str]
) -> None:
    """Prefix the table's ids as those of the sources or of the targets: by its id column's name, else by its ids."""
    own = ids.keys(table.text(column).combine_chunks())
    kind = names.kind_of(table.names[column])
    named = [names.kind_of(prefix) == kind and bool(kind) for prefix in prefixes]
    sides = [edges.side(0), edges.side(1)]
    found = [ids.positions(own, edges.keys.filter(side)) >= 0 for side in sides]
    fits = [
        (bool(is_end.all() and len(own) >= side.sum()), int(is_end.sum()))
        for is_end, side in zip(found, sides, strict=True)
    ]
    if named[0] != named[1]:
        prefix: Any = prefixes[named[1]]
    elif not (sides[0] & sides[1]).any():  # each id shows its side, so one table may list both
        prefix = pa.array(prefixes).take(pa.array(found[1].astype(np.int8)))
    else:
        prefix = prefixes[fits[1] > fits[0]]
        if fits[0] == fits[1]:
            warnings.append(
                f"the ids of {table.name} fit both kinds of node, and were taken as {prefixes[0]!r}; "
                f"if they are the others, name its id column {prefixes[1]!r}"
            )
    table.columns[column] = pa.chunked_array([ids.prefixed(prefix, own)])
