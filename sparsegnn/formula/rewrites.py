"""Rewrites that take work off the edges. Each rule maps a node to a cheaper one, or to None."""

from collections.abc import Callable, Sequence
from functools import reduce as fold
from operator import add
from typing import NamedTuple

from sparsegnn.formula import expression as e
from sparsegnn.formula.elementwise import less, where
from sparsegnn.formula.expression import Expr

_NARROW = 16  # numbers, such as coordinates: their difference is cheap to map on the edge


class Setting(NamedTuple):
    """What the rewrites know about a call."""

    degrees: tuple[int, ...]  # each side's edges for one row, rounded down to a power of two or to 0
    precise: bool  # whether all operands are float32 or wider
    differentiated: bool  # whether there may be a backward pass

    @property
    def few_rows(self) -> frozenset[int]:
        """The sides that have no more rows than there are edges."""
        return frozenset(side for side, degree in enumerate(self.degrees) if degree)


def rewritten(roots: Sequence[Expr], setting: Setting) -> list[Expr]:
    """`roots` after all rules."""
    return e.transform(roots, lambda node: _rewrite(node, setting))


def on_few_rows(x: Expr, setting: Setting) -> bool:
    """Whether x depends on one index alone, so that it can be computed once for each row of that side."""
    return len(x.sides) == 1 and x.sides <= setting.few_rows


def on_connected_rows(x: Expr, setting: Setting) -> Expr:
    """x, for computing on all rows of its side. A row that no edge reads could give a parameter a NaN gradient."""
    if not setting.differentiated:
        return x
    leaves = e.nodes([x], stop=lambda node: node.op in ("reduce", "connected", "centre"))
    inputs = [node for node in leaves if node.op == "input" and node.sides]
    untouched = {node: node for node in leaves if node.op in ("reduce", "connected", "centre")}
    replacements = {node: Expr("connected", (node,), node.shape, node.data[1]) for node in inputs}
    return e.substitute([x], untouched | replacements)[0]


def _rewrite(node: Expr, setting: Setting) -> Expr:
    for rule in _RULES.get(node.op, ()):
        if (better := rule(node, setting)) is not None:
            return better
    return node


def _reduce(kind: str, x: Expr, side: int, setting: Setting) -> Expr:
    return _rewrite(e.reduce(kind, x, side), setting)


# Linear maps


def _split_linear(node: Expr, setting: Setting) -> Expr | None:
    """A map of cat[x_i, x_j - x_i, e] is a sum of maps, of which most depend on one end alone."""
    x, weight = node.args
    terms = [] if len(x.sides) < 2 else _linear_terms(x, weight, setting)
    if len(terms) < 2 or not any(on_few_rows(term, setting) for term in terms):
        return None
    groups: dict[frozenset[int], list[Expr]] = {}
    for term in terms:
        groups.setdefault(term.sides, []).append(term)
    return fold(add, (fold(add, group) for group in groups.values()))


def _linear_terms(x: Expr, weight: Expr, setting: Setting) -> list[Expr]:
    if len(x.sides) > 1 and len(parts := _parts(x)) > 1:
        terms, start = [], 0
        for part in parts:
            terms += _linear_terms(part, e.narrow(weight, 0, start, part.shape[-1]), setting)
            start += part.shape[-1]
        return terms
    if x.op in ("add", "sub") and len(x.sides) == 2 and setting.precise and x.shape[-1] > _NARROW:
        a, b = x.args
        if on_few_rows(a, setting) and on_few_rows(b, setting):
            # Far from the origin, the two maps would be large and their difference mostly rounding.
            centre = Expr("centre", (a,), a.shape, min(a.sides))
            return [
                e.linear(a - centre, weight),
                e.linear(b + centre if x.op == "add" else centre - b, weight),
            ]
    if x.op == "expand" and x.args[0].shape[-1] == x.shape[-1]:
        return [e.expand(e.linear(x.args[0], weight), (*x.shape[:-1], weight.shape[1]))]
    return [_rewrite(e.linear(x, weight), setting) if len(x.sides) < 2 else e.linear(x, weight)]


def _parts(x: Expr) -> list[Expr]:
    """What x is joined from along its last dimension, also under views that leave that dimension alone."""
    last = len(x.shape) - 1
    if x.op == "cat" and x.data == last:
        return list(x.args)
    if x.op not in ("reshape", "expand", "slice") or x.args[0].shape[-1:] != x.shape[-1:]:
        return [x]
    return [_viewed_like(x, part) for part in _parts(x.args[0])]


def _viewed_like(view: Expr, x: Expr) -> Expr:
    """`view` of an x that differs from its own argument in the last dimension, which it leaves alone."""
    shape = (*view.shape[:-1], x.shape[-1])
    if view.op == "slice":
        dim, start = view.data
        return e.narrow(x, dim, start, view.shape[dim])
    return e.reshape(x, shape) if view.op == "reshape" else e.expand(x, shape)


def _as_affine(x: Expr) -> tuple[Expr, Expr, Expr | None] | None:
    """x as (argument, weight, shared bias) of a linear map, if it is one with a single row."""
    while x.op == "reshape":
        x = x.args[0]
    bias = None
    if x.op == "add" and not x.args[1].sides:
        x, bias = x.args
    return (x.args[0], x.args[1], bias) if x.op == "linear" and x.size == x.shape[-1] else None


def _compose_maps(node: Expr, setting: Setting) -> Expr | None:
    """Two maps of narrow edge features in a row are one narrow map."""
    x, outer = node.args
    inner = _as_affine(x) if x.size == x.shape[-1] and x.sides and setting.precise else None
    if inner is None or on_few_rows(x, setting) or inner[0].size > x.size:
        return None
    argument, weight, bias = inner
    out = e.reshape(e.linear(argument, e.linear(weight, outer)), node.shape)
    return out if bias is None else out + e.linear(e.reshape(bias, x.shape), outer)


