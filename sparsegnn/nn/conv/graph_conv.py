import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.layer import Layer, Pair, Size, pair
from sparsegnn.nn.linear import Features, neighbours_and_root


class GraphConv(Layer, torch_geometric.nn.GraphConv):
    """x'_i = W_rel sum_j(w_ij x_j) + W_root x_i + b."""

    bipartite = True

    def forward(
        self, x: Features | Pair, edge_index: Graph, edge_weight: Tensor | None = None, size: Size = None
    ) -> Tensor:
        if self.detour():
            return self.via_pyg(x, edge_index, edge_weight=edge_weight, size=size)
        adjacency = self.adjacency(edge_index, x, edge_weight, size)
        source, target = pair(x)
        return neighbours_and_root(adjacency, source, self.lin_rel, target, self.lin_root)
