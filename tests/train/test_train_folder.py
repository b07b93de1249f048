"""A job loses neither its input nor a finished run, whatever happens to it."""

import errno
import json
import os
import shutil
import stat
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
from training_graphs import communities, contents, file_size_limit, interrupt_at, tables

from sparsegnn.data import TableOptions, read
from sparsegnn.train import Interrupted, TrainError, fit, folder, job, plots, predict

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX links and modes")
DATA = communities(30)
NEW_JOB = {"model": "sage", "epochs": 2}


@pytest.fixture(autouse=True)
def _quick_saves(monkeypatch):
    monkeypatch.setattr(plots, "save", lambda *_: None)
    monkeypatch.setattr(plots, "tsne", lambda x: x)
    monkeypatch.setattr(job, "CHECKPOINT_SPACING", 0)


@pytest.fixture
def run(tmp_path):
    """A finished run, with learned edges."""
    fit(read(*tables(tmp_path, DATA)), "gcn", epochs=2, learn_edges=True, out=tmp_path / "run")
    return tmp_path / "run"


def never(*_):
    pytest.fail("it trained")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("route", ["direct", "symlink", "hard link", "linked folder"])
@pytest.mark.parametrize("role", ["edges", "nodes"])
def test_a_job_refuses_to_replace_its_input(tmp_path, run, role, route):
    path = run / ("learned_edges.csv" if role == "edges" else "predictions.csv")
    if route == "linked folder":
        (tmp_path / "alias").symlink_to(run)
        path = tmp_path / "alias" / path.name
    elif route != "direct":
        (os.symlink if route == "symlink" else os.link)(path, tmp_path / "alias.csv")
        path = tmp_path / "alias.csv"
    if role == "edges":
        dataset = read(path, TableOptions(nodes=tmp_path / "nodes.csv", label="team"))
    else:
        dataset = read(tmp_path / "edges.csv", TableOptions(nodes=path))
    before = contents(run)
    with pytest.raises(TrainError, match=f"would replace the input {path}"):
        fit(dataset, out=run, overwrite=True, progress=never)
    assert contents(run) == before


@pytest.mark.parametrize("name", ["history.csv", folder.CHECKPOINT, folder.LOCK])
@pytest.mark.parametrize("form", ["feature file", "folder of arrays"])
def test_a_job_refuses_to_write_through_a_link_to_its_features(tmp_path, name, form):
    for key in "x", "y", "edge_index":
        np.save(tmp_path / f"{key}.npy", DATA[key].numpy())
    edges, options = tables(tmp_path, DATA)
    with_file = replace(options, features=tmp_path / "x.npy")
    dataset = read(edges, with_file) if form == "feature file" else read(tmp_path)
    (tmp_path / name).symlink_to("x.npy")
    with pytest.raises(TrainError, match=r"would replace the input .*x\.npy"):
        fit(dataset, out=tmp_path, overwrite=True, progress=never)
    assert np.array_equal(np.load(tmp_path / "x.npy"), DATA.x)


def test_a_job_may_share_a_folder_with_its_input(tmp_path):
    dataset = read(*tables(tmp_path, DATA))
    before = contents(tmp_path)
    (tmp_path / ".partial-notes").mkdir()
    fit(dataset, **NEW_JOB, out=tmp_path)
    assert contents(tmp_path).items() > before.items()
    assert (tmp_path / ".partial-notes").exists()


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize("name", ["edges.csv", "nodes.csv", "run/weights.safetensors", "run/predictions.csv"])
def test_predict_refuses_to_replace_its_input_or_its_run(tmp_path, run, name, linked):
    before, out = (contents(tmp_path), contents(run)), tmp_path / name
    if linked:
        (tmp_path / "links").mkdir()
        out = tmp_path / "links" / "labels.csv"
        out.symlink_to(tmp_path / name)
    with pytest.raises(TrainError, match=r"would (replace the input|damage the run)"):
        predict(run, out=out, overwrite=True)
    assert (contents(tmp_path), contents(run)) == before


def test_a_job_refuses_to_write_through_links_into_another_run(tmp_path, run):
    shutil.copytree(run, tmp_path / "copy", copy_function=os.symlink)
    with pytest.raises(TrainError, match=f"would damage the run in {run}"):
        fit(DATA, out=tmp_path / "copy", overwrite=True, progress=never)


