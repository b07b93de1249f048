"""Mini-batch training and layer-by-layer inference, against the whole graph."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from training_graphs import communities, figures

from sparsegnn.data import read
from sparsegnn.train import RECIPES, Trainer, TrainError, devices, fit, views
from sparsegnn.train.views import infer

MODELS = [*(replace(recipe, layers=2) for recipe in RECIPES.values()), replace(RECIPES["gcn"], residual=True)]
GRAPHS = ["plain", "weighted", "learned", "featureless"]


def trainers(recipe, kind, fanout=(-1, -1)):
    """The same model, for the whole graph and for one batch of all training nodes."""
    data = communities(60, features=0 if kind == "featureless" else 8, weighted=kind in GRAPHS[1:3])
    data.edge_index = torch.cat([data.edge_index[:, 3:], torch.tensor([[4, 4, 9], [4, 4, 9]])], 1)  # loops
    data.y[20:] = -1
    dataset = read(data)
    learn_edges = kind == "learned" and recipe.model != "mlp"
    recipe = replace(recipe, dropout=0.0, edge_dropout=0.0, learn_edges=learn_edges)
    return dataset.data, *(
        Trainer(recipe, dataset.data, dataset.split(), batch_size=size, fanout=fanout) for size in (None, 60)
    )


@pytest.mark.parametrize("kind", GRAPHS)
@pytest.mark.parametrize("recipe", MODELS, ids=lambda recipe: recipe.name)
def test_all_neighbours_give_the_whole_graphs_gradients_and_outputs(recipe, kind, monkeypatch):
    data, whole, batched = trainers(recipe, kind)
    for trainer in whole, batched:
        trainer.backward(*trainer.batches())
    for name, parameter in whole.parameters.items():
        torch.testing.assert_close(batched.parameters[name].grad, parameter.grad, msg=name)

    monkeypatch.setattr(views, "PIECE_NUMBERS", 1000)
    monkeypatch.setattr(views, "SMALL_INPUT", 500)
    monkeypatch.setattr(views, "PIECE_EDGES", 100)
    model, nodes = whole.model.eval(), torch.randperm(60)[:25]
    for embed in False, True:
        pieces, at_once = (
            infer(model, data, whole.device, piecewise=piecewise, nodes=nodes, embed=embed)
            for piecewise in (True, False)
        )
        torch.testing.assert_close(pieces, at_once)


def test_sampled_propagation_is_unbiased():
    _, whole, batched = trainers(replace(RECIPES["sgc"], layers=1), "plain", fanout=[2])
    seeds = batched.train_nodes
    with torch.no_grad():
        draws = torch.stack([batched.view.training_logits(batched.network, seeds) for _ in range(300)])
    error = draws.mean(0) - whole.view.infer(seeds)
    assert draws.std(0).mean() > 0.05
    assert (error.abs() <= 4 * draws.std(0) / 300**0.5 + 1e-5).all()


def test_an_epoch_sees_each_training_node_once_in_a_new_order():
    dataset = read(communities())
    trainer = Trainer(RECIPES["sage"], dataset.data, dataset.split(), batch_size=32, fanout=[3, 3])
    first = torch.cat([batch.seeds for batch in trainer.batches()])
    trainer.epoch()
    assert torch.equal(first.sort().values, trainer.train_nodes)
    assert not torch.equal(first, torch.cat([batch.seeds for batch in trainer.batches()]))


def mapped(path, data, x):
    np.save(path, x)
    return data.clone().update({"x": np.load(path, mmap_mode="c")})


def test_mapped_half_precision_features_train_like_those_in_memory(tmp_path):
    data, options = communities(), {"batch_size": 32, "fanout": [4, 4, 4], "epochs": 5}
    data.x = data.x.half().float()
    result = fit(mapped(tmp_path / "x.npy", data, data.x.half().numpy()), "sage", **options)
    assert torch.equal(figures(result.history), figures(fit(data, "sage", **options).history))
    assert result.test > 0.85
    assert len(result.model.network.blocks) == 3


@pytest.mark.parametrize("batch_size", [None, 32])
def test_a_bad_number_in_a_mapped_file_is_named(tmp_path, batch_size):
    data = communities()
    data.x[77, 2] = torch.inf
    with pytest.raises(TrainError, match="node 77 is not a finite"):
        fit(mapped(tmp_path / "x.npy", data, data.x.numpy()), batch_size=batch_size)


def test_a_job_that_cannot_fit_says_so_first_and_runs_in_batches(monkeypatch):
    monkeypatch.setattr(devices, "free_bytes", lambda device: 10_000)
    with pytest.raises(TrainError, match=r"batch_size=1024, fanout=\[10, 10\]"):
        fit(communities(), progress=lambda *_: pytest.fail("it trained"))
    assert fit(communities(), batch_size=64, epochs=20).test > 0.8
