"""Batches of small graphs, with one prediction for each."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.data import Batch
from torch_geometric.utils import degree

from benchmarks.scripts.data import molecules, proteins
from benchmarks.scripts.registry import Script, script

MOLECULES, POOLING = "Molecules", "Hierarchical pooling"


def regression_loss(model: nn.Module, batch: Batch) -> Tensor:
    return F.l1_loss(model(batch).view(-1), batch.y)


def class_loss(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch.x, batch.edge_index, batch.batch), batch.y)


def mlp(*widths: int) -> nn.Module:
    return nn.Sequential(nn.Linear(*widths[:2]), nn.ReLU(), nn.Linear(*widths[1:]))


class GIN(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.atoms, self.head = nn.Embedding(28, width), pyg.MLP([width, width, 1], norm=None, dropout=0.5)
        self.convs = nn.ModuleList(pyg.GINConv(pyg.MLP([width, width, width])) for _ in range(depth))

    def forward(self, batch: Batch) -> Tensor:
        x = self.atoms(batch.x)
        for conv in self.convs:
            x = conv(x, batch.edge_index).relu()
        return self.head(pyg.global_add_pool(x, batch.batch))


@script(MOLECULES, "GIN, 128 molecules")
def gin() -> Script:
    return Script(GIN(64, 5), regression_loss, molecules(128))


@script(MOLECULES, "A small GIN, 8 molecules")
def small_gin() -> Script:
    return Script(GIN(32, 3), regression_loss, molecules(8))


class BondNetwork(nn.Module):
    def __init__(self, conv: Callable[[], nn.Module], width: int, bond_width: int, p: float) -> None:
        super().__init__()
        self.atoms, self.bonds, self.p = nn.Embedding(28, width), nn.Embedding(4, bond_width), p
        self.convs = nn.ModuleList(conv() for _ in range(4))
        self.norms, self.head = nn.ModuleList(pyg.BatchNorm(width) for _ in range(4)), mlp(width, 50, 1)

    def forward(self, batch: Batch) -> Tensor:
        x, bonds = self.atoms(batch.x), self.bonds(batch.edge_attr)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = F.dropout(norm(conv(x, batch.edge_index, bonds)).relu(), self.p, self.training)
        return self.head(pyg.global_mean_pool(x, batch.batch))


@script(MOLECULES, "GINE, 32 molecules")
def gine() -> Script:
    model = BondNetwork(lambda: pyg.GINEConv(mlp(300, 600, 300)), 300, 300, 0.5)
    return Script(model, regression_loss, molecules(32))


@script(MOLECULES, "PNA, 64 molecules")
def pna() -> Script:
    batches = molecules(64)
    degrees = degree(batches[0].edge_index[1], dtype=torch.long).bincount()
    kinds = ["mean", "min", "max", "std"], ["identity", "amplification", "attenuation"]
    model = BondNetwork(lambda: pyg.PNAConv(75, 75, *kinds, degrees, edge_dim=50, towers=5), 75, 50, 0)
    return Script(model, regression_loss, batches)


class EdgeNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.atoms, self.gru = nn.Embedding(28, 64), nn.GRU(64, 64)
        self.conv = pyg.NNConv(64, 64, mlp(4, 128, 64 * 64), aggr="mean")
        self.readout, self.head = pyg.Set2Set(64, processing_steps=3), mlp(128, 64, 1)

    def forward(self, batch: Batch) -> Tensor:
        x, bonds = self.atoms(batch.x), F.one_hot(batch.edge_attr, 4).float()
        for _ in range(3):
            x = self.gru(self.conv(x, batch.edge_index, bonds).relu()[None], x[None])[0][0]
        return self.head(self.readout(x, batch.batch))


@script(MOLECULES, "NNConv with Set2Set, 64 molecules")
def nnconv() -> Script:
    return Script(EdgeNetwork(), regression_loss, molecules(64))


class GPS(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.atoms, self.bonds, self.head = nn.Embedding(28, 64), nn.Embedding(4, 64), mlp(64, 32, 1)
        self.convs = nn.ModuleList(
            pyg.GPSConv(64, pyg.GINEConv(mlp(64, 64, 64)), heads=4, dropout=0.1) for _ in range(5)
        )

    def forward(self, batch: Batch) -> Tensor:
        x, bonds = self.atoms(batch.x), self.bonds(batch.edge_attr)
        for conv in self.convs:
            x = conv(x, batch.edge_index, batch.batch, edge_attr=bonds)
        return self.head(pyg.global_add_pool(x, batch.batch))


@script(MOLECULES, "GPS, 32 molecules")
def gps() -> Script:
    return Script(GPS(), regression_loss, molecules(32))


class Pyramid(nn.Module):
    def __init__(self, conv: type, pool: type) -> None:
        super().__init__()
        self.convs = nn.ModuleList(conv(width, 128) for width in (20, 128, 128))
        self.pools = nn.ModuleList(pool(128, ratio=0.8) for _ in range(3))
        self.head = pyg.MLP([256, 128, 2], norm=None, dropout=0.5)

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        summary = 0
        for conv, pool in zip(self.convs, self.pools, strict=True):
            x, edge_index, _, batch, *_ = pool(conv(x, edge_index).relu(), edge_index, batch=batch)
            summary += torch.cat([pyg.global_max_pool(x, batch), pyg.global_mean_pool(x, batch)], dim=1)
        return self.head(summary)


@script(POOLING, "Top-k pooling, like PROTEINS")
def topk() -> Script:
    return Script(Pyramid(pyg.GraphConv, pyg.TopKPooling), class_loss, proteins(60, 39))


@script(POOLING, "SAG pooling, like D&D")
def sag() -> Script:
    return Script(Pyramid(pyg.GCNConv, pyg.SAGPooling), class_loss, proteins(64, 284))
