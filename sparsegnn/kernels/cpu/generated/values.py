"""LLVM code for the nodes of a lowered program, a register at a time and on demand.

A request for some `Lanes` of a node passes through views and elementwise operations to the leaves, so these need
no layout and no memory. A node that is read many times over, or in another order, is *stored*: computed once in
the order of `sweep`, and kept in registers or on the stack. Which code computes a number depends on its node
alone, so that every program gets the same bits.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce

import numpy as np
from llvmlite import ir

from sparsegnn.formula import Expr
from sparsegnn.formula.expression import NUMBERS, VIEWS
from sparsegnn.kernels.cpu.generated import buffers
from sparsegnn.kernels.cpu.generated.loops import (
    Lanes,
    Scope,
    as_rows,
    is_unrolled,
    mapped,
    register_step,
    runs_of,
    sweep,
    used,
)
from sparsegnn.kernels.cpu.generated.primitives import COMBINE, NEUTRAL, PRIMITIVES, constant, truth
from sparsegnn.kernels.cpu.simd import registers as simd

_DEEPEST = 64  # nodes between stored ones, to stay within Python's recursion limit
_UNROLLED_TERMS = 32  # registers; a sum of more is a loop
_ACCUMULATORS = 4  # hide the latency of a long sum


class _Stored:
    """All numbers of a node: in `registers` if there are few, and from `pointer` on if a loop needs them."""

    def __init__(self, scope: Scope, element: ir.Type, size: int, in_registers: bool) -> None:
        self.scope, self.element, self.size = scope, element, size
        self.registers: list[tuple[Lanes, ir.Value]] = []
        self.pointer = None if in_registers else scope.allocate(element, size)

    def write(self, scope: Scope, lanes: Lanes, x: ir.Value) -> None:
        if self.pointer is None:
            self.registers.append((lanes, x))
        else:
            buffers.write(scope, self.pointer, lanes, x)

    def read(self, scope: Scope, lanes: Lanes) -> ir.Value:
        if self.registers and lanes.ndim == 1:
            longest = max(len(held) for held, _ in self.registers)
            places = np.empty(self.size, np.int64)
            for number, (held, x) in enumerate(self.registers):
                if np.array_equal(held, lanes):
                    return x
                places[held[held >= 0]] = number * longest + np.flatnonzero(held >= 0)
            return buffers.shuffled(scope.builder, [x for _, x in self.registers], mapped(lanes, places))
        if self.pointer is None:
            self.pointer = scope.allocate(self.element, self.size)
            for held, x in self.registers:
                buffers.write(self.scope, self.pointer, held, x)
        return buffers.read(scope, self.pointer, lanes)


class Values:
    """The nodes of one kernel.

    Args:
        bits: 32 or 64, of the floats to compute in.
        home: The outermost scope in which a node has one value.
        leaves: For an input the pointer to its row and each number's offset from there, for a scalar its
            value, and for a "keep" the seed, the entry and the threshold.
    """

    def __init__(self, bits: int, home: Callable[[Expr], Scope], leaves: Mapping[Expr, ir.Value]) -> None:
        self.bits, self.home, self.leaves = bits, home, leaves
        self.element = ir.DoubleType() if bits == 64 else ir.FloatType()
        self._stored: dict[Expr, _Stored] = {}

    def prepare(self, order: Sequence[Expr]) -> None:
        """Store enough of the nodes, which come after their arguments, that no request goes deep."""
        depths: dict[Expr, int] = {}
        for node in order:
            depths[node] = 1 + max((depths[arg] for arg in node.args), default=0)
            if depths[node] > _DEEPEST:
                self._store(node)
                depths[node] = 0

    def register(self, node: Expr, scope: Scope, lanes: Lanes) -> ir.Value:
        """The numbers `lanes` of `node`, computed outside every loop in which they stay the same."""
        while lanes.ndim > 1 and (lanes == lanes[..., :1, :]).all():
            assert scope.parent is not None
            scope, lanes = scope.parent, lanes[..., 0, :]
        if lanes.ndim == 1 and is_unrolled(node.shape, self.bits):
            scope = self.home(node)
        key = node, lanes.tobytes()
        if key not in scope.known:
            is_stored = node in self._stored or not _is_direct(node, lanes)
            scope.known[key] = (
                self._store(node).read(scope, lanes) if is_stored else self._compute(node, scope, lanes)
            )
        return scope.known[key]

    def combine(self, kind: str, total: ir.Value, node: Expr, scope: Scope, lanes: Lanes) -> ir.Value:
        """The "sum", "max" or "min" of `total` and some lanes of `node`. A sum fuses with a product."""
        product, places = node, lanes
        while product.op in ("reshape", "slice"):
            product, places = product.args[0], mapped(places, _sources(product))
        if kind == "sum" and product.op == "mul":
            a, b = (self.register(arg, scope, places) for arg in product.args)
            return simd.fma(scope.builder, a, b, total)
        return COMBINE[kind](scope.builder, total, self.register(node, scope, lanes))

    def _compute(self, node: Expr, scope: Scope, lanes: Lanes) -> ir.Value:
        builder, size = scope.builder, lanes.shape[-1]
        kind = ir.VectorType(self.element, size)
        if node.op == "constant":
            return constant(kind, node.data)
        if node.op == "scalar":
            return simd.converted(builder, simd.splat(builder, self.leaves[node], size), self.element)
        if node.op == "input":
            row, offsets = self.leaves[node]
            return simd.converted(builder, buffers.read(scope, row, mapped(lanes, offsets)), self.element)
        if node.op == "keep":
            seed, entry, threshold = self.leaves[node]
            head = scope.number(lanes[..., 0])
            return truth(
                builder, simd.dropout_keep_mask(builder, seed, entry, head, threshold, size, size)[0], kind
            )
        if node.op == "cat":
            return self._concatenated(node, scope, lanes)
        if node.op in VIEWS:
            if node.op in ("expand", "permute"):
                self._store_under_views(node.args[0])
            return self.register(node.args[0], scope, mapped(lanes, _sources(node)))
        return PRIMITIVES[node.op](builder, *[self.register(arg, scope, lanes) for arg in node.args])

    def _concatenated(self, node: Expr, scope: Scope, lanes: Lanes) -> ir.Value:
        parts, sources = (mapped(lanes, places) for places in _parts_and_sources(node))
        pattern = parts.reshape(-1, lanes.shape[-1])[0]
        numbers = np.unique(pattern[pattern >= 0])
        pieces = [self.register(node.args[n], scope, np.where(parts == n, sources, -1)) for n in numbers]
        if len(pieces) == 1:
            return pieces[0]
        places = np.searchsorted(numbers, pattern) * len(pattern) + np.arange(len(pattern))
        return buffers.shuffled(scope.builder, pieces, np.where(pattern < 0, -1, places))

    def _store_under_views(self, node: Expr) -> None:
        while node.op in VIEWS:
            node = node.args[0]
        if node.op not in ("input", *NUMBERS):
            self._store(node)

    def _store(self, node: Expr) -> _Stored:
        if node in self._stored:
            return self._stored[node]
        home, in_registers = self.home(node), is_unrolled(node.shape, self.bits)
        stored = _Stored(home, self.element, node.size, in_registers)
        if node.op == "cat" and not in_registers:
            parts, _ = _parts_and_sources(node)
            for number, part in enumerate(node.args):
                runs = (math.prod(part.shape[: node.data]), math.prod(part.shape[node.data :]))
                self._copy(part, runs, stored, np.flatnonzero(parts == number))
        else:
            for scope, group in sweep(home, node.shape, self.bits):
                for lanes, x in zip(group, self._group(node, scope, group), strict=True):
                    stored.write(scope, lanes, x)
        self._stored[node] = stored
        return stored

    def _copy(self, part: Expr, runs: tuple[int, int], stored: _Stored, places: Lanes) -> None:
        """Write `part` to its `places`, which are that many runs of that many consecutive numbers."""
        if runs[1] == 1 < runs[0]:  # `sweep` would take the single numbers for one row
            with stored.scope.over_features(runs[0]) as scope:
                (lanes,) = runs_of(np.arange(runs[0]), 1, 1, self.bits)
                stored.write(scope, mapped(lanes, places), self.register(part, scope, lanes))
            return
        for scope, group in sweep(stored.scope, runs, self.bits, packed=False):
            for lanes in group:
                stored.write(scope, mapped(lanes, places), self.register(part, scope, lanes))

    def _group(self, node: Expr, scope: Scope, group: list[Lanes]) -> simd.Registers:
        if node.op not in ("sum", "largest"):
            return [self._compute(node, scope, lanes) for lanes in group]
        (x,), (dim,), kind = node.args, node.data, "sum" if node.op == "sum" else "max"
        if math.prod(x.shape[dim + 1 :]) == 1:
            return [self._along_lanes(kind, x, scope, lanes) for lanes in group]
        return self._across_registers(kind, x, dim, scope, group)

    def _across_registers(
        self, kind: str, x: Expr, dim: int, scope: Scope, group: list[Lanes]
    ) -> simd.Registers:
        """Reduce a dimension other than the last: each term is a register like the result."""
        terms, step = x.shape[dim], math.prod(x.shape[dim + 1 :])
        firsts = np.arange(x.size).reshape(x.shape).take(0, dim).ravel()
        ways = -(-_ACCUMULATORS // len(group)) if terms >= 2 * _ACCUMULATORS else 1
        trips = terms // ways if terms * len(group) > _UNROLLED_TERMS else 0
        starts = [mapped(lanes, firsts) for lanes in group]
        kinds = [ir.VectorType(self.element, lanes.shape[-1]) for lanes in group]
        totals = [[scope.allocate(vector) for _ in range(ways)] for vector in kinds]
        for vector, pointers in zip(kinds, totals, strict=True):
            for pointer in pointers:
                scope.builder.store(constant(vector, NEUTRAL[kind]), pointer)

        def add(inner: Scope, way: int, term: Lanes) -> None:
            for start, pointers in zip(starts, totals, strict=True):
                start = start[..., None, :] if term.ndim else start
                lanes = np.where(start < 0, -1, start + term[..., None] * step)
                total = self.combine(kind, inner.builder.load(pointers[way]), x, inner, lanes)
                inner.builder.store(total, pointers[way])

        if trips:
            with scope.over_features(trips) as body:
                for way in range(ways):
                    add(body, way, np.arange(trips) * ways + way)
        for term in range(trips * ways, terms):
            add(scope, term % ways, np.array(term))
        merge = partial(COMBINE[kind], scope.builder)
        return [reduce(merge, map(scope.builder.load, pointers)) for pointers in totals]

    def _along_lanes(self, kind: str, x: Expr, scope: Scope, lanes: Lanes) -> ir.Value:
        """Reduce the last dimension, which fits in a register: a tree of shuffles serves all rows at once."""
        if not is_unrolled(x.shape, self.bits):
            self._store_under_views(x)
        width, rows = as_rows(x.shape)[1], int(used(lanes).sum())
        step, padded = register_step(x.shape, self.bits), 1 << (width - 1).bit_length()
        runs = runs_of(lanes[..., 0] * width, rows * width, step, self.bits)
        source = [self.register(x, scope, run) for run in runs]
        row, column = np.indices((rows, padded)).reshape(2, -1)
        register, lane = np.divmod(row * width + np.minimum(column, width - 1), step)
        places = register * source[0].type.count + lane
        if kind == "sum":  # a maximum is padded with copies
            places[column >= width] = -1
        size = simd.lanes_for(len(places), self.bits)
        places = np.pad(places, (0, -len(places) % size), constant_values=-1).reshape(-1, size)
        block = [buffers.shuffled(scope.builder, source, part) for part in places]
        return simd.head_sums(scope.builder, block, rows, padded, self.bits, COMBINE[kind])[0]


def _is_direct(node: Expr, lanes: Lanes) -> bool:
    """Whether these lanes can be computed on their own."""
    if node.op == "keep":
        return bool((lanes == lanes[..., :1] + np.arange(lanes.shape[-1]))[..., used(lanes)].all())
    if node.op == "cat":
        parts = mapped(lanes, _parts_and_sources(node)[0]).reshape(-1, lanes.shape[-1])
        return bool((parts == parts[0]).all())
    return node.op not in ("sum", "largest")


def _sources(view: Expr) -> Lanes:
    """For each number of a view, its flat index in the argument."""
    (x,) = view.args
    places = np.arange(x.size).reshape(x.shape)
    if view.op == "expand":
        places = np.broadcast_to(places, view.shape)
    elif view.op == "permute":
        places = places.transpose(view.data)
    elif view.op == "slice":
        dim, start = view.data
        places = places.take(np.arange(start, start + view.shape[dim]), dim)
    return places.ravel()


def _parts_and_sources(cat: Expr) -> tuple[Lanes, Lanes]:
    """For each number of a "cat", the argument that it comes from, and its flat index there."""
    parts = [np.full(part.shape, number) for number, part in enumerate(cat.args)]
    sources = [np.arange(part.size).reshape(part.shape) for part in cat.args]
    return np.concatenate(parts, cat.data).ravel(), np.concatenate(sources, cat.data).ravel()
