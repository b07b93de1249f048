"""Sparse matrices whose values train, with the names and the meanings of `dgl.sparse`."""

from sparsegnn.sparse.construction import from_coo, from_csc, from_csr, identity, spmatrix
from sparsegnn.sparse.conversions import (
    from_dgl,
    from_edge_index,
    from_scipy,
    to_dgl,
    to_edge_index,
    to_scipy,
)
from sparsegnn.sparse.elementwise import (
    add,
    div,
    inv,
    mul,
    neg,
    power,
    sp_add_v,
    sp_broadcast_v,
    sp_div_v,
    sp_mul_v,
    sp_sub_v,
    sub,
)
from sparsegnn.sparse.matrix import SparseMatrix, diag, from_torch_sparse, val_like
from sparsegnn.sparse.products import bsddmm, bspmm, masked_matmul, matmul, sddmm, spmm, spspmm
from sparsegnn.sparse.reductions import reduce, smax, smean, smin, softmax, sprod, sum
from sparsegnn.sparse.torch_layouts import to_torch_sparse_coo, to_torch_sparse_csc, to_torch_sparse_csr

# dgl.sparse's second names for the operators
sp_add, sp_sub, sp_mul, sp_div, sp_power = add, sub, mul, div, power
spsp_add, spsp_mul, spsp_div = add, mul, div

__all__ = [
    "SparseMatrix",
    "add",
    "bsddmm",
    "bspmm",
    "diag",
    "div",
    "from_coo",
    "from_csc",
    "from_csr",
    "from_dgl",
    "from_edge_index",
    "from_scipy",
    "from_torch_sparse",
    "identity",
    "inv",
    "masked_matmul",
    "matmul",
    "mul",
    "neg",
    "power",
    "reduce",
    "sddmm",
    "smax",
    "smean",
    "smin",
    "softmax",
    "sp_add",
    "sp_add_v",
    "sp_broadcast_v",
    "sp_div",
    "sp_div_v",
    "sp_mul",
    "sp_mul_v",
    "sp_power",
    "sp_sub",
    "sp_sub_v",
    "spmatrix",
    "spmm",
    "sprod",
    "spsp_add",
    "spsp_div",
    "spsp_mul",
    "spspmm",
    "sub",
    "sum",
    "to_dgl",
    "to_edge_index",
    "to_scipy",
    "to_torch_sparse_coo",
    "to_torch_sparse_csc",
    "to_torch_sparse_csr",
    "val_like",
]
