"""LLVM code for the elementwise primitives of a formula, and for one step of a reduction."""

import math
from collections.abc import Callable

import numpy as np
from llvmlite import ir

from sparsegnn.kernels.cpu.simd import functions
from sparsegnn.kernels.cpu.simd.registers import filled, lanewise

Emitter = Callable[..., ir.Value]  # from a builder and registers

_RELATIONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}


def constant(kind: ir.VectorType, number: float) -> ir.Constant:
    """A register of `number`, which is infinite if the type cannot hold it."""
    with np.errstate(over="ignore"):
        return filled(kind, float(np.float32(number)) if kind.element == ir.FloatType() else number)


def truth(builder: ir.IRBuilder, mask: ir.Value, kind: ir.VectorType) -> ir.Value:
    """1 where the mask holds, else 0. LLVM turns it back into the mask for a "where"."""
    return builder.select(mask, filled(kind, 1), filled(kind, 0))


def _comparison(relation: str) -> Emitter:
    compare = ir.IRBuilder.fcmp_unordered if relation == "!=" else ir.IRBuilder.fcmp_ordered
    return lambda builder, a, b: truth(builder, compare(builder, relation, a, b), a.type)


def _where(builder: ir.IRBuilder, condition: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_unordered("!=", condition, filled(a.type, 0)), a, b)


def _intrinsic(name: str) -> Emitter:
    return lambda builder, x: lanewise(builder, name, x)


def _extremum(relation: str) -> Emitter:
    def emit(builder: ir.IRBuilder, best: ir.Value, x: ir.Value) -> ir.Value:
        better = builder.select(builder.fcmp_ordered(relation, x, best), x, best)
        return builder.select(builder.fcmp_unordered("uno", x, x), x, better)

    return emit


PRIMITIVES: dict[str, Emitter] = {
    **{name: getattr(ir.IRBuilder, f"f{name}") for name in ("add", "sub", "mul", "div", "neg")},
    **{name: _comparison(relation) for name, relation in _RELATIONS.items()},
    **{name: _intrinsic(name) for name in ("sqrt", "floor")},
    **{name: getattr(functions, name) for name in ("exp", "log", "erf", "sin", "cos")},
    "where": _where,
}
COMBINE: dict[str, Emitter] = {"sum": ir.IRBuilder.fadd, "max": _extremum(">"), "min": _extremum("<")}
NEUTRAL = {"sum": -0.0, "max": -math.inf, "min": math.inf}  # LLVM drops the addition of -0, but not of 0
