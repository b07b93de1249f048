"""What an earlier release saved still opens, and gives the same answers."""

import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from sparsegnn.data import TableOptions, read
from sparsegnn.train import fit, predict

RELEASE = Path(__file__).parent / "fixtures" / "release-0.1.0"
LOGITS = load_file(RELEASE / "logits.safetensors")


def graph(name):
    return read(RELEASE / name / "edges.csv", TableOptions(nodes=RELEASE / name / "nodes.csv", label="team"))


@pytest.mark.parametrize("name", ["features", "structure"])
def test_a_saved_run_predicts_the_same(name, monkeypatch):
    monkeypatch.chdir(RELEASE)
    table, expected = predict(f"{name}/run"), pd.read_csv(f"{name}/run/predictions.csv")
    assert table.drop(columns="confidence").to_csv() == expected.drop(columns="confidence").to_csv()
    assert list(table.confidence) == pytest.approx(list(expected.confidence), abs=1.1e-4)  # 4 decimals
    assert "the data has changed since training" not in table.attrs["notes"]


@pytest.mark.parametrize("name", ["features", "structure"])
def test_a_state_dict_loads(name):
    dataset = graph(name)
    model = fit(dataset, "gcn", hidden=4, epochs=1, learn_edges=name == "structure").model
    model.load_state_dict(load_file(RELEASE / name / "state_dict.safetensors"))
    torch.testing.assert_close(model(dataset.data.x, dataset.data.edge_index), LOGITS[name])


@pytest.mark.parametrize("name", ["features", "structure", "residual", "gcnii", "sgc", "gat"])
def test_a_pickled_model_loads(name):
    data = graph("structure" if name == "structure" else "features").data
    model = torch.load(RELEASE / "models" / f"{name}.pt", weights_only=False)
    torch.testing.assert_close(model(data.x, data.edge_index), LOGITS[name])


def test_a_pickled_model_loads_before_sparsegnn_is_imported():
    script = "import sys, torch; print(torch.load(sys.argv[1], weights_only=False).recipe.name)"
    printed = subprocess.check_output([sys.executable, "-c", script, RELEASE / "models" / "gcnii.pt"])
    assert printed.strip() == b"gcnii 1x4"


def test_no_fixture_holds_an_absolute_path():
    absolute = re.compile(rb"(?<![\w./-])(/[\w.-]{2,}){2,}|\b[A-Z]:\\+\w{2,}\\")
    assert absolute.search(b'"source": "/home/ann/edges.csv"') and absolute.search(rb"C:\\Users\\ann")
    files = [path for path in RELEASE.rglob("*") if path.is_file()]
    assert len(files) > 15
    assert [path.name for path in files if absolute.search(path.read_bytes())] == []
