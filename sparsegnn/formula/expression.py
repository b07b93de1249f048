"""The expression type. An expression has one value of a fixed shape for each edge.

A *side* is a way to find an edge's row in a tensor. Sides from 0 up are index vectors, such as the edges'
targets, their sources or their types. `EDGE` is the edge's own number, and `SHARED` is one value for all edges.

| op | arguments | data | value |
|---|---|---|---|
| input | | (slot, side) | that operand's row for this edge |
| constant | | the number | |
| scalar | | its number | a number that is given when the program runs |
| keep | | (slot, scalar) | 1 where dropout with that seed and rate keeps the number, else 0 |
| reshape, expand | x | | as in torch; `expand` keeps the rank |
| permute | x | the order | |
| slice | x | (dim, start) | |
| cat | parts | dim | |
| sum, largest | x | dims | over features, keeping the dims; `largest` has no derivative |
| linear | x [..., K], weight [K, N] | | the weight is shared |
| matmul | a [..., M, K], b [..., K, N] | | |
| reduce | x | (kind, side) | the "sum", "max" or "min" over the edges with the same index; 0 for none |
| count | | side | the number of those edges |
| connected | x | side | x, with the rows that no edge reads replaced by one that an edge does |
| centre | x | side | one finite row of x, shared and without a derivative |

All other operations are elementwise, on arguments of the expression's own shape; see `elementwise`. Truth
values are 1 and 0.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

EDGE, SHARED = -1, -2

Shape = tuple[int, ...]

NUMBERS = ("constant", "scalar")
VIEWS = ("reshape", "expand", "permute", "slice")


class Expr:
    """A node of a formula. Equal expressions are one object, so `is` and hashing compare whole formulas."""

    __slots__ = ("__weakref__", "args", "data", "op", "shape", "sides", "size")

    op: str
    args: tuple["Expr", ...]
    shape: Shape
    data: Any
    sides: frozenset[int]  # with which the value varies; empty if it is shared
    size: int

    def __new__(cls, op: str, args: tuple["Expr", ...], shape: Shape, data: Hashable = None) -> "Expr":
        key = op, args, shape, data
        known = _interned.get(key)
        if known is not None:
            return known
        new = object.__new__(cls)
        new.op, new.args, new.shape, new.data = key
        new.sides, new.size = _sides(op, args, data), math.prod(shape)
        return _interned.setdefault(key, new)

    def __add__(self, other: "Operand") -> "Expr":
        return apply("add", self, other)

    def __radd__(self, other: float) -> "Expr":
        return apply("add", other, self)

    def __sub__(self, other: "Operand") -> "Expr":
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> "Expr":
        return apply("sub", other, self)

    def __mul__(self, other: "Operand") -> "Expr":
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> "Expr":
        return apply("mul", other, self)

    def __truediv__(self, other: "Operand") -> "Expr":
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> "Expr":
        return apply("div", other, self)

    def __neg__(self) -> "Expr":
        return apply("neg", self)

    def __repr__(self) -> str:
        return listing([self])


Operand = Expr | float

_interned: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()


def _sides(op: str, args: tuple[Expr, ...], data: Any) -> frozenset[int]:
    if op in ("input", "reduce"):
        return frozenset([data[1]]) - {SHARED}
    if op in ("keep", "count"):
        return frozenset([EDGE if op == "keep" else data])
    return frozenset() if op == "centre" else frozenset().union(*(arg.sides for arg in args))


# Building expressions. Each function leaves out the steps that change nothing. A layer is recorded on every call, so
# those that it uses most are a look-up from the second call on.

_memoised = lru_cache(maxsize=4096)


@_memoised
def operand(slot: int, side: int, shape: Shape) -> Expr:
    """The row of operand `slot` that `side` picks."""
    return Expr("input", (), shape, (slot, side))


@_memoised
def constant(number: float, shape: Shape = ()) -> Expr:
    """A number that becomes part of the kernel."""
    return Expr("constant", (), shape, float(number))


@_memoised
def scalar(number: int) -> Expr:
    """A number that may change from call to call without another kernel."""
    return Expr("scalar", (), (), number)


@_memoised
def broadcast_shape(*shapes: Shape) -> Shape:
    """NumPy's rule. It is a ValueError if the shapes do not fit."""
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        longer = set(sizes) - {1}
        if len(longer) > 1:
            raise ValueError(f"the shapes {shapes} cannot be broadcast")
        result.append(longer.pop() if longer else 1)
    return tuple(result)


