import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn.compat import submodule
from sparsegnn.nn.adjacency import Form
from sparsegnn.nn.convolution import neighbours_and_root
from sparsegnn.nn.fallback import with_fallback
from sparsegnn.nn.features import Features, Pair, pair
from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.layer import Layer, Size
from sparsegnn.nn.linear import linear


class SAGEConv(Layer, torch_geometric.nn.SAGEConv):
    """x'_i = W_l mean_j(x_j) + W_r x_i + b.

    >>> import torch
    >>> layer = SAGEConv((16, 8), 4)  # from 3 sources to 2 targets
    >>> layer((torch.randn(3, 16), torch.randn(2, 8)), torch.tensor([[0, 2], [1, 1]])).shape
    torch.Size([2, 4])
    """

    _takes_pairs = True
    _unweighted_forms = (Form.TORCH_SPARSE,)

    @property
    def _reads_targets(self) -> bool:
        return self.root_weight

    @with_fallback
    def forward(self, x: Features | Pair, edge_index: Graph, size: Size = None) -> Tensor:
        """From x [..., N, in_channels] to [..., N, out_channels].

        x may be a pair of sources [M, ...] and targets [N, ...]. If the targets are None, `size` is (M, N).
        """
        adjacency = self._adjacency(edge_index, x, size=size)
        source, target = pair(x)
        if self.project:
            source = linear(self.lin, source).relu()
        root = submodule(self, "lin_r") if self.root_weight else None
        out = neighbours_and_root(adjacency, source, submodule(self, "lin_l"), target, root)
        return torch.nn.functional.normalize(out, dim=-1) if self.normalize else out
