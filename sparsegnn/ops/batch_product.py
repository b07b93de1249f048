"""x @ W.T + bias for a batch of dense rows x and a sparse W.

SpMM wants the batch as its width, so x is transposed on the way in and the result on the way out. On the
CPU this goes slab by slab: a transposed slab stays in the cache while every entry of W gathers from it.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sparsegnn.kernels import empty, host_backend, sum_dtype
from sparsegnn.ops.checks import cast, check, coefficients
from sparsegnn.ops.routing import differentiable, needs_plain_torch, on_cpu_kernels
from sparsegnn.ops.spmm import scaled_spmm, spmm_gradients
from sparsegnn.pattern import Pattern, Structure, structure_of

_SLAB = 1 << 17  # numbers: half of a core's second-level cache


def sparse_linear(x: Tensor, pattern: Pattern, values: Tensor, bias: Tensor | None = None) -> Tensor:
    """x is [..., M], the pattern is N x M, values are [E] and bias is [N]; the result is [..., N]."""
    structure = structure_of(pattern)
    rows, cols = structure.shape
    check(structure, "the dense input", x, getattr(x, "shape", ()))
    if x.dim() == 0 or x.shape[-1] != cols:
        raise ValueError(f"the dense input must have shape [..., {cols}], got {list(x.shape)}")
    check(structure, "values", values, (structure.nnz,))
    flat = x.reshape(math.prod(x.shape[:-1]), cols)
    values = coefficients("values", values, x)
    if bias is not None:
        check(structure, "bias", bias, (rows,))
        bias = coefficients("bias", bias, x)
    if on_cpu_kernels(structure):
        out = _by_slabs(structure, cast(flat, sum_dtype(x.dtype)), values, bias)
    else:
        out = scaled_spmm(structure, values, flat.T).T
        out = (out if bias is None else out + bias).contiguous()
    return cast(out, x.dtype).view(*x.shape[:-1], rows)


def _slabs(structure: Structure, batch: int) -> Iterator[tuple[slice, int]]:
    """Runs of the batch, each with the width it is padded to. Few widths mean few kernels to compile."""
    step = max(_SLAB >> (max(structure.shape) - 1).bit_length(), 64)
    for start in range(0, batch, step):
        count = min(step, batch - start)
        width = next((size for size in (1, 8, 16, 32, 64) if count <= size), count + -count % 128)
        yield slice(start, start + count), width


def _by_slabs_forward(
    ctx: Any, structure: Structure, x: Tensor, values: Tensor, bias: Tensor | None
) -> Tensor:
    ctx.structure = structure
    _, _, need_values, _ = ctx.needs_input_grad
    ctx.save_for_backward(x if need_values else None, values)
    kernels = host_backend()
    out = empty((x.shape[0], structure.shape[0]), x.dtype)
    for run, width in _slabs(structure, x.shape[0]):
        kernels.from_slab(kernels.spmm(structure, values, kernels.to_slab(x[run], width)), out[run], bias)
    return out


def _by_slabs_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    structure = ctx.structure
    x, values = ctx.saved_tensors
    _, need_x, need_values, need_bias = ctx.needs_input_grad
    if torch.is_grad_enabled() or needs_plain_torch(grad):
        d_values, below = spmm_gradients(
            "cpu",
            structure,
            values,
            None if x is None else x.T,
            grad.T,
            need_values=need_values,
            need_x=need_x,
        )
        d_x = None if below is None else below.T
    else:
        d_x, d_values = _gradients(structure, x, values, grad, need_x)
    return None, d_x, d_values, grad.sum(0) if need_bias else None


_by_slabs = differentiable("by_slabs", _by_slabs_forward, _by_slabs_backward)


def _gradients(
    structure: Structure, x: Tensor | None, values: Tensor, grad: Tensor, need_x: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients for x, if needed, and for the values, if x was kept."""
    kernels = host_backend()
    batch = grad.shape[0]
    d_x = empty((batch, structure.shape[1]), grad.dtype) if need_x else None
    d_values = torch.zeros_like(values) if x is not None and batch == 0 else None
    for run, width in _slabs(structure, batch):
        above = kernels.to_slab(grad[run], width)
        if x is not None and need_x:
            share, below = kernels.spmm_backward(
                structure, values, kernels.to_slab(x[run], width), above, None, None
            )
        elif x is not None:
            share = kernels.sddmm(structure, above, kernels.to_slab(x[run], width))
        elif need_x:
            below = kernels.spmm(structure.T, values, above)
        if x is not None:
            d_values = share if d_values is None else d_values.add_(share)
        if d_x is not None:
            kernels.from_slab(below, d_x[run], None)
    return d_x, d_values
