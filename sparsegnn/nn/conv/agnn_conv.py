import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn import ops
from sparsegnn.nn.attention import AttentionLayer, can_fuse, log_weights, softmax, weighted_sum
from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.linear import Features, dense
from sparsegnn.pattern import Pattern


class AGNNConv(AttentionLayer, torch_geometric.nn.AGNNConv):
    """x'_i = sum_j softmax_j(beta cos(x_i, x_j)) x_j."""

    bipartite = False

    def forward(self, x: Features, edge_index: Graph) -> Tensor:
        if self.is_diverted(x):
            return self.divert(x, edge_index)
        adjacency = self.adjacency(edge_index, x).but(features=None)
        if self.add_self_loops:
            adjacency = adjacency.with_loops(exact=not can_fuse(adjacency))
        pattern, v = Pattern.wrap(adjacency.structure), dense(x)[:, None]
        k = torch.nn.functional.normalize(v, dim=-1)
        if can_fuse(adjacency):
            out = ops.dot_attention(pattern, self.beta * k, k, v, scale=1.0, edge_bias=log_weights(adjacency))
            return out[:, 0].clone() if out.requires_grad else out[:, 0]  # backward needs `out` unchanged
        return weighted_sum(adjacency, softmax(adjacency, ops.sddmm(pattern, self.beta * k, k)), v)[:, 0]
