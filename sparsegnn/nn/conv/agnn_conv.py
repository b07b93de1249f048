from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn.compat import saves_operands
from sparsegnn.nn.attention import AttentionLayer, attend
from sparsegnn.nn.fallback import with_fallback
from sparsegnn.nn.features import Features, dense
from sparsegnn.nn.graphs import Graph
from sparsegnn.ops.checks import cast
from sparsegnn.ops.scores import dot_score


class AGNNConv(AttentionLayer, torch_geometric.nn.AGNNConv):
    """x'_i = sum_j softmax_j(beta cos(x_i, x_j)) x_j."""

    _takes_pairs = False

    @with_fallback
    def forward(self, x: Features, edge_index: Graph) -> Tensor:
        """From x [..., N, F] to [..., N, F]."""
        adjacency = self._attention_graph(edge_index, x, None, None, self.add_self_loops, False)
        v = dense(x)[:, None]
        k = torch.nn.functional.normalize(v, dim=-1)
        q = self.beta * k
        score = dot_score(adjacency.structure, q, cast(k, q.dtype), scale=1.0)
        copies = self._swapped and saves_operands()  # as PyG's backward reads a gathered copy
        out = attend(adjacency, score, v.to(q.dtype, copy=copies))[0][:, 0]
        return out.clone() if out.requires_grad and saves_operands() else out  # which needs `out` unchanged

    @staticmethod
    def _swap_reason(layer: Any) -> str | None:
        return (
            "its beta is not one number"
            if isinstance(layer.beta, Tensor) and layer.beta.numel() > 1
            else None
        )
