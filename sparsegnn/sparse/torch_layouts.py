"""To and from torch's sparse tensors, with gradients that stay on the pattern."""

from typing import Any

import torch
from torch import Tensor

from sparsegnn.pattern.modes import inside_compiled_call, lasting, transformed
from sparsegnn.sparse.coalescing import coalesce, has_duplicate, values_at
from sparsegnn.sparse.construction import from_csc, from_csr, spmatrix
from sparsegnn.sparse.matrix import SparseMatrix, require_matrix, val_like


def from_torch_sparse(torch_sparse_tensor: Tensor) -> SparseMatrix:
    """A COO, CSR or CSC tensor, [N, M] or [N, M, D], as a matrix on the same memory.

    Entries keep their order, and gradients flow back as a sparse tensor. Repeated entries stay apart unless
    the tensor requires a gradient: torch has one gradient for each position, so they are then added up.
    """
    x = torch_sparse_tensor
    if inside_compiled_call():
        return _outside_dynamo(x)
    if not isinstance(x, Tensor) or x.layout not in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
        raise TypeError(
            f"expected a sparse COO, CSR or CSC tensor, got {getattr(x, 'layout', type(x).__name__)}"
        )
    if x.layout is not torch.sparse_coo and transformed():  # torch.func cannot even look at such a tensor
        return lasting(lambda: _converted(x))
    return _converted(x)


@torch.compiler.disable
def _outside_dynamo(x: Tensor) -> SparseMatrix:
    """Dynamo can follow neither a sparse tensor nor a view of its values."""
    A = from_torch_sparse(x)
    return SparseMatrix(A.pattern, A.val.clone())


def _converted(x: Tensor) -> SparseMatrix:
    if x.sparse_dim() != 2 or x.dense_dim() > 1 or x.dim() != 2 + x.dense_dim():
        raise ValueError(
            "a sparse tensor must have two sparse dimensions, then at most one dense one; "
            f"got shape {list(x.shape)} with {x.sparse_dim()} sparse and {x.dense_dim()} dense"
        )
    shape = x.shape[0], x.shape[1]
    if x.layout is torch.sparse_csr:
        return from_csr(x.crow_indices(), x.col_indices(), x.values(), shape)
    if x.layout is torch.sparse_csc:
        return from_csc(x.ccol_indices(), x.row_indices(), x.values(), shape)
    if x.is_coalesced():
        return spmatrix(x.indices(), x.values(), shape)
    A = spmatrix(x._indices(), x._values(), shape)
    if not x.requires_grad:
        return A
    if transformed() or has_duplicate(A.pattern):
        return from_torch_sparse(x.coalesce())
    return val_like(A, _CooValues.apply(x))


def to_torch_sparse_coo(spmat: SparseMatrix) -> Tensor:
    """An uncoalesced COO tensor with the same entries in the same order."""
    require_matrix(spmat)
    return torch.sparse_coo_tensor(spmat.indices().long(), spmat.val, _size(spmat), check_invariants=False)


def to_torch_sparse_csr(spmat: SparseMatrix) -> Tensor:
    """A CSR tensor. torch requires sorted, distinct entries, so a matrix with others is coalesced first."""
    require_matrix(spmat)
    A = coalesce(spmat)
    return _Compressed.apply(A.val, A, A.csr(), torch.sparse_csr)


def to_torch_sparse_csc(spmat: SparseMatrix) -> Tensor:
    """A CSC tensor; see `to_torch_sparse_csr`."""
    require_matrix(spmat)
    A = coalesce(spmat.T).T
    return _Compressed.apply(A.val, A, A.csc(), torch.sparse_csc)


def _size(A: SparseMatrix) -> tuple[int, ...]:
    return (*A.shape, *A.val.shape[1:])


class _CooValues(torch.autograd.Function):
    """The values of an uncoalesced tensor with no repeats. torch itself would sort them on every call."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x._indices())
        ctx.size = x.shape
        return x._values().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.sparse_coo_tensor(ctx.saved_tensors[0], grad, ctx.size, check_invariants=False)


class _Compressed(torch.autograd.Function):
    """torch's constructor, whose own backward makes the gradient dense."""

    @staticmethod
    def forward(
        ctx: Any, val: Tensor, A: SparseMatrix, indices: tuple[Tensor, ...], layout: torch.layout
    ) -> Tensor:
        ctx.pattern = A.pattern
        indptr, plain = indices[0].contiguous(), indices[1].to(indices[0].dtype).contiguous()
        return torch.sparse_compressed_tensor(
            indptr,
            plain,
            val.contiguous(),
            _size(A),
            layout=layout,
            device=val.device,
            check_invariants=False,
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if grad.layout is torch.strided:
            return grad[ctx.pattern.row, ctx.pattern.col], None, None, None
        return values_at(from_torch_sparse(grad), ctx.pattern), None, None, None
