"""Graph U-Net, and the propagation of labels."""

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.utils import dropout_edge, to_undirected

from benchmarks.scripts import data as sets
from benchmarks.scripts.citation import node_loss
from benchmarks.scripts.graph_level import POOLING
from benchmarks.scripts.registry import Script, script

FAMILY = "Label propagation"


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.unet = pyg.GraphUNet(1433, 32, 7, depth=3, pool_ratios=[0.74, 0.5])

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        edge_index, _ = dropout_edge(edge_index, p=0.2, force_undirected=True, training=self.training)
        return self.unet(F.dropout(x, p=0.92, training=self.training), edge_index)


@script(POOLING, "Graph U-Net, Cora")
def unet() -> Script:
    return Script(UNet(), node_loss, [sets.citations("cora")])


def _papers() -> Data:
    """A fifth of ogbn-arxiv."""
    edges, y = to_undirected(sets.links(34_000, 34_000, 230_000)), torch.randint(40, (34_000,))
    return Data(torch.randn(34_000, 40).softmax(1), edges, y=y, train_mask=torch.rand(34_000) < 0.5)


@script(FAMILY, "Label propagation, like ogbn-arxiv")
def label_propagation() -> Script:
    def score(model: nn.Module, data: Data) -> Tensor:
        return model(data.y, data.edge_index, mask=data.train_mask)[:, 0].mean()

    return Script(pyg.LabelPropagation(num_layers=3, alpha=0.9), score, [_papers()])


@script(FAMILY, "Correct and Smooth, like ogbn-arxiv")
def correct_and_smooth() -> Script:
    def score(model: pyg.CorrectAndSmooth, data: Data) -> Tensor:
        known = data.y[data.train_mask], data.train_mask, data.edge_index
        return model.smooth(model.correct(data.x, *known), *known)[:, 0].mean()

    return Script(pyg.CorrectAndSmooth(10, 1.0, 10, 0.8), score, [_papers()])
