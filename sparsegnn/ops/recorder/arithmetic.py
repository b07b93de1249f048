"""Rules for elementwise operations. Their parameters are named as torch names them."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from sparsegnn.formula import EDGE, Expr
from sparsegnn.formula import expression as e
from sparsegnn.formula.elementwise import less, sign, where
from sparsegnn.formula.expression import apply
from sparsegnn.kernels.dropout import rescale
from sparsegnn.ops.attention import draw_seed
from sparsegnn.ops.checks import FLOATS
from sparsegnn.ops.recorder.rules import (
    as_edges,
    dtype_of,
    expr_of,
    pointwise,
    promoted,
    require,
    rule,
    value_of,
)
from sparsegnn.ops.recorder.stand_in import StandIn, Value
from sparsegnn.ops.recorder.tape import Tape

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _unary(build: Callable[[Expr], Expr], *names: str, **options: bool) -> None:
    rule(*names, **options)(lambda tape, input, inplace=False: pointwise(tape, build, input))


def _binary(build: Callable[[Expr, Expr], Expr], *names: str, dtype: torch.dtype | None = None) -> None:
    rule(*names)(lambda tape, input, other: pointwise(tape, build, input, other, dtype=dtype))


# Arithmetic


def _arithmetic(tape: Tape, build: Callable[[Expr, Expr], Expr], a: Any, b: Any) -> Value:
    """On two real tensors it starts a formula if broadcasting makes a row for each edge wider."""
    if type(a) is StandIn or type(b) is StandIn:
        return pointwise(tape, build, a, b)
    require(isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and a.shape != b.shape)
    shape = e.broadcast_shape(tuple(a.shape), tuple(b.shape))
    require(shape[0] == tape.sides.edges and math.prod(shape) > max(a.numel(), b.numel()))
    behind = len(shape) - 1
    return Value(
        build(expr_of(tape, a, EDGE, behind), expr_of(tape, b, EDGE, behind)), EDGE, behind, promoted([a, b])
    )


def _scaled(tape: Tape, build: Callable[[Expr, Expr], Expr], a: Any, b: Any, alpha: float) -> Value:
    if alpha == 1:
        return _arithmetic(tape, build, a, b)
    return pointwise(tape, lambda a, b, alpha: build(a, b * alpha), a, b, alpha)


@rule("add", "__add__", "__radd__", starts=True)
def _add(tape: Tape, input: Any, other: Any, *, alpha: float = 1) -> Value:
    return _scaled(tape, operator.add, input, other, alpha)


@rule("sub", "subtract", "__sub__", starts=True)
def _sub(tape: Tape, input: Any, other: Any, *, alpha: float = 1) -> Value:
    return _scaled(tape, operator.sub, input, other, alpha)


@rule("mul", "multiply", "__mul__", "__rmul__", starts=True)
def _mul(tape: Tape, input: Any, other: Any) -> Value:
    return _arithmetic(tape, operator.mul, input, other)


@rule("div", "divide", "true_divide", "__truediv__", "__div__", starts=True)
def _div(tape: Tape, input: Any, other: Any, *, rounding_mode: str | None = None) -> Value:
    require(rounding_mode is None)
    return _arithmetic(tape, operator.truediv, input, other)


_POWERS: dict[float, Callable[[Expr], Expr]] = {
    1: lambda x: x * 1,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    0.5: lambda x: apply("sqrt", x),
    -0.5: lambda x: 1 / apply("sqrt", x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@rule("pow", "__pow__", autocasts=True)
def _pow(tape: Tape, input: Any, exponent: Any) -> Value:
    if isinstance(exponent, (int, float)) and exponent in _POWERS:
        return pointwise(tape, _POWERS[exponent], input)
    return pointwise(tape, partial(apply, "pow"), input, exponent)


rule("__rpow__", autocasts=True)(lambda tape, input, base: _pow(tape, base, input))
_binary(lambda a, b: b - a, "rsub", "__rsub__")
_binary(lambda a, b: b / a, "__rtruediv__", "__rdiv__")
_binary(partial(apply, "maximum"), "maximum")
_binary(partial(apply, "minimum"), "minimum")
_unary(operator.neg, "neg", "negative", "__neg__")
_unary(partial(apply, "abs"), "abs", "absolute", "__abs__")
_unary(sign, "sign")
_unary(_POWERS[2], "square", autocasts=True)
_unary(_POWERS[-1], "reciprocal", autocasts=True)
_unary(_POWERS[-0.5], "rsqrt", autocasts=True)
for _name in "exp", "expm1", "log", "log1p":
    _unary(partial(apply, _name), _name, autocasts=True)
for _name in "sqrt", "floor", "erf", "sin", "cos", "tanh", "sigmoid", "relu":
    _unary(partial(apply, _name), _name)


@rule("max")
def _max(tape: Tape, input: Any, other: Any) -> Value:
    require(isinstance(other, torch.Tensor))
    return pointwise(tape, partial(apply, "maximum"), input, other)


@rule("min")
def _min(tape: Tape, input: Any, other: Any) -> Value:
    require(isinstance(other, torch.Tensor))
    return pointwise(tape, partial(apply, "minimum"), input, other)


@rule("lerp", on_nodes=False)
def _lerp(tape: Tape, input: Any, end: Any, weight: Any) -> Value:
    return pointwise(tape, lambda a, b, t: a + t * (b - a), input, end, weight)


@rule("addcmul")
def _addcmul(tape: Tape, input: Any, tensor1: Any, tensor2: Any, *, value: float = 1) -> Value:
    return pointwise(tape, lambda x, a, b, factor: x + a * b * factor, input, tensor1, tensor2, value)


# Comparisons and choices

_binary(less, "lt", "less", "__lt__", dtype=torch.bool)
_binary(lambda a, b: less(b, a), "gt", "greater", "__gt__", dtype=torch.bool)
_binary(partial(apply, "le"), "le", "less_equal", "__le__", dtype=torch.bool)
_binary(lambda a, b: apply("le", b, a), "ge", "greater_equal", "__ge__", dtype=torch.bool)
_binary(partial(apply, "eq"), "eq", "__eq__", dtype=torch.bool)
_binary(partial(apply, "ne"), "ne", "not_equal", "__ne__", dtype=torch.bool)


def _logical(build: Callable[..., Expr], *names: str) -> None:
    def record(tape: Tape, *operands: Any) -> Value:
        require(all(isinstance(x, torch.Tensor) and dtype_of(x) is torch.bool for x in operands))
        return pointwise(tape, build, *operands, dtype=torch.bool)

    rule(*names)(record)


_logical(operator.mul, "logical_and", "bitwise_and", "__and__")
_logical(lambda a, b: less(0, a + b), "logical_or", "bitwise_or", "__or__")
_logical(lambda a: 1 - a, "logical_not", "bitwise_not", "__invert__")


@rule("where")
def _where(tape: Tape, *operands: Any) -> Value:
    """The function takes the condition first, and the method takes it second."""
    a, b, otherwise = operands
    require(not (dtype_of(a) is torch.bool and isinstance(b, torch.Tensor) and dtype_of(b) is torch.bool))
    condition, chosen = (a, b) if dtype_of(a) is torch.bool else (b, a)
    require(dtype_of(condition) is torch.bool)
    tensors = [x for x in (chosen, otherwise) if isinstance(x, torch.Tensor) and x.dim()]
    dtype = promoted([chosen, otherwise]) if tensors else torch.result_type(chosen, otherwise)
    require(dtype in FLOATS)
    return pointwise(tape, where, condition, chosen, otherwise, dtype=dtype)


@rule("masked_fill")
def _masked_fill(tape: Tape, input: Any, mask: Any, value: Any) -> Value:
    require(dtype_of(mask) is torch.bool)
    return pointwise(tape, where, mask, value, input, dtype=promoted([input]))


def _clamped(x: Expr, low: Expr | float, high: Expr | float) -> Expr:
    raised = where(less(x, low), low, x)
    return where(less(high, raised), high, raised)


@rule("clamp", "clip")
def _clamp(tape: Tape, input: Any, min: Any = None, max: Any = None) -> Value:
    if max is None:
        return pointwise(tape, lambda x, low: where(less(x, low), low, x), input, min)
    if min is None:
        return pointwise(tape, lambda x, high: where(less(high, x), high, x), input, max)
    return pointwise(tape, _clamped, input, min, max)


rule("clamp_min")(lambda tape, input, min: _clamp(tape, input, min))
rule("clamp_max")(lambda tape, input, max: _clamp(tape, input, None, max))

# Activations. The branch that `where` leaves out stays finite, so that its gradient is 0 and not NaN.


def _softplus(x: Expr, beta: Expr | float = 1, threshold: Expr | float = 20) -> Expr:
    is_linear = less(threshold, x * beta)
    return where(is_linear, x, apply("log1p", apply("exp", where(is_linear, 0, x * beta))) / beta)


def _elu(x: Expr, alpha: Expr | float) -> Expr:
    is_linear = less(0, x)
    return where(is_linear, x, apply("expm1", where(is_linear, 0, x)) * alpha)


def _leaky(x: Expr, slope: Expr) -> Expr:
    return where(less(0, x), x, x * slope)


def _hardtanh(x: Expr, low: Expr | float, high: Expr | float) -> Expr:
    """Unlike `clamp`, it has no gradient at its bounds."""
    return where(apply("le", x, low), low, where(apply("le", high, x), high, x))


def _log_sigmoid(x: Expr) -> Expr:
    is_negative = less(x, 0)
    return where(is_negative, x, 0) - apply("log1p", apply("exp", where(is_negative, x, -x)))


_unary(lambda x: x * apply("sigmoid", x), "silu", on_nodes=False)
_unary(lambda x: x * apply("tanh", _softplus(x)), "mish", on_nodes=False)
_unary(lambda x: _elu(x, _SELU_ALPHA) * _SELU_SCALE, "selu", on_nodes=False)
_unary(lambda x: x / (apply("abs", x) + 1), "softsign", on_nodes=False)
_unary(lambda x: _hardtanh(x, 0, 6), "relu6", on_nodes=False)
_unary(_log_sigmoid, "logsigmoid", on_nodes=False)


@rule("softplus", on_nodes=False, autocasts=True)
def _record_softplus(tape: Tape, input: Any, beta: float = 1, threshold: float = 20) -> Value:
    return pointwise(tape, _softplus, input, beta, threshold)


@rule("elu", on_nodes=False)
def _record_elu(tape: Tape, input: Any, alpha: float = 1, inplace: bool = False) -> Value:
    return pointwise(tape, _elu, input, alpha)


@rule("leaky_relu", on_nodes=False)
def _leaky_relu(tape: Tape, input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Value:
    return pointwise(tape, _leaky, input, negative_slope)


@rule("prelu", on_nodes=False, autocasts=True)
def _prelu(tape: Tape, input: Any, weight: torch.Tensor) -> Value:
    value = value_of(tape, input)
    require(weight.numel() == 1 or value.axis != 1)
    slopes = weight.view(()) if weight.numel() == 1 else weight.view(-1, *[1] * (len(value.expr.shape) - 2))
    return pointwise(tape, _leaky, input, slopes)


@rule("hardtanh", on_nodes=False)
def _record_hardtanh(
    tape: Tape, input: Any, min_val: float = -1, max_val: float = 1, inplace: bool = False
) -> Value:
    return pointwise(tape, _hardtanh, input, min_val, max_val)


@rule("gelu", on_nodes=False)
def _gelu(tape: Tape, input: Any, approximate: str = "none") -> Value:
    require(approximate in ("none", "tanh"))

    def build(x: Expr) -> Expr:
        if approximate == "none":
            return x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1)
        return x * 0.5 * (apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)

    return pointwise(tape, build, input)


@rule("dropout", on_nodes=False)
def _dropout(tape: Tape, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    require(isinstance(p, (int, float)) and 0 <= p <= 1)
    value = as_edges(tape, input)
    if not training or p == 0:
        return input
    require(value.dtype in FLOATS and not tape.torch_masks)
    keep = tape.operands.keep(draw_seed(p, tape.device), p, value.expr.shape)
    return value._replace(expr=value.expr * (keep * tape.operands.scalar(rescale(p))))


@rule("batch_norm", on_nodes=False)
def _batch_norm(
    tape: Tape,
    input: Any,
    running_mean: Any,
    running_var: Any,
    *,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Value:
    """In evaluation only: in training it reduces across edges."""
    value = value_of(tape, input)
    require(not training and value.axis == 0 and value.behind == 1)
    scale = (running_var + eps).rsqrt() * (1 if weight is None else weight)
    operands = (input, running_mean, scale, 0 if bias is None else bias)
    return pointwise(
        tape, lambda x, mean, scale, bias: (x - mean) * scale + bias, *operands, dtype=value.dtype
    )


# Copies and casts. A formula computes in float32 or float64 throughout, and rounds its result once.


def _cast(tape: Tape, input: Any, dtype: torch.dtype) -> Any:
    if type(input) is not StandIn:  # only the other tensor's dtype was asked for
        return input.to(tape.device, dtype)
    value = value_of(tape, input)
    require(dtype in FLOATS or dtype is value.dtype)
    return input if dtype is value.dtype else value._replace(dtype=dtype)


@rule("to")
def _to(tape: Tape, input: Any, *args: Any, dtype: torch.dtype | None = None, device: Any = None) -> Any:
    require(type(input) is StandIn or type(args[0]) is StandIn)
    for arg in args:
        if isinstance(arg, torch.Tensor):
            device, dtype = arg.device, arg.dtype
        elif isinstance(arg, torch.dtype):
            dtype = arg
        else:
            require(isinstance(arg, (str, torch.device)))
            device = arg
    require(device is None or torch.device(device) == tape.device)
    return _cast(tape, input, dtype or dtype_of(input))


rule("type_as")(lambda tape, input, other: _to(tape, input, other))
for _name, _dtype in zip(("float", "double", "bfloat16", "half"), FLOATS, strict=True):
    rule(_name)(partial(_cast, dtype=_dtype))
rule("clone")(value_of)


@rule("detach", is_view=True)
def _detach(tape: Tape, input: Any) -> Value:
    value = value_of(tape, input)
    return value._replace(expr=apply("detach", value.expr))
