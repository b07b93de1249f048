from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.adjacency import Adjacency, Form
from sparsegnn.nn.attention import AttentionLayer, attend, attend_with_edge_features, can_generate
from sparsegnn.nn.fallback import Unsupported, with_fallback
from sparsegnn.nn.features import Features, Pair, pair
from sparsegnn.nn.graphs import Graph, with_attention_weights
from sparsegnn.nn.linear import (
    linear,
)
from sparsegnn.ops.checks import cast
from sparsegnn.ops.scores import dot_score


class TransformerConv(AttentionLayer, torch_geometric.nn.TransformerConv):
    """x'_i = W_skip x_i + sum_j softmax_j(q_i . (k_j + W_e e_ij) / sqrt(F)) (v_j + W_e e_ij)."""

    _number_settings = ("dropout",)

    @with_fallback
    def forward(
        self,
        x: Features | Pair,
        edge_index: Graph,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """From x [..., N, in_channels], and optionally `edge_attr` [E, edge_dim], to [..., N, heads * out_channels].

        Without `concat` the heads are averaged. With `return_attention_weights`, even if it is False, the
        result is (out, (edge_index, weights [E, heads])). x may be a pair of sources and targets.
        """
        source, target = pair(x)
        returns = isinstance(return_attention_weights, bool)
        adjacency = self._attention_graph(edge_index, x, edge_attr, None, False, returns)
        if target is None:
            raise ValueError("TransformerConv needs target features")
        if self.lin_edge is not None and adjacency.features is None:
            raise ValueError("edge_dim needs edge_attr")
        skip = self.lin_skip if self.root_weight else None
        roots: list[Tensor] = []
        if projected := self._projected(adjacency, x, ("lin_query", "lin_key", "lin_value"), skip=skip):
            q, k, v, *roots = projected
        else:
            q = self._split_heads(self.lin_query, target)
            k, v = self._split_heads(self.lin_key, source), self._split_heads(self.lin_value, source)
        if can_generate(adjacency, self.lin_edge, returns):
            out, weights = attend_with_edge_features(
                adjacency, self._score, self._value, self._drop_rate, q, k, v
            )
        else:
            edges = (
                None if adjacency.features is None else self._split_heads(self.lin_edge, adjacency.features)
            )
            score = dot_score(adjacency.structure, q, k, float(self.out_channels) ** -0.5)
            # Without edge_dim, PyG adds edge_attr to the values as it is.
            added = edge_attr if edges is None else edges
            out, weights = attend(adjacency, score, v, self._drop_rate, returns, edges, added)

        weight_dtype = q.dtype if q.dtype is torch.float32 else q[:0].sum(-1).dtype  # autocast may widen sums
        root = roots[0] if roots else None if skip is None else linear(skip, target)
        dtype = torch.promote_types(out.dtype, weight_dtype)
        out = self._merge_heads(out, dtype, root if self.lin_beta is None else None)
        if root is not None and self.lin_beta is not None:
            gate = linear(self.lin_beta, torch.cat([out, root, out - root], -1)).sigmoid()
            out = gate * root + (1 - gate) * out
        if weights is None or not returns:
            return out
        alpha = cast(weights[0], weight_dtype)
        if adjacency.call.form is Form.TORCH:
            return out, (edge_index, alpha)
        return out, with_attention_weights(edge_index, adjacency, alpha, added_loops=False)

    def _score(self, q_i: Tensor, k_j: Tensor, features: Tensor) -> Tensor:
        return (q_i * (k_j + self._edge_heads(features))).sum(-1) * float(self.out_channels) ** -0.5

    def _value(self, v_j: Tensor, features: Tensor) -> Tensor:
        return v_j + self._edge_heads(features)

    @property
    def _pyg_flattens_batches(self) -> bool:
        return self._swapped and not self.root_weight

    def _edge_features(self, adjacency: Adjacency, features: Tensor, is_argument: bool) -> Tensor | None:
        if self._swapped and self.lin_edge is None and not is_argument:
            raise Unsupported("without edge_dim, PyG adds the matrix's values to the messages")
        return super()._edge_features(adjacency, features, is_argument)
