import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.fallback import with_fallback
from sparsegnn.nn.features import Features
from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.hops import SmoothingLayer


class SSGConv(SmoothingLayer, torch_geometric.nn.SSGConv):
    """X' = (alpha X + (1 - alpha) mean_k(P^k X)) W + b for k = 1 to K, with P as in `GCNConv`."""

    _number_settings = ("alpha", "K")

    @with_fallback
    def forward(self, x: Features, edge_index: Graph, edge_weight: Tensor | None = None) -> Tensor:
        """From x [..., N, in_channels], and optionally `edge_weight` [E], to [..., N, out_channels]."""
        coefficients = [self.alpha] + [(1 - self.alpha) / self.K for _ in range(self.K)]
        return self._smoothed_linear(edge_index, x, edge_weight, coefficients)
