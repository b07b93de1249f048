"""Reading with a saved encoding: drift, and encodings of version 1."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from table_cases import LABELS, PATH, chain, chain_frames, labels, links, parts, reader
from torch_geometric.data import Data

from sparsegnn.data import TableOptions, load, read


@pytest.fixture
def tables(tmp_path):
    return reader(tmp_path)


def sample(seed, rows=300):
    rng = np.random.default_rng(seed)
    return {
        "age": rng.integers(18, 90, rows),
        "balance": rng.normal(size=rows),
        "views": rng.pareto(1, rows),
        "refunds": rng.poisson(3, rows) * (rng.random(rows) < 0.25),
        "gaps": np.where(rng.random(rows) < 0.6, np.nan, rng.normal(5, size=rows)),
        "paid": rng.integers(0, 2, rows),
        "city": np.char.add("c", (rng.zipf(1.5, rows) % 60).astype(str)),
    }


@pytest.fixture(scope="module")
def saved():
    edges, nodes = chain_frames(**sample(0))
    return json.loads(json.dumps(read(edges, TableOptions(nodes=nodes)).encoding))


@pytest.mark.parametrize("name", ["age", "balance", "views", "refunds", "gaps", "paid"])
@pytest.mark.parametrize("factor", [100, 0.01])
def test_a_column_in_other_units_is_named(tables, saved, name, factor):
    columns = sample(1)
    edges, nodes = chain_frames(**columns | {name: columns[name] * factor})
    for dataset in tables(edges, nodes, saved), read(load(edges, nodes=nodes), None, saved):
        assert len(dataset.warnings) == 1 and dataset.warnings[0].endswith(f"units and meaning: {name}")


def test_a_few_rows_show_a_large_drift(tables, saved):
    columns = sample(1, rows=4)
    assert tables(*chain(**columns | {"age": columns["age"] * 100}), saved).warnings[0].endswith(": age")


def test_new_categories_and_an_emptied_column_are_named(tables, saved):
    columns = sample(1)
    renamed = tables(*chain(**columns | {"city": np.char.add("town ", columns["city"])}), saved)
    assert renamed.warnings == ["most categories were not seen in training, and count as empty: city"]
    assert tables(*chain(**columns | {"age": [None] * 300}), saved).warnings[0].endswith(": age")


@pytest.mark.parametrize("rows", [2, 5, 40, 1000])
def test_a_fresh_sample_raises_no_alarm(tables, saved, rows):
    assert [tables(*chain_frames(**sample(seed, rows)), saved).warnings for seed in range(1, 9)] == [[]] * 8


def test_unnamed_features_drift_by_number():
    def graph(seed):
        x = torch.randn(400, 300, generator=torch.Generator().manual_seed(seed))
        return Data(x=x * (x > torch.linspace(-4, 3, 300)), edge_index=torch.tensor([[0], [1]]))

    saved = read(graph(0)).encoding
    assert len(json.dumps(saved)) < 40 * 300 and read(graph(1), None, saved).warnings == []
    newer = graph(1)
    newer.x[:, [3, 200]] *= 100
    assert read(newer, None, saved).warnings[0].endswith(": feature 3, feature 200")


def version_1(classes, plan=(), source="source", target="target", id="id", label="label"):
    width = sum(len(step.get("categories", "1")) for step in plan)
    columns = {"source": source, "target": target, "weight": None, "id": id, "label": label}
    return {
        "version": 1,
        "features": width,
        "classes": classes,
        "columns": columns,
        "plan": list(plan),
        "directed": True,
    }


def number(name):
    return {"name": name, "squash": 0.0, "shift": 0.0, "scale": 1.0, "fill": 0.0, "flag": False}


@pytest.mark.parametrize(
    "cells", [["Yes", "no", "unknown", "yes"], ["-1", "0", "1", "2"], ["EU", "NA", "a;b", "b;a"]]
)
def test_version_1_keeps_its_classes(tables, cells):
    dataset = tables(*chain(label=cells), version_1(cells))
    assert (dataset.class_names, dataset.data.y.tolist()) == (cells, [0, 1, 2, 3])


def test_version_1_keeps_columns_that_would_now_be_a_split_a_leak_or_a_vector(tables):
    plan = [
        {"name": "split", "categories": ["train", "valid"]},
        number("code"),
        {"name": "v", "categories": ["0,1,0"]},
    ]
    text = chain(
        label=list("xy" * 20), split=["train", "valid"] * 20, code=[0, 1] * 20, v=["0,1,0", "1,0,0"] * 20
    )
    dataset = tables(*text, version_1(["x", "y"], plan))
    assert (dataset.data.x[:2].tolist(), dataset.splits, dataset.warnings) == (
        [[1, 0, 0, 1], [0, 1, 1, 0]],
        None,
        [],
    )
    assert (
        parts(tables(*chain(label=list("xyx"), set=["train", "val", "test"]), version_1(["x", "y"]))) == "rvt"
    )
    assert "code" in tables(*chain(code=[100, 200]), version_1(["x"], [number("code")])).warnings[0]


def test_version_1_keeps_its_nodes(tables):
    dataset = tables(PATH + "#1 Pizza,a\nA,d\n", LABELS + "#1 Pizza,x\n", version_1(["x", "y"]))
    assert list(dataset.node_ids) == list("abcdA")
    numbered = tables(
        "user_id,item_id\n1,1\n2,1\n",
        "id,label\n1,1 #1\n2,2\n",
        version_1(["1", "2"], (), "user_id", "item_id"),
    )
    assert (labels(numbered), links(numbered)) == ({1: "1", 2: "2"}, {(1, 1), (2, 1)})
    matrix = tables("0,1,1\n1,0,0\n1,0,0\n", "id,label\n0,x\n1,y\n", version_1(["x", "y"], (), "0", "1"))
    assert links(matrix) == {(0, 1), (1, 0)}


def test_version_1_keeps_its_reading_of_parquet_and_arrays(tables, tmp_path):
    nodes = pd.DataFrame(
        {"rank": [2, 1], "v": [[5, 6], [7, 8]], "label": ["x", "y"]}, pd.RangeIndex(1, 3, name="id")
    )
    nodes.to_parquet(tmp_path / "nodes.parquet")
    saved = version_1(["x", "y"], [number("v[1]")], id="rank")
    dataset = tables("source,target\n1,2\n", tmp_path / "nodes.parquet", saved, label=3)
    assert (labels(dataset), dataset.data.x.tolist()) == ({2: "x", 1: "y"}, [[6], [8]])
    np.savez(tmp_path / "a.npz", edges=[[0, 1]], y=[0, 1], node_feat=np.eye(2), train_idx=[0], test_idx=[1])
    arrays = read(
        tmp_path / "a.npz", None, {"version": 1, "features": 0, "classes": ["0", "1"], "directed": False}
    )
    assert (arrays.data.x, arrays.splits) == (None, None)


def test_a_model_of_bare_tensors_takes_loaded_data_as_bare_tensors():
    edges, nodes = chain_frames(age=[1, 2], label=["x", "y"])
    data = load(edges, nodes=nodes)
    dataset = read(data, None, {"version": 1, "features": 1, "classes": ["0", "1"]})
    assert labels(dataset) == {0: "0", 1: "1"} and dataset.data.x.equal(data.x)
