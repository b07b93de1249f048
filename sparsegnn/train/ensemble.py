"""The model that `auto` returns: a weighted mean of several answers, some of which read the training labels."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch_geometric.data import Data

from sparsegnn.train.features import Scaling
from sparsegnn.train.model import NodeClassifier
from sparsegnn.train.propagation import Propagation
from sparsegnn.train.training_graph import TrainingGraph

REACH = 2  # hops from the training graph's nodes, within which a new node is answered with labels
LEAST_LABEL_SUPPLY = 0.1  # of training's; with fewer stored labels in a graph, none is used

Runner = Callable[[NodeClassifier, Data, Tensor | None], Tensor]  # as `NodeClassifier.run`


class Vote(NamedTuple):
    """One answer of an ensemble: softmax(sharpness * logits), which counts `weight`."""

    model: int | None  # its place in the ensemble's models; None for label propagation
    correct: float = 0.0  # correct-and-smooth: the strength of the correction
    alpha: float = 0.0  # of the smoothing, or of label propagation
    sharpness: float = 1.0  # 1 / temperature
    weight: float = 1.0
    unweighted: bool = False  # label propagation leaves out the edge weights

    @property
    def propagates(self) -> bool:
        """Whether it spreads the training labels over the graph."""
        return self.model is None or self.correct > 0 or self.alpha > 0

    def name(self, models: Sequence[NodeClassifier]) -> str:
        """What it is, in words."""
        if self.model is None:
            return "label propagation"
        return models[self.model].recipe.name + (" + correct and smooth" if self.propagates else "")


def tally(
    votes: Sequence[Vote],
    logits_of: Callable[[int], Tensor],
    propagation: Callable[[], Propagation],
    labels: Tensor,
    prior: Tensor,
) -> Tensor:
    """The log-probabilities [N, classes] of `votes`, given each model's logits and the `labels` [N] shown."""
    total = None
    for vote in votes:
        if vote.model is None:
            edges = propagation().unweighted() if vote.unweighted else propagation()
            logits = edges.of_labels(labels, prior, [vote.alpha])[0]
        elif vote.propagates:
            corrected = propagation().corrected(logits_of(vote.model).softmax(1), labels, vote.correct)
            logits = propagation().smoothed(corrected, prior, [vote.alpha])[0]
        else:
            logits = logits_of(vote.model)
        if vote.sharpness != 1:
            logits = vote.sharpness * logits
        term = logits.log_softmax(1) if vote.weight == 1 else logits.log_softmax(1) + math.log(vote.weight)
        total = term if total is None else torch.logaddexp(total, term)
    assert total is not None
    return total


class Ensemble(torch.nn.Module):
    """Maps raw features and a graph to logits [N, classes], like a `NodeClassifier`.

    Attributes:
        models: The networks.
        votes: The answers that are averaged on the training graph, and on a newer graph of the same nodes.
        label_free: Those for a graph of other nodes. They need neither labels nor ids.
        known: The training labels, and what tells the training graph's nodes from others.
    """

    def __init__(
        self,
        models: Sequence[NodeClassifier],
        votes: Sequence[Vote],
        label_free: Sequence[Vote],
        known: TrainingGraph,
    ) -> None:
        super().__init__()
        self.models = torch.nn.ModuleList(models)
        self.votes = list(votes)
        self.label_free = list(label_free)
        self.known = known

    @property
    def members(self) -> list[NodeClassifier]:
        """`models`, as a list. The first is the network that counts most."""
        return cast(list[NodeClassifier], list(self.models))

    @property
    def knows_nodes(self) -> bool:
        """Whether `votes` rest on the labels or the identities of the training graph's nodes."""
        return any(vote.propagates or self.members[cast(int, vote.model)].knows_nodes for vote in self.votes)

    def forward(self, x: Tensor | None, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        """The log-probabilities [N, classes] of every node.

        The training labels are used if the features, or without them the edges, show that the nodes are the training
        graph's in the same order; new ones may follow. Any other graph gets `label_free`. `predict` matches nodes
        by id instead.

        Args:
            x: [N, F] features as they were given to `fit`, or None if there were none.
            edge_index: [2, E] sources above targets.
            edge_weight: [E], in the units of training.
        """
        inputs = self.members[0].inputs
        if x is None and isinstance(inputs, Scaling):
            raise ValueError(f"this model needs x with {inputs.width} features")
        trained_nodes = len(self.known.labels)
        listed = (
            len(x) if x is not None else int(edge_index.max()) + 1 if edge_index.numel() else trained_nodes
        )
        nodes = listed if x is not None else max(listed, trained_nodes)  # the last ones may have no edge
        data = Data(x=x, edge_index=edge_index, edge_weight=edge_weight, num_nodes=nodes)
        places = torch.arange(nodes, device=edge_index.device)
        data.places = places.where(places < trained_nodes, -1)
        recognised = self.known.recognises(data, data.places)
        if not (listed == trained_nodes if recognised is None else recognised):
            data.num_nodes = listed
            data.places = places.new_full((listed,), -1)
        return self.run(data, NodeClassifier.run, edge_index.device)

    def run(self, data: Data, runner: Runner, device: torch.device) -> Tensor:
        """The log-probabilities of `data`, whose `places` [N] are those in the training graph, or -1.

        No node's answer rests on its own label. `runner` runs a network, and labels are spread on `device`.
        """
        data = self.with_statistics(data)
        labels = self.known.labels_at(data.places)
        prior = self.known.prior.to(labels.device)
        propagation = cache(lambda: Propagation(data, device))
        without_labels = cache(lambda model: runner(self.members[model], data, None))

        def answer(votes: list[Vote], shown: Tensor) -> Tensor:
            def logits_of(model: int) -> Tensor:
                member = self.members[model]
                return runner(member, data, shown) if member.recipe.label_rate else without_labels(model)

            return tally(votes, logits_of, propagation, shown, prior)

        if not self.knows_nodes:
            return answer(self.votes, labels)
        near = self.near_known(data)
        if not near.any():
            if not self.label_free:
                raise ValueError("this model knows nodes by their ids, and these are other nodes")
            return answer(self.label_free, labels)
        out = self.known.without_own_labels(partial(answer, self.votes), data.places)
        if self.label_free and not near.all():
            out = out.where(near[:, None], answer(self.label_free, labels))
        return out

    def with_statistics(self, data: Data) -> Data:
        """A shallow copy of `data`, with the edge statistics that the networks read."""
        data = copy.copy(data)
        if any(member.recipe.edge_statistics for member in self.members):
            data.statistics = self.known.statistics_for(data)
        return data

    def near_known(self, data: Data) -> Tensor:
        """bool [N]: the nodes that `votes` answer for, which are within `REACH` hops of the training graph's.

        There are none if the graph has kept too few of the nodes whose labels are stored.
        """
        near = data.places >= 0
        if self.label_free and self.known.label_supply(data.places) < LEAST_LABEL_SUPPLY:
            return torch.zeros_like(near)
        for _ in range(0 if near.all() else REACH):
            near = near.index_fill(0, data.edge_index[:, near[data.edge_index].any(0)].flatten().long(), True)
        return near

    def extra_repr(self) -> str:
        """The votes, for `repr`."""
        return "\n".join(f"{vote.weight:.0%} {vote.name(self.members)}" for vote in self.votes)


def members_of(model: NodeClassifier | Ensemble) -> list[NodeClassifier]:
    """The networks of either kind of model. The first counts most."""
    return model.members if isinstance(model, Ensemble) else [model]
