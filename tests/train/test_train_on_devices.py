"""Training off the CPU: on this machine's accelerator, or else on a simulated one."""

import pytest
import torch
from device_checks import like_mps as like_mps
from device_checks import simulated_run
from training_graphs import communities

import sparsegnn
from sparsegnn.train import RECIPES, fit, plots, predict, propagation, recipes

pytestmark = pytest.mark.filterwarnings("ignore:Synchronization debug mode")
test_on_a_simulated_device = simulated_run(__file__, pytest.mark.exhaustive)

TRAINING = [
    *(({"model": name, "layers": 2}, {}) for name in RECIPES),
    ({}, {"weighted": True, "classes": 2}),
    ({}, {"features": 0}),
    ({"learn_edges": True}, {}),
    ({"residual": True, "batch_size": 45, "fanout": [3], "edge_statistics": True, "label_rate": 0.5}, {}),
    ({"model": "auto", "layers": 1}, {"features": 0}),
    ({"batch_size": 20}, {"weighted": True}),
    ({"batch_size": 20, "learn_edges": True}, {}),
]


@pytest.mark.parametrize(("options", "graph"), TRAINING, ids=str)
def test_training(accelerator, tmp_path, monkeypatch, options, graph):
    monkeypatch.setattr(plots, "save", lambda *_: None)
    monkeypatch.setattr(propagation, "STEPS", 1)  # Triton's interpreter is slow
    monkeypatch.setattr(recipes, "AUTO", recipes.AUTO[3:4])  # labels and batch norm
    data, options = (
        communities(45, **graph),
        options | {"epochs": 2, "hidden": 8, "device": accelerator.device},
    )
    result = fit(data, out=tmp_path, **options)
    assert result.backend == accelerator.name and (accelerator.calls or options.get("model") == "mlp")
    if options.get("model") == "auto":
        logits = result.model(None, data.edge_index.to(accelerator.device))
        torch.testing.assert_close(logits.cpu(), result.logits, atol=1e-4, rtol=0)
    with sparsegnn.use_backend("cpu"):
        confidence = predict(tmp_path, data).confidence
    assert list(confidence) == pytest.approx(result.logits.softmax(1).amax(1).tolist(), abs=1e-3)
    if accelerator.name == "triton":
        assert torch.equal(fit(data, **options).logits, result.logits)
