import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.layer import Layer
from sparsegnn.nn.linear import Features, affine, dense


class GatedGraphConv(Layer, torch_geometric.nn.GatedGraphConv):
    """`num_layers` steps of H <- GRU(A H W_l, H), from X padded with zeros."""

    def forward(self, x: Features, edge_index: Graph, edge_weight: Tensor | None = None) -> Tensor:
        if self.detour():
            return self.via_pyg(x, edge_index, edge_weight=edge_weight)
        if x.shape[-1] > self.out_channels:
            raise ValueError(f"x has {x.shape[-1]} features, more than out_channels = {self.out_channels}")
        adjacency = self.adjacency(edge_index, x, edge_weight)
        state = torch.nn.functional.pad(dense(x), (0, self.out_channels - x.shape[-1]))
        for weight in self.weight.unbind():
            messages = adjacency.apply(affine(state, weight.T))
            state = self.rnn(messages.flatten(0, -2), state.flatten(0, -2)).view(state.shape)
        return state
