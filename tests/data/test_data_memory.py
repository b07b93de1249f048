"""Sources in memory, and what a `Data` from `load` remembers."""

import copy
import io
import json
import pickle

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import torch_geometric.transforms as T
from table_cases import chain_frames, features, labels, links, parts, reader
from torch_geometric.data import Batch, Data
from torch_geometric.data.data import DataEdgeAttr, DataTensorAttr
from torch_geometric.data.storage import GlobalStorage

from sparsegnn.data import DataError, DataLoader, NeighborLoader, TableOptions, load, read
from sparsegnn.data.summary import describe

EDGES = pd.DataFrame({"source": list("abc"), "target": list("bcd")})
NODES = pd.DataFrame({"id": list("dcba"), "flag": [1, 0, 0, 1], "label": ["y", None, "y", "x"]})
LABELS = {"a": "x", "b": "y", "c": None, "d": "y"}


@pytest.fixture
def tables(tmp_path):
    return reader(tmp_path)


@pytest.mark.parametrize(
    "nodes",
    [
        NODES,
        NODES.set_index("id"),
        NODES.set_index("id").rename_axis(None),
        NODES.set_index("id").rename_axis("person"),
        NODES.set_axis([7, 3, 9, 1]),
        NODES.astype({"label": "category", "flag": "Int8", "id": object}),
        [NODES[["id", "flag"]], NODES.set_index("id").label.dropna()],
    ],
)
def test_data_frames(tables, nodes):
    before = copy.deepcopy(nodes)
    dataset = tables(EDGES, nodes)
    assert (labels(dataset), dataset.data.x.flatten().tolist()) == (LABELS, [1, 0, 0, 1])
    assert (dataset.kind, dataset.origin, dataset.files) == ("frame", None, [])
    assert dataset.edge_statistics.flatten().tolist() == [1, 2, 2, 1]
    dataset.data.x.zero_()
    assert repr(nodes) == repr(before)


def test_a_frame_and_its_file_give_the_same_graph(tables):
    edges, nodes = chain_frames(
        age=[31, None, 45, 28],
        paid=[True, False, True, True],
        mixed=[1, "two", 1, "two"],
        seen=pd.date_range("2024-01-01", periods=4),
        month=pd.period_range("2024-01", periods=4, freq="M"),
        vector=[[0.5, 1], [2, 3], [1, 1], [0, 4]],
        label=[0, 1, np.nan, 1],
    )
    frame = tables(edges, nodes)
    file = tables(edges.to_csv(index=False), nodes.to_csv(index=False))
    assert (
        frame.data.x.equal(file.data.x) and labels(frame) == labels(file) and frame.class_names == ["0", "1"]
    )
    mixed = tables(edges.to_csv(index=False), nodes)
    assert (mixed.origin, len(mixed.files), mixed.kind) == (None, 1, "tables")


def test_a_categorical_column_is_categories(tables):
    dataset = tables(*chain_frames(band=pd.cut([1, 2, 9], 2), shop=pd.Categorical([10, 20, 10])))
    assert dataset.data.x.tolist() == [[1, 0, 1, 0], [1, 0, 0, 1], [0, 1, 1, 0]]


def test_an_index_of_numbers_is_the_id_only_if_it_matches(tables):
    edges = pd.DataFrame([[10, 30], [30, 20]])
    by_index = pd.DataFrame({"age": [10, 50, 60], "label": list("xyz")}, [30, 20, 10])
    assert labels(tables(edges, by_index)) == {30: "x", 20: "y", 10: "z"}
    filtered = pd.DataFrame({"user": [30, 20, 10], "label": list("xyz")}, [10, 11, 20])
    assert (
        labels(dataset := tables(edges, filtered)) == {30: "x", 20: "y", 10: "z"} and dataset.data.x is None
    )


def test_a_networkx_graph():
    graph = nx.karate_club_graph()
    graph.add_node("alone", club="Officer", id=7)
    before = copy.deepcopy(graph)
    dataset = read(graph, TableOptions(label="club", weight="weight"))
    assert labels(dataset) == {str(node): club for node, club in graph.nodes(data="club")}
    weights = torch.zeros(35, 35).index_put(tuple(dataset.data.edge_index), dataset.data.edge_weight)
    np.testing.assert_array_equal(weights, nx.to_numpy_array(graph))
    assert (dataset.kind, dataset.origin) == ("networkx", None) and nx.utils.graphs_equal(graph, before)
    assert links(read(graph, TableOptions(directed=True))) == links(dataset)


