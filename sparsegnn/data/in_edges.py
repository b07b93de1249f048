"""Reading the edges of a PyG store, in any form, into the arrays that the sampler walks."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsegnn.kernels import InEdges
from sparsegnn.pattern import Structure, structure_of_edges


class Clock(NamedTuple):
    """Times as int64 numbers in the same order. If any of a graph's are floats, all are compared as floats."""

    has_floats: bool

    def ticks(self, name: str, times: Any, count: int) -> np.ndarray:
        """`count` checked times."""
        times = _vector(name, times, count)
        if not (times.is_floating_point() or self.has_floats):
            return times.to(torch.int64, copy=True).numpy()
        times = times.double() + 0.0  # which turns -0 into 0
        is_valid = times.isfinite() if self.has_floats else times.abs() < 2**63
        if not is_valid.all():
            place = int(is_valid.byte().argmin())
            raise ValueError(
                f"{name} has the time {float(times[place])} at position {place}, which is out of range"
            )
        if not self.has_floats:
            return times.floor().long().numpy()
        bits = times.view(torch.int64)
        return torch.where(bits < 0, bits ^ (2**63 - 1), bits).numpy()


def _vector(name: str, numbers: Any, count: int) -> Tensor:
    vector = torch.as_tensor(numbers).detach().cpu()
    if vector.shape != (count,) or vector.is_complex():
        raise ValueError(f"{name} must be {count} real numbers, got {vector.dtype} {list(vector.shape)}")
    return vector


def checked_weights(name: str, weights: Any, count: int) -> Tensor:
    """`count` finite weights of at least 0, in float64."""
    weights = _vector(name, weights, count).double()
    is_valid = (weights >= 0) & weights.isfinite()
    if not is_valid.all():
        place = int(is_valid.byte().argmin())
        raise ValueError(
            f"{name} has a weight that is negative or not finite: {float(weights[place]):g} at position {place}"
        )
    return weights


def edge_index_of(store: Any) -> Tensor:
    """A store's edges as a plain [2, E] tensor on the CPU. Those of an `adj_t` are in the order of its values."""
    edges = None
    if "edge_index" in store:
        edges = store.edge_index
        edges = torch.as_tensor(edges.as_tensor() if hasattr(edges, "as_tensor") else edges).cpu()
    if "adj_t" not in store:
        return torch.empty(2, 0, dtype=torch.int64, device="cpu") if edges is None else edges
    entries = _entries_of(store.adj_t)
    cause = "; a matrix merges repeated edges, so coalesce the graph first"
    if edges is not None and not torch.equal(edges.long(), entries.long()):
        raise ValueError(
            f"edge_index and adj_t must list the same edges in the same order{cause}, or keep only one"
        )
    for name in "edge_attr", "edge_weight", "edge_type":
        if name in store and len(store[name]) != entries.shape[1]:
            raise ValueError(
                f"{name} has {len(store[name])} rows, but adj_t has {entries.shape[1]} entries{cause}"
            )
    return entries


def _entries_of(matrix: Any) -> Tensor:
    if not isinstance(matrix, Tensor):  # torch_sparse's
        return torch.stack(matrix.coo()[1::-1]).cpu()
    if matrix.layout is torch.sparse_csr:
        return torch.stack(
            [matrix.col_indices(), torch.repeat_interleave(matrix.crow_indices().diff())]
        ).cpu()
    if matrix.layout is torch.sparse_csc:
        return torch.stack(
            [torch.repeat_interleave(matrix.ccol_indices().diff()), matrix.row_indices()]
        ).cpu()
    if matrix.layout is not torch.sparse_coo:
        raise TypeError(f"adj_t must be a COO, CSR or CSC tensor or a SparseTensor, got {matrix.layout}")
    return matrix.coalesce().indices().flip(0).cpu()


def in_edges(
    edge_index: Tensor, shape: tuple[int, int], times: np.ndarray | None, weights: Tensor | None
) -> InEdges:
    """For a graph of (targets, sources) nodes. `times` are its edges'. An edge of weight 0 is left out."""
    structure = structure_of_edges(edge_index, shape)
    assert isinstance(structure, Structure)
    kept = None if times is None else torch.from_numpy(times).argsort(stable=True)
    if weights is not None:
        kept = weights.nonzero()[:, 0] if kept is None else kept[weights[kept] > 0]
    if kept is not None:
        structure = Structure.of(structure.row[kept], structure.col[kept], shape)
    indptr, indices, order = structure.csr
    if kept is not None:
        order = (kept if order is None else kept[order]).int()
    graph = InEdges(
        indptr.numpy(),
        indices.numpy(),
        None if order is None else order.numpy(),
        int(np.diff(indptr).max(initial=0)),
    )
    if times is not None:
        graph = graph._replace(times=times[graph.order])
    if weights is not None and len(indices):
        assert order is not None
        # Scaled within its row, a weight is not lost in the running sum of all rows before it.
        weights = weights[order]
        largest = torch.segment_reduce(weights, "max", offsets=indptr).repeat_interleave(indptr.diff())
        scaled = (weights / largest).clamp(min=torch.finfo(torch.float64).tiny).numpy()
        graph = graph._replace(weights=scaled, running=np.concatenate([[0], scaled.cumsum()]))
    return graph
