"""`auto`: labels and edge statistics as inputs, propagation, the ensemble, and what it does on other graphs."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.data import Data
from training_graphs import communities, tables, with_masks

from sparsegnn.data import TableOptions, read
from sparsegnn.train import (
    Ensemble,
    Interrupted,
    Recipe,
    Trainer,
    TrainError,
    Trial,
    fit,
    job,
    plots,
    predict,
    recipes,
)
from sparsegnn.train.propagation import STEPS, Propagation
from sparsegnn.train.structure import is_directed, statistics_of
from sparsegnn.train.trainer import Epoch

CPU = torch.device("cpu")
LABELS = {"residual": True, "label_rate": 0.5, "layers": 2, "hidden": 16, "dropout": 0.1}


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    """Of `auto`'s recipes, one with edge statistics, one with labels and batch norm, and a plain one."""
    monkeypatch.setattr(plots, "save", lambda *_: None)
    monkeypatch.setattr(recipes, "AUTO", [recipes.AUTO[place] for place in (0, 3, 2)])


def weak_features(**options):
    """The labels of a node's neighbours say much more than any features."""
    data = communities(**options)
    if data.x is not None:
        data.x = torch.randn(
            data.x.shape, generator=torch.Generator().manual_seed(options.get("seed", 0) + 9)
        )
    return data


def auto(data, **options):
    return fit(data, "auto", **{"epochs": 25, "layers": 2, "hidden": 16, "lr": 0.03} | options)


def probabilities(table):
    return torch.tensor(table.filter(like="p_").to_numpy()).float()


@pytest.mark.parametrize("weighted", [False, True])
def test_spreading_is_the_dense_recurrence(weighted):
    data = communities(40, weighted=weighted)
    dense = torch.zeros(40, 40).index_put_(tuple(data.edge_index), data.get("edge_weight", torch.tensor(1.0)))
    dense = dense + dense.T
    scale = dense.sum(1).rsqrt().nan_to_num(posinf=0)
    rows, nodes = torch.randn(40, 5), torch.tensor([7, 39, 0])
    for alpha, ours in zip((0.3, 0.9), Propagation(data, CPU).spread(rows, (0.3, 0.9), nodes), strict=True):
        h = rows
        for _ in range(STEPS):
            h = alpha * (scale[:, None] * dense * scale) @ h + (1 - alpha) * rows
        torch.testing.assert_close(ours, h[nodes])


def test_label_propagation_answers_as_pygs():
    data = with_masks(communities())
    data.edge_index = torch.cat([data.edge_index, data.edge_index.flip(0)], 1).unique(dim=1)
    labels, prior = data.y.where(data.train_mask, -1), torch.ones(3) / 3
    ours = Propagation(data, CPU).of_labels(labels, prior, [0.7])[0, :-1]  # the last node has no edge
    theirs = pyg.LabelPropagation(STEPS, 0.7)(
        data.y, data.edge_index, data.train_mask, post_step=lambda h: h
    )[:-1]
    torch.testing.assert_close(ours.exp(), 0.99 * theirs / theirs.sum(1, True) + 0.01 / 3)


def test_edge_statistics_are_taken_before_repeats_are_merged(tmp_path):
    generator = np.random.default_rng(0)
    edges = pd.DataFrame(generator.integers(8, size=(200, 2)), columns=["source", "target"])
    edges["amount"] = generator.normal(50, 20, 200).round(2)
    edges.to_csv(tmp_path / "edges.csv", index=False)
    dataset = read(tmp_path / "edges.csv", TableOptions(weight="amount", directed=True))
    columns = ["count", "sum", "mean", lambda amounts: amounts.std(ddof=0), "min", "max"]
    expected = np.hstack(
        [edges.query("source != target").groupby(end).amount.agg(columns) for end in ("target", "source")]
    )
    assert dataset.data.num_edges <= 64
    np.testing.assert_allclose(dataset.edge_statistics, expected, rtol=1e-5)


