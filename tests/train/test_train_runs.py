"""Saved runs: their files, `predict`, and resuming."""

import hashlib
import json

import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from torch_geometric.data import Data
from training_graphs import communities, figures, interrupt_at, tables

from sparsegnn.data import DataError, read
from sparsegnn.train import Interrupted, TrainError, fit, job, plots, predict
from sparsegnn.train.folder import atomic
from sparsegnn.train.plots import tsne


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    """They take most of the time of a save. The command line's tests draw them."""
    monkeypatch.setattr(plots, "save", lambda *_: None)


@pytest.mark.parametrize(
    ("features", "options"), [(8, {}), (0, {}), (8, {"learn_edges": True}), (8, {"batch_size": 40})]
)
def test_predict_reproduces_the_run_and_follows_ids_in_a_reordered_table(tmp_path, features, options):
    data = communities(features=features)
    result = fit(read(*tables(tmp_path / "old", data)), "gcn", epochs=15, out=tmp_path / "run", **options)
    table = predict(tmp_path / "run")
    saved = pd.read_csv(tmp_path / "run" / "predictions.csv")
    assert table.to_csv() == saved.to_csv()
    assert list(saved.id[:2]) == ["n0", "n7"]
    assert saved.label.isna().sum() == saved.split.isna().sum() == 15
    assert (saved.prediction == saved.label)[saved.split == "test"].mean() == pytest.approx(result.test)

    moved = predict(tmp_path / "run", *tables(tmp_path / "new", data, order=range(149, -1, -1)))
    assert "split" not in moved
    assert list(moved.id) == list(table.id[::-1])
    assert list(moved.confidence) == pytest.approx(list(table.confidence[::-1]), abs=2e-4)


@pytest.mark.parametrize(("features", "learn_edges"), [(8, False), (0, False), (8, True)])
def test_predict_labels_the_new_nodes_of_a_grown_graph(tmp_path, features, learn_edges):
    grown = communities(features=features)
    old = read(*tables(tmp_path / "old", grown.subgraph(torch.arange(120))))
    fit(old, "gcn", epochs=60, learn_edges=learn_edges, out=tmp_path / "run")
    table = predict(tmp_path / "run", *tables(tmp_path / "new", grown))
    truth = [("red", "green", "blue")[label] for label in grown.y[120:]]
    assert (table.prediction[120:] == truth).mean() > 0.85


def test_predict_refuses_a_graph_that_the_model_cannot_read(tmp_path):
    data = communities(features=0)
    fit(read(*tables(tmp_path / "old", data)), "gcn", epochs=1, out=tmp_path / "ids")
    with pytest.raises(TrainError, match=r"150 of the 150 ids .* are new"):
        predict(tmp_path / "ids", *tables(tmp_path / "new", data, ids=[f"x{node}" for node in range(150)]))
    fit(communities(), epochs=1, out=tmp_path / "memory")
    with pytest.raises((TrainError, DataError), match="has 5 features"):
        predict(tmp_path / "memory", communities(features=5))
    with pytest.raises(TrainError, match="name the graph"):
        predict(tmp_path / "memory")


def test_formulas_stay_text_and_negative_ids_stay_numbers(tmp_path):
    ids = ["=1+1", "@home", "-5", "-5+cmd", "a;=2", *(f"n{node}" for node in range(145))]
    source = tables(tmp_path, communities(), ids=ids, names=("+A1", "=SUM(B2)", "plain"))
    fit(read(*source), "gcn", epochs=20, learn_edges=True, out=tmp_path / "run")
    saved, edges = (pd.read_csv(tmp_path / "run" / name) for name in ("predictions.csv", "learned_edges.csv"))
    assert list(saved.id[:5]) == ["'=1+1", "'@home", "-5", "'-5+cmd", "a;=2"]
    assert set(saved.prediction) == set(saved.label.dropna()) == {"'+A1", "'=SUM(B2)", "plain"}
    assert set(edges.source) <= set(saved.id)
    assert '"a;=2"' in (tmp_path / "run" / "predictions.csv").read_text()
    assert list(predict(tmp_path / "run").id) == ids


