"""Node classification on a whole citation graph."""

import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.data import Data

from benchmarks.scripts.data import citations
from benchmarks.scripts.registry import Script, script

SHALLOW, DEEP = "Citation GCN, GAT and AGNN", "Deep and multi-hop models"


def node_loss(model: nn.Module, data: Data) -> Tensor:
    return F.cross_entropy(model(data.x, data.edge_index)[data.train_mask], data.y[data.train_mask])


class TwoLayers(nn.Module):
    def __init__(self, first: nn.Module, second: nn.Module, activation: nn.Module, p: float) -> None:
        super().__init__()
        self.first, self.second, self.activation, self.p = first, second, activation, p

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = self.activation(self.first(F.dropout(x, p=self.p, training=self.training), edge_index))
        return self.second(F.dropout(x, p=self.p, training=self.training), edge_index)


@script(SHALLOW, "GCN, Cora")
def gcn() -> Script:
    model = TwoLayers(pyg.GCNConv(1433, 16), pyg.GCNConv(16, 7), nn.ReLU(), 0.5)
    return Script(model, node_loss, [citations("cora")])


@script(SHALLOW, "GAT, CiteSeer")
def gat() -> Script:
    layers = pyg.GATConv(3703, 8, heads=8, dropout=0.6), pyg.GATConv(64, 6, dropout=0.6)
    return Script(TwoLayers(*layers, nn.ELU(), 0.6), node_loss, [citations("citeseer")])


class AGNN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.classify = nn.Linear(1433, 16), nn.Linear(16, 7)
        self.hops = nn.ModuleList([pyg.AGNNConv(requires_grad=False), pyg.AGNNConv()])

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = self.embed(F.dropout(x, training=self.training)).relu()
        for hop in self.hops:
            x = hop(x, edge_index)
        return self.classify(F.dropout(x, training=self.training))


@script(SHALLOW, "AGNN, Cora")
def agnn() -> Script:
    return Script(AGNN(), node_loss, [citations("cora")])


class GCNII(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.classify, self.drop = nn.Linear(1433, 64), nn.Linear(64, 7), nn.Dropout(0.6)
        self.convs = nn.ModuleList(pyg.GCN2Conv(64, 0.1, 0.5, depth, cached=True) for depth in range(1, 65))

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = start = self.embed(self.drop(x)).relu()
        for conv in self.convs:
            x = conv(self.drop(x), start, edge_index).relu()
        return self.classify(self.drop(x))


@script(DEEP, "GCNII with 64 layers, Cora")
def gcnii() -> Script:
    return Script(GCNII(), node_loss, [citations("cora")])


class PredictThenPropagate(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        steps = nn.Dropout(), nn.Linear(500, 64), nn.ReLU(), nn.Dropout(), nn.Linear(64, 3)
        self.predict, self.propagate = nn.Sequential(*steps), pyg.APPNP(K=10, alpha=0.1)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.propagate(self.predict(x), edge_index)


@script(DEEP, "APPNP, PubMed")
def appnp() -> Script:
    return Script(PredictThenPropagate(), node_loss, [citations("pubmed")])


@script(DEEP, "ARMA, Cora")
def arma() -> Script:
    first = pyg.ARMAConv(1433, 16, num_stacks=3, num_layers=2, shared_weights=True, dropout=0.25)
    second = pyg.ARMAConv(16, 7, num_stacks=3, num_layers=2, shared_weights=True, dropout=0.25, act=None)
    return Script(TwoLayers(first, second, nn.ReLU(), 0.5), node_loss, [citations("cora")])


@script(DEEP, "TAGCN without input dropout, Cora")
def tagcn() -> Script:
    model = TwoLayers(pyg.TAGConv(1433, 16), pyg.TAGConv(16, 7), nn.Sequential(nn.ReLU(), nn.Dropout()), 0.0)
    return Script(model, node_loss, [citations("cora")])
