"""The table from torch's functions to their rules, and what all rules share."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from sparsegnn.formula import EDGE, SHARED, Expr
from sparsegnn.formula import expression as e
from sparsegnn.ops.checks import FLOATS, PLAIN_TYPES
from sparsegnn.ops.recorder.stand_in import StandIn, Value
from sparsegnn.ops.recorder.tape import Tape

Function = TypeVar("Function", bound=Callable[..., Any])

_CONSTANTS = (0, 1, -1, 2, 0.5, math.inf, -math.inf)  # other numbers may change without another kernel
_NAMESPACES = (Tensor, torch, torch.nn.functional, torch.special, torch.linalg)


class Unknown(Exception):
    """A rule does not cover these arguments, so torch has to run the call."""


class Rule(NamedTuple):
    """`record(tape, *args, **kwargs)` returns a `Value`, a list of them, or the call's finished result."""

    record: Callable[..., Any]
    in_place: bool = False
    is_view: bool = False  # whether the result may share the first argument's memory
    on_nodes: bool = True  # whether it is as cheap as torch's own operation, where there is nothing to fuse
    starts: bool = False  # whether it may apply to real tensors alone
    autocasts: bool = False  # whether autocast may change the result's dtype on some device


RULES: dict[Any, Rule] = {}


def rule(*names: str, **options: bool) -> Callable[[Function], Function]:
    """Make the function the rule for torch's functions and methods with these names, in place ones included."""

    def register(record: Function) -> Function:
        for name in names:
            in_place = f"__i{name[2:]}" if name.startswith("__") else f"{name}_"
            for namespace in _NAMESPACES:
                if callable(func := getattr(namespace, name, None)):
                    RULES[func] = Rule(record, **options)
                if callable(func := getattr(namespace, in_place, None)) and not options.get("is_view"):
                    RULES[func] = Rule(record, in_place=True, **options)
        return record

    return register


def require(condition: object) -> None:
    """Leave the call to torch unless `condition` holds."""
    if not condition:
        raise Unknown


def value_of(tape: Tape, x: Any) -> Value:
    """The formula that x, which must be one of this tape's stand-ins, holds."""
    if type(x) is not StandIn or x.tape is not tape or x.value is None or x.memory is not None:
        raise Unknown
    return x.value


def as_edges(tape: Tape, x: Any) -> Value:
    """The value of a stand-in, or of a real tensor whose first dimension is as long as the edges are many."""
    if type(x) is StandIn:
        return value_of(tape, x)
    require(tape.accepts(x) and x.dim() and x.shape[0] == tape.sides.edges)
    return Value(expr_of(tape, x, EDGE, x.dim() - 1), EDGE, x.dim() - 1, x.dtype)


def first_value(tape: Tape, operands: Sequence[Any]) -> Value:
    """The value of the first stand-in, with which the other operands have to line up."""
    for x in operands:
        if type(x) is StandIn:
            return value_of(tape, x)
    raise Unknown


def expr_of(tape: Tape, x: Any, side: int, behind: int) -> Expr:
    """A stand-in, a tensor or a number, as it broadcasts against a value whose rows are `side` and `behind`."""
    if type(x) is StandIn:
        value = value_of(tape, x)
        if value.side != side or value.behind != behind:
            raise Unknown
        return value.expr
    if isinstance(x, (int, float)):
        return e.constant(x) if x in _CONSTANTS else tape.operands.scalar(x)
    require(type(x) in PLAIN_TYPES and x.layout is torch.strided and x.numel() and not x.is_complex())
    shape = tuple(x.shape)
    require(not shape or x.device == tape.device)
    axis = len(shape) - 1 - behind
    if axis >= 0 and shape[axis] != 1:
        require(shape[axis] == tape.sides.size(side))
        shape = e.resized(shape, axis, 1)
    if 0 in x.stride() and not (x.is_leaf and x.requires_grad):  # an expanded tensor must not be copied out
        x = x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]
    if axis < 0 or x.shape[axis] == 1:
        return e.expand(tape.operands.read(x, SHARED), shape)
    return e.expand(tape.operands.read(x, side, axis), shape)


def shared_expr(tape: Tape, x: Any) -> Expr:
    """A real tensor, such as a weight, that is the same for all edges."""
    require(tape.accepts(x))
    return tape.operands.read(x, SHARED)


def hollow(x: Any) -> Any:
    """For a call that reads only the shape, the dtype and the device of a stand-in."""
    return torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape) if type(x) is StandIn else x


def dtype_of(x: Tensor) -> torch.dtype:
    """x.dtype, without the cost of asking a stand-in."""
    return x.value.dtype if type(x) is StandIn and x.value is not None else x.dtype


def promoted(operands: Sequence[Any]) -> torch.dtype:
    """The dtype of torch's arithmetic on `operands`, which must be a floating one."""
    dtype: Any = None
    for x in operands:
        if type(x) is StandIn or (isinstance(x, Tensor) and x.dim()):
            its = dtype_of(x)
            dtype = its if dtype is None or dtype is its else torch.promote_types(dtype, its)
    if dtype in FLOATS:
        return dtype
    require(dtype is not None and not dtype.is_floating_point)
    # Then tensors without dimensions count, and after them Python's floats.
    floating = [x.dtype for x in operands if isinstance(x, Tensor) and dtype_of(x).is_floating_point]
    require(floating or any(isinstance(x, float) for x in operands))
    return reduce(torch.promote_types, floating) if floating else torch.get_default_dtype()


def pointwise(
    tape: Tape, build: Callable[..., Expr], *operands: Any, dtype: torch.dtype | None = None
) -> Value:
    """`build` on the expressions of `operands`, which broadcast against each other."""
    _, side, behind, _ = first_value(tape, operands)
    expr = build(*[expr_of(tape, x, side, behind) for x in operands])
    return Value(expr, side, behind, dtype or promoted(operands))


def feature_dims(value: Value, dim: int | Sequence[int] | None) -> list[int]:
    """`dim` as dimensions from 0, of which none may be the rows'."""
    rank = len(value.expr.shape)
    dims = [dim] if isinstance(dim, int) else list(dim or ())
    require(dims and all(-rank <= d < rank and d % rank != value.axis for d in dims))
    return [d % rank for d in dims]


def with_expr(value: Value, expr: Expr, axis: int) -> Value:
    """`value` with another expression, whose rows are in dimension `axis`."""
    return Value(expr, value.side, len(expr.shape) - 1 - axis, value.dtype)


def without_dims(value: Value, expr: Expr, dims: Sequence[int]) -> Value:
    """`value` with `expr`, less its `dims` of size 1."""
    shape = tuple(size for dim, size in enumerate(expr.shape) if dim not in dims)
    return with_expr(value, e.reshape(expr, shape), value.axis - sum(dim < value.axis for dim in dims))
