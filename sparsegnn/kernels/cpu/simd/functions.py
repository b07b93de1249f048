"""LLVM code for exp, log, erf, sin and cos of a register: right to a few ulp for every float32 and float64."""

import math
from functools import cache

import numpy as np
from llvmlite import ir

from sparsegnn.kernels.cpu.simd.registers import (
    LN2_PARTS,
    converted,
    filled,
    fma,
    lanewise,
    polynomial,
    scalef,
    split_exp,
)

# They add up to pi / 2. All but the last have 33 bits, so their products with up to 2^20 are exact.
_HALF_PI_PARTS = (
    1.57079632673412561417,
    6.07710050630396597660e-11,
    2.02226624871116645580e-21,
    8.478427660368899570e-32,
)
_LARGEST_ANGLE = 1.5e6


def _format(x: ir.Value) -> tuple[bool, int, ir.VectorType]:
    """Whether x is float64, the bits of its mantissa, and the integers of its size."""
    double = x.type.element == ir.DoubleType()
    return double, 52 if double else 23, ir.VectorType(ir.IntType(64 if double else 32), x.type.count)


def _where(
    builder: ir.IRBuilder, x: ir.Value, relation: str, bound: float, a: ir.Value, b: ir.Value
) -> ir.Value:
    """a where x stands in `relation` to `bound`, and b elsewhere and for NaN."""
    return builder.select(builder.fcmp_ordered(relation, x, filled(x.type, bound)), a, b)


def _clamp(builder: ir.IRBuilder, x: ir.Value, relation: str, bound: float) -> ir.Value:
    return _where(builder, x, relation, bound, filled(x.type, bound), x)


def exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """e to the power x, with subnormal results."""
    double, mantissa, words = _format(x)
    x = _clamp(builder, _clamp(builder, x, "<", -746 if double else -104), ">", 710 if double else 89)
    n, shifted, result = split_exp(builder, x, 1)
    if (scaled := scalef(builder, result, n)) is not None:
        return scaled
    # 2^n in two factors, since it leaves the normal range before the result does
    n = builder.bitcast(shifted, words)
    half = builder.lshr(n, filled(words, 1))
    one = builder.bitcast(filled(x.type, 1), words)
    for part in (half, builder.sub(n, half)):
        scale = builder.add(builder.shl(part, filled(words, mantissa)), one)
        result = builder.fmul(result, builder.bitcast(scale, x.type))
    return result


def log(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """With x = 2^n * m and m within a factor sqrt(2) of 1, it is n * ln(2) + 2 * atanh((m - 1) / (m + 1))."""
    kind, (double, mantissa, words) = x.type, _format(x)
    is_subnormal = builder.fcmp_ordered("<", x, filled(kind, 2.0 ** (-1022 if double else -126)))
    normal = builder.select(is_subnormal, builder.fmul(x, filled(kind, 2.0**mantissa)), x)
    bits, shift = builder.bitcast(normal, words), filled(words, mantissa)
    exponent = builder.ashr(builder.sub(bits, builder.bitcast(filled(kind, math.sqrt(0.5)), words)), shift)
    m = builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), kind)
    n = builder.sitofp(builder.trunc(exponent, ir.VectorType(ir.IntType(32), kind.count)), kind)
    n = builder.select(is_subnormal, builder.fsub(n, filled(kind, mantissa)), n)

    s = builder.fdiv(builder.fsub(m, filled(kind, 1)), builder.fadd(m, filled(kind, 1)))
    series = polynomial(builder, builder.fmul(s, s), [2 / (2 * k + 1) for k in range(11 if double else 5)])
    result = fma(builder, s, series, builder.fmul(n, filled(kind, LN2_PARTS[1])))
    result = fma(builder, n, filled(kind, LN2_PARTS[0]), result)
    result = _where(builder, x, "<", math.inf, result, x)
    result = _where(builder, x, "<", 0, filled(kind, math.nan), result)
    return _where(builder, x, "==", 0, filled(kind, -math.inf), result)


