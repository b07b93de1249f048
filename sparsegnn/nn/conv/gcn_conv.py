import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn.compat import parameter, submodule
from sparsegnn.nn.adjacency import Adjacency
from sparsegnn.nn.convolution import can_convolve, convolved
from sparsegnn.nn.fallback import with_fallback
from sparsegnn.nn.features import Features, dense
from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.linear import affine, linear, linear_before_aggregation, plain_map
from sparsegnn.nn.normalized import NormalizedLayer


class GCNConv(NormalizedLayer, torch_geometric.nn.GCNConv):
    """X' = D^-1/2 (A + I) D^-1/2 X W + b. With `improved`, A + 2I.

    >>> import torch
    >>> layer = GCNConv(16, 4)
    >>> layer(torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]])).shape
    torch.Size([3, 4])
    """

    @property
    def _reads_targets(self) -> bool:
        return self.normalize

    @with_fallback
    def forward(self, x: Features, edge_index: Graph, edge_weight: Tensor | None = None) -> Tensor:
        """From x [..., N, in_channels], and optionally `edge_weight` [E], to [..., N, out_channels]."""
        adjacency = self._normalized(edge_index, x, edge_weight, self.improved)
        lin, bias = submodule(self, "lin"), parameter(self, "bias")
        weight, inner_bias = plain_map(lin) or (None, None)
        if weight is not None and inner_bias is None and can_convolve(adjacency, x, weight, bias):
            maps_first = True if self._may_leave_nodes_out else None
            return convolved(adjacency, dense(x), weight, bias, maps_first=maps_first, may_keep_x=True)
        if linear_before_aggregation(adjacency, x, lin, default=True) or not self._may_map_last(adjacency, x):
            return adjacency.apply(adjacency.widened(linear(lin, x)), bias)
        return affine(adjacency.apply(dense(x)), lin.weight, bias)

    @property
    def _may_leave_nodes_out(self) -> bool:
        """Whether a node may get no message. A swapped layer then gives it the bias, even if the weight is NaN."""
        return self._swapped and not self.add_self_loops

    def _may_map_last(self, adjacency: Adjacency, x: Features) -> bool:
        """Whether that leaves the result's dtype alone, and the nodes that get no message."""
        if self.lin.bias is not None or self._may_leave_nodes_out:
            return False
        autocasts = torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(
            x.device.type
        )
        return not autocasts and adjacency.message_dtype(x.dtype) == x.dtype
