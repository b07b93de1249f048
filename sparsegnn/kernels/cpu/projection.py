"""Several linear maps of one input in one launch, with GAT's scores; and all their gradients in another."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from sparsegnn.kernels.cpu.handwritten import head_dots, transpose
from sparsegnn.kernels.cpu.handwritten.matmul import (
    Source,
    add_outer,
    add_rows,
    added_up,
    grid_of_parts,
    grid_of_rows,
    multiply,
    zeroed_parts,
)
from sparsegnn.kernels.cpu.runtime.chain import Chain, Scratch, Stage, stage
from sparsegnn.kernels.cpu.templates.tiles import heads_per_tile
from sparsegnn.kernels.host import Projection
from sparsegnn.kernels.results import empty

Maybe = Tensor | None


def _scoring(shape: Sequence[int], vectors: int, dtype: torch.dtype) -> list[Stage]:
    """The dot products of "out0", whose rows have that shape."""
    heads, width = shape
    kernel = head_dots.forward(heads, heads_per_tile(heads, width, dtype), width)
    return [stage(kernel, dots=f"dots{k}", v="out0", vector=f"vector{k}") for k in range(vectors)]


def _scoring_backward(shape: Sequence[int], vectors: int, dtype: torch.dtype, total: Source) -> list[Stage]:
    """total = "grad0" + what the dot products add to the gradient of "v"; and the vectors' gradients."""
    heads, width = shape
    kernel = head_dots.backward(heads, heads_per_tile(heads, width, dtype), width)
    return [
        stage(
            kernel, total=total, d_v=total if k else "grad0", v="v",
            d_vector=f"d_vector{k}", d_dots=f"d_dots{k}", vector=f"vector{k}",
        )
        for k in range(vectors)
    ]  # fmt: skip


@cache
def _dots(shape: Sequence[int], vectors: int, dtype: torch.dtype) -> tuple[Chain, Chain]:
    return Chain(*_scoring(shape, vectors, dtype)), Chain(*_scoring_backward(shape, vectors, dtype, "d_v"))


@cache
def _forward(how: Projection, dtype: torch.dtype) -> Chain:
    stages: list[Stage] = []
    for k, width in enumerate(how.widths):
        stages += multiply(dtype, how.inner, width, f"out{k}", "x", f"weight{k}", addend=f"bias{k}")
    if how.vectors:
        stages += _scoring(how.shapes[0], how.vectors, dtype)
    return Chain(*stages, dtype=dtype)


@cache
def _backward(how: Projection, dtype: torch.dtype) -> Chain:
    stages: list[Stage] = []
    grads: list[Source] = [f"grad{k}" for k in range(len(how.widths))]
    if how.vectors:
        grads[0] = Scratch("total", how.widths[0])
        stages += _scoring_backward(how.shapes[0], how.vectors, dtype, grads[0])
    for k, (width, grad) in enumerate(zip(how.widths, grads, strict=True)):
        earlier: dict[str, Any] = {"addend": "d_x", "addend_stride": how.inner} if k else {}
        stages += multiply(dtype, width, how.inner, "d_x", grad, f"weight{k}", **earlier)
        stages += add_outer(dtype, width, how.inner, f"d_weight{k}", grad, "x")
        stages += add_rows(dtype, width, f"d_bias{k}", grad)
    return Chain(*stages, dtype=dtype)


@cache
def _names(name: str, count: int) -> list[str]:
    return [f"{name}{k}" for k in range(count)]


def _numbered(**lists: Sequence[Maybe]) -> dict[str, Maybe]:
    arguments: dict[str, Maybe] = {}
    for name, items in lists.items():
        arguments.update(zip(_names(name, len(items)), items, strict=True))
    return arguments


def project(
    how: Projection, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Maybe], vectors: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """See `HostBackend.project`."""
    rows, dtype = x.shape[0], x.dtype
    outs = [empty((rows, *shape), dtype) for shape in how.shapes]
    dots = [empty((rows, how.shapes[0][0]), dtype) for _ in vectors]
    transposed = [transpose.transposed(weight) for weight in weights]
    arguments = _numbered(out=outs, weight=transposed, bias=biases, dots=dots, vector=vectors)
    _forward(how, dtype).launch(grid_of_rows(rows, how.inner, sum(how.widths)), x=x, **arguments)
    return *outs, *dots


def project_backward(
    how: Projection,
    needs: Sequence[bool],
    grads: Sequence[Tensor],
    x: Maybe,
    v: Maybe,
    weights: Sequence[Maybe],
    vectors: Sequence[Tensor],
) -> list[Maybe]:
    """See `HostBackend.project_backward`."""
    (rows, *_), dtype, inner, widths, maps = (
        grads[0].shape,
        grads[0].dtype,
        how.inner,
        how.widths,
        len(how.shapes),
    )
    grid = grid_of_parts(rows, inner, sum(widths), max(widths))
    d_x = empty((rows, inner), dtype) if needs[0] else None
    shapes = [*[(width, inner) for width in widths], *[(width,) for width in widths]]
    parts = [
        zeroed_parts(grid, shape, dtype) if need else None
        for shape, need in zip(shapes, needs[1:], strict=False)
    ]
    d_vectors = [zeroed_parts(grid, vector.shape, dtype) for vector in vectors]
    arguments = _numbered(
        grad=grads[:maps], d_dots=grads[maps:], weight=weights, vector=vectors,
        d_weight=parts[:maps], d_bias=parts[maps:], d_vector=d_vectors,
    )  # fmt: skip
    if vectors:
        arguments["v"] = v
    _backward(how, dtype).launch(grid, x=x, d_x=d_x, **arguments)
    return [d_x, *added_up(grid, *parts, *d_vectors)]


def dots(x: Tensor, vectors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """See `Backend.head_dots`."""
    rows, heads, width = x.shape
    results = [empty((rows, heads), x.dtype) for _ in vectors]
    _dots((heads, width), len(vectors), x.dtype)[0].launch(
        grid_of_rows(rows, 4, heads * width), out0=x, **_numbered(dots=results, vector=vectors)
    )
    return tuple(results)


def dots_backward(x: Tensor, vectors: Sequence[Tensor], grads: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """See `Backend.head_dots_backward`."""
    rows, heads, width = x.shape
    grid, d_v = grid_of_parts(rows, 4, heads * width, 1), empty(x.shape, x.dtype)
    parts = [zeroed_parts(grid, vector.shape, x.dtype) for vector in vectors]
    _dots((heads, width), len(vectors), x.dtype)[1].launch(
        grid, d_v=d_v, v=x, **_numbered(d_vector=parts, d_dots=grads, vector=vectors)
    )
    return d_v, *added_up(grid, *parts)  # type: ignore[arg-type]
