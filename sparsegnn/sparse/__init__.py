"""Sparse matrices whose values train, with the names and the meanings of `dgl.sparse`."""

from sparsegnn.sparse.matrix import SparseMatrix, val_like

# isort: split
from sparsegnn.sparse.construction import diag, from_coo, from_csc, from_csr, identity, spmatrix
from sparsegnn.sparse.conversions import (
    from_dgl,
    from_edge_index,
    from_scipy,
    to_dgl,
    to_edge_index,
    to_scipy,
)
from sparsegnn.sparse.products import bsddmm, bspmm, masked_matmul, matmul, sddmm, spmm
from sparsegnn.sparse.torch_layouts import (
    from_torch_sparse,
    to_torch_sparse_coo,
    to_torch_sparse_csc,
    to_torch_sparse_csr,
)

__all__ = [
    "SparseMatrix",
    "bsddmm",
    "bspmm",
    "diag",
    "from_coo",
    "from_csc",
    "from_csr",
    "from_dgl",
    "from_edge_index",
    "from_scipy",
    "from_torch_sparse",
    "identity",
    "masked_matmul",
    "matmul",
    "sddmm",
    "spmatrix",
    "spmm",
    "to_dgl",
    "to_edge_index",
    "to_scipy",
    "to_torch_sparse_coo",
    "to_torch_sparse_csc",
    "to_torch_sparse_csr",
    "val_like",
]
