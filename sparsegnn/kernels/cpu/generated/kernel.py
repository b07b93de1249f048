"""The LLVM IR of a pass: the walk over rows and edges, the prefetches, and the accumulators of the outputs.

See `templates.rows` for the walk. `owner` is null, or gives the row of each of the hubs' segments, and `order` is
null if positions are entries. A shared output has one float64 row for each block, which starts as zeros.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir

from sparsegnn.formula import EDGE, SHARED, Expr, Output
from sparsegnn.kernels.cpu.generated import buffers
from sparsegnn.kernels.cpu.generated.loops import WORD, Lanes, Scope, as_rows, sweep
from sparsegnn.kernels.cpu.generated.passes import Pass
from sparsegnn.kernels.cpu.generated.primitives import NEUTRAL, constant
from sparsegnn.kernels.cpu.generated.values import Values
from sparsegnn.kernels.cpu.simd import registers as simd
from sparsegnn.kernels.cpu.templates.rows import FEATURES_AHEAD, VALUES_AHEAD

ELEMENTS = {torch.float32: ir.FloatType(), torch.float64: ir.DoubleType(), torch.bfloat16: simd.BFLOAT16}

_FLUSH_EVERY = 256  # edges, after which a shared total moves to float64; a power of two
_ROWS_AHEAD = 2 * FEATURES_AHEAD  # per-edge operands tend to come from main memory
_PREFETCHED_BYTES = 1024  # of a row; the CPU's own prefetcher follows a longer one


# An input's dtype, and the strides within a row unless that is contiguous.
Layout = tuple[torch.dtype, tuple[int, ...] | None]


class _Input(NamedTuple):
    pointer: ir.Value
    stride: ir.Value  # from row to row
    offsets: Lanes  # of the numbers in a row
    itemsize: int


def generated(function: ir.Function, work: Pass, dtype: torch.dtype, layouts: Sequence[Layout]) -> None:
    """Write the kernel that computes in `dtype`, from inputs with these `layouts`."""
    _Writer(function, work, dtype, layouts).write()


class _Result:
    """An output, with its place in memory and the accumulator of each of its registers."""

    def __init__(self, output: Output, pointer: ir.Value, values: Values) -> None:
        self.value, self.side, self.kind = output
        self.pointer, self.values = pointer, values
        self._accumulators: dict[int, ir.Value] = {}

    def row(self, scope: Scope, number: ir.Value) -> ir.Value:
        return scope.builder.gep(self.pointer, [scope.builder.mul(number, WORD(self.value.size))])

    def accumulator(self, scope: Scope, lanes: Lanes) -> ir.Value:
        first, trips = int(lanes.flat[0]), lanes.shape[:-1]
        if first not in self._accumulators:
            kind = ir.VectorType(self.values.element, lanes.shape[-1])
            self._accumulators[first] = scope.allocate(kind, math.prod(trips))
        return scope.builder.gep(self._accumulators[first], [scope.iteration(trips)])

    def _registers(self, outer: Scope) -> Iterator[tuple[Scope, Lanes, ir.Value]]:
        for scope, group in sweep(outer, self.value.shape, self.values.bits):
            for lanes in group:
                yield scope, lanes, self.accumulator(scope, lanes)

    def clear(self, outer: Scope) -> None:
        start = 0.0 if self.kind == "sum" else NEUTRAL[self.kind]
        for scope, _, accumulator in self._registers(outer):
            scope.builder.store(constant(accumulator.type.pointee, start), accumulator)

    def finish_row(self, outer: Scope, row: ir.Value, has_edges: ir.Value) -> None:
        pointer = self.row(outer, row)
        for scope, lanes, accumulator in self._registers(outer):
            x = scope.builder.load(accumulator)
            buffers.write(
                scope,
                pointer,
                lanes,
                x if self.kind == "sum" else scope.builder.select(has_edges, x, x.type(None)),
            )

    def flush(self, outer: Scope, block: ir.Value) -> None:
        """Add a shared total to the block's row, and start again from zero."""
        pointer = self.row(outer, block)
        for scope, lanes, accumulator in self._registers(outer):
            builder = scope.builder
            x = simd.converted(builder, builder.load(accumulator), ir.DoubleType())
            buffers.write(scope, pointer, lanes, builder.fadd(buffers.read(scope, pointer, lanes), x))
            builder.store(accumulator.type.pointee(None), accumulator)


