"""`fit`, `load` and `predict` on objects in memory, with the user's own ids and class names."""

import networkx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from training_graphs import communities

import sparsegnn
from sparsegnn.train import ResultWarning, TrainError, plots, recipes

NAMES = np.array(["red", "green", "blue"])


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(plots, "save", lambda *_: None)
    monkeypatch.setattr(recipes, "AUTO", recipes.AUTO[:2])


@pytest.fixture
def frames():
    data = communities(features=3)
    ids = np.array([f"{NAMES[node % 2]}-{node * 7}" for node in range(150)])
    edges = pd.DataFrame(ids[data.edge_index.T], columns=["source", "target"])
    nodes = pd.DataFrame(data.x.numpy(), columns=["age", "height", "income"])
    return edges, nodes.assign(id=ids, city=np.resize(list("abcd"), 150), team=NAMES[data.y])


def test_frames_a_networkx_graph_and_files_give_the_same_result(frames, tmp_path):
    edges, nodes = frames
    graph = networkx.DiGraph()
    graph.add_nodes_from(nodes.set_index("id").to_dict("index").items())
    graph.add_edges_from(edges.to_numpy())
    edges.to_parquet(tmp_path / "edges.parquet")
    nodes.to_parquet(tmp_path / "nodes.parquet")
    result = sparsegnn.fit(edges, nodes=nodes, label="team", epochs=5)
    assert result.settings.model == "auto" and list(result.predictions.id) == list(nodes.id)
    assert list(result.predictions.label) == list(nodes.team)
    assert isinstance(result.embeddings, np.ndarray) and result.embeddings.shape == (150, 64)
    for other in (
        sparsegnn.fit(graph, label="team", epochs=5),
        sparsegnn.fit(tmp_path / "edges.parquet", nodes=tmp_path / "nodes.parquet", label="team", epochs=5),
    ):
        pd.testing.assert_frame_equal(other.predictions, result.predictions, atol=1e-4)


def test_a_scipy_matrix_with_arrays():
    data = communities()
    matrix = scipy.sparse.coo_array((np.ones(data.num_edges), data.edge_index.numpy()), shape=(150, 150))
    result = sparsegnn.fit(matrix, "gcn", features=data.x.numpy(), label=NAMES[data.y], epochs=40)
    assert (result.predictions.prediction == NAMES[data.y]).mean() > 0.9
    pd.testing.assert_frame_equal(
        result.predict(matrix, features=data.x.numpy()).filter(like="p_"),
        result.predictions.filter(like="p_"),
    )


@pytest.mark.parametrize("model", ["gcn", "auto"])
def test_rows_in_another_order_give_the_same_answers_by_every_route(frames, tmp_path, model):
    edges, nodes = frames
    result = sparsegnn.fit(sparsegnn.load(edges, nodes=nodes, label="team"), model, epochs=8, out=tmp_path)
    expected = result.predictions.set_index("id").drop(columns="split")
    assert set(expected.label) == set(NAMES)
    edges, nodes = edges[::-1], nodes.sample(frac=1, random_state=0)
    for table in (
        result.predict(edges, nodes=nodes),
        result.predict(sparsegnn.load(edges, nodes=nodes, label="team")),
        sparsegnn.predict(tmp_path, edges, nodes=nodes),
        sparsegnn.predict(tmp_path, sparsegnn.load(edges, nodes=nodes, label="team")),
    ):
        pd.testing.assert_frame_equal(table.set_index("id").loc[expected.index], expected, atol=2e-4)


def test_predicting_leaves_the_result_as_it_was(frames):
    edges, nodes = frames
    result = sparsegnn.fit(edges, "gcn", nodes=nodes, label="team", epochs=3, learn_edges=True)
    assert len(result.predict(edges[:50], nodes=nodes.drop(columns="team"))) == 150
    data = result.dataset.data
    torch.testing.assert_close(result.model(data.x, data.edge_index), result.logits)
    pd.testing.assert_frame_equal(result.predict(), result.predictions)


def test_drift_is_a_warning_that_names_the_column(frames):
    edges, nodes = frames
    result = sparsegnn.fit(edges, nodes=nodes, label="team", epochs=2)
    with pytest.warns(ResultWarning, match="income"):
        table = result.predict(edges, nodes=nodes.assign(income=nodes.income * 100))
    assert len(table.attrs["warnings"]) == 1


def test_test_rows_without_labels_are_predicted_and_not_scored(frames, tmp_path):
    edges, nodes = frames
    part = np.resize(["train", "train", "valid", "test"], 150)
    hidden = nodes.assign(part=part, team=nodes.team.where(part != "test"))
    result = sparsegnn.fit(edges, nodes=hidden, label="team", split="part", epochs=8, out=tmp_path)
    test = result.predictions.split == "test"
    assert (
        list(test) == list(part == "test")
        and (result.predictions.prediction == nodes.team)[test].mean() > 0.9
    )
    assert result.summary()["test"] is None and result.scored_on == "validation"


def test_a_misspelt_or_misplaced_option_is_named(frames):
    edges, nodes = frames
    result = sparsegnn.fit(edges, "gcn", nodes=nodes, label="team", epochs=1)
    with pytest.raises(TrainError, match=r"unknown option 'node'.*nodes, label"):
        result.predict(edges, node=nodes)
    with pytest.raises(TrainError, match="label does not apply"):
        sparsegnn.fit(result.dataset, label="city")
