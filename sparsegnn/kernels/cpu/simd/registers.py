"""LLVM code for a [heads, width] block of numbers that lives in vector registers.

A block is a list of native-size registers, since LLVM turns one long vector of odd length into scalars. Lanes
past the end of the block hold anything; they are never stored or summed.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import llvmlite.binding
import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

from sparsegnn.kernels import dropout

Registers = list[ir.Value]

I32 = ir.IntType(32)
BFLOAT16 = ir.IntType(16)  # LLVM's own bfloat needs library calls on most CPUs
_CACHE_LINE = 64
# They add up to ln(2). The first is short enough for its product with an exponent to be exact.
LN2_PARTS = (0.693359375, -2.121944400546905827679e-4)


def _register_bytes() -> int:
    """Any answer gives correct code: LLVM splits or widens vectors for the real CPU."""
    features = numba.config.CPU_FEATURES
    if features is None:
        try:
            features = llvmlite.binding.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot read them on every system
            features = ""
    enabled = features.split(",")
    return 64 if "+avx512f" in enabled else 32 if "+avx" in enabled else 16


REGISTER_BYTES = _register_bytes()


def lanes_for(count: int, bits: int) -> int:
    """The lanes of each register for `count` numbers.

    Never under 128 bits: LLVM would turn a choice between scalars into a branch.
    """
    return min(REGISTER_BYTES * 8 // bits, max(1 << (count - 1).bit_length(), 128 // bits))


def _ints(numbers: Sequence[int]) -> ir.Constant:
    return ir.Constant(ir.VectorType(I32, len(numbers)), list(numbers))


def filled(kind: ir.VectorType, number: float) -> ir.Constant:
    """A constant with `number` in every lane."""
    return ir.Constant(kind, [number] * kind.count)


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _suffix(kind: ir.VectorType) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


def splat(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    """A register with `scalar` in every lane."""
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), None)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, _ints([0] * lanes))


def converted(builder: ir.IRBuilder, x: ir.Value, element: ir.Type) -> ir.Value:
    """A register of floats as one of `element`."""
    if x.type.element == element:
        return x
    convert = builder.fpext if element == ir.DoubleType() else builder.fptrunc
    return convert(x, ir.VectorType(element, x.type.count))


def lanewise(builder: ir.IRBuilder, name: str, *args: ir.Value) -> ir.Value:
    """LLVM's function `name`, such as "sqrt", of each lane."""
    return _call(builder, f"llvm.{name}.{_suffix(args[0].type)}", args[0].type, *args)


def fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """a * b + c, fused where the CPU can."""
    return lanewise(builder, "fmuladd", a, b, c)


