"""Label propagation (Zhou et al. 2004) and correct-and-smooth (Huang et al. 2021)."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor
from torch_geometric.data import Data

from sparsegnn.kernels import backend_for, use_backend
from sparsegnn.ops import spmm
from sparsegnn.pattern import Pattern
from sparsegnn.train.features import one_hot
from sparsegnn.train.structure import is_directed

STEPS = 16
NUMBERS_AT_ONCE = 2**25  # a large graph's classes are spread a few at a time
CACHE_LINE = 16  # numbers; narrower rows cost as much to gather
CORRECTION_ALPHA = 0.8
PRIOR_SHARE = 0.01  # of every answer, so that no class is impossible, and a node out of reach gets the prior


class Propagation:
    """Spreads rows over the edges of `data`, in both directions, on `device`. Negative weights are not used."""

    def __init__(self, data: Data, device: torch.device) -> None:
        nodes = data.num_nodes
        pattern = Pattern.from_edge_index(
            data.edge_index.to(device), nodes
        )  # the sampler's, if there was one
        self.patterns = [pattern, pattern.T] if is_directed(data.edge_index) else [pattern]
        self.device = device
        weight = data.edge_weight
        self.weight = None
        if weight is not None and weight.any() and weight.min() >= 0:
            self.weight = (weight / weight.max()).to(device, torch.float32)
        self.scale = self._scale()

    def unweighted(self) -> "Propagation":
        """The same edges, each with the weight 1."""
        plain = copy.copy(self)
        plain.weight = None
        plain.scale = plain._scale()
        return plain

    def spread(self, rows: Tensor, alphas: Sequence[float], nodes: Tensor | None = None) -> Tensor:
        """[A, n, C]: for each alpha, h after `STEPS` of h = alpha S h + (1 - alpha) rows, at `nodes` [n] or all.

        S is the adjacency, normalised by the degrees of both ends. The alphas share the products S^k rows.
        """
        alpha = torch.tensor(alphas, dtype=torch.float32, device=self.device)[:, None, None]
        index = slice(None) if nodes is None else nodes.to(self.device)
        out = rows.new_empty(
            len(alphas), len(rows if nodes is None else nodes), rows.shape[1], dtype=torch.float32
        )
        width = CACHE_LINE * max(1, NUMBERS_AT_ONCE // (CACHE_LINE * len(rows)))
        for first in range(0, rows.shape[1], width):
            power = rows[:, first : first + width].to(self.device, torch.float32)
            total = (1 - alpha) * power[index]
            for step in range(1, STEPS + 1):
                power = self.scale * self._sum(self.scale * power)
                total.addcmul_(alpha**step * (1 - alpha if step < STEPS else 1), power[index])
            out[:, :, first : first + width] = total.to(rows.device)
        return out

    def of_labels(
        self, labels: Tensor, prior: Tensor, alphas: Sequence[float], nodes: Tensor | None = None
    ) -> Tensor:
        """Log-probabilities [A, n, C] from `labels` [N], -1 where unknown. `prior` [C] has each class's share."""
        return _log_shares(self.spread(one_hot(labels, len(prior)), alphas, nodes), prior)

    def corrected(self, probabilities: Tensor, labels: Tensor, strength: float) -> Tensor:
        """`probabilities` [N, C] plus `strength` times their spread errors. Known `labels` [N] are put in."""
        known = (labels >= 0)[:, None]
        truth = one_hot(labels, probabilities.shape[1]).to(probabilities.dtype)
        if strength:
            errors = (truth - probabilities) * known
            probabilities = probabilities + strength * self.spread(errors, [CORRECTION_ALPHA])[0]
        return truth.where(known, probabilities)

    def smoothed(
        self, corrected: Tensor, prior: Tensor, alphas: Sequence[float], nodes: Tensor | None = None
    ) -> Tensor:
        """Log-probabilities [A, n, C] from the result of `corrected`."""
        return _log_shares(self.spread(corrected, alphas, nodes), prior)

    def _scale(self) -> Tensor:
        degree = self._sum(torch.ones(self.patterns[0].shape[0], 1, dtype=torch.float32, device=self.device))
        return degree.masked_fill(degree == 0, 1).rsqrt()

    def _sum(self, rows: Tensor) -> Tensor:
        with use_backend(backend_for(self.device).name):  # the caller's choice may be for a GPU alone
            incoming, *outgoing = (spmm(pattern, self.weight, rows) for pattern in self.patterns)
        return sum(outgoing, incoming)


def _log_shares(mass: Tensor, prior: Tensor) -> Tensor:
    """It works in `mass` [A, n, C], as autograd allows, because on a large graph that is the largest tensor."""
    total = mass.clamp_(min=0).sum(-1, keepdim=True)
    reached = total > 0
    mass.div_(total.where(reached, 1)).mul_(1 - PRIOR_SHARE)
    return mass.addcmul_(prior, torch.where(reached, PRIOR_SHARE, 1.0).to(mass)).log_()
