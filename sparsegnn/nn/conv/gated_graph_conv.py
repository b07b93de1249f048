import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.fallback import with_fallback
from sparsegnn.nn.features import Features, dense
from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.layer import Layer
from sparsegnn.nn.linear import (
    affine,
)


class GatedGraphConv(Layer, torch_geometric.nn.GatedGraphConv):
    """`num_layers` steps of H <- GRU(A H W_l, H), from X padded with zeros."""

    @with_fallback
    def forward(self, x: Features, edge_index: Graph, edge_weight: Tensor | None = None) -> Tensor:
        """From x [..., N, F <= out_channels], and optionally `edge_weight` [E], to [..., N, out_channels]."""
        if x.shape[-1] > self.out_channels:
            raise ValueError(f"x has {x.shape[-1]} features, more than out_channels = {self.out_channels}")
        adjacency = self._adjacency(edge_index, x, edge_weight)
        state = torch.nn.functional.pad(dense(x), (0, self.out_channels - x.shape[-1]))
        for step in range(self.num_layers):
            messages = adjacency.apply(adjacency.widened(affine(state, self.weight[step].T)))
            state = self.rnn(messages.flatten(0, -2), state.flatten(0, -2)).view(state.shape)
        return state
