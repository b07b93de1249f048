import bz2
import gzip
import json
import lzma
import unicodedata
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsegnn.data import DataError, TableOptions, load, read
from sparsegnn.data.tables import text as text_reader

EDGES = "source,target,weight\nZoë,007,1.5\n007,7,2\n7,Zoë,0.25\nd,7,1200.5\n"
NODES = "id,score,team,label\n7,1.5,red,b\nZoë,-2.5,blue,a\n007,4,red,\nd,1001,blue,a\n"


@pytest.fixture
def tables(tmp_path):
    def tables(edges=EDGES, nodes=NODES, encoding=None, **options):
        paths = {}
        for name, content in {"edges": edges, "nodes": nodes}.items():
            paths[name] = tmp_path / f"{name}.csv" if isinstance(content, str | bytes) else content
            if paths[name] is not content:
                paths[name].write_bytes(content.encode() if isinstance(content, str) else content)
        return read(paths["edges"], TableOptions(nodes=paths["nodes"], **options), encoding)

    return tables


def pairs(dataset):
    data, ids = dataset.data, dataset.node_ids.tolist()
    weights = [1] * data.num_edges if data.edge_weight is None else data.edge_weight.tolist()
    return {
        (ids[a], ids[b]): weight for (a, b), weight in zip(data.edge_index.T.tolist(), weights, strict=True)
    }


def column(**columns):
    """Tables of a path graph whose nodes have these columns."""
    rows = list(zip(*columns.values(), strict=True))
    nodes = "".join(";".join(map(str, (node, *row))) + "\n" for node, row in enumerate(rows))
    return "".join(
        f"{node} {node + 1}\n" for node in range(len(rows) - 1)
    ), f"id;{';'.join(columns)}\n{nodes}"


def assert_the_example(dataset):
    assert [unicodedata.normalize("NFC", node) for node in dataset.node_ids] == ["7", "Zoë", "007", "d"]
    assert dataset.data.edge_index.tolist() == [[1, 2, 3, 0, 2, 0, 1, 0], [0, 0, 0, 1, 1, 2, 2, 3]]
    assert dataset.data.edge_weight.tolist() == [0.25, 2, 1200.5, 0.25, 1.5, 2, 1.5, 1200.5]
    assert (dataset.data.y.tolist(), dataset.class_names) == ([1, 0, -1, 0], ["a", "b"])
    score = np.array([1.5, -2.5, 4, 1001])
    expected = np.c_[(score - score.mean()) / score.std(), [1, 0, 1, 0], [0, 1, 0, 1]]
    np.testing.assert_allclose(dataset.data.x, expected, rtol=1e-6)


def each_line(text, change):
    return "".join(change(line) + "\n" for line in text.splitlines())


def below_header(text, line):
    first, second, rest = text.split("\n", 2)
    return f"{first}\n{second}\n{line}\n{rest}"


SAVED = {
    "clean": lambda text: text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 2).rstrip(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "tabs": lambda text: text.replace(",", "\t"),
    "bars": lambda text: text.replace(",", "|"),
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "thousands points": lambda text: text.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "thousands commas": lambda text: text.replace("1001", '"1,001"').replace("1200.5", '"1,200.5"'),
    "brackets": lambda text: text.replace("-2.5", "(2.5)"),
    "quotes": lambda text: each_line(text, lambda line: '"' + line.replace(",", '","') + '"'),
    "spaces after commas": lambda text: text.replace(",", ", "),
    "trailing separator": lambda text: text.replace("\n", ",\n"),
    "empty rows": lambda text: "\n" + below_header(text, "\n  \n,,") + "\n\n,,,\n",
    "comments": lambda text: "# one, two\n" + below_header(text, "# a, b, c\n#x,y,1,z,2\n#"),
    "title": lambda text: "Sales report, 2024\n\n" + text,
    "padded title": lambda text: "Report" + "," * text.split("\n")[0].count(",") + "\n" + text,
    "separator line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "header case": lambda text: text.split("\n")[0].upper() + text[text.index("\n") :],
    "commented header": lambda text: "# " + text,
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text) if "team" in text else text,
    "pandas index": lambda text: "".join(
        f"{i - 1 if i else ''},{row}\n" for i, row in enumerate(text.split())
    ),
}


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them_give_the_same_graph(tables, saved):
    assert_the_example(tables(saved(EDGES), saved(NODES), weight="weight", label="label"))