def test_an_undirected_graph_has_the_same_statistics_however_it_is_listed(tmp_path):
    (tmp_path / "once.csv").write_text("source,target\na,b\nb,c\nc,c\nb,d\n")
    (tmp_path / "twice.csv").write_text("source,target\na,b\nb,a\nb,c\nc,b\nc,c\nb,d\nd,b\n")
    once, twice = read(tmp_path / "once.csv"), read(tmp_path / "twice.csv")
    assert once.edge_statistics.tolist() == twice.edge_statistics.tolist() == [[1], [3], [1], [1]]
    assert not is_directed(once.data.edge_index) and is_directed(once.data.edge_index[:, 1:])
    assert torch.equal(statistics_of(once.data), once.edge_statistics)


def test_a_class_that_shows_only_in_repeated_payments_is_learned(tmp_path):
    """Every pair's total is 12. One class pays it at once and the other in four parts."""
    generator = np.random.default_rng(0)
    rows = [
        (node, other, 12 / (1 + 3 * (node % 2)))
        for node in range(120)
        for other in generator.choice(120, 3, replace=False)
        for _ in range(1 + 3 * (node % 2))
    ]
    pd.DataFrame(rows, columns=["source", "target", "amount"]).to_csv(tmp_path / "edges.csv", index=False)
    pd.DataFrame({"id": range(120), "label": np.arange(120) % 2}).to_csv(tmp_path / "nodes.csv", index=False)
    dataset = read(
        tmp_path / "edges.csv", TableOptions(nodes=tmp_path / "nodes.csv", weight="amount", directed=True)
    )
    result = auto(dataset, out=tmp_path / "run")
    assert result.test > 0.98 and result.baselines["label_propagation"].test < 0.8
    data = dataset.data
    for weight in data.edge_weight, None:  # the statistics are the stored ones either way
        assert (result.model(None, data.edge_index, weight).argmax(1) == data.y).float().mean() > 0.95
    torch.testing.assert_close(result.model(None, data.edge_index, data.edge_weight), result.logits)
    pd.testing.assert_frame_equal(predict(tmp_path / "run"), result.predictions)


def test_outgoing_edges_are_read_only_with_both_directions():
    """A node's class is the sign of the feature of the node that it points to."""
    generator = torch.Generator().manual_seed(0)
    x, target = torch.randn(300, 1, generator=generator), torch.randint(300, (300,), generator=generator)
    data = Data(x=x, edge_index=torch.stack([torch.arange(300), target]), y=(x[target, 0] > 0).long())
    options = {"residual": True, "layers": 1, "hidden": 16, "dropout": 0.0, "epochs": 40}
    assert (
        fit(data, "sage", both_directions=True, **options).test
        > 0.95
        > 0.7
        > fit(data, "sage", **options).test
    )
    assert auto(data).best.recipe.both_directions


@pytest.mark.parametrize("batch_size", [None, 30])
def test_the_loss_is_of_hidden_training_labels_and_no_others_are_shown(batch_size, monkeypatch):
    dataset = read(communities())
    data, split = dataset.data, dataset.split()
    recipe = Recipe(model="sage", **LABELS | {"dropout": 0.0}, lr=0.0)
    trainer = Trainer(recipe, data, split, batch_size=batch_size, fanout=[-1, -1])
    shown, show = [], trainer.view.show
    monkeypatch.setattr(trainer.view, "show", lambda labels: (shown.append(labels), show(labels)))
    losses = [trainer.epoch().train_loss for _ in range(2)]
    first, evaluation, second, _ = shown
    assert torch.equal(evaluation >= 0, split.train) and not torch.equal(first, second)
    assert 30 < (first >= 0).sum() < 60 and not (first >= 0)[~split.train].any()
    hidden = split.train & (first < 0)
    expected = torch.nn.functional.cross_entropy(trainer.model.run(data, first)[hidden], data.y[hidden])
    assert losses[0] == pytest.approx(expected.item(), abs=1e-5 if batch_size is None else 0.05)


