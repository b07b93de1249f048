from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn import ops
from sparsegnn.nn.attention import AttentionLayer, can_fuse, log_weights, softmax, weighted_sum
from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.layer import Pair, pair
from sparsegnn.nn.linear import Features, linear
from sparsegnn.ops.dense import dropout
from sparsegnn.pattern import Pattern


class TransformerConv(AttentionLayer, torch_geometric.nn.TransformerConv):
    """x'_i = W_skip x_i + sum_j softmax_j(q_i . (k_j + W_e e_ij) / sqrt(F)) (v_j + W_e e_ij)."""

    def forward(
        self,
        x: Features | Pair,
        edge_index: Graph,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        if self.is_diverted(x):
            return self.divert(
                x, edge_index, edge_attr=edge_attr, return_attention_weights=return_attention_weights
            )
        source, target = pair(x)
        returns = return_attention_weights is not None  # PyG returns them for False too
        adjacency = self.attention_graph(edge_index, x, edge_attr, None, False, returns)
        if target is None or (self.lin_edge is not None and adjacency.features is None):
            raise ValueError(
                "TransformerConv needs target features" if target is None else "edge_dim needs edge_attr"
            )
        q, k, v = (
            self.split_heads(self.lin_query, target),
            self.split_heads(self.lin_key, source),
            self.split_heads(self.lin_value, source),
        )
        pattern = Pattern.wrap(adjacency.structure)
        edges = edge_attr  # without edge_dim, PyG adds it to the values as it is
        if can_fuse(adjacency, returns) and edges is None:
            out = ops.dot_attention(
                pattern, q, k, v, edge_bias=log_weights(adjacency), dropout=self.drop_rate
            )
        else:
            scores = ops.sddmm(pattern, q, k)
            if adjacency.features is not None:
                edges = self.split_heads(self.lin_edge, adjacency.features)
                scores = scores + ops.sddmm(Pattern.wrap(adjacency.structure.incidence), q, edges)
            weights = softmax(adjacency, scores * self.out_channels**-0.5)
            out = weighted_sum(adjacency, dropout(weights, self.drop_rate), v, edges)
        root = linear(self.lin_skip, target) if self.root_weight else None
        out = self.merge_heads(out, root if self.lin_beta is None else None)
        if root is not None and self.lin_beta is not None:
            gate = linear(self.lin_beta, torch.cat([out, root, out - root], -1)).sigmoid()
            out = gate * root + (1 - gate) * out
        return (
            (out, self.returned_weights(edge_index, adjacency, weights, as_matrix=False)) if returns else out
        )
