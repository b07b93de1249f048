"""Two real ranks on loopback, against one process. Run as a script, this file is a rank."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from training_graphs import communities
from two_ranks import torchrun

from sparsegnn.data import read
from sparsegnn.train import RECIPES, Trainer, TrainError, checkpoints, devices, fit, plots, ranks

SMALL_JOB = {"dropout": 0.0, "epochs": 3, "batch_size": 32, "fanout": [-1, -1]}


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


def jobs(out):
    """The logits or the error of one call of `fit` after another. What goes wrong does so on rank 0 only."""
    first, outcomes = os.environ["RANK"] == "0", {}

    def attempt(name, **options):
        try:
            outcomes[name] = fit(communities(), "sage", **SMALL_JOB | options).logits
        except TrainError as error:
            outcomes[name] = str(error)

    attempt("first", out=out)
    attempt("second", seed=1)
    attempt("occupied", out=out)
    with mock.patch.object(checkpoints, "write_checkpoint", side_effect=TrainError("No space left")):
        attempt("full disk", out=out, overwrite=True)
    with mock.patch.object(devices, "free_bytes", return_value=0 if first else 2**40):
        attempt("no memory", batch_size=None, fanout=None)
    attempt("restarted", out=out, resume=True)
    return outcomes


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """What each rank found, from running this file under torchrun."""
    folder = tmp_path_factory.mktemp("ranks")
    with torchrun(__file__, folder) as process:
        assert process.wait(300) == 0
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_fit_can_be_called_again_and_again(reports):
    for name, seed in ("first", 0), ("second", 1), ("restarted", 0):
        alone = fit(communities(), "sage", seed=seed, **SMALL_JOB).logits
        for report in reports:
            torch.testing.assert_close(report[name], alone, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "message"),
    [("occupied", "already holds run.json"), ("full disk", "No space left"), ("no memory", "needs at least")],
)
def test_what_stops_rank_0_stops_every_rank(reports, name, message):
    assert message in reports[0][name]
    assert reports[1][name] == reports[0][name]


def test_two_ranks_have_the_gradient_of_one_process(reports):
    expected = gradients()
    assert len(expected) == 5
    assert all(step["network.adjacency.raw_weight"].any() for step in expected)
    for report in reports:
        torch.testing.assert_close(report["gradients"], expected, atol=1e-7, rtol=1e-4)


if __name__ == "__main__":
    with mock.patch.object(plots, "save"):
        report = jobs(Path(sys.argv[1], "run"))
    with ranks.joined(torch.device("cpu")):
        assert ranks.world_size() == 2
        torch.save(report | {"gradients": gradients()}, f"{sys.argv[1]}/{ranks.rank()}.pt")
