import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.fallback import with_fallback
from sparsegnn.nn.features import Features
from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.hops import SmoothingLayer


class SGConv(SmoothingLayer, torch_geometric.nn.SGConv):
    """X' = P^K X W + b, with P as in `GCNConv`."""

    _number_settings = ("K",)

    @with_fallback
    def forward(self, x: Features, edge_index: Graph, edge_weight: Tensor | None = None) -> Tensor:
        """From x [..., N, in_channels], and optionally `edge_weight` [E], to [..., N, out_channels]."""
        return self._smoothed_linear(edge_index, x, edge_weight, [0] * self.K + [1])
