# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs
"""GAT's scores of a node: each head of its features x [N, H, F] times one or two vectors [1, H, F]."""

from collections.abc import Sequence
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from sparsegnn.kernels.cuda.blocks import FEATURE, WALKER, features, heads, per_head, read, walkers, write
from sparsegnn.kernels.cuda.launchers import launcher
from sparsegnn.kernels.cuda.tiles import Tile, operand, tile_for
from sparsegnn.kernels.results import empty


@triton.jit
def _rows(rows, T: tl.constexpr):
    """Each walker takes `steps` rows."""
    row = walkers(T) * T.steps + tl.arange(0, T.steps)[None, None, None, :]
    return row, row < rows


@partial(launcher, sizes=["rows"])
def _head_dots(x, first, first_dots, second, second_dots, rows, T: tl.constexpr):
    row, live = _rows(rows, T)
    h, f = heads(T), features(T)
    own, zero = read(x, row, live, h, f, T.heads, T.width), h * 0
    terms = own * read(first, zero, True, h, f, T.heads, T.width)
    write(first_dots, row, live, h, 0, T.heads, 1, tl.sum(terms, FEATURE, keep_dims=True))
    if second is not None:
        terms = own * read(second, zero, True, h, f, T.heads, T.width)
        write(second_dots, row, live, h, 0, T.heads, 1, tl.sum(terms, FEATURE, keep_dims=True))


@triton.jit
def _share(parts, part, own, vector, grad, row, live, h, f, T: tl.constexpr):
    """Store this program's part of a vector's gradient, and return the vector's share of that of x."""
    d_dots = per_head(grad, row, live, h, T)
    total = tl.sum(tl.sum(d_dots * own, -1, keep_dims=True), WALKER, keep_dims=True)
    write(parts, part, True, h, f, T.heads, T.width, total)
    return d_dots * read(vector, h * 0, True, h, f, T.heads, T.width)


@partial(launcher, sizes=["rows"])
def _head_dots_backward(x, d_x, parts, first, first_grad, second, second_grad, rows, T: tl.constexpr):
    row, live = _rows(rows, T)
    h, f = heads(T), features(T)
    own = read(x, row, live, h, f, T.heads, T.width)
    part = tl.program_id(0) // T.count * (1 if second is None else 2)
    total = _share(parts, part, own, first, first_grad, row, live, h, f, T)
    if second is not None:
        total += _share(parts, part + 1, own, second, second_grad, row, live, h, f, T)
    write(d_x, row, live, h, f, T.heads, T.width, total)


def _tile(x: Tensor) -> tuple[Tile, int]:
    """The tile, and the number of walkers."""
    rows, count, width = x.shape
    tile = tile_for("nodes", count, width, x.itemsize, True)
    return tile, -(-rows // tile.steps)


def head_dots(x: Tensor, vectors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """See `Backend.head_dots`."""
    dots = [empty(x.shape[:2], vector.dtype, x.device) for vector in vectors]
    (first, second, *_), (first_dots, second_dots, *_) = (*vectors, None), (*dots, None)
    _head_dots(
        *_tile(x), x=operand(x), rows=x.shape[0],
        first=operand(first), first_dots=first_dots, second=operand(second), second_dots=second_dots,
    )  # fmt: skip
    return tuple(dots)


def head_dots_backward(x: Tensor, vectors: Sequence[Tensor], grads: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """See `Backend.head_dots_backward`."""
    tile, items = _tile(x)
    d_x = empty(x.shape, x.dtype, x.device)
    parts = empty((-(-items // tile.walkers), len(vectors), *vectors[0].shape), vectors[0].dtype, x.device)
    (first, second, *_), (first_grad, second_grad, *_) = (*vectors, None), (*grads, None)
    _head_dots_backward(
        tile, items, x=operand(x), d_x=d_x, parts=parts, rows=x.shape[0],
        first=operand(first), first_grad=operand(first_grad), second=operand(second), second_grad=operand(second_grad),
    )  # fmt: skip
    return d_x, *parts.sum(0).unbind()
