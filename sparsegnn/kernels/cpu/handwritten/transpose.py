"""Transposing floats on the CPU, in registers and on all threads. torch does it on one, by scalars."""

from collections.abc import Callable
from typing import Any, no_type_check

from llvmlite import ir
from numba import types
from numba.core.typing import signature
from numba.extending import intrinsic
from torch import Tensor

from sparsegnn.kernels.cpu.runtime.abi import Floats
from sparsegnn.kernels.cpu.runtime.kernel import kernel_factory
from sparsegnn.kernels.cpu.runtime.threads import Grid, blocks_for
from sparsegnn.kernels.cpu.simd import registers
from sparsegnn.kernels.results import empty


def transposed(x: Tensor) -> Tensor:
    """See `HostBackend.transposed`."""
    out = empty(x.shape[::-1], x.dtype)
    _copy(x, out, x.shape[0], x.shape[1], None)
    return out


def to_slab(x: Tensor, width: int) -> Tensor:
    """See `HostBackend.to_slab`."""
    batch, size = x.shape
    if width == 1:
        return x.T
    slab = empty((size, width), x.dtype)
    _copy(x, slab.zero_() if batch < width else slab, batch, size, None)
    return slab


def from_slab(slab: Tensor, out: Tensor, bias: Tensor | None) -> None:
    """See `HostBackend.from_slab`."""
    _copy(slab, out, slab.shape[0], out.shape[0], bias)


def _copy(source: Tensor, target: Tensor, rows: int, cols: int, bias: Tensor | None) -> None:
    side = registers.REGISTER_BYTES // source.itemsize
    squares = -(-rows // side) * -(-cols // side)
    _transpose(side).launch(
        Grid(rows=squares, blocks=blocks_for(rows * cols), work=rows * cols * 4),
        source=source, stride=source.shape[1], target=target, step=target.shape[1], rows=rows, cols=cols, bias=bias,
    )  # fmt: skip


@intrinsic
def _square(
    typing: Any, source: Any, start: Any, stride: Any, target: Any, place: Any, step: Any, bias: Any, row: Any
) -> Any:
    """Transpose as many rows as a register has lanes, adding `bias[row:]` along each new row."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
        element = context.get_data_type(source.dtype)
        side = registers.REGISTER_BYTES * 8 // source.dtype.bitwidth

        def line(matrix: Any, k: int) -> ir.Value:
            pointer, offset, stride = matrix
            return builder.gep(pointer, [builder.add(offset, builder.mul(stride, stride.type(k)))])

        block = [registers.load(builder, line(args[:3], k), element, side, side)[0] for k in range(side)]
        riffle = [i // 2 + i % 2 * side * side // 2 for i in range(side * side)]
        for _ in range(side.bit_length() - 1):  # each riffle rotates the bits of a number's index by one
            block = registers.pick(builder, block, riffle, side)
        if bias != types.none:
            (shift,) = registers.load(builder, builder.gep(args[6], [args[7]]), element, side, side)
            block = [builder.fadd(register, shift) for register in block]
        for k, register in enumerate(block):
            registers.store(builder, line(args[3:6], k), element, side, [register])

    word = types.int64
    return signature(types.void, source, word, word, target, word, word, bias, word), emit


# fmt: off
@kernel_factory
@no_type_check
def _transpose(side: int) -> Callable[..., None]:
    """target[j, i] = source[i, j] + bias[i]. Its "rows" are squares, which go along the long side."""

    def kernel(
        block: int, first: int, last: int, source: Floats, stride: int, target: Floats, step: int,
        rows: int, cols: int, bias: Floats | None,
    ) -> None:
        across = (min(rows, cols) + side - 1) // side
        for square in range(first, last):
            along, aside = square // across * side, square % across * side
            top, left = (along, aside) if rows > cols else (aside, along)
            if top + side <= rows and left + side <= cols:
                _square(source, top * stride + left, stride, target, left * step + top, step, bias, top)
                continue
            for i in range(top, min(top + side, rows)):
                for j in range(left, min(left + side, cols)):
                    target[j * step + i] = source[i * stride + j]
                    if bias is not None:
                        target[j * step + i] += bias[i]

    return kernel
