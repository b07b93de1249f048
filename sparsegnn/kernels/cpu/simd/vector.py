"""The vector type that kernels compute with: a [heads, width] block whose shape is fixed at compile time.

Arithmetic broadcasts as in NumPy, from scalars and from [heads, 1]. Nothing is reordered or contracted, so one
expression gives the same bits in every kernel. Offsets count elements; a uint16 pointer holds bfloat16.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from sparsegnn.kernels.cpu.simd import registers as simd


class Vector(types.Type):
    """The Numba type of a [heads, width] block of floats, or of the mask that comparing two gives."""

    def __init__(self, element_type: Any, heads: int, width: int, is_mask: bool = False) -> None:
        self.element_type = element_type
        self.heads = heads
        self.width = width
        self.is_mask = is_mask
        self.count = heads * width
        self.lanes = simd.lanes_for(self.count, element_type.bitwidth)
        self.registers = -(-self.count // self.lanes)
        super().__init__(f"{'mask' if is_mask else 'vector'}({element_type}, {heads}, {width})")


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        element = ir.IntType(1) if kind.is_mask else manager.lookup(kind.element_type).get_value_type()
        super().__init__(manager, kind, ir.ArrayType(ir.VectorType(element, kind.lanes), kind.registers))


def _registers(
    context: Any, builder: ir.IRBuilder, value: ir.Value, kind: Any, shape: Vector
) -> simd.Registers:
    """The registers of `value`, broadcast to `shape`."""
    if isinstance(kind, Vector):
        registers = cgutils.unpack_tuple(builder, value, kind.registers)
        if kind.count == shape.count:
            return registers
        if kind.count > 1:
            return simd.pick(builder, registers, [i // shape.width for i in range(shape.count)], shape.lanes)
        # As a plain scalar, LLVM can broadcast it straight from memory.
        scalar = builder.extract_element(registers[0], simd.I32(0))
    else:
        scalar = context.cast(builder, value, kind, shape.element_type)
    return [simd.splat(builder, scalar, shape.lanes)] * shape.registers


def _lanewise(
    function: Callable[..., Any], arity: int, emit: Callable[..., ir.Value], is_mask: bool = False
) -> None:
    """Define `function` on vectors as `emit(builder, *registers)`."""

    def result(*kinds: Any) -> Vector | None:
        vectors = [kind for kind in kinds if isinstance(kind, Vector)]
        if not vectors:
            return None
        widest = max(vectors, key=lambda kind: kind.count)
        return Vector(widest.element_type, widest.heads, widest.width, is_mask)

    typers = {1: lambda a: result(a), 2: lambda a, b: result(a, b), 3: lambda a, b, c: result(a, b, c)}
    type_callable(function)(lambda context: typers[arity])

    def lower(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        operands = [
            _registers(context, builder, *pair, sig.return_type) for pair in zip(args, sig.args, strict=True)
        ]
        return cgutils.pack_array(builder, [emit(builder, *parts) for parts in zip(*operands, strict=True)])

    for first in range(arity):  # the position of the first vector
        lower_builtin(function, *[types.Number] * first, Vector, *[types.Any] * (arity - first - 1))(lower)


def fma(a: Any, b: Any, c: Any) -> Any:
    """a * b + c."""


def where(mask: Any, a: Any, b: Any) -> Any:
    """a where the mask holds, else b."""


def exp(x: Any) -> Any:
    """e to the power x. Results near underflow become 0."""


_lanewise(operator.add, 2, ir.IRBuilder.fadd)
_lanewise(operator.sub, 2, ir.IRBuilder.fsub)
_lanewise(operator.mul, 2, ir.IRBuilder.fmul)
_lanewise(operator.truediv, 2, ir.IRBuilder.fdiv)
_lanewise(operator.neg, 1, ir.IRBuilder.fneg)
_lanewise(operator.gt, 2, lambda builder, a, b: builder.fcmp_ordered(">", a, b), is_mask=True)
_lanewise(operator.eq, 2, lambda builder, a, b: builder.fcmp_ordered("==", a, b), is_mask=True)
_lanewise(operator.ne, 2, lambda builder, a, b: builder.fcmp_unordered("!=", a, b), is_mask=True)
_lanewise(fma, 3, simd.fma)
_lanewise(where, 3, ir.IRBuilder.select)
_lanewise(exp, 1, simd.exp)


def _place(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> tuple[ir.Value, ir.Type]:
    """The address and element type of (pointer, offset, ...)."""
    offset = context.cast(builder, args[1], sig.args[1], types.int64)
    return builder.gep(args[0], [offset]), context.get_data_type(sig.args[0].dtype)


@intrinsic(prefer_literal=True)
def zeros(typing: Any, pointer: Any, heads: Any, width: Any) -> Any:
    """A block of zeros in the dtype in which `pointer`'s elements are summed."""
    element_type = types.float64 if pointer.dtype == types.float64 else types.float32
    kind = Vector(element_type, heads.literal_value, width.literal_value)
    return signature(kind, pointer, heads, width), lambda context, *_: context.get_constant_null(kind)


