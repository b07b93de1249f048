"""What a run says about itself: baselines, scores per class, rare classes, warnings and output files."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as oracle
from sklearn.linear_model import LogisticRegression
from training_graphs import communities, tables, with_masks

from sparsegnn.data import read
from sparsegnn.train import RECIPES, ResultWarning, TrainError, baselines, fit, plots, predict
from sparsegnn.train.judge import Judge
from sparsegnn.train.metrics import average_precision, macro_f1


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    monkeypatch.setattr(plots, "save", lambda *_: None)


def rare(shares, signal=1.5):
    """Classes of these shares, which the features tell apart in part. The edges are noise."""
    generator = torch.Generator().manual_seed(0)
    data = communities(1200)
    data.y = torch.multinomial(torch.tensor(shares), 1200, True, generator=generator)
    data.x = torch.randn(1200, 4, generator=generator) + signal * torch.eye(4)[data.y] * (data.y > 0)[:, None]
    data.edge_index = data.edge_index[:, :600]
    return data


@pytest.mark.parametrize("seed", range(5))
def test_metrics_are_scikit_learns(seed):
    torch.manual_seed(seed)
    logits, labels = torch.randint(5, (200, 2)).float(), torch.randint(2, (200,))  # many ties
    for positive in 0, 1:
        margin = logits[:, positive] - logits[:, 1 - positive]
        expected = oracle.average_precision_score(labels == positive, margin)
        assert average_precision(logits, labels, positive) == pytest.approx(expected)
    logits, labels = torch.randn(40, 7), torch.randint(6, (40,))
    expected = oracle.f1_score(labels, logits.argmax(1), labels=labels.unique(), average="macro")
    assert macro_f1(logits, labels).item() == pytest.approx(expected)


@pytest.mark.parametrize("sparse", [False, True])
def test_logistic_regression_is_scikit_learns(sparse, monkeypatch):
    monkeypatch.setattr(baselines, "PENALTIES", [1.0])
    dataset = read(communities(features=80 if sparse else 8))
    data, split = dataset.data, dataset.split()
    data.x = (data.x > 1).float() if sparse else data.x
    model = baselines.logistic_regression(data, Judge(data.y, split, 3, "accuracy"))
    x = model.inputs(data.x)
    theirs = LogisticRegression(alpha=1.0, tol=1e-8, max_iter=1000).fit(x[split.train], data.y[split.train])
    np.testing.assert_allclose(
        model(data.x, data.edge_index).softmax(1).detach(), theirs.predict_proba(x), atol=3e-3
    )


def test_every_run_scores_both_baselines_on_its_own_split():
    data = communities()
    both, second = fit(data, epochs=1, runs=2), fit(data, epochs=1, seed=1)
    assert both.outcomes[1].baselines == second.baselines != both.outcomes[0].baselines
    assert both.baselines["label_propagation"].test > 0.9 > both.baselines["features_only"].test > 0.55
    assert fit(communities(features=0), epochs=1).baselines.keys() == {"label_propagation"}


def test_misleading_edge_weights_do_not_weaken_label_propagation():
    data = communities()
    plain = fit(data, epochs=1).baselines["label_propagation"]
    data.edge_weight = torch.where(data.y[data.edge_index[0]] == data.y[data.edge_index[1]], 1.0, 100.0)
    assert fit(data, epochs=1).baselines["label_propagation"] == plain


def test_the_scores_of_each_class_are_those_of_the_predictions():
    result = fit(rare([0.8, 0.2]), "sage", epochs=30)
    table = result.predictions
    test = table[table.split == "test"]
    expected = oracle.precision_recall_fscore_support(test.label, test.prediction, average=None)
    np.testing.assert_allclose(result.per_class.to_numpy().T, expected)
    assert result.average_precision == pytest.approx(
        oracle.average_precision_score(test.label == "1", test.p_1)
    )
    assert result.test == pytest.approx(oracle.roc_auc_score(test.label, test.p_1))
    np.testing.assert_allclose(table.p_0 + table.p_1, 1, atol=2e-6)
    np.testing.assert_allclose(
        table.confidence, table.p_1.where(table.prediction == "1", table.p_0), atol=1e-4
    )


@pytest.mark.parametrize(
    ("shares", "metric"), [([0.96, 0.04], "roc_auc"), ([0.9, 0.05, 0.05], "macro_f1")], ids=["two", "three"]
)
def test_a_short_run_still_predicts_the_rare_classes(tmp_path, shares, metric):
    data = rare(shares, signal=2.5)
    result = fit(data, "mlp", epochs=8, out=tmp_path)
    assert result.metric == metric
    assert (result.logits.argmax(1) > 0).float().mean() < 0.01  # without the weights
    assert result.per_class.f1.min() > 0.3
    assert not any("no node is predicted" in warning for warning in result.warnings)
    assert list(predict(tmp_path, data).prediction) == list(result.predictions.prediction)
    if metric == "macro_f1":
        assert result.test == pytest.approx(result.per_class.f1.mean()) and result.majority < 0.34


def test_even_classes_get_no_weights():
    assert set(fit(communities(), epochs=3).class_weights.values()) == {1}


def test_a_good_run_has_no_warning(recwarn):
    assert fit("cora").warnings == []
    assert not [warning for warning in recwarn if warning.category is ResultWarning]


def leaking():
    data = communities(300)
    data.x[:, :3] += 20 * torch.eye(3)[data.y]
    return data


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        (communities, {"epochs": 4}, "gcn 2x16 was still improving at its last epoch, 4"),
        (
            communities,
            {"model": "mlp"},
            r"label propagation beats the model on the test nodes, with accuracy \d",
        ),
        (leaking, {"epochs": 1}, "the features alone score 100.0%"),
        (
            lambda: rare([0.5, 0.49, 0.01], signal=0),
            {"model": "mlp", "epochs": 20},
            "predicted to be of class '2'",
        ),
    ],
)
def test_doubts_are_warnings_apart_from_the_notes(graph, options, message):
    with pytest.warns(ResultWarning) as issued:
        result = fit(graph(), **options)
    summary = result.summary()
    assert [str(one.message) for one in issued if one.category is ResultWarning] == summary["warnings"]
    assert pd.Series(summary["warnings"]).str.contains(message).any() and summary["notes"] == []
    assert issued[-1].filename == __file__


def test_test_nodes_of_one_class_give_no_roc_auc():
    data = with_masks(communities(classes=2))
    data.y[data.test_mask] = 0
    result = fit(data, epochs=5, runs=2)
    assert result.metric == "roc_auc" and math.isnan(result.test) and "validation roc_auc" in repr(result)
    assert json.loads(json.dumps(result.summary(), allow_nan=False))["test_scores"] == [None, None]


def test_escaped_ids_have_an_exact_copy_that_joins(tmp_path):
    ids = ["@ann", *(f"n{node}" for node in range(149))]
    fit(
        read(*tables(tmp_path, communities(), ids=ids)),
        "gcn",
        epochs=1,
        learn_edges=True,
        out=tmp_path / "run",
    )
    assert pd.read_csv(tmp_path / "run" / "predictions.csv").id[0] == "'@ann"
    assert list(pd.read_parquet(tmp_path / "run" / "predictions.parquet").id) == ids
    assert "@ann" in set(pd.read_parquet(tmp_path / "run" / "learned_edges.parquet").source)

    exact = tmp_path / "labels.exact.parquet"
    exact.write_text("mine")
    with pytest.raises(TrainError, match=r"already holds labels\.exact\.parquet"):
        predict(tmp_path / "run", out=tmp_path / "labels.csv")
    assert exact.read_text() == "mine" and not (tmp_path / "labels.csv").exists()
    predict(tmp_path / "run", out=tmp_path / "labels.csv", overwrite=True)
    assert list(pd.read_parquet(exact).id) == ids


def test_a_class_name_cannot_start_a_cell_of_the_header(tmp_path):
    source = tables(tmp_path, communities(), names=("a;=1", "b", "c"))
    fit(read(*source), "gcn", epochs=1, out=tmp_path / "run")
    assert '"p_a;=1"' in (tmp_path / "run" / "predictions.csv").read_text().splitlines()[0]


def test_an_output_is_in_the_format_of_its_name_or_refused(tmp_path):
    data = communities()
    fit(data, epochs=1, out=tmp_path / "run")
    for name in "o.xlsx", "o.json", "o.parquet.gz":
        with pytest.raises(TrainError, match=r"takes a \.csv, \.tsv or \.parquet file"):
            predict(tmp_path / "run", data, out=tmp_path / name)
    predict(tmp_path / "run", data, out=tmp_path / "o.TSV.gz")
    assert pd.read_csv(tmp_path / "o.TSV.gz", sep="\t").shape == (150, 8)
    assert {path.name for path in tmp_path.iterdir()} == {"run", "o.TSV.gz"}


def test_long_class_names_stay_distinct_in_plots():
    prefix = "http://example.org/ontology/2020/classes/"
    assert plots.short_names([prefix + "Person", prefix + "Place"]) == ["…Person", "…Place"]
    labels = plots.short_names([f"{'a' * 40}{middle}{'z' * 40}" for middle in "12"] + ["other"])
    assert len(set(labels)) == 3 and max(map(len, labels)) < 35


def test_a_run_without_a_test_score_leaves_the_others_theirs():
    data = with_masks(communities(classes=2))
    data.test_mask = torch.stack([data.test_mask, data.test_mask & (data.y == 0)], 1)
    result = fit(data, epochs=5, runs=2)
    assert math.isnan(result.scores[1]) and result.test == result.scores[0] and result.majority == 0.5


@pytest.mark.parametrize("model", RECIPES)
def test_an_untrained_model_starts_at_the_shares_of_rare_classes(model):
    data = rare([0.9, 0.1])
    data.x = torch.zeros_like(data.x)
    result = fit(data, model, layers=2, epochs=1, lr=0.0)
    assert 0.03 < result.predictions.p_1.mean() < 0.25
