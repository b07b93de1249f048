"""`SparseMatrix`: a pattern and its values. Methods hand over to the file of their operator family."""

from __future__ import annotations

import builtins
from textwrap import indent
from typing import Any

import torch
from torch import Tensor

from sparsegnn.pattern import Pattern
from sparsegnn.sparse import formats
from sparsegnn.sparse.formats import Origin

Scalar = complex | Tensor  # a number, or a tensor with no dimensions


class SparseMatrix:
    """An N x M matrix whose entry e holds `val[e]`, a number or a vector, at (`row[e]`, `col[e]`).

    Entries keep their order and may repeat; repeated entries add up. `val` is the caller's own tensor, [E] or
    [E, D], and the only part that autograd sees.
    """

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to `__rmul__`

    def __init__(self, pattern: Pattern, val: Tensor, origin: Origin | None = None) -> None:
        if not isinstance(pattern, Pattern):
            raise TypeError(f"expected a Pattern, got {type(pattern).__name__}; see spmatrix")
        if not isinstance(val, Tensor) or val.layout is not torch.strided:
            raise TypeError(f"val must be a dense tensor, got {getattr(val, 'layout', type(val).__name__)}")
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
        dense = self._val.new_zeros((*self.shape, *self._val.shape[1:]))
        return dense.index_put((self._pattern.row, self._pattern.col), self._val, accumulate=True)

    def transpose(self) -> SparseMatrix:
        """The transpose, on the same values in the same order."""
        return SparseMatrix(self._pattern.T, self._val, formats.transposed(self._origin))

    def t(self) -> SparseMatrix:
        return self.transpose()

    @property
    def T(self) -> SparseMatrix:
        return self.transpose()

    # Devices and dtypes

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> SparseMatrix:
        """This matrix on `device` with values of `dtype`; itself if nothing changes. `to(dtype)` works too."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        val = self._val.to(device=device, dtype=dtype)
        if val.device != self.device:
            return SparseMatrix(self._pattern.to(val.device), val, formats.portable(self._origin))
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

    # METHODS
    def __matmul__(self, other: SparseMatrix | Tensor) -> Any:
        return products.matmul(self, other) if isinstance(other, (SparseMatrix, Tensor)) else NotImplemented

    def __rmatmul__(self, other: Tensor) -> Tensor:
        return products.matmul(other, self) if isinstance(other, Tensor) else NotImplemented

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseMatrix, (self._pattern, self._val, formats.portable(self._origin))

    def __repr__(self) -> str:
        vector = f", val_size={tuple(self._val.shape[1:])}" if self._val.dim() == 2 else ""
        indices = str(self.indices()).replace("\n", "\n" + " " * len("indices="))
        values = str(self._val).replace("\n", "\n" + " " * len("values="))
        body = f"indices={indices},\nvalues={values},\nshape={self.shape}, nnz={self.nnz}{vector}"
        return f"SparseMatrix({indent(body, ' ' * len('SparseMatrix(')).lstrip()})"


def val_like(mat: SparseMatrix, val: Tensor) -> SparseMatrix:
    """A matrix with the entries of `mat` and the values `val`, [E] or [E, D]. Nothing is copied or sorted."""
    require_matrix(mat)
    return SparseMatrix(mat.pattern, val, mat._origin)


def require_matrix(*matrices: SparseMatrix) -> None:
    for matrix in matrices:
        if not isinstance(matrix, SparseMatrix):
            raise TypeError(f"expected a SparseMatrix, got {type(matrix).__name__}")


# Last, because these files build on the class.
from sparsegnn.sparse import products  # noqa: E402
