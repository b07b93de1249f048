import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.fallback import with_fallback
from sparsegnn.nn.features import Features, dense
from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.normalized import NormalizedLayer


class APPNP(NormalizedLayer, torch_geometric.nn.APPNP):
    """K steps of X <- (1 - alpha) P X + alpha X_0, with P as in `GCNConv`. `alpha` may be a tensor that trains."""

    _number_settings = ("dropout",)

    @with_fallback
    def forward(self, x: Features, edge_index: Graph, edge_weight: Tensor | None = None) -> Tensor:
        """From x [..., N, F], and optionally `edge_weight` [E], to [..., N, F]."""
        drops = self.training and self.dropout > 0
        adjacency, out = self._normalized(edge_index, x, edge_weight, exact=drops), dense(x)
        teleport = self.alpha * out
        for _ in range(self.K):
            if drops:  # as in PyG, an edge stays dropped for the remaining steps
                adjacency = adjacency.dropped(self.dropout)
            out = adjacency.apply_times(1 - self.alpha, adjacency.widened(out), teleport)
        return out
