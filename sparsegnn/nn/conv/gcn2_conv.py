import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.fallback import with_fallback
from sparsegnn.nn.features import Features, dense
from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.linear import (
    affine,
)
from sparsegnn.nn.normalized import NormalizedLayer
from sparsegnn.ops.checks import cast


class GCN2Conv(NormalizedLayer, torch_geometric.nn.GCN2Conv):
    """X' = ((1 - alpha) P X + alpha X_0) ((1 - beta) I + beta W), with P as in `GCNConv`."""

    _number_settings = ("beta",)

    @with_fallback
    def forward(
        self, x: Features, x_0: Features, edge_index: Graph, edge_weight: Tensor | None = None
    ) -> Tensor:
        """From x and the first layer's input x_0, both [N, channels], and `edge_weight` [E], to [N, channels]."""
        adjacency = self._normalized(edge_index, x, edge_weight)
        initial = self.alpha * dense(x_0)[: x.shape[0]]
        if self.weight2 is None:
            out = adjacency.apply_times(1 - self.alpha, dense(x), initial)
            return self._mix(cast(out, x.dtype) if self._swapped else out, self.weight1)
        out = adjacency.apply_times(1 - self.alpha, dense(x))
        return self._mix(out, self.weight1) + self._mix(initial, self.weight2)

    def _mix(self, x: Tensor, weight: Tensor) -> Tensor:
        identity = torch.eye(self.channels, dtype=weight.dtype, device=weight.device)
        return affine(x, (weight.T * self.beta).add(identity, alpha=1 - self.beta))
