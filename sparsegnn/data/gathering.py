"""Gathering a `Batch` from the concatenated tensors of an `InMemoryDataset`.

This rests on how PyG stores data sets and batches. Nothing but their layout is remembered between batches.
"""

import copy
import math
import operator
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset, storage

from sparsegnn.kernels import backend_for

_READERS = ("get", "len", "indices", "__getitem__")


class _Irregular(Exception):
    """Only PyG's own code knows how to batch this."""


class Gatherer:
    """For one data set, while it holds the same tensors."""

    def __init__(self, dataset: InMemoryDataset) -> None:
        self.dataset = dataset
        self.template: Any = None  # an empty batch, if batches can be gathered
        data = dataset._data
        if self._reads_storage() and isinstance(data, (Data, HeteroData)) and not isinstance(data, Batch):
            example = dataset.get(0)
            if all(graph is None or _is_stored(graph, data) for graph in dataset._data_list):
                self._learn_layout(data, example)
        self._held = self._holdings()

    def _learn_layout(self, data: Any, example: Any) -> None:
        self.template, self.size = Batch(_base_cls=type(data)).stores_as(example), self.dataset.len()
        self.stores = {store._key: store for store in data.stores}
        self.names = {store._key: list(store.keys()) for store in example.stores}
        # The stores that get `batch` and `ptr`.
        self.counted = {
            x._key for x in example.stores if isinstance(x, storage.NodeStorage) and x.can_infer_num_nodes
        }
        stock, rules = Data if isinstance(data, Data) else HeteroData, ("__inc__", "__cat_dim__", "num_nodes")
        self.is_stock = all(getattr(type(data), name) is getattr(stock, name) for name in rules)
        self._attributes: dict[tuple[Any, str], _Attribute] = {}

    def attribute(self, key: Any, name: str) -> "_Attribute":
        """That of the store with this `key`."""
        if (key, name) not in self._attributes:
            self._attributes[key, name] = _Attribute(self.dataset, self.stores[key], name)
        return self._attributes[key, name]

    def _reads_storage(self) -> bool:
        dataset = self.dataset
        if dataset.transform is not None or hasattr(type(dataset), "__getitems__") or not dataset.slices:
            return False
        own = vars(dataset)
        stock = all(getattr(type(dataset), name) is getattr(InMemoryDataset, name) for name in _READERS)
        return stock and not any(name in own for name in _READERS) and dataset.len() > 1

    def _holdings(self) -> list[object]:
        dataset = self.dataset
        held = [dataset.transform, dataset._data, dataset.slices, vars(dataset).get("_data_list")]
        for mapping in [store._mapping for store in getattr(dataset._data, "stores", ())]:
            held += [*mapping, *mapping.values()]
        for slices in (dataset.slices or {}).values():
            held += slices.values() if isinstance(slices, dict) else [slices]
        return held

    def is_current(self) -> bool:
        """Whether the data set still holds the objects that it held."""
        now = self._holdings()
        return len(now) == len(self._held) and all(map(operator.is_, now, self._held))

    def gather(
        self, places: Sequence[Any], follow_batch: Collection[str], exclude_keys: Collection[str]
    ) -> Any:
        """The batch of the graphs at these places, or None if PyG's code has to make it."""
        if self.template is None or not len(places):
            return None
        indices = self.dataset.indices()
        is_whole = isinstance(indices, range) and indices == range(self.size)
        try:
            numbers = np.array(places if is_whole else [indices[place] for place in places])
            if numbers.dtype != np.int64 or numbers.ndim != 1 or numbers.view(np.uint64).max() >= self.size:
                return None
            return _Batching(self, numbers).batch(follow_batch, exclude_keys)
        except (_Irregular, TypeError):
            return None


