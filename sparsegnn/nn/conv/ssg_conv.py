import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.hops import smoothed_linear
from sparsegnn.nn.layer import Layer
from sparsegnn.nn.linear import Features


class SSGConv(Layer, torch_geometric.nn.SSGConv):
    """X' = (alpha X + (1 - alpha) mean_k(P^k X)) W + b for k = 1 to K, with P as in `GCNConv`."""

    def forward(self, x: Features, edge_index: Graph, edge_weight: Tensor | None = None) -> Tensor:
        if self.detour():
            return self.via_pyg(x, edge_index, edge_weight=edge_weight)
        adjacency = self.adjacency(edge_index, x, edge_weight).normalized(self.add_self_loops)
        coefficients = [self.alpha] + [(1 - self.alpha) / self.K for _ in range(self.K)]
        return smoothed_linear(adjacency, x, coefficients, self.lin, self.cached)