@_memoised
def apply(op: str, *operands: Operand) -> Expr:
    """An elementwise operation, with broadcasting. It is computed before any expansion that all operands share."""
    args = [x if isinstance(x, Expr) else constant(x) for x in operands]
    shape = args[0].shape
    if all(x.shape == shape and x.op != "expand" and x.op not in NUMBERS for x in args):
        return Expr(op, tuple(args), shape)
    shape = broadcast_shape(*(x.shape for x in args))
    cores = [reshape(x, ()) if x.op in NUMBERS else x.args[0] if x.op == "expand" else x for x in args]
    small = broadcast_shape((1,) * len(shape), *(x.shape for x in cores))
    return expand(Expr(op, tuple(expand(x, small) for x in cores), small), shape)


@_memoised
def reshape(x: Expr, shape: Shape) -> Expr:
    """The same numbers in row-major order."""
    if x.shape == shape:
        return x
    if x.op in NUMBERS:
        return Expr(x.op, (), shape, x.data)
    if x.op == "expand" and x.args[0].size == 1:
        return expand(reshape(x.args[0], ()), shape)
    return reshape(x.args[0], shape) if x.op == "reshape" else Expr("reshape", (x,), shape)


@_memoised
def expand(x: Expr, shape: Shape) -> Expr:
    """x broadcast to `shape`."""
    if x.op in NUMBERS:
        return reshape(x, shape)
    if x.op == "expand":
        x = x.args[0]
    x = reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    return x if x.shape == shape else Expr("expand", (x,), shape)


def permute(x: Expr, order: Sequence[int]) -> Expr:
    """Dimension d of the result is dimension order[d] of x."""
    shape = tuple(x.shape[dim] for dim in order)
    moved = [dim for dim in order if x.shape[dim] != 1]
    if moved == sorted(moved) or x.op in NUMBERS:
        return reshape(x, shape)
    if x.op == "permute":
        return permute(x.args[0], [x.data[dim] for dim in order])
    return Expr("permute", (x,), shape, tuple(order))


@_memoised
def transpose(x: Expr) -> Expr:
    """x with its last two dimensions swapped."""
    rank = len(x.shape)
    return permute(x, [*range(rank - 2), rank - 1, rank - 2])


def resized(shape: Shape, dim: int, size: int) -> Shape:
    """`shape` with another size in `dim`."""
    return (*shape[:dim], size, *shape[dim + 1 :])


@_memoised
def narrow(x: Expr, dim: int, start: int, length: int) -> Expr:
    """`length` indices of `dim`, from `start`."""
    shape = resized(x.shape, dim, length)
    if shape == x.shape or x.op in NUMBERS:
        return reshape(x, shape)
    if x.op == "expand" and x.args[0].shape[dim] == 1:
        return expand(x.args[0], shape)
    if x.op == "cat" and x.data == dim:
        offset = start
        for part in x.args:
            if offset >= 0 and offset + length <= part.shape[dim]:
                return narrow(part, dim, offset, length)
            offset -= part.shape[dim]
    return Expr("slice", (x,), shape, (dim, start))


def cat(parts: Sequence[Expr], dim: int) -> Expr:
    """The parts one after another along `dim`."""
    parts = [part for part in parts if part.shape[dim]]
    shape = resized(parts[0].shape, dim, sum(part.shape[dim] for part in parts))
    return parts[0] if len(parts) == 1 else Expr("cat", tuple(parts), shape, dim)


