from functools import partial
from typing import Any

import torch_geometric.nn
from torch import Tensor

from sparsegnn import ops
from sparsegnn.nn.attention import AttentionLayer, at_sources
from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.layer import Pair, pair
from sparsegnn.nn.linear import Features
from sparsegnn.pattern import Pattern


class GATv2Conv(AttentionLayer, torch_geometric.nn.GATv2Conv):
    """x'_i = sum_j softmax_j(a . leaky_relu(W_r x_i + W_l x_j + W_e e_ij)) W_l x_j + b."""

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
        if target is None or (edge_attr is not None and self.lin_edge is None):
            raise ValueError(
                "GATv2Conv needs target features" if target is None else "edge_attr needs edge_dim"
            )
        adjacency = self.attention_graph(
            edge_index, x, edge_attr, None, self.add_self_loops, return_attention_weights
        )
        residual, v = self.residual_of(target), self.split_heads(self.lin_l, source)
        query = v if self.share_weights and target is source else self.split_heads(self.lin_r, target)
        pattern, att, slope = Pattern.wrap(adjacency.structure), self.att[0], self.negative_slope

        def scores() -> Tensor:
            if adjacency.features is None:
                return ops.gatv2_scores(pattern, query, v, att, negative_slope=slope)
            keys = at_sources(adjacency, v) + self.split_heads(self.lin_edge, adjacency.features)
            return ops.gatv2_scores(
                Pattern.wrap(adjacency.structure.incidence), query, keys, att, negative_slope=slope
            )

        fused = partial(ops.gatv2_attention, pattern, query, v, att, negative_slope=slope)
        return self.attend(edge_index, adjacency, fused, scores, v, residual, return_attention_weights)
