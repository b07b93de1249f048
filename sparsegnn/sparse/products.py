"""Products of matrices and dense tensors. As in dgl.sparse, heads come last."""

from typing import Any

import torch
from torch import Tensor

from sparsegnn.pattern.pattern import check_dense, index_pairs
from sparsegnn.sparse import heads_last
from sparsegnn.sparse.construction import spmatrix
from sparsegnn.sparse.matrix import SparseMatrix, as_operand, require_matrix, val_like


def spmm(A: SparseMatrix | Tensor, X: Tensor) -> Tensor:
    """A @ X for a matrix, or a torch sparse tensor, of shape [N, M].

    X is [M] or [M, F]. It may be [M, F, H] too, and must be if the values are [E, H].
    """
    A = as_operand(A)
    require_matrix(A)
    return heads_last.spmm(A.pattern, A.val, X)


def bspmm(A: SparseMatrix, X: Tensor) -> Tensor:
    """One product for each head: values [E, H] and X [M, F, H] give [N, F, H]."""
    return spmm(A, X)


def matmul(A: SparseMatrix | Tensor, B: SparseMatrix | Tensor) -> Any:
    """A @ B for any mix of sparse and dense. The result is sparse when both are."""
    A, B = as_operand(A), as_operand(B)
    if isinstance(A, SparseMatrix):
        return spspmm(A, B) if isinstance(B, SparseMatrix) else spmm(A, B)
    if isinstance(B, SparseMatrix):
        check_dense("A", A)
        return B.__rmatmul__(A)
    return torch.matmul(A, B)


def spspmm(A: SparseMatrix, B: SparseMatrix) -> SparseMatrix:
    """A @ B for values of shape [E], coalesced. An entry whose terms cancel stays, as a stored zero.

    A square factor made by `diag` or `identity` only scales the other, which keeps its entries in order.
    """
    require_matrix(A, B)
    return A.__matmul__(B)


def sddmm(A: SparseMatrix, X1: Tensor, X2: Tensor) -> SparseMatrix:
    """(X1 @ X2) * A, computed at A's entries only.

    For an N x M matrix, X1 and X2 are [N, F] and [F, M]; or [N] and [M], for their outer product; or
    [N, F, H] and [F, M, H], for values of shape [E, H].

    Example:
        >>> import torch
        >>> import sparsegnn.sparse as sp
        >>> A = sp.spmatrix(torch.tensor([[0, 0, 1], [1, 2, 0]]), torch.tensor([1.0, 2.0, 3.0]))
        >>> sp.sddmm(A, torch.tensor([1.0, 2.0]), torch.tensor([1.0, 10.0, 100.0])).val.tolist()
        [10.0, 200.0, 6.0]
    """
    require_matrix(A)
    dots = heads_last.sddmm(A.pattern, X1, X2)
    val = A.val
    if dots.dim() == val.dim() == 2 and dots.shape[1] != val.shape[1]:
        raise ValueError(f"X1 and X2 have {dots.shape[1]} heads but val has {val.shape[1]}")
    if dots.dim() != val.dim():
        dots, val = (dots[:, None], val) if dots.dim() == 1 else (dots, val[:, None])
    return val_like(A, dots * val)


def bsddmm(A: SparseMatrix, X1: Tensor, X2: Tensor) -> SparseMatrix:
    """`sddmm` for each head: X1 [N, F, H] and X2 [F, M, H] give values [E, H]."""
    return sddmm(A, X1, X2)


def masked_matmul(a: Tensor, b: Tensor, mask: Tensor) -> SparseMatrix:
    """The entries of a @ b that `mask` lists, in its order, repeats included.

    a is [N, M], b is [M, K] and mask is [2, L]. Nothing of size N x K is made, forward or backward.
    """
    check_dense("a", a)
    check_dense("b", b)
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(
            f"a and b must have shapes [N, M] and [M, K], got {list(a.shape)} and {list(b.shape)}"
        )
    unused = a.new_empty(()).expand(index_pairs("mask", mask).shape[1])
    A = spmatrix(mask, unused, (a.shape[0], b.shape[1]))
    return val_like(A, heads_last.sddmm(A.pattern, a, b))
