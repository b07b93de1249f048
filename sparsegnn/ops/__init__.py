"""Differentiable operators on a `Pattern` and dense tensors.

Per-entry tensors are in the pattern's order: [E], or [E, H] with heads. Features are [N, F] or [N, H, F].
"""

# `products` loads the module `spmm`, so the function takes that name last, whatever is imported later.
from sparsegnn.ops.attention import dot_attention, gat_attention, gatv2_attention
from sparsegnn.ops.formulas import aggregate, attend, per_edge
from sparsegnn.ops.products import sddmm, spmm
from sparsegnn.ops.scores import edge_softmax, gatv2_scores

__all__ = [
    "aggregate",
    "attend",
    "dot_attention",
    "edge_softmax",
    "gat_attention",
    "gatv2_attention",
    "gatv2_scores",
    "per_edge",
    "sddmm",
    "spmm",
]
