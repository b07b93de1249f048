"""Seeded train, validation and test splits of the labelled nodes."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsegnn.data.errors import DataError

TRAIN, VAL, TEST = range(3)


class Split(NamedTuple):
    """Disjoint boolean masks `[N]` of labelled nodes, and a phrase that says where they come from."""

    train: Tensor
    val: Tensor
    test: Tensor
    description: str


def stratified_split(y: Tensor, seed: int) -> Split:
    """60% of each class for training, 20% for validation and 20% for testing."""
    nodes, rank = _shuffled_by_class(y, _generator(seed))
    # Dealing round one cycle keeps the overall shares even when the classes are tiny.
    parts = np.resize(np.array([TRAIN, VAL, TRAIN, TEST, TRAIN]), len(nodes))
    parts[rank == 0] = TRAIN
    if VAL not in parts or TEST not in parts:
        raise DataError(
            f"{len(nodes):,} labelled nodes in {(rank == 0).sum():,} classes are too few to split into "
            "training, validation and test nodes"
        )
    return _as_split(y, nodes, parts, "random 60/20/20 of each class, drawn from the run's seed")


def per_class_split(y: Tensor, seed: int) -> Split:
    """The sizes of the Planetoid benchmark: 20 nodes of each class, then 500 and 1,000 of the rest."""
    generator = _generator(seed)
    nodes, rank = _shuffled_by_class(y, generator)
    parts = np.where(rank < 20, TRAIN, -1)
    rest = generator.permutation(np.flatnonzero(rank >= 20))
    parts[rest[:500]] = VAL
    parts[rest[500:1500]] = TEST
    description = "20 per class, 500 and 1,000 nodes, drawn from the run's seed (not the public split)"
    return _as_split(y, nodes, parts, description)


def fifth_of(train: np.ndarray) -> np.ndarray:
    """A fixed fifth of the nodes in the mask `train`, to serve in a split that names no validation nodes."""
    return _generator(0).permutation(np.flatnonzero(train))[::5]


def _generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(seed % 2**64)


def _shuffled_by_class(y: Tensor, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The labelled nodes, grouped by class, and each one's place within its class."""
    labels = y.cpu().numpy()
    nodes = generator.permutation(np.flatnonzero(labels >= 0))
    nodes = nodes[np.argsort(labels[nodes], kind="stable")]
    return nodes, np.arange(len(nodes)) - np.searchsorted(labels[nodes], labels[nodes])


def _as_split(y: Tensor, nodes: np.ndarray, parts: np.ndarray, description: str) -> Split:
    part = np.full(len(y), -1, np.int8)
    part[nodes] = parts
    train, val, test = (torch.from_numpy(part == which).to(y.device) for which in (TRAIN, VAL, TEST))
    return Split(train, val, test, description)
