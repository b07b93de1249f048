"""The edge weights of a sampled batch."""

import torch
from torch import Tensor
from torch_geometric.data import Data

from sparsegnn.sparse.segments import add_into, take


class BatchWeights:
    """Edge weights for a batch, such that a layer that normalises by degree finds the whole graph's degrees.

    A node's sampled edges are scaled up to the weight of all its edges. A node with none in the batch carries
    that weight on its self-loop instead. Without this, the rim of a batch would seem to have degree 1.
    """

    def __init__(self, edge_index: Tensor, weight: Tensor | None, degree: Tensor, normalized: bool) -> None:
        self.weight, self.normalized = weight, normalized
        if not normalized:
            return
        target = edge_index[1]
        loops = (edge_index[0] == target).nonzero()[:, 0]
        total = degree.float() if weight is None else add_into(target, len(degree), weight)
        own = total.new_ones(len(loops)) if weight is None else weight[loops]
        self.others = total - add_into(target[loops], len(total), own)  # [N]
        last = torch.full_like(total, -1, dtype=torch.int64)  # of repeated loops, the layers keep the last
        last.scatter_reduce_(0, target[loops], torch.arange(len(loops), device=loops.device), "amax")
        self.loop = torch.cat([own, own.new_ones(1)])[last]  # [N]

    def of_batch(self, batch: Data, edges: int, nodes: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """Sources, targets and weights, from the batch's leading `edges` and `nodes`."""
        source, target = batch.edge_index[:, :edges]
        values = None if self.weight is None else self.weight[batch.e_id[:edges]]
        if not self.normalized:
            return source, target, values
        kept, n_id = source != target, batch.n_id[:nodes]
        source, target, others = source[kept], target[kept], self.others[n_id]
        values = others.new_ones(len(source)) if values is None else values[kept]
        rows = target.to(values.device)
        sampled = add_into(rows, len(others), values)
        bare = sampled == 0
        values = values * take(others / sampled.masked_fill(bare, 1), rows)
        diagonal = torch.arange(nodes)
        loops = self.loop[n_id] + others * bare
        return torch.cat([source, diagonal]), torch.cat([target, diagonal]), torch.cat([values, loops])
