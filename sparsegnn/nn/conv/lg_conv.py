import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.layer import Layer
from sparsegnn.nn.linear import Features, dense


class LGConv(Layer, torch_geometric.nn.LGConv):
    """X' = D^-1/2 A D^-1/2 X."""

    @property
    def reads_targets(self) -> bool:
        return self.normalize

    def forward(self, x: Features, edge_index: Graph, edge_weight: Tensor | None = None) -> Tensor:
        if self.detour():
            return self.via_pyg(x, edge_index, edge_weight=edge_weight)
        adjacency = self.adjacency(edge_index, x, edge_weight)
        return (adjacency.normalized(loops=False) if self.normalize else adjacency).apply(dense(x))
