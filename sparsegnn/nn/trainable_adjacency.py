"""A graph whose edge weights are learned."""

import torch
from torch import Tensor

from sparsegnn.nn.stored_pattern import StoredPattern
from sparsegnn.pattern import Pattern


class TrainableAdjacency(StoredPattern):
    """Positive, learned weights on fixed edges. Pass it to any layer in place of `edge_index`.

    The weights scale messages, and in attention layers the unnormalised attention. They are the softplus of
    the parameter `raw_weight`. Edges keep their order and their duplicates.

    Args:
        edge_index: [2, E], sources above targets.
        num_nodes: N, or (sources, targets) for a bipartite graph.
        edge_weight: [E], the initial weights, all above 0. They default to 1.

    Example:
        >>> import torch
        >>> from sparsegnn.nn import GCNConv, TrainableAdjacency
        >>> graph = TrainableAdjacency(torch.tensor([[0, 1], [1, 2]]), 3, torch.tensor([0.5, 2.0]))
        >>> GCNConv(16, 4)(torch.randn(3, 16), graph).sum().backward()
        >>> graph.raw_weight.grad.shape
        torch.Size([2])
        >>> graph.prune(keep=0.5).edge_index.tolist()
        [[1], [2]]
    """

    per_entry = ("raw_weight",)

    def __init__(
        self, edge_index: Tensor, num_nodes: int | tuple[int, int], edge_weight: Tensor | None = None
    ) -> None:
        pattern = Pattern.from_edge_index(edge_index, num_nodes)
        super().__init__(pattern)
        weight = torch.ones(pattern.nnz) if edge_weight is None else edge_weight.detach()
        weight = weight.to(
            pattern.device, weight.dtype if weight.is_floating_point() else torch.get_default_dtype()
        )
        if weight.shape != (pattern.nnz,):
            raise ValueError(f"edge_weight must have shape [{pattern.nnz}], got {list(weight.shape)}")
        invalid = ~(weight.isfinite() & (weight > 0))
        if invalid.any():
            edge = int(invalid.nonzero()[0])
            raise ValueError(
                f"edge weights must be finite and above 0, but edge {edge} has {float(weight[edge]):g}"
            )
        self.raw_weight = torch.nn.Parameter(weight + torch.log(-torch.expm1(-weight)))

    @property
    def edge_index(self) -> Tensor:
        """A copy of the edges: [2, E], sources above targets."""
        return self.indices.flip(0)

    @property
    def edge_weight(self) -> Tensor:
        """[E], in the order of `edge_index`."""
        return torch.nn.functional.softplus(self.raw_weight)

    def prune(self, keep: float) -> "TrainableAdjacency":
        """Keep the strongest share `keep` of the edges, in their order, and return self.

        `raw_weight` shrinks, so make a new optimiser to train on.
        """
        if not 0 <= keep <= 1:
            raise ValueError(f"keep must be a share between 0 and 1, got {keep}")
        strongest = (
            self.raw_weight.argsort(descending=True, stable=True)[: round(keep * self.nnz)].sort().values
        )
        self.replace_entries(self.indices[:, strongest], raw_weight=self.raw_weight[strongest])
        return self

    def extra_repr(self) -> str:
        """The shape and the number of edges, for `repr`."""
        return f"shape={self.shape}, edges={self.nnz}"
