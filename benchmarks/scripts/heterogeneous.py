"""Graphs with several kinds of node or relation."""

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.data import Data, HeteroData

from benchmarks.scripts import data as sets
from benchmarks.scripts.registry import Script, script

HETEROGENEOUS, RELATIONAL = "Heterogeneous graphs", "Knowledge graphs"


def class_loss(model: nn.Module, data: HeteroData) -> Tensor:
    nodes = data[model.target]
    return F.cross_entropy(
        model(data.x_dict, data.edge_index_dict)[nodes.train_mask], nodes.y[nodes.train_mask]
    )


class Sage(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = pyg.SAGEConv((-1, -1), 32), pyg.SAGEConv((-1, -1), 32)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.second(self.first(x, edge_index).relu(), edge_index)


class RatingModel(nn.Module):
    def __init__(self, data: HeteroData) -> None:
        super().__init__()
        self.encoder = pyg.to_hetero(Sage(), data.metadata())
        self.decoder = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, x_dict: dict, edge_index_dict: dict, pairs: Tensor) -> Tensor:
        z = self.encoder(x_dict, edge_index_dict)
        return self.decoder(torch.cat([z["user"][pairs[0]], z["film"][pairs[1]]], dim=-1)).view(-1)


@script(HETEROGENEOUS, "to_hetero SAGE with an MLP decoder, like MovieLens")
def ratings() -> Script:
    def loss(model: nn.Module, data: HeteroData) -> Tensor:
        rated = data["user", "rates", "film"]
        return F.mse_loss(model(data.x_dict, data.edge_index_dict, rated.edge_index), rated.edge_label)

    data = sets.ratings()
    model = RatingModel(data)
    loss(model, data)  # which sizes the lazy weights
    return Script(model, loss, [data])


class HGT(nn.Module):
    target = "author"

    def __init__(self, data: HeteroData) -> None:
        super().__init__()
        self.embed = nn.ModuleDict({kind: nn.Linear(x.shape[1], 64) for kind, x in data.x_dict.items()})
        self.convs = nn.ModuleList(pyg.HGTConv(64, 64, data.metadata(), heads=2) for _ in range(2))
        self.classify = nn.Linear(64, 4)

    def forward(self, x_dict: dict, edge_index_dict: dict) -> Tensor:
        x_dict = {kind: self.embed[kind](x).relu_() for kind, x in x_dict.items()}
        for conv in self.convs:
            x_dict = conv(x_dict, edge_index_dict)
        return self.classify(x_dict[self.target])


@script(HETEROGENEOUS, "HGT, like DBLP")
def hgt() -> Script:
    data = sets.bibliography()
    return Script(HGT(data), class_loss, [data])


class HAN(nn.Module):
    target = "film"

    def __init__(self, data: HeteroData) -> None:
        super().__init__()
        self.conv = pyg.HANConv(3066, 128, data.metadata(), heads=8, dropout=0.6)
        self.classify = nn.Linear(128, 3)

    def forward(self, x_dict: dict, edge_index_dict: dict) -> Tensor:
        return self.classify(self.conv(x_dict, edge_index_dict)[self.target])


@script(HETEROGENEOUS, "HAN, like IMDB")
def han() -> Script:
    data = sets.films()
    return Script(HAN(data), class_loss, [data])


class EntityClassifier(nn.Module):
    def __init__(self, nodes: int, relations: int) -> None:
        super().__init__()
        self.first = pyg.RGCNConv(nodes, 16, relations, num_bases=30)
        self.second = pyg.RGCNConv(16, 4, relations, num_bases=30)

    def forward(self, edge_index: Tensor, edge_type: Tensor) -> Tensor:
        return self.second(self.first(None, edge_index, edge_type).relu(), edge_index, edge_type)


@script(RELATIONAL, "RGCN without features, like AIFB")
def entities() -> Script:
    data, labels = sets.knowledge(8285, 29_000, 45), torch.randint(4, (140,))

    def loss(model: nn.Module, data: Data) -> Tensor:
        return F.cross_entropy(model(data.edge_index, data.edge_type)[:140], labels)

    return Script(EntityClassifier(8285, 90), loss, [data])


class TripleScorer(nn.Module):
    def __init__(self, nodes: int, relations: int, width: int) -> None:
        super().__init__()
        self.entities = nn.Parameter(torch.randn(nodes, width) * 0.1)
        self.relations = nn.Parameter(torch.randn(relations, width) * 0.1)
        self.convs = nn.ModuleList(pyg.RGCNConv(width, width, relations, num_blocks=5) for _ in range(2))

    def forward(self, edge_index: Tensor, edge_type: Tensor) -> Tensor:
        x = F.dropout(self.convs[0](self.entities, edge_index, edge_type).relu_(), 0.2, self.training)
        return self.convs[1](x, edge_index, edge_type)

    def score(self, z: Tensor, pairs: Tensor, edge_type: Tensor) -> Tensor:
        return torch.sum(z[pairs[0]] * self.relations[edge_type] * z[pairs[1]], dim=1)


@script(RELATIONAL, "RGCN with blocks and DistMult, 60 relations")
def triples() -> Script:
    def loss(model: TripleScorer, data: Data) -> Tensor:
        z = model(data.edge_index, data.edge_type)
        false = torch.stack([data.edge_index[0], torch.randint(data.num_nodes, (data.num_edges,))])
        true_scores, false_scores = (
            model.score(z, pairs, data.edge_type) for pairs in (data.edge_index, false)
        )
        return -(F.logsigmoid(true_scores) + F.logsigmoid(-false_scores)).mean()

    return Script(TripleScorer(6000, 60, 100), loss, [sets.knowledge(6000, 40_000, 30)])
