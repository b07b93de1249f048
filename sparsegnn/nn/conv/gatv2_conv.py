from typing import Any

import torch_geometric.nn
from torch import Tensor
from torch.nn import functional

from sparsegnn.nn.attention import AdditiveAttentionLayer, attend, attend_with_edge_features, can_generate
from sparsegnn.nn.fallback import with_fallback
from sparsegnn.nn.features import Features, Pair, pair
from sparsegnn.nn.graphs import Graph
from sparsegnn.ops.scores import gatv2_score


class GATv2Conv(AdditiveAttentionLayer, torch_geometric.nn.GATv2Conv):
    """x'_i = sum_j softmax_j(a . leaky_relu(W_r x_i + W_l x_j + W_e e_ij)) W_l x_j + b."""

    @with_fallback
    def forward(
        self,
        x: Features | Pair,
        edge_index: Graph,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """From x [..., N, in_channels], and optionally `edge_attr` [E, edge_dim], to [..., N, heads * out_channels].

        Without `concat` the heads are averaged. With `return_attention_weights` the result is
        (out, (edge_index, weights [E, heads])), self-loops included. x may be a pair of sources and targets.
        """
        source, target = pair(x)
        if target is None:
            raise ValueError("GATv2Conv needs target features")
        if edge_attr is not None and self.lin_edge is None:
            raise ValueError("edge_attr needs edge_dim")
        returns = self._returns_weights(return_attention_weights)
        adjacency = self._attention_graph(edge_index, x, edge_attr, None, self.add_self_loops, returns)
        residual, is_shared = self._residual(target), self.share_weights and x is source
        if projected := self._projected(adjacency, x, ("lin_l",) if is_shared else ("lin_l", "lin_r")):
            v, query = projected[0], projected[-1]
        else:
            v = self._split_heads(self.lin_l, source)
            query = v if is_shared else self._split_heads(self.lin_r, target)
        if can_generate(adjacency, self.lin_edge, returns):
            attended = attend_with_edge_features(
                adjacency, self._score, lambda v_j: v_j, self._drop_rate, query, v, v
            )
        else:
            score = gatv2_score(adjacency.structure, query, v, self.att[0], self.negative_slope)
            edges = (
                None if adjacency.features is None else self._split_heads(self.lin_edge, adjacency.features)
            )
            attended = attend(adjacency, score, v, self._drop_rate, returns, edge_keys=edges)
        return self._result(edge_index, adjacency, attended, self.att, residual, returns)

    def _score(self, q_i: Tensor, k_j: Tensor, features: Tensor) -> Tensor:
        return (
            functional.leaky_relu(q_i + k_j + self._edge_heads(features), self.negative_slope) * self.att
        ).sum(-1)
