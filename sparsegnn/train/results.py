"""What training returns."""

import copy
import math
import statistics
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sparsegnn.data import Dataset, Split
from sparsegnn.data.summary import describe
from sparsegnn.train import devices, labelling
from sparsegnn.train.doubts import doubts_about
from sparsegnn.train.ensemble import Ensemble, members_of
from sparsegnn.train.features import one_hot
from sparsegnn.train.judge import Scores, mean_score
from sparsegnn.train.metrics import average_precision, class_counts
from sparsegnn.train.model import NodeClassifier
from sparsegnn.train.recipes import Settings
from sparsegnn.train.saved_run import SavedRun, fingerprint, ids_to_keep, origin_of
from sparsegnn.train.tables import PARTS, decide, prediction_table
from sparsegnn.train.trainer import Epoch
from sparsegnn.train.trials import Outcome, Trial
from sparsegnn.train.views import infer


@dataclass
class Result:
    """The scores of every run, and the model of the run that did best on validation.

    Attributes:
        model: In evaluation mode. Call it on raw features and `edge_index`. It is an `Ensemble` for "auto", and
            for a recipe that reads labels or edge statistics.
        logits: `[N, classes]`, that model's output for every node.
        outcome: What the run that made the model came to, and `split` its masks. `outcomes` has every run's.
        trials: Every recipe that was trained, in every run.
        metric: "accuracy", "roc_auc" for two classes, or "macro_f1" if one of more classes dominates.
        majority: The test score of always answering the commonest training class, averaged over runs.
    """

    model: NodeClassifier | Ensemble
    logits: Tensor
    outcome: Outcome
    split: Split
    outcomes: list[Outcome]
    trials: list[Trial]
    dataset: Dataset
    settings: Settings
    metric: str
    majority: float
    backend: str
    interrupted: bool

    @property
    def best(self) -> Trial:
        """The trial that made the model or, of an ensemble, the network that counts most."""
        return self.trials[self.outcome.trial]

    @property
    def runs(self) -> list[Trial]:
        """As `best`, for each run."""
        return [self.trials[outcome.trial] for outcome in self.outcomes]

    @property
    def scores(self) -> list[float]:
        """The test score of each run, from 0 to 1. It is NaN where the test nodes cannot give one."""
        return [outcome.scores.test for outcome in self.outcomes]

    @property
    def test(self) -> float:
        """The mean test score over the runs that have one, from 0 to 1."""
        return mean_score(self.scores)

    @property
    def test_std(self) -> float:
        """The sample standard deviation of `scores`, or 0 for a single run."""
        defined = [score for score in self.scores if not math.isnan(score)]
        return statistics.stdev(defined) if len(defined) > 1 else 0.0

    @property
    def val(self) -> float:
        """The mean validation score over the runs, from 0 to 1."""
        return statistics.fmean(outcome.scores.val for outcome in self.outcomes)

    @property
    def baselines(self) -> dict[str, Scores]:
        """The mean `val` and `test` scores of "label_propagation" and, if there are features, "features_only"."""
        scored = [outcome.baselines for outcome in self.outcomes if outcome.baselines]
        return {
            name: Scores(*map(mean_score, zip(*(run[name] for run in scored), strict=True)))
            for name in self.outcome.baselines
        }

    @property
    def history(self) -> list[Epoch]:
        """The losses, validation score and time of each epoch of `best`."""
        return self.best.history

    @property
    def epoch_ms(self) -> float:
        """The median time of an epoch over `runs`, in milliseconds, evaluation included."""
        return statistics.median(epoch.ms for trial in self.runs for epoch in trial.history)

    @property
    def class_weights(self) -> dict[str, float]:
        """A node is predicted to be of the class whose probability times this weight is largest."""
        return dict(zip(self.dataset.class_names, self.outcome.class_weights, strict=True))

    @cached_property
    def predicted(self) -> Tensor:
        """[N]: the number of each node's predicted class."""
        return decide(self.logits, self.outcome.class_weights)

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """A row per node: id, prediction, confidence, label, split, and each class's probability as p_CLASS."""
        return prediction_table(
            self.dataset, self.logits, self.predicted, self.dataset.class_names, self.parts
        )

    @cached_property
    def embeddings(self) -> np.ndarray:
        """[N, F], in the order of `predictions`: the input of the last layer of the network of `best`.

        No node's row rests on its own label.
        """
        return self.embed(torch.arange(len(self.logits))).numpy()

    @property
    def parts(self) -> Tensor:
        """[N] int8: 0, 1 or 2 for a training, validation or test node, else -1. A test node may have no label."""
        parts = torch.full(self.split.train.shape, -1, dtype=torch.int8)
        if (splits := self.dataset.splits) is not None:
            parts[splits[self.outcome.run % len(splits), PARTS.index("test")]] = PARTS.index("test")
        for number, mask in enumerate(self.split[:3]):
            parts[mask] = number
        return parts

    @property
    def scored_on(self) -> str:
        """The nodes that `per_class` and `average_precision` describe: "test", or without any "validation"."""
        return "test" if self.split.test.any() else "validation"

    @property
    def scored_nodes(self) -> Tensor:
        """bool [N]: the nodes that `scored_on` names."""
        return self.split.test if self.scored_on == "test" else self.split.val

    @cached_property
    def per_class(self) -> pd.DataFrame:
        """Each class's precision, recall, f1 and count of nodes. A ratio of no nodes is NaN."""
        nodes = self.scored_nodes
        classes = self.dataset.class_names
        choices = one_hot(self.predicted[nodes], len(classes)).byte()
        right, predicted, actual = (
            count.double() for count in class_counts(choices, self.dataset.data.y[nodes])
        )
        columns = {
            "precision": right / predicted,
            "recall": right / actual,
            "f1": 2 * right / (predicted + actual),
            "nodes": actual.long(),
        }
        return pd.DataFrame(
            {name: column.numpy() for name, column in columns.items()}, pd.Index(classes, name="class")
        )

    @property
    def rarer_class(self) -> str | None:
        """Of two classes, the one with fewer training nodes. None for more classes."""
        if len(self.dataset.class_names) != 2:
            return None
        ones = self.dataset.data.y[self.split.train].float().mean()
        return self.dataset.class_names[int(ones <= 0.5)]

    @property
    def average_precision(self) -> float:
        """The average precision for `rarer_class`. NaN for more than two classes."""
        if self.rarer_class is None:
            return math.nan
        positive = self.dataset.class_names.index(self.rarer_class)
        return average_precision(
            self.logits[self.scored_nodes], self.dataset.data.y[self.scored_nodes], positive
        )

    @cached_property
    def warnings(self) -> list[str]:
        """The reasons to doubt this result. `fit` also issues each as a `ResultWarning`."""
        return list(doubts_about(self))

    def embed(self, nodes: Tensor) -> Tensor:
        """The rows of `embeddings` for `nodes` [n], without computing or keeping the others' last layer."""
        graph = labelling.graph_of(self.dataset)
        first = members_of(self.model)[0]
        piecewise = self.settings.batch_size is not None

        def rows(labels: Tensor | None) -> Tensor:
            return infer(
                first,
                graph,
                first.edge_unit.device,
                piecewise=piecewise,
                labels=labels,
                nodes=nodes,
                embed=True,
            )

        if isinstance(self.model, Ensemble) and first.recipe.label_rate:
            return self.model.known.without_own_labels(rows, graph.places, nodes)
        return rows(None)

    def predict(self, data: Any = None, **tables: Any) -> pd.DataFrame:
        """Label a newer graph, as `sparsegnn.predict` does with a saved run. With no arguments, `predictions`.

        Args:
            data: A graph with the same columns as in training, in any form that `fit` takes.
            **tables: Fields of `TableOptions`, such as `nodes`.
        """
        if data is None and not tables:
            return self.predictions.copy()
        dataset = self.dataset
        saved = SavedRun(
            model=copy.deepcopy(self.model),
            classes=dataset.class_names,
            class_weights=self.outcome.class_weights,
            label_free_weights=self.outcome.label_free_weights,
            encoding=dataset.encoding,
            origin=origin_of(dataset.origin),
            fingerprint=fingerprint(dataset),
            sampled=self.settings.batch_size is not None,
            parts=self.parts,
            node_ids=ids_to_keep(self.model, dataset),
        )
        with devices.working_on(members_of(self.model)[0].edge_unit.device, labelling.MEMORY_HINT) as device:
            newer = labelling.newer_dataset(saved, data, labelling.table_options(tables))
            table = labelling.label(saved, newer, device, expect_unchanged=False)
        labelling.warn(table.attrs["warnings"])
        return table

    def summary(self) -> dict[str, Any]:
        """The figures as plain data, as `--json` prints them. A figure that is undefined is None."""
        outcome = self.outcome
        figures = {
            "model": self.best.recipe.model,
            "recipe": self.best.recipe.name,
            "ensemble": [{"name": name, "weight": weight} for name, weight in outcome.members],
            "split": self.split.description,
            "metric": self.metric,
            "test": self.test,
            "test_std": self.test_std,
            "test_scores": self.scores,
            "val": self.val,
            "majority": self.majority,
            "baselines": {name: scores._asdict() for name, scores in self.baselines.items()},
            "label_free": outcome.label_free and outcome.label_free._asdict(),
            "per_class": self.per_class.to_dict("index"),
            "average_precision": self.average_precision,
            "class_weights": self.class_weights,
            "runs": len(self.runs),
            "epochs": len(self.history),
            "best_epoch": self.best.best_epoch,
            "epoch_ms": self.epoch_ms,
            "backend": self.backend,
            "interrupted": self.interrupted,
            "warnings": self.warnings,
        }
        return describe(self.dataset) | _without_nan(figures)

    def __repr__(self) -> str:
        name = (
            f"ensemble of {len(self.outcome.members)}"
            if len(self.outcome.members) > 1
            else self.best.recipe.name
        )
        part, score = ("validation", self.val) if math.isnan(self.test) else ("test", self.test)
        return f"Result({name}, {part} {self.metric} {score:.4f}, runs={len(self.runs)})"


def _without_nan(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_nan, value))
    return None if isinstance(value, float) and math.isnan(value) else value


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during training.

    Attributes:
        result: The best model so far.
        saved: Whether it is in `out`. A finished run there is kept instead, beside this job's checkpoint.
    """

    def __init__(self, result: Result, saved: bool = False) -> None:
        super().__init__()
        self.result = result
        self.saved = saved
