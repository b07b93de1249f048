"""Rules for gathering rows to the edges, and for scattering edges back to rows."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsegnn.formula import EDGE, Expr
from sparsegnn.formula import expression as e
from sparsegnn.formula.elementwise import less, where
from sparsegnn.ops.checks import FLOATS
from sparsegnn.ops.recorder.operands import PLAIN_TYPES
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

_REDUCTIONS = {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}


def _plain_index(tape: Tape, index: Any) -> Tensor:
    index = index.as_tensor() if hasattr(index, "as_tensor") else index  # PyG's Index
    require(type(index) in PLAIN_TYPES and index.dtype in (torch.int64, torch.int32))
    require(index.layout is torch.strided and index.device == tape.device)
    return index


def _side(tape: Tape, index: Any, size: int) -> int:
    index = _plain_index(tape, index)
    require(index.shape == (tape.sides.edges,))
    return tape.sides.number(index, size)


# Gathering


@rule("index_select", starts=True)
def _index_select(tape: Tape, input: Any, dim: int, index: Any) -> Value:
    require(type(input) is StandIn or tape.accepts(input))
    side, axis = _side(tape, index, input.shape[dim]), dim % input.dim()
    if type(input) is StandIn:
        value = input.value
        if value is not None and (value.side, value.axis) == (side, axis):
            return value_of(tape, input)._replace(side=EDGE)
        make_real(input, "index_select")
        require(tape.accepts(input))
    return Value(tape.operands.read(input, side, axis), EDGE, input.dim() - 1 - axis, input.dtype)


def _getitem(tape: Tape, input: Any, key: Any) -> Any:
    key = key if type(key) is tuple else (key,)
    places = [place for place, item in enumerate(key) if isinstance(item, Tensor)]
    if not places:
        return tape.view_of(input, sliced(tape, input, key), lambda real: real[key])
    require(len(places) == 1 and all(isinstance(item, Tensor) or item == slice(None) for item in key))
    require(len(key) <= input.dim() and dtype_of(input) in FLOATS)
    index = _plain_index(tape, key[places[0]])
    require(index.shape == (tape.sides.edges,))
    require(tape.sides.knows(index) or int(index.min()) >= 0)  # unlike a kernel, it counts back from the end
    return _index_select(tape, input, places[0], index)


RULES[Tensor.__getitem__] = Rule(_getitem, starts=True)


def _embedding(tape: Tape, input: Any, weight: Any, **options: Any) -> Value:
    require(options["padding_idx"] is None and options["max_norm"] is None)
    require(not options["scale_grad_by_freq"] and not options["sparse"] and weight.dim() == 2)
    return _index_select(tape, weight, 0, input)


RULES[torch.nn.functional.embedding] = Rule(_embedding, starts=True)

# Scattering


def reduction(kind: str, x: Expr, side: int) -> Expr:
    """The "sum", "mean", "max" or "min" of x over the edges with the same index on `side`."""
    if kind != "mean":
        return e.reduce(kind, x, side)
    return e.reduce("sum", x, side) / where(less(0, e.count(side)), e.count(side), 1)


def _scattered(
    tape: Tape, start: Any, dim: int, index: Any, source: Any, kind: str, with_start: bool
) -> Value:
    """The `kind` of `source` over `index` along `dim`. Rows that it does not reach keep `start`."""
    is_zeros = type(start) is StandIn and start.value is None and start.memory is None
    require(type(source) is StandIn or (is_zeros and source.dim() > 1))  # else torch is as fast
    axis, dtype = range(start.dim())[dim], dtype_of(start)
    require(dtype is dtype_of(source) and dtype in FLOATS)
    require(source.shape == e.resized(tuple(start.shape), axis, tape.sides.edges))
    side, behind = _side(tape, index, start.shape[axis]), start.dim() - 1 - axis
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
    require(isinstance(src, Tensor) and index.shape == src.shape and reduce in _REDUCTIONS)
    axis = range(index.dim())[dim]
    others = [d for d in range(index.dim()) if d != axis]
    require(all(index.stride(d) == 0 or index.shape[d] == 1 for d in others))
    vector = index.as_strided((index.shape[axis],), (index.stride(axis),))
    return _scattered(tape, input, axis, vector, src, _REDUCTIONS[reduce], include_self)


rule("scatter_reduce")(_scatter_reduce)
rule("scatter_add")(partial(_scatter_reduce, reduce="sum"))


@rule("index_add")
def _index_add(tape: Tape, input: Any, dim: int, index: Any, source: Any) -> Value:
    return _scattered(tape, input, dim, index, source, "sum", with_start=True)
