import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.graphs import Form, Graph
from sparsegnn.nn.layer import Layer, Pair, Size, pair
from sparsegnn.nn.linear import Features, linear, neighbours_and_root


class SAGEConv(Layer, torch_geometric.nn.SAGEConv):
    """x'_i = W_l mean_j(x_j) + W_r x_i + b."""

    bipartite = True
    unweighted = (Form.TORCH_SPARSE,)

    @property
    def reads_targets(self) -> bool:
        return self.root_weight

    def forward(self, x: Features | Pair, edge_index: Graph, size: Size = None) -> Tensor:
        if self.detour():
            return self.via_pyg(x, edge_index, size=size)
        adjacency = self.adjacency(edge_index, x, size=size)
        source, target = pair(x)
        if self.project:
            source = linear(self.lin, source).relu()
        out = neighbours_and_root(
            adjacency, source, self.lin_l, target, self.lin_r if self.root_weight else None
        )
        return torch.nn.functional.normalize(out, dim=-1) if self.normalize else out
