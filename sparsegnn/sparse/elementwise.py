"""Arithmetic on entries. Between two matrices the result is that of their dense forms.

The functions call the special methods by name, which Dynamo follows even without `compat.operator_hook`.
"""

import operator
from typing import Any

from torch import Tensor

from sparsegnn.ops.segments import spread_rows_like
from sparsegnn.sparse.matrix import Scalar, SparseMatrix, require_matrix, val_like


def add(A: SparseMatrix, B: SparseMatrix) -> SparseMatrix:
    """A + B, coalesced, with an entry wherever either has one."""
    require_matrix(A)
    return A.__add__(B)


def sub(A: SparseMatrix, B: SparseMatrix) -> SparseMatrix:
    """A - B, coalesced, with an entry wherever either has one."""
    require_matrix(A)
    return A.__sub__(B)


def mul(A: SparseMatrix | Scalar, B: SparseMatrix | Scalar) -> SparseMatrix:
    """A matrix times a scalar; or two matrices entry by entry, coalesced, where both have an entry."""
    matrix: Any = A if isinstance(A, SparseMatrix) else B
    require_matrix(matrix)
    return matrix.__mul__(B if isinstance(A, SparseMatrix) else A)


def div(A: SparseMatrix, B: SparseMatrix | Scalar) -> SparseMatrix:
    """A / B in A's order. B is a scalar, or a matrix with entries at the same positions, in any order."""
    require_matrix(A)
    return A.__truediv__(B)


def power(A: SparseMatrix, scalar: Scalar) -> SparseMatrix:
    """Each entry to the power `scalar`. Positions with no entry stay empty."""
    require_matrix(A)
    return A.__pow__(scalar)


def neg(A: SparseMatrix) -> SparseMatrix:
    """-A."""
    require_matrix(A)
    return A.neg()


def inv(A: SparseMatrix) -> SparseMatrix:
    """The inverse of a square diagonal matrix of numbers."""
    require_matrix(A)
    return A.inv()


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
    return val_like(A, getattr(operator, op)(A.val, spread_rows_like(side, v.flatten(), A.val)))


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