def test_a_folder_in_the_place_of_a_file_is_refused_before_training(tmp_path):
    (tmp_path / "history.csv").mkdir()
    with pytest.raises(TrainError, match=r"history\.csv: it is a folder"):
        fit(DATA, out=tmp_path, overwrite=True, progress=never)


def test_a_second_job_is_refused_until_the_first_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "LOCK_WAIT_SECONDS", 0)
    refused = []

    def second_job(*_):
        for options in {}, {"resume": True}, {"overwrite": True}:
            with pytest.raises(TrainError, match="another job is using") as caught:
                fit(DATA, **NEW_JOB, out=tmp_path, progress=never, **options)
            refused.append(caught.value)

    monkeypatch.setattr(plots, "save", second_job)  # the lock is held while saving too
    fit(DATA, **NEW_JOB, out=tmp_path, resume=True, progress=second_job)
    assert len(refused) == 3 * (3 + 3)
    monkeypatch.setattr(plots, "save", lambda *_: None)
    assert fit(DATA, epochs=1, out=tmp_path, overwrite=True).best.recipe.model == "gcn"


@pytest.mark.parametrize("batch_size", [None, 8])
def test_ctrl_c_with_overwrite_keeps_the_finished_run_until_the_new_one_finishes(run, batch_size):
    before, options = contents(run), {"model": "sage", "epochs": 4, "batch_size": batch_size, "out": run}
    for calls in 0, 3:
        with pytest.raises(KeyboardInterrupt) as caught:
            fit(DATA, overwrite=True, progress=interrupt_at(calls), **options)
        assert contents(run).items() >= before.items()
    assert isinstance(caught.value, Interrupted) and not caught.value.saved
    with pytest.raises(Interrupted):
        fit(DATA, resume=True, progress=interrupt_at(0), **options)
    assert contents(run).items() > before.items()
    fit(DATA, resume=True, **options)
    assert json.loads((run / "run.json").read_text())["recipe"]["model"] == "sage"
    assert contents(run).keys() == before.keys() - {"learned_edges.csv", "learned_edges.parquet"}


def test_resuming_a_job_that_has_finished_returns_its_result(tmp_path):
    options = {"model": "auto", "runs": 2, "epochs": 2, "learn_edges": True, "out": tmp_path, "resume": True}
    first = fit(DATA, **options)
    before = contents(tmp_path)
    again = fit(DATA, progress=never, **options)
    assert again.summary() == first.summary()
    torch.testing.assert_close(again.logits, first.logits)
    with pytest.raises(TrainError, match="already holds"):
        fit(communities(30, seed=1), progress=never, **options)
    assert contents(tmp_path) == before


