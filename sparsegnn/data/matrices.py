"""Batches of a graph that is given as a torch sparse `adj_t`, which PyG's loaders cannot cut."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

_VALUES = "edge_values_of_adj_t"  # the attribute that carries them through PyG's code


def matrix_layouts(data: Any) -> dict[Any, torch.layout]:
    """The layout of each such matrix, by its relation, which is None in a homogeneous graph."""
    items = data.edge_items() if isinstance(data, HeteroData) else [(None, data.stores[0])]
    return {name: store.adj_t.layout for name, store in items if isinstance(store.get("adj_t"), Tensor)}


def _store(data: Any, relation: Any) -> Any:
    return data.stores[0] if relation is None else data[relation]


def without_matrices(data: Any, layouts: dict[Any, torch.layout]) -> Any:
    """A shallow copy with each matrix's values as an attribute of its edges."""
    data = copy.copy(data)
    for relation, layout in layouts.items():
        store = _store(data, relation)
        if relation is None and "x" not in store:
            store.num_nodes = store.num_nodes  # which the matrix may have told
        matrix = store.pop("adj_t")
        values = (matrix.coalesce() if layout is torch.sparse_coo else matrix).values()
        store[_VALUES] = values
        if "edge_index" not in store:  # PyG reads only its length and its device
            store.edge_index = values.new_zeros((), dtype=torch.int64).expand(2, len(values))
    return data


def restore_matrices(batch: Any, original: Any, layouts: dict[Any, torch.layout]) -> None:
    """Give a batch of `without_matrices` its own. Its edges are sorted by target and source."""
    for relation, layout in layouts.items():
        store = _store(batch, relation)
        indices, values = store.edge_index.flip(0), store.pop(_VALUES, None)
        if values is None:  # the edges of a bidirectional batch are not the graph's own
            values = torch.ones(indices.shape[1], device=indices.device)
            indices = torch.sparse_coo_tensor(indices, values, check_invariants=False).coalesce().indices()
        if len(values) != indices.shape[1]:
            raise ValueError("adj_t has changed since the loader was made")
        shape = (*store.size()[::-1], *values.shape[1:])
        # Sampling with replacement repeats entries, which converting the layout would add up.
        if layout is torch.sparse_coo:
            is_distinct = bool((indices[:, 1:] != indices[:, :-1]).any(0).all())
            matrix = torch.sparse_coo_tensor(
                indices, values, shape, is_coalesced=is_distinct, check_invariants=False
            )
        else:
            starts = torch.searchsorted(indices[0], torch.arange(shape[0] + 1, device=indices.device))
            matrix = torch.sparse_csr_tensor(starts, indices[1], values, shape, check_invariants=False)
        store.adj_t = matrix
        if "edge_index" not in _store(original, relation):
            del store.edge_index
