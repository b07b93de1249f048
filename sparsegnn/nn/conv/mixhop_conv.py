import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.fallback import with_fallback
from sparsegnn.nn.features import Features, dense
from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.hops import polynomial
from sparsegnn.nn.layer import Layer
from sparsegnn.nn.linear import (
    all_linear_before_aggregation,
    linear,
    unhooked_maps_reason,
)


class MixHopConv(Layer, torch_geometric.nn.MixHopConv):
    """X' = the concatenation of P^p X W_p over the `powers` p, plus b, with P as in `GCNConv`."""

    _swap_reason = staticmethod(unhooked_maps_reason)

    @with_fallback
    def forward(self, x: Features, edge_index: Graph, edge_weight: Tensor | None = None) -> Tensor:
        """From x [..., N, in_channels], and optionally `edge_weight` [E], to [..., N, len(powers) * out_channels]."""
        adjacency = self._adjacency(edge_index, x, edge_weight).normalized(self.add_self_loops)
        lins = [self.lins[power] for power in self.powers]
        narrow = sum(self.powers) * self.out_channels < max(self.powers) * x.shape[-1]
        may_reorder = 0 in self.powers or not self._swapped  # else PyG's backward does not read x itself
        if narrow and may_reorder and all_linear_before_aggregation(adjacency, x, lins):
            outs = [
                polynomial(adjacency, linear(lin, x), [0] * power + [1])
                for power, lin in zip(self.powers, lins, strict=True)
            ]
        else:
            hops = [dense(x)]
            for _ in range(max(self.powers)):
                hops.append(adjacency.apply(hops[-1]))
            outs = [linear(lin, hops[power]) for power, lin in zip(self.powers, lins, strict=True)]
        out = torch.cat(outs, -1)
        return out if self.bias is None else out + self.bias
