"""The part of PyG's `GraphUNet` that multiplies sparse matrices."""

import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn.compat import inside_compiled_call, tracing, under_functorch
from sparsegnn.nn.graphs import edge_index_of
from sparsegnn.nn.scope import note_steps, resume, suspend
from sparsegnn.ops.checks import PLAIN_TYPES, WIDE_FLOATS
from sparsegnn.ops.sparse_product import sparse_product
from sparsegnn.pattern import Pattern, structure_of
from sparsegnn.pattern.checking import checked


class GraphUNet(torch_geometric.nn.GraphUNet):
    """What `accelerate` makes of PyG's model."""

    def augment_adj(self, edge_index: Tensor, edge_weight: Tensor, num_nodes: int) -> tuple[Tensor, Tensor]:
        """The edges and weights of (A + I)^2 without its diagonal, where A has no self-loops."""
        is_plain = all(type(x) in PLAIN_TYPES and x.is_cpu for x in (edge_index, edge_weight))
        if (
            tracing()
            or inside_compiled_call()
            or under_functorch()
            or not is_plain
            or edge_weight.dtype not in WIDE_FLOATS
        ):
            return super().augment_adj(edge_index, edge_weight, num_nodes)
        scope = suspend()
        try:
            structure = checked(edge_index[0], edge_index[1], (num_nodes, num_nodes))
            if structure.may_have_loops:
                structure, edge_weight = structure.without_loops(), edge_weight[structure.off_diagonal()]
            looped = Pattern.wrap(structure.with_loops())
            weights = torch.cat([edge_weight, edge_weight.new_ones(num_nodes)])
            square, weights = sparse_product(looped, weights, looped, weights)
            kept = structure_of(square).off_diagonal()
            note_steps(self, "augment_adj", {"sparse product": 1})
            return edge_index_of(structure_of(square).without_loops(kept).T), weights.index_select(0, kept)
        finally:
            resume(scope)
