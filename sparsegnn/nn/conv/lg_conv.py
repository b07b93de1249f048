import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.fallback import with_fallback
from sparsegnn.nn.features import Features, dense
from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.layer import Layer


class LGConv(Layer, torch_geometric.nn.LGConv):
    """X' = D^-1/2 A D^-1/2 X."""

    @property
    def _reads_targets(self) -> bool:
        return self.normalize

    @with_fallback
    def forward(self, x: Features, edge_index: Graph, edge_weight: Tensor | None = None) -> Tensor:
        """From x [..., N, F], and optionally `edge_weight` [E], to [..., N, F]."""
        adjacency = self._adjacency(edge_index, x, edge_weight)
        if self.normalize:
            adjacency = adjacency.normalized(loops=False)
        return adjacency.apply(adjacency.widened(dense(x)))
