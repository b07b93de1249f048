"""PyG's `DataLoader`, which gathers a batch of small graphs straight from their data set's storage."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch_geometric.loader
from torch.utils.data import Subset
from torch_geometric.data import Batch, InMemoryDataset

from sparsegnn.data.gathering import Gatherer
from sparsegnn.pyg_releases import is_tested


class DataLoader(torch_geometric.loader.DataLoader):
    """Mini-batches of graphs. Its arguments and its batches are those of PyG's `DataLoader`.

    From an `InMemoryDataset`, or a subset of one, a batch is gathered with a few calls for each attribute rather than
    for each graph. Any other data set, and one with a `transform` or its own `get`, is batched by PyG's code.

    Example:
        >>> from torch_geometric.datasets import FakeDataset
        >>> [batch.num_graphs for batch in DataLoader(FakeDataset(5, avg_num_nodes=20), batch_size=3)]
        [3, 2]
    """

    def __iter__(self) -> Iterator[Any]:
        if (
            self.batch_sampler is None
            or not is_tested(torch_geometric.__version__)
            or type(self.collate_fn) is not torch_geometric.loader.dataloader.Collater
        ):
            return super().__iter__()
        source = vars(self).get("_source")
        if source is None or source.dataset is not self.dataset or source.collate is not self.collate_fn:
            source = self._source = _Source(self.dataset, self.collate_fn)
        if source.stored is None:
            return super().__iter__()
        # torch's iterator takes all from the loader that it is given, whose `dataset` has to stay the user's.
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self), dataset=source, collate_fn=_unchanged)
        iterator = torch.utils.data.DataLoader.__iter__(twin)
        self.__dict__.update(
            {name: value for name, value in vars(twin).items() if value is iterator}
        )  # persistent
        return iterator


def _unchanged(batch: Any) -> Any:
    return batch


class _Source:
    """A data set from which torch's iterator fetches whole batches."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        self.dataset, self.collate, self.subsets = dataset, collate, []
        while type(dataset) is Subset:
            self.subsets.append(dataset)
            dataset = dataset.dataset
        self.stored = dataset if isinstance(dataset, InMemoryDataset) else None
        self.gatherer: Gatherer | None = None

    def __getattr__(self, name: str) -> Any:
        """A worker's `worker_init_fn` finds this in the place of the data set."""
        if name.startswith("__") or "dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("dataset", "collate", "subsets", "stored", "gatherer"):
            super().__setattr__(name, value)
        else:
            setattr(self.dataset, name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"gatherer": None}

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[index]

    def __getitems__(self, places: Sequence[Any]) -> Batch:
        assert self.stored is not None
        if self.gatherer is None or not self.gatherer.is_current():
            self.gatherer = Gatherer(self.stored)
        numbers = places
        for subset in self.subsets:
            numbers = [subset.indices[number] for number in numbers]
        batch = self.gatherer.gather(
            numbers, set(self.collate.follow_batch or ()), set(self.collate.exclude_keys or ())
        )
        return self.collate([self.dataset[place] for place in places]) if batch is None else batch
