import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.layer import Layer
from sparsegnn.nn.linear import Features, affine, dense, linear, maps_first


class GCNConv(Layer, torch_geometric.nn.GCNConv):
    """X' = D^-1/2 (A + I) D^-1/2 X W + b. With `improved`, A + 2I."""

    @property
    def reads_targets(self) -> bool:
        return self.normalize

    def forward(self, x: Features, edge_index: Graph, edge_weight: Tensor | None = None) -> Tensor:
        if self.detour():
            return self.via_pyg(x, edge_index, edge_weight=edge_weight)
        adjacency = self.adjacency(edge_index, x, edge_weight)
        if self.normalize:
            adjacency = adjacency.normalized(self.add_self_loops, fill=2.0 if self.improved else 1.0)
        if maps_first(adjacency, x, self.lin, otherwise=True) or self.lin.bias is not None:
            return adjacency.apply(linear(self.lin, x), self.bias)
        return affine(adjacency.apply(dense(x)), self.lin.weight, self.bias)