def sin(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """The sine."""
    return _wave(builder, x, "sin")


def cos(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """The cosine."""
    return _wave(builder, x, "cos")


def _wave(builder: ir.IRBuilder, x: ir.Value, name: str) -> ir.Value:
    """Plus or minus sin(r), where r is the distance to the nearest zero. Huge angles go to the C library."""
    kind, (double, _, words) = x.type, _format(x)
    wide, phase = ir.VectorType(ir.DoubleType(), kind.count), 0.5 if name == "cos" else 0.0
    r, magic = converted(builder, x, wide.element), filled(wide, 1.5 * 2**52)
    shifted = builder.fadd(fma(builder, r, filled(wide, 1 / math.pi), filled(wide, phase)), magic)
    half_turns = builder.fsub(builder.fsub(shifted, magic), filled(wide, phase))
    for part in _HALF_PI_PARTS if double else (_HALF_PI_PARTS[0], sum(_HALF_PI_PARTS[1:])):
        r = fma(builder, half_turns, filled(wide, -2 * part), r)
    r = converted(builder, r, kind.element)
    square = builder.fmul(r, r)
    taylor = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 11 if double else 7)]
    sine = fma(builder, builder.fmul(r, square), polynomial(builder, square, taylor), r)
    count = builder.trunc(builder.bitcast(shifted, ir.VectorType(ir.IntType(64), kind.count)), words)
    sign = builder.shl(count, filled(words, words.element.width - 1))
    usual = builder.bitcast(builder.xor(builder.bitcast(sine, words), sign), kind)

    is_huge = builder.fcmp_ordered(">", lanewise(builder, "fabs", x), filled(kind, _LARGEST_ANGLE))
    flags, before = builder.bitcast(is_huge, ir.IntType(kind.count)), builder.block
    with builder.if_then(builder.icmp_unsigned("!=", flags, flags.type(0)), likely=False):
        mended, inside = builder.select(is_huge, lanewise(builder, name, x), usual), builder.block
    result = builder.phi(kind)
    result.add_incoming(usual, before)
    result.add_incoming(mended, inside)
    return result


def erf(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """A Taylor series below 1, and from there 1 - exp(-x^2) * (a polynomial in 1 / (|x| + 2))."""
    kind, (double, _, _) = x.type, _format(x)
    last = 6 if double else 4  # from here on the result rounds to 1
    size = _clamp(builder, lanewise(builder, "fabs", x), ">", last)
    square = builder.fmul(size, size)
    taylor = [(-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(18 if double else 10)]
    near = builder.fmul(size, polynomial(builder, square, [c * 2 / math.sqrt(math.pi) for c in taylor]))

    offset, scale, coefficients = _erfc_fit(last, 14 if double else 6)
    t = builder.fadd(
        builder.fdiv(filled(kind, scale), builder.fadd(size, filled(kind, 2))), filled(kind, offset)
    )
    rest = builder.fmul(exp(builder, builder.fneg(square)), polynomial(builder, t, coefficients))
    magnitude = _where(builder, size, "<", 1, near, builder.fsub(filled(kind, 1), rest))
    return lanewise(builder, "copysign", magnitude, x)


@cache
def _erfc_fit(last: int, degree: int) -> tuple[float, float, list[float]]:
    """erfc(x) * exp(x^2) from 1 to `last`, as a polynomial in offset + scale / (x + 2): those two, and its terms."""
    scale = 2 / (1 / 3 - 1 / (last + 2))
    offset = 1 - scale / 3
    points = np.polynomial.chebyshev.chebpts1(8 * degree)
    values = [math.erfc(x) * math.exp(x * x) for x in scale / (points - offset) - 2]
    fit = np.polynomial.chebyshev.chebfit(points, values, degree)
    return offset, scale, np.polynomial.chebyshev.cheb2poly(fit).tolist()
