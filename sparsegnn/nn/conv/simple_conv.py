import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.adjacency import Adjacency, Form
from sparsegnn.nn.fallback import Unsupported, with_fallback
from sparsegnn.nn.features import Features, Pair, dense, pair
from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.layer import Layer, Size


class SimpleConv(Layer, torch_geometric.nn.SimpleConv):
    """x'_i = sum_j(w_ij x_j), joined with x_i as `combine_root` says."""

    _takes_pairs = True

    @property
    def _reads_targets(self) -> bool:
        return self.combine_root is not None

    @with_fallback
    def forward(
        self, x: Features | Pair, edge_index: Graph, edge_weight: Tensor | None = None, size: Size = None
    ) -> Tensor:
        """From x [..., N, F], and optionally `edge_weight` [E], to [..., N, F], or with "cat" to [..., N, 2 F].

        x may be a pair of sources [M, ...] and targets [N, ...]. If the targets are None, `size` is (M, N).
        """
        source, target = pair(x)
        if not source.dtype.is_floating_point:
            raise Unsupported(f"its features are {source.dtype}")
        adjacency = self._adjacency(edge_index, x, edge_weight, size)
        if self.combine_root == "self_loop":
            adjacency = self._with_root_loops(adjacency, x)
        root = None if target is None or self.combine_root not in ("sum", "cat") else dense(target)
        out = adjacency.apply(adjacency.widened(dense(source)), root if self.combine_root == "sum" else None)
        return torch.cat([root, out], -1) if root is not None and self.combine_root == "cat" else out

    def _with_root_loops(self, adjacency: Adjacency, x: Features | Pair) -> Adjacency:
        if isinstance(x, (tuple, list)):
            raise ValueError("combine_root='self_loop' needs one feature matrix, not a (source, target) pair")
        if self._swapped and len(x.shape) > 2:
            raise Unsupported("PyG adds as many self-loops as the features' first dimension is long")
        form = adjacency.call.form
        merges = form is Form.TORCH_SPARSE or (form is Form.TORCH and self._swapped)
        return adjacency.with_loops() if merges else adjacency.plus_loops()
