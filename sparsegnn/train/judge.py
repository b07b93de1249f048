"""How a run is scored, and the class weights that keep rare classes in its predictions."""

import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsegnn.data import Dataset, Split
from sparsegnn.train.metrics import METRICS, accuracy, macro_f1
from sparsegnn.train.recipes import TrainError

DOMINANT = 0.75  # a class with this share of the nodes makes accuracy a poor score
RARE = 2 / 3  # of an even share
TRIED_WEIGHTS = 100
LEAST_GAIN = 0.02  # of macro F1, for which accuracy may be traded
ACCURACY_PRICE = 2  # in macro F1


class Scores(NamedTuple):
    """A score on the validation nodes and one on the test nodes, from 0 to 1. `test` is NaN if undefined."""

    val: float
    test: float


def mean_score(scores: Iterable[float]) -> float:
    """The mean of those `scores` that are defined, or NaN if none is."""
    defined = [score for score in scores if not math.isnan(score)]
    return statistics.fmean(defined) if defined else math.nan


def choose_metric(dataset: Dataset, splits: list[Split]) -> str:
    """ROC AUC for two classes, macro F1 if one of more classes dominates, else accuracy."""
    y = dataset.data.y
    if len(y[y >= 0].unique()) < 2:
        raise TrainError(
            f"every labelled node of {dataset.name} has the same class, so there is nothing to learn"
        )
    if len(dataset.class_names) == 2:
        return "roc_auc" if all(len(y[split.val].unique()) == 2 for split in splits) else "accuracy"
    counts = y[splits[0].train].bincount()
    return "macro_f1" if counts.max() >= DOMINANT * counts.sum() else "accuracy"


def class_rarity(counts: Tensor) -> Tensor:
    """[classes]: the logarithm of the largest of `counts` over each. All are 0 unless some class is rare.

    A class without training nodes cannot be learned, and gets 0.
    """
    seen = counts > 0
    has_rare = counts[seen].min() < RARE * counts.sum() / seen.sum()
    return torch.log(counts.max() / counts.clamp(min=1)).float().where(seen & has_rare, 0)


class Judge:
    """Scores logits on one split. All that it chooses, it chooses on the validation nodes."""

    def __init__(self, y: Tensor, split: Split, classes: int, metric: str) -> None:
        self.metric = metric
        self.classes = classes
        self.train_labels = y.where(split.train, -1)  # [N]
        self.val_nodes = split.val.nonzero()[:, 0]
        self.test_nodes = split.test.nonzero()[:, 0]
        self.val_labels = y[self.val_nodes]
        self._test_labels = y[self.test_nodes]
        self.counts = y[split.train].bincount(minlength=classes)
        self.prior = (self.counts + 0.5).float() / (self.counts + 0.5).float().sum()  # never 0

    def validation(self, val_logits: Tensor) -> float:
        """The score of the validation nodes' logits [n, classes]. Macro F1 is at its best class weights."""
        if self.metric == "macro_f1":
            val_logits = val_logits + self.offsets(val_logits)
        return float(METRICS[self.metric](val_logits, self.val_labels))

    def scores(self, logits: Tensor, offsets: Tensor | None = None) -> Scores:
        """The scores of `logits` [N, classes] with `offsets` [classes]. The default is as in `validation`."""
        val, test = logits[self.val_nodes], logits[self.test_nodes]
        if offsets is None and self.metric == "macro_f1":
            offsets = self.offsets(val)
        if offsets is not None and self.metric != "roc_auc":
            val += offsets
            test += offsets
        score = METRICS[self.metric]
        return Scores(
            float(score(val, self.val_labels)),
            float(score(test, self._test_labels)) if len(test) else math.nan,
        )

    def majority(self) -> float:
        """The test score of always answering the commonest training class."""
        logits = self.counts.float().expand(len(self.train_labels), -1)
        return self.scores(logits, torch.zeros(self.classes)).test

    def offsets(self, val_logits: Tensor, least_accuracy: float = 0.0) -> Tensor:
        """[classes]: the logarithms of the class weights. A prediction is the largest of logits + offsets.

        A class's weight is a power of its rarity, so for two classes this is a threshold. The power is the one
        with the best macro F1. If the score is accuracy, the gain must outweigh what accuracy loses, and accuracy
        stays at `least_accuracy` or above. Without a rare class the offsets are 0.
        """
        rarity = class_rarity(self.counts)
        if not rarity.any():
            return rarity

        def merit(power: float) -> float:
            logits = val_logits + power * rarity
            f1 = float(macro_f1(logits, self.val_labels))
            if self.metric != "accuracy":
                return f1
            share = float(accuracy(logits, self.val_labels))
            if power and share < least_accuracy:
                return -math.inf
            return f1 + ACCURACY_PRICE * share - (LEAST_GAIN if power else 0)

        return max([0.0, *_powers(val_logits, rarity)], key=merit) * rarity


def _powers(logits: Tensor, rarity: Tensor) -> list[float]:
    """Powers that lie between those at which predictions change, most densely among the first changes.

    A fixed grid would miss them after a short run, whose logits all lie close together.
    """
    top, predicted = logits.max(1, keepdim=True)
    rarer_by = rarity - rarity[predicted]
    changes = ((top - logits) / rarer_by).where(rarer_by > 0, torch.inf).amin(1)
    changes = changes[changes.isfinite()].unique()
    if not len(changes):
        return []
    between = (changes + torch.cat([changes[1:], changes[-1:] * 1.1 + 0.01])) / 2
    return between[np.unique(np.geomspace(1, len(between), TRIED_WEIGHTS).round().astype(int) - 1)].tolist()
