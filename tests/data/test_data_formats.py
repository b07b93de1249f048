"""File formats, text as it is written, and files that expand past the limits."""

import gzip
import sqlite3
import time
import uuid

import networkx as nx
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from table_cases import LABELS, PATH, features, labels, links, parts, reader, said

from sparsegnn.data import DataError, TableOptions, limits, read

XYXY = dict(zip("abcd", "xyxy", strict=True))
MATRIX = "%%MatrixMarket matrix coordinate real general\n3 3 2\n1 2 5\n2 3 7\n"


@pytest.fixture
def tables(tmp_path):
    return reader(tmp_path)


@pytest.mark.parametrize("separator", [",", "\t", ";"])
def test_hash_marks_in_cells_are_data(tables, separator):
    edges = "source,target\n#1 Pizza,Joe's\n# a remark\nJoe's,C #2\n#not,a,row\n\"# 1 fan\",Joe's\n"
    nodes = 'name,label\n#1 Pizza,1 #1\nJoe\'s,"1 #2"\nC #2,1 #1\n'
    dataset = tables(edges.replace(",", separator), nodes.replace(",", separator), directed=True)
    assert labels(dataset) == {"#1 Pizza": "1 #1", "Joe's": "1 #2", "C #2": "1 #1", "# 1 fan": None}
    assert links(dataset) == {("#1 Pizza", "Joe's"), ("Joe's", "C #2"), ("# 1 fan", "Joe's")}


def test_a_hash_mark_above_the_table_starts_a_comment_unless_it_is_an_id(tables):
    top = "#exported by ann, 2024\n"
    assert labels(tables(top + PATH, top + LABELS.replace("id,label", "name,kind"), label="kind")) == XYXY
    assert labels(tables("#1 Pizza,b\nb,c\n", "#1 Pizza,x\nb,y\nc,x\n", label=1))["#1 Pizza"] == "x"


def test_among_numbers_a_hash_mark_starts_a_comment(tables):
    assert links(tables("1,2\n#2,3\n3,4 # late\n", None, directed=True)) == {(1, 2), (3, 4)}


def test_a_very_long_cell_is_data(tables):
    nodes = f'id,bio,label\na,"{"word, " * 35_000}",x\nb,b,y\nc,c,x\nd,d,y\n'
    assert labels(tables(PATH, nodes)) == XYXY


@pytest.mark.parametrize(
    "cells", [['"', "p", "q", "r"], ['5" disk', '"Al', "p", "q"], ['"', '"', '"a ""b"""', '"Hi" there']]
)
def test_a_lone_quote_in_a_tsv_is_data(tables, cells):
    nodes = "id\tlabel\tnote\n" + "".join(
        f"{node}\t{cell}\t{cell}\n" for node, cell in zip("abcd", cells, strict=True)
    )
    expected = [cell.replace('"a ""b"""', 'a "b"') for cell in cells]
    assert list(labels(tables(PATH, nodes)).values()) == expected


def test_a_tsv_may_still_quote_a_line_break(tables):
    assert labels(tables(PATH, 'id\tlabel\na\t"x\nz"\nb\ty\nc\tx\nd\ty\n'))["a"] == "x\nz"


@pytest.mark.parametrize("padding", [0, 3000])
def test_windows_1252_is_read_with_the_option_that_the_error_names(tables, padding):
    rows = "".join(f"p{row},1,y\n" for row in range(padding))
    content = f"id,fee,label\n{rows}a,£5,España\nb,£7,y\nc,£5,y\nd,£7,y\n".encode("cp1252")
    with pytest.raises(DataError, match=r"not utf-8 text near .*5,Espa.*encoding='cp1252'"):
        tables(PATH, content)
    dataset = tables(PATH, content, encoding="cp1252")
    assert labels(dataset)["a"] == "España" and features(dataset) == ["fee"]


def test_an_encoding_applies_to_its_own_files_and_not_to_marked_ones(tables):
    text = LABELS.replace("x", "Москва").replace("y", "Казань")
    dataset = tables(PATH, text.encode("cp1251"), encoding="cp1251")
    assert dataset.class_names == ["Казань", "Москва"]
    assert tables(PATH, text.encode("utf-8-sig"), encoding="cp1251").class_names == dataset.class_names
    assert tables(PATH, text.encode(), dataset.encoding).data.y.tolist() == [1, 0, 1, 0]
    with pytest.raises(DataError, match="unknown encoding: cp9"):
        tables(encoding="cp9")
    with pytest.raises(DataError, match="not utf-8 text"):
        tables(PATH, LABELS.replace("x", "é").encode() + b"e,\xe9\n")


