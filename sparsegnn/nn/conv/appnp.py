import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.layer import Layer
from sparsegnn.nn.linear import Features, dense


class APPNP(Layer, torch_geometric.nn.APPNP):
    """K steps of X <- (1 - alpha) P X + alpha X_0, with P as in `GCNConv`."""

    def forward(self, x: Features, edge_index: Graph, edge_weight: Tensor | None = None) -> Tensor:
        if self.detour():
            return self.via_pyg(x, edge_index, edge_weight=edge_weight)
        adjacency, drops = self.adjacency(edge_index, x, edge_weight), self.training and self.dropout > 0
        if self.normalize:
            adjacency = adjacency.normalized(self.add_self_loops, exact=drops)
        out = dense(x)
        adjacency, teleport = adjacency.times(1 - self.alpha), self.alpha * out
        for _ in range(self.K):
            if drops:  # as in PyG, an edge stays dropped for the remaining steps
                adjacency = adjacency.dropped(self.dropout)
            out = adjacency.apply(out, teleport)
        return out
