import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.layer import Layer
from sparsegnn.nn.linear import Features, affine, dense


class GCN2Conv(Layer, torch_geometric.nn.GCN2Conv):
    """X' = ((1 - alpha) P X + alpha X_0) ((1 - beta) I + beta W), with P as in `GCNConv`."""

    def forward(
        self, x: Features, x_0: Features, edge_index: Graph, edge_weight: Tensor | None = None
    ) -> Tensor:
        if self.detour():
            return self.via_pyg(x, edge_index, x_0=dense(x_0), edge_weight=edge_weight)
        adjacency = self.adjacency(edge_index, x, edge_weight)
        if self.normalize:
            adjacency = adjacency.normalized(self.add_self_loops)
        adjacency, initial = adjacency.times(1 - self.alpha), self.alpha * dense(x_0)[: x.shape[0]]
        if self.weight2 is None:
            return self._mix(adjacency.apply(dense(x), initial), self.weight1)
        return self._mix(adjacency.apply(dense(x)), self.weight1) + self._mix(initial, self.weight2)

    def _mix(self, x: Tensor, weight: Tensor) -> Tensor:
        identity = torch.eye(self.channels, dtype=weight.dtype, device=weight.device)
        return affine(x, torch.lerp(identity, weight.T, self.beta))
