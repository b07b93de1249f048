"""Integer expressions over the feature axes of a block. They say which number of a node each lane holds.

An axis is padded to a power of two. Simplifications are exact in the lanes that are not padding.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sparsegnn.formula.expression import Expr, Shape


@dataclass(frozen=True)
class Axis:
    """It counts to `size`, in tiles of `block` lanes. `copy` tells apart axes that are otherwise equal."""

    size: int
    block: int
    tile_stride: int = 1  # the programs from one tile to the next
    copy: int = 0

    @property
    def tiles(self) -> int:
        """The number of tiles."""
        return -(-self.size // self.block)

    @property
    def axes(self) -> frozenset["Axis"]:
        """Itself."""
        return frozenset([self])

    def highest(self, padded: bool) -> int:
        """Its last value, with or without the padding."""
        return (self.tiles * self.block if padded else self.size) - 1

    def __str__(self) -> str:
        tiling = f"_by{self.block}_{self.tile_stride}" if self.tiles > 1 else ""
        return f"f{self.size}_{self.copy}{tiling}"


@dataclass(frozen=True)
class _Division:
    """The quotient or remainder of an index that is never negative."""

    index: "Index"
    operator: str
    divisor: int

    @property
    def axes(self) -> frozenset[Axis]:
        return self.index.axes

    def highest(self, padded: bool) -> int:
        return self.divisor - 1 if self.operator == "%" else self.index.highest(padded) // self.divisor

    def __str__(self) -> str:
        return f"({self.index} {self.operator} {self.divisor})"


@dataclass(frozen=True)
class Index:
    """`lowest` plus a sum of terms with positive factors. No term is negative."""

    lowest: int = 0
    terms: tuple[tuple[Axis | _Division, int], ...] = ()  # by falling factor

    @property
    def axes(self) -> frozenset[Axis]:
        """The axes along which it varies."""
        return frozenset().union(*(term.axes for term, _ in self.terms))

    def highest(self, padded: bool) -> int:
        """A bound on its values, with or without the padding."""
        return self.lowest + sum(term.highest(padded) * factor for term, factor in self.terms)

    def within(self, size: int) -> list[str]:
        """The conditions for lying in [0, size), less those that hold in every lane."""
        conditions = [f"({self} >= 0)"] if self.lowest < 0 else []
        return [*conditions, f"({self} < {size})"] if self.highest(padded=True) >= size else conditions

    def __add__(self, other: "Index") -> "Index":
        factors = dict(self.terms)
        for term, factor in other.terms:
            factors[term] = factors.get(term, 0) + factor
        terms = sorted(factors.items(), key=lambda item: (-item[1], str(item[0])))
        return Index(self.lowest + other.lowest, tuple(terms))

    def __mul__(self, scale: int) -> "Index":
        return Index(self.lowest * scale, tuple((term, factor * scale) for term, factor in self.terms))

    def __divmod__(self, divisor: int) -> tuple["Index", "Index"]:
        multiples = tuple((term, factor // divisor) for term, factor in self.terms if factor % divisor == 0)
        quotient = Index(self.lowest // divisor, multiples)
        rest = Index(self.lowest % divisor, tuple(item for item in self.terms if item[1] % divisor))
        if rest.highest(padded=False) < divisor:
            return quotient, rest
        return quotient + along(_Division(rest, "//", divisor)), along(_Division(rest, "%", divisor))

    def __str__(self) -> str:
        parts = [str(term) if factor == 1 else f"{term} * {factor}" for term, factor in self.terms]
        if self.lowest or not parts:
            parts.append(str(self.lowest))
        text = " + ".join(parts)
        return f"({text})" if " " in text else text


def along(term: Axis | _Division) -> Index:
    """The index that is just `term`."""
    return Index(0, ((term, 1),))


def lanes(axes: Iterable[Axis]) -> int:
    """The size of a block with these axes."""
    return math.prod(axis.block for axis in axes)


def flatten(coordinates: Sequence[Index], shape: Sequence[int]) -> Index:
    """The row-major position of `coordinates`. Those of dimensions of size 1 are ignored, which broadcasts."""
    flat = Index()
    for coordinate, size in zip(coordinates, shape, strict=True):
        if size > 1:
            flat = flat * size + coordinate
    return flat


def unflatten(flat: Index, shape: Shape) -> list[Index]:
    """The coordinates of a row-major position."""
    coordinates = [Index()] * len(shape)
    long = [dim for dim, size in enumerate(shape) if size > 1]
    for dim in reversed(long[1:]):
        flat, coordinates[dim] = divmod(flat, shape[dim])
    if long:
        coordinates[long[0]] = flat
    return coordinates


def new_axes(sizes: Sequence[int], taken: Iterable[Axis] = (), most_lanes: float = math.inf) -> list[Axis]:
    """Distinct axes of these sizes, none of them `taken`, in tiles if they would have more than `most_lanes`.

    Equal requests get equal axes, so that they share what is computed along them.
    """
    tiled: list[Axis] = []
    for size in reversed(sizes):
        block = int(min(1 << (size - 1).bit_length(), most_lanes / lanes(tiled)))
        tile_stride = math.prod(axis.tiles for axis in tiled) if block < size else 1
        tiled.insert(0, Axis(size, block, tile_stride))
    axes: list[Axis] = []
    for axis in tiled:
        while axis in axes or axis in taken:
            axis = Axis(axis.size, axis.block, axis.tile_stride, axis.copy + 1)
        axes.append(axis)
    return axes


class Factors:
    """How to divide the dimensions of nodes into axes, so that the reshapes beneath them need no division.

    A row of 64 that was [8, 8] gets two axes. With one, a sum for each head would be repeated in 64 lanes.
    """

    def __init__(self, nodes: Iterable[Expr]) -> None:
        self._strides: dict[Expr, list[set[int]]] = {}  # for each dimension, those at which to divide it
        for node in nodes:
            self._strides[node] = [self._inherited(node, dim) for dim in range(len(node.shape))]

    def _inherited(self, node: Expr, dim: int) -> set[int]:
        size = node.shape[dim]
        if node.op != "reshape":
            source = node.data[dim] if node.op == "permute" else dim
            return set().union(*(self._strides[x][source] for x in node.args if x.shape[source] == size))
        (x,), unit = node.args, math.prod(node.shape[dim + 1 :])
        flat = {
            stride * math.prod(x.shape[source + 1 :])
            for source, strides in enumerate(self._strides[x])
            for stride in (1, *strides)
        }
        return {stride // unit for stride in flat if stride % unit == 0 and size * unit % stride == 0}

    def of(self, node: Expr, dims: Iterable[int]) -> list[int]:
        """Sizes above 1, outermost first, whose product is that of these dimensions."""
        factors = []
        for dim in dims:
            rest = node.shape[dim]
            for stride in sorted({1, *self._strides[node][dim]}, reverse=True):
                if stride < rest and rest % stride == 0:
                    factors.append(rest // stride)
                    rest = stride
        return factors
