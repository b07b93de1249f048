"""The linear maps of an attention layer, and GAT's scores, as one eager operator on the CPU."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from sparsegnn.compat import autocast_dtype, without_autocast
from sparsegnn.kernels import CPU, host_backend
from sparsegnn.kernels.host import WIDEST_HEAD, Projection
from sparsegnn.kernels.reference import DIFFERENTIABLE
from sparsegnn.ops.checks import WIDE_FLOATS, are_plain
from sparsegnn.ops.routing import Maybe, differentiable, needs_plain_torch, on_cpu_kernels
from sparsegnn.pattern import AnyStructure

Shapes = tuple[tuple[int, ...], ...]


def project(
    structure: AnyStructure,
    x: Any,
    maps: Sequence[tuple[Tensor, Maybe]],
    shapes: Shapes,
    vectors: Sequence[Tensor] = (),
) -> tuple[Tensor, ...] | None:
    """x @ weight.T + bias for each of `maps`, with rows of `shapes`; then the first's dot products with `vectors`.

    It is None unless that is faster than separate operators, which are also left to refuse faulty arguments.
    """
    if not (on_cpu_kernels(structure) and isinstance(x, Tensor) and x.dtype in WIDE_FLOATS and x.dim() == 2):
        return None
    (rows, inner), (weights, biases) = x.shape, zip(*maps, strict=True)
    operands = x, *weights, *biases, *vectors
    if autocast_dtype("cpu") is not None or not are_plain(x.dtype, CPU, *operands):
        return None
    how = _projection(inner, shapes, *[None if tensor is None else tensor.shape for tensor in operands[1:]])
    if how is None or not host_backend().fuses_convolution(rows, inner, max(how.widths)):
        return None
    if torch.is_grad_enabled():
        return _project(how, *operands)
    return host_backend().project(how, x, weights, biases, vectors)


@lru_cache(maxsize=256)
def _projection(inner: int, shapes: Shapes, *given: torch.Size | None) -> Projection | None:
    """None unless the weights, the biases and the vectors have the right shapes."""
    widths, count = tuple(map(math.prod, shapes)), len(shapes)
    weights, biases, vectors = given[:count], given[count : 2 * count], given[2 * count :]
    fits = (
        all(widths)
        and weights == tuple((width, inner) for width in widths)
        and all(bias in (None, (width,)) for bias, width in zip(biases, widths, strict=True))
        and all(vector == (1, *shapes[0]) and shapes[0][1] <= WIDEST_HEAD for vector in vectors)
    )
    return Projection(inner, widths, shapes, len(vectors)) if fits else None


def _forward(ctx: Any, how: Projection, x: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    count, needs = len(how.shapes), ctx.needs_input_grad
    weights, vectors = operands[:count], operands[2 * count :]
    results = host_backend().project(how, x, weights, operands[count : 2 * count], vectors)
    ctx.how = how
    ctx.save_for_backward(
        x if any(needs[2 : 2 + count]) else None,
        results[0] if vectors else None,
        *(weights if needs[1] else [None] * count),
        *vectors,
    )
    return results


def _backward(ctx: Any, *grads: Tensor) -> tuple[Maybe, ...]:
    how, needs = ctx.how, ctx.needs_input_grad[1:]
    x, v, *factors = ctx.saved_tensors
    weights, vectors = factors[: len(how.shapes)], factors[len(how.shapes) :]
    if torch.is_grad_enabled() or any(map(needs_plain_torch, grads)):
        with without_autocast("cpu"):
            return None, *_in_torch(how, needs, grads, x, v, weights, vectors)
    return None, *host_backend().project_backward(how, needs, grads, x, v, weights, vectors)


def _in_torch(
    how: Projection,
    needs: Sequence[bool],
    grads: Sequence[Tensor],
    x: Maybe,
    v: Any,
    weights: Any,
    vectors: Sequence[Tensor],
) -> list[Any]:
    """`HostBackend.project_backward`, with derivatives."""
    count = len(how.shapes)
    mapped = list(grads[:count])
    d_vectors: Sequence[Tensor] = ()
    if vectors:
        d_v, *d_vectors = DIFFERENTIABLE.head_dots_backward(v, vectors, grads[count:])
        mapped[0] = mapped[0] + d_v
    flat = [grad.reshape(grad.shape[0], width) for grad, width in zip(mapped, how.widths, strict=True)]
    return [
        sum(grad @ weight for grad, weight in zip(flat, weights, strict=True)) if needs[0] else None,
        *(None if x is None else grad.T @ x for grad in flat),
        *(grad.sum(0) if need else None for grad, need in zip(flat, needs[1 + count :], strict=False)),
        *d_vectors,
    ]


_project = differentiable("project", _forward, _backward)
