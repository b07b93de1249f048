"""An attention layer from `sddmm`, `edge_softmax` and `spmm`, checked against the fused operator."""

import torch
from torch import Tensor

import sparsegnn
from sparsegnn import Pattern, ops


class Attention(torch.nn.Module):
    def __init__(self, features: int, heads: int, width: int) -> None:
        super().__init__()
        self.shape = (3, heads, width)
        self.project = torch.nn.Linear(features, 3 * heads * width)

    def operands(self, x: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values, each [N, H, F]."""
        return self.project(x).unflatten(1, self.shape).unbind(1)

    def forward(self, x: Tensor, pattern: Pattern) -> Tensor:
        q, k, v = self.operands(x)
        scores = ops.sddmm(pattern, q, k) * q.shape[-1] ** -0.5  # [E, H]
        weights = ops.edge_softmax(pattern, scores)
        return ops.spmm(pattern, weights, v)  # [N, H, F]


data = sparsegnn.load("cora")
pattern = Pattern.from_edge_index(data.edge_index, data.num_nodes)
layer = Attention(data.num_features, heads=8, width=8)

out = layer(data.x, pattern)
out.square().mean().backward()
torch.testing.assert_close(out, ops.dot_attention(pattern, *layer.operands(data.x)))
print(f"{pattern} gives {list(out.shape)}, as ops.dot_attention does")
