"""Rules for operations across one edge's features: sums, norms and matrix products."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from sparsegnn.formula import Expr
from sparsegnn.formula import expression as e
from sparsegnn.formula.elementwise import equal, less, where
from sparsegnn.formula.expression import apply
from sparsegnn.ops.checks import FLOATS
from sparsegnn.ops.recorder.rules import (
    as_edges,
    dtype_of,
    expr_of,
    feature_dims,
    first_value,
    pointwise,
    require,
    rule,
    shared_expr,
    value_of,
    with_expr,
    without_dims,
)
from sparsegnn.ops.recorder.stand_in import StandIn, Value
from sparsegnn.ops.recorder.tape import Tape

Dims = int | Sequence[int] | None


def _floating(tape: Tape, x: Any) -> Value:
    value = value_of(tape, x)
    require(value.dtype in FLOATS)
    return value


def _reduced(value: Value, expr: Expr, dims: Sequence[int], keepdim: bool) -> Value:
    return value._replace(expr=expr) if keepdim else without_dims(value, expr, dims)


def _mean(x: Expr, dims: Sequence[int]) -> Expr:
    return e.over_features("sum", x, dims) / math.prod(x.shape[dim] for dim in dims)


def _norm(x: Expr, p: Any, dims: Sequence[int]) -> Expr:
    """As in torch, the 2-norm's gradient at 0 is 0."""
    require(p in (1, 2, "fro", None))
    if p == 1:
        return e.over_features("sum", apply("abs", x), dims)
    squares = e.over_features("sum", x * x, dims)
    return where(equal(squares, 0), 0, apply("sqrt", where(equal(squares, 0), 1, squares)))


def _unit(x: Expr, p: Any, dims: Sequence[int], eps: Expr) -> Expr:
    norm = _norm(x, p, dims)
    return x / where(less(norm, eps), eps, norm)


@rule("sum", autocasts=True)
def _sum(tape: Tape, input: Any, dim: Dims = None, keepdim: bool = False) -> Value:
    value = _floating(tape, input)
    dims = feature_dims(value, dim)
    return _reduced(value, e.over_features("sum", value.expr, dims), dims, keepdim)


@rule("mean")
def _record_mean(tape: Tape, input: Any, dim: Dims = None, keepdim: bool = False) -> Value:
    value = _floating(tape, input)
    dims = feature_dims(value, dim)
    return _reduced(value, _mean(value.expr, dims), dims, keepdim)


@rule("norm", "vector_norm", on_nodes=False, autocasts=True)
def _record_norm(
    tape: Tape, input: Any, p: Any = None, dim: Dims = None, keepdim: bool = False, **others: Any
) -> Value:
    value, p = _floating(tape, input), others.pop("ord", p)
    dims = feature_dims(value, dim)
    # Over two dimensions, `linalg.norm` would be a norm of matrices.
    require(all(other is None for other in others.values()) and (len(dims) == 1 or p in (None, "fro")))
    return _reduced(value, _norm(value.expr, p, dims), dims, keepdim)


@rule("normalize", on_nodes=False, autocasts=True)
def _normalize(
    tape: Tape, input: Any, p: Any = 2, dim: Dims = 1, eps: float = 1e-12, out: Any = None
) -> Value:
    require(out is None)
    dims = feature_dims(_floating(tape, input), dim)
    return pointwise(tape, lambda x, eps: _unit(x, p, dims, eps), input, eps)


@rule("cosine_similarity", on_nodes=False, autocasts=True)
def _cosine_similarity(tape: Tape, x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Value:
    require(x1.shape == x2.shape)
    dims = feature_dims(first_value(tape, [x1, x2]), dim)
    terms = pointwise(tape, lambda a, b, eps: _unit(a, 2, dims, eps) * _unit(b, 2, dims, eps), x1, x2, eps)
    return without_dims(terms, e.over_features("sum", terms.expr, dims), dims)


def _shifted(tape: Tape, input: Any, dim: int, dtype: Any) -> tuple[Value, Expr]:
    """The value less its largest feature, and the sum of its exponentials."""
    value = _floating(tape, input)
    require(dtype is None)
    dims = feature_dims(value, dim)
    shifted = value.expr - e.over_features("largest", value.expr, dims)
    return value._replace(expr=shifted), e.over_features("sum", apply("exp", shifted), dims)


@rule("softmax", on_nodes=False, autocasts=True)
def _softmax(tape: Tape, input: Any, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Value:
    shifted, total = _shifted(tape, input, dim, dtype)
    return shifted._replace(expr=apply("exp", shifted.expr) / total)


@rule("log_softmax", on_nodes=False, autocasts=True)
def _log_softmax(tape: Tape, input: Any, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Value:
    shifted, total = _shifted(tape, input, dim, dtype)
    return shifted._replace(expr=shifted.expr - apply("log", total))


@rule("layer_norm", on_nodes=False, autocasts=True)
def _layer_norm(
    tape: Tape, input: Any, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Value:
    value = _floating(tape, input)
    dims = feature_dims(value, range(-len(shape), 0))
    require(value.expr.shape[dims[0] :] == tuple(shape))

    def build(x: Expr, eps: Expr, weight: Expr, bias: Expr) -> Expr:
        centred = x - _mean(x, dims)
        return centred / apply("sqrt", _mean(centred * centred, dims) + eps) * weight + bias

    operands = (input, eps, 1 if weight is None else weight, 0 if bias is None else bias)
    return pointwise(tape, build, *operands, dtype=value.dtype)


# Matrix products


def _product_dtype(tape: Tape, *tensors: Any) -> torch.dtype:
    dtypes = {dtype_of(x) for x in tensors if x is not None}
    require(dtypes.issubset(FLOATS))
    if tape.context.autocast is not None and torch.float64 not in dtypes:
        return tape.context.autocast
    require(len(dtypes) == 1)
    return dtypes.pop()


@rule("linear", on_nodes=False, starts=True)
def _linear(tape: Tape, input: Any, weight: Any, bias: Any = None) -> Value:
    value = as_edges(tape, input)
    require(value.behind and tape.accepts(weight) and weight.shape[1:] == value.expr.shape[-1:])
    require(bias is None or (tape.accepts(bias) and bias.shape == weight.shape[:1]))
    dtype = _product_dtype(tape, input, weight, bias)
    out = e.linear(value.expr, e.transpose(shared_expr(tape, weight)))
    return value._replace(expr=out if bias is None else out + shared_expr(tape, bias), dtype=dtype)


@rule("matmul", "__matmul__", "mm", "bmm", on_nodes=False)
def _matmul(tape: Tape, input: Any, other: Any) -> Value:
    first = first_value(tape, [input, other])._replace(dtype=_product_dtype(tape, input, other))
    if type(other) is not StandIn and other.dim() <= 2:
        require(first.behind and other.shape[:1] == first.expr.shape[-1:])
        weight = shared_expr(tape, other)
        out = e.linear(first.expr, e.reshape(weight, (weight.shape[0], weight.size // weight.shape[0])))
        return (
            first._replace(expr=out) if other.dim() == 2 else without_dims(first, out, [len(out.shape) - 1])
        )
    require(first.behind >= 2 and input.dim() >= 2 and input.shape[-1] == other.shape[-2])
    out = e.matmul(*(expr_of(tape, x, first.side, first.behind) for x in (input, other)))
    return with_expr(first, out, len(out.shape) - 1 - first.behind)
