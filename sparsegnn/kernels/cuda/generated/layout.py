"""How the blocks of a pass lie over a program's threads. It depends on shapes alone.

Blocks have the axes [features..., walker, step]. As in the hand-written kernels, the widest row that is loaded
is dealt to the threads, 16 bytes each. Further axes, such as the inputs of a linear map, lie in registers.
"""

import math

from sparsegnn.kernels.cuda.generated.body import Body, Level, Load, Value
from sparsegnn.kernels.cuda.generated.indices import Axis, Index, lanes
from sparsegnn.kernels.cuda.tiles import MAX_WALKERS, SETTINGS, Tile

_BLOCK_REGISTERS = 32  # of a thread, for the largest block
_STEP_REGISTERS = 64  # of a thread, for the loads and results of all steps


class Layout:
    """The order of the feature `axes`, and the `tile`."""

    def __init__(self, body: Body) -> None:
        self._blocks = set(body.blocks)
        loads = {value: text for value, text in body.statements.items() if isinstance(text, Load)}
        rows = (load.position for value, load in loads.items() if value.level > Level.PROGRAM)
        widest = max(rows, key=lambda index: lanes(index.axes), default=Index())
        self._row = widest.axes

        first = [term for term, _ in reversed(widest.terms) if isinstance(term, Axis)]
        others = frozenset().union(*self._blocks).difference(first)
        self.axes = first + sorted(others, key=lambda axis: (-axis.block, str(axis)))

        warps, steps, _ = SETTINGS["product"]
        words = 2 if body.walk.double else 1  # registers for a number
        largest = max(map(lanes, self._blocks))
        if largest * words > 32 * warps * _BLOCK_REGISTERS // 2:
            warps *= 2
        threads = 32 * warps
        vector = math.gcd(first[0].size if first else 1, 4 // words)
        room = max(threads * _BLOCK_REGISTERS // (largest * words), 1)  # in entries
        walkers = max(min(threads * vector // lanes(self._row), room, MAX_WALKERS), 1)
        per_entry = sum(lanes(v.axes) for v in (*loads, *body.results.values()) if v.level == Level.ENTRY)
        while steps > 1 and (
            walkers * steps > room or per_entry * words * walkers * steps > threads * _STEP_REGISTERS
        ):
            steps //= 2
        self._fills_threads = lanes(self._row) * walkers >= threads
        count = max(math.prod(axis.tiles for axis in axes) for axes in body.axes.values())
        self.tile = Tile(
            heads=1, width=largest, keys=1, steps=steps, walkers=walkers, head_block=1, width_block=largest,
            key_block=1, across=count, count=count, warps=warps,
        )  # fmt: skip

    @property
    def rank(self) -> int:
        """That of a block with features. Blocks without them have rank 4, and broadcast."""
        return max(len(self.axes), 2) + 2

    def shape(self, axes: list[Axis], walkers: int) -> tuple[int, ...]:
        """The shape of a block with these axes and one step."""
        sizes = [axis.block if axis in axes else 1 for axis in self.axes]
        return (*sizes, *[1] * (self.rank - 2 - len(sizes)), walkers, 1)

    def follows_row(self, loaded: Value) -> bool:
        """Whether a load is broadcast against the widest row, and should take its layout; see `blocks.fetch`."""
        if not loaded.axes:
            return True
        meets_row = any(block >= loaded.axes | self._row for block in self._blocks)
        return meets_row and self._fills_threads and loaded.axes != self._row
