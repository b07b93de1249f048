"""What an earlier release saved still opens, and gives the same answers."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from training_graphs import lopsided

from sparsegnn.data import TableOptions, read
from sparsegnn.train import TrainError, fit, plots, predict

RELEASE = Path(__file__).parents[1] / "fixtures" / "release-0.1.0"
LOGITS = load_file(RELEASE / "logits.safetensors")


def graph(name):
    return read(RELEASE / name / "edges.csv", TableOptions(nodes=RELEASE / name / "nodes.csv", label="team"))


@pytest.mark.parametrize("name", ["features", "structure"])
def test_a_saved_run_predicts_the_same(name, monkeypatch):
    monkeypatch.chdir(RELEASE)
    table, expected = predict(f"{name}/run"), pd.read_csv(f"{name}/run/predictions.csv")
    exact = expected.columns.drop("confidence")
    assert table[exact].to_csv() == expected[exact].to_csv()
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


def test_a_checkpoint_resumes_with_a_warning_that_it_has_no_checksum(tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "save", lambda *_: None)
    shutil.copytree(RELEASE / "features" / "unfinished", tmp_path, dirs_exist_ok=True)
    options = {"hidden": 4, "epochs": 30, "lr": 0.05, "dropout": 0.0, "out": tmp_path, "resume": True}
    changed = graph("features")
    changed.data.x[1, 0] += 1
    with pytest.raises(TrainError, match="the data has changed"):
        fit(changed, "gcn", **options)
    epochs = []
    with pytest.warns(UserWarning, match="no checksum"):
        result = fit(graph("features"), "gcn", progress=lambda trial, done: epochs.append(done), **options)
    assert epochs[0] == 11
    torch.testing.assert_close(result.logits, LOGITS["unfinished"], atol=1e-4, rtol=0)


def test_an_ensemble_in_format_2_predicts_the_same(monkeypatch):
    monkeypatch.chdir(RELEASE.with_name("format-2"))
    table, expected = predict("run"), pd.read_csv("run/predictions.csv")
    pd.testing.assert_frame_equal(table, expected, check_dtype=False, check_categorical=False, atol=1.1e-4)


def resumed(name, folder, model, **options):
    shutil.copytree(RELEASE.with_name("before-ensembles") / name, folder, dirs_exist_ok=True)
    return fit(
        lopsided(),
        model,
        hidden=4,
        epochs=6,
        layers=1,
        dropout=0.0,
        lr=0.1,
        out=folder,
        resume=True,
        **options,
    )


def test_an_earlier_job_goes_on_with_its_runs_and_its_metric(tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "save", lambda *_: None)
    runs = set()
    result = resumed("unfinished", tmp_path, "sage", runs=3, progress=lambda trial, _: runs.add(trial.run))
    assert runs == {2} and result.metric == "accuracy" != fit(lopsided(), epochs=1).metric
    assert [trial.test for trial in result.runs] == pytest.approx([10 / 11, 7 / 11, 10 / 11])


def test_an_earlier_auto_job_starts_again_unless_it_had_finished(tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "save", lambda *_: None)
    with pytest.warns(UserWarning, match="starts again"):
        assert resumed("unfinished-auto", tmp_path / "one", "auto").outcome.members
    result = resumed("finished-auto", tmp_path / "two", "auto", progress=lambda *_: pytest.fail("it trained"))
    assert (result.metric, result.test) == ("accuracy", pytest.approx(10 / 11))
    expected = pd.read_csv(tmp_path / "two" / "predictions.csv", dtype=str)
    for table in result.predictions, predict(tmp_path / "two", lopsided()):
        assert list(table.prediction) == list(expected.prediction)


def test_no_fixture_holds_an_absolute_path():
    absolute = re.compile(rb"(?<![\w./-])(/[\w.-]{2,}){2,}|\b[A-Z]:\\+\w{2,}\\")
    assert absolute.search(b'"source": "/home/ann/edges.csv"') and absolute.search(rb"C:\\Users\\ann")
    files = [path for path in RELEASE.parent.rglob("*") if path.is_file()]
    assert len(files) > 15
    assert [path.name for path in files if absolute.search(path.read_bytes())] == []
