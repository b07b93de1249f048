"""Uniform neighbour sampling on CSR arrays. A batch costs time in proportion to itself, not to the graph."""

from collections.abc import Sequence

import numpy as np
import torch

from sparsegnn.kernels import InEdges, Sample, Scratch, backend_for

_CPU = torch.device("cpu")


class Sampler:
    """Row v of the CSR arrays lists the sources of v's edges. The caller has checked them and the seeds."""

    def __init__(self, indptr: np.ndarray, indices: np.ndarray, order: np.ndarray | None) -> None:
        self.graph = InEdges(indptr, indices, order)
        self.num_nodes = len(indptr) - 1
        self.max_degree = int(np.diff(indptr).max(initial=0))
        # One for each concurrent call. An interrupted call does not give its own back.
        self.spare: list[Scratch] = []

    def sample(self, seeds: np.ndarray, fanouts: Sequence[int], replace: bool, key: int) -> Sample:
        """Draw `fanouts[k]` edges into each node that hop k starts from. The draws depend on `key` alone."""
        try:
            scratch = self.spare.pop()
        except IndexError:
            scratch = Scratch(np.zeros(self.num_nodes, np.uint32), np.zeros(self.max_degree, np.uint8))
        sample = backend_for(_CPU).sample_neighbors(self.graph, seeds, fanouts, replace, key, scratch)
        self.spare.append(scratch)
        return sample
