"""The public face of a structure."""

import operator
from collections.abc import Iterable, Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsegnn.compat import (
    is_batched,
    outside_transient_modes,
    register_tree,
    tracing,
    under_functorch,
    unwrapped,
)
from sparsegnn.pattern.cache import cached, cached_edges, resolve
from sparsegnn.pattern.checking import checked
from sparsegnn.pattern.structure import Structure, check_size
from sparsegnn.pattern.traced import AnyStructure, Traced


class Pattern:
    """Where the entries of an N x M sparse matrix are: entry e is at (row[e], col[e]).

    A pattern is validated and immutable, and keeps the order and the duplicates that it was given. It holds
    its own copy of the indices, so an operator or a layer needs no check and no synchronisation.

    Example:
        >>> import torch
        >>> pattern = Pattern(torch.tensor([0, 0, 1]), torch.tensor([1, 2, 0]), (2, 3))
        >>> pattern.T
        Pattern(shape=(3, 2), nnz=3, device='cpu')
        >>> Pattern.from_edge_index(torch.tensor([[0, 1], [2, 2]]), num_nodes=3).row  # the targets
        tensor([2, 2])
    """

    structure: AnyStructure  # internal

    def __init__(self, row: Tensor, col: Tensor, shape: Sequence[int]) -> None:
        _check_entries(row, col)
        size = check_shape(shape)
        self.structure = Traced(row, col, *size) if tracing() else checked(row, col, size)

    @staticmethod
    def from_edge_index(edge_index: Tensor, num_nodes: int | tuple[int, int]) -> "Pattern":
        """The pattern whose rows are the targets `edge_index[1]` and whose columns are the sources.

        For a bipartite graph `num_nodes` is (sources, targets). The result is cached on the tensor.
        """
        sources, targets = num_nodes if isinstance(num_nodes, (tuple, list)) else (num_nodes, num_nodes)
        return Pattern.wrap(structure_of_edges(edge_index, check_shape((targets, sources))))

    @staticmethod
    def wrap(structure: AnyStructure) -> "Pattern":
        """Internal: the pattern of a structure."""
        pattern = object.__new__(Pattern)
        pattern.structure = structure
        return pattern

    @property
    def shape(self) -> tuple[int, int]:
        """(N, M): the numbers of rows and of columns."""
        return self.structure.shape

    @property
    def nnz(self) -> int:
        """E, the number of entries, duplicates included."""
        return self.structure.nnz

    @property
    def device(self) -> torch.device:
        """Where the indices are."""
        return self.structure.device

    @property
    def row(self) -> Tensor:
        """A copy of the row indices, [E], int64."""
        return structure_of(self).row.to(torch.int64, copy=True)

    @property
    def col(self) -> Tensor:
        """A copy of the column indices, [E], int64."""
        return self.T.row

    @property
    def T(self) -> "Pattern":
        """The transpose, with its entries in the same order."""
        return Pattern.wrap(structure_of(self).T)

    def to(self, device: torch.device | str | int) -> "Pattern":
        """This pattern on `device`."""
        row = self.structure.row.to(device)
        return self if row.device == self.device else Pattern(row, self.structure.col.to(device), self.shape)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Pattern":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        row, col = self.structure.row, self.structure.col
        if get_spawning_popen() is not None:
            # By value: the shared memory of a temporary tensor is closed before the new process can open it.
            return _from_arrays, (row.cpu().numpy(), col.cpu().numpy(), self.shape, self.device)
        # Copies, since sharing a tensor with another process moves its memory and opens it to writes.
        return Pattern, (row.clone(), col.clone(), self.shape)

    def __setstate__(self, state: object) -> None:
        raise TypeError("a Pattern is loaded through its constructor, which checks it")

    def __repr__(self) -> str:
        return f"Pattern(shape={self.shape}, nnz={self.nnz}, device='{self.device}')"


def _from_arrays(row: np.ndarray, col: np.ndarray, shape: tuple[int, int], device: torch.device) -> Pattern:
    return Pattern(torch.as_tensor(row, device=device), torch.as_tensor(col, device=device), shape)


def structure_of(pattern: Pattern) -> AnyStructure:
    """A pattern's structure, in the form that suits the current mode."""
    if not isinstance(pattern, Pattern):
        raise TypeError(f"expected a Pattern, got {type(pattern).__name__}; see Pattern.from_edge_index")
    structure = pattern.structure
    if not isinstance(structure, Traced):
        return (
            Traced(structure.row, structure.col, *structure.shape)
            if tracing()
            else structure.on_this_stream()
        )
    if not (tracing() or under_functorch()):  # it has left the program that made it
        pattern.structure = structure = resolve(*structure.fields[:5])
    return structure


