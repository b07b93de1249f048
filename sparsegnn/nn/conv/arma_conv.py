from typing import Any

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
from sparsegnn.ops.checks import cast
from sparsegnn.ops.dense import dropout
from sparsegnn.ops.nonzeros import Nonzeros


class ARMAConv(Layer, torch_geometric.nn.ARMAConv):
    """The mean over stacks of T steps X <- act(D^-1/2 A D^-1/2 X W_t + X_0 V_t + b_t)."""

    _number_settings = ("dropout",)

    @with_fallback
    def forward(self, x: Features, edge_index: Graph, edge_weight: Tensor | None = None) -> Tensor:
        """From x [..., N, in_channels], and optionally `edge_weight` [E], to [..., N, out_channels]."""
        # The stacks lie side by side in the last dimension, so that one product serves them all.
        adjacency = self._adjacency(edge_index, x, edge_weight).normalized(loops=False)
        out = affine(x, self.init_weight.mT.flatten(0, 1))
        for step in range(self.num_layers):
            own = 0 if self.shared_weights else step
            if step:
                out = self._map_stacks(out, self.weight[max(own - 1, 0)])
            kept = x
            if self.training and self.dropout:
                kept = dropout(x if isinstance(x, Nonzeros) else dense(x), self.dropout, self._torch_masks)
            bias = None if self.bias is None else self.bias[own].flatten()
            root = affine(kept, self.root_weight[own].mT.flatten(0, 1), bias)
            out = adjacency.widened(
                out if bias is None else cast(out, torch.promote_types(out.dtype, bias.dtype))
            )
            out = adjacency.apply(out, cast(root, out.dtype))
            if self.act is not None:  # which sees [..., stacks, N, F], as in PyG
                out = self.act(self._by_stack(out).transpose(-2, -3)).transpose(-2, -3).flatten(-2)
        return self._by_stack(out).mean(-2)

    def _by_stack(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.out_channels))

    def _map_stacks(self, x: Tensor, weights: Tensor) -> Tensor:
        """Each stack by its own matrix. One block-diagonal matrix would leak a stack's inf into the others."""
        if self.num_stacks == 1:
            return affine(x, weights[0].T)
        stacks = zip(self._by_stack(x).unbind(-2), weights.unbind(), strict=True)
        return torch.cat([stack @ weight for stack, weight in stacks], -1)

    @staticmethod
    def _swap_reason(layer: Any) -> str | None:
        return (
            None if layer.node_dim == -2 and layer.num_layers > 0 else "it has another node_dim, or no layers"
        )