def test_a_directed_networkx_graph_is_one_way_when_asked():
    graph = nx.DiGraph([((0, 0), (0, 1))])
    assert links(read(graph, TableOptions(directed=True))) == {("(0, 0)", "(0, 1)")}
    assert len(links(read(graph))) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"label": LABELS},
        {"label": pd.Series(LABELS).iloc[::-1].dropna()},
        {"label": list(LABELS.values())},
        {"label": pd.Series(list(LABELS.values()))},
        {"label": np.array(["x", "y", "", "y"])},
        {"nodes": NODES},
        {"nodes": NODES, "label": NODES.label},
    ],
)
def test_labels_beside_a_networkx_graph(options):
    dataset = read(nx.path_graph("abcd"), TableOptions(**options))
    assert labels(dataset) == LABELS and list(dataset.node_ids) == list("abcd")
    assert features(dataset) == ["flag"] * ("nodes" in options)


@pytest.mark.parametrize("layout", [scipy.sparse.csr_matrix, scipy.sparse.coo_array, scipy.sparse.lil_array])
def test_a_scipy_matrix_with_labels_and_features(layout):
    matrix = layout(np.array([[0, 2, 0], [0, 0, 0], [0, 0, 0]]))
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    for given in x, scipy.sparse.csr_array(x), torch.from_numpy(x):
        dataset = read(matrix, TableOptions(label=torch.tensor([1, 0, 1]), features=given, directed=True))
        assert (dataset.data.x.tolist(), dataset.data.y.tolist()) == (x.tolist(), [1, 0, 1])
        assert (links(dataset), dataset.data.edge_weight.tolist(), dataset.kind) == ({(0, 1)}, [2], "sparse")
        dataset.data.x.zero_()
    assert x.sum() == 15 and matrix.sum() == 2
    assert labels(read(matrix, TableOptions(label={2: "x", 0: "y"}))) == {0: "y", 1: None, 2: "x"}
    named = read(matrix, TableOptions(nodes=pd.DataFrame({"label": list("xyx")}, list("pqr")), directed=True))
    assert (labels(named), links(named)) == ({"p": "x", "q": "y", "r": "x"}, {("p", "q")})
    for nodes in {"id": [2, 0, 1], "label": list("zxy")}, {"age": [1, 1, 5], "label": list("xyz")}:
        assert labels(read(matrix, TableOptions(nodes=pd.DataFrame(nodes)))) == dict(enumerate("xyz"))


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (np.eye(3), {}, "expected a path, a DataFrame, .* got ndarray"),
        (EDGES, {"nodes": {"id": [1]}}, "a path or a DataFrame, not a dict"),
        (EDGES[:0], {}, "no rows"),
        (EDGES.assign(target=["b", None, "d"]), {}, "row 2, column 'target': '' is empty"),
        (EDGES, {"nodes": NODES, "features": np.eye(3)}, "3 rows, but the graph has 4 nodes"),
        (EDGES, {"nodes": NODES, "features": NODES}, "with nodes="),
        (EDGES, {"nodes": NODES.assign(label=[["x"], ["x", "y"]] * 2), "label": "label"}, "holds lists"),
        (nx.path_graph(3), {"label": [0, 1]}, "2 labels for the 3 rows"),
        (nx.path_graph(3), {"source": "from"}, "does not apply"),
        (nx.path_graph([1, "1"]), {}, "two nodes .* have the id '1'"),
        (scipy.sparse.coo_array(([1], ([0], [1])), (10**9, 10**9)), {"label": {0: "x"}}, "nodes per edge"),
        (nx.empty_graph(3), {}, "no edges"),
        (scipy.sparse.eye_array(3), {"label": np.eye(3)}, "a label for each node"),
    ],
)
def test_bad_objects(source, options, words):
    with pytest.raises(DataError, match=words):
        read(source, TableOptions(**options))