@pytest.mark.parametrize(
    "index", [pd.RangeIndex(1, 5, name="id"), pd.RangeIndex(1, 5, name="user"), [1, 2, 3, 4]]
)
def test_the_index_of_a_parquet_file_is_its_ids(tables, tmp_path, index):
    pd.DataFrame({"rank": [2, 9, 1, 3], "label": list("wxyz")}, index).to_parquet(tmp_path / "nodes.parquet")
    dataset = tables("source,target\n1,2\n3,4\n", tmp_path / "nodes.parquet", label="label")
    assert (labels(dataset), features(dataset)) == (dict(enumerate("wxyz", 1)), ["rank"])


@pytest.mark.parametrize("kind", [pa.binary(16), pa.uuid()])
def test_parquet_uuids(tables, tmp_path, kind):
    ids = [uuid.UUID(int=number * 2**100 + 200) for number in range(1, 4)]
    cells = pa.array([own.bytes for own in ids], kind)
    pq.write_table(pa.table({"id": cells, "label": list("xyx")}), tmp_path / "nodes.parquet")
    dataset = tables(f"source,target\n{ids[0]},{ids[2]}\n{ids[1]},{ids[2]}\n", tmp_path / "nodes.parquet")
    assert labels(dataset) == dict(zip(map(str, ids), "xyx", strict=True))


def test_a_folder_of_parquet_parts(tables, tmp_path):
    edges = pd.DataFrame({"source": list("abc"), "target": list("bcd"), "year": [1, 2, 2]})
    edges.to_parquet(tmp_path / "edges", partition_cols=["year"])
    (tmp_path / "edges" / "_SUCCESS").touch()
    pd.DataFrame({"id": list("abcd"), "label": list("xyxy")}).to_parquet(
        tmp_path / "nodes", partition_cols=["label"]
    )
    dataset = tables(tmp_path / "edges", tmp_path / "nodes", weight="year", directed=True)
    assert (labels(dataset), links(dataset)) == (XYXY, {("a", "b"), ("b", "c"), ("c", "d")})
    assert sorted(dataset.data.edge_weight.tolist()) == [1, 2, 2] and len(dataset.files) == 4


def test_a_workbook_with_a_sheet_for_each_table(tables, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheets = {
        "Nodes": [
            ["Staff, 2024"],
            [],
            ["id", "pay", "label"],
            ["007", 1.5, "x"],
            [8, 2.5, "y"],
            ["AB", None, None],
        ],
        "Edges": [["source", "target"], ["007", 8], [8, "AB"]],
    }
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path := tmp_path / "graph.xlsx")
    dataset = tables(path, path, directed=True)
    assert (labels(dataset), links(dataset)) == (
        {"007": "x", "8": "y", "AB": None},
        {("007", "8"), ("8", "AB")},
    )
    assert dataset.data.x.tolist() == [[-1, 0], [1, 0], [0, 1]]
    book["Nodes"].title = "Staff"
    book.save(path)
    assert labels(tables(path, path)) == labels(dataset)
    book["Staff"].title = "Nodes"
    book["Nodes"]["B5"] = "much"
    book["Nodes"]["B6"] = 3
    book.save(path)
    with pytest.raises(DataError, match="row 5, column 'pay': 'much'"):
        tables(path, path)
    book["Edges"]["XFD1000000"] = 1
    book.save(path)
    with pytest.raises(DataError, match="nearly all of them empty"):
        tables(path, path)


