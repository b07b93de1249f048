"""The elementwise operations: the derivative of each, and how it is computed from a few primitives."""

import math
from collections.abc import Callable

from sparsegnn.formula.expression import Expr, Operand, apply

# What a code generator implements. `exp` and `log` must be right on the whole real line, and for NaN.
_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "lt", "le", "eq", "ne", "where")
PRIMITIVES = frozenset([*_ARITHMETIC, "exp", "log", "sqrt", "floor", "erf", "sin", "cos"])
# Operations that cost several times an addition.
COSTLY = frozenset(["exp", "log", "sqrt", "erf", "sin", "cos", "sigmoid", "tanh", "expm1", "log1p", "pow"])


def where(condition: Expr, a: Operand, b: Operand) -> Expr:
    """a where the condition is not 0, else b."""
    return apply("where", condition, a, b)


def less(a: Operand, b: Operand) -> Expr:
    """a < b."""
    return apply("lt", a, b)


def equal(a: Operand, b: Operand) -> Expr:
    """a == b."""
    return apply("eq", a, b)


def sign(x: Expr) -> Expr:
    """-1, 0 or 1."""
    return less(0, x) - less(x, 0)


def _share_of_maximum(grad: Expr, own: Expr, other: Expr) -> Expr:
    return where(less(own, other), 0, where(equal(own, other), grad * 0.5, grad))


def _power_gradients(grad: Expr, out: Expr, x: Expr, y: Expr) -> tuple[Expr, Expr]:
    d_x = where(equal(y, 0), 0, grad * y * apply("pow", x, y - 1))
    return d_x, where(equal(x, 0) * apply("le", 0, y), 0, grad * out * apply("log", x))


# From (gradient of the result, result, *arguments) to each argument's gradient, or None for zero.
# Operations that are absent have no derivative. At kinks these agree with torch.
DERIVATIVES: dict[str, Callable[..., tuple[Expr | None, ...]]] = {
    "add": lambda g, out, a, b: (g, g),
    "sub": lambda g, out, a, b: (g, -g),
    "mul": lambda g, out, a, b: (g * b, g * a),
    "div": lambda g, out, a, b: (g / b, -(g / b) * out),
    "neg": lambda g, out, x: (-g,),
    "where": lambda g, out, condition, a, b: (None, where(condition, g, 0), where(condition, 0, g)),
    "exp": lambda g, out, x: (g * out,),
    "expm1": lambda g, out, x: (g * (out + 1),),
    "log": lambda g, out, x: (g / x,),
    "log1p": lambda g, out, x: (g / (x + 1),),
    "sqrt": lambda g, out, x: (g / (out * 2),),
    "erf": lambda g, out, x: (g * apply("exp", -(x * x)) * (2 / math.sqrt(math.pi)),),
    "sin": lambda g, out, x: (g * apply("cos", x),),
    "cos": lambda g, out, x: (-(g * apply("sin", x)),),
    "abs": lambda g, out, x: (g * sign(x),),
    "relu": lambda g, out, x: (apply("relu_gradient", g, x),),
    "relu_gradient": lambda g, out, inner, x: (apply("relu_gradient", g, x), None),
    "sigmoid": lambda g, out, x: (g * (out * (1 - out)),),
    "tanh": lambda g, out, x: (g * (1 - out * out),),
    "maximum": lambda g, out, a, b: (_share_of_maximum(g, a, b), _share_of_maximum(g, b, a)),
    "minimum": lambda g, out, a, b: (_share_of_maximum(g, b, a), _share_of_maximum(g, a, b)),
    "pow": _power_gradients,
}


def _abs(x: Expr) -> Expr:
    return where(less(x, 0), -x, x)


def _expm1(x: Expr, double: bool) -> Expr:
    """Near 0, where exp(x) - 1 would cancel, it is a Taylor series."""
    series: Operand = 1 / math.factorial(12 if double else 6)
    for power in reversed(range(1, 12 if double else 6)):
        series = x * series + 1 / math.factorial(power)
    return where(less(_abs(x), 0.25), x * series, apply("exp", x) - 1)


def _tanh(x: Expr, double: bool) -> Expr:
    falling = _expm1(_abs(x) * -2, double)
    magnitude = -falling / (falling + 2)
    return where(less(x, 0), -magnitude, magnitude)


def _log1p(x: Expr) -> Expr:
    """The second term restores what rounding took from 1 + x."""
    rounded = x + 1
    is_small = less(_abs(x), 0.5)
    return apply("log", rounded) + where(is_small, (x - (rounded - 1)) / rounded, 0)


def _power(x: Expr, y: Expr) -> Expr:
    magnitude = where(equal(y, 0) + equal(_abs(x), 1), 1, apply("exp", y * apply("log", _abs(x))))
    is_even = equal(apply("floor", y * 0.5) * 2, y)
    not_a_number = apply("sqrt", x)
    of_negative = where(equal(apply("floor", y), y), where(is_even, magnitude, -magnitude), not_a_number)
    return where(less(x, 0), of_negative, magnitude)


def in_primitives(node: Expr, double: bool) -> Expr:
    """An elementwise `node` in terms of `PRIMITIVES`, accurate to float64 if `double`. Others stay as they are."""
    match node.op, node.args:
        case "detach", (x,):
            return x
        case "abs", (x,):
            return _abs(x)
        case "relu", (x,):
            return where(less(x, 0), 0, x)
        case "relu_gradient", (grad, x):
            return where(apply("le", x, 0), 0, grad)
        case "sigmoid", (x,):
            return 1 / (apply("exp", -x) + 1)
        case "expm1", (x,):
            return _expm1(x, double)
        case "tanh", (x,):
            return _tanh(x, double)
        case "log1p", (x,):
            return _log1p(x)
        case "maximum", (a, b):
            return where(less(a, b), b, where(apply("ne", b, b), b, a))
        case "minimum", (a, b):
            return where(less(b, a), b, where(apply("ne", b, b), b, a))
        case "pow", (x, y):
            return _power(x, y)
    return node