@pytest.mark.parametrize("features", [8, 0])
def test_no_node_is_answered_from_its_own_label(features):
    data = weak_features(features=features)
    result = auto(data)
    assert result.model.knows_nodes and result.test > 0.9
    for node in result.split.train.nonzero()[:3, 0]:
        model = copy.deepcopy(result.model)
        model.known.labels[node] = (model.known.labels[node] + 1) % 3
        logits = model(data.x, data.edge_index)
        torch.testing.assert_close(logits[node], result.logits[node])
        assert (logits - result.logits).abs().max() > 1e-3


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("change", ["shuffled", "one class", "blank"])
def test_changing_test_labels_changes_no_prediction(classes, change):
    data = with_masks(weak_features(classes=classes))
    data.y[data.y.eq(1) & (torch.arange(150) > 40)] = 0  # so that class weights are chosen too
    replaced = {"shuffled": data.y[torch.randperm(150)], "one class": 1, "blank": -1}[change]
    other = data.clone().update({"y": torch.where(data.test_mask, replaced, data.y)})
    one, two = (auto(graph, epochs=6, runs=2) for graph in (data, other))
    assert torch.equal(one.logits, two.logits)
    pd.testing.assert_frame_equal(
        one.predictions.drop(columns="label"), two.predictions.drop(columns="label")
    )


@pytest.mark.parametrize(("classes", "noise"), [(3, False), (3, True), (2, False), (2, True)])
def test_auto_never_loses_to_a_baseline_on_validation(classes, noise):
    """Networks of two epochs are far worse than one of the baselines."""
    data = communities(classes=classes) if noise else weak_features(classes=classes)
    if noise:
        data.edge_index = torch.randint(150, (2, 900))
    for outcome in auto(data, epochs=2, lr=1e-3, runs=3).outcomes:
        assert outcome.scores.val >= max(scores.val for scores in outcome.baselines.values()) > 0.6


@pytest.mark.parametrize(
    ("graph", "options"),
    [({}, {}), ({"features": 0}, {}), ({"weighted": True}, {"learn_edges": True}), ({}, {"batch_size": 40})],
    ids=str,
)
def test_an_ensemble_is_called_saved_and_pickled_like_any_model(tmp_path, graph, options):
    data = weak_features(**graph)
    result = auto(data, out=tmp_path, epochs=8, **options)
    assert isinstance(result.model, Ensemble)
    assert sum(vote.weight for vote in result.model.votes) == pytest.approx(1)
    for model in result.model, pickle.loads(pickle.dumps(result.model)):
        torch.testing.assert_close(
            model(data.x, data.edge_index, data.edge_weight), result.logits, atol=1e-4, rtol=0
        )
    right = result.predicted == data.y
    assert result.test == pytest.approx(right[result.split.test].float().mean().item())
    pd.testing.assert_frame_equal(predict(tmp_path, data), result.predictions)
    again = auto(
        data, out=tmp_path, epochs=8, resume=True, progress=lambda *_: pytest.fail("it trained"), **options
    )
    assert torch.equal(again.logits, result.logits) and again.summary() == result.summary()


def test_an_ensemble_has_gradients_for_saliency():
    data = communities()
    x = data.x.clone().requires_grad_()
    auto(data).model(x, data.edge_index)[5, 0].backward()
    assert x.grad.isfinite().all() and x.grad[5].any()


