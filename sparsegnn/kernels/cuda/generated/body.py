"""The statements that compute a pass's values.

A node is printed on demand, for an `Index` into its flattened shape. Views only change the index, and a feature
sum adds axes. Lanes of padding hold anything: loads stay in bounds, and reductions and stores mask them.
"""

import math
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

from sparsegnn.formula import EDGE, SHARED, Expr
from sparsegnn.formula.elementwise import PRIMITIVES
from sparsegnn.formula.expression import nodes
from sparsegnn.kernels.cuda.blocks import INTERPRETED
from sparsegnn.kernels.cuda.generated.indices import Axis, Factors, Index, along, flatten, new_axes, unflatten
from sparsegnn.kernels.cuda.generated.passes import Pass
from sparsegnn.kernels.cuda.tiles import ROW_BLOCK

LARGEST_BLOCK = 4096  # lanes for one entry

_COMPARISONS = {"lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}", "ne": "{} != {}"}
# On a GPU `tl.exp` is an approximation, as are `/` and `tl.sqrt` in float32. Triton's -x is 0 - x, never -0.
_LIBRARY = "tl" if INTERPRETED else "libdevice"
_FLOAT64 = {
    **{name: f"{_LIBRARY}.{name}({{}})" for name in ("exp", "log", "floor", "erf", "sin", "cos")},
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}"},
    **{"neg": "{} * -1.0", "sqrt": "tl.sqrt({})", **_COMPARISONS},
}
_FLOAT32 = _FLOAT64 | {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}


class Level(IntEnum):
    """How often a value changes, and so in which loop it is computed."""

    PROGRAM = 0
    ROW = 1
    ENTRY = 2


class Value(NamedTuple):
    """A variable of the kernel."""

    name: str
    level: Level
    axes: frozenset[Axis]
    is_boolean: bool = False


class Load(NamedTuple):
    """The right side of a load. How it is spelled depends on the layout, which is known last."""

    address: str
    mask: str
    position: Index