def polynomial(builder: ir.IRBuilder, x: ir.Value, coefficients: Sequence[float]) -> ir.Value:
    """The sum of coefficients[k] * x^k."""
    total = filled(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(builder, total, x, filled(x.type, coefficient))
    return total


def pick(builder: ir.IRBuilder, source: Registers, wanted: Sequence[int | None], lanes: int) -> Registers:
    """New registers of `lanes` lanes that hold source[wanted[i]] at i, and 0 where that is None."""
    size = source[0].type.count
    zero = ir.Constant(source[0].type, None)
    result = []
    for first in range(0, len(wanted), lanes):
        part = list(wanted[first : first + lanes])
        spare = lanes - len(part)
        register = None
        for number in sorted({index // size for index in part if index is not None}):
            here = [index % size if index is not None and index // size == number else size for index in part]
            taken = builder.shuffle_vector(source[number], zero, _ints(here + here[-1:] * spare))
            if register is not None:
                blend = [lane + lanes * (index < size) for lane, index in enumerate(here + [size] * spare)]
                taken = builder.shuffle_vector(register, taken, _ints(blend))
            register = taken
        result.append(register or ir.Constant(ir.VectorType(zero.type.element, lanes), None))
    return result


def head_sums(
    builder: ir.IRBuilder,
    block: Registers,
    heads: int,
    width: int,
    bits: int,
    add: Callable[..., ir.Value] = ir.IRBuilder.fadd,
) -> Registers:
    """Fold the upper part of each head onto its lower part until one number is left.

    A `width` that is no power of two is padded with zeros, which matters to another `add`.
    """
    if block[0].type.count * bits == 256 and width * bits % 256 == 0 and heads * bits % 128 == 0:
        return _sums_of_registers(builder, block, heads, bits, add)
    while width > 1:
        half = 1 << ((width - 1).bit_length() - 1)
        lanes = lanes_for(heads * half, bits)
        places = [(head * width, i) for head in range(heads) for i in range(half)]
        low = pick(builder, block, [base + i for base, i in places], lanes)
        high = pick(
            builder, block, [base + half + i if half + i < width else None for base, i in places], lanes
        )
        block, width = [add(builder, a, b) for a, b in zip(low, high, strict=True)], half
    return block


def _sums_of_registers(
    builder: ir.IRBuilder, block: Registers, heads: int, bits: int, add: Callable[..., ir.Value]
) -> Registers:
    """`head_sums` for heads of whole 256-bit registers, with shuffles that stay within their halves where they can."""
    lanes, part, count = block[0].type.count, 128 // bits, len(block) // heads
    block = [reduce(partial(add, builder), block[k * count : (k + 1) * count]) for k in range(heads)]

    def merged(a: ir.Value, b: ir.Value, places: list[int], step: int) -> ir.Value:
        low, high = (builder.shuffle_vector(a, b, _ints([i + k for i in places])) for k in (0, step))
        return add(builder, low, high)

    evens = [
        start + side + i for start in range(0, lanes, part) for side in (0, lanes) for i in range(0, part, 2)
    ]
    for _ in range(part.bit_length() - 1):  # then each half of a register has one share of `part` heads
        block = [merged(a, b, evens, 1) for a, b in zip(block[::2], block[1::2], strict=True)]
    halves = [*range(part), *range(lanes, lanes + part)][: lanes_for(heads, bits)]
    return [merged(a, b, halves, part) for a, b in zip(block[::2], [*block[1::2], block[-1]], strict=False)]


def _pieces(
    builder: ir.IRBuilder, pointer: ir.Value, element: ir.Type, count: int, lanes: int
) -> list[tuple[ir.Value, ir.Constant | None]]:
    """Each register's address, with a mask if the block ends inside it."""
    pieces = []
    for first in range(0, count, lanes):
        address = builder.bitcast(
            builder.gep(pointer, [I32(first)]), ir.VectorType(element, lanes).as_pointer()
        )
        inside = [int(first + lane < count) for lane in range(lanes)]
        pieces.append(
            (address, None if all(inside) else ir.Constant(ir.VectorType(ir.IntType(1), lanes), inside))
        )
    return pieces


def load(builder: ir.IRBuilder, pointer: ir.Value, element: ir.Type, count: int, lanes: int) -> Registers:
    """`count` numbers from `pointer` on. bfloat16 is widened to float32."""
    kind, words = ir.VectorType(element, lanes), ir.VectorType(I32, lanes)
    block = []
    for address, mask in _pieces(builder, pointer, element, count, lanes):
        if mask is None:
            register = builder.load(address, align=1)
        elif count % lanes == 1:  # a plain load can take its number from a store that is still in flight
            number = builder.load(builder.bitcast(address, element.as_pointer()), align=1)
            register = builder.insert_element(ir.Constant(kind, None), number, I32(0))
        else:
            name = f"llvm.masked.load.{_suffix(kind)}.p0"
            register = _call(builder, name, kind, address, I32(1), mask, ir.Constant(kind, None))
        if element == BFLOAT16:
            bits = builder.shl(builder.zext(register, words), filled(words, 16))
            register = builder.bitcast(bits, ir.VectorType(ir.FloatType(), lanes))
        block.append(register)
    return block


def store(builder: ir.IRBuilder, pointer: ir.Value, element: ir.Type, count: int, block: Registers) -> None:
    """Write the first `count` numbers of `block`, rounded if `element` is bfloat16."""
    lanes = block[0].type.count
    for (address, mask), register in zip(
        _pieces(builder, pointer, element, count, lanes), block, strict=True
    ):
        if element == BFLOAT16:
            register = _to_bfloat16(builder, register)
        if mask is None:
            builder.store(register, address, align=1)
        elif REGISTER_BYTES < 64:
            _store_start(builder, address, register, count % lanes)
        else:
            name = f"llvm.masked.store.{_suffix(register.type)}.p0"
            _call(builder, name, ir.VoidType(), register, address, I32(1), mask)


def _store_start(builder: ir.IRBuilder, address: ir.Value, register: ir.Value, count: int) -> None:
    """Write the first lanes in pieces of 4, 2 and 1. Before AVX-512, a masked store takes dozens of cycles."""
    pointer, first = builder.bitcast(address, register.type.element.as_pointer()), 0
    while first < count:
        size = 1 << ((count - first).bit_length() - 1)
        if size == 1:  # LLVM aborts on some vectors of one lane
            piece = builder.extract_element(register, I32(first))
        else:
            piece = builder.shuffle_vector(register, register, _ints(range(first, first + size)))
        builder.store(
            piece, builder.bitcast(builder.gep(pointer, [I32(first)]), piece.type.as_pointer()), align=1
        )
        first += size


def _to_bfloat16(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Round to the nearest, ties to even."""
    words = ir.VectorType(I32, x.type.count)
    bits = builder.bitcast(x, words)
    odd = builder.and_(builder.lshr(bits, filled(words, 16)), filled(words, 1))
    rounded = builder.lshr(builder.add(builder.add(bits, filled(words, 0x7FFF)), odd), filled(words, 16))
    rounded = builder.select(builder.fcmp_unordered("uno", x, x), filled(words, 0x7FC0), rounded)
    return builder.trunc(rounded, ir.VectorType(BFLOAT16, x.type.count))


def prefetch(builder: ir.IRBuilder, pointer: ir.Value, size: int) -> None:
    """Ask for the cache lines of `size` bytes."""
    start = builder.bitcast(pointer, ir.IntType(8).as_pointer())
    aligned = size % _CACHE_LINE == 0 or _CACHE_LINE % size == 0  # as torch aligns tensors to lines
    offsets = list(range(0, size, _CACHE_LINE))
    if not aligned:
        offsets.append(size - 1)
    for offset in offsets:
        # The three flags: for reading, into every level of the cache, as data.
        address = builder.gep(start, [I32(offset)])
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


def split_exp(builder: ir.IRBuilder, x: ir.Value, factor: float) -> tuple[ir.Value, ir.Value, ir.Value]:
    """exp(x) as 2^n * exp(r) with |r| <= ln(2) / 2: n, a float with n in its low bits, and factor * exp(r)."""
    kind = x.type
    mantissa, degree = (23, 6) if kind.element == ir.FloatType() else (52, 13)
    magic = filled(kind, 1.5 * 2**mantissa)  # adding it leaves round(.) in the low bits
    shifted = fma(builder, x, filled(kind, 1 / math.log(2)), magic)
    n = builder.fsub(shifted, magic)
    r = fma(builder, n, filled(kind, -LN2_PARTS[0]), x)
    r = fma(builder, n, filled(kind, -LN2_PARTS[1]), r)
    return n, shifted, polynomial(builder, r, [factor / math.factorial(power) for power in range(degree + 1)])


def scalef(builder: ir.IRBuilder, x: ir.Value, n: ir.Value) -> ir.Value | None:
    """x * 2^n in one instruction, or None if the CPU has none."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    if not {"+avx512f", "+avx512vl"}.issubset(features.split(",")):
        return None
    letter, bits = ("s", 32) if x.type.element == ir.FloatType() else ("d", 64)
    name = f"llvm.x86.avx512.mask.scalef.p{letter}.{bits * x.type.count}"
    every_lane = ir.IntType(max(x.type.count, 8))(-1)
    current_rounding = [I32(4)] if bits * x.type.count == 512 else []
    return _call(builder, name, x.type, x, n, x, every_lane, *current_rounding)


def exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """exp(x). Results near underflow become 0."""
    kind = x.type
    bits, mantissa, floor, ceiling = (
        (32, 23, -80.0, 89.0) if kind.element == ir.FloatType() else (64, 52, -700.0, 710.0)
    )
    words = ir.VectorType(ir.IntType(bits), kind.count)
    # 2 * exp(r) and 2^(n - 1), since 2^n itself overflows before the result does
    _, shifted, series = split_exp(builder, x, 2)
    exponent = builder.shl(builder.bitcast(shifted, words), filled(words, mantissa))
    scale = builder.bitcast(builder.add(exponent, builder.bitcast(filled(kind, 0.5), words)), kind)
    tiny = builder.fcmp_ordered("<", x, filled(kind, floor))
    huge = builder.fcmp_ordered(">", x, filled(kind, ceiling))
    result = builder.select(huge, filled(kind, math.inf), builder.fmul(series, scale))
    return builder.select(tiny, filled(kind, 0.0), result)


def _mix(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    for shift, multiplier in zip((16, 15), dropout.MULTIPLIERS, strict=True):
        x = builder.mul(builder.xor(x, builder.lshr(x, filled(x.type, shift))), filled(x.type, multiplier))
    return builder.xor(x, builder.lshr(x, filled(x.type, 16)))


def dropout_keep_mask(
    builder: ir.IRBuilder,
    seed: ir.Value,
    entry: ir.Value,
    head: ir.Value,
    threshold: ir.Value,
    heads: int,
    lanes: int,
) -> Registers:
    """The mask of `kernels.dropout` for one entry and `heads` heads from `head` on. Arguments are int64."""
    high = builder.lshr(seed, seed.type(32))
    base = builder.add(high, builder.mul(head, head.type(dropout.HEAD_STEP)))
    key = _mix(builder, splat(builder, builder.trunc(builder.xor(entry, seed), I32), lanes))
    key = builder.add(key, splat(builder, builder.trunc(base, I32), lanes))
    least = splat(builder, builder.trunc(threshold, I32), lanes)
    masks = []
    for first in range(0, heads, lanes):
        steps = _ints([(first + lane) * dropout.HEAD_STEP % 2**32 for lane in range(lanes)])
        draws = builder.lshr(_mix(builder, builder.add(key, steps)), filled(key.type, 8))
        masks.append(builder.icmp_unsigned(">=", draws, least))
    return masks
