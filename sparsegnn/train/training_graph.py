"""What a model keeps of its training graph: the training labels, and enough to tell its nodes from others."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch_geometric.data import Data

from sparsegnn.data.edge_statistics import WEIGHTED_COLUMNS
from sparsegnn.train.structure import computed_statistics, edge_hash, statistics_of

SAMPLED_NODES = 512
SAMPLED_COLUMNS = 32
SAMPLED_EDGES = 1024
FEWEST_COMPARED = 8  # nodes or edges; fewer show nothing
LEAST_CORRELATION = 0.5
LEAST_SURVIVING = 0.1  # of the edges, beyond those that chance would keep
FOLDS = 5


class TrainingGraph(torch.nn.Module):
    """Buffers only. A node's place is its number in the training graph."""

    labels: Tensor  # [N]: the class of each training node, and -1 for all others
    prior: Tensor  # [classes]: each class's share of them, never 0
    statistics: Tensor  # [N, S]
    edge_hashes: Tensor  # [2]: without the weights, and with them
    mean_weight: Tensor  # NaN without weights
    sampled_nodes: Tensor  # [n]
    sampled_columns: Tensor  # [f]
    sampled_features: Tensor  # [n, f]
    sampled_edges: Tensor  # [2, e]

    def __init__(self, buffers: dict[str, Tensor]) -> None:
        super().__init__()
        for name in TrainingGraph.__annotations__:
            self.register_buffer(name, buffers[name])

    @staticmethod
    def of(data: Data, labels: Tensor, prior: Tensor) -> "TrainingGraph":
        """The record of `data`, whose training `labels` [N] are -1 for the other nodes."""
        generator = torch.Generator().manual_seed(0)
        nodes = torch.randperm(data.num_nodes, generator=generator)[:SAMPLED_NODES].clone()
        rows = torch.zeros(len(nodes), 0, dtype=torch.float32) if data.x is None else data.x[nodes].float()
        varied = (rows != rows.median(0).values).sum(0) if rows.numel() else torch.zeros(0)
        columns = varied.argsort(descending=True, stable=True)[:SAMPLED_COLUMNS].clone()
        edges = torch.randint(
            max(1, data.num_edges), (min(data.num_edges, SAMPLED_EDGES),), generator=generator
        )
        source, target = data.edge_index
        weight = torch.zeros(0) if data.edge_weight is None else data.edge_weight
        return TrainingGraph(
            {
                "labels": labels.clone(),
                "prior": prior,
                "statistics": statistics_of(data).clone(),
                "edge_hashes": torch.tensor(
                    [edge_hash(source, target), edge_hash(source, target, data.edge_weight)]
                ),
                "mean_weight": weight.mean(dtype=torch.float64).float(),
                "sampled_nodes": nodes,
                "sampled_columns": columns,
                "sampled_features": rows[:, columns],
                "sampled_edges": data.edge_index[:, edges],
            }
        )

    def labels_at(self, places: Tensor) -> Tensor:
        """The stored labels [n] of the nodes at `places` [n], -1 for a new node."""
        return self.labels.to(places.device)[places].where(places >= 0, -1)

    def without_own_labels(
        self, answer: Callable[[Tensor], Tensor], places: Tensor, nodes: Tensor | None = None
    ) -> Tensor:
        """`answer(labels)`, which has a row for each of `nodes` [n] or of all `places` [N].

        The rows of training nodes come from `FOLDS` further passes, each of which hides their own labels.
        """
        labels = self.labels_at(places)
        ranks = (self.labels >= 0).cumsum(0).to(places.device)
        folds = (ranks[places] % FOLDS).where(labels >= 0, -1)
        out = answer(labels)
        for fold in range(FOLDS):
            hidden = folds == fold
            if (rows := hidden if nodes is None else hidden[nodes]).any():
                out = answer(labels.where(~hidden, -1)).where(rows[:, None], out)
        return out

    def label_supply(self, places: Tensor) -> float:
        """The share of the known nodes among `places` [N] that have a stored label, over that share in training."""
        present = int((self.labels_at(places) >= 0).sum()) / max(1, int((places >= 0).sum()))
        return present * len(self.labels) / int((self.labels >= 0).sum())

    def statistics_for(self, data: Data) -> Tensor:
        """[N, S]: the edge statistics of `data`, with the columns that training had."""
        width = self.statistics.shape[1]
        if "statistics" in data and data.statistics.shape[1] == width:
            return data.statistics
        weight = data.edge_weight
        source, target = data.edge_index
        if (
            data.num_nodes == len(self.labels)
            and edge_hash(source, target, weight) in self.edge_hashes.tolist()
        ):
            return self.statistics  # the merged edges no longer show their repeats
        if self.mean_weight.isnan():
            return computed_statistics(data, directed=width > 1, weight=None)
        weight = torch.full((data.num_edges,), float(self.mean_weight)) if weight is None else weight
        return computed_statistics(data, directed=width > WEIGHTED_COLUMNS, weight=weight)

    @torch.no_grad()
    def recognises(self, data: Data, places: Tensor) -> bool | None:
        """Whether the nodes of `data` are those at `places` [N], by their features or failing that their edges.

        It is None if there is too little to compare.
        """
        places = places.cpu()
        now = torch.full((len(self.labels),), -1)  # each training node's number in `data`
        now[places[places >= 0]] = (places >= 0).nonzero()[:, 0]
        features = self._features_agree(data, now)
        return self._edges_agree(data, now) if features is None else features

    def _features_agree(self, data: Data, now: Tensor) -> bool | None:
        rows = now[self.sampled_nodes.cpu()]
        if data.x is None or not len(self.sampled_columns) or (rows >= 0).sum() < FEWEST_COMPARED:
            return None
        then = self.sampled_features.cpu()[rows >= 0].double()
        today = data.x[rows[rows >= 0].to(data.x.device)].cpu()[:, self.sampled_columns.cpu()].double()
        then, today = then - then.mean(0), today - today.mean(0)
        varied = then.any(0)
        if not varied.any():
            return None
        correlation = torch.cosine_similarity(then[:, varied], today[:, varied], dim=0, eps=1e-30)
        return bool(correlation.mean() >= LEAST_CORRELATION)

    def _edges_agree(self, data: Data, now: Tensor) -> bool | None:
        ends = now[self.sampled_edges.cpu()]
        source, target = ends[:, (ends >= 0).all(0)].to(data.edge_index.device)
        if len(source) < FEWEST_COMPARED:
            return None
        is_source = torch.zeros(data.num_nodes, dtype=torch.bool, device=source.device).index_fill_(
            0, source, True
        )
        present = data.edge_index[:, is_source[data.edge_index[0]]].long()
        keys = present[0] * data.num_nodes + present[1]
        survive = torch.isin(source * data.num_nodes + target, keys)
        # By chance, an edge is there about as often as its source has the target of another sampled edge.
        chance = torch.isin(source * data.num_nodes + target.roll(1), keys).float().mean()
        return bool(survive.float().mean() - chance >= LEAST_SURVIVING * (1 - chance))
