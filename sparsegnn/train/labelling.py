"""Labelling a graph with a trained model, whose nodes are matched to the training graph's by id."""

import copy
import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import fields
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch_geometric.data import Data

from sparsegnn.data import Dataset, TableOptions, read
from sparsegnn.nn import TrainableAdjacency
from sparsegnn.train import devices
from sparsegnn.train.ensemble import Ensemble, members_of
from sparsegnn.train.features import Scaling
from sparsegnn.train.model import NodeClassifier
from sparsegnn.train.recipes import ResultWarning, TrainError
from sparsegnn.train.saved_run import SavedRun
from sparsegnn.train.tables import decide, prediction_table
from sparsegnn.train.views import infer

FEW_LABELS = 0.5  # of training's supply
MEMORY_HINT = "free some, or use a larger machine"
TABLE_KEYWORDS = tuple(field.name for field in fields(TableOptions))


def table_options(keywords: dict[str, Any]) -> TableOptions:
    """The `TableOptions` that a caller gave as keywords."""
    if unknown := sorted(keywords.keys() - set(TABLE_KEYWORDS)):
        raise TrainError(
            f"unknown option {unknown[0]!r}; the options for tables are {', '.join(TABLE_KEYWORDS)}"
        )
    return TableOptions(**keywords)


def graph_of(dataset: Dataset) -> Data:
    """The dataset's graph as the models take it: with its edge statistics, and each node's own place."""
    graph = copy.copy(dataset.data)
    graph.statistics = dataset.edge_statistics
    graph.places = torch.arange(graph.num_nodes)
    return graph


def logits_of(model: NodeClassifier | Ensemble, graph: Data, device: torch.device, piecewise: bool) -> Tensor:
    """The logits [N, classes] of every node of `graph`, on the CPU. `model` is on `device`."""

    def run(member: NodeClassifier, graph: Data, labels: Tensor | None) -> Tensor:
        return infer(member, graph, device, piecewise=piecewise, labels=labels)

    if isinstance(model, NodeClassifier):
        return run(model, graph, None)
    return model.run(graph, run, torch.device("cpu") if piecewise else device)


def newer_dataset(saved: SavedRun, data: Any, options: TableOptions) -> Dataset:
    """`data`, or else the files that were trained on, encoded as in training."""
    if data is None:
        if saved.origin is None:
            raise TrainError("this run was trained on a graph in memory, so name the graph to label")
        data, trained_options = saved.origin
        options = trained_options.updated(options)
    return devices.on_host(read(data, options, saved.encoding))


def label(saved: SavedRun, dataset: Dataset, device: torch.device, expect_unchanged: bool) -> pd.DataFrame:
    """The table of predictions, with `attrs["notes"]` and `attrs["warnings"]`. The model is moved and changed."""
    model = saved.model
    members = members_of(model)
    unchanged = saved.was_trained_on(dataset)
    graph = graph_of(dataset)
    notes = list(dataset.notes)
    doubts = list(dataset.warnings)
    if expect_unchanged and not unchanged:
        notes.append("the data has changed since training")
    expected = members[0].inputs.width if isinstance(members[0].inputs, Scaling) else 0
    if graph.num_node_features != expected:
        raise TrainError(
            f"{dataset.name} has {graph.num_node_features:,} features, but the model takes {expected:,}"
        )
    if saved.node_ids is not None:
        _match_nodes(saved, saved.node_ids, dataset, graph, notes, doubts)
    for member in members:
        if (learned := member.network.adjacency) is not None:
            member.network.adjacency = _with_learned_weights(
                learned.indices, learned.raw_weight, member.trainable(graph), graph.places, len(saved.parts)
            )
    sizes = devices.Sizes.of(graph, len(saved.classes))
    needed = max(devices.full_batch_bytes(member.recipe, sizes) for member in members)
    logits = logits_of(model.to(device), graph, device, saved.sampled or needed > devices.free_bytes(device))
    predicted = decide(logits, saved.class_weights)
    if isinstance(model, Ensemble) and saved.label_free_weights is not None:
        near = model.near_known(graph)
        predicted = predicted.where(near, decide(logits, saved.label_free_weights))
        doubts += _doubts_about_labels(near, model.known.label_supply(graph.places))
    table = prediction_table(dataset, logits, predicted, saved.classes, saved.parts if unchanged else None)
    table.attrs |= {"notes": notes, "warnings": doubts}
    return table


