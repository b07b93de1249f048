"""Negative links, drawn at a cost that does not grow with the graph."""

from collections.abc import Hashable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler import NegativeSampling

from sparsegnn.data.in_edges import checked_weights

Endpoint = Literal["src", "dst"]


class Candidates:
    """The nodes of one type, in the order of their `times` if they have any, less those whose `weights` are 0."""

    def __init__(self, name: str, size: int, times: np.ndarray | None, weights: Tensor | None) -> None:
        self.size, self.order, self.times, self.running = size, None, None, None
        if times is not None:
            self.times, self.order = torch.from_numpy(times).sort(stable=True)
        if weights is not None:
            weights = checked_weights(name, weights, size)
            if not weights.any():
                raise ValueError(f"{name} has no positive weight")
            order = torch.arange(size, device="cpu") if self.order is None else self.order
            kept = weights[order] > 0
            self.order, self.times = order[kept], None if self.times is None else self.times[kept]
            self.size, self.running = len(self.order), weights[self.order].cumsum(0)

    def draw(self, count: int, limits: Tensor | None, generator: torch.Generator | None) -> Tensor:
        """`count` nodes, each no later than its limit. Where none is that early, the earliest stands in."""
        stops = torch.full((count,), self.size, device="cpu")
        if self.times is not None and limits is not None:
            stops = torch.searchsorted(self.times, limits, right=True).clamp_(min=1)
        uniform = torch.rand(count, dtype=torch.float64, generator=generator, device="cpu")
        if self.running is None:
            places = (uniform * stops).long()
        else:
            places = torch.searchsorted(self.running, uniform * self.running[stops - 1], right=True)
        places = torch.minimum(places, stops - 1)
        return places if self.order is None else self.order[places]


class BatchNegatives(NegativeSampling):
    """What PyG's `edge_sample` draws one batch's negatives from. `limits` are the times of its positive links."""

    def __init__(
        self,
        given: NegativeSampling,
        candidates: dict[Hashable, Candidates],
        limits: Tensor | None,
        generator: torch.Generator | None,
    ) -> None:
        super().__init__(given.mode, given.amount)
        self.candidates, self.limits, self.generator = candidates, limits, generator

    def sample(self, num_samples: int, endpoint: Endpoint, num_nodes: Any = None) -> Tensor:
        """Negative k has the time of positive k, counted round and round."""
        limits = self.limits
        if limits is not None:
            limits = limits[torch.arange(num_samples, device="cpu") % len(limits)]
        return self.candidates[endpoint].draw(num_samples, limits, self.generator)
