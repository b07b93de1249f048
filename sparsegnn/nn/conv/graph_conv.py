import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.convolution import neighbours_and_root
from sparsegnn.nn.fallback import with_fallback
from sparsegnn.nn.features import Features, Pair, pair
from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.layer import Layer, Size


class GraphConv(Layer, torch_geometric.nn.GraphConv):
    """x'_i = W_rel sum_j(w_ij x_j) + W_root x_i + b."""

    _takes_pairs = True

    @with_fallback
    def forward(
        self, x: Features | Pair, edge_index: Graph, edge_weight: Tensor | None = None, size: Size = None
    ) -> Tensor:
        """From x [..., N, in_channels], and optionally `edge_weight` [E], to [..., N, out_channels].

        x may be a pair of sources [M, ...] and targets [N, ...]. If the targets are None, `size` is (M, N).
        """
        adjacency = self._adjacency(edge_index, x, edge_weight, size)
        source, target = pair(x)
        return neighbours_and_root(adjacency, source, self.lin_rel, target, self.lin_root)
