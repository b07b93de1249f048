"""`SparseMatrix`, and the constructors that its own methods need. The algorithms are in `ops`."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Sequence
from numbers import Number
from textwrap import indent
from typing import Any

import torch
from torch import Tensor

from sparsegnn.compat import inside_compiled_call, operator_hook, register_tree, smaller, without_dynamo
from sparsegnn.ops import coalescing, edge_softmax, elementwise, reductions, selection, torch_sparse
from sparsegnn.ops.batch_product import sparse_linear
from sparsegnn.ops.segments import add_into, spread_rows_like
from sparsegnn.ops.selection import Ids
from sparsegnn.ops.sparse_product import sparse_product
from sparsegnn.pattern import Pattern, structure_of
from sparsegnn.pattern.pattern import check_dense, check_shape, unchecked
from sparsegnn.sparse import formats, heads_last
from sparsegnn.sparse.formats import Origin, is_diagonal

Scalar = complex | Tensor  # a number, or a tensor with no dimensions

_REDUCTIONS = {"sum": "sum", "smean": "mean", "smax": "amax", "smin": "amin", "sprod": "prod"}


class SparseMatrix:
    """An N x M matrix whose entry e holds `val[e]`, a number or a vector, at (`row[e]`, `col[e]`).

    Entries keep their order and may repeat; repeated entries add up. `val` is the caller's own tensor, [E] or
    [E, D], and the only part that autograd sees.

    Example:
        >>> import torch
        >>> import sparsegnn.sparse as sp
        >>> A = sp.spmatrix(torch.tensor([[0, 0, 1], [1, 2, 0]]), torch.tensor([1.0, 2.0, 3.0]))
        >>> (A @ torch.tensor([1.0, 10.0, 100.0])).tolist()
        [210.0, 3.0]
        >>> (2 * A).sum(0).tolist()  # of each column
        [6.0, 2.0, 4.0]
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
        _install_operator_hook()

    @property
    def pattern(self) -> Pattern:
        """Where the entries are."""
        return self._pattern

    @property
    def val(self) -> Tensor:
        """The values, [E] or [E, D], in the order of the entries."""
        return self._val

    @property
    def shape(self) -> tuple[builtins.int, builtins.int]:
        """(N, M): the numbers of rows and of columns."""
        return self._pattern.shape

    @property
    def nnz(self) -> builtins.int:
        """E, the number of entries, repeats included."""
        return self._pattern.nnz

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the values."""
        return self._val.dtype

    @property
    def device(self) -> torch.device:
        """Where the indices and the values are."""
        return self._val.device

    # Formats

    @property
    def row(self) -> Tensor:
        """Each entry's row: [E]."""
        given = formats.given_coo(self._pattern, self._origin)
        return self._pattern.row if given is None else given[0]

    @property
    def col(self) -> Tensor:
        """Each entry's column: [E]."""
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
        """The transpose; see `transpose`."""
        return self.transpose()

    @property
    def T(self) -> SparseMatrix:
        """The transpose; see `transpose`."""
        return self.transpose()

    # Devices and dtypes

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> SparseMatrix:
        """This matrix on `device` with values of `dtype`; itself if nothing changes."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        val = self._val.to(device=device, dtype=dtype)
        if val.device != self.device:
            return SparseMatrix(
                self._pattern.to(val.device), val, origin=formats.without_tensors(self._origin)
            )
        return self if val.dtype == self.dtype else val_like(self, val)

    def cuda(self) -> SparseMatrix:
        """This matrix on a GPU; itself if it is on one."""
        return self if self._val.is_cuda else self.to("cuda")

    def cpu(self) -> SparseMatrix:
        """This matrix on the CPU."""
        return self.to("cpu")

    def float(self) -> SparseMatrix:
        """This matrix with float32 values."""
        return self.to(torch.float32)

    def double(self) -> SparseMatrix:
        """This matrix with float64 values."""
        return self.to(torch.float64)

    def int(self) -> SparseMatrix:
        """This matrix with int32 values."""
        return self.to(torch.int32)

    def long(self) -> SparseMatrix:
        """This matrix with int64 values."""
        return self.to(torch.int64)

    # Structure. `dim` is 0 for rows and 1 for columns.

    def coalesce(self) -> SparseMatrix:
        """This matrix with its entries sorted by row and column, and repeats added up."""
        if is_diagonal(self._origin):
            return self
        pattern, val = coalescing.coalesce(self._pattern, self._val)
        return self if pattern is self._pattern else SparseMatrix(pattern, val)

    def has_duplicate(self) -> bool:
        """Whether two entries share a position."""
        return coalescing.has_duplicate(self._pattern)

    def is_diag(self) -> bool:
        """Whether the entries are the whole diagonal, once each."""
        if is_diagonal(self._origin):
            return True
        return self.nnz == min(self.shape) and torch.equal(*self.coo()) and not self.has_duplicate()

    def index_select(self, dim: builtins.int, index: Ids) -> SparseMatrix:
        """The rows or columns that `index` lists, in its order; it may repeat them."""
        pattern, val = selection.select_rows(_rows_along(self._pattern, dim), self._val, index)
        return SparseMatrix(_rows_along(pattern, dim), val)

    def range_select(self, dim: builtins.int, index: slice) -> SparseMatrix:
        """The rows or columns in a slice."""
        pattern, val = selection.slice_rows(_rows_along(self._pattern, dim), self._val, index)
        return SparseMatrix(_rows_along(pattern, dim), val)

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
        pattern, val = selection.sample_rows(
            _rows_along(self._pattern, dim), self._val, fanout, ids, replace=replace, bias=bias
        )
        return SparseMatrix(_rows_along(pattern, dim), val)

    def compact(self, dim: builtins.int, leading_indices: Ids | None = None) -> tuple[SparseMatrix, Tensor]:
        """This matrix without its empty rows or columns, and the old number of each one that is left.

        `leading_indices` come first, empty or not, and the others follow in order.
        """
        pattern, kept = selection.compact_rows(_rows_along(self._pattern, dim), leading_indices)
        return SparseMatrix(_rows_along(pattern, dim), self._val), kept

    # Reductions over the stored entries. Positions with no entry do not count, and no entries at all give 0.

    def softmax(self, dim: builtins.int = 1) -> SparseMatrix:
        """The softmax over the entries of each row, or with `dim=0` of each column."""
        return val_like(self, edge_softmax(_rows_along(self._pattern, dim).T, self._val))

    def reduce(self, dim: builtins.int | None = None, rtype: str = "sum") -> Tensor:
        """Reduce the entries by "sum", "smean", "smax", "smin" or "sprod".

        `dim=1` gives [N], `dim=0` gives [M], and None gives []. Vector values add a last dimension D.
        """
        if rtype not in _REDUCTIONS:
            raise ValueError(f"rtype must be one of {', '.join(map(repr, _REDUCTIONS))}, got {rtype!r}")
        if dim is None:
            return reductions.reduce_all(self._val, _REDUCTIONS[rtype])
        return reductions.reduce_by_row(_rows_along(self._pattern, dim).T, self._val, _REDUCTIONS[rtype])

    def sum(self, dim: builtins.int | None = None) -> Tensor:
        """The sum of each row (`dim=1`, [N]), each column (`dim=0`, [M]) or all entries."""
        return self.reduce(dim, "sum")

    def smean(self, dim: builtins.int | None = None) -> Tensor:
        """The mean of each row (`dim=1`, [N]), each column (`dim=0`, [M]) or all entries."""
        return self.reduce(dim, "smean")

    def smax(self, dim: builtins.int | None = None) -> Tensor:
        """The maximum of each row (`dim=1`, [N]), each column (`dim=0`, [M]) or all entries. Ties share the gradient."""
        return self.reduce(dim, "smax")

    def smin(self, dim: builtins.int | None = None) -> Tensor:
        """The minimum of each row (`dim=1`, [N]), each column (`dim=0`, [M]) or all entries. Ties share the gradient."""
        return self.reduce(dim, "smin")

    def sprod(self, dim: builtins.int | None = None) -> Tensor:
        """The product of each row (`dim=1`, [N]), each column (`dim=0`, [M]) or all entries."""
        return self.reduce(dim, "sprod")

    # Arithmetic. The functions `add`, `mul`, `matmul` and so on say which entries the result has.

    def neg(self) -> SparseMatrix:
        """The same entries with their values negated."""
        return val_like(self, -self._val)

    def inv(self) -> SparseMatrix:
        """The inverse of a square diagonal matrix with values [N]."""
        if self.shape[0] != self.shape[1] or self.val.dim() != 1 or not self.is_diag():
            raise ValueError(
                "only a square diagonal matrix with val of shape [N] can be inverted; "
                f"got shape {self.shape}, val of shape {list(self.val.shape)} and is_diag() = {self.is_diag()}"
            )
        return val_like(self, self.val.reciprocal())

    def __neg__(self) -> SparseMatrix:
        return self.neg()

    def __add__(self, other: SparseMatrix) -> SparseMatrix:
        _require_alike(self, other)
        if _same_entries(self, other):
            return val_like(self, self._val + other._val).coalesce()
        A, B = (other, self) if is_diagonal(self._origin) else (self, other)
        if not is_diagonal(B._origin):
            return SparseMatrix(*elementwise.add(A._pattern, A._val, B._pattern, B._val))
        # Cached on A, since programs make a new identity for each call.
        both = Pattern.wrap(structure_of(A._pattern).with_loops())
        return SparseMatrix(both, torch.cat([A._val, B._val])).coalesce()

    def __sub__(self, other: SparseMatrix) -> SparseMatrix:
        _require_alike(self, other)
        return self + val_like(other, -other._val.to(torch.promote_types(self.dtype, other.dtype)))

    def __mul__(self, other: SparseMatrix | Scalar) -> SparseMatrix:
        if not isinstance(other, SparseMatrix):
            return val_like(self, self._val * _scalar(other))
        _require_alike(self, other)
        A, B = self.coalesce(), other.coalesce()
        if _same_entries(self, other):
            return val_like(A, A._val * B._val)
        return SparseMatrix(*elementwise.multiply(A._pattern, A._val, B._pattern, B._val))

    def __rmul__(self, other: Scalar) -> SparseMatrix:
        return self.__mul__(other)

    def __truediv__(self, other: SparseMatrix | Scalar) -> SparseMatrix:
        if not isinstance(other, SparseMatrix):
            return val_like(self, self._val / _scalar(other))
        _require_alike(self, other)
        divisor = other.coalesce()
        return val_like(self, elementwise.divide(self._pattern, self._val, divisor._pattern, divisor._val))

    def __pow__(self, scalar: Scalar) -> SparseMatrix:
        return val_like(self, self._val ** _scalar(scalar))

    def __matmul__(self, other: SparseMatrix | Tensor) -> Any:
        other = as_operand(other)
        if isinstance(other, Tensor):
            return heads_last.spmm(self._pattern, self._val, other)
        return _product(self, other) if isinstance(other, SparseMatrix) else NotImplemented

    def __rmatmul__(self, other: Tensor) -> Any:
        if not isinstance(other, Tensor):
            return NotImplemented
        if other.layout is not torch.strided:
            return _product(from_torch_sparse(other), self)
        return sparse_linear(other, self._pattern.T, heads_last.factors(self._val, other))

    def __reduce__(self) -> tuple[Any, ...]:
        if is_diagonal(self._origin):
            return diag, (self._val, self.shape)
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


def diag(val: Tensor, shape: Sequence[int] | None = None) -> SparseMatrix:
    """The matrix with `val`, [N] or [N, D], down its diagonal. `shape` defaults to (N, N)."""
    size = check_shape((val.shape[0], val.shape[0]) if shape is None else shape)
    count = smaller(*size)
    if val.shape[:1] != (count,):
        raise ValueError(
            f"val must have shape [{count}] or [{count}, D] for shape {size}, got {list(val.shape)}"
        )
    index = torch.arange(count, dtype=torch.int32, device=val.device)
    return SparseMatrix(Pattern.wrap(unchecked(index, index, size)), val, origin=Origin("diag"))


def from_torch_sparse(torch_sparse_tensor: Tensor) -> SparseMatrix:
    """A COO, CSR or CSC tensor, [N, M] or [N, M, D], as a matrix on the same memory.

    Entries keep their order, and gradients flow back as a sparse tensor. Repeated entries stay apart unless
    the tensor requires a gradient: torch has one gradient for each position, so they are then added up.
    """
    if inside_compiled_call():
        return _outside_dynamo(torch_sparse_tensor)
    pattern, val, layout, indices = torch_sparse.unpack(torch_sparse_tensor)
    return SparseMatrix(pattern, val, origin=Origin(layout, indices))


@without_dynamo
def _outside_dynamo(x: Tensor) -> SparseMatrix:
    """Dynamo can follow neither a sparse tensor nor a view of its values."""
    A = from_torch_sparse(x)
    return SparseMatrix(A.pattern, A.val.clone())


def as_operand(x: Any) -> Any:
    """A torch sparse tensor as a matrix, and anything else as it is."""
    return from_torch_sparse(x) if isinstance(x, Tensor) and x.layout is not torch.strided else x


def require_matrix(*matrices: SparseMatrix) -> None:
    """Raise a TypeError for anything that is not a `SparseMatrix`."""
    for matrix in matrices:
        if not isinstance(matrix, SparseMatrix):
            raise TypeError(f"expected a SparseMatrix, got {type(matrix).__name__}")


def _require_alike(A: Any, B: Any) -> None:
    require_matrix(A, B)
    if A._pattern.shape != B._pattern.shape or A._val.shape[1:] != B._val.shape[1:]:
        shapes = [[*X.shape, *X.val.shape[1:]] for X in (A, B)]
        raise ValueError(f"the matrices must have the same shape, got {shapes[0]} and {shapes[1]}")
    if A._val.device != B._val.device:
        raise ValueError(f"the matrices are on {A.device} and {B.device}")


def _scalar(x: Any) -> Any:
    if isinstance(x, Tensor):
        if x.dim() == 0:
            return x
        got = f"a tensor of shape {list(x.shape)}; see sp_broadcast_v"
    elif isinstance(x, (int, float, torch.SymInt, Number)):
        return x
    else:
        got = type(x).__name__
    raise TypeError(f"expected a number or a tensor with no dimensions, got {got}")


def _same_entries(A: SparseMatrix, B: SparseMatrix) -> bool:
    return (is_diagonal(A._origin) and is_diagonal(B._origin)) or elementwise.same_entries(
        A._pattern, B._pattern
    )


def _rows_along(pattern: Pattern, dim: int) -> Pattern:
    """`pattern`, or its transpose, so that what was dimension `dim` counts the rows."""
    if dim not in (0, 1, -2, -1):
        raise ValueError(f"dim must be 0 for rows or 1 for columns, got {dim!r}")
    return pattern.T if dim % 2 else pattern


def _product(A: SparseMatrix, B: SparseMatrix) -> SparseMatrix:
    if A._pattern.shape[1] != B._pattern.shape[0]:
        raise ValueError(
            f"the matrices must have shapes [N, M] and [M, K], got {list(A.shape)} and {list(B.shape)}"
        )
    if A._val.dim() != 1 or B._val.dim() != 1:
        raise ValueError(f"both val must have shape [E], got {list(A.val.shape)} and {list(B.val.shape)}")
    if A._val.device != B._val.device:
        raise ValueError(f"the matrices are on {A.device} and {B.device}")
    if is_diagonal(A._origin) and A.shape[0] == A.shape[1]:
        return val_like(B, spread_rows_like(B.pattern, A.val, B.val) * B.val)
    if is_diagonal(B._origin) and B.shape[0] == B.shape[1]:
        return val_like(A, A.val * spread_rows_like(A.pattern.T, B.val, A.val))
    return SparseMatrix(*sparse_product(A._pattern, A._val, B._pattern, B._val))


def _flatten(A: SparseMatrix) -> tuple[dict[str, Any], bool]:
    return {"pattern": A.pattern, "val": A.val}, is_diagonal(A._origin)


def _unflatten(parts: Iterable[Any], diagonal: bool) -> SparseMatrix:
    # With no checks: torch also fills trees with other things than tensors.
    matrix = object.__new__(SparseMatrix)
    matrix._pattern, matrix._val = parts
    matrix._origin = Origin("diag") if diagonal else None
    _install_operator_hook()
    return matrix


_install_operator_hook = operator_hook(SparseMatrix)
register_tree(SparseMatrix, _flatten, _unflatten)
torch.serialization.add_safe_globals([SparseMatrix, diag])