class Body:
    """The statements of one pass. The operands in the slots `strided` come with their strides."""

    def __init__(self, walk: Pass, strided: frozenset[int] = frozenset()) -> None:
        self.walk, self.strided = walk, strided
        self.dtype = "tl.float64" if walk.double else "tl.float32"
        # In the text, {f8_0} stands for the position of that axis.
        self.statements: dict[Value, str | Load] = {}
        self.slots: set[int] = set()
        self.scalars: set[int] = set()
        self.rates: set[int] = set()  # the scalars that are rates of dropout
        self.sides: set[int] = set()  # whose indices are read by entry
        self.strides: set[tuple[int, int]] = set()  # (slot, dimension)
        self._by_text: dict[str | Load, Value] = {}
        self._by_node: dict[tuple[Expr, Index], Value] = {}

        order = nodes(output.value for output in walk.outputs.values())
        self._factors = Factors(order)
        # Every tile would repeat a feature sum.
        has_sums = any(node.op in ("sum", "largest") and node not in walk.ordered for node in order)
        self.axes: dict[int, list[Axis]] = {}  # of each output
        self.results: dict[int, Value] = {}
        for number, (node, _, _) in walk.outputs.items():
            sizes = self._factors.of(node, range(len(node.shape)))
            self.axes[number] = new_axes(sizes, most_lanes=LARGEST_BLOCK if has_sums else ROW_BLOCK)
            self.results[number] = self._number(self._value(node, position(self.axes[number])))

    @property
    def blocks(self) -> list[frozenset[Axis]]:
        """The feature axes of every variable and output."""
        return [*(value.axes for value in self.statements), *map(frozenset, self.axes.values())]

    def _assign(
        self, text: str | Load, level: Level, axes: frozenset[Axis] = frozenset(), is_boolean: bool = False
    ) -> Value:
        if text not in self._by_text:
            self._by_text[text] = Value(f"v{len(self.statements)}", level, axes, is_boolean)
            self.statements[self._by_text[text]] = text
        return self._by_text[text]

    def _call(
        self, template: str, args: Sequence[Value], axes: Iterable[Axis] = (), is_boolean: bool = False
    ) -> Value:
        text = template.format(*(arg.name for arg in args))
        level = max((arg.level for arg in args), default=Level.PROGRAM)
        return self._assign(text, level, frozenset(axes).union(*(arg.axes for arg in args)), is_boolean)

    def _number(self, value: Value) -> Value:
        return self._call(f"{{}}.to({self.dtype})", [value]) if value.is_boolean else value

    def _value(self, root: Expr, index: Index) -> Value:
        """Elementwise nodes share the index, so a long chain of them needs no recursion."""
        if root.size == 1:
            index = Index()
        known = self._by_node
        for node in nodes([root], stop=lambda node: node.op not in PRIMITIVES or (node, index) in known):
            if (node, index) in known:
                continue
            if node.op in PRIMITIVES:
                known[node, index] = self._elementwise(node.op, [known[arg, index] for arg in node.args])
            else:
                known[node, index] = self._indexed(node, index) if node.args else self._leaf(node, index)
        return known[root, index]

    def _elementwise(self, op: str, args: list[Value]) -> Value:
        if op == "where":
            template = "tl.where({}, {}, {})" if args[0].is_boolean else "tl.where({} != 0, {}, {})"
            return self._call(template, [args[0], *map(self._number, args[1:])])
        template = (_FLOAT64 if self.walk.double else _FLOAT32)[op]
        return self._call(template, [self._number(arg) for arg in args], is_boolean=op in _COMPARISONS)

    def _leaf(self, node: Expr, index: Index) -> Value:
        if node.op == "constant":  # a bare literal would be rounded to float32
            literal = repr(node.data) if math.isfinite(node.data) else f"float('{node.data}')"
            return self._assign(f"tl.full((), {literal}, {self.dtype})", Level.PROGRAM)
        if node.op == "scalar":
            self.scalars.add(node.data)
            return self._assign(f"tl.full((), scalar{node.data}, {self.dtype})", Level.PROGRAM)
        self.slots.add(node.data[0])
        if node.op == "input":
            return self._input(node, index)
        slot, rate = node.data
        self.rates.add(rate)
        head = index if index.terms else f"tl.full((), {index}, tl.int32)"
        return self._assign(
            f"is_kept(x{slot}, threshold{rate}, entry, {head})", Level.ENTRY, index.axes, True
        )

    def _input(self, node: Expr, index: Index) -> Value:
        slot, side = node.data
        if not index.terms and index.within(node.size):  # only in a part of a `cat` that no lane takes
            index = Index()
        level, row, conditions = self._row(side)
        if slot in self.strided:
            coordinates = unflatten(index, node.shape)
            self.strides.update((slot, dim) for dim in range(len(node.shape) + 1))
            offsets = [f"{row}.to(tl.int64) * stride{slot}_0"]
            for dim, coordinate in enumerate(coordinates):
                offsets.append(f"{coordinate} * tl.full((), stride{slot}_{dim + 1}, tl.int64)")
                conditions += coordinate.within(node.shape[dim])
        else:
            offsets = [f"{row}.to(tl.int64) * {node.size}", str(index)] if row else [str(index)]
            conditions += index.within(node.size)
        load = Load(" + ".join([f"x{slot}", *offsets]), " & ".join(conditions), index)
        return self._assign(load, level, index.axes)

    def _row(self, side: int) -> tuple[Level, str, list[str]]:
        """The level and the variable of the row on `side`, and where it exists."""
        if side == SHARED:
            return Level.PROGRAM, "", []
        if side == self.walk.side:
            return Level.ROW, "row", ["(length > 0)"]
        if side in (EDGE, self.walk.gathered):
            return Level.ENTRY, "entry" if side == EDGE else "col", ["live"]
        self.sides.add(side)
        return Level.ENTRY, f"index{side}", ["live"]

    def _indexed(self, node: Expr, index: Index) -> Value:
        x = node.args[0]
        if node.op == "reshape":
            return self._value(x, index)
        coordinates = unflatten(index, node.shape)
        match node.op:
            case "cat":
                return self._cat(node, coordinates)
            case "sum" | "largest":
                return self._over_features(node, coordinates)
            case "permute":
                coordinates = [coordinates[node.data.index(dim)] for dim in range(len(x.shape))]
            case "slice":
                coordinates[node.data[0]] += Index(node.data[1])
            case op if op != "expand":
                raise ValueError(f"a lowered program has no {op!r}")
        return self._value(x, flatten(coordinates, x.shape))

    def _cat(self, node: Expr, coordinates: list[Index]) -> Value:
        dim, start = node.data, 0
        place = coordinates[dim]
        # Lanes beyond the ends are discarded later, and take the nearest part meanwhile.
        low, high = (min(max(n, 0), node.shape[dim] - 1) for n in (place.lowest, place.highest(padded=False)))
        result = None
        for part in node.args:
            if start <= high and low < start + part.shape[dim]:
                coordinates[dim] = place + Index(-start)
                value = self._number(self._value(part, flatten(coordinates, part.shape)))
                if result is not None:
                    value = self._call(
                        f"tl.where({place} < {start}, {{}}, {{}})", [result, value], place.axes
                    )
                result = value
            start += part.shape[dim]
        assert result is not None
        return result

    def _over_features(self, node: Expr, coordinates: list[Index]) -> Value:
        (x,), dims = node.args, node.data

        def term(number: Index) -> Value:
            inner = dict(zip(dims, unflatten(number, tuple(x.shape[dim] for dim in dims)), strict=True))
            index = flatten([inner.get(dim, outer) for dim, outer in enumerate(coordinates)], x.shape)
            return self._number(self._value(x, index))

        if node in self.walk.ordered:
            total = term(Index())
            for number in range(1, x.size // node.size):
                total = self._elementwise("add", [total, term(Index(number))])
            return total
        axes = new_axes(self._factors.of(x, dims), taken=flatten(coordinates, node.shape).axes)
        total = term(position(axes))
        for axis in axes:
            if node.op == "largest":
                text = f"largest({total.name}, {axis} < {axis.size}, {{{axis}}})"
            else:
                if axis.size < axis.block or axis not in total.axes:
                    total = self._call(f"tl.where({axis} < {axis.size}, {{}}, 0)", [total], [axis])
                text = f"tl.sum({total.name}, {{{axis}}}, keep_dims=True)"
            total = self._assign(text, total.level, total.axes - {axis})
        return total


def position(axes: Sequence[Axis]) -> Index:
    """The row-major position in a block with these axes."""
    return flatten([along(axis) for axis in axes], [axis.size for axis in axes])