def test_an_earlier_run_is_replaced_only_when_asked(tmp_path):
    (tmp_path / "mine.txt").write_text("kept")
    fit(communities(), epochs=2, learn_edges=True, out=tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    for options in {}, {"resume": True}:
        with pytest.raises(TrainError, match="overwrite=True"):
            fit(communities(), out=tmp_path, progress=lambda *_: pytest.fail("it trained"), **options)
    assert before == {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    fit(communities(), "sage", epochs=2, out=tmp_path, overwrite=True)
    assert {path.name for path in tmp_path.iterdir()} == before.keys() - {
        "learned_edges.csv",
        "learned_edges.parquet",
    }
    assert json.loads((tmp_path / "run.json").read_text())["recipe"]["model"] == "sage"


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "table.csv").write_text("old")
    with pytest.raises(OSError, match="full"), atomic(path) as draft:
        draft.write_text("ne")
        raise OSError("the disk is full")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("run.json", lambda text: text.replace(b'"version": 2', b'"version": 3', 1), "newer sparsegnn"),
        ("run.json", lambda text: text[:99], "damaged"),
        ("run.json", lambda text: text.replace(b'"hidden": 16', b'"hidden": 8'), "damaged"),
        ("weights.safetensors", lambda text: text[:-1] + b"?", "not the file that run.json describes"),
    ],
)
def test_a_damaged_run_is_refused(tmp_path, name, change, message):
    fit(communities(), epochs=1, out=tmp_path)
    (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
    with pytest.raises(TrainError, match=message):
        predict(tmp_path, communities())


@pytest.mark.parametrize(
    "options", [{"model": "gat"}, {"model": "auto"}, {"batch_size": 40, "learn_edges": True}]
)
def test_resuming_gives_the_bits_of_an_unbroken_job(tmp_path, monkeypatch, options):
    monkeypatch.setattr(job, "CHECKPOINT_SPACING", 0)
    data, options, seen = communities(), options | {"runs": 2, "epochs": 4}, []
    unbroken = fit(data, progress=lambda *_: seen.append(1), **options)
    for calls in 6, len(seen) // 3 - 2:
        with pytest.raises(Interrupted):
            fit(data, out=tmp_path, resume=True, progress=interrupt_at(calls), **options)
        assert len(predict(tmp_path, data)) == 150
    with pytest.raises(TrainError, match="unfinished run; pass resume=True"):
        fit(data, out=tmp_path, **options)
    with pytest.raises(TrainError, match="seed was 0, and is now 1"):
        fit(data, out=tmp_path, resume=True, seed=1, **options)
    with pytest.raises(TrainError, match="the data has changed"):
        fit(communities(seed=1), out=tmp_path, resume=True, **options)

    resumed = fit(data, out=tmp_path, resume=True, progress=interrupt_at(len(seen) - 4), **options)
    assert torch.equal(resumed.logits, unbroken.logits)
    for one, other in zip(resumed.trials, unbroken.trials, strict=True):
        assert torch.equal(figures(one.history), figures(other.history))
    assert not (tmp_path / "checkpoint.safetensors").exists()


def test_a_run_in_format_1_still_opens(tmp_path):
    """Written out by hand, so that a change of names or meanings fails here."""
    tensors = {
        "edge_unit": torch.tensor(1.0),
        "inputs.shift": torch.tensor([1.0]),
        "inputs.scale": torch.tensor([2.0]),
        "inputs.by_row": torch.tensor(False),
        "network.blocks.0.conv.lin.weight": torch.tensor([[1.0], [0.0]]),
        "network.blocks.0.conv.bias": torch.tensor([0.0, 0.5]),
        "split": torch.tensor([0, 1], dtype=torch.int8),
    }
    save_file(tensors, tmp_path / "weights.safetensors")
    description = {
        "format": "sparsegnn-run",
        "version": 1,
        "recipe": {"model": "gcn", "layers": 1},
        "inputs": "features",
        "classes": ["up", "down"],
        "encoding": {"version": 1, "features": 1, "classes": ["up", "down"]},
        "origin": None,
        "fingerprint": "",
        "settings": {"batch_size": None},
        "weights_sha256": hashlib.sha256((tmp_path / "weights.safetensors").read_bytes()).hexdigest(),
    }
    (tmp_path / "run.json").write_text(json.dumps(description))
    table = predict(tmp_path, Data(x=torch.tensor([[3.0], [5.0]]), edge_index=torch.tensor([[0, 1], [1, 0]])))
    assert list(table.prediction) == ["up", "up"]
    assert list(table.confidence) == [0.7311] * 2  # the logistic function of 1.5 - 0.5


def test_tsne_keeps_clusters_apart_where_two_principal_components_cannot():
    cluster = torch.arange(240) % 12
    points = tsne(6 * torch.eye(12)[cluster] + 0.3 * torch.randn(240, 12))
    nearest = torch.cdist(points, points).fill_diagonal_(torch.inf).argmin(1)
    assert torch.equal(cluster[nearest], cluster)
    assert tsne(torch.zeros(3, 1)).isfinite().all()
