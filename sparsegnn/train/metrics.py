"""Scores as 0-d tensors on the logits' device. None synchronises, so they can be captured in a CUDA graph."""

import torch
from torch import Tensor


def accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(1) == labels).float().mean()


def roc_auc(logits: Tensor, labels: Tensor) -> Tensor:
    """The chance that a node of class 1 outranks one of class 0, with ties counting half."""
    margin = logits[:, 1] - logits[:, 0]
    positive = labels == 1
    negatives = margin.masked_fill(positive, torch.inf).sort().values
    twice_below = torch.searchsorted(negatives, margin) + torch.searchsorted(negatives, margin, right=True)
    return (twice_below * positive).sum() / (2 * positive.sum() * (~positive).sum())


METRICS = {"accuracy": accuracy, "roc_auc": roc_auc}
TITLES = {"accuracy": "accuracy", "roc_auc": "ROC AUC"}
