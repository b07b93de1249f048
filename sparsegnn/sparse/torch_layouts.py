"""To torch's sparse tensors, with gradients that stay on the pattern."""

import torch
from torch import Tensor

from sparsegnn.ops.torch_sparse import pack_compressed
from sparsegnn.sparse.matrix import SparseMatrix, require_matrix


def to_torch_sparse_coo(spmat: SparseMatrix) -> Tensor:
    """An uncoalesced COO tensor with the same entries in the same order."""
    require_matrix(spmat)
    size = (*spmat.shape, *spmat.val.shape[1:])
    return torch.sparse_coo_tensor(spmat.indices().long(), spmat.val, size, check_invariants=False)


def to_torch_sparse_csr(spmat: SparseMatrix) -> Tensor:
    """A CSR tensor. torch requires sorted, distinct entries, so a matrix with others is coalesced first."""
    require_matrix(spmat)
    A = spmat.coalesce()
    indptr, col, _ = A.csr()
    return pack_compressed(A.pattern, A.val, indptr, col, torch.sparse_csr)


def to_torch_sparse_csc(spmat: SparseMatrix) -> Tensor:
    """A CSC tensor; see `to_torch_sparse_csr`."""
    require_matrix(spmat)
    A = spmat.T.coalesce().T
    indptr, row, _ = A.csc()
    return pack_compressed(A.pattern, A.val, indptr, row, torch.sparse_csc)