def warn(doubts: Iterable[str]) -> None:
    """Issue each as a `ResultWarning`, at the line that called our caller."""
    for doubt in doubts:
        warnings.warn(doubt, ResultWarning, stacklevel=3)


def _match_nodes(
    saved: SavedRun, ids: list[str], dataset: Dataset, graph: Data, notes: list[str], doubts: list[str]
) -> None:
    """Set `graph.places`, and say what becomes of the nodes that are new."""
    model = saved.model
    graph.places = torch.tensor(pd.Index(ids).get_indexer(list(map(str, dataset.node_ids.tolist()))))
    if isinstance(model, Ensemble) and model.knows_nodes and _are_numbers(ids) and (graph.places >= 0).any():
        recognised = model.known.recognises(graph, graph.places)
        if recognised is None:  # a bare `Data` has only positions, which prove nothing
            recognised = dataset.kind != "data" or graph.num_nodes == len(ids)
        if not recognised:
            graph.places.fill_(-1)
            evidence = "edges" if graph.x is None else "features"
            doubts.append(
                f"the ids are numbers that the training graph had too, but the {evidence} under them do not match "
                "it, so every node is taken as new"
            )
    new = int((graph.places < 0).sum())
    has_label_free = isinstance(model, Ensemble) and model.label_free
    if 2 * new > graph.num_nodes and model.knows_nodes and not has_label_free:
        raise TrainError(
            f"this model had no features and knows nodes by their ids, but {new:,} of the "
            f"{graph.num_nodes:,} ids in {dataset.name} are new; train on this graph instead"
        )
    if new:
        notes.append(f"nodes that were not in the training graph: {new:,}")


def _doubts_about_labels(near: Tensor, label_supply: float) -> Iterator[str]:
    if far := int((~near).sum()):
        yield (
            f"{far:,} of the {len(near):,} nodes are out of reach of the training labels, so the label-free model "
            "answers for them; see label_free in the run's summary for its scores"
        )
    if near.any() and label_supply < FEW_LABELS:
        yield (
            f"this graph has only {label_supply:.0%} as many of the training labels per node as the training graph, "
            "so expect lower scores; keep the training nodes in it"
        )


def _are_numbers(ids: list[str]) -> bool:
    """Whether the ids are numbers, perhaps after a prefix. Another graph may well use them for other nodes."""
    start = len(os.path.commonprefix(ids).rstrip("0123456789"))  # noqa: RUF071 - these are not paths
    return all(name[start:].isdecimal() for name in ids)


@torch.no_grad()
def _with_learned_weights(
    indices: Tensor, raw_weight: Tensor, adjacency: TrainableAdjacency, places: Tensor, old_nodes: int
) -> TrainableAdjacency:
    """`adjacency` with the learned weight on each edge that training saw. New edges keep the weight given."""
    ends = places[adjacency.indices]
    if torch.equal(ends, indices):  # this keeps repeated edges apart
        adjacency.raw_weight.copy_(raw_weight)
    elif len(raw_weight):
        known, order = (indices[0] * old_nodes + indices[1]).sort()
        keys = ends[0] * old_nodes + ends[1]
        place = torch.searchsorted(known, keys).clamp(max=len(known) - 1)
        found = (known[place] == keys) & (ends >= 0).all(0)
        adjacency.raw_weight[found] = raw_weight[order[place[found]]]
    return adjacency
