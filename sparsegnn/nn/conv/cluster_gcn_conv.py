from typing import Any

import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.adjacency import Adjacency, Form
from sparsegnn.nn.convolution import neighbours_and_root
from sparsegnn.nn.fallback import Unsupported, with_fallback
from sparsegnn.nn.features import Features
from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.layer import Layer
from sparsegnn.ops.checks import cast
from sparsegnn.ops.spmm import count_power, row_sums


class ClusterGCNConv(Layer, torch_geometric.nn.ClusterGCNConv):
    """X' = (P + diag_lambda diag(P)) X W_out + X W_root + b, with P = (D + I)^-1 (A + I).

    D counts edges, and edge weights scale the messages.
    """

    _unweighted_forms = (Form.TORCH, Form.TORCH_SPARSE)
    _number_settings = ("diag_lambda",)

    @with_fallback
    def forward(self, x: Features, edge_index: Graph) -> Tensor:
        """From x [..., N, in_channels] to [..., N, out_channels]."""
        adjacency = self._adjacency(edge_index, x).replace(features=None)
        scale = self._scale_from_values(adjacency, edge_index)
        if self.add_self_loops:
            adjacency = adjacency.with_loops(exact=self.diag_lambda != 0 or adjacency.values is not None)
        structure = adjacency.structure
        if self.diag_lambda != 0:
            boost = 1 + self.diag_lambda * (structure.row == structure.col).to(adjacency.dtype)
            adjacency = adjacency.replace(values=adjacency.weights() * boost)
        if scale is None:  # degrees are those of edge_index[1], whatever the flow
            scale = count_power(adjacency.as_given, -1.0, adjacency.dtype)
        adjacency = adjacency.scaled(None, scale) if adjacency.call.flipped else adjacency.scaled(scale, None)
        return neighbours_and_root(adjacency, x, self.lin_out, x, self.lin_root)

    def _scale_from_values(self, adjacency: Adjacency, graph: Any) -> Tensor | None:
        """D^-1 of a swapped layer on a `SparseTensor` with values, whose sums PyG takes as the degrees."""
        values = graph.coo()[2] if self._swapped and adjacency.call.form is Form.TORCH_SPARSE else None
        if values is None:
            return None
        if values.dim() != 1 or adjacency.call.flipped:
            raise Unsupported("its SparseTensor is not a weighted adj_t")
        weighted = adjacency.replace(values=cast(values, adjacency.dtype))
        if self.add_self_loops:
            weighted = weighted.with_loops()
        return 1 / row_sums(weighted.structure, weighted.values, weighted.dtype).clamp(min=1)

    @staticmethod
    def _swap_reason(layer: Any) -> str | None:
        if layer.diag_lambda != 0 and not layer.add_self_loops:
            return "with diag_lambda, PyG takes the graph's own self-loops to be in the order of their nodes"
        return None
