import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.graphs import Form, Graph
from sparsegnn.nn.layer import Layer, Pair, Size, pair
from sparsegnn.nn.linear import Features, dense, network
from sparsegnn.pattern import tracing, transformed


class GINConv(Layer, torch_geometric.nn.GINConv):
    """x'_i = nn((1 + eps) x_i + sum_j x_j)."""

    bipartite = True
    unweighted = (Form.TORCH_SPARSE,)

    def forward(self, x: Features | Pair, edge_index: Graph, size: Size = None) -> Tensor:
        if self.detour():
            return self.via_pyg(x, edge_index, size=size)
        adjacency = self.adjacency(edge_index, x, size=size)
        source, target = pair(x)
        root = None if target is None else self._scaled(dense(target))
        return network(self.nn, adjacency.apply(dense(source), root))

    def _scaled(self, x: Tensor) -> Tensor:
        eps = self.eps
        readable = eps.is_cpu and not (eps.requires_grad or tracing() or transformed())
        return x if readable and x.is_floating_point() and eps.item() == 0 else (1 + eps) * x