def test_options_are_updated_and_survive_json(tmp_path):
    old = TableOptions(
        nodes=["a.csv", "b.csv"], label="k", types={0: "number"}, unlabelled="", split=2, header=True
    )
    again = TableOptions(**json.loads(json.dumps(old.as_json())))
    assert again.updated(TableOptions(nodes=old.nodes)) == old
    new = old.updated(TableOptions(nodes=NODES, header=False, bipartite=False))
    assert new.nodes is NODES and (new.label, new.header, new.bipartite, new.split) == (
        "k",
        False,
        False,
        (2,),
    )


def people(seed=0, rows=120):
    rng = np.random.default_rng(seed)
    columns = {
        "age": rng.normal(40, 9, rows),
        "city": rng.choice(list("pqr"), rows),
        "hint": np.arange(rows) % 3,
    }
    return chain_frames(
        **columns, label=np.array(["ant", "bee", "cow"])[(columns["hint"] + (np.arange(rows) == 1)) % 3]
    )


def through_torch_save(data):
    torch.save(data, file := io.BytesIO())
    with torch.serialization.safe_globals([Data, DataEdgeAttr, DataTensorAttr, GlobalStorage]):
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "handle",
    [
        lambda data: data,
        lambda data: data.clone(),
        lambda data: data.to("cpu").contiguous(),
        lambda data: pickle.loads(pickle.dumps(data)),
        lambda data: load(data),
        through_torch_save,
    ],
)
def test_loaded_data_carries_its_names(handle):
    edges, nodes = people()
    direct = read(edges, TableOptions(nodes=nodes))
    dataset = read(handle(load(edges, nodes=nodes)))
    for name in "kind", "class_names", "encoding", "notes", "warnings", "files":
        assert getattr(dataset, name) == getattr(direct, name), name
    assert labels(dataset) == labels(direct) and dataset.edge_statistics.equal(direct.edge_statistics)
    assert (
        dataset.split().train.equal(direct.split().train)
        and describe(dataset)["warnings"] == direct.warnings != []
    )


def test_loaded_data_is_an_ordinary_data_object():
    edges, nodes = people()
    data = load(edges, nodes=nodes)
    assert type(data) is Data
    assert set(data.keys()) == {"x", "y", "edge_index", "num_nodes", "train_mask", "val_mask", "test_mask"}
    assert next(iter(DataLoader([data, data], batch_size=2))).num_nodes == 240
    assert read(Batch.from_data_list([data, data])).kind == "data"
    batch = next(iter(NeighborLoader(data, [2], batch_size=8, input_nodes=data.test_mask)))
    assert batch.x.equal(data.x[batch.n_id]) and read(batch).node_ids.tolist() == list(range(batch.num_nodes))


def test_loaded_bundled_graphs_and_own_splits():
    cora = read(data := load("cora", seed=3))
    assert (cora.kind, cora.node_ids[0], cora.origin) == ("bundled", 31336, None)
    assert cora.split(1).train.equal(data.train_mask)
    edges, nodes = chain_frames(label=["x", "y", None], split=["train", "val", "test"])
    assert parts(read(load(edges, nodes=nodes))) == "rvt"


@pytest.mark.parametrize("newer", [lambda nodes: nodes[::-1], lambda nodes: nodes[nodes.label != "ant"][:25]])
def test_loaded_data_is_read_in_the_saved_encoding(newer):
    edges, nodes = people()
    trained = read(edges, TableOptions(nodes=nodes))
    data = load(edges, nodes=newer(nodes))
    before = data.clone()
    dataset = read(data, None, json.loads(json.dumps(trained.encoding)))
    rows = len(newer(nodes))
    places = pd.Index(trained.node_ids).get_indexer(dataset.node_ids[:rows])
    assert dataset.data.x[:rows].equal(trained.data.x[places]) and dataset.data.y[:rows].equal(
        trained.data.y[places]
    )
    assert dataset.class_names == trained.class_names
    assert data.x.equal(before.x) and data.y.equal(before.y)


