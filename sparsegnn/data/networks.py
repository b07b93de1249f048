"""networkx graphs and their files (GraphML, GML, GEXF), and SciPy matrices with node tables."""

import io
import re
from collections.abc import Sized
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from sparsegnn.data.errors import DataError, listed
from sparsegnn.data.formats import read_whole
from sparsegnn.data.graph import RawGraph
from sparsegnn.data.limits import check_graph_size
from sparsegnn.data.tables.edges import Edges, read_weights
from sparsegnn.data.tables.files import Request, node_tables
from sparsegnn.data.tables.frames import table_of
from sparsegnn.data.tables.ids import as_integers, keys
from sparsegnn.data.tables.join import join
from sparsegnn.data.tables.nodes import named_id
from sparsegnn.data.tables.table import Table


def read_network(path: Path, file_format: str, encoding: str | None) -> Any:
    """The networkx graph in a GraphML, GML or GEXF file."""
    import networkx
    from defusedxml.ElementTree import iterparse

    content = read_whole(path)
    try:
        if file_format == "GML":
            return _named_by_label(networkx.parse_gml(_as_multigraph(content, encoding), label=None))
        next(iterparse(io.BytesIO(content), events=["start"]))  # refuses entities, which precede the root
        reader = networkx.read_graphml if file_format == "GraphML" else networkx.read_gexf
        return reader(io.BytesIO(content))
    except (networkx.NetworkXException, SyntaxError) as error:
        raise DataError(f"it is not valid {file_format}: {error}") from error


def from_networkx(graph: Any, name: str, request: Request) -> RawGraph:
    """Node attributes are the node table, and edge attributes the edge table."""
    options = request.options
    options.refuse(["source", "target", "bipartite"] + ["id"] * (options.nodes is None), name)
    if not graph.number_of_edges():
        raise DataError(f"{name} has no edges")
    place = {node: number for number, node in enumerate(graph)}
    links = list(graph.edges(data=True))
    if request.directed and not graph.is_directed():
        links += [(b, a, attributes) for a, b, attributes in links if a != b]
    ends = np.array([(place[a], place[b]) for a, b, _ in links], np.int32).T
    notes = []
    if graph.is_directed() and not request.directed:
        notes.append("the graph is directed, but is read as undirected unless the option directed is set")

    attributes = _attributes([row for _, _, row in links], graph.graph.get("edge_default"))
    weight = None
    weight_name = request.column("weight")
    if weight_name is not None:
        table = table_of(f"the edges of {name}", attributes.items())
        column = table.require_option("weight", weight_name)
        weight = read_weights(table, column)
        weight_name = table.names[column]
    if unused := [key for key in attributes if key not in (weight_name, "id")]:
        notes.append(f"edge attributes not used: {listed(unused)}")

    attributes = _attributes([row for _, row in graph.nodes(data=True)], graph.graph.get("node_default"))
    id_name = "id"
    while id_name in attributes:
        id_name = f"_{id_name}"
    nodes = table_of(f"the nodes of {name}", [(id_name, list(map(str, graph))), *attributes.items()])
    ids = nodes.text(0).combine_chunks()
    edges = Edges(ends, ids, keys(ids), weight, {"weight": weight_name})
    return join(edges, node_tables(request), request, notes, nodes)


def with_node_tables(raw: RawGraph, request: Request) -> RawGraph:
    """The graph of a matrix, with labels and node tables. Their ids are its row numbers, or else name its rows."""
    tables = node_tables(request)
    labels = len(request.options.label) if isinstance(request.options.label, Sized) else 0
    check_graph_size(raw.nodes, len(raw.source), max([labels, *map(len, tables)]))
    ids = pa.array(np.arange(raw.nodes)).cast(pa.string())
    if tables and len(tables[0]) == raw.nodes and (column := named_id(tables[0], request)) is not None:
        own = tables[0].text(column).combine_chunks()
        numbers = as_integers(own)
        if numbers is None or not np.array_equal(np.sort(numbers), np.arange(raw.nodes)):
            ids = own
            raw.notes.append("the rows of the node table are those of the matrix, in order")
    edges = Edges(np.stack([raw.source, raw.target]), ids, keys(ids), raw.weight, {})
    joined = join(edges, tables, request, raw.notes, Table("the matrix", ["id"], [pa.chunked_array([ids])]))
    if joined.node_ids is not None and joined.nodes > raw.nodes:
        raise DataError(
            f"the id {joined.node_ids[raw.nodes]} is none of the {raw.nodes:,} rows of the matrix"
        )
    joined.directed = raw.directed
    joined.encoding |= raw.encoding
    return joined


def _attributes(rows: list[dict[Any, Any]], defaults: Any) -> dict[str, list[Any]]:
    defaults = defaults if isinstance(defaults, dict) else {}
    names = dict.fromkeys(name for row in [*rows, defaults] for name in row)
    return {str(name): [row.get(name, defaults.get(name)) for row in rows] for name in names}


def _as_multigraph(content: bytes, encoding: str | None) -> str:
    """networkx refuses a repeated edge unless the file announces it, which few do."""
    text = content.decode(encoding or "utf-8-sig")
    return re.sub(r"(?m)^\s*graph\s*\[", "graph [ multigraph 1 ", text, count=1)


def _named_by_label(graph: Any) -> Any:
    """GML's ids are mere numbers. Its labels are the nodes' names, provided that they tell them apart."""
    import networkx

    names = {node: str(label) for node, label in graph.nodes(data="label") if label is not None}
    if len(set(names.values())) < len(graph):
        return graph
    for _, attributes in graph.nodes(data=True):
        del attributes["label"]
    return networkx.relabel_nodes(graph, names)
