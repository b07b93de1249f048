"""`SparseMatrix`: a pattern and its values. Methods hand over to the file of their operator family."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Sequence
from textwrap import indent
from typing import Any

import torch
from torch import Tensor

from sparsegnn.pattern import Pattern
from sparsegnn.pattern.pattern import check_dense, register_tree
from sparsegnn.sparse import formats
from sparsegnn.sparse.dynamo import follow_operators
from sparsegnn.sparse.formats import Origin
from sparsegnn.sparse.segments import add_into

Scalar = complex | Tensor  # a number, or a tensor with no dimensions
Ids = Tensor | Sequence[int]


class SparseMatrix:
    """An N x M matrix whose entry e holds `val[e]`, a number or a vector, at (`row[e]`, `col[e]`).

    Entries keep their order and may repeat; repeated entries add up. `val` is the caller's own tensor, [E] or
    [E, D], and the only part that autograd sees.
    """

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to `__rmul__`

    def __init__(self, pattern: Pattern, val: Tensor, *, origin: Origin | None = None) -> None:
        if not isinstance(pattern, Pattern):
            raise TypeError(f"expected a Pattern, got {type(pattern).__name__}; see spmatrix")
        check_dense("val", val)
        nnz = pattern.nnz
        if val.dim() not in (1, 2) or val.shape[0] != nnz:
            raise ValueError(f"val must have shape [{nnz}] or [{nnz}, D], got {list(val.shape)}")
        if val.device != pattern.device:
            raise ValueError(f"val is on {val.device} but the indices are on {pattern.device}")
        self._pattern = pattern
        self._val = val
        self._origin = origin

    @property
    def pattern(self) -> Pattern:
        return self._pattern

    @property
    def val(self) -> Tensor:
        return self._val

    @property
    def shape(self) -> tuple[builtins.int, builtins.int]:
        return self._pattern.shape

    @property
    def nnz(self) -> builtins.int:
        return self._pattern.nnz

    @property
    def dtype(self) -> torch.dtype:
        return self._val.dtype

    @property
    def device(self) -> torch.device:
        return self._val.device

    # Formats

    @property
    def row(self) -> Tensor:
        given = formats.given_coo(self._pattern, self._origin)
        return self._pattern.row if given is None else given[0]

    @property
    def col(self) -> Tensor:
        given = formats.given_coo(self._pattern, self._origin)
        return self._pattern.col if given is None else given[1]

    def coo(self) -> tuple[Tensor, Tensor]:
        """The row and the column of each entry."""
        return formats.given_coo(self._pattern, self._origin) or (self._pattern.row, self._pattern.col)

    def indices(self) -> Tensor:
        """Rows above columns: [2, E]."""
        return formats.stacked(self._pattern, self._origin)

    def csr(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Row pointers, columns, and the place in `val` of each position, or None if that is the position."""
        return formats.compressed(self._pattern, self._origin)

    def csc(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Column pointers, rows, and the place in `val` of each position, or None if that is the position."""
        return self.T.csr()

    def to_dense(self) -> Tensor:
        """[N, M] or [N, M, D]. Repeated entries add up."""
        rows, cols = self.shape
        places = self._pattern.row * cols + self._pattern.col
        return add_into(places, rows * cols, self._val).view(rows, cols, *self._val.shape[1:])

    def transpose(self) -> SparseMatrix:
        """The transpose, on the same values in the same order."""
        return SparseMatrix(self._pattern.T, self._val, origin=formats.transposed(self._origin))

    def t(self) -> SparseMatrix:
        return self.transpose()

    @property
    def T(self) -> SparseMatrix:
        return self.transpose()

    # Devices and dtypes

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> SparseMatrix:
        """This matrix on `device` with values of `dtype`; itself if nothing changes."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        val = self._val.to(device=device, dtype=dtype)
        if val.device != self.device:
            return SparseMatrix(self._pattern.to(val.device), val, origin=formats.portable(self._origin))
        return self if val.dtype == self.dtype else val_like(self, val)

    def cuda(self) -> SparseMatrix:
        return self if self._val.is_cuda else self.to("cuda")

    def cpu(self) -> SparseMatrix:
        return self.to("cpu")

    def float(self) -> SparseMatrix:
        return self.to(torch.float32)

    def double(self) -> SparseMatrix:
        return self.to(torch.float64)

    def int(self) -> SparseMatrix:
        return self.to(torch.int32)

    def long(self) -> SparseMatrix:
        return self.to(torch.int64)

    # Structure. `dim` is 0 for rows and 1 for columns.

    def coalesce(self) -> SparseMatrix:
        """This matrix with its entries sorted by row and column, and repeats added up."""
        return coalescing.coalesce(self)

    def has_duplicate(self) -> bool:
        return coalescing.has_duplicate(self._pattern)

    def is_diag(self) -> bool:
        """Whether the entries are the whole diagonal, once each."""
        if formats.is_diagonal(self._origin):
            return True
        return self.nnz == min(self.shape) and torch.equal(*self.coo()) and not self.has_duplicate()

    def index_select(self, dim: builtins.int, index: Ids) -> SparseMatrix:
        """The rows or columns that `index` lists, in its order; it may repeat them."""
        return rows_along(selection.select_rows(rows_along(self, dim), index), dim)

    def range_select(self, dim: builtins.int, index: slice) -> SparseMatrix:
        """The rows or columns in a slice."""
        return rows_along(selection.slice_rows(rows_along(self, dim), index), dim)

    def sample(
        self,
        dim: builtins.int,
        fanout: builtins.int,
        ids: Ids | None = None,
        replace: bool = False,
        bias: bool = False,
    ) -> SparseMatrix:
        """The rows or columns `ids`, by default all, each cut down to `fanout` random entries.

        Without `replace`, a shorter one keeps all of its entries. With `bias` the values are the odds, and an
        entry of 0 is never drawn.
        """
        return rows_along(selection.sample_rows(rows_along(self, dim), fanout, ids, replace, bias), dim)

    def compact(self, dim: builtins.int, leading_indices: Ids | None = None) -> tuple[SparseMatrix, Tensor]:
        """This matrix without its empty rows or columns, and the old number of each one that is left.

        `leading_indices` come first, empty or not, and the others follow in order.
        """
        compacted, kept = selection.compact_rows(rows_along(self, dim), leading_indices)
        return rows_along(compacted, dim), kept

    # The functions of the same names, as methods and operators

    def softmax(self, dim: builtins.int = 1) -> SparseMatrix:
        return reductions.softmax(self, dim)

    def reduce(self, dim: builtins.int | None = None, rtype: str = "sum") -> Tensor:
        return reductions.reduce(self, dim, rtype)

    def sum(self, dim: builtins.int | None = None) -> Tensor:
        return reductions.sum(self, dim)

    def smean(self, dim: builtins.int | None = None) -> Tensor:
        return reductions.smean(self, dim)

    def smax(self, dim: builtins.int | None = None) -> Tensor:
        return reductions.smax(self, dim)

    def smin(self, dim: builtins.int | None = None) -> Tensor:
        return reductions.smin(self, dim)

    def sprod(self, dim: builtins.int | None = None) -> Tensor:
        return reductions.sprod(self, dim)

    def neg(self) -> SparseMatrix:
        return elementwise.neg(self)

    def inv(self) -> SparseMatrix:
        return elementwise.inv(self)

    def __neg__(self) -> SparseMatrix:
        return elementwise.neg(self)

    def __add__(self, other: SparseMatrix) -> SparseMatrix:
        return elementwise.add(self, other)

    def __sub__(self, other: SparseMatrix) -> SparseMatrix:
        return elementwise.sub(self, other)

    def __mul__(self, other: SparseMatrix | Scalar) -> SparseMatrix:
        return elementwise.mul(self, other)

    def __rmul__(self, other: Scalar) -> SparseMatrix:
        return elementwise.mul(self, other)

    def __truediv__(self, other: SparseMatrix | Scalar) -> SparseMatrix:
        return elementwise.div(self, other)

    def __pow__(self, scalar: Scalar) -> SparseMatrix:
        return elementwise.power(self, scalar)

    def __matmul__(self, other: SparseMatrix | Tensor) -> Any:
        return products.matmul(self, other) if isinstance(other, (SparseMatrix, Tensor)) else NotImplemented

    def __rmatmul__(self, other: Tensor) -> Tensor:
        return products.matmul(other, self) if isinstance(other, Tensor) else NotImplemented

    def __reduce__(self) -> tuple[Any, ...]:
        if formats.is_diagonal(self._origin):
            return construction.diag, (self._val, self.shape)
        return SparseMatrix, (self._pattern, self._val)

    def __setstate__(self, state: object) -> None:
        raise TypeError("a SparseMatrix is loaded through its constructor, which checks it")

    def __repr__(self) -> str:
        vector = f", val_size={tuple(self._val.shape[1:])}" if self._val.dim() == 2 else ""
        indices = str(self.indices()).replace("\n", "\n" + " " * len("indices="))
        values = str(self._val).replace("\n", "\n" + " " * len("values="))
        body = f"indices={indices},\nvalues={values},\nshape={self.shape}, nnz={self.nnz}{vector}"
        return f"SparseMatrix({indent(body, ' ' * len('SparseMatrix(')).lstrip()})"


def val_like(mat: SparseMatrix, val: Tensor) -> SparseMatrix:
    """A matrix with the entries of `mat` and the values `val`, [E] or [E, D]. Nothing is copied or sorted."""
    require_matrix(mat)
    return SparseMatrix(mat.pattern, val, origin=mat._origin)


def rows_along(A: SparseMatrix, dim: int) -> SparseMatrix:
    """A, or its transpose, so that what was dimension `dim` counts the rows."""
    if dim not in (0, 1, -2, -1):
        raise ValueError(f"dim must be 0 for rows or 1 for columns, got {dim!r}")
    return A.T if dim % 2 else A


def require_matrix(*matrices: SparseMatrix) -> None:
    for matrix in matrices:
        if not isinstance(matrix, SparseMatrix):
            raise TypeError(f"expected a SparseMatrix, got {type(matrix).__name__}")


def _unflatten(parts: Iterable[Any], diagonal: bool) -> SparseMatrix:
    matrix = object.__new__(
        SparseMatrix
    )  # with no checks: torch also fills trees with other things than tensors
    matrix._pattern, matrix._val = parts
    matrix._origin = Origin("diag") if diagonal else None
    return matrix


register_tree(
    SparseMatrix, lambda A: ({"pattern": A.pattern, "val": A.val}, formats.is_diagonal(A._origin)), _unflatten
)
follow_operators(SparseMatrix)

# Last, because these files build on the class.
from sparsegnn.sparse import coalescing, construction, elementwise, products, reductions, selection  # noqa: E402
