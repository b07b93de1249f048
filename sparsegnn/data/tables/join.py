"""Joining the edges to the node tables."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sparsegnn.data.errors import DataError, option
from sparsegnn.data.graph import RawGraph
from sparsegnn.data.tables import ids, names
from sparsegnn.data.tables.columns import describe_nodes
from sparsegnn.data.tables.edges import Edges, read_edges
from sparsegnn.data.tables.files import Request, edge_table, node_tables
from sparsegnn.data.tables.merge import label_table, merged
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
    options = request.options
    notes += [note for table in tables for note in table.notes]
    keyed = [(table, find_ids(table, edges, request, table is tables[0])) for table in tables]
    encoding: dict[str, Any] = {"columns": dict(edges.columns)}
    encoding |= {"text_encoding": options.encoding or request.remembered("text_encoding")}
    encoding |= {"decimal": options.decimal or request.remembered("decimal")}
    for table, column in keyed:
        is_numbered = table.names[column] == ROW_NUMBER and column == len(table.names) - 1
        origin = "its row numbers" if is_numbered else f"column {table.names[column]!r}"
        notes.append(f"node ids from {origin}" + (f" of {table.name}" if len(keyed) > 1 else ""))
        if table is tables[0]:
            encoding["columns"]["id"] = None if is_numbered else table.reference(column)
            encoding["first_row"] = table.columns[column][0].as_py() if is_numbered else None
    if options.has_labels:
        frame = next(iter(options.node_tables), None)
        is_column = isinstance(options.label, pd.Series) and isinstance(frame, pd.DataFrame)
        first = own if own is not None and not is_column else next(iter(tables), None)
        table, name = label_table(options.label, first, frame, ids.as_integers(edges.keys) is not None)
        request = replace(request, options=replace(options, label=name, id=None))
        if table is not None:
            keyed.append(
                (table, find_ids(table, edges, replace(request, options=replace(options, id=0)), False))
            )
    warnings: list[str] = []
    if own is None and request.bipartite:
        remembered = request.remembered("bipartite")
        prefixes = remembered if isinstance(remembered, list) else _prefixes(edges)
        for table, column in keyed:
            _move_to_its_side(table, column, edges, prefixes, warnings)
        edges = edges.in_two_spaces(prefixes)
        encoding["bipartite"] = prefixes
        notes.append(f"two kinds of node, with ids such as {edges.ids[0]} and {edges.ids[-1]}")
    keyed = keyed if own is None else [(own, 0), *keyed]
    if own is not None and len(own.columns[0].unique()) < len(own):
        repeated = pc.mode(pa.array(ids.factorize(own.text(0))[0]))[0]["mode"].as_py()
        raise DataError(f"two nodes of {own.name} have the id {own.text(0).unique()[repeated].as_py()!r}")

    nodes, id_column = merged(keyed, notes) if keyed else (None, 0)
    listed = pa.array([], pa.string()) if nodes is None else nodes.text(id_column).combine_chunks()
    place = ids.positions(edges.keys, ids.keys(listed) if len(listed) else listed)
    extra = np.flatnonzero(place < 0)
    extra_ids = edges.ids.take(extra)
    if not request.legacy:
        in_first = len(listed) if len(keyed) < 2 else np.count_nonzero(nodes.parts[0][1] >= 0) if nodes else 0
        _refuse_near_ids(pa.concat_arrays([listed[in_first:], extra_ids]), listed[:in_first], edges.hashtags)
    numbers = ids.as_integers(edges.keys.take(extra))
    order = pc.sort_indices(extra_ids if numbers is None else numbers).to_numpy()
    place[extra[order]] = len(listed) + np.arange(len(extra))
    node_ids = ids.as_array(pa.concat_arrays([listed, extra_ids.take(order)]))
    source, target = place[edges.ends]
    raw = RawGraph(len(node_ids), source, target, edges.weight, node_ids=node_ids, notes=notes)
    raw.warnings = warnings
    raw.encoding = encoding
    if nodes is not None:
        if len(extra):
            examples = names.listed(extra_ids[:3].to_pylist())
            notes.append(
                f"edge ends not in the node table, added as unlabelled nodes: {len(extra):,} ({examples})"
            )
        describe_nodes(raw, nodes, id_column, request)
    return raw


def _refuse_near_ids(new: pa.Array, known: pa.Array, hashtags: bool) -> None:
    if pair := ids.near_pair(new, known, hashtags):
        raise DataError(
            f"the ids {pair[0]!r:.60} and {pair[1]!r:.60} differ only in how they are written; write them alike "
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
