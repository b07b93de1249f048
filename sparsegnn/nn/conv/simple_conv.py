import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.layer import Layer, Pair, Size, pair
from sparsegnn.nn.linear import Features, dense


class SimpleConv(Layer, torch_geometric.nn.SimpleConv):
    """x'_i = sum_j(w_ij x_j), joined with x_i as `combine_root` says."""

    bipartite = True

    @property
    def reads_targets(self) -> bool:
        return self.combine_root is not None

    def forward(
        self, x: Features | Pair, edge_index: Graph, edge_weight: Tensor | None = None, size: Size = None
    ) -> Tensor:
        if self.detour() or not pair(x)[0].dtype.is_floating_point:
            return self.via_pyg(x, edge_index, edge_weight=edge_weight, size=size)
        adjacency = self.adjacency(edge_index, x, edge_weight, size)
        source, target = pair(x)
        if self.combine_root == "self_loop":
            if isinstance(x, (tuple, list)):
                raise ValueError(
                    "combine_root='self_loop' needs one feature matrix, not a (source, target) pair"
                )
            adjacency = adjacency.with_loops() if hasattr(edge_index, "set_diag") else adjacency.plus_loops()
        root = None if target is None or self.combine_root not in ("sum", "cat") else dense(target)
        out = adjacency.apply(dense(source), root if self.combine_root == "sum" else None)
        return torch.cat([root, out], -1) if root is not None and self.combine_root == "cat" else out
