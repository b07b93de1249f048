"""The source of a pass's kernel: the loops over segments and entries, with the body and the outputs in them."""

import math
from collections.abc import Iterable

from sparsegnn.formula import EDGE, SHARED
from sparsegnn.kernels.cuda.generated.body import Body, Level, Load, position
from sparsegnn.kernels.cuda.generated.indices import Axis, along
from sparsegnn.kernels.cuda.generated.layout import Layout


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class Source:
    """The parameters and the lines of a kernel. Equal passes give equal text in every process."""

    def __init__(self, body: Body, layout: Layout) -> None:
        self._body, self._layout = body, layout
        self.has_totals = any(output.side == SHARED for output in body.walk.outputs.values())
        self._results: list[str] = []  # parameters
        self._starts: dict[Level, list[str]] = {level: [] for level in Level}
        self._ends: dict[Level, list[str]] = {level: [] for level in Level}
        self._add_statements()
        for number in body.walk.outputs:
            self._add_output(number)

    @property
    def unspecialized(self) -> list[str]:
        """The integer parameters whose values must cause no compilation."""
        thresholds = [f"threshold{rate}" for rate in sorted(self._body.rates)]
        return ["size", *thresholds] if self.has_totals else thresholds

    @property
    def strides(self) -> list[str]:
        """The other integer parameters."""
        return [f"stride{slot}_{dim}" for slot, dim in sorted(self._body.strides)]

    def text(self, name: str) -> str:
        """The definition of the kernel."""
        body = self._body
        parameters = [
            *("segments", "indices", "order", *self._results, *self.unspecialized),
            *(f"x{slot}" for slot in sorted(body.slots)),
            *self.strides,
            *(f"side{side}" for side in sorted(body.sides)),
            *(f"scalar{number}: tl.float64" for number in sorted(body.scalars)),
            "T: tl.constexpr",
        ]
        lines = [
            "group, tile = tl.program_id(0) // T.count, tl.program_id(0) % T.count",
            *map(self._axis, self._layout.axes),
            *self._starts[Level.PROGRAM],
            *self._segments(),
            *self._ends[Level.PROGRAM],
        ]
        return "\n".join([f"def {name}({', '.join(parameters)}):", *_indented(lines), ""])

    def _axis(self, axis: Axis) -> str:
        place = self._layout.axes.index(axis)
        subscript = ", ".join(":" if dim == place else "None" for dim in range(self._layout.rank))
        first = f"tile // {axis.tile_stride} % {axis.tiles} * {axis.block} + " if axis.tiles > 1 else ""
        return f"{axis} = {first}tl.arange(0, {axis.block})[{subscript}]"

    def _segments(self) -> list[str]:
        step = [
            "col, entry, live = advance(indices, order, start, length, done, T)",
            "done += T.steps",
            *(f"index{side} = fetch(side{side} + entry, live, T)" for side in sorted(self._body.sides)),
            *self._starts[Level.ENTRY],
            *self._ends[Level.ENTRY],
        ]
        segments = "segments + 4 * skipped" if self.has_totals else "segments"
        walk = [
            f"row, start, length, slot = segment({segments}, T)",
            *self._starts[Level.ROW],
            "done, longest = 0, tl.max(length)",
            "while done < longest:",
            *_indented(step),
            *self._ends[Level.ROW],
        ]
        if not self.has_totals:
            return walk
        # A total has a partial sum for each group of walkers, so there are few groups, which take turns.
        return [
            "skipped = tl.full((), 0, tl.int64)",
            "while skipped + group * T.walkers < size:",
            *_indented([*walk, "skipped += tl.num_programs(0) // T.count * T.walkers"]),
        ]

    def _add_statements(self) -> None:
        places = {str(axis): place - self._layout.rank for place, axis in enumerate(self._layout.axes)}
        for value, statement in self._body.statements.items():
            if not isinstance(statement, Load):
                text = statement.format_map(places)
            elif self._layout.follows_row(value) and (value.axes or statement.mask):
                mask = statement.mask or "tl.full((), 1, tl.int1)"
                text = f"fetch({statement.address}, {mask}, T).to({self._body.dtype})"
            else:
                mask = f", {statement.mask}, 0" if statement.mask else ""
                text = f"tl.load({statement.address}{mask}).to({self._body.dtype})"
            self._starts[value.level].append(f"{value.name} = {text}")

    def _add_output(self, number: int) -> None:
        node, side, kind = self._body.walk.outputs[number]
        value, axes, layout = self._body.results[number].name, self._body.axes[number], self._layout
        conditions = [condition for axis in axes for condition in along(axis).within(axis.size)]
        zero = f"tl.full({layout.shape([], 1)}, 0, tl.int32)"
        if (tiles := math.prod(axis.tiles for axis in axes)) < layout.tile.count:
            conditions.append(f"({zero} + tile < {tiles})")  # the interpreter cannot broadcast a scalar mask

        # An address must have the rank of the block that is stored.
        offset = position(axes) if axes else zero

        def store(level: Level, tensor: str, row: str, block: str, *exists: str) -> None:
            self._results.append(f"{tensor}{number}")
            address = f"{tensor}{number} + {row}.to(tl.int64) * {node.size} + {offset}"
            mask = " & ".join([*exists, *conditions]) or None
            self._ends[level].append(f"tl.store({address}, {block}, {mask})")

        if side == EDGE:
            store(Level.ENTRY, "out", "entry", value, "live")
            return
        total, level = f"total{number}", Level.PROGRAM if side == SHARED else Level.ROW
        shape = layout.shape(axes, layout.tile.walkers)
        start = "0" if kind == "sum" else "-float('inf')"
        self._starts[level].append(f"{total} = tl.full({shape}, {start}, {self._body.dtype})")
        if kind == "sum":
            self._ends[Level.ENTRY].append(
                f"{total} += tl.sum(tl.where(live, {value}, 0), -1, keep_dims=True)"
            )
        else:
            sign = " * -1.0" if kind == "min" else ""
            self._ends[Level.ENTRY].append(f"{total} = running_max({total}, {value}{sign}, live)")
            self._ends[level].append(f"{total} = tl.where(length > 0, {total}{sign}, 0)")
        if side == SHARED:
            store(level, "parts", "group", f"tl.sum({total}, -2, keep_dims=True)")
        else:
            store(level, "out", "row", total, "(row >= 0)", "(slot < 0)")
            store(level, "parts", "slot", total, "(slot >= 0)")