class _Writer:
    def __init__(
        self, function: ir.Function, work: Pass, dtype: torch.dtype, layouts: Sequence[Layout]
    ) -> None:
        self.work, self.itemsize = work, dtype.itemsize
        self.block, self.first, self.last, words = function.args
        allocations = function.append_basic_block()
        self.top = Scope(function.append_basic_block())
        builder, places = self.top.builder, count()
        ir.IRBuilder(allocations).branch(builder.block)
        self.scopes = {SHARED: self.top}  # in which each side has one row

        def word(kind: ir.Type = WORD) -> ir.Value:
            return builder.load(builder.bitcast(builder.gep(words, [WORD(next(places))]), kind.as_pointer()))

        integers = simd.I32.as_pointer()
        kinds = {"owner": WORD.as_pointer(), "prefetch_below": WORD}
        self.header = {name: word(kinds.get(name, integers)) for name in Pass.HEADER}
        self.indices = {side: word(integers) for side in work.indexed}
        self.inputs = {
            node: _Input(word(ELEMENTS[given].as_pointer()), word(), _offsets(node, strides), given.itemsize)
            for node, (given, strides) in zip(work.inputs, layouts, strict=True)
        }
        self.keeps = {node: (word(), word()) for node in work.keeps}
        scalars = {number: word(ir.DoubleType()) for number in work.scalars}
        self.leaves: dict[Expr, Any] = {n: scalars[n.data] for n in work.program.nodes if n.op == "scalar"}
        self.values = Values(8 * dtype.itemsize, self._home, self.leaves)
        self.results = [
            _Result(
                output,
                word(ELEMENTS[torch.float64 if output.side == SHARED else dtype].as_pointer()),
                self.values,
            )
            for output in work.program.outputs
        ]
        self.totals = [result for result in self.results if result.side == SHARED]

    def _home(self, node: Expr) -> Scope:
        if not node.sides:
            return self.top
        return self.scopes[self.work.side if node.sides == {self.work.side} else EDGE]

    def write(self) -> None:
        for result in self.totals:
            result.clear(self.top)
        with self.top.loop(self.first, self.last) as scope:
            if self.work.side == EDGE:
                self._edge(scope, {})
            else:
                self._row(scope)
        for result in self.totals:
            result.flush(self.top, self.block)
        self.top.builder.ret_void()

    def _row(self, scope: Scope) -> None:
        builder, side, number = scope.builder, self.work.side, scope.counter
        self.scopes[side] = scope
        start, stop = (_item(builder, self.header[name], number) for name in ("starts", "stops"))
        row = self._item_or_place(builder, "owner", number)
        reduced = [result for result in self.results if result.side == side]
        for result in reduced:
            result.clear(scope)
        with scope.loop(start, stop) as body:
            self._edge(body, {side: row})
        for result in reduced:
            result.finish_row(scope, number, builder.icmp_signed("<", start, stop))

    def _edge(self, scope: Scope, walked: dict[int, ir.Value]) -> None:
        builder, position = scope.builder, scope.counter
        self.scopes[EDGE] = scope
        with builder.if_then(builder.icmp_signed("<", position, self.header["prefetch_below"])):
            self._prefetch(scope)
        rows = self._rows(builder, position) | walked
        for node, given in self.inputs.items():
            self.leaves[node] = self._input_row(self._home(node).builder, node, rows), given.offsets
        for node, (seed, threshold) in self.keeps.items():
            self.leaves[node] = seed, rows[EDGE], threshold
        self.values.prepare(self.work.program.nodes)

        # Outputs of one shape go register by register, so that what they share is soon dead.
        alike: dict[tuple[int, int], list[_Result]] = {}
        for result in self.results:
            alike.setdefault(as_rows(result.value.shape), []).append(result)
        pointers = {result: result.row(scope, rows[EDGE]) for result in self.results if result.side == EDGE}
        for results in alike.values():
            for inner, group in sweep(scope, results[0].value.shape, self.values.bits):
                for lanes in group:
                    for result in results:
                        self._take(result, inner, lanes, pointers.get(result))

        if self.totals and self.itemsize < 8:
            is_due = builder.icmp_signed("==", builder.and_(position, WORD(_FLUSH_EVERY - 1)), WORD(0))
            with builder.if_then(is_due, likely=False):
                for result in self.totals:
                    result.flush(scope, self.block)

    def _take(self, result: _Result, scope: Scope, lanes: Lanes, row: ir.Value | None) -> None:
        """Write one register of an edge's value to its `row`, or without one accumulate it."""
        if row is not None:
            buffers.write(scope, row, lanes, self.values.register(result.value, scope, lanes))
            return
        accumulator = result.accumulator(scope, lanes)
        total = self.values.combine(result.kind, scope.builder.load(accumulator), result.value, scope, lanes)
        scope.builder.store(total, accumulator)

    def _item_or_place(self, builder: ir.IRBuilder, name: str, place: ir.Value) -> ir.Value:
        """An item of `order` or `owner`, or if that is null the place itself."""
        pointer, before = self.header[name], builder.block
        with builder.if_then(builder.icmp_unsigned("!=", pointer, pointer.type(None))):
            item, inside = _item(builder, pointer, place), builder.block
        result = builder.phi(WORD)
        result.add_incoming(item, inside)
        result.add_incoming(place, before)
        return result

    def _entry(self, builder: ir.IRBuilder, position: ir.Value) -> ir.Value:
        return position if self.work.side == EDGE else self._item_or_place(builder, "order", position)

    def _rows(self, builder: ir.IRBuilder, position: ir.Value) -> dict[int, ir.Value]:
        """The row of the edge at `position` on each side that is not walked."""
        entry = self._entry(builder, position)
        rows = {EDGE: entry} | {
            side: _item(builder, pointer, entry) for side, pointer in self.indices.items()
        }
        if self.work.gathered is not None:
            rows[self.work.gathered] = _item(builder, self.header["index"], position)
        return rows

    def _input_row(self, builder: ir.IRBuilder, node: Expr, rows: dict[int, ir.Value]) -> ir.Value:
        pointer, stride, _, _ = self.inputs[node]
        return builder.gep(pointer, [builder.mul(rows[node.data[1]], stride)]) if node.sides else pointer

    def _prefetch(self, scope: Scope) -> None:
        builder = scope.builder
        rows = self._rows(builder, builder.add(scope.counter, WORD(_ROWS_AHEAD)))
        for node, (_, _, offsets, itemsize) in self.inputs.items():
            if node.data[1] not in (SHARED, self.work.side):
                size = min(int(offsets.max() + 1) * itemsize, _PREFETCHED_BYTES)
                simd.prefetch(builder, self._input_row(builder, node, rows), size)
        if self.work.side == EDGE:
            return
        for result in self.results:
            if result.side == EDGE:
                size = min(result.value.size * self.itemsize, _PREFETCHED_BYTES)
                simd.prefetch(builder, result.row(scope, rows[EDGE]), size)
        entry = self._entry(builder, builder.add(scope.counter, WORD(VALUES_AHEAD)))
        for pointer in self.indices.values():
            simd.prefetch(builder, builder.gep(pointer, [entry]), 4)


def _offsets(node: Expr, strides: tuple[int, ...] | None) -> Lanes:
    if strides is None:
        return np.arange(node.size)
    return np.dot(strides, np.indices(node.shape).reshape(len(strides), -1))


def _item(builder: ir.IRBuilder, pointer: ir.Value, place: ir.Value) -> ir.Value:
    return builder.sext(builder.load(builder.gep(pointer, [place])), WORD)