@pytest.mark.parametrize("name", ["g.graphml", "g.gml", "g.gexf", "g.graphml.gz", "graphml.xml"])
def test_graph_files_give_their_attributes_as_tables(tmp_path, name):
    graph = nx.MultiDiGraph()
    graph.add_nodes_from((node, {"club": club, "flag": int(node > "b")}) for node, club in XYXY.items())
    graph.add_weighted_edges_from([("a", "b", 1.5), ("a", "b", 2.0), ("c", "b", 4.0)])
    next(
        write
        for kind, write in [("graphml", nx.write_graphml), ("gml", nx.write_gml), ("gexf", nx.write_gexf)]
        if kind in name
    )(graph, tmp_path / name)
    dataset = read(tmp_path / name, TableOptions(label="club", weight="weight", directed=True))
    assert (dataset.kind, labels(dataset), links(dataset)) == ("network", XYXY, {("a", "b"), ("c", "b")})
    assert (dataset.data.x.flatten().tolist(), dataset.data.edge_weight.tolist()) == ([0, 0, 1, 1], [3.5, 4])
    assert dataset.edge_statistics[1, :3].tolist() == [3, 7.5, 2.5]
    assert links(read(dataset.origin["source"], None, dataset.encoding)) == links(dataset)
    assert said(undirected := read(tmp_path / name), "read as undirected") and len(links(undirected)) == 4


