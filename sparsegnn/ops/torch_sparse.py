"""Between torch's sparse tensors and a pattern with values, with gradients that stay on the pattern."""

from typing import Any

import torch
from torch import Tensor

from sparsegnn.compat import (
    inside_compiled_call,
    outside_transient_modes,
    stored_indices,
    stored_values,
    under_functorch,
    without_dynamo,
)
from sparsegnn.ops.coalescing import has_duplicate, values_at
from sparsegnn.ops.compressed import from_compressed
from sparsegnn.ops.routing import differentiable
from sparsegnn.pattern import Pattern
from sparsegnn.pattern.pattern import check_shape, structure_of_entries

# The pattern, the values, "coo", "csr" or "csc", and the tensor's own indices.
Unpacked = tuple[Pattern, Tensor, str, tuple[Tensor, ...]]


def unpack(x: Tensor) -> Unpacked:
    """The parts of a COO, CSR or CSC tensor, [N, M] or [N, M, D], on the same memory. Dynamo cannot follow it."""
    if not isinstance(x, Tensor) or x.layout not in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
        raise TypeError(
            f"expected a sparse COO, CSR or CSC tensor, got {getattr(x, 'layout', type(x).__name__)}"
        )
    if x.layout is not torch.sparse_coo and under_functorch():  # which cannot even look at such a tensor
        return outside_transient_modes(lambda: _unpack(x))
    return _unpack(x)


def pack_compressed(
    pattern: Pattern, values: Tensor, indptr: Tensor, indices: Tensor, layout: torch.layout
) -> Tensor:
    """The CSR or CSC tensor of coalesced entries. torch's own constructor would make its gradient dense."""
    return _compressed(pattern, values, indptr, indices, layout)


def _unpack(x: Tensor) -> Unpacked:
    if x.sparse_dim() != 2 or x.dense_dim() > 1 or x.dim() != 2 + x.dense_dim():
        raise ValueError(
            "a sparse tensor must have two sparse dimensions, then at most one dense one; "
            f"got shape {list(x.shape)} with {x.sparse_dim()} sparse and {x.dense_dim()} dense"
        )
    rows, cols = x.shape[:2]
    if x.layout is torch.sparse_csr:
        given = x.crow_indices(), x.col_indices()
        return from_compressed(*given, check_shape((rows, cols))), x.values(), "csr", given
    if x.layout is torch.sparse_csc:
        given = x.ccol_indices(), x.row_indices()
        return from_compressed(*given, check_shape((cols, rows))).T, x.values(), "csc", given
    indices, values = (x.indices(), x.values()) if x.is_coalesced() else (stored_indices(x), stored_values(x))
    row, col = indices[0], indices[1]
    pattern = Pattern.wrap(structure_of_entries(row, col, (rows, cols)))
    if x.requires_grad and not x.is_coalesced():
        if under_functorch() or has_duplicate(pattern):  # torch has one gradient for each position
            return _unpack(x.coalesce())
        values = _coo_values(x)
    return pattern, values, "coo", (row, col, indices)


def _coo_values_forward(ctx: Any, x: Tensor) -> Tensor:
    """The values of an uncoalesced tensor with no repeats. torch itself would sort them on every call."""
    ctx.save_for_backward(stored_indices(x))
    ctx.size = x.shape
    return stored_values(x).detach()


def _coo_values_backward(ctx: Any, grad: Tensor) -> Tensor:
    return torch.sparse_coo_tensor(ctx.saved_tensors[0], grad, ctx.size, check_invariants=False)


def _compressed_forward(
    ctx: Any, pattern: Pattern, values: Tensor, indptr: Tensor, indices: Tensor, layout: torch.layout
) -> Tensor:
    ctx.pattern = pattern
    return torch.sparse_compressed_tensor(
        indptr.contiguous(),
        indices.to(indptr.dtype).contiguous(),
        values.contiguous(),
        (*pattern.shape, *values.shape[1:]),
        layout=layout,
        device=values.device,
        check_invariants=False,
    )


def _compressed_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    read = without_dynamo(_gradient_at) if inside_compiled_call() else _gradient_at
    return None, read(grad, ctx.pattern), None, None, None


def _gradient_at(grad: Tensor, wanted: Pattern) -> Tensor:
    if grad.layout is torch.strided:
        return grad[wanted.row, wanted.col]
    pattern, values, _, _ = unpack(grad)
    return values_at(pattern, values, wanted)


_coo_values = differentiable("coo_values", _coo_values_forward, _coo_values_backward)
_compressed = differentiable("compressed", _compressed_forward, _compressed_backward)
