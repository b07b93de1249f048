import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.fallback import with_fallback
from sparsegnn.nn.features import Features, dense
from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.layer import Layer
from sparsegnn.nn.linear import (
    all_linear_before_aggregation,
    linear,
    unhooked_maps_reason,
)


class TAGConv(Layer, torch_geometric.nn.TAGConv):
    """X' = sum_k (D^-1/2 A D^-1/2)^k X W_k + b for k = 0 to K."""

    _swap_reason = staticmethod(unhooked_maps_reason)

    @with_fallback
    def forward(self, x: Features, edge_index: Graph, edge_weight: Tensor | None = None) -> Tensor:
        """From x [..., N, in_channels], and optionally `edge_weight` [E], to [..., N, out_channels]."""
        adjacency = self._adjacency(edge_index, x, edge_weight)
        if self.normalize:
            adjacency = adjacency.normalized(loops=False)
        lins = list(self.lins)
        if all_linear_before_aggregation(adjacency, x, lins):  # Horner's rule
            out = linear(lins[-1], x)
            for lin in lins[-2::-1]:
                out = adjacency.apply(out, linear(lin, x))
        else:
            out, hop = linear(lins[0], x), dense(x)
            for lin in lins[1:]:
                hop = adjacency.apply(hop)
                out = linear(lin, hop, out)
        return out if self.bias is None else out + self.bias
