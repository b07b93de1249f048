from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor
from torch.nn import functional

from sparsegnn.nn.fallback import Unsupported, with_fallback
from sparsegnn.nn.features import Features, Pair, dense, pair
from sparsegnn.nn.graphs import Graph, edge_index_of, is_edge_index, is_pyg_form
from sparsegnn.nn.layer import Size
from sparsegnn.nn.linear import affine, is_plain
from sparsegnn.nn.relational import RelationalLayer, with_pairs_as_sources
from sparsegnn.ops.attention import attention_weights
from sparsegnn.ops.dense import dropout
from sparsegnn.ops.products import reduce_rows
from sparsegnn.ops.spmm import count_power, spread_rows
from sparsegnn.ops.typed import Typed, mapped_pairs


class RGATConv(RelationalLayer, torch_geometric.nn.RGATConv):
    """x'_i = sum_r sum_{j in N_r(i)} a_ij W_r x_j + b, with a the softmax of scores of W_r x_i Q and W_r x_j K.

    W_r x_j is computed once for each (relation, source) pair, and only the weights a have a row for each edge.
    """

    _number_settings = ("negative_slope", "dropout")

    @with_fallback
    def forward(
        self,
        x: Features | Pair,
        edge_index: Graph,
        edge_type: Tensor | None = None,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """From x [N, in_channels] and `edge_type` [E] to [N, heads * dim * out_channels].

        With `return_attention_weights`, even if it is False, the result is (out, (edge_index, weights)).
        """
        source, target = pair(x)
        self._begin(self.q, source, target)
        assert target is not None
        sizes, returns = (source.shape[0], target.shape[0]), isinstance(return_attention_weights, bool)
        if self._reduce != "sum" or (size is not None and tuple(size) != sizes):
            raise Unsupported("it has another aggregation than the sum, or a size of its own")
        if is_pyg_form(edge_index) and not is_edge_index(edge_index):
            raise Unsupported("it was given a sparse matrix")
        typed = self._typed(edge_index, edge_type, *sizes, prefers_values=False)
        edge_scores = None if edge_attr is None else self._edge_scores(edge_attr, typed.structure.nnz)

        weight = self._block_weights()
        # PyG's backward reads gathered copies, so the caller may change its features.
        sources, targets = (dense(side).clone() for side in (source, target))
        values = mapped_pairs(typed.T, sources.unflatten(1, weight.shape[1:3]), weight).flatten(1)
        to_queries = (weight @ self.q.unflatten(0, (weight.shape[1], -1))).flatten(1, 2)
        queries = spread_rows(typed.pairs.entries, mapped_pairs(typed, targets, to_queries))
        keys = spread_rows(typed.T.pairs.entries, affine(values, self.k.T))
        alpha = self._weights(typed, queries, keys, edge_scores)
        out = self.update(self._mix(typed, alpha, values.unflatten(1, (self.heads, self.out_channels))))
        if not returns:
            return out
        return out, (
            edge_index if is_edge_index(edge_index) else edge_index_of(typed.structure, self._is_flipped),
            alpha,
        )

    def _block_weights(self) -> Tensor:
        """[relations, blocks, inputs, outputs], with one block unless the layer has more."""
        if self.num_bases is not None:
            return (self.att @ self.basis.flatten(1)).unflatten(1, self.basis.shape[1:])[:, None]
        return self.weight[:, None] if self.num_blocks is None else self.weight

    def _edge_scores(self, edge_attr: Tensor, edges: int) -> Tensor:
        edge_attr = edge_attr[:, None] if edge_attr.dim() == 1 else edge_attr
        if not is_plain(self.lin_edge) or self.lin_edge.bias is not None or len(edge_attr) != edges:
            raise Unsupported("it has no plain map for these edge features")
        self._begin(self.q, edge_attr)
        return affine(edge_attr, self.e.T @ self.lin_edge.weight)

    def _weights(self, typed: Typed, queries: Tensor, keys: Tensor, edge_scores: Tensor | None) -> Tensor:
        if self.attention_mode == "additive-self-attention":
            scores = queries + keys if edge_scores is None else queries + keys + edge_scores
            scores = functional.leaky_relu(scores, self.negative_slope)
        else:
            scores = queries * keys if edge_scores is None else queries * keys * edge_scores
        is_within = self.attention_mechanism == "within-relation"
        return attention_weights(typed.pairs.entries if is_within else typed.structure, scores, None)

    def _mix(self, typed: Typed, alpha: Tensor, values: Tensor) -> Tensor:
        """[N, heads, out_channels], or under multiplicative attention [N, heads, dim, out_channels]."""
        structure = with_pairs_as_sources(typed)
        if self.mod == "f-additive":
            alpha = torch.where(alpha > 0, alpha + 1, alpha)
        elif self.mod not in ("additive", "scaled", "f-scaled") and self.training:
            alpha = dropout(alpha, self.dropout, self._torch_masks)
        weights = alpha.unflatten(1, (self.heads, self.dim)).unbind(2)
        out = torch.stack([reduce_rows(structure, weight, values, "sum") for weight in weights], 2)
        degree = count_power(structure, 1.0, out.dtype)[:, None].clone()
        if self.mod == "additive":
            out = out + self.w * reduce_rows(structure, None, values.flatten(1), "sum").view_as(out[:, :, :1])
        elif self.mod == "scaled":
            out = out * (self.activation(degree @ self.l1 + self.b1) @ self.l2 + self.b2)[:, None, None]
        elif self.mod == "f-scaled":
            out = out * degree[:, None, None]
        return out[:, :, 0] if self.attention_mode == "additive-self-attention" else out