def _is_stored(graph: Any, data: Any) -> bool:
    """Whether a graph that the data set has cached is still a view of its storage."""
    if len(graph.stores) != len(data.stores):
        return False
    for own, store in zip(graph.stores, data.stores, strict=True):
        if own._key != store._key or set(own.keys()) != set(store.keys()):
            return False
        for name, value in own.items():
            whole = store[name]
            if (
                type(value) is Tensor
                and type(whole) is Tensor
                and value.layout is whole.layout is torch.strided
            ):
                if value.untyped_storage().data_ptr() != whole.untyped_storage().data_ptr():
                    return False
                resized = sum(a != b for a, b in zip(value.shape[::-1], whole.shape[::-1], strict=False))
                if value.dtype != whole.dtype or resized > 1 or not 0 <= whole.dim() - value.dim() <= 1:
                    return False
            elif isinstance(value, Tensor) and name != "num_nodes":
                return False
    return True


def _ends(sizes: np.ndarray) -> np.ndarray:
    """0 and the running sums."""
    ends = np.zeros((len(sizes) + 1, *sizes.shape[1:]), np.int64)
    np.add.accumulate(sizes, out=ends[1:])
    return ends


def _owners(sizes: np.ndarray) -> Tensor:
    return from_numpy(np.arange(len(sizes)).repeat(sizes))


class _Attribute:
    """How one attribute is stored. `dim` is None for a list."""

    def __init__(self, dataset: InMemoryDataset, store: Any, name: str) -> None:
        self.whole, self.dim, self.is_stacked = store[name], None, False
        if type(self.whole) is list:
            return
        whole, slices = (
            self.whole,
            (dataset.slices if store._key is None else dataset.slices[store._key])[name],
        )
        if (
            type(whole) is not Tensor
            or whole.layout is not torch.strided
            or whole.is_nested
            or not whole.dim()
        ):
            raise _Irregular
        if (
            type(slices) is not Tensor
            or slices.dim() != 1
            or not slices.is_cpu
            or slices.dtype is not torch.int64
        ):
            raise _Irregular
        self.cat_dim, self.slices = dataset._data.__cat_dim__(name, whole, store), slices
        self.dim, self.is_stacked = (self.cat_dim or 0) % whole.dim(), self.cat_dim is None


