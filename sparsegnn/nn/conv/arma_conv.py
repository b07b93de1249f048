import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.layer import Layer
from sparsegnn.nn.linear import Features, dense
from sparsegnn.ops.dense import dropout


class ARMAConv(Layer, torch_geometric.nn.ARMAConv):
    """The mean over stacks of T steps X <- act(D^-1/2 A D^-1/2 X W_t + X_0 V_t + b_t)."""

    def forward(self, x: Features, edge_index: Graph, edge_weight: Tensor | None = None) -> Tensor:
        if self.detour():
            return self.via_pyg(x, edge_index, edge_weight=edge_weight)
        adjacency = self.adjacency(edge_index, x, edge_weight).normalized(loops=False)
        out = initial = dense(x).unsqueeze(-3)  # [stacks, N, F] from here on
        for step in range(self.num_layers):
            own = 0 if self.shared_weights else step
            weight = self.weight[max(own - 1, 0)] if step else self.init_weight
            root = dropout(initial, self.dropout if self.training else 0.0) @ self.root_weight[own]
            out = adjacency.apply(out @ weight, root if self.bias is None else root + self.bias[own])
            out = out if self.act is None else self.act(out)
        return out.mean(-3)