@pytest.mark.parametrize("model", ["auto", "sage"])
def test_predict_uses_the_stored_labels_by_id_and_no_others(tmp_path, model):
    data = weak_features()
    options = {"epochs": 25, "lr": 0.03, "out": tmp_path / "run"} | (LABELS if model == "sage" else {})
    result = fit(read(*tables(tmp_path / "old", data)), model, **options)
    assert result.model.knows_nodes and result.outcome.label_free.val > 0.6
    relabelled = data.clone().update({"y": (data.y + 1) % 3})
    table = predict(tmp_path / "run", *tables(tmp_path / "new", relabelled, order=range(149, -1, -1)))
    torch.testing.assert_close(probabilities(table).flip(0), result.logits.exp(), atol=1e-4, rtol=0)
    assert table.attrs["warnings"] == []


@pytest.mark.parametrize("features", [8, 0])
@pytest.mark.parametrize("ids", ["new", "same numbers"])
def test_another_graph_gets_the_label_free_model(tmp_path, features, ids):
    """It is the same graph with its nodes renumbered, so labels taken by position would be wrong."""
    data = weak_features(features=features)
    old_ids = [f"v{1001 + 3 * node}" for node in range(150)] if ids == "same numbers" else None
    result = auto(read(*tables(tmp_path / "old", data, ids=old_ids)), out=tmp_path / "run")
    order = torch.randperm(150)
    other = data.subgraph(order)
    table = predict(
        tmp_path / "run", *tables(tmp_path / "new", other, ids=old_ids or list(map(str, range(150))))
    )
    assert "label-free model" in table.attrs["warnings"][-1]
    alone = copy.deepcopy(result.model)
    alone.votes = alone.label_free
    assert result.model.knows_nodes and not alone.knows_nodes
    graph = result.dataset.data.clone().update({"statistics": result.dataset.edge_statistics})
    expected = alone.run(graph.update({"places": torch.arange(150)}), type(alone.members[0]).run, CPU)
    torch.testing.assert_close(probabilities(table), expected[order].exp(), atol=1e-4, rtol=0)


def test_the_model_keeps_its_labels_from_new_features_on_the_same_edges():
    data = weak_features()
    model = auto(data).model
    blind = copy.deepcopy(model)
    blind.known.labels.clamp_(max=0)
    other, nudged = torch.randn_like(data.x), data.x + 0.01 * torch.randn_like(data.x)
    assert torch.equal(model(other, data.edge_index), blind(other, data.edge_index))
    assert (model(nudged, data.edge_index[:, 9:]).argmax(1) == data.y).float().mean() > 0.9


def test_new_nodes_near_the_training_graph_get_labels_and_an_island_does_not(tmp_path):
    grown = weak_features()
    result = auto(read(*tables(tmp_path / "old", grown.subgraph(torch.arange(120)))), out=tmp_path / "run")
    table = predict(tmp_path / "run", *tables(tmp_path / "new", grown))
    truth = [("red", "green", "blue")[label] for label in grown.y[120:]]
    assert result.model.knows_nodes and (table.prediction[120:] == truth).mean() > 0.85
    assert [warning[:20] for warning in table.attrs["warnings"]] == ["1 of the 150 nodes a"]


def test_an_embedding_does_not_hold_its_nodes_own_label():
    result = fit(weak_features(), "gcn", epochs=10, **LABELS)
    node = result.split.train.nonzero()[0, 0]
    before = torch.tensor(result.embeddings)
    result.model.known.labels[node] = (result.model.known.labels[node] + 1) % 3
    after = result.embed(torch.arange(150))
    torch.testing.assert_close(after[node], before[node])
    assert (after - before).abs().max() > 1e-3


def test_a_graph_without_the_training_nodes_gets_the_label_free_model_and_its_class_weights(tmp_path):
    data = communities(300, classes=2)
    data.y[(data.y == 1) & (torch.arange(300) > 80)] = -1
    data.y[::10] = -1  # as the tables have it
    ids = [f"{'ab'[node % 2]}{node}" for node in range(300)]
    result = fit(
        read(*tables(tmp_path / "old", data, ids=ids, names=("a", "b", ""))),
        "sage",
        epochs=6,
        out=tmp_path / "run",
        **LABELS,
    )
    rest = (~result.split.train).nonzero()[:, 0]
    source = tables(
        tmp_path / "new", data.subgraph(rest), ids=[ids[node] for node in rest], names=("a", "b", "")
    )
    table = predict(tmp_path / "run", *source)
    assert table.attrs["warnings"][-1].startswith(f"{len(rest)} of the {len(rest)} nodes are out of reach")
    own, others = result.outcome.label_free_weights, result.outcome.class_weights
    assert own != others and list(table.prediction == "b") == list(table.p_b * own[1] > table.p_a * own[0])


