"""The derivative of a program, which is a program again."""

import math
from collections.abc import Sequence
from functools import lru_cache

from sparsegnn.formula import expression as e
from sparsegnn.formula.elementwise import DERIVATIVES, equal
from sparsegnn.formula.expression import Expr
from sparsegnn.formula.program import Output, Program

# A derivative's operands are the program's own n, then its m results, then their m gradients.


@lru_cache(maxsize=1024)
def ties(program: Program, operands: int, numbers: tuple[int, ...]) -> Program:
    """For each of the maxima and minima `numbers`, how many edges have its value."""
    outputs = [Output(_wins(program, operands, number), program.outputs[number].side) for number in numbers]
    return Program(outputs, program)


@lru_cache(maxsize=1024)
def gradients(
    program: Program, needs: tuple[bool, ...], given: tuple[bool, ...]
) -> tuple[Program, tuple[int, ...]]:
    """The gradients of the operands that `needs` flags, and their slots. Those that are zero are left out.

    `given` flags the results that have a gradient. That of a maximum or minimum comes divided by its `ties`.
    """
    seeds = []
    for number, (value, side, kind) in enumerate(program.outputs):
        if given[number]:
            grad = e.operand(len(needs) + len(given) + number, side, value.shape)
            seeds.append((value, grad if kind == "sum" else _wins(program, len(needs), number) * grad))
    adjoints = _backpropagate(seeds, program.nodes, needs)
    inputs = [node for node in program.inputs if node in adjoints]
    outputs = [Output(adjoints[node], node.data[1]) for node in inputs]
    return Program(outputs, program), tuple(node.data[0] for node in inputs)


def _wins(program: Program, operands: int, number: int) -> Expr:
    value, side, _ = program.outputs[number]
    return equal(value, e.operand(operands + number, side, value.shape))


def _backpropagate(
    seeds: Sequence[tuple[Expr, Expr]], order: Sequence[Expr], needs: Sequence[bool]
) -> dict[Expr, Expr]:
    active: set[Expr] = set()
    for node in order:
        if needs[node.data[0]] if node.op == "input" else not active.isdisjoint(node.args):
            active.add(node)
    adjoints: dict[Expr, Expr] = {}

    def accumulate(node: Expr, grad: Expr | None) -> None:
        if grad is not None and node in active:
            adjoints[node] = adjoints[node] + grad if node in adjoints else grad

    for value, grad in seeds:
        accumulate(value, grad)
    for node in reversed(order):
        if node in adjoints:
            for arg, share in zip(node.args, _shares(node, adjoints[node]), strict=False):
                accumulate(arg, share)
    return adjoints


def _shares(node: Expr, grad: Expr) -> Sequence[Expr | None]:
    """Each argument's gradient, from the gradient of `node`."""
    if node.op in DERIVATIVES:
        return DERIVATIVES[node.op](grad, node, *node.args)
    match node.op, node.args:
        case "reshape", (x,):
            return [e.reshape(grad, x.shape)]
        case "expand", (x,):
            return [e.over_features("sum", grad, [dim for dim, size in enumerate(x.shape) if size == 1])]
        case "sum", (x,):
            return [e.expand(grad, x.shape)]
        case "permute", (x,):
            return [e.permute(grad, [node.data.index(dim) for dim in range(len(x.shape))])]
        case "slice", (x,):
            dim, start = node.data
            rest = x.shape[dim] - start - node.shape[dim]
            before, after = (e.constant(0, e.resized(x.shape, dim, size)) for size in (start, rest))
            return [e.cat([before, grad, after], dim)]
        case "cat", parts:
            sizes = [part.shape[node.data] for part in parts]
            return [e.narrow(grad, node.data, sum(sizes[:k]), size) for k, size in enumerate(sizes)]
        case "linear", (x, weight):
            inner, width = weight.shape
            rows = math.prod(x.shape[:-1])
            d_weight = e.matmul(e.transpose(e.reshape(x, (rows, inner))), e.reshape(grad, (rows, width)))
            return [e.linear(grad, e.transpose(weight)), d_weight]
        case "matmul", (a, b):
            return [e.matmul(grad, e.transpose(b)), e.matmul(e.transpose(a), grad)]
    return []
