"""Two real ranks on loopback, against one process. Run as a script, this file is a rank."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace

import pandas as pd
import psutil
import pytest
import torch
from safetensors import safe_open
from training_graphs import communities, figures, write_tables

from sparsegnn.data import TableOptions, read
from sparsegnn.train import RECIPES, Trainer, fit, ranks


@contextmanager
def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = [*launcher, "--master-addr=127.0.0.1", f"--master-port={port}", *map(str, arguments)]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=os.environ | loopback, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def gradients():
    """Of each step. The 90 training nodes make batches of 89 and 1: uneven shares, and a rank with no seed."""
    dataset, steps = read(communities(weighted=True)), []
    for model, batch_size in ("sage", 89), ("gcn", 89), ("gcn", None):
        recipe = replace(RECIPES[model], dropout=0.0, learn_edges=True)
        trainer = Trainer(recipe, dataset.data, dataset.split(), batch_size=batch_size, fanout=[-1, -1])
        for batch in trainer.batches():
            trainer.backward(batch)
            steps.append({name: parameter.grad.clone() for name, parameter in trainer.parameters.items()})
    return steps


def test_two_ranks_have_the_gradient_of_one_process(tmp_path):
    with torchrun(__file__, tmp_path) as process:
        assert process.wait(300) == 0
    expected = gradients()
    assert len(expected) == 5
    assert all(step["network.adjacency.raw_weight"].any() for step in expected)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, atol=1e-7, rtol=1e-4)


def test_a_job_resumes_after_a_rank_is_killed(tmp_path):
    tables, out = write_tables(tmp_path, communities()), tmp_path / "run"
    options = ["--model=sage", "--dropout=0", "--epochs=60", "--batch-size=32", "--fanout=-1,-1"]
    command = ["-m", "sparsegnn", "train", *tables, *options, "--out", out, "--json"]
    with torchrun(*command) as process:
        while not (out / "checkpoint.safetensors").exists():
            assert process.poll() is None
            time.sleep(0.01)
        psutil.Process(process.pid).children()[-1].kill()
        assert process.wait(300) != 0
    with safe_open(out / "checkpoint.safetensors", "pt") as file:
        first_epoch = json.loads(file.metadata()["sparsegnn"])["trials"][0]["history"][0]

    with torchrun(*command, "--resume") as process:
        summary = json.loads(process.communicate(timeout=300)[0])  # one object, so from one rank
    dataset = read(tables[0], TableOptions(nodes=tables[2], label="team"))
    alone = fit(dataset, "sage", dropout=0.0, epochs=60, batch_size=32, fanout=[-1, -1])
    history = pd.read_csv(out / "history.csv")
    assert history.ms[0] == pytest.approx(first_epoch[3])  # that epoch was not run again
    assert list(history.train_loss) == pytest.approx(figures(alone.history)[:, 0].tolist(), abs=1e-3)
    assert summary["test"] == alone.test


if __name__ == "__main__":
    with ranks.joined(torch.device("cpu")):
        assert ranks.world_size() == 2
        torch.save(gradients(), f"{sys.argv[1]}/{ranks.rank()}.pt")
