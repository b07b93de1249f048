"""Making matrices from index and value tensors. Values are never copied, and patterns are cached."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsegnn.compat import smaller
from sparsegnn.ops.compressed import from_compressed
from sparsegnn.pattern import Pattern
from sparsegnn.pattern.pattern import check_index, check_shape, index_pairs, structure_of_entries
from sparsegnn.sparse.formats import Origin
from sparsegnn.sparse.matrix import SparseMatrix, diag

Shape = Sequence[int]


def spmatrix(indices: Tensor, val: Tensor | None = None, shape: Shape | None = None) -> SparseMatrix:
    """The matrix with `val[e]` at (`indices[0, e]`, `indices[1, e]`).

    `val` is [E] or [E, D], and defaults to ones. `shape` defaults to the smallest that fits.

    Example:
        >>> import torch
        >>> import sparsegnn.sparse as sp
        >>> A = sp.spmatrix(torch.tensor([[0, 0, 1], [1, 2, 0]]), torch.tensor([1.0, 2.0, 3.0]))
        >>> A.to_dense().tolist()
        [[0.0, 1.0, 2.0], [3.0, 0.0, 0.0]]
    """
    indices = index_pairs("indices", indices)
    return _from_origin(Origin("coo", (indices[0], indices[1], indices)), val, shape)


def from_coo(row: Tensor, col: Tensor, val: Tensor | None = None, shape: Shape | None = None) -> SparseMatrix:
    """The matrix with `val[e]` at (`row[e]`, `col[e]`); see `spmatrix`."""
    return _from_origin(Origin("coo", (row, col)), val, shape)


def from_csr(
    indptr: Tensor, indices: Tensor, val: Tensor | None = None, shape: Shape | None = None
) -> SparseMatrix:
    """The matrix whose row i has the columns and the values at `indptr[i]:indptr[i + 1]`."""
    size = (indptr.shape[0] - 1, extent("indices", indices)) if shape is None else check_shape(shape)
    pattern = from_compressed(indptr, indices, size)
    whole = indptr.shape[0] == size[0] + 1
    return SparseMatrix(
        pattern, or_ones(val, pattern), origin=Origin("csr", (indptr, indices)) if whole else None
    )


def from_csc(
    indptr: Tensor, indices: Tensor, val: Tensor | None = None, shape: Shape | None = None
) -> SparseMatrix:
    """The matrix whose column j has the rows and the values at `indptr[j]:indptr[j + 1]`."""
    return from_csr(indptr, indices, val, None if shape is None else tuple(shape)[::-1]).T


def identity(
    shape: Shape, d: int | None = None, dtype: torch.dtype | None = None, device: Any = None
) -> SparseMatrix:
    """Ones down the diagonal: numbers, or vectors of length `d`."""
    count = smaller(*check_shape(shape))
    return diag(torch.ones((count,) if d is None else (count, d), dtype=dtype, device=device), shape)


def _from_origin(origin: Origin, val: Tensor | None, shape: Shape | None) -> SparseMatrix:
    row, col = origin.tensors[:2]
    size = (extent("row", row), extent("col", col)) if shape is None else shape
    pattern = Pattern.wrap(structure_of_entries(row, col, size))
    return SparseMatrix(pattern, or_ones(val, pattern), origin=origin)


def extent(name: str, index: Tensor) -> int:
    """The smallest size that holds `index`."""
    check_index(name, index)
    return max(int(index.max()) + 1, 0) if index.numel() else 0


def or_ones(val: Tensor | None, pattern: Pattern) -> Tensor:
    """`val`, or a one for each entry: [E]."""
    return torch.ones(pattern.nnz, device=pattern.device) if val is None else val


# Diagonal matrices saved by 0.1.0 look for their constructor in this module.
torch.serialization.add_safe_globals([(diag, f"{__name__}.diag")])
