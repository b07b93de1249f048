"""Rules for gathering rows to the edges, and for scattering edges back to rows."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from sparsegnn.formula import EDGE, Expr
from sparsegnn.formula import expression as e
from sparsegnn.formula.elementwise import less, where
from sparsegnn.ops.checks import FLOATS, PLAIN_TYPES
from sparsegnn.ops.recorder.rules import (
    RULES,
    Rule,
    dtype_of,
    expr_of,
    require,
    rule,
    value_of,
)
from sparsegnn.ops.recorder.shapes import sliced
from sparsegnn.ops.recorder.stand_in import StandIn, Value, make_real
from sparsegnn.ops.recorder.tape import Tape

_INDEX_TYPES = (torch.int64, torch.int32)
_REDUCTIONS = {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}


def _plain_index(tape: Tape, index: Any) -> Tensor:
    if type(index) not in PLAIN_TYPES:
        index = index.as_tensor() if hasattr(index, "as_tensor") else None  # PyG's Index
        require(type(index) in PLAIN_TYPES)
    require(index.dtype in _INDEX_TYPES and index.layout is torch.strided and index.device == tape.device)
    return index


def _vector(tape: Tape, index: Any) -> Tensor:
    """`index`, which must have one number for each edge."""
    index = _plain_index(tape, index)
    require(index.shape == (tape.sides.edges,))
    return index


# Gathering


@rule("index_select", starts=True)
def _index_select(tape: Tape, input: Any, dim: int, index: Any) -> Value:
    require(type(input) is StandIn or tape.accepts(input))
    shape = input.shape
    side, axis = tape.sides.number(_vector(tape, index), shape[dim]), dim % len(shape)
    if type(input) is StandIn:
        value = input.value
        if value is not None and (value.side, value.axis) == (side, axis):
            return value_of(tape, input)._replace(side=EDGE)
        make_real(input, "index_select")
        require(tape.accepts(input))
    return Value(tape.operands.read(input, side, axis), EDGE, len(shape) - 1 - axis, input.dtype)


def _getitem(tape: Tape, input: Any, key: Any) -> Any:
    if type(key) is int and type(input) in PLAIN_TYPES:  # as PyG takes each end from `edge_index`
        return input[key]
    key = key if type(key) is tuple else (key,)
    places = [place for place, item in enumerate(key) if isinstance(item, Tensor)]
    if not places:
        return tape.view_of(input, sliced(tape, input, key), lambda real: real[key])
    require(len(places) == 1 and all(isinstance(item, Tensor) or item == slice(None) for item in key))
    require(len(key) <= input.dim() and dtype_of(input) in FLOATS)
    index = _vector(tape, key[places[0]])
    require(tape.sides.knows(index) or int(index.min()) >= 0)  # unlike a kernel, it counts back from the end
    return _index_select(tape, input, places[0], index)


RULES[Tensor.__getitem__] = Rule(_getitem, starts=True)


def _embedding(tape: Tape, input: Any, weight: Any, **options: Any) -> Value:
    require(options["padding_idx"] is None and options["max_norm"] is None)
    require(not options["scale_grad_by_freq"] and not options["sparse"] and weight.dim() == 2)
    return _index_select(tape, weight, 0, input)


RULES[torch.nn.functional.embedding] = Rule(_embedding, starts=True)

# Scattering


@lru_cache(maxsize=4096)
def reduction(kind: str, x: Expr, side: int) -> Expr:
    """The "sum", "mean", "max" or "min" of x over the edges with the same index on `side`."""
    if kind != "mean":
        return e.reduce(kind, x, side)
    return e.reduce("sum", x, side) / where(less(0, e.count(side)), e.count(side), 1)


def _scattered(
    tape: Tape, start: Any, dim: int, index: Tensor, along: int, source: Any, kind: str, with_start: bool
) -> Value:
    """The `kind` of `source` along `dim`, by the vector in dimension `along` of `index`.

    Rows that it does not reach keep `start`.
    """
    is_zeros = type(start) is StandIn and start.value is None and start.memory is None
    require(type(source) is StandIn or (is_zeros and source.dim() > 1))  # else torch is as fast
    shape, dtype = tuple(start.shape), dtype_of(start)
    axis = range(len(shape))[dim]
    require(
        dtype is dtype_of(source)
        and dtype in FLOATS
        and source.shape == e.resized(shape, axis, tape.sides.edges)
    )
    side, behind = tape.sides.number(index, shape[axis], along), len(shape) - 1 - axis
    reduced = reduction(kind, expr_of(tape, source, EDGE, behind), side)
    require(kind == "sum" or not with_start)
    if not is_zeros:
        before = expr_of(tape, start, side, behind)
        reduced = before + reduced if with_start else where(less(0, e.count(side)), reduced, before)
    return Value(reduced, side, behind, dtype)


def _scatter_reduce(
    tape: Tape, input: Any, dim: int, index: Any, src: Any, reduce: str, *, include_self: bool = True
) -> Value:
    """It applies if `index` is a vector that has been expanded."""
    index = _plain_index(tape, index)
    shape = index.shape
    require(isinstance(src, Tensor) and shape == src.shape and reduce in _REDUCTIONS)
    axis = range(len(shape))[dim]
    for other, stride in enumerate(index.stride()):
        if stride and other != axis:
            require(shape[other] == 1)
    return _scattered(tape, input, axis, index, axis, src, _REDUCTIONS[reduce], include_self)


rule("scatter_reduce")(_scatter_reduce)
rule("scatter_add")(partial(_scatter_reduce, reduce="sum"))


@rule("index_add")
def _index_add(tape: Tape, input: Any, dim: int, index: Any, source: Any) -> Value:
    return _scattered(tape, input, dim, _vector(tape, index), 0, source, "sum", with_start=True)
