"""Rules for views, `cat` and new tensors. Each applies only if it leaves the rows' dimension whole."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsegnn.formula import expression as e
from sparsegnn.ops.checks import FLOATS
from sparsegnn.ops.recorder.rules import (
    RULES,
    Rule,
    Unknown,
    expr_of,
    feature_dims,
    first_value,
    hollow,
    promoted,
    require,
    rule,
    value_of,
    with_expr,
    without_dims,
)
from sparsegnn.ops.recorder.stand_in import StandIn, Value
from sparsegnn.ops.recorder.tape import Tape


def _sizes(given: Sequence[Any]) -> list[int]:
    """Sizes that were passed one by one, or as one sequence."""
    is_nested = len(given) == 1 and type(given[0]) is not int and isinstance(given[0], Sequence)
    sizes = list(given[0] if is_nested else given)
    require(set(map(type, sizes)) <= {int})
    return sizes


# Reshaping


@rule("view", "reshape", is_view=True)
def _reshape(tape: Tape, input: Any, *shape: Any) -> Value:
    value, sizes = value_of(tape, input), _sizes(shape)
    rows = tape.sides.size(value.side)
    if -1 in sizes:
        sizes[sizes.index(-1)] = value.expr.size * rows // max(-math.prod(sizes), 1)
    require(min(sizes, default=0) > 0 and math.prod(sizes) == value.expr.size * rows)
    before = math.prod(value.expr.shape[: value.axis])
    for axis, size in enumerate(sizes):
        if size == rows and math.prod(sizes[:axis]) == before:
            return with_expr(value, e.reshape(value.expr, e.resized(tuple(sizes), axis, 1)), axis)
    raise Unknown


def _shaped_like(record: Callable[..., Value], name: str) -> Callable[..., Any]:
    def like(tape: Tape, input: Any, other: Tensor) -> Any:
        if type(input) is StandIn:
            return record(tape, input, *other.shape)
        return getattr(input, name)(other.shape)

    return like


@rule("flatten", is_view=True)
def _flatten(tape: Tape, input: Any, start_dim: int = 0, end_dim: int = -1) -> Value:
    shape = tape.shape_of(value_of(tape, input))
    start, stop = range(len(shape))[start_dim], range(len(shape))[end_dim] + 1
    require(start < stop)
    return _reshape(tape, input, *shape[:start], math.prod(shape[start:stop]), *shape[stop:])


@rule("unflatten", is_view=True)
def _unflatten(tape: Tape, input: Any, dim: int, sizes: Sequence[int]) -> Value:
    shape = tape.shape_of(value_of(tape, input))
    dim = range(len(shape))[dim]
    return _reshape(tape, input, *shape[:dim], *sizes, *shape[dim + 1 :])


@rule("unsqueeze", is_view=True)
def _record_unsqueeze(tape: Tape, input: Any, dim: int) -> Value:
    return _unsqueeze(value_of(tape, input), dim)


def _unsqueeze(value: Value, dim: int) -> Value:
    shape = value.expr.shape
    dim = range(len(shape) + 1)[dim]
    return with_expr(
        value, e.reshape(value.expr, (*shape[:dim], 1, *shape[dim:])), value.axis + (dim <= value.axis)
    )


@rule("squeeze", is_view=True)
def _squeeze(tape: Tape, input: Any, dim: int | Sequence[int] | None = None) -> Value:
    value = value_of(tape, input)
    shape = tape.shape_of(value)
    every = range(len(shape))
    dims = every if dim is None else [every[d] for d in ([dim] if isinstance(dim, int) else dim)]
    dropped = [d for d in dims if shape[d] == 1]
    require(value.axis not in dropped)
    return without_dims(value, value.expr, dropped)


@rule("expand", "broadcast_to", is_view=True)
def _expand(tape: Tape, input: Any, *shape: Any) -> Value:
    value, sizes = value_of(tape, input), _sizes(shape)
    old = tape.shape_of(value)
    new = tuple(old[dim - len(sizes)] if size == -1 else size for dim, size in enumerate(sizes))
    axis = len(new) - 1 - value.behind
    require(min(new) > 0 and e.broadcast_shape(old, new) == new and new[axis] == old[value.axis])
    return value._replace(expr=e.expand(value.expr, e.resized(new, axis, 1)))


rule("view_as", "reshape_as", is_view=True)(_shaped_like(_reshape, "reshape"))
rule("expand_as", is_view=True)(_shaped_like(_expand, "expand"))
rule("contiguous", is_view=True)(value_of)


@rule("permute", is_view=True)
def _permute(tape: Tape, input: Any, *dims: Any) -> Value:
    value = value_of(tape, input)
    every = range(len(value.expr.shape))
    order = [every[dim] for dim in _sizes(dims)]
    require(sorted(order) == list(every))
    return with_expr(value, e.permute(value.expr, order), order.index(value.axis))


@rule("transpose", "swapaxes", "swapdims", is_view=True)
def _transpose(tape: Tape, input: Any, dim0: int, dim1: int) -> Value:
    order = list(range(len(value_of(tape, input).expr.shape)))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(tape, input, order)


RULES[Tensor.mT.__get__] = Rule(lambda tape, input: _transpose(tape, input, -1, -2), is_view=True)  # type: ignore[attr-defined]

# Parts


def _narrow(value: Value, dim: int, start: int, length: int) -> Value:
    require(length > 0 and start >= 0 and start + length <= value.expr.shape[dim])
    return value._replace(expr=e.narrow(value.expr, dim, start, length))


def _select(value: Value, dim: int, index: int) -> Value:
    return without_dims(value, _narrow(value, dim, range(value.expr.shape[dim])[index], 1).expr, [dim])


def sliced(tape: Tape, input: Any, key: tuple[Any, ...]) -> Value:
    """`input[key]` for a key of integers, slices, None and an ellipsis."""
    value = value_of(tape, input)
    require(all(item is None or item is ... or type(item) in (int, slice) for item in key))
    unnamed = len(value.expr.shape) - sum(item is not None and item is not ... for item in key)
    require(unnamed >= 0 and key.count(...) <= 1)
    dim = 0
    for item in key:
        if item is ...:
            dim += unnamed
        elif item is None:
            value, dim = _unsqueeze(value, dim), dim + 1
        elif type(item) is int:
            require(dim != value.axis)
            value = _select(value, dim, item)
        else:
            size = tape.shape_of(value)[dim]
            start, stop, step = item.indices(size)
            if (start, stop, step) != (0, size, 1):
                require(dim != value.axis and step == 1)
                value = _narrow(value, dim, start, stop - start)
            dim += 1
    return value


@rule("narrow", is_view=True)
def _record_narrow(tape: Tape, input: Any, dim: int, start: int, length: int) -> Value:
    value = value_of(tape, input)
    require(type(start) is int and type(length) is int)
    (dim,) = feature_dims(value, dim)
    return _narrow(value, dim, start, length)


@rule("select", is_view=True)
def _record_select(tape: Tape, input: Any, dim: int, index: int) -> Value:
    value = value_of(tape, input)
    (dim,) = feature_dims(value, dim)
    return _select(value, dim, index)


@rule("unbind", is_view=True)
def _unbind(tape: Tape, input: Any, dim: int = 0) -> list[Value]:
    value = value_of(tape, input)
    (dim,) = feature_dims(value, dim)
    return [_select(value, dim, index) for index in range(value.expr.shape[dim])]


@rule("split", is_view=True)
def _split(tape: Tape, input: Any, sizes: int | Sequence[int], dim: int = 0) -> list[Value]:
    value = value_of(tape, input)
    (dim,) = feature_dims(value, dim)
    total = value.expr.shape[dim]
    if isinstance(sizes, int):
        sizes = [min(sizes, total - start) for start in range(0, total, sizes)]
    sizes = list(map(operator.index, sizes))
    require(sum(sizes) == total)
    return [_narrow(value, dim, sum(sizes[:number]), size) for number, size in enumerate(sizes)]


@rule("chunk", is_view=True)
def _chunk(tape: Tape, input: Any, chunks: int, dim: int = 0) -> list[Value]:
    require(chunks > 0)
    return _split(tape, input, math.ceil(value_of(tape, input).expr.shape[dim] / chunks), dim)


# Joining


def _parts(tape: Tape, tensors: Sequence[Any]) -> tuple[Value, list[e.Expr]]:
    first = first_value(tape, tensors)
    rows = tape.sides.size(first.side)
    require(all(x.dim() == len(first.expr.shape) and x.shape[first.axis] == rows for x in tensors))
    return first._replace(dtype=promoted(tensors)), [
        expr_of(tape, x, first.side, first.behind) for x in tensors
    ]


def _joined(value: Value, parts: Sequence[e.Expr], dim: int) -> Value:
    require(len({e.resized(part.shape, dim, 1) for part in parts}) == 1)
    return value._replace(expr=e.cat(parts, dim))


@rule("cat", "concat", "concatenate")
def _cat(tape: Tape, tensors: Sequence[Any], dim: int = 0) -> Value:
    value, parts = _parts(tape, tensors)
    return _joined(value, parts, *feature_dims(value, dim))


@rule("stack")
def _stack(tape: Tape, tensors: Sequence[Any], dim: int = 0) -> Value:
    value, parts = _parts(tape, tensors)
    require(len({part.shape for part in parts}) == 1)
    grown = [_unsqueeze(value._replace(expr=part), dim) for part in parts]
    return _joined(grown[0], [part.expr for part in grown], dim % len(grown[0].expr.shape))


@rule("repeat")
def _repeat(tape: Tape, input: Any, *repeats: Any) -> Value:
    value, counts = value_of(tape, input), _sizes(repeats)
    require(len(counts) == len(value.expr.shape) and counts[value.axis] == 1 and min(counts) > 0)
    expr = value.expr
    for dim, count in enumerate(counts):
        is_broadcast = expr.shape[dim] == 1
        expr = (
            e.expand(expr, e.resized(expr.shape, dim, count)) if is_broadcast else e.cat([expr] * count, dim)
        )
    return value._replace(expr=expr)


# New tensors


@rule("new_zeros", starts=True)
def _new_zeros(tape: Tape, input: Any, *size: Any, **options: Any) -> Tensor:
    """Zeros are the start of a scatter, which may then wait for others to share its pass."""
    if options or input.dtype not in FLOATS or input.device != tape.device:
        return hollow(input).new_zeros(*size, **options)
    require(type(input) is StandIn or (input.dim() > 1 and tape.sides.edges in input.shape))
    sizes = _sizes(size)
    require(min(sizes, default=0) > 0)
    return tape.zeros(tuple(sizes), input.dtype)


def _ignores_numbers(func: Callable[..., Tensor], substitute: Callable[[Any], Any]) -> None:
    RULES[func] = Rule(lambda tape, input, *args, **kwargs: func(substitute(input), *args, **kwargs))


def _of_same_kind(x: Any) -> Any:
    """For a call that reads only the dtype and the device."""
    return torch.empty((), dtype=x.dtype, device=x.device) if type(x) is StandIn else x


for _name in "new_ones", "new_full", "new_empty", "new_tensor":
    _ignores_numbers(getattr(Tensor, _name), _of_same_kind)
for _name in "zeros", "ones", "full", "empty", "rand", "randn":
    _ignores_numbers(getattr(torch, f"{_name}_like"), hollow)
