"""Products of a tall matrix with a small one, in float32: a layer's linear map and both its gradients.

On graphs of low degree these take longer than the aggregation. BLAS is tuned for square matrices, returns
memory that faults page by page, and cannot add a second operand in the same pass.
"""

from collections.abc import Callable
from functools import cache
from typing import no_type_check

import torch
from torch import Tensor

from sparsegnn.kernels.cpu.runtime.abi import Floats
from sparsegnn.kernels.cpu.runtime.kernel import kernel_factory
from sparsegnn.kernels.cpu.runtime.threads import Grid
from sparsegnn.kernels.cpu.simd.vector import zeros
from sparsegnn.kernels.cpu.templates.products import TILE, add_products
from sparsegnn.kernels.results import empty

_RUN = 96  # rows of the tall operands that stay in the first-level cache
_MAX_PARTS = 64


# fmt: off
@kernel_factory
@no_type_check
def _product(tile_width: int, transposed: bool) -> Callable[..., None]:
    """out = addend + a @ b; or if `transposed`, out[block] += a.T @ b. Its "rows" are runs of a's rows."""

    def kernel(
        block: int, first: int, last: int, out: Floats, a: Floats, b: Floats, addend: Floats | None,
        addend_stride: int, tall: int, inner: int, width: int, begin: int, end: int,
    ) -> None:
        tile = zeros(b, 1, tile_width)
        for run in range(first, last):
            low, high = run * _RUN, min(run * _RUN + _RUN, tall)
            if transposed:
                top, bottom = 0, inner  # the rows of the result
                first_term, last_term = low, high  # what each of them sums over
                row_step, step = 1, inner  # a's strides along those two
                base = block * inner * width
            else:
                top, bottom = low, high
                first_term, last_term = 0, inner
                row_step, step = inner, 1
                base = 0
            for start in range(begin, end, tile_width):
                add_products(
                    tile, top, bottom, first_term, last_term, out, base + start, None, width, addend, addend_stride,
                    a, 0, row_step, step, b, start, None, width,
                )

    return kernel
# fmt: on


@cache
def _spans(width: int) -> list[tuple[int, int, int]]:
    """The width of a tile and the columns that it covers: whole tiles, then a narrower one."""
    rest = width % TILE
    return [span for span in [(TILE, 0, width - rest), (rest, width - rest, width)] if span[1] < span[2]]


def _run(
    out: Tensor, a: Tensor, b: Tensor, addend: Tensor | None, *, stride: int, blocks: int, transposed: bool
) -> None:
    a, b = a.contiguous(), b.contiguous()
    tall, inner = a.shape
    width = b.shape[1]
    grid = Grid(rows=-(-tall // _RUN), blocks=blocks, work=tall * inner * max(width, 16) // 8)
    for tile_width, begin, end in _spans(width):
        _product(tile_width, transposed).launch(
            grid, out=out, a=a, b=b, addend=addend, addend_stride=stride,
            tall=tall, inner=inner, width=width, begin=begin, end=end,
        )  # fmt: skip


def matmul(a: Tensor, b: Tensor, addend: Tensor | None = None) -> Tensor:
    """See `HostBackend.matmul`."""
    out = empty((a.shape[0], b.shape[1]), a.dtype)
    stride = 0 if addend is None or addend.dim() == 1 else b.shape[1]
    _run(out, a, b, addend, stride=stride, blocks=min(a.shape[0] // _RUN + 1, 256), transposed=False)
    return out


def transposed_matmul(a: Tensor, b: Tensor) -> Tensor:
    """See `HostBackend.transposed_matmul`. Each block adds into a part of its own."""
    count = min(a.shape[0] // max(4 * _RUN, 8 * a.shape[1]) + 2, _MAX_PARTS)
    parts = empty((count, a.shape[1], b.shape[1]), a.dtype).zero_()
    _run(parts, a, b, parts, stride=b.shape[1], blocks=count, transposed=True)
    return torch.sum(parts, 0)