def test_gml_may_repeat_edges_and_use_its_label_for_the_class(tmp_path):
    nodes = "".join(f'node [ id {node} label "{name}" ]\n' for node, name in enumerate("ééy"))
    (tmp_path / "g.gml").write_text(f"graph [\n{nodes}{'edge [ source 0 target 2 ] ' * 2}]", "utf-8")
    dataset = read(tmp_path / "g.gml")
    assert (labels(dataset), links(dataset)) == (dict(enumerate("ééy")), {(0, 2), (2, 0)})


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("g.graphml", "<graphml><graph>", "not valid GraphML"),
        ("g.gml", "graph [ node [", "not valid GML"),
        ("g.gexf", "<gexf/>", "not valid GEXF"),
        ("g.graphml", '<!DOCTYPE g [<!ENTITY e "ee">]><graphml>&e;</graphml>', "EntitiesForbidden"),
        ("g.xlsx", "PK\x03\x04", "cannot read"),
        ("g.json", '{"nodes": []}', "in JSON format, which sparsegnn does not read"),
        ("g.txt", '[{"source": 1, "target": 2}]', "in JSON format"),
        ("g.net", "*Vertices 2\n1 a\n2 b\n*Edges\n1 2\n", "in Pajek format"),
        ("g.dot", "digraph G {\na -> b\n}", "in DOT format"),
        ("g.adjlist", "1 2 3\n2 1 3\n", "in adjacency list format"),
        ("g.xls", b"\xd0\xcf\x11\xe0" + bytes(20), r"in old Excel \(.xls\) format"),
        ("g.csv", "<!DOCTYPE html><html>", "in HTML format"),
        ("g.pt", b"PK\x03\x04", "in PyTorch format"),
        ("g.h5", b"\x89HDF\r\n", "in HDF5 format"),
        ("g.dat", bytes(range(8, 99)) + bytes(9), "in binary format"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_for_what_it_is(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(DataError, match=words):
        read(tmp_path / name)


def test_a_node_table_in_another_format_is_named_too(tables, tmp_path):
    connection = sqlite3.connect(tmp_path / "nodes.db")
    connection.execute("create table nodes (id)")
    connection.close()
    with pytest.raises(DataError, match="in SQLite format"):
        tables(PATH, tmp_path / "nodes.db")
    with pytest.raises(DataError, match="a graph in Matrix Market format, not a table of nodes"):
        tables(PATH, MATRIX)


@pytest.mark.parametrize("name", ["m.txt", "m.txt.gz", "m.mtx.gz"])
def test_matrix_market_under_any_name(tmp_path, name):
    (tmp_path / name).write_bytes(gzip.compress(MATRIX.encode()) if name.endswith("gz") else MATRIX.encode())
    data = read(tmp_path / name, TableOptions(directed=True)).data
    assert (data.edge_index.tolist(), data.edge_weight.tolist()) == ([[0, 1], [1, 2]], [5, 7])


def test_a_skew_symmetric_matrix_keeps_its_weights(tmp_path):
    (tmp_path / "m.mtx").write_text(
        MATRIX.replace("general", "skew-symmetric").replace("1 2 5\n2 3", "2 1 5\n3 2")
    )
    dataset = read(tmp_path / "m.mtx")
    assert dataset.data.edge_index.tolist() == [[1, 0, 2, 1], [0, 1, 1, 2]]
    assert dataset.data.edge_weight.tolist() == [5, -5, 7, -7] and dataset.encoding["directed"]


def test_other_names_for_arrays_are_read_and_the_rest_are_named(tmp_path):
    x = np.arange(8.0).reshape(4, 2)
    arrays = {"train_idx": [0, 3], "valid_idx": [1], "test_idx": [2], "node_label": [[0], [1], [0], [1]]}
    np.savez(tmp_path / "a.npz", edge_index=[[0], [1]], node_feat=x, edge_feat=[1], year=[1] * 4, **arrays)
    dataset = read(tmp_path / "a.npz")
    assert (dataset.data.x.tolist(), dataset.data.y.tolist(), parts(dataset)) == (
        x.tolist(),
        [0, 1, 0, 1],
        "rvtr",
    )
    assert "arrays not read: edge_feat, year" in dataset.notes
    np.savez(tmp_path / "b.npz", adj_matrix=np.eye(4, k=3), node_attr=x)
    dataset = read(tmp_path / "b.npz")
    assert (dataset.data.x.tolist(), links(dataset)) == (x.tolist(), {(0, 3), (3, 0)})
    assert not said(dataset, "not read")
    np.savez(tmp_path / "c.npz", edges=[[0, 1]], train_idx=[0], test_idx=[2])
    with pytest.raises(DataError, match="test_idx must hold node numbers from 0 to 1"):
        read(tmp_path / "c.npz")


def test_a_wide_table_costs_little_for_each_column(tables):
    width = 10_000
    rng = np.random.default_rng(0)
    flags = rng.integers(0, 2, (40, width))
    cells = np.where(np.arange(width) % 10, flags.astype(str), np.array(["AA", "AB"])[flags])
    rows = [f"{node},{'xy'[node % 2]},{','.join(row)}\n" for node, row in enumerate(cells)]
    nodes = "id,label," + ",".join(f"c{i}" for i in range(width)) + "\n" + "".join(rows)
    start = time.process_time()
    x = tables("source,target\n0,1\n1,39\n", nodes).data.x
    assert time.process_time() - start < 10
    assert x.shape == (40, width * 1.1) and x[:, -9:].tolist() == flags[:, -9:].tolist()


def test_an_array_without_columns_backs_no_nodes(tmp_path):
    np.savez(tmp_path / "a.npz", edges=[[0, 1]], x=np.empty((30_000_000, 0)))
    with pytest.raises(DataError, match=r"declares the shape \[30000000, 0\]"):
        read(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("name", "start", "filler", "words"),
    [
        ("e.csv.gz", PATH, b"#" * 999 + b"\n", "almost all comments"),
        ("e.csv.gz", PATH, b"#\n", "almost all comments"),
        (
            "e.csv.gz",
            "a,b" + ",c" * 500 + "\n" + ("1,2" + ",3" * 500 + "\n") * 3,
            b"\n",
            "almost all comments",
        ),
        ("e.csv.gz", "", b"# a\n", "no rows"),
        ("m.mtx.gz", MATRIX[:-1], b"0", "line is longer than the limit"),
        ("m.mtx.gz", MATRIX, b"\n", "far more text than the 2 entries"),
        ("m.mtx.gz", MATRIX[:46] + "%", b" ", "cannot read"),
        ("g.gml.gz", "graph [", b" ", "expand past"),
    ],
    ids=range(8),
)
def test_compressed_filler_is_refused_early(tmp_path, monkeypatch, name, start, filler, words):
    monkeypatch.setattr(limits, "FREE_BYTES", 2**20)
    member = gzip.compress(filler * (2**22 // len(filler)))
    (tmp_path / name).write_bytes(gzip.compress(start.encode()) + member * (50 if "gml" in name else 1000))
    with pytest.raises(DataError, match=words):
        read(tmp_path / name)


def test_parquet_text_that_expands_too_far_is_refused(tmp_path, monkeypatch):
    repeated = pa.DictionaryArray.from_arrays(np.zeros(100_000, np.int32), ["a" * 100_000])
    table = pa.table({"source": repeated, "target": repeated})
    pq.write_table(table, tmp_path / "e.parquet", store_schema=False, write_statistics=False)
    with pytest.raises(DataError, match="expand past 256 MiB"):
        read(tmp_path / "e.parquet")
    monkeypatch.setattr(limits, "FREE_BYTES", 2**20)
    table = pa.table({"source": ["a" * 10_000] * 2000, "target": ["b"] * 2000})
    how = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY", "write_statistics": False}
    pq.write_table(table, tmp_path / "e.parquet", **how)
    with pytest.raises(DataError, match="expand past"):
        read(tmp_path / "e.parquet")