def _emit_load(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
    like = sig.return_type
    return cgutils.pack_array(
        builder, simd.load(builder, *_place(context, builder, sig, args), like.count, like.lanes)
    )


@intrinsic
def load(typing: Any, pointer: Any, offset: Any, like: Vector) -> Any:
    """A block shaped as `like`, from `pointer[offset]` on."""
    return signature(like, pointer, offset, like), _emit_load


@intrinsic
def load_or(typing: Any, pointer: Any, offset: Any, like: Vector, default: Vector) -> Any:
    """`load`, or with None for a pointer, `default`."""
    if pointer == types.none:
        return signature(default, pointer, offset, like, default), lambda context, builder, sig, args: args[3]
    return signature(like, pointer, offset, like, default), _emit_load


@intrinsic
def load_per_head(typing: Any, pointer: Any, offset: Any, like: Vector) -> Any:
    """A block shaped as `like`, with one number from `pointer[offset]` on throughout each head."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        address, element = _place(context, builder, sig, args)
        if like.width % like.lanes == 0 or like.heads == 1:  # a broadcast from memory needs no shuffle
            heads = (k * like.lanes // like.width for k in range(like.registers))
            numbers = (builder.load(builder.gep(address, [simd.I32(head)])) for head in heads)
            return cgutils.pack_array(builder, [simd.splat(builder, x, like.lanes) for x in numbers])
        lanes = simd.lanes_for(like.heads, like.element_type.bitwidth)
        loaded = simd.load(builder, address, element, like.heads, lanes)
        if like.width == 1:
            return cgutils.pack_array(builder, loaded)
        places = [i // like.width for i in range(like.count)]
        return cgutils.pack_array(builder, simd.pick(builder, loaded, places, like.lanes))

    return signature(like, pointer, offset, like), emit


@intrinsic
def store(typing: Any, pointer: Any, offset: Any, block: Vector) -> Any:
    """Write `block` from `pointer[offset]` on."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
        registers = _registers(context, builder, args[2], block, block)
        simd.store(builder, *_place(context, builder, sig, args), block.count, registers)

    return signature(types.void, pointer, offset, block), emit


@intrinsic
def prefetch(typing: Any, pointer: Any, offset: Any, like: Vector) -> Any:
    """Start fetching what `load` with the same arguments reads. With None for a pointer, do nothing."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
        if pointer != types.none:
            size = like.count * pointer.dtype.bitwidth // 8
            simd.prefetch(builder, _place(context, builder, sig, args)[0], size)

    return signature(types.void, pointer, offset, like), emit


@intrinsic
def head_sums(typing: Any, block: Vector) -> Any:
    """Sum over the width: [heads, 1]."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        registers = _registers(context, builder, args[0], block, block)
        sums = simd.head_sums(builder, registers, block.heads, block.width, block.element_type.bitwidth)
        return cgutils.pack_array(builder, sums)

    return signature(Vector(block.element_type, block.heads, 1), block), emit


@intrinsic
def repeated(typing: Any, block: Vector, like: Vector) -> Any:
    """A block shaped as `like`, each row of which begins with the numbers of `block` and ends in zeros."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        wanted = [i if i < block.count else None for i in range(like.width)] * like.heads
        registers = _registers(context, builder, args[0], block, block)
        return cgutils.pack_array(builder, simd.pick(builder, registers, wanted, like.lanes))

    return signature(like, block, like), emit


@intrinsic(prefer_literal=True)
def on_stack(typing: Any, like: Vector, count: Any) -> Any:
    """A pointer to `count` zeros of `like`'s dtype, which last until the kernel returns. Call it outside loops."""
    kind = types.CPointer(like.element_type)

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        memory = builder.alloca(ir.ArrayType(context.get_value_type(like.element_type), count.literal_value))
        memory.align = 64
        cgutils.memset(
            builder, memory, ir.IntType(64)(count.literal_value * like.element_type.bitwidth // 8), 0
        )
        return builder.bitcast(memory, context.get_value_type(kind))

    return signature(kind, like, count), emit


@intrinsic
def mask_bits(typing: Any, mask: Vector) -> Any:
    """A mask of 64 lanes as the bits of an int64, the first lane lowest."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        word = ir.IntType(64)
        bits = word(0)
        for number, register in enumerate(cgutils.unpack_tuple(builder, args[0], mask.registers)):
            part = builder.zext(builder.bitcast(register, ir.IntType(mask.lanes)), word)
            bits = builder.or_(bits, builder.shl(part, word(number * mask.lanes)))
        return bits

    return signature(types.int64, mask), emit


@intrinsic
def count_bits(typing: Any, word: Any) -> Any:
    """The number of bits that are set."""
    return signature(types.int64, types.int64), lambda context, builder, sig, args: builder.ctpop(args[0])


@intrinsic
def dropout_keep_mask(typing: Any, seed: Any, entry: Any, head: Any, threshold: Any, like: Vector) -> Any:
    """Which heads of `entry`, from `head` on, dropout keeps."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        return cgutils.pack_array(
            builder,
            simd.dropout_keep_mask(builder, args[0], args[1], args[2], args[3], like.count, like.lanes),
        )

    return signature(Vector(like.element_type, like.heads, like.width, True), *[types.int64] * 4, like), emit


@intrinsic
def entry_at(typing: Any, order: Any, position: Any) -> Any:
    """The entry at a CSR position: `order[position]`, or with no order the position itself."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        if order == types.none:
            return args[1]
        return builder.sext(builder.load(builder.gep(args[0], [args[1]])), args[1].type)

    return signature(types.int64, order, types.int64), emit


@intrinsic
def no_unroll(typing: Any) -> Any:
    """Keep LLVM from unrolling the enclosing loop. On short rows each extra branch is one more misprediction."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
        nothing = ir.InlineAsm(ir.FunctionType(ir.VoidType(), []), "", "", side_effect=True)
        builder.call(nothing, [], attrs=["convergent", "nounwind"])

    return signature(types.void), emit