@contextmanager
def before_each_change(action):
    """Calls `action` before each system call that creates, moves, flushes or removes a file."""
    busy = False

    def preceded(original):
        def call(*arguments, **options):
            nonlocal busy
            if not busy:
                busy = True
                try:
                    action()
                finally:
                    busy = False
            return original(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in "mkdir", "replace", "fsync", "unlink", "rmdir":
            patch.setattr(os, name, preceded(getattr(os, name)))
        yield


def whole_run(path, old, new):
    """Which of the two runs the folder holds. Clearing up, as the next job does, must leave just that one."""
    model = json.loads(folder.locate(path, "run.json").read_text())["recipe"]["model"]
    expected = old if model == "gcn" else new
    assert predict(path, DATA).confidence.equals(expected["confidence"])
    with pytest.raises(TrainError, match=r"already holds|unfinished run"):
        fit(DATA, out=path, progress=never)
    names = {file.name for file in path.iterdir()}
    assert names - {folder.CHECKPOINT} == expected["names"]
    assert (path / "predictions.csv").read_bytes() == expected["predictions"]
    assert model == "gcn" or folder.CHECKPOINT not in names
    return model


@pytest.fixture
def old_and_new(tmp_path):
    def outcome(name, **options):
        fit(DATA, out=tmp_path / name, **options)
        files = contents(tmp_path / name)
        confidence = predict(tmp_path / name, DATA).confidence
        return {"names": set(files), "predictions": files["predictions.csv"], "confidence": confidence}

    return outcome("old", epochs=2, learn_edges=True), outcome("new", **NEW_JOB)


def test_a_kill_at_any_point_leaves_one_whole_run(tmp_path, old_and_new):
    """A copy of the folder is what a kill at that moment would leave."""
    copies = []
    with before_each_change(
        lambda: copies.append(shutil.copytree(tmp_path / "old", tmp_path / f"killed{len(copies)}"))
    ):
        fit(DATA, **NEW_JOB, out=tmp_path / "old", overwrite=True)
    assert sum((copy / folder.INCOMING).exists() for copy in copies) > 5
    models = [whole_run(copy, *old_and_new) for copy in copies]
    assert models == sorted(models) and set(models) == {"gcn", "sage"}


@pytest.mark.parametrize(
    ("fault", "reported"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space left"), TrainError)],
    ids=["ctrl-c", "full disk"],
)
def test_a_fault_at_any_point_leaves_one_whole_run(tmp_path, old_and_new, fault, reported):
    models = []
    for point in count():
        path, calls = shutil.copytree(tmp_path / "old", tmp_path / f"fault{point}"), count()

        def fail(calls=calls, point=point):
            if next(calls) == point:
                raise fault

        try:
            with before_each_change(fail):
                fit(DATA, **NEW_JOB, out=path, overwrite=True)
        except reported:
            models.append(whole_run(path, *old_and_new))
        else:
            assert whole_run(path, *old_and_new) == "sage"
        if next(calls) <= point:
            break
    assert len(models) > 20 and set(models) == {"gcn", "sage"}


def test_a_disk_that_refuses_a_write_is_named_and_harms_nothing(tmp_path, run):
    (out := tmp_path / "labels.csv").write_text("old")
    before = contents(run)
    with file_size_limit(500):
        with pytest.raises(TrainError, match=f"cannot write to {run}: .*File too large"):
            fit(DATA, epochs=2, learn_edges=True, out=run, overwrite=True)
        with pytest.raises(TrainError, match=f"cannot write to {out}: File too large"):
            predict(run, out=out, overwrite=True)
    assert (contents(run), out.read_text()) == (before, "old")
    assert list(tmp_path.rglob(".partial-*")) == []


def test_what_a_killed_writer_leaves_is_cleared_next_time(tmp_path, run):
    script = """
import os, signal, sys
from pathlib import Path
from sparsegnn.train import folder
run, out = map(Path, sys.argv[1:])
with folder.claimed(run, True, False, []), folder.replacing_run(run) as draft:
    with folder.atomic(run / folder.CHECKPOINT), folder.atomic(out):
        os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", script, run, tmp_path / "labels.csv"]).returncode == -9
    assert len(list(tmp_path.rglob(".partial-*"))) == 3
    with folder.atomic(tmp_path / "other.csv") as in_use:
        predict(run, out=tmp_path / "labels.csv")
        in_use.write_text("another command's")
    fit(DATA, **NEW_JOB, out=run, overwrite=True)
    assert list(tmp_path.rglob(".partial-*")) == []


@pytest.mark.parametrize("name", ["predictions.csv", "weights.safetensors"])
def test_a_new_run_keeps_links_and_modes(tmp_path, run, name):
    elsewhere = (run / name).rename(tmp_path / "elsewhere")
    (run / name).symlink_to(elsewhere)
    elsewhere.chmod(0o640)
    (run / "run.json").chmod(0o600)
    before = elsewhere.read_bytes()
    fit(DATA, **NEW_JOB, out=run, overwrite=True)
    assert (run / name).is_symlink() and elsewhere.read_bytes() != before
    assert (mode(elsewhere), mode(run / "run.json")) == (0o640, 0o600)
    assert predict(run, DATA).to_csv(index=False) == (run / "predictions.csv").read_text()


def test_predict_keeps_a_link_and_a_mode(tmp_path, run):
    private, link = tmp_path / "private", tmp_path / "link.tsv"
    private.touch(0o600)
    link.symlink_to(private.name)
    for out, separator in (link, "\t"), (private, ","):
        table = predict(run, out=out, overwrite=True)
        assert link.is_symlink() and mode(private) == 0o600
        assert private.read_text() == table.to_csv(index=False, sep=separator)
    predict(run, out=tmp_path / "new.csv")
    assert mode(tmp_path / "new.csv") == mode(run / "weights.safetensors") == mode(tmp_path / "edges.csv")


def test_predict_writes_into_a_pipe(tmp_path, run):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        table = predict(run, out=pipe, overwrite=True)
        assert reader.read() == table.to_csv(index=False)
    assert pipe.is_fifo()