def test_no_header_and_columns_by_position(tables):
    edges, nodes = (text.split("\n", 1)[1] for text in (EDGES, NODES))
    assert_the_example(tables(edges.replace(",", "  \t"), nodes, weight=2, label="-1"))


@pytest.mark.parametrize("suffix", [".csv.gz", ".CSV.GZ", ".bz2", ".xz", ".zst", ".zip", ".parquet"])
def test_compressed_and_parquet_tables(tables, tmp_path, suffix):
    def write(name, text):
        path, content = tmp_path / (name + suffix), text.encode()
        if suffix == ".parquet":
            as_text = pa.csv.ConvertOptions(
                column_types=dict.fromkeys(["id", "source", "target"], pa.string())
            )
            pa.parquet.write_table(pa.csv.read_csv(pa.py_buffer(content), convert_options=as_text), path)
        elif suffix == ".zip":
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr("table.csv", content)
        elif suffix == ".zst":
            path.write_bytes(pa.compress(content, "zstd", asbytes=True))
        else:
            path.write_bytes({".bz2": bz2, ".xz": lzma}.get(suffix, gzip).compress(content))
        return path

    assert_the_example(tables(write("edges", EDGES), write("nodes", NODES), weight="weight"))


def test_parquet_types(tables, tmp_path):
    columns = {
        "id": [2**60 + 1, 2**60, 5],
        "vector": [[0.0, 1.0], [1.0, 0.0], [1.0, 1.0]],
        "kind": pa.array(["u", "v", "u"]).dictionary_encode(),
        "label": [1.0, None, 0.0],
    }
    pa.parquet.write_table(pa.table(columns), tmp_path / "nodes.parquet")
    dataset = tables(f"5,{2**60 + 1}\n", tmp_path / "nodes.parquet", label="label", directed=True)
    assert pairs(dataset) == {(5, 2**60 + 1): 1}
    assert dataset.data.x.tolist() == [[0, 1, 1, 0], [1, 0, 0, 1], [1, 1, 1, 0]]
    assert (dataset.data.y.tolist(), dataset.class_names) == ([1, -1, 0], ["0", "1"])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    rows=st.lists(
        st.tuples(st.integers(0, 6), st.integers(0, 6), st.integers(0, 4)), min_size=1, max_size=30
    ),
    spelling=st.sampled_from(["{}", "n{}", "0{}", "-1{}", "9" * 30 + "{}"]),
    directed=st.booleans(),
)
def test_edges_are_merged_as_a_dictionary_would(tmp_path_factory, rows, spelling, directed):
    path, sums = tmp_path_factory.mktemp("edges") / "edges.csv", {}
    rows = [(spelling.format(a), spelling.format(b), weight) for a, b, weight in rows]
    path.write_text("from,to,w\n" + "".join(f"{a},{b},{weight}\n" for a, b, weight in rows))
    for a, b, weight in rows:
        sums[a, b] = sums.get((a, b), 0) + weight
    if not directed:
        means = {(a, b): (weight + sums.get((b, a), weight)) / 2 for (a, b), weight in sums.items()}
        sums = means | {(b, a): weight for (a, b), weight in means.items()}
    found = pairs(read(path, TableOptions(weight="w", directed=directed)))
    assert {(str(a), str(b)): weight for (a, b), weight in found.items()} == sums


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# Nodes: 3\n# FromNodeId\tToNodeId\n30\t4\n4\t100\n", [(30, 4), (4, 100)]),
        ("% sym unweighted\n  1   2\n 10\t2 # remark\n", [(1, 2), (10, 2)]),
        ("paper,cites\n1,2\n", [(1, 2)]),
        ("id,dst,src\n0,1,2\n", [(2, 1)]),
        (",0,1\n0,5,6\n1,6,7\n", [(5, 6), (6, 7)]),
        ("1 2 0,5\n2 3 1,5\n", [(1, 2), (2, 3)]),
        ("1,2\n2.0,3\n", [(1, 2), (2, 3)]),
        ("a b\nb c\n", [("a", "b"), ("b", "c")]),
        ('"New York" Oslo\nOslo "San José"\n', [("New York", "Oslo"), ("Oslo", "San José")]),
        ("New York,San José\nSan José,Las Vegas\n", [("New York", "San José"), ("San José", "Las Vegas")]),
        ("Doe, J\tRoe, K\nRoe, K\tPoe, E\n", [("Doe, J", "Roe, K"), ("Roe, K", "Poe, E")]),
        ("source,a\nsource,b\n", [("source", "a"), ("source", "b")]),
        ("from,to\nNA,null\nC#,NA\n", [("NA", "null"), ("C#", "NA")]),
        ("from,to\n# tags\n#a,#b\n#b,c\n", [("#a", "#b"), ("#b", "c")]),
    ],
)
def test_edge_lists(tables, text, expected):
    assert set(pairs(tables(text, None, directed=True))) == set(expected)