def test_index_features_follow_the_saved_encoding_too(tmp_path):
    (tmp_path / "old.json").write_text('{"a": [2], "b": [0], "c": [], "d": []}')
    (tmp_path / "new.json").write_text('{"a": [1], "b": [0], "c": [], "d": []}')
    saved = read(EDGES, TableOptions(nodes=NODES, features=tmp_path / "old.json")).encoding
    newer = read(load(EDGES, nodes=NODES[::-1], features=tmp_path / "new.json"), None, saved)
    assert newer.data.x[:2].tolist() == [[1, 0, 1, 0], [0, 1, 0, 0]]


def test_what_still_holds_after_a_change_is_kept():
    edges, nodes = people()
    data = load(edges, nodes=nodes)
    looped = read(T.Compose([T.AddSelfLoops(), T.NormalizeFeatures()])(data))
    assert (
        labels(looped) == labels(read(data))
        and looped.edge_statistics is None
        and "plan" not in looped.encoding
    )
    hidden = data.clone()
    hidden.y[hidden.test_mask] = -1
    assert read(hidden).class_names == ["ant", "bee", "cow"]
    hidden.y = 2 - data.y
    assert read(hidden).class_names == ["0", "1", "2"] and read(hidden).node_ids[0] == "n0"
    for chosen in torch.arange(50), torch.arange(120).roll(1):
        picked = read(data.subgraph(chosen))
        assert (picked.kind, picked.node_ids[0], picked.edge_statistics) == ("data", 0, None)


def test_a_change_that_hides_the_encoding_is_an_error():
    edges, nodes = people()
    saved = read(edges, TableOptions(nodes=nodes)).encoding
    reordered = load(edges, nodes=nodes[::-1])
    reordered.x[0, 0] += 1
    with pytest.raises(DataError, match="x of DataFrame has changed since it was loaded"):
        read(reordered, None, saved)
    fewer = load(edges, nodes=nodes[nodes.label != "ant"])
    fewer.y = fewer.y.flip(0)
    with pytest.raises(DataError, match="y of DataFrame has changed"):
        read(fewer, None, saved)
    with pytest.raises(DataError, match="load DataFrame with directed=True"):
        read(load(edges, nodes=nodes), None, saved | {"directed": True})

    normalised = read(T.NormalizeFeatures()(load(edges, nodes=nodes)))
    same = read(T.NormalizeFeatures()(load(edges, nodes=nodes)), None, normalised.encoding)
    assert same.data.x.equal(normalised.data.x)
    for other in load(edges, nodes=nodes), T.NormalizeFeatures()(load(edges, nodes=people(1)[1])), edges:
        with pytest.raises(DataError, match="changed after loading"):
            read(other, None, normalised.encoding)


@pytest.mark.parametrize("given", [list, np.array, pd.Series])
@pytest.mark.parametrize("form", [lambda graph: graph, nx.to_pandas_edgelist])
def test_labels_in_a_row_fit_nodes_that_are_numbered_from_one(given, form):
    dataset = read(form(nx.path_graph([1, 2, 3, 4])), TableOptions(label=given(list("wxyz"))))
    assert labels(dataset) == dict(enumerate("wxyz", 1))


def test_a_reordered_column_of_the_node_table_goes_with_its_rows():
    nodes = pd.DataFrame({"id": [1, 2, 3, 4], "kind": list("wxyz")})
    options = TableOptions(nodes=nodes[["id"]], label=nodes.kind[::-1])
    assert labels(read(nx.to_pandas_edgelist(nx.path_graph(nodes.id)), options)) == dict(enumerate("wxyz", 1))


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (nx.to_pandas_edgelist(nx.path_graph([0, 2, 4, 6])), {"label": list("wxyz")}, "a Series by id"),
        (
            scipy.sparse.eye_array(3),
            {"label": pd.Series(list("xyz"), [0, 2, 3])},
            "id 3 is none of the 3 rows",
        ),
        (
            nx.to_pandas_edgelist(nx.path_graph(3)),
            {"label": {2: "x", 0: "y", 1: "x"}, "features": np.eye(3)},
            "sort the labels by id",
        ),
    ],
)
def test_labels_that_could_land_on_other_nodes_stop(source, options, words):
    with pytest.raises(DataError, match=words):
        read(source, TableOptions(**options))


def test_values_in_the_place_of_a_column_are_refused():
    with pytest.raises(DataError, match="each take a column's name or position"):
        TableOptions(weight=np.ones(3))
