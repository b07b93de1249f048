"""Reductions over the stored entries. Positions with no entry do not count, and no entries at all give 0.

`dim=1` gives one result for each row, `dim=0` one for each column, and None one for the whole matrix. Vector
values are reduced component by component. Each repeat of an entry counts on its own.
"""

from torch import Tensor

from sparsegnn.sparse.matrix import SparseMatrix, require_matrix


def reduce(input: SparseMatrix, dim: int | None = None, rtype: str = "sum") -> Tensor:
    """Reduce along `dim` by "sum", "smean", "smax", "smin" or "sprod": [N], [M] or [], then D for vector values."""
    require_matrix(input)
    return input.reduce(dim, rtype)


def sum(input: SparseMatrix, dim: int | None = None) -> Tensor:
    """The sum of the entries."""
    return reduce(input, dim, "sum")


def smean(input: SparseMatrix, dim: int | None = None) -> Tensor:
    """The mean of the entries."""
    return reduce(input, dim, "smean")


def smax(input: SparseMatrix, dim: int | None = None) -> Tensor:
    """The largest entry. Ties share the gradient."""
    return reduce(input, dim, "smax")


def smin(input: SparseMatrix, dim: int | None = None) -> Tensor:
    """The smallest entry. Ties share the gradient."""
    return reduce(input, dim, "smin")


def sprod(input: SparseMatrix, dim: int | None = None) -> Tensor:
    """The product of the entries."""
    return reduce(input, dim, "sprod")


def softmax(input: SparseMatrix, dim: int = 1) -> SparseMatrix:
    """The softmax over the entries of each row, or with `dim=0` of each column."""
    require_matrix(input)
    return input.softmax(dim)
