from functools import partial
from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn import ops
from sparsegnn.nn.attention import AttentionLayer
from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.layer import Pair, Size, pair
from sparsegnn.nn.linear import Features, affine, is_plain
from sparsegnn.ops.linear import spread_rows
from sparsegnn.pattern import Pattern


class GATConv(AttentionLayer, torch_geometric.nn.GATConv):
    """x'_i = sum_j softmax_j(leaky_relu(a_dst . W x_i + a_src . W x_j + a_edge . W_e e_ij)) W x_j + b."""

    def forward(
        self,
        x: Features | Pair,
        edge_index: Graph,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        if self.is_diverted(x):
            return self.divert(
                x,
                edge_index,
                edge_attr=edge_attr,
                size=size,
                return_attention_weights=return_attention_weights,
            )
        adjacency = self.attention_graph(
            edge_index, x, edge_attr, size, self.add_self_loops, return_attention_weights
        )
        source, target = pair(x)
        residual = self.residual_of(target)
        lin_src, lin_dst = (self.lin_src, self.lin_dst) if self.lin is None else (self.lin, self.lin)
        v = self.split_heads(lin_src, source)
        if target is source and lin_src is lin_dst:
            score_row, score_col = head_dots(v, self.att_dst, self.att_src)
        else:
            (score_col,) = head_dots(v, self.att_src)
            if target is None:
                score_row = score_col.new_zeros(adjacency.structure.shape[0], self.heads)
            else:
                (score_row,) = head_dots(self.split_heads(lin_dst, target), self.att_dst)

        def scores() -> Tensor:
            structure = adjacency.structure
            sums = spread_rows(structure, score_row) + spread_rows(structure.T, score_col)
            if adjacency.features is not None:
                sums = sums + self._edge_scores(adjacency.features)
            return torch.nn.functional.leaky_relu(sums, self.negative_slope)

        pattern = Pattern.wrap(adjacency.structure)
        fused = partial(
            ops.gat_attention, pattern, score_row, score_col, v, negative_slope=self.negative_slope
        )
        return self.attend(edge_index, adjacency, fused, scores, v, residual, return_attention_weights)

    def _edge_scores(self, features: Tensor) -> Tensor:
        if not is_plain(self.lin_edge) or self.lin_edge.bias is not None:
            return head_dots(self.split_heads(self.lin_edge, features), self.att_edge)[0]
        weight = self.lin_edge.weight.unflatten(0, (self.heads, self.out_channels))
        return affine(features, (self.att_edge[0, :, :, None] * weight).sum(1))  # with nothing [E, H, F]


def head_dots(x: Tensor, *vectors: Tensor) -> tuple[Tensor, ...]:
    """The dot products [N, H] of x [N, H, F] with each of the vectors [1, H, F], as one block-diagonal product."""
    _, heads, width = x.shape
    stacked = torch.cat(vectors)[:, None]
    identity = torch.eye(heads, dtype=stacked.dtype, device=x.device)[:, :, None]
    return affine(x.flatten(1), (stacked * identity).view(-1, heads * width)).split(heads, 1)
