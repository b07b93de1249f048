import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.adjacency import Adjacency
from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.layer import Layer
from sparsegnn.nn.linear import Features, affine, dense
from sparsegnn.ops.dense import dropout


class ARMAConv(Layer, torch_geometric.nn.ARMAConv):
    """The mean over stacks of T steps X <- act(D^-1/2 A D^-1/2 X W_t + X_0 V_t + b_t)."""

    def forward(self, x: Features, edge_index: Graph, edge_weight: Tensor | None = None) -> Tensor:
        if self.detour():
            return self.via_pyg(x, edge_index, edge_weight=edge_weight)
        adjacency = self.adjacency(edge_index, x, edge_weight).normalized(loops=False)
        if len(x.shape) > 2:  # [B, N, F]: the nodes lead from here on
            return self._stacks(adjacency, dense(x).movedim(-2, 0)).movedim(0, -2).contiguous()
        return self._stacks(adjacency, x)

    def _stacks(self, adjacency: Adjacency, x: Features) -> Tensor:
        """The stacks lie side by side in the last dimension, so that one product serves them all."""
        adjacency, shape = adjacency.but(node_dim=0), (self.num_stacks, self.out_channels)
        out = affine(x, self.init_weight.mT.flatten(0, 1))
        for step in range(self.num_layers):
            own = 0 if self.shared_weights else step
            if step:
                out = affine(out, torch.block_diag(*self.weight[max(own - 1, 0)].mT))
            kept = dropout(dense(x), self.dropout) if self.training and self.dropout else x
            bias = None if self.bias is None else self.bias[own].flatten()
            out = adjacency.apply(out, affine(kept, self.root_weight[own].mT.flatten(0, 1), bias))
            if self.act is not None:  # which sees [stacks, N, F], as in PyG
                out = (
                    self.act(out.unflatten(-1, shape).movedim((0, -2), (-2, -3)))
                    .movedim((-2, -3), (0, -2))
                    .flatten(-2)
                )
        return out.unflatten(-1, shape).sum(-2) / self.num_stacks
