"""Arithmetic on entries. Between two matrices the result is that of their dense forms."""

import operator
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from sparsegnn.pattern import AnyStructure, Pattern, Structure, structure_of
from sparsegnn.sparse import runs
from sparsegnn.sparse.coalescing import coalesce, locate
from sparsegnn.sparse.conditions import provided
from sparsegnn.sparse.formats import is_diagonal, on_cpu_kernels, unchecked
from sparsegnn.sparse.matrix import Scalar, SparseMatrix, require_matrix, val_like
from sparsegnn.sparse.pairs import for_pair
from sparsegnn.sparse.segments import spread, take


def add(A: SparseMatrix, B: SparseMatrix) -> SparseMatrix:
    """A + B, coalesced, with an entry wherever either has one."""
    _require_alike(A, B)
    if _same_entries(A, B):
        return coalesce(val_like(A, A.val + B.val))
    if is_diagonal(A._origin):
        A, B = B, A
    first, second = structure_of(A.pattern), structure_of(B.pattern)
    if is_diagonal(B._origin):  # found on A, since programs make a new identity for each call
        both = first.with_loops()
    else:
        both = for_pair("sum", first, second, lambda: _joined(first, second))
    return coalesce(SparseMatrix(Pattern.wrap(both), torch.cat([A.val, B.val])))


def sub(A: SparseMatrix, B: SparseMatrix) -> SparseMatrix:
    """A - B, coalesced, with an entry wherever either has one."""
    _require_alike(A, B)
    return add(A, val_like(B, -B.val.to(torch.promote_types(A.dtype, B.dtype))))


def mul(A: SparseMatrix | Scalar, B: SparseMatrix | Scalar) -> SparseMatrix:
    """A matrix times a scalar; or two matrices entry by entry, coalesced, where both have an entry."""
    return _mul(A, B) if isinstance(A, SparseMatrix) else _mul(B, A)


def div(A: SparseMatrix, B: SparseMatrix | Scalar) -> SparseMatrix:
    """A / B in A's order. B is a scalar, or a matrix with entries at the same positions, in any order."""
    require_matrix(A)
    if not isinstance(B, SparseMatrix):
        return val_like(A, A.val / _scalar(B))
    _require_alike(A, B)
    divisor = coalesce(B)
    places, found = locate(structure_of(A.pattern), structure_of(divisor.pattern))
    used = found.new_zeros(divisor.nnz + 1).index_fill(0, places, True)[:-1]
    places = provided(
        found.all() & used.all(), places, "to divide, both must have entries at the same positions"
    )
    return val_like(A, A.val / take(divisor.val, places))


def power(A: SparseMatrix, scalar: Scalar) -> SparseMatrix:
    """Each entry to the power `scalar`. Positions with no entry stay empty."""
    require_matrix(A)
    return val_like(A, A.val ** _scalar(scalar))


def neg(A: SparseMatrix) -> SparseMatrix:
    """-A."""
    require_matrix(A)
    return val_like(A, -A.val)


def inv(A: SparseMatrix) -> SparseMatrix:
    """The inverse of a square diagonal matrix of numbers."""
    require_matrix(A)
    if A.shape[0] != A.shape[1] or A.val.dim() != 1 or not A.is_diag():
        raise ValueError(
            "only a square diagonal matrix with val of shape [N] can be inverted; "
            f"got shape {A.shape}, val of shape {list(A.val.shape)} and is_diag() = {A.is_diag()}"
        )
    return val_like(A, A.val.reciprocal())


