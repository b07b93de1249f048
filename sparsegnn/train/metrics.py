"""Scores of logits [N, classes] against labels [N], from 0 to 1.

Those in `METRICS` give a 0-d tensor and do not synchronise with the device, so a CUDA graph can capture them.
"""

import torch
from torch import Tensor

from sparsegnn.train.features import one_hot


def accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    """The share of the rows that are largest at their label."""
    return (logits.argmax(1) == labels).float().mean()


def roc_auc(logits: Tensor, labels: Tensor) -> Tensor:
    """The chance that a node of class 1 outranks one of class 0, with ties counting half. NaN if one is missing."""
    margin = logits[:, 1] - logits[:, 0]
    positive = labels == 1
    negatives = margin.masked_fill(positive, torch.inf).sort().values
    twice_below = torch.searchsorted(negatives, margin) + torch.searchsorted(negatives, margin, right=True)
    return (twice_below * positive).sum() / (2 * positive.sum() * (~positive).sum())


def macro_f1(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean F1 of the classes that occur in `labels`."""
    right, predicted, support = class_counts(logits, labels)
    return (2 * right / (predicted + support).clamp(min=1)).sum() / (support > 0).sum()


METRICS = {"accuracy": accuracy, "roc_auc": roc_auc, "macro_f1": macro_f1}
TITLES = {"accuracy": "accuracy", "roc_auc": "ROC AUC", "macro_f1": "macro F1"}


def shown(score: float, metric: str) -> str:
    """`score` as it is printed."""
    return f"{score:.1%}" if metric == "accuracy" else f"{score:.3f}"


def class_counts(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each class [classes], how many nodes are rightly predicted as it, are predicted as it, and are of it."""
    predicted = one_hot(logits.argmax(1), logits.shape[1])
    actual = one_hot(labels, logits.shape[1])
    return (predicted & actual).sum(0), predicted.sum(0), actual.sum(0)


def average_precision(logits: Tensor, labels: Tensor, positive: int) -> float:
    """Of two classes: the mean, over the nodes of class `positive`, of the precision among those ranked as high."""
    doubt = logits[:, 1 - positive] - logits[:, positive]
    of_positives = doubt[labels == positive].sort().values
    hits = torch.searchsorted(of_positives, of_positives, right=True)
    return float((hits / torch.searchsorted(doubt.sort().values, of_positives, right=True)).mean())
