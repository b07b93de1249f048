import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.hops import smoothed_linear
from sparsegnn.nn.layer import Layer
from sparsegnn.nn.linear import Features


class SGConv(Layer, torch_geometric.nn.SGConv):
    """X' = P^K X W + b, with P as in `GCNConv`."""

    def forward(self, x: Features, edge_index: Graph, edge_weight: Tensor | None = None) -> Tensor:
        if self.detour():
            return self.via_pyg(x, edge_index, edge_weight=edge_weight)
        adjacency = self.adjacency(edge_index, x, edge_weight).normalized(self.add_self_loops)
        return smoothed_linear(adjacency, x, [0] * self.K + [1], self.lin, self.cached)
