"""Damaged checkpoints, changed data and edited runs are refused, with the cause."""

import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch_geometric.data import Data
from training_graphs import communities, interrupt_at, tables

from sparsegnn.data import DataError, read
from sparsegnn.train import Interrupted, TrainError, fit, plots, predict

JOB = {"model": "gcn", "hidden": 4, "epochs": 5, "resume": True}


@pytest.fixture(autouse=True)
def _quick_saves(monkeypatch):
    monkeypatch.setattr(plots, "save", lambda *_: None)
    monkeypatch.setattr(plots, "tsne", lambda x: x)


def interrupted(data, out, calls=0, **options):
    with pytest.raises(Interrupted):
        fit(data, out=out, progress=interrupt_at(calls), **JOB | options)
    return out / "checkpoint.safetensors"


def test_a_checkpoint_with_zeroed_bytes_anywhere_is_refused(tmp_path):
    dataset = read(communities(30))
    path = interrupted(dataset, tmp_path)
    whole = path.read_bytes()
    zeroed = {whole[:at] + bytes(16) + whole[at + 16 :] for at in range(0, len(whole) - 16, 16)} - {whole}
    assert len(zeroed) > 100
    for content in *zeroed, b"", whole[:-1]:
        path.write_bytes(content)
        with pytest.raises(TrainError, match=r"checkpoint\.safetensors is damaged: .*remove it"):
            fit(dataset, out=tmp_path, **JOB)
    path.write_bytes(whole)
    assert len(fit(dataset, out=tmp_path, **JOB).history) == 5


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (rb"\"best_epoch\": 1", rb"\"best_epoch\": 0", "checksum does not match"),
        (rb"\"version\": 3", rb"\"version\": 1", "checksum does not match"),
        (b'"F32"', b'"I32"', "checksum does not match"),
        (b"[4,8]", b"[8,4]", "checksum does not match"),
        (b'"0/step"', b'"9/step"', "checksum does not match"),
        (b'"sha256"', b'"sha257"', "is damaged"),
        (rb"\"version\": 3", rb"\"version\": 4", "needs a newer sparsegnn"),
    ],
)
def test_a_checkpoint_whose_header_still_parses_is_refused(tmp_path, old, new, message):
    path = interrupted(communities(30), tmp_path)
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with pytest.raises(TrainError, match=message):
        fit(communities(30), out=tmp_path, **JOB)


@pytest.mark.parametrize("part", ["x", "y", "edge_index", "edge_weight", "splits", "node_ids", "class_names"])
def test_a_change_to_any_part_of_the_data_is_refused(tmp_path, part):
    dataset = read(communities(30, weighted=True))
    dataset.splits = torch.stack(dataset.split()[:3])[None]
    interrupted(dataset, tmp_path)
    if part in dataset.data:
        dataset.data[part] = dataset.data[part].roll(1, -1)
    else:
        value = getattr(dataset, part)
        dataset = replace(dataset, **{part: value.flip(-1) if part == "splits" else value[::-1]})
    with pytest.raises(TrainError, match=r"cannot resume .*: the data.* changed"):
        fit(dataset, out=tmp_path, **JOB)


def test_every_row_of_large_features_is_checked(tmp_path):
    """Release 0.1.0 hashed every other row of features of this size."""
    old_fingerprint = "4e18b20f4142136a54e204fa9fb8a10e3e2361329e5f43f1cd7fffe25b9ba6c6"
    x = np.memmap(tmp_path / "x", np.int8, "w+", shape=(2**16, 1024))
    x[:] = np.arange(2**16)[:, None] % 7
    data = Data(x=x, edge_index=torch.tensor([[0], [1]]), y=torch.arange(2**16) % 2)
    options, run = {"model": "mlp", "batch_size": 2**16}, tmp_path / "run"
    path = interrupted(data, run, calls=1, **options)
    x[1::2] += 1
    with pytest.raises(TrainError, match="the data has changed"):
        fit(data, out=run, **JOB | options)
    assert "split" not in predict(run, data)
    x[1::2] -= 1

    description = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(description | {"fingerprint": old_fingerprint}))
    assert "split" in predict(run, data)

    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["sparsegnn"]) | {"version": 1}
    header["job"]["data"] = old_fingerprint
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors, path, {"sparsegnn": json.dumps(header)})
    with pytest.raises(TrainError, match="hashed only a sample"):
        fit(data, out=run, **JOB | options)


def without_each_key(value):
    """Each key at any depth, and a copy of `value` that lacks it."""
    if not isinstance(value, dict | list):
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        if isinstance(value, dict):
            yield key, {name: item for name, item in value.items() if name != key}
        for lacking, item in without_each_key(value[key]):
            changed = copy.copy(value)
            changed[key] = item
            yield lacking, changed


def test_a_run_that_lacks_any_key_is_refused_in_one_line_or_predicts_the_same(tmp_path):
    edges, options = tables(tmp_path, communities(30, features=1))
    rows = (tmp_path / "nodes.csv").read_text().splitlines()
    shops = ["shop", *["north", "south"] * 15]
    (tmp_path / "nodes.csv").write_text("".join(map("{},{}\n".format, rows, shops)))
    fit(read(edges, options), "gcn", epochs=2, out=tmp_path)
    expected, refused = predict(tmp_path).confidence, set()
    for key, description in without_each_key(json.loads((tmp_path / "run.json").read_text())):
        (tmp_path / "run.json").write_text(json.dumps(description))
        try:
            assert predict(tmp_path).confidence.equals(expected), key
        except (TrainError, DataError) as error:
            assert "\n" not in str(error)
            refused.add(key)
    assert refused >= {"fingerprint", "settings", "batch_size", "origin", "encoding", "scale", "categories"}


@pytest.mark.parametrize(
    "edit",
    [
        lambda description: [],
        lambda description: description | {"encoding": None},
        lambda description: description | {"origin": {"source": 3, "options": {}}},
        lambda description: description | {"recipe": {"model": "sage"}},
        lambda description: description | {"recipe": {"model": "unheard of"}},
    ],
)
def test_a_run_with_a_wrong_value_is_refused_in_one_line(tmp_path, edit):
    fit(communities(30), epochs=1, out=tmp_path)
    (tmp_path / "run.json").write_text(json.dumps(edit(json.loads((tmp_path / "run.json").read_text()))))
    with pytest.raises(TrainError, match=r"\A[^\n]* is damaged: [^\n]*\Z"):
        predict(tmp_path, communities(30))
