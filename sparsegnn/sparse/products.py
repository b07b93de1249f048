"""Products with dense tensors. As in dgl.sparse, heads come last."""

from typing import Any

import torch
from torch import Tensor

from sparsegnn import ops
from sparsegnn.pattern.pattern import check_dense, index_pairs
from sparsegnn.sparse.batch_product import linear
from sparsegnn.sparse.construction import spmatrix
from sparsegnn.sparse.matrix import SparseMatrix, require_matrix, val_like
from sparsegnn.sparse.sparse_product import spspmm
from sparsegnn.sparse.torch_layouts import from_torch_sparse


def spmm(A: SparseMatrix | Tensor, X: Tensor) -> Tensor:
    """A @ X for a matrix, or a torch sparse tensor, of shape [N, M].

    X is [M] or [M, F]. It may be [M, F, H] too, and must be if the values are [E, H].
    """
    A = _as_matrix(A)
    require_matrix(A)
    check_dense("X", X)
    cols, heads = A.shape[1], A.val.shape[1:]
    if (
        X.dim() not in ((3,) if heads else (1, 2, 3))
        or X.shape[0] != cols
        or (heads and X.shape[2:] != heads)
    ):
        valid = f"[{cols}, F, {heads[0]}]" if heads else f"[{cols}], [{cols}, F] or [{cols}, F, H]"
        raise ValueError(
            f"X must have shape {valid} for a {A.shape[0]} x {cols} matrix with val of shape "
            f"{list(A.val.shape)}, got {list(X.shape)}"
        )
    val = _factors(A, X)
    if heads:
        return ops.spmm(A.pattern, val, X.transpose(1, 2)).transpose(1, 2).contiguous()
    return ops.spmm(A.pattern, val, X[:, None]).squeeze(1) if X.dim() == 1 else ops.spmm(A.pattern, val, X)


def bspmm(A: SparseMatrix, X: Tensor) -> Tensor:
    """One product for each head: values [E, H] and X [M, F, H] give [N, F, H]."""
    return spmm(A, X)


def matmul(A: SparseMatrix | Tensor, B: SparseMatrix | Tensor) -> Any:
    """A @ B for any mix of sparse and dense. The result is sparse when both are."""
    A, B = _as_matrix(A), _as_matrix(B)
    if isinstance(A, SparseMatrix):
        return spspmm(A, B) if isinstance(B, SparseMatrix) else spmm(A, B)
    if isinstance(B, SparseMatrix):
        check_dense("A", A)
        return linear(A, B.pattern.T, _factors(B, A))
    return torch.matmul(A, B)


def sddmm(A: SparseMatrix, X1: Tensor, X2: Tensor) -> SparseMatrix:
    """(X1 @ X2) * A, computed at A's entries only.

    For an N x M matrix, X1 and X2 are [N, F] and [F, M]; or [N] and [M], for their outer product; or
    [N, F, H] and [F, M, H], for values of shape [E, H].
    """
    require_matrix(A)
    dots, val = _sampled(A, X1, X2), A.val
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
    return val_like(A, _sampled(A, a, b))


def _sampled(A: SparseMatrix, X1: Tensor, X2: Tensor) -> Tensor:
    check_dense("X1", X1)
    check_dense("X2", X2)
    rows, cols = A.shape
    if X1.dim() == X2.dim() and X1.dim() in (1, 2, 3):
        a, b = (X1[:, None], X2[:, None]) if X1.dim() == 1 else (X1.movedim(1, -1), X2.movedim(0, -1))
        if a.shape[0] == rows and b.shape[0] == cols and a.shape[1:] == b.shape[1:]:
            return ops.sddmm(A.pattern, a, b)
    raise ValueError(
        f"X1 and X2 must have shapes [{rows}, F] and [F, {cols}], [{rows}] and [{cols}], or "
        f"[{rows}, F, H] and [F, {cols}, H] for a {rows} x {cols} matrix, "
        f"got {list(X1.shape)} and {list(X2.shape)}"
    )


def _factors(A: SparseMatrix, X: Tensor) -> Tensor:
    """A's values as factors of X: whole numbers and booleans take its dtype."""
    return A.val if A.val.is_floating_point() or A.val.is_complex() else A.val.to(X.dtype)


def _as_matrix(A: Any) -> Any:
    return from_torch_sparse(A) if isinstance(A, Tensor) and A.layout is not torch.strided else A
