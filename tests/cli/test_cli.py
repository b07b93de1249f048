"""The command line, as a user meets it."""

import io
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import fields

import matplotlib.image
import pandas as pd
import pytest
import torch
import typer
from training_graphs import communities, contents, file_size_limit, write_tables

from sparsegnn.cli import app, main
from sparsegnn.data import Dataset, TableOptions
from sparsegnn.train import Trainer


@pytest.fixture
def run(capsys):
    def invoke(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return invoke


def test_train_alone_trains_a_gcn_on_cora(run):
    status, out, err = run("train")
    assert status == 0
    assert "2,708 nodes" in out and "not the public split" in out and "gcn 2x16" in err
    assert float(out.split("test accuracy ")[1].split("%")[0]) > 76


def test_json_is_alone_on_stdout(run):
    status, out, err = run("train", "cora", "--model", "sgc", "--runs", 2, "--epochs", 5, "--json")
    summary = json.loads(out)
    sizes = {"nodes": 2708, "edges": 10556, "features": 1433, "classes": 7}
    assert (
        summary.items() >= (sizes | {"metric": "accuracy", "runs": 2, "epochs": 5, "backend": "cpu"}).items()
    )
    assert 0.5 < summary["test"] < 1 and 0 < summary["test_std"] < 0.1 and summary["epoch_ms"] > 0
    assert status == 0 and "test accuracy" in err
    assert json.loads(run("info", "cora", "--json")[1]).items() >= sizes.items()


@pytest.mark.parametrize("command", ["train", "predict", "info"])
def test_every_command_has_a_flag_for_every_table_option(command):
    flags = {flag for option in typer.main.get_command(app).commands[command].params for flag in option.opts}
    names = {field.name.replace("_", "-") for field in fields(TableOptions)} - {"types"} | {"type"}
    assert flags >= {f"--{name}" for name in names}


def test_info(run, tmp_path):
    assert json.loads(run("info", "--json")[1]).keys() >= {"sparsegnn", "torch", "backend", "threads"}
    assert "threads" in run("info")[1]
    tables = write_tables(tmp_path, communities(), names=("[bold]red", "\x1b[2Jgreen", "blue"))
    out = run("info", *tables, "--ignore", "f0", "--ignore", "-1")[1]
    assert "6 features, 3 classes (135 nodes labelled)" in out
    assert "45  [bold]red" in out and "\x1b" not in out


def test_from_tables_to_predictions_and_plots(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tables(tmp_path, communities(), names=("$a_$", "_b", "猫"))
    status, out, _ = run(
        "train", "edges.csv", "--nodes", "nodes.csv", "--label", "1", "--epochs", 8, "--out", "run"
    )
    assert status == 0 and "Chosen" in out and "commonest class" in out
    for name in "curves", "confusion", "embedding":
        assert matplotlib.image.imread(f"run/{name}.png").std() > 0.05

    monkeypatch.chdir("run")  # the run remembers where its data is
    saved = (tmp_path / "run" / "predictions.csv").read_text(encoding="utf-8")
    assert run("predict", ".")[1] == saved
    assert run("predict", ".", "--out", "labels.parquet")[0] == 0
    assert list(pd.read_parquet("labels.parquet").prediction) == list(
        pd.read_csv(io.StringIO(saved)).prediction
    )
    assert "--overwrite" in run("predict", ".", "--out", "labels.parquet")[2]

    unlabelled = pd.read_csv(tmp_path / "nodes.csv").drop(columns="team")
    unlabelled.to_csv("newer.csv", index=False)
    table = pd.read_csv(io.StringIO(run("predict", ".", "../edges.csv", "--nodes", "newer.csv")[1]))
    assert table.label.isna().all()
    assert list(table.prediction) == list(pd.read_csv(io.StringIO(saved)).prediction)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "coraa"], "bundled graph"),
        (["train", "edges.csv"], "--nodes TABLE --label"),
        (["train", "edges.csv", "--nodes", "nodes.csv", "--label", "colour"], "colour"),
        (["train", "--device", "cuda:99"], "cuda"),
        (["train", "--out", "edges.csv"], "cannot write to edges.csv"),
        (["train", "--batch-size", "9", "--fanout", "10;10"], "as in 10,10"),
        (["predict", "."], "holds no saved run"),
        (["info", "--nodes", "nodes.csv"], "edge table"),
        (["train", "--fanout", "5"], "--fanout needs --batch-size"),
        (["train", "--batch-size", "0"], "--batch-size must be above 0"),
        (["train", "--resume"], "--resume needs the --out folder"),
        (["train", "--hidden", 10**10], "--batch-size 1024 --fanout 10,10"),
        (["train", "cora", "--label", "a"], "--label is an option for tables"),
        (["info", "edges.csv", "--source", "to"], "no column 'to' for --source;"),
        (["info", "edges.csv", "--label", "team"], "give it with --nodes"),
        (["info", "edges.csv", "--features", "nodes.csv"], "cannot read nodes.csv: --features takes"),
        (["info", "edges.csv", "--weight", "overwrite=True"], "no column 'overwrite=True' for --weight"),
        (["predict", "out=..."], "out=... holds no saved run; make one with sparsegnn train --out DIR"),
    ],
)
def test_an_error_is_one_line(run, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_tables(tmp_path, communities())
    status, _, err = run(*arguments)
    assert (status, err.count("\n")) == (1, 1)
    assert err.startswith("error: ") and message in err


def test_help_and_mistyped_options_do_not_wait_for_torch():
    script = """
import contextlib, sys
from sparsegnn.cli import main
for line in "--help", "--version", "train --help", "train --model gnc", "train no.csv", "train --runs x", "predict no":
    with contextlib.suppress(SystemExit):
        main(line.split())
sys.exit("torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stderr.count("error: ") == 3


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_a_running_job_keeps_others_out_and_ctrl_c_saves_its_best_model(run, tmp_path):
    tables, out = write_tables(tmp_path, communities()), tmp_path / "run"
    command = [
        sys.executable,
        "-m",
        "sparsegnn",
        "train",
        *tables,
        "--model=gcn",
        "--epochs=9999999",
        "--json",
    ]
    with subprocess.Popen(
        [*command, "--out", out],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
    ) as process:
        while not (out / "checkpoint.safetensors").exists():
            assert process.poll() is None
            time.sleep(0.05)
        status, _, err = run(*command[3:], "--out", out, "--resume")
        assert status == 1 and "another job is using" in err
        process.send_signal(signal.SIGINT)
        assert json.loads(process.communicate(timeout=300)[0])["interrupted"]
    assert process.returncode == 130
    assert run("predict", out)[1] == (out / "predictions.csv").read_text()


def test_ctrl_c_with_overwrite_says_that_the_finished_run_is_kept(run, tmp_path, monkeypatch):
    command = ["train", *write_tables(tmp_path, communities()), "--model=gcn", "--out", tmp_path / "run"]
    assert run(*command, "--epochs=2")[0] == 0
    assert "holds a finished run" in run(*command, "--epochs=2", "--resume")[1]
    finished, epoch = contents(tmp_path / "run"), Trainer.epoch

    def one_epoch(trainer, on_batch):
        if trainer.epochs:
            raise KeyboardInterrupt
        return epoch(trainer, on_batch)

    monkeypatch.setattr(Trainer, "epoch", one_epoch)
    status, out, _ = run(*command, "--overwrite")
    assert status == 130 and "Kept" in out and "Saved" not in out
    assert contents(tmp_path / "run").items() > finished.items()


@pytest.mark.parametrize("stage", [(Dataset, "split"), (Trainer, "epoch")], ids=["reading", "training"])
@pytest.mark.parametrize("allocate", [torch.empty, bytearray])
def test_no_memory_is_one_line(run, monkeypatch, stage, allocate):
    monkeypatch.setattr(*stage, lambda *_: allocate(2**60))
    status, _, err = run("train")
    assert (status, err.count("\n")) == (1, 1)
    assert "out of memory" in err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_one_line(run, tmp_path):
    run("train", "--epochs=1")  # so that no kernel is left to compile and cache
    with file_size_limit(20_000):
        status, _, err = run("train", "--epochs=1", "--out", tmp_path)
    assert (status, err.count("\n")) == (1, 1)
    assert err.startswith(f"error: cannot write to {tmp_path}: ") and "File too large" in err
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "sparsegnn", "--version"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "error: [Errno 28] No space left on device\n")


def test_warnings_stand_apart_from_notes(run, tmp_path):
    arguments = write_tables(tmp_path, communities(classes=2))
    nodes = pd.read_csv(tmp_path / "nodes.csv")
    nodes.assign(part=["train", "train", "valid"] * 50).to_csv(tmp_path / "nodes.csv", index=False)
    status, out, err = run(
        "train", *arguments, "--model=mlp", "--epochs=3", "--json", "--out", tmp_path / "run"
    )
    summary = json.loads(out)
    assert status == 0 and summary["test"] is None and summary["baselines"]["label_propagation"]["val"] > 0.9
    printed = [
        line.removeprefix("Warning   ") for line in err.splitlines() if line.lower().startswith("warning")
    ]
    assert printed == summary["warnings"] != [] and not set(printed) & set(summary["notes"])
    assert "no test node has a label" in err and "average precision" in err

    nodes.assign(f1=nodes.f1 * 100).to_csv(tmp_path / "newer.csv", index=False)
    status, out, err = run("predict", tmp_path / "run", "--nodes", tmp_path / "newer.csv")
    (warning,) = [line for line in err.splitlines() if line.lower().startswith("warning")]
    assert status == 0 and warning.endswith(": f1") and out.startswith("id,prediction")