# Reductions


def _reduce_before_views(node: Expr, setting: Setting) -> Expr | None:
    (x,), (kind, side) = node.args, node.data
    if x.op not in ("reshape", "expand", "permute", "cat"):
        return None
    return e.rebuild(x, [_reduce(kind, arg, side, setting) for arg in x.args])


def _sum_of_shared(node: Expr, setting: Setting) -> Expr | None:
    (x,), (kind, side) = node.args, node.data
    return e.count(side) * x if kind == "sum" and not x.sides else None


def _normalise_after_sum(node: Expr, setting: Setting) -> Expr | None:
    """A factor that is itself a reduction, as a softmax's denominator is, can wait. Both then share a pass."""
    (x,), (kind, side) = node.args, node.data
    found = _without_row_factor(x, side) if kind == "sum" else None
    if found is None:
        return None
    rest, op, factor = found
    has_edges = less(0, e.count(side))
    factor = where(has_edges, on_connected_rows(factor, setting), 1)
    return e.apply(op, _reduce("sum", rest, side, setting), factor)


def _without_row_factor(x: Expr, side: int) -> tuple[Expr, str, Expr] | None:
    """x as (rest, "mul" or "div", factor), for a factor that has a reduction over `side` and nothing else."""
    if x.op in ("reshape", "expand"):
        found = _without_row_factor(x.args[0], side)
        if found is None:
            return None
        return e.rebuild(x, found[:1]), found[1], e.rebuild(x, found[2:])
    if x.op not in ("mul", "div"):
        return None
    a, b = x.args
    for rest, factor in [(a, b)] if x.op == "div" else [(a, b), (b, a)]:
        if factor.sides == {side} and e.contains(factor, ["reduce"]):
            return rest, x.op, factor
        if (found := _without_row_factor(rest, side)) is not None:
            return e.apply(x.op, found[0], factor), *found[1:]
    return None


def _map_after_sum(node: Expr, setting: Setting) -> Expr | None:
    """A linear map that ends a message commutes with the sum, also under a weight or beside other terms."""
    (x,), (kind, side) = node.args, node.data
    if kind != "sum" or side not in setting.few_rows or not _ends_in_map(x, setting):
        return None
    if x.op == "linear":
        return e.linear(_reduce("sum", x.args[0], side, setting), x.args[1])
    if x.op in ("add", "sub"):
        return e.apply(x.op, *(_reduce("sum", arg, side, setting) for arg in x.args))
    weight, mapped = x.args if _ends_in_map(x.args[1], setting) and _is_weight(x.args[0]) else x.args[::-1]
    weight = e.reshape(weight, ()) if weight.op in e.NUMBERS else weight.args[0]
    if mapped.op == "linear":
        return _reduce("sum", e.linear(weight * mapped.args[0], mapped.args[1]), side, setting)
    if mapped.op == "mul":
        inner, rest = mapped.args if _is_weight(mapped.args[0]) else mapped.args[::-1]
        return _reduce("sum", (e.expand(weight, x.shape) * inner) * rest, side, setting)
    return _reduce("sum", e.apply(mapped.op, *(weight * arg for arg in mapped.args)), side, setting)


def _ends_in_map(x: Expr, setting: Setting) -> bool:
    if not x.sides or on_few_rows(x, setting):
        return False
    if x.op in ("add", "sub"):
        return any(_ends_in_map(arg, setting) for arg in x.args)
    if x.op == "mul":
        a, b = x.args
        return (_is_weight(a) and _ends_in_map(b, setting)) or (_is_weight(b) and _ends_in_map(a, setting))
    return x.op == "linear"


def _is_weight(x: Expr) -> bool:
    """Whether x is the same along its last dimension."""
    return x.op in e.NUMBERS or (x.op == "expand" and x.args[0].shape[-1] == 1)


def _generated_weight_after_sum(node: Expr, setting: Setting) -> Expr | None:
    """x times a matrix that is a linear map of h, as in NNConv, is a linear map of their outer product."""
    (message,), (kind, side) = node.args, node.data
    if kind != "sum" or message.op != "matmul" or side not in setting.few_rows:
        return None
    x, matrix = message.args
    affine = _as_affine(matrix) if x.size == x.shape[-1] and matrix.sides else None
    if affine is None:
        return None
    (h, weight, bias), width = affine, message.size
    if h.size > width * setting.degrees[side]:  # the rows' outer products would outweigh the edges' matrices
        return None
    outer = e.reshape(e.reshape(h, (h.size, 1)) * e.reshape(x, (1, x.size)), (1, h.size * x.size))
    out = e.linear(_reduce("sum", outer, side, setting), e.reshape(weight, (outer.size, width)))
    if bias is not None:
        total = e.reshape(_reduce("sum", x, side, setting), (1, x.size))
        out += e.linear(total, e.reshape(bias, (x.size, width)))
    return e.reshape(out, node.shape)


def _shared_factor_after_sum(node: Expr, setting: Setting) -> Expr | None:
    """The sum of weight * bias needs the sum of the weights only."""
    (x,), (kind, side) = node.args, node.data
    if kind != "sum" or x.op != "mul":
        return None
    for weight, shared in x.args, x.args[::-1]:
        if not shared.sides and weight.op == "expand":
            return _reduce("sum", weight, side, setting) * shared
    return None


_RULES: dict[str, list[Callable[[Expr, Setting], Expr | None]]] = {
    "linear": [_split_linear, _compose_maps],
    "reduce": [
        _sum_of_shared,
        _reduce_before_views,
        _normalise_after_sum,
        _map_after_sum,
        _generated_weight_after_sum,
        _shared_factor_after_sum,
    ],
}
