"""A trained model, with all that it takes to label a graph in the user's own terms."""

import hashlib
import os
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sparsegnn.data import Dataset, TableOptions
from sparsegnn.train.ensemble import Ensemble
from sparsegnn.train.model import NodeClassifier

HASHED_AT_ONCE = 2**22  # numbers


@dataclass
class SavedRun:
    """A run as read from its folder, or as a `Result` holds it."""

    model: NodeClassifier | Ensemble
    classes: list[str]
    class_weights: list[float]
    label_free_weights: list[float] | None  # for the nodes that the label-free model answers for
    encoding: dict[str, Any]
    origin: tuple[str, TableOptions] | None  # how the training graph was read, unless that was in memory
    fingerprint: str
    sampled: bool  # it was trained in mini-batches
    parts: Tensor  # [N], each training-graph node's place in the split
    node_ids: list[str] | None  # of the training graph, if the model holds something per node or per edge

    def was_trained_on(self, dataset: Dataset) -> bool:
        """Whether `dataset` has the edges, labels, features and splits of the training graph."""
        return any(self.fingerprint == fingerprint(dataset, sampled) for sampled in (True, False))


def origin_of(origin: dict[str, Any] | None) -> tuple[str, TableOptions] | None:
    """The source and the options in a dataset's `origin`."""
    return None if origin is None else (os.fspath(origin["source"]), TableOptions(**origin["options"]))


def fingerprint(dataset: Dataset, sampled: bool = False) -> str:
    """A hash of all the graph's numbers. Mapped features are read in pieces.

    With `sampled` it skips rows of features past 2**26 numbers, as the hash in runs of release 0.1.0 does.
    """
    data = dataset.data
    digest = hashlib.sha256()

    def add(tensor: Tensor | None) -> None:
        if tensor is not None:
            digest.update(tensor.contiguous().numpy().reshape(-1).data)

    for tensor in (data.edge_index, data.edge_weight, data.y):
        add(tensor)
    if data.x is not None:
        step = max(1, data.x.numel() >> 25) if sampled else 1
        for rows in data.x[::step].split(max(1, HASHED_AT_ONCE // data.x.shape[1])):
            add(rows.float())
    add(dataset.splits)
    return digest.hexdigest()


def ids_to_keep(model: NodeClassifier | Ensemble, dataset: Dataset) -> list[str] | None:
    """The ids of the training graph's nodes, if `model` holds something per node or per edge."""
    needed = isinstance(model, Ensemble) or model.knows_nodes or model.recipe.learn_edges
    return list(map(str, dataset.node_ids.tolist())) if needed else None
