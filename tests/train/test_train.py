"""`fit`: the models, the choice of epoch and recipe, and the scores."""

import math
import subprocess
import sys
from dataclasses import replace

import pytest
import scipy.stats
import torch
import torch_geometric.nn as pyg
from training_graphs import communities, figures, with_masks

import sparsegnn
from sparsegnn.data import read
from sparsegnn.train import RECIPES, Interrupted, Trainer, TrainError, devices, fit
from sparsegnn.train.metrics import roc_auc


def test_gcn_reaches_its_published_accuracy_on_citeseer():
    result = sparsegnn.fit("citeseer", runs=3)
    assert result.test > 0.70
    assert result.test_std == pytest.approx(torch.tensor(result.scores).std().item(), rel=1e-3)


def test_gcn_trains_step_for_step_like_the_pyg_script():
    dataset = read("cora")
    data, split = dataset.data, dataset.split()
    trainer = Trainer(replace(RECIPES["gcn"], dropout=0.0), data, split)
    first, second = pyg.GCNConv(1433, 16), pyg.GCNConv(16, 7)
    for theirs, block in zip((first, second), trainer.model.network.blocks, strict=True):
        theirs.load_state_dict(block.conv.state_dict())
    groups = [{"params": first.parameters(), "weight_decay": 5e-4}, {"params": second.parameters()}]
    optimizer, x = torch.optim.Adam(groups, lr=0.01), data.x / data.x.sum(1, keepdim=True)

    def loss(mask):
        logits = second(first(x, data.edge_index).relu(), data.edge_index)
        return torch.nn.functional.cross_entropy(logits[mask], data.y[mask])

    for _ in range(8):
        optimizer.zero_grad()
        (train_loss := loss(split.train)).backward()
        optimizer.step()
        assert trainer.epoch()[:2] == pytest.approx((train_loss.item(), loss(split.val).item()), abs=1e-5)


@pytest.mark.parametrize(("name", "layer"), [("appnp", pyg.APPNP(10, 0.1)), ("sgc", pyg.APPNP(2, 0.0))])
def test_single_steps_add_up_to_pygs_propagation(name, layer):
    data = communities(weighted=True)
    model = fit(data, name, epochs=3).model
    expected = layer(
        model.network.encoder(model.inputs(data.x)),
        data.edge_index,
        data.edge_weight / data.edge_weight.mean(),
    )
    expected = expected if model.network.head is None else model.network.head(expected)
    torch.testing.assert_close(model(data.x, data.edge_index, data.edge_weight), expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in RECIPES if name != "gcnii"),
        ("gcnii", {"layers": 4}),
        ("gat", {"residual": True}),
        ("sage", {"learn_edges": True}),
    ],
)
def test_each_model_learns_and_is_returned_as_of_its_best_epoch(name, options):
    data = communities()
    result = fit(data, name, epochs=40, **options)
    assert result.test >= (0.65 if name == "mlp" else 0.85)
    logits, (_, val, test, _) = result.model(data.x, data.edge_index), result.split
    torch.testing.assert_close(logits, result.logits)
    assert result.test == pytest.approx((logits.argmax(1) == data.y)[test].float().mean().item())
    loss = torch.nn.functional.cross_entropy(logits[val], data.y[val]).item()
    assert loss == pytest.approx(min(epoch.val_loss for epoch in result.history), abs=1e-5)


def test_learned_edges_turn_down_links_between_classes():
    data = communities()
    weight = fit(data, "gcn", learn_edges=True).model.network.adjacency.edge_weight.detach()
    within = data.y[data.edge_index[0]] == data.y[data.edge_index[1]]
    assert scipy.stats.mannwhitneyu(weight[within], weight[~within], alternative="greater").pvalue < 1e-6


def test_a_graph_without_features_is_learned_from_its_structure():
    data = communities(features=0)
    result = fit(data, epochs=60)
    assert result.test > 0.85
    torch.testing.assert_close(result.model(None, data.edge_index), result.logits)


def test_auto_keeps_to_the_models_that_take_negative_weights():
    data = communities(weighted=True)
    data.edge_weight[5] = -2
    assert {trial.recipe.model for trial in fit(data, "auto", epochs=2).trials} == {"sage", "mlp"}
    with pytest.raises(TrainError, match="from {} to {} weighs -2".format(*data.edge_index[:, 5])):
        fit(data, "gat")
    with pytest.raises(TrainError, match="weighs 0, but learn_edges=True"):
        fit(data.update({"edge_weight": data.edge_weight.relu()}), learn_edges=True)


def test_the_units_of_features_and_weights_do_not_matter():
    data = communities(weighted=True)
    scaled = data.clone().update(
        {"x": data.x * torch.logspace(1, 6, 8) + 1000, "edge_weight": data.edge_weight * 500}
    )
    torch.testing.assert_close(fit(scaled, epochs=9).logits, fit(data, epochs=9).logits, atol=1e-3, rtol=0)


def test_test_labels_reach_nothing_but_the_test_score():
    data = with_masks(communities())
    other = data.clone().update({"y": torch.where(data.test_mask, (data.y + 1) % 3, data.y)})
    one, two = (fit(graph, "auto", runs=2, epochs=6) for graph in (data, other))
    assert torch.equal(one.logits, two.logits)
    assert one.test > 0.6 > two.test