def over_features(op: str, x: Expr, dims: Iterable[int]) -> Expr:
    """The "sum" or the "largest" along `dims`, which keep the size 1."""
    long = tuple(sorted(dim for dim in dims if x.shape[dim] != 1))
    shape = tuple(1 if dim in long else size for dim, size in enumerate(x.shape))
    return Expr(op, (x,), shape, long) if long else x


@_memoised
def linear(x: Expr, weight: Expr) -> Expr:
    """x [..., K] times a shared weight [K, N]."""
    return Expr("linear", (x, weight), (*x.shape[:-1], weight.shape[1]))


def matmul(a: Expr, b: Expr) -> Expr:
    """a [..., M, K] times b [..., K, N], with the leading dimensions broadcast."""
    if not b.sides and math.prod(b.shape[:-2]) == 1 and len(b.shape) <= len(a.shape):
        return linear(a, reshape(b, b.shape[-2:]))
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    a, b = expand(a, batch + a.shape[-2:]), expand(b, batch + b.shape[-2:])
    return Expr("matmul", (a, b), (*batch, a.shape[-2], b.shape[-1]))


@_memoised
def reduce(kind: str, x: Expr, side: int) -> Expr:
    """The "sum", "max" or "min" of x over the edges that have the same index on `side`."""
    return Expr("reduce", (x,), x.shape, (kind, side))


@_memoised
def count(side: int) -> Expr:
    """The number of edges that have the same index on `side`."""
    return Expr("count", (), (), side)


# Walking over expressions


def nodes(roots: Iterable[Expr], stop: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Every node once, after its arguments. The arguments of a node for which `stop` holds are left out."""
    done: dict[Expr, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, expanded = pending.pop()
        if node in done:
            continue
        if expanded or (stop is not None and stop(node)):
            done[node] = None
        else:
            pending.append((node, True))
            pending.extend((arg, False) for arg in reversed(node.args))
    return list(done)


def contains(root: Expr, ops: Iterable[str]) -> bool:
    """Whether any node has one of `ops`."""
    return not {node.op for node in nodes([root])}.isdisjoint(ops)


def rebuild(node: Expr, args: Sequence[Expr]) -> Expr:
    """`node` on other arguments of the same shapes."""
    if tuple(args) == node.args:
        return node
    if node.op == "reshape":
        return reshape(args[0], node.shape)
    if node.op == "expand":
        return expand(args[0], node.shape)
    return Expr(node.op, tuple(args), node.shape, node.data)


def transform(roots: Sequence[Expr], change: Callable[[Expr], Expr]) -> list[Expr]:
    """Apply `change` to every node, arguments first."""
    changed: dict[Expr, Expr] = {}
    for node in nodes(roots):
        changed[node] = change(rebuild(node, [changed[arg] for arg in node.args]))
    return [changed[root] for root in roots]


def substitute(roots: Sequence[Expr], replacements: dict[Expr, Expr]) -> list[Expr]:
    """`roots` with each of the given nodes replaced, outermost first."""
    changed = dict(replacements)
    for node in nodes(roots, stop=replacements.__contains__):
        if node not in changed:
            changed[node] = rebuild(node, [changed[arg] for arg in node.args])
    return [changed[root] for root in roots]


def listing(roots: Sequence[Expr]) -> str:
    """The nodes, a line each, and then the roots. Equal formulas have equal listings in every process."""
    names = {node: f"v{number}" for number, node in enumerate(nodes(roots))}
    lines = []
    for node, name in names.items():
        parts = [names[arg] for arg in node.args] + ([] if node.data is None else [repr(node.data)])
        lines.append(f"{name} = {node.op}({', '.join(parts)}): {list(node.shape)}")
    return "\n".join([*lines, ", ".join(names[root] for root in roots)])
