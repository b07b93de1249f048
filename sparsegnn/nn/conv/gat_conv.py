from typing import Any

import torch_geometric.nn
from torch import Tensor
from torch.nn import functional

from sparsegnn.compat import parameter
from sparsegnn.nn.adjacency import Adjacency
from sparsegnn.nn.attention import (
    AdditiveAttentionLayer,
    Attended,
    attend,
    attend_with_edge_features,
    can_generate,
)
from sparsegnn.nn.fallback import with_fallback
from sparsegnn.nn.features import Features, Pair, pair
from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.layer import Size
from sparsegnn.nn.linear import (
    affine,
    is_plain,
)
from sparsegnn.ops.scores import gat_score, head_dots
from sparsegnn.pattern import AnyStructure


class GATConv(AdditiveAttentionLayer, torch_geometric.nn.GATConv):
    """x'_i = sum_j softmax_j(leaky_relu(a_dst . W x_i + a_src . W x_j + a_edge . W_e e_ij)) W x_j + b.

    >>> import torch
    >>> layer = GATConv(16, 8, heads=4)
    >>> layer(torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]])).shape
    torch.Size([3, 32])
    """

    @with_fallback
    def forward(
        self,
        x: Features | Pair,
        edge_index: Graph,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """From x [..., N, in_channels], and optionally `edge_attr` [E, edge_dim], to [..., N, heads * out_channels].

        Without `concat` the heads are averaged. With `return_attention_weights` the result is
        (out, (edge_index, weights [E, heads])), self-loops included.
        x may be a pair of sources [M, ...] and targets [N, ...]. If the targets are None, `size` is (M, N).
        """
        returns = self._returns_weights(return_attention_weights)
        adjacency = self._attention_graph(edge_index, x, edge_attr, size, self.add_self_loops, returns)
        structure, residual = adjacency.structure, self._residual(pair(x)[1])
        vectors = parameter(self, "att_dst"), parameter(self, "att_src")
        v, score_row, score_col = self._projected(adjacency, x, ("lin",), *vectors) or self._scored(
            structure, x
        )
        if can_generate(adjacency, self.lin_edge, returns) and self.lin_edge.bias is None:
            attended: Attended = self._attend_generated(adjacency, score_row, score_col, v)
        else:
            score = gat_score(structure, score_row, score_col, v, self.negative_slope)
            edge_scores = None if adjacency.features is None else self._edge_scores(adjacency.features)
            attended = attend(adjacency, score, v, self._drop_rate, returns, edge_keys=edge_scores)
        return self._result(edge_index, adjacency, attended, vectors[1], residual, returns)

    def _scored(self, structure: AnyStructure, x: Features | Pair) -> tuple[Tensor, ...]:
        """The mapped sources, and the scores of the targets and of the sources."""
        source, target = pair(x)
        lin_src, lin_dst = (self.lin_src, self.lin_dst) if self.lin is None else (self.lin, self.lin)
        v = self._split_heads(lin_src, source)
        if target is source and lin_src is lin_dst:
            return v, *head_dots(structure, v, self.att_dst, self.att_src)
        (score_col,) = head_dots(structure, v, self.att_src)
        if target is None:
            return v, score_col.new_zeros(structure.shape[0], self.heads), score_col
        return v, *head_dots(structure, self._split_heads(lin_dst, target), self.att_dst), score_col

    def _attend_generated(
        self, adjacency: Adjacency, score_row: Tensor, score_col: Tensor, v: Tensor
    ) -> Attended:
        weight = self._edge_score_weight()

        def score(q_i: Tensor, k_j: Tensor, features: Tensor) -> Tensor:
            return functional.leaky_relu(q_i + k_j + functional.linear(features, weight), self.negative_slope)

        return attend_with_edge_features(
            adjacency, score, lambda v_j: v_j, self._drop_rate, score_row, score_col, v
        )

    def _edge_scores(self, features: Tensor) -> Tensor:
        if not is_plain(self.lin_edge) or self.lin_edge.bias is not None:
            return (self._split_heads(self.lin_edge, features) * self.att_edge).sum(-1)
        return affine(features, self._edge_score_weight())

    def _edge_score_weight(self) -> Tensor:
        """[heads, edge_dim]: `lin_edge` and then `att_edge` as one map, so that nothing is [E, H, F]."""
        weight = self.lin_edge.weight.unflatten(0, (self.heads, self.out_channels))
        return (self.att_edge[0, :, :, None] * weight).sum(1)