def test_a_seed_repeats_and_the_callers_generator_is_left_alone():
    data, state = communities(), torch.get_rng_state()
    both, second = fit(data, "gat", runs=2, epochs=5), fit(data, "gat", seed=1, epochs=5)
    assert torch.equal(figures(both.runs[1].history), figures(second.history))
    assert not torch.equal(figures(both.runs[0].history), figures(second.history))
    assert torch.equal(torch.get_rng_state(), state)


def test_dropout_is_fresh_in_each_epoch():
    history = fit(communities(), lr=0.0, epochs=6).history
    assert len({epoch.train_loss for epoch in history}) == 6
    assert len({epoch.val_loss for epoch in history}) == 1


def test_patience_stops_training():
    best = fit(communities(), lr=0.3, patience=5, select="score", epochs=5000).best
    assert (best.stop, len(best.history)) == ("patience", best.best_epoch + 5)
    assert best.val == max(epoch.val_score for epoch in best.history)


def test_auto_picks_on_validation_and_finds_that_the_edges_are_noise():
    data = communities()
    data.x = data.x + 2 * torch.eye(3, 8)[data.y]
    data.edge_index = torch.randint(150, (2, 2000))
    result = fit(data, "auto", epochs=25)
    assert len(result.trials) > 4
    assert result.val >= result.baselines["features_only"].val > result.baselines["label_propagation"].val
    assert result.test > 0.9 > fit(data, "gcn", epochs=25).test


def test_auto_leaves_out_the_recipes_that_a_flag_does_not_suit():
    trials = fit(communities(), "auto", epochs=1, hidden=6, learn_edges=True).trials
    assert {trial.recipe.model for trial in trials} == {"sage", "gcn", "appnp"}


def test_auto_counts_its_budget_and_the_clock_is_a_backstop(monkeypatch):
    monkeypatch.setattr(devices, "epoch_seconds", lambda *_: 1000.0)
    assert len(fit(communities(), "auto", epochs=5, time_budget=20_000).trials) == 2
    (only,) = fit(communities(), "auto", time_budget=1e-9).trials
    assert (only.stop, len(only.history)) == ("time", 1)


def test_two_classes_are_scored_by_roc_auc():
    result = fit(communities(classes=2), epochs=20)
    assert (result.metric, result.majority) == ("roc_auc", 0.5)
    logits, labels = torch.randint(4, (300, 2)).float(), torch.randint(2, (300,))  # many ties
    positive, negative = ((logits[:, 1] - logits[:, 0])[labels == label] for label in (1, 0))
    wins = scipy.stats.mannwhitneyu(positive, negative).statistic
    assert roc_auc(logits, labels).item() == pytest.approx(wins / (len(positive) * len(negative)))


def test_the_baseline_answers_the_commonest_training_class():
    data = with_masks(communities())
    data.y[:30], data.y[data.test_mask] = 2, torch.tensor([2] * 6 + [0] * 24)
    assert fit(data, epochs=1).majority == pytest.approx(0.2)


def test_ctrl_c_keeps_the_best_model_so_far():
    def interrupt(trial, epochs):
        if epochs == 7:
            raise KeyboardInterrupt

    with pytest.raises(Interrupted) as caught:
        fit(communities(), runs=3, progress=interrupt)
    assert caught.value.result.interrupted
    assert torch.equal(caught.value.result.logits, fit(communities(), epochs=7).logits)


def test_a_loss_that_diverges_is_an_error():
    with pytest.raises(TrainError, match="not finite"):
        fit(communities(), lr=1e38)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "gnc"}, "unknown model 'gnc'; choose from auto, gcn"),
        ({"hiden": 3}, "unknown option 'hiden'"),
        ({"dropout": 1.0}, "dropout must be at least 0 and below 1"),
        ({"lr": math.nan}, "lr must be"),
        ({"epochs": 0}, "epochs must be at least 1"),
        ({"runs": 0}, "runs must be above 0"),
        ({"model": "gat", "hidden": 12}, "multiple of heads"),
        ({"model": "mlp", "learn_edges": True}, "does not use the edges"),
        ({"fanout": [5]}, "fanout needs batch_size"),
        ({"batch_size": 8, "fanout": [5], "layers": 2}, "each of the 2 layers"),
        ({"device": "gpu"}, "unknown device 'gpu'"),
        ({"device": "cuda:99"}, "cuda"),
        ({"resume": True}, "resume=True needs the out folder"),
        ({"hidden": 10**10}, r"needs at least .* GB.*batch_size=1024, fanout=\[10, 10\]"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(TrainError, match=message):
        fit(communities(), **options)


def test_one_class_is_an_error():
    with pytest.raises(TrainError, match="same class"):
        fit(communities(classes=1))


def test_fit_and_predict_are_the_functions_even_if_their_modules_are_imported_first():
    script = """
import inspect, sparsegnn.train.predict, sparsegnn.train.fit
from sparsegnn.train import fit, predict
assert inspect.isfunction(fit) and inspect.isfunction(predict)
assert fit is sparsegnn.fit is sparsegnn.train.fit and predict is sparsegnn.train.predict
"""
    subprocess.run([sys.executable, "-c", script], check=True)