def sp_broadcast_v(A: SparseMatrix, v: Tensor, op: str) -> SparseMatrix:
    """Combine each entry with its column's number, for v of shape [M] or [1, M], or its row's, for [N, 1].

    `op` is "add", "sub", "mul" or "truediv".
    """
    require_matrix(A)
    if op not in ("add", "sub", "mul", "truediv"):
        raise ValueError(f"op must be 'add', 'sub', 'mul' or 'truediv', got {op!r}")
    rows, cols = A.shape
    if v.shape == (cols,) or v.shape == (1, cols):
        side = A.pattern.T
    elif v.shape == (rows, 1):
        side = A.pattern
    else:
        raise ValueError(f"v must have shape [{cols}], [1, {cols}] or [{rows}, 1], got {list(v.shape)}")
    return val_like(A, getattr(operator, op)(A.val, spread(side, v.flatten(), A.val)))


def sp_add_v(A: SparseMatrix, v: Tensor) -> SparseMatrix:
    """Add a vector to the entries; see `sp_broadcast_v`."""
    return sp_broadcast_v(A, v, "add")


def sp_sub_v(A: SparseMatrix, v: Tensor) -> SparseMatrix:
    """Subtract a vector from the entries; see `sp_broadcast_v`."""
    return sp_broadcast_v(A, v, "sub")


def sp_mul_v(A: SparseMatrix, v: Tensor) -> SparseMatrix:
    """Multiply the entries by a vector; see `sp_broadcast_v`."""
    return sp_broadcast_v(A, v, "mul")


def sp_div_v(A: SparseMatrix, v: Tensor) -> SparseMatrix:
    """Divide the entries by a vector; see `sp_broadcast_v`."""
    return sp_broadcast_v(A, v, "truediv")


def _scalar(x: Any) -> Any:
    if x.dim() == 0 if isinstance(x, Tensor) else isinstance(x, (int, float, torch.SymInt, Number)):
        return x
    got = (
        f"a tensor of shape {list(x.shape)}; see sp_broadcast_v"
        if isinstance(x, Tensor)
        else type(x).__name__
    )
    raise TypeError(f"expected a number or a tensor with no dimensions, got {got}")


def _mul(A: Any, B: Any) -> SparseMatrix:
    require_matrix(A)
    if not isinstance(B, SparseMatrix):
        return val_like(A, A.val * _scalar(B))
    _require_alike(A, B)
    same = _same_entries(A, B)
    A, B = coalesce(A), coalesce(B)
    if same:
        return val_like(A, A.val * B.val)
    first, second = structure_of(A.pattern), structure_of(B.pattern)

    def build() -> tuple[AnyStructure, Tensor, Tensor]:
        if on_cpu_kernels(first) and on_cpu_kernels(second):
            return runs.intersection(first, second)
        places, found = locate(first, second)
        shared = found.nonzero()[:, 0]
        return unchecked(first.row[shared], first.col[shared], first.shape), shared, places[shared]

    common, in_first, in_second = for_pair("intersection", first, second, build)
    return SparseMatrix(
        Pattern.wrap(common), A.val.index_select(0, in_first) * B.val.index_select(0, in_second)
    )


def _require_alike(A: Any, B: Any) -> None:
    require_matrix(A, B)
    if A.shape != B.shape or A.val.shape[1:] != B.val.shape[1:]:
        shapes = [[*X.shape, *X.val.shape[1:]] for X in (A, B)]
        raise ValueError(f"the matrices must have the same shape, got {shapes[0]} and {shapes[1]}")
    if A.device != B.device:
        raise ValueError(f"the matrices are on {A.device} and {B.device}")


def _same_entries(A: SparseMatrix, B: SparseMatrix) -> bool:
    """Whether two matrices of one shape are known to list the same entries in the same order."""
    if A.pattern is B.pattern or (is_diagonal(A._origin) and is_diagonal(B._origin)):
        return True
    a, b = structure_of(A.pattern), structure_of(B.pattern)
    return (
        isinstance(a, Structure) and isinstance(b, Structure) and a.memo is b.memo and a.flipped == b.flipped
    )


def _joined(first: AnyStructure, second: AnyStructure) -> AnyStructure:
    return unchecked(torch.cat([first.row, second.row]), torch.cat([first.col, second.col]), first.shape)