def test_a_header_of_unknown_words_is_told_from_the_ids(tables):
    dataset = tables(
        "person,friend\nann,bob\ncy,ann\n", "name,role\nann,x\nbob,y\ncy,x\n", label=-1, directed=True
    )
    assert set(pairs(dataset)) == {("ann", "bob"), ("cy", "ann")}
    assert dataset.data.y.tolist() == [0, 1, 0]
    assert len(tables("a,b\nc,d\n", None, header=False).node_ids) == 4
    assert len(tables("a,b\nc,d\n", None, header=True).node_ids) == 2


def test_ids_saved_as_floats_match(tables, tmp_path):
    np.savetxt(tmp_path / "floats.txt", [[10, 200], [200, 3]])
    dataset = tables(
        tmp_path / "floats.txt", "id,label\n3,1.0\n10,\n200,10.0\n", label="label", directed=True
    )
    assert set(pairs(dataset)) == {(10, 200), (200, 3)}
    assert dataset.class_names == ["1", "10"]


def test_nothing_is_dropped_silently(tables):
    dataset = tables("Title\n" + EDGES + "d,7,1\n# d,7,1\nd,new,1\nd,d,1\n")
    assert dataset.node_ids[-1] == "new"
    assert dataset.data.y[-1] == -1
    assert dataset.data.x[-1].tolist() == [0, 0, 0]
    for words in (
        "added as unlabelled nodes: 1 (new)",
        "repeated edges, merged: 1",
        "self-loops, kept: 1",
        "comment lines among the rows, skipped: 1",
        "rows above the table, skipped: 1",
        "not used (one can be the weight): weight",
    ):
        assert any(words in note for note in dataset.notes), words


def test_each_kind_of_column_is_recognised(tables):
    rng, rows = np.random.default_rng(0), range(60)
    dataset = tables(
        *column(
            age=rng.integers(18, 90, 60),
            views=[10**7, *rng.integers(1, 100, 59)],
            flag=rng.integers(0, 2, 60),
            gaps=["n/a", *rng.normal(size=59)],
            colour=["Red", "red", "blue"] * 20,
            rooms=["1", "2", "3+"] * 20,
            shop_id=[7, 7, 9, 9] * 15,
            user_id=rng.permutation(10**6)[:60],
            line=[row + 100 for row in rows],
            code=[f"x{row}" for row in rows],
            bio=[f"some words about {row}" for row in rows],
            born=["2024-01-02", "2024-01-03"] * 30,
            planet=["Earth"] * 60,
            secret=rng.normal(size=60),
            copy=["u", "v"] * 30,
            label=["u", "v"] * 30,
        ),
        ignore=["SECRET"],
    )
    assert set(dataset.notes) >= {
        "numeric features: age, views, flag, gaps",
        "category features: colour, rooms, shop_id",
        "left out, as ids: user_id, line, code",
        "left out, as free text: bio",
        "left out, as dates: born",
        "left out, as constant: planet",
        "left out, as asked: secret",
        "left out, as a copy of the label (set a column's type to keep it): copy",
        "empty numbers filled with the mean: gaps",
    }
    x = dataset.data.x
    assert x.shape == (60, 5 + 2 + 3 + 2)
    torch.testing.assert_close(x[:, :2].std(0, correction=0), torch.ones(2))
    assert x[1:, 1].std() > 0.1, "one outlier must not flatten the rest"
    assert x[:, 2].unique().tolist() == [0, 1]
    assert x[0, 3:5].tolist() == pytest.approx([0, 1])


@pytest.mark.parametrize(
    ("cells", "classes", "y"),
    [
        (["US", "EU", "", "n/a"], ["EU", "US"], [1, 0, -1, -1]),
        (["10", "9", "NA", "9.0"], ["9", "10"], [1, 0, -1, 0]),
        (["TRUE", "false", "True"], ["False", "True"], [1, 0, 1]),
        (["-1", "1"], ["-1", "1"], [0, 1]),
    ],
)
def test_labels(tables, cells, classes, y):
    dataset = tables(*column(kind=cells), label="kind")
    assert (dataset.class_names, dataset.data.y.tolist()) == (classes, y)