def structure_of_edges(edge_index: Tensor, shape: tuple[int, int]) -> AnyStructure:
    """The cached structure of `edge_index`, with targets as rows."""
    edge_index = index_pairs("edge_index", edge_index)
    if tracing() or edge_index.is_meta:
        col, row = edge_index.unbind()
        return Traced(row, col, *shape)
    return cached_edges(edge_index, shape)


def structure_of_entries(row: Tensor, col: Tensor, shape: Sequence[int]) -> AnyStructure:
    """The cached structure of two index vectors."""
    _check_entries(row, col)
    return Traced(row, col, *check_shape(shape)) if tracing() else cached(row, col, check_shape(shape))


def unchecked(row: Tensor, col: Tensor, shape: tuple[int, int]) -> AnyStructure:
    """The structure of fresh indices that were computed from checked ones."""
    if tracing():
        return Traced(row, col, *shape)
    return outside_transient_modes(lambda: Structure.of(_private(row), _private(col), shape))


def _private(index: Tensor) -> Tensor:
    index = unwrapped(index)
    return index.to(torch.int32, copy=index.is_inference())


def _check_entries(row: Tensor, col: Tensor) -> None:
    check_index("row", row)
    check_index("col", col)
    if row.dim() != 1 or row.shape != col.shape:
        raise ValueError(f"row and col must both have shape [E], got {list(row.shape)} and {list(col.shape)}")
    if row.device != col.device:
        raise ValueError(f"row is on {row.device} but col is on {col.device}")


def index_pairs(name: str, indices: Tensor) -> Tensor:
    """`indices` as a plain [2, E] tensor."""
    check_index(name, indices)
    if indices.dim() != 2 or indices.shape[0] != 2:
        raise ValueError(f"{name} must have shape [2, E], got {list(indices.shape)}")
    return indices.as_tensor() if hasattr(indices, "as_tensor") else indices  # PyG's EdgeIndex


def check_dense(name: str, x: Tensor) -> None:
    """Require a strided tensor."""
    if not isinstance(x, Tensor) or x.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got {getattr(x, 'layout', type(x).__name__)}")


def check_index(name: str, index: Tensor) -> None:
    """Require a strided tensor of int64 or int32."""
    check_dense(name, index)
    if index.dtype is not torch.int64 and index.dtype is not torch.int32:
        raise TypeError(f"{name} must have dtype torch.int64 or torch.int32, got {index.dtype}")


def check_shape(shape: Sequence[int]) -> tuple[int, int]:
    """`shape` as two sizes that a pattern may have."""
    if len(shape) != 2 or shape[0] < 0 or shape[1] < 0:
        raise ValueError(f"shape must be two sizes of at least 0, got {tuple(shape)}")
    if tracing():  # sizes may be symbolic
        return shape[0], shape[1]
    check_size((shape[0], shape[1]), 0)
    return operator.index(shape[0]), operator.index(shape[1])


def _flatten(pattern: Pattern) -> tuple[dict[str, Any], None]:
    if not hasattr(pattern, "structure"):
        return vars(pattern), None
    row, col = pattern.structure.row, pattern.structure.col
    # The shape travels as that of an empty tensor, so that an exported program can leave it dynamic.
    shape = (*pattern.shape, 0)
    size = (
        row.new_empty(shape)
        if tracing()
        else outside_transient_modes(lambda: unwrapped(row).new_empty(shape))
    )
    return {"_row": row, "_col": col, "_size": size}, None


def _unflatten(leaves: Iterable[Any], context: None) -> Pattern:
    row, col, size = leaves
    # torch also fills trees with other things than tensors.
    if not all(isinstance(leaf, Tensor) for leaf in (row, col, size)):
        pattern = object.__new__(Pattern)
        vars(pattern).update(_row=row, _col=col, _size=size)
        return pattern
    _check_entries(row, col)
    if tracing() or type(row) is not Tensor or is_batched(row):
        return Pattern.wrap(Traced(row, col, size.shape[0], size.shape[1]))
    return Pattern.wrap(resolve(unwrapped(row), unwrapped(col), size.shape[0], size.shape[1], ""))


register_tree(Pattern, _flatten, _unflatten)
torch.serialization.add_safe_globals([Pattern])
