"""The command line under torchrun, with real ranks on loopback."""

import json
import time

import pandas as pd
import psutil
import pytest
from training_graphs import communities, figures, write_tables
from two_ranks import torchrun

from sparsegnn.data import TableOptions, read
from sparsegnn.train import fit


@pytest.mark.exhaustive
def test_torchrun_restarts_a_job_whose_ranks_are_killed(tmp_path):
    tables, out = write_tables(tmp_path, communities()), tmp_path / "run"
    options = ["--model=sage", "--dropout=0", "--epochs=60", "--batch-size=32", "--fanout=-1,-1"]
    command = ["-m", "sparsegnn", "train", *tables, *options, "--out", out, "--json", "--resume"]

    def saved_epochs():
        if not (out / "checkpoint.safetensors").exists():
            return []
        content = (out / "checkpoint.safetensors").read_bytes()  # in one go, because the job replaces it
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        return json.loads(header["__metadata__"]["sparsegnn"])["trials"][0]["history"]

    def kill_when_training(process, rank, survivors):
        """Waits for ranks other than `survivors` to finish an epoch. Returns them."""
        while len(workers := set(psutil.Process(process.pid).children()) - survivors) < 2:
            assert process.poll() is None
            time.sleep(0.01)
        done = len(saved_epochs())
        while len(saved_epochs()) == done:
            assert process.poll() is None
            time.sleep(0.01)
        next(worker for worker in workers if worker.environ()["RANK"] == str(rank)).kill()
        return workers

    with torchrun("--max-restarts=2", *command) as process:
        workers = kill_when_training(process, 1, set())
        first_epoch = saved_epochs()[0]
        kill_when_training(process, 0, workers)  # which holds the folder's lock
        summary = json.loads(process.communicate(timeout=300)[0])  # one object, so from one rank
    assert process.returncode == 0
    dataset = read(tables[0], TableOptions(nodes=tables[2], label="team"))
    alone = fit(dataset, "sage", dropout=0.0, epochs=60, batch_size=32, fanout=[-1, -1])
    history = pd.read_csv(out / "history.csv")
    assert history.ms[0] == pytest.approx(first_epoch[3])  # that epoch was not run again
    assert list(history.train_loss) == pytest.approx(figures(alone.history)[:, 0].tolist(), abs=1e-3)
    assert summary["test"] == alone.test