def test_a_split_column_is_the_split_and_no_feature(tables):
    dataset = tables(*column(label="ababab", Split=["train", "Train", "val", "test", "", "test"]))
    assert dataset.data.x is None
    assert [mask.nonzero().flatten().tolist() for mask in dataset.split()[:3]] == [[0, 1], [2], [3, 5]]
    without_val = tables(*column(label="ab" * 6, split=["train"] * 10 + ["test"] * 2))
    assert [mask.sum() for mask in without_val.split()[:3]] == [8, 2, 2]


def test_the_encoding_carries_over_to_a_newer_graph(tables):
    old = tables(weight="weight", directed=True)
    encoding = json.loads(json.dumps(old.encoding))
    again = read(
        old.origin["source"], TableOptions(**json.loads(json.dumps(old.origin["options"]))), encoding
    )
    assert torch.equal(again.data.x, old.data.x)
    assert torch.equal(again.data.y, old.data.y)

    new = tables(
        "weight,target,source\n3,q,p\n", "TEAM,extra,score,id\nBlue,1,1001,p\ngreen,2,,q\n", encoding
    )
    assert pairs(new) == {("p", "q"): 3}
    assert new.data.x.tolist() == [old.data.x[3].tolist(), [0, 0, 0]]
    assert (new.class_names, new.data.y.tolist()) == (["a", "b"], [-1, -1])
    labelled = tables(
        "source,target,weight\np,q,1\n", "id,score,team,label\np,1,red,b\nq,1,red,c\n", encoding
    )
    assert labelled.data.y.tolist() == [1, -1]
    with pytest.raises(DataError, match="no column 'score' that the model was trained on"):
        tables(nodes=NODES.replace("score", "mark"), encoding=encoding)
    with pytest.raises(DataError, match="nodes="):
        tables(nodes=None, encoding=encoding)


def test_an_encoding_of_version_1_stays_readable(tables):
    score = {"name": "score", "squash": 0.0, "shift": 1.5, "scale": 2.0, "fill": 0.0, "flag": True}
    encoding = {
        "version": 1,
        "features": 4,
        "classes": ["b", "a"],
        "directed": True,
        "columns": {"source": "source", "target": "target", "weight": None, "id": "id", "label": "label"},
        "plan": [{"name": "team", "categories": ["blue", "red"]}, score],
    }
    data = tables(encoding=encoding).data
    assert (data.x[1].tolist(), data.y.tolist(), data.num_edges) == ([1, 0, -2, 0], [0, 1, -1, 1], 4)
    with pytest.raises(DataError, match="newer sparsegnn"):
        tables(encoding=encoding | {"version": 3})


