"""Letting a `DataLoader` hand out its indices as arrays. As lists they take as long as sampling a batch does."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler


class Places:
    """The data set of the numbers below `size`, whose batches are their own indices."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, place: int) -> int:
        return range(self.size)[place]

    def __getitems__(self, places: Any) -> Any:
        return places


class _ArrayBatches:
    def __init__(self, batches: BatchSampler) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[np.ndarray]:
        sampler: Any = self.batches.sampler
        if type(sampler) is SequentialSampler:
            order = np.arange(len(sampler))
        else:
            order = torch.randperm(len(sampler), generator=sampler.generator, device="cpu").numpy()
        size = self.batches.batch_size
        for start in range(0, len(self) * size, size):
            yield order[start : start + size]


class ArrayIndexed:
    """A first base for a `DataLoader`. A sampler of the user's own is left as it is."""

    @property
    def _index_sampler(self) -> Any:
        batches = super()._index_sampler  # type: ignore[misc]
        sampler = batches.sampler if type(batches) is BatchSampler else None
        permutes = (
            type(sampler) is RandomSampler
            and not sampler.replacement
            and len(sampler) == len(sampler.data_source)
        )
        return _ArrayBatches(batches) if permutes or type(sampler) is SequentialSampler else batches
