"""A convolution in one launch, and its gradients in another: rows are multiplied as they are aggregated.

A linear map is the same two chains with no graph. See `kernels.convolution` for the names.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from sparsegnn.kernels.convolution import Convolution, Gradients, Kept, Products, aggregate, spread
from sparsegnn.kernels.cpu.handwritten import products, transpose
from sparsegnn.kernels.cpu.handwritten.matmul import (
    add_outer,
    add_rows,
    added_up,
    grid_of_parts,
    grid_of_rows,
    multiply,
    zeroed_parts,
)
from sparsegnn.kernels.cpu.products import padding
from sparsegnn.kernels.cpu.runtime.chain import Chain, Scratch, Stage, stage
from sparsegnn.kernels.cpu.templates.rows import WALK, plan, walking
from sparsegnn.kernels.cpu.value_cache import in_csr_order
from sparsegnn.kernels.entries import Entries
from sparsegnn.kernels.results import empty

Maybe = Tensor | None

WIDEST = 1024  # features that a chain can aggregate


def _aggregating(dtype: torch.dtype, out: Scratch) -> list[Stage]:
    named = {
        "x": "gathered",
        "addend": "own",
        **{name: name for name in ("values", "row_scale", "col_scale")},
    }
    passes = products.passes(1, out.width, dtype)
    return [
        stage(kernel, out=out, addend_stride=out.width, **WALK, **named, **span) for kernel, span in passes
    ]


@cache
def _forward(inner: int, width: int, dtype: torch.dtype) -> Chain:
    sums = Scratch("sums", inner)
    return Chain(
        *_aggregating(dtype, sums),
        *multiply(dtype, inner, width, "out", sums, "weight", addend="addend", addend_stride="addend_stride"),
        *multiply(dtype, inner, width, "out", "targets", "root", addend="out", addend_stride=width),
        dtype=dtype,
    )


@cache
def _backward(inner: int, width: int, dtype: torch.dtype) -> Chain:
    spread_grad = Scratch("spread_grad", width)
    return Chain(
        *_aggregating(dtype, spread_grad),
        *multiply(dtype, width, inner, "d_x", spread_grad, "weight"),
        *add_outer(dtype, width, inner, "d_weight", spread_grad, "x"),
        *multiply(dtype, width, inner, "d_x", "grad", "root", addend="d_x", addend_stride=inner),
        *add_outer(dtype, width, inner, "d_weight", "grad", "sums"),
        *add_outer(dtype, width, inner, "d_root", "grad", "targets"),
        *add_rows(dtype, width, "d_bias", "grad"),
        dtype=dtype,
    )


def _gathering(
    entries: Entries, values: Maybe, x: Tensor, adds_self: bool, row_scale: Maybe, col_scale: Maybe
) -> tuple[dict[str, Any], int, int] | None:
    """The arguments of `_aggregating`, its work and its row starts; or None if the sums need launches of their own."""
    walk = plan(entries)
    if walk.hubs is not None or padding(entries, x):
        return None
    ordered = None if values is None else in_csr_order(entries, values)
    arguments = {
        "gathered": x, "own": x if adds_self else None, "values": values if ordered is None else ordered,
        "row_scale": row_scale, "col_scale": col_scale,
    }  # fmt: skip
    return (
        arguments,
        walking(entries, walk, x.shape[1], arguments, values is None or ordered is not None),
        walk.addresses[0][0],
    )


def _multiplied(
    rows: int, b: Tensor, addend: Maybe, arguments: dict[str, Any], work: int = 0, starts: int = 0
) -> Tensor:
    inner, width = b.shape
    out = empty((rows, width), b.dtype)
    grid = grid_of_rows(rows, inner, width, work, starts)
    stride = 0 if addend is None or addend.dim() == 1 else width
    _forward(inner, width, b.dtype).launch(
        grid, out=out, weight=b, addend=addend, addend_stride=stride, **arguments
    )
    return out


def matmul(a: Tensor, b: Tensor, addend: Maybe) -> Tensor:
    """See `Backend.matmul`."""
    return _multiplied(a.shape[0], b if b.stride(0) != 1 else transpose.transposed(b.T), addend, {"sums": a})


def convolve(
    kernels: Products,
    entries: Entries,
    how: Convolution,
    values: Maybe,
    x: Tensor,
    weight: Tensor,
    root: Maybe,
    addend: Maybe,
) -> tuple[Tensor, ...]:
    """See `Backend.convolve`. It aggregates first."""
    rows, x = entries.shape[0], x.contiguous()
    gathering = _gathering(entries, values, x, how.adds_self, how.row_scale, how.col_scale)
    arguments, work, starts = gathering or ({"sums": aggregate(kernels, entries, how, values, x)}, 0, 0)
    if gathering and how.keeps_sums:
        arguments["sums"] = empty((rows, x.shape[1]), x.dtype)
    if root is not None:
        arguments["targets"], arguments["root"] = x, transpose.transposed(root)
    out = _multiplied(rows, transpose.transposed(weight), addend, arguments, work, starts)
    return (out, arguments["sums"]) if how.keeps_sums else (out,)


def _gradients(
    rows: int,
    grad: Tensor,
    kept: Kept,
    need_bias: bool,
    arguments: dict[str, Any],
    work: int = 0,
    starts: int = 0,
) -> Gradients:
    _, weight, root, x, sums, targets = kept
    factor = next((factor for factor in kept[1:] if factor is not None), grad)
    inner, width, dtype = factor.shape[1], grad.shape[1], grad.dtype
    grid = grid_of_parts(rows, inner, width, width, work, starts)
    d_x = None if weight is None else empty((rows, inner), dtype)
    d_weight = None if x is None and sums is None else zeroed_parts(grid, (width, inner), dtype)
    d_root = None if targets is None else zeroed_parts(grid, (width, inner), dtype)
    d_bias = zeroed_parts(grid, (width,), dtype) if need_bias else None
    _backward(inner, width, dtype).launch(
        grid, grad=grad, weight=weight, root=root, x=x, sums=sums, targets=targets,
        d_x=d_x, d_weight=d_weight, d_root=d_root, d_bias=d_bias, **arguments,
    )  # fmt: skip
    d_weight, d_root, d_bias = added_up(grid, d_weight, d_root, d_bias)
    return d_x, d_weight, d_root, d_bias


def linear_backward(grad: Tensor, x: Maybe, weight: Maybe, need_bias: bool) -> tuple[Maybe, Maybe, Maybe]:
    """See `HostBackend.linear_backward`."""
    grad, kept = grad.contiguous(), Kept(None, weight, None, x, None, None)
    d_x, d_weight, _, d_bias = _gradients(grad.shape[0], grad, kept, need_bias, {"spread_grad": grad})
    return d_x, d_weight, d_bias


def convolve_backward(
    kernels: Products, entries: Entries, how: Convolution, kept: Kept, grad: Tensor, need_bias: bool
) -> Gradients:
    """See `Backend.convolve_backward`."""
    (rows, cols), grad = entries.shape, grad.contiguous()
    if kept.weight is None and kept.x is None:
        return _gradients(rows, grad, kept, need_bias, {})
    gathering = _gathering(entries.T, kept.values, grad, how.adds_self, how.col_scale, how.row_scale)
    gathering = gathering or ({"spread_grad": spread(kernels, entries, how, kept.values, grad)}, 0, 0)
    if rows == cols or (kept.sums is None and not need_bias):
        return _gradients(cols, grad, kept, need_bias, *gathering)
    d_x, from_x, _, _ = _gradients(cols, grad, kept._replace(sums=None), False, *gathering)
    _, from_sums, _, d_bias = _gradients(rows, grad, kept._replace(weight=None, x=None), need_bias, {})
    return d_x, from_x if from_sums is None else from_sums, None, d_bias