def test_feature_files(tables, tmp_path):
    (tmp_path / "lists.json").write_text('{"007": [2, 0], "d": [], "7": [1], "other": [0]}')
    x = tables(features=tmp_path / "lists.json").data.x
    assert x[:, 3:].tolist() == [[0, 1, 0], [0, 0, 0], [1, 0, 1], [0, 0, 0]]

    np.save(tmp_path / "x.npy", matrix := np.arange(8, dtype=np.float16).reshape(4, 2))
    dataset = tables(features=tmp_path / "x.npy")
    assert (dataset.mapped, dataset.data.x.tolist()) == (True, matrix.tolist())
    numbered = load(tables("3,1\n", None).origin["source"], features=tmp_path / "x.npy", directed=True)
    assert (numbered.num_nodes, numbered.edge_index.tolist()) == (4, [[3], [1]])
    with pytest.raises(DataError, match="no rows for the 1 edge ends"):
        tables(EDGES + "d,new,1\n", features=tmp_path / "x.npy")
    with pytest.raises(DataError, match="must name the rows"):
        tables("3,4\n", None, features=tmp_path / "x.npy")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"nodes": NODES + "\n# note\n7,1,red,a\n"}, "row 8, column 'id': '7' is also the id in row 2"),
        (
            {"edges": "Title\n\n" + EDGES + " \nd,7,inf\n", "weight": -1},
            "row 9, .*'inf' is not a finite weight",
        ),
        ({"edges": EDGES + "d,7,\n", "weight": -1}, "row 6, column 'weight'"),
        ({"edges": EDGES + "d,7,1e39\n", "weight": -1}, "row 6, column 'weight'"),
        ({"edges": EDGES + "d,,1\n"}, "row 6, column 'target': '' is empty"),
        ({"edges": EDGES + "d,7\n"}, "row 6 has 2 cells, but most rows have 3"),
        ({"edges": "1 2\n\n2 3\n3\n4 5\n"}, "row 4 has 1 cell,"),
        ({"edges": "1 2 3\n2 3\n4 5\n"}, "row 1 has 3 cells"),
        ({"edges": "1,2\n2,3\n3,NaN\n"}, "row 3, .*missing value"),
        ({"edges": "from,to\n1,2\n2,3\n4,5\nfrom,to\n5,6\n"}, "row 5, .*repeats the header"),
        ({"edges": "u,v\n1,2\n#REF!,3\n"}, "row 3, .*spreadsheet's error"),
        ({"edges": "u,v\n1.23457E+17,2\n"}, "rounded by a spreadsheet"),
        ({"edges": "a,b\nc,d\n", "nodes": None}, "header=True or header=False"),
        ({"edges": "1\n2\n"}, "one column"),
        ({"edges": "1," * (10**5 + 2)}, "100,000 columns"),
        ({"edges": ""}, "no rows"),
        ({"edges": "source,target\n"}, "no rows"),
        ({"edges": "from,to\n東京都,大阪府\n".encode("shift_jis")}, "not utf-8 text .* encoding="),
        ({"edges": b"PK\x03\x04" + bytes(40)}, "in zip format"),
        ({"edges": "1" * (9 << 20)}, "limit of 4 MiB"),
        (
            {"source": "to", "target": "target"},
            "no column 'to' for source=...; it has source, target, weight",
        ),
        ({"source": 1, "target": 1}, "both the column 'target'"),
        ({"label": 9}, "no column 9 for label="),
        ({"label": "id"}, "both id and label"),
        ({"label": "label", "nodes": None}, "nodes="),
        ({"nodes": NODES + "Total,1004,,\n"}, "row 6, .*totals"),
        (
            {"nodes": NODES.replace("4,", "about 4,")},
            "row 4, column 'score': 'about 4' is not a finite number",
        ),
        ({"nodes": NODES.replace(",b\n", ',"b\n')}, "quote in row 2 is never closed"),
        ({"nodes": 'id,n\n7,"1,001"\nZoë,2\n007,3\nd,4\n'}, "row 2, .*'1,001' can be read in two ways"),
        (
            {"nodes": "id,name\n1,7\n2,Zoë\n3,007\n4,d\n"},
            "4 of the 4 .* column 'name' would match: give id='name'",
        ),
        ({"nodes": "id,label\np,a\nq,a\nd,b\n"}, "3 of the 4 .* nor in any other"),
        ({"edges": "0,1\n1,2\n", "nodes": "id,new_id\n1,0\n2,1\n3,2\n"}, "give id='new_id'"),
        (dict(zip(("edges", "nodes"), column(price=np.arange(99) / 7), strict=True), label=1), "not classes"),
    ],
)
def test_errors_name_the_cause_in_one_line(tables, arguments, words):
    with pytest.raises(DataError, match=words) as caught:
        tables(**arguments)
    assert "\n" not in str(caught.value) and "--" not in str(caught.value)


def test_the_decimal_option_settles_an_ambiguous_number(tables):
    for decimal, weight in ((",", 1.5), (".", 1500)):
        assert pairs(tables("from;to;w\n1;2;1,500\n", None, weight="w", decimal=decimal))[1, 2] == weight


@pytest.mark.parametrize("separator", [",", " "])
def test_rows_keep_their_numbers_and_ids_across_blocks(tables, monkeypatch, separator):
    monkeypatch.setattr(text_reader, "BLOCK", 256)
    lines = [f"{i},{i + 1},1" if i % 7 else ["", "# note"][i % 2] for i in range(500)] + ["499,last,1"]
    text = "\n".join(lines).replace(",", separator)
    expected = {tuple(line.split(",")[:2]) for line in lines if "," in line}
    assert set(pairs(tables(text, None, directed=True))) == expected
    with pytest.raises(DataError, match="row 502,"):
        tables(text + "\n1,2,nan\n".replace(",", separator), None, weight=2)


def test_a_quoted_line_break_may_cross_blocks(tables, monkeypatch):
    monkeypatch.setattr(text_reader, "BLOCK", 256)
    text = "from,to\n" + "".join(f'{i},"a\n{i}\n,b"\n' for i in range(200))
    assert set(pairs(tables(text, None, directed=True))) == {(str(i), f"a\n{i}\n,b") for i in range(200)}
