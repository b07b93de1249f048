"""Training on a GPU, where a whole epoch is one CUDA graph."""

from dataclasses import replace

import pytest
import torch
from training_graphs import communities, figures

from sparsegnn.data import read
from sparsegnn.train import RECIPES, Interrupted, Trainer, fit, job, plots, predict

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

CASES = [
    *((name, {"layers": 2}, {}) for name in RECIPES),
    ("sage", {"residual": True}, {"classes": 2}),
    ("gcn", {}, {"weighted": True}),
    ("gat", {}, {"weighted": True}),
    ("gcn", {"learn_edges": True}, {}),
    ("gcn", {}, {"features": 0}),
    ("sage", {"residual": True, "batch_norm": True, "both_directions": True}, {}),
    ("gat", {"residual": True, "root_weight": True, "label_rate": 0.5, "edge_statistics": True}, {}),
]


def trainer_for(recipe, data):
    dataset = read(data)
    metric = "roc_auc" if len(dataset.class_names) == 2 else "accuracy"
    return Trainer(recipe, dataset.data, dataset.split(), metric=metric, device="cuda:0")


@pytest.mark.parametrize(("name", "changes", "graph"), CASES)
def test_replays_match_eager_epochs_dropout_included(name, changes, graph):
    captured, eager = (trainer_for(replace(RECIPES[name], **changes), communities(**graph)) for _ in range(2))
    eager.captured = None
    histories = [figures([trainer.epoch() for _ in range(10)]) for trainer in (captured, eager)]
    assert captured.captured.graph is not None
    torch.testing.assert_close(*histories)


@pytest.mark.parametrize("changes", [{"dropout": 0.0}, {"edge_dropout": 0.0}])
def test_each_replay_draws_fresh_dropout(changes):
    trainer = trainer_for(replace(RECIPES["gat"], lr=0.0, **changes), communities())
    history = [trainer.epoch() for _ in range(10)]
    assert len({epoch.train_loss for epoch in history}) == 10
    assert len({epoch.val_loss for epoch in history}) == 1


def test_citeseer_reaches_its_published_accuracy():
    result = fit("citeseer", runs=5, device="cuda")
    assert (result.backend, result.test > 0.70) == ("triton", True)


@pytest.mark.parametrize("options", [{}, {"batch_size": 40}, {"batch_size": 40, "learn_edges": True}])
def test_a_gpu_run_resumes_and_predicts_on_the_cpu(tmp_path, monkeypatch, options):
    def interrupt(trial, epochs):
        if epochs > 6:
            raise KeyboardInterrupt

    monkeypatch.setattr(job, "CHECKPOINT_SPACING", 0)
    monkeypatch.setattr(plots, "save", lambda *_: None)
    data, options = communities(), options | {"epochs": 15, "device": "cuda"}
    with pytest.raises(Interrupted):
        fit(data, out=tmp_path, progress=interrupt, **options)
    result = fit(data, out=tmp_path, resume=True, **options)
    torch.testing.assert_close(result.logits, fit(data, **options).logits, atol=1e-3, rtol=0)
    confidence = result.logits.softmax(1).amax(1).tolist()
    for device in "cpu", "cuda":
        assert list(predict(tmp_path, data, device=device).confidence) == pytest.approx(confidence, abs=1e-3)
