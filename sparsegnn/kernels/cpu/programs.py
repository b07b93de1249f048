"""The primitives of `Backend` that the CPU leaves to its code generator, as programs.

`shape` is that of a row of features: (F,) or (H, F). Operands are numbered as in the backend's methods.
"""

from functools import cache

from sparsegnn.formula import EDGE, SHARED, Expr, Output, Program
from sparsegnn.formula import expression as e
from sparsegnn.formula.elementwise import less, where

_ROWS, _COLUMNS = 0, 1


def _per_head(slot: int, shape: e.Shape) -> Expr:
    return e.operand(slot, EDGE, (*shape[:-1], 1))


def _head_sums(x: Expr) -> Program:
    sums = e.over_features("sum", x, [len(x.shape) - 1])
    return Program([Output(e.reshape(sums, x.shape[:-1]), EDGE)])


def _gate(shape: e.Shape, has_values: bool, flipped: bool) -> Expr:
    """Of the operands 2 to 4: `gate_values`, `own` and `other`."""
    own, other = e.operand(3, _ROWS, shape), e.operand(4, _COLUMNS, shape)
    if has_values:
        own, other = (_per_head(2, shape) * own, other) if flipped else (own, _per_head(2, shape) * other)
    return e.apply("eq", own, other)


@cache
def extremum(shape: e.Shape, has_values: bool, largest: bool) -> Program:
    """Of `values` and `x`."""
    x = e.operand(1, _COLUMNS, shape)
    return Program([Output(_per_head(0, shape) * x if has_values else x, _ROWS, "max" if largest else "min")])


@cache
def gated_spmm(
    shape: e.Shape, has_values: bool, has_x: bool, has_gate_values: bool, flipped: bool
) -> Program:
    """Of `values`, `x` and the gate."""
    term = _gate(shape, has_gate_values, flipped)
    term = term * e.operand(1, _COLUMNS, shape) if has_x else term
    return Program([Output(term * _per_head(0, shape) if has_values else term, _ROWS)])


@cache
def gated_sddmm(shape: e.Shape, has_gate_values: bool, flipped: bool) -> Program:
    """Of `a`, `b` and the gate."""
    term = _gate(shape, has_gate_values, flipped) * e.operand(1, _COLUMNS, shape)
    return _head_sums(e.operand(0, _ROWS, shape) * term)


def _gatv2_sums_and_slopes(shape: e.Shape) -> tuple[Expr, Expr]:
    sums = e.operand(0, _ROWS, shape) + e.operand(1, _COLUMNS, shape)
    return sums, where(less(0, sums), 1, e.scalar(0))


@cache
def gatv2_scores(shape: e.Shape) -> Program:
    """Of `a`, `b` and `att`, with the slope as its scalar."""
    sums, slopes = _gatv2_sums_and_slopes(shape)
    return _head_sums(sums * slopes * e.operand(2, SHARED, shape))


@cache
def gatv2_slopes(shape: e.Shape) -> Program:
    """Of `a`, `b` and `grad`, with the slope as its scalar."""
    return Program([Output(_per_head(2, shape) * _gatv2_sums_and_slopes(shape)[1], _ROWS)])