class _Batching:
    """The making of one batch. A store's `key` is its type of node or edge, or None."""

    def __init__(self, gatherer: Gatherer, numbers: np.ndarray) -> None:
        self.gatherer, self.numbers, self.following = gatherer, numbers, numbers + 1
        self.node_counts: dict[Any, np.ndarray] = {}
        self.device: torch.device | None = None

    @cached_property
    def graphs(self) -> list[tuple[Any, dict[Any, Any]]]:
        """Each graph and its stores, for the rules that only its class knows."""
        graphs = map(self.gatherer.dataset.get, self.numbers.tolist())
        return [(graph, {store._key: store for store in graph.stores}) for graph in graphs]

    def batch(self, follow_batch: Collection[str], exclude_keys: Collection[str]) -> Any:
        batch: Any = copy.copy(self.gatherer.template)
        all_slices: dict[Any, Any] = {}
        all_incs: dict[Any, Any] = {}
        for out, (key, names) in zip(batch.stores, self.gatherer.names.items(), strict=True):
            fields: dict[str, Any] = {}
            for name in names:
                if name in exclude_keys or name == "ptr":
                    continue
                if name == "num_nodes":
                    out._num_nodes = self._node_count(key).tolist()
                    fields[name] = sum(out._num_nodes)
                    continue
                fields[name], ends, incs = self._gathered(key, name)
                (all_slices if key is None else all_slices.setdefault(key, {}))[name] = from_numpy(ends)
                (all_incs if key is None else all_incs.setdefault(key, {}))[name] = incs
                if name in follow_batch:
                    fields[f"{name}_batch"], fields[f"{name}_ptr"] = self._batch_and_ptr(np.diff(ends))
            if key in self.gatherer.counted:
                fields["batch"], fields["ptr"] = self._batch_and_ptr(self._node_count(key))
            out._mapping.update(fields)
        vars(batch.stores[0]).update(
            _num_graphs=len(self.numbers), _slice_dict=all_slices, _inc_dict=all_incs
        )
        return batch

    def _batch_and_ptr(self, sizes: np.ndarray) -> tuple[Tensor, Tensor]:
        owners, ends = _owners(sizes), from_numpy(_ends(sizes))
        return (owners, ends) if self.device is None else (owners.to(self.device), ends.to(self.device))

    def _gathered(self, key: Any, name: str) -> tuple[Any, np.ndarray, Tensor | None]:
        """An attribute's value in the batch, where each graph's part ends, and what has been added to each."""
        attribute = self.gatherer.attribute(key, name)
        whole, dim = attribute.whole, attribute.dim
        if dim is None:
            items = [whole[number] for number in self.numbers.tolist()]
            if not isinstance(items[0], (str, np.ndarray)):
                raise _Irregular
            return items, np.arange(len(items) + 1), None
        if not self.gatherer.is_stock:
            graph, stores = self.graphs[0]
            if graph.__cat_dim__(name, stores[key][name], stores[key]) != attribute.cat_dim:
                raise _Irregular
        bounds = (
            attribute.slices.numpy()
        )  # which is not kept: sharing the tensor with a worker moves its memory
        starts = bounds[self.numbers]
        ends = _ends(bounds[self.following] - starts)
        increments, added = self._increments(key, name, attribute.is_stacked), None
        incs = np.zeros(len(starts), np.int64) if increments is None else _ends(increments[:-1])
        if incs.ndim > 1 or incs[-1]:
            shape = (1,) * (whole.dim() - incs.ndim + 1) + incs.shape[1:]
            fits = len(shape) == whole.dim() and math.prod(shape[dim:]) == 1
            if not (fits and whole.dtype in (torch.int64, torch.int32)):
                raise _Irregular
            added = np.empty((len(incs), *whole.shape[:dim]), np.int64)
            added[:] = incs.reshape(-1, *shape[:dim])
            added = added.reshape(len(incs), -1)
        value = backend_for(whole.device).gather_ranges(whole, dim, starts, ends, added)
        self.device = whole.device if whole.is_cuda else self.device
        return value.long() if incs.ndim > 1 else value, ends, from_numpy(incs)  # as torch's sum widens it

    def _increments(self, key: Any, name: str, is_stacked: bool) -> np.ndarray | None:
        """Each graph's `__inc__`, or None for zeros."""
        if not self.gatherer.is_stock or "batch" in name:
            found = [
                graph.__inc__(name, stores[key][name][None] if is_stacked else stores[key][name], stores[key])
                for graph, stores in self.graphs
            ]
            increments = torch.stack(found) if isinstance(found[0], Tensor) else torch.tensor(found)
            if increments.dtype is not torch.int64:
                raise _Irregular
            return increments.cpu().numpy()
        if isinstance(self.gatherer.template, Data):
            return self._node_count(None) if "index" in name or name == "face" else None
        if isinstance(key, tuple) and "index" in name:
            return np.array([self._node_count(key[0]), self._node_count(key[-1])]).T[:, :, None]
        return None

    def _node_count(self, key: Any) -> np.ndarray:
        if key not in self.node_counts:
            self.node_counts[key] = self._count_nodes(key)
        return self.node_counts[key]

    def _count_nodes(self, key: Any) -> np.ndarray:
        names = self.gatherer.names.get(key)
        if names is None:
            raise _Irregular
        if "num_nodes" in names:
            stored = self.gatherer.stores[key]._num_nodes
            counts = [stored[number] for number in self.numbers.tolist()]
        else:
            name = next((name for name in names if name in storage.N_KEYS), None)
            if (
                self.gatherer.is_stock
                and name is not None
                and self.gatherer.attribute(key, name).dim is not None
            ):
                bounds = self.gatherer.attribute(key, name).slices.numpy()
                return bounds[self.following] - bounds[self.numbers]
            counts = [stores[key].num_nodes for _, stores in self.graphs]
        if not all(type(count) is int for count in counts):
            raise _Irregular
        return np.array(counts, np.int64)
