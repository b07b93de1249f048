"""Loops in LLVM IR, and how a value of any shape is cut into registers.

`Lanes` say what a register holds: for each lane the flat index of a number in its node, or -1 if the lane is unused.
Inside loops over features the array has one leading dimension for each loop, so all index arithmetic is done here
by NumPy. A lane that is unused in one iteration is unused in all.
"""

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from sparsegnn.formula.expression import Shape
from sparsegnn.kernels.cpu.simd.registers import REGISTER_BYTES, lanes_for

Lanes = NDArray[np.int64]

WORD = ir.IntType(64)
UNROLLED = 16  # registers; a value of more is computed in a loop
_GROUP = 4  # registers in one iteration along a long row


class Scope:
    """The body of a function or a loop. While an inner loop is open, what is added here goes before that loop."""

    def __init__(self, block: ir.Block, parent: "Scope | None" = None) -> None:
        self.builder = ir.IRBuilder(block)
        self.parent = parent
        self.counter = None if parent is None else self.builder.phi(WORD)
        self.counters: tuple[ir.Value, ...] = ()  # of the enclosing loops over features
        self.known: dict[Hashable, ir.Value] = {}  # what has been computed here

    @contextmanager
    def loop(self, first: ir.Value, last: ir.Value) -> Iterator["Scope"]:
        """The body of a loop whose `counter` runs from `first` to before `last`."""
        outer = self.builder
        top = outer.append_basic_block()
        body = Scope(top, self)
        yield body
        inner, counter, after = body.builder, body.counter, outer.append_basic_block()
        assert counter is not None
        following = inner.add(counter, WORD(1), flags=["nsw"])
        for builder, start in ((outer, first), (inner, following)):
            counter.add_incoming(start, builder.block)
            builder.cbranch(builder.icmp_signed("<", start, last), top, after)
        outer.position_at_end(after)

    @contextmanager
    def over_features(self, trips: int) -> Iterator["Scope"]:
        """The body of a loop that adds a dimension of `trips` to the `Lanes` inside it."""
        with self.loop(WORD(0), WORD(trips)) as body:
            body.counters = (*self.counters, body.counter)
            yield body

    def allocate(self, kind: ir.Type, count: int = 1) -> ir.Value:
        """A pointer to `count` items on the stack. A single one becomes a register."""
        entry = ir.IRBuilder()
        entry.position_at_start(self.builder.function.entry_basic_block)
        pointer = entry.alloca(kind, None if count == 1 else count)
        pointer.align = REGISTER_BYTES
        return pointer

    def number(self, numbers: NDArray[np.int64]) -> ir.Value:
        """The item of `numbers`, which has a dimension for each loop over features, for the current iteration."""
        first = int(numbers.flat[0])
        steps = [
            int(numbers.take(min(1, size - 1), dim).flat[0]) - first for dim, size in enumerate(numbers.shape)
        ]
        affine = first + sum(
            step * index for step, index in zip(steps, np.indices(numbers.shape), strict=True)
        )
        if np.array_equal(affine, numbers):
            total = WORD(first)
            for step, counter in zip(steps, self.counters, strict=True):
                total = self.builder.add(self.builder.mul(counter, WORD(step)), total)
            return total
        module, kind = self.builder.module, ir.ArrayType(WORD, numbers.size)
        table = ir.GlobalVariable(module, kind, module.get_unique_name("table"))
        table.initializer, table.global_constant, table.linkage = (
            kind(numbers.ravel().tolist()),
            True,
            "private",
        )
        return self.builder.load(self.builder.gep(table, [WORD(0), self.iteration(numbers.shape)]))

    def iteration(self, trips: Shape) -> ir.Value:
        """The number of the current iteration, counted through all loops over features."""
        return self.number(np.arange(math.prod(trips)).reshape(trips))


def full_lanes(bits: int) -> int:
    """The lanes of the widest register."""
    return REGISTER_BYTES * 8 // bits


def as_rows(shape: Shape) -> tuple[int, int]:
    """The number and the length of the rows along the last dimension that is not 1."""
    width = next((size for size in reversed(shape) if size != 1), 1)
    return math.prod(shape) // max(width, 1), width


def mapped(lanes: Lanes, places: NDArray[np.int64]) -> Lanes:
    """`lanes` with each index i replaced by places[i]."""
    return np.where(lanes < 0, -1, places[lanes])


def runs_of(first: NDArray[np.int64] | int, count: int, step: int, bits: int) -> list[Lanes]:
    """Registers for `count` numbers from `first` on, `step` in each. The last is no wider than it must be."""
    runs = []
    for start in range(0, count, step):
        length = min(step, count - start)
        lane = np.arange(lanes_for(length, bits))
        runs.append(np.where(lane < length, np.asarray(first)[..., None] + start + lane, -1))
    return runs


def used(lanes: Lanes) -> NDArray[np.bool_]:
    """Which lanes hold a number."""
    return lanes.reshape(-1, lanes.shape[-1])[0] >= 0


def _lines(shape: Shape, bits: int, packed: bool) -> tuple[int, int, int]:
    """The number of lines, their length, and the numbers in a register. No register spans two lines."""
    (rows, width), most = as_rows(shape), full_lanes(bits)
    if packed and 0 < width < most:
        # In a loop, whole rows keep the pattern of a broadcast the same in each iteration.
        return 1, rows * width, most if rows * width <= _GROUP * most else most // width * width
    return rows, width, most


def register_step(shape: Shape, bits: int) -> int:
    """How many numbers `sweep` puts in a register."""
    return _lines(shape, bits, packed=True)[2]


def is_unrolled(shape: Shape, bits: int, packed: bool = True) -> bool:
    """Whether `sweep` needs no loop."""
    lines, length, step = _lines(shape, bits, packed)
    return lines * -(-length // step) <= UNROLLED


def sweep(scope: Scope, shape: Shape, bits: int, packed: bool = True) -> Iterator[tuple[Scope, list[Lanes]]]:
    """Groups of registers that cover `shape`, each with the scope for its code, which is open until the next.

    A register holds consecutive numbers: a piece of one row, or if `packed` of several short ones.
    """
    lines, length, step = _lines(shape, bits, packed)

    runs = partial(runs_of, step=step, bits=bits)

    def along(inner: Scope, first: NDArray[np.int64]) -> Iterator[tuple[Scope, list[Lanes]]]:
        trips = 0 if length <= UNROLLED * step else length // (_GROUP * step)
        if trips:
            with inner.over_features(trips) as body:
                yield body, runs(first[..., None] + np.arange(trips) * _GROUP * step, _GROUP * step)
        if rest := length - trips * _GROUP * step:
            yield inner, runs(first + length - rest, rest)

    if is_unrolled(shape, bits, packed):
        yield scope, [lanes for line in range(lines) for lanes in runs(line * length, length)]
    elif lines == 1:
        yield from along(scope, np.array(0))
    else:
        with scope.over_features(lines) as body:
            yield from along(body, np.arange(lines) * length)