def test_the_model_takes_appended_nodes_smaller_graphs_and_other_weights():
    data = weak_features(weighted=True)
    result = auto(data)
    grown = result.model(torch.cat([data.x, data.x[:1]]), data.edge_index, data.edge_weight)
    torch.testing.assert_close(grown[:150], result.logits)
    other = data.clone().update({"edge_weight": data.edge_weight.flip(0)})
    assert torch.equal(result.model.known.statistics_for(other), statistics_of(other))
    featureless = auto(weak_features(features=0), epochs=2).model
    assert featureless(None, communities(60, seed=5).edge_index).shape == (59, 3)  # the last node has no edge


def test_ctrl_c_in_the_last_inference_keeps_the_model(monkeypatch):
    logits_of = job.logits_of

    def once(*_):
        monkeypatch.setattr(job, "logits_of", logits_of)
        raise KeyboardInterrupt

    monkeypatch.setattr(job, "logits_of", once)
    with pytest.raises(Interrupted) as stop:
        auto(communities(), epochs=3)
    assert torch.equal(stop.value.result.logits, auto(communities(), epochs=3).logits)


def test_a_label_rate_of_zero_keeps_auto_label_free():
    result = auto(weak_features(), label_rate=0.0)
    assert not result.model.knows_nodes and result.outcome.label_free is None


def test_a_trial_is_behind_once_its_recent_gain_would_not_catch_up():
    def trial(scores):
        made = Trial(0, recipes.AUTO[0])
        for score in scores:
            if made.record(Epoch(1, 1, score, 1)):
                made.best_epoch = len(made.history)
        return made

    assert trial([0.6] * 80).is_behind(0.8, 1000)
    assert not trial([0.6] * 79).is_behind(0.8, 1000)
    assert not trial(np.linspace(0.2, 0.62, 80)).is_behind(0.8, 1000)
    assert not trial([0.76] * 80).is_behind(0.8, 50)


def test_auto_stops_a_weak_candidate_early(monkeypatch):
    weak = Recipe(model="mlp", select="score", patience=500, epochs=500)
    monkeypatch.setattr(recipes, "AUTO", [Recipe(model="gcn", epochs=60), weak])
    data = communities()
    data.x = data.x + torch.randn_like(data.x)
    last = fit(data, "auto").trials[-1]
    assert last.stop == "behind" and len(last.history) < 200


def test_batch_norm_is_returned_with_the_statistics_of_its_best_epoch():
    data = communities()
    result = fit(data, "gcn", residual=True, batch_norm=True, root_weight=True, epochs=60, lr=0.05)
    val = result.split.val
    loss = torch.nn.functional.cross_entropy(result.model(data.x, data.edge_index)[val], data.y[val])
    assert result.best.best_epoch < 60
    assert loss.item() == pytest.approx(min(epoch.val_loss for epoch in result.history), abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_rate": 0.5}, "label_rate needs residual=True"),
        ({"residual": True, "label_rate": 1.0}, "below 1"),
        ({"residual": True, "batch_norm": True, "batch_size": 9}, "batch_norm needs the whole graph"),
        ({"residual": True, "both_directions": True, "learn_edges": True}, "cannot be combined"),
    ],
)
def test_options_that_do_not_go_together_are_named(options, message):
    with pytest.raises(TrainError, match=message):
        fit(communities(), "gcn", **options)
