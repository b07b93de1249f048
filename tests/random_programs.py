"""Random programs with operands, and their values and gradients by plain autograd on gathered tensors."""

import math
import random
from typing import NamedTuple

import torch

from sparsegnn import Pattern
from sparsegnn.formula import EDGE, SHARED, Output, Program, derivative
from sparsegnn.formula import expression as e
from sparsegnn.formula.elementwise import less, where
from sparsegnn.kernels.torch_calls import Inputs, TorchCalls

SCALARS = (0.3, -1.7, 2.0)  # the first is dropout's rate
SHAPES = [(), (1,), (3,), (7,), (16,), (40,), (2, 5), (4, 8), (3, 17), (2, 3, 4)]


class Case(NamedTuple):
    sides: tuple  # entries, their transpose, and one look-up
    program: Program
    operands: list

    def evaluate(self, backend, program, dtype, operands):
        return backend.evaluate(self.sides[0], self.sides[2:], program, dtype, SCALARS, *operands)


def random_sides(rows, cols, edges, device, table=4):
    """Skewed and unsorted, with repeats and an empty last row and column."""
    row, col = ((torch.rand(edges) ** 2 * (size - 1)).long().to(device) for size in (rows, cols))
    entries = Pattern(row, col, (rows, cols)).structure
    kinds = torch.randint(table - 1, (edges,)).to(device)
    return entries, entries.T, Pattern(kinds, col, (table, cols)).structure


class Builder:
    def __init__(self, seed, sides, dtype):
        self.chance, self.sides, self.dtype, self.operands = random.Random(seed), sides, dtype, []

    def input(self, shape, side=None):
        side = self.chance.choice([0, 0, 1, 1, 1, 2, EDGE, EDGE, SHARED]) if side is None else side
        rows = () if side == SHARED else (self.sides[0].nnz if side == EDGE else self.sides[side].shape[0],)
        self.operands.append(torch.randn(rows + shape).to(self.sides[0].device, self.dtype))
        return e.operand(len(self.operands) - 1, side, shape)

    def value(self, shape, depth):
        chance = self.chance
        if depth == 0:
            return self.input(shape)

        def child(shape=shape):
            return self.value(shape, chance.randrange(depth))

        dim = chance.randrange(len(shape)) if shape else None
        choices = [
            lambda: e.apply(chance.choice(["add", "sub", "mul", "maximum", "minimum"]), child(), child()),
            lambda: child() * child(tuple(size if chance.random() < 0.5 else 1 for size in shape)),
            lambda: child() / (e.apply("abs", child()) + 0.5),
            lambda: e.apply(chance.choice(["neg", "relu", "sigmoid", "tanh", "erf", "sin", "cos"]), child()),
            lambda: e.apply(chance.choice(["exp", "expm1"]), e.apply("tanh", child())),
            lambda: e.apply(chance.choice(["log", "log1p", "sqrt"]), e.apply("abs", child()) + 0.1),
            lambda: e.apply("pow", e.apply("abs", child()) + 0.1, e.scalar(1)),
            lambda: where(less(child(), 0.1), child(), child() * e.scalar(2)),
            lambda: child() * self.keep(shape),
            lambda: e.reshape(child((math.prod(shape),)), shape),
            lambda: e.reshape(e.over_features("sum", child((*shape, 3)), [len(shape)]), shape),
        ]
        if shape:
            size, inner = shape[dim], chance.choice([1, 3, 8])
            choices += [
                lambda: e.narrow(child(e.resized(shape, dim, size + 3)), dim, 2, size),
                lambda: e.cat(
                    [child(e.resized(shape, dim, n)) for n in (size // 3, size - size // 3) if n], dim
                ),
                lambda: e.permute(child(shape[::-1]), range(len(shape) - 1, -1, -1)),
                lambda: (x := child()) - e.over_features(chance.choice(["sum", "largest"]), x, [dim]),
                lambda: e.linear(child((*shape[:-1], inner)), self.input((inner, shape[-1]), SHARED)),
            ]
        if len(shape) > 1:
            choices.append(
                lambda: e.matmul(child((*shape[:-1], inner)), child((*shape[:-2], inner, shape[-1])))
            )
        return chance.choice(choices)()

    def keep(self, shape):
        self.operands.append(torch.randint(1 << 62, ()).to(self.sides[0].device))
        return e.Expr("keep", (), shape, (len(self.operands) - 1, 0))


def random_case(seed, sides, dtype=torch.float64):
    """Up to three outputs, of any kind and on any side."""
    torch.manual_seed(seed)
    builder, outputs = Builder(seed, sides, dtype), []
    for _ in range(builder.chance.choice([1, 1, 2, 3])):
        side = builder.chance.choice([0, 0, 0, 1, 2, EDGE, SHARED])
        kind = builder.chance.choice(["sum", "sum", "max", "min"]) if side >= 0 else "sum"
        outputs.append(Output(builder.value(builder.chance.choice(SHAPES), 3), side, kind))
    return Case(sides, Program(outputs), builder.operands)


def by_autograd(case, operands):
    """The outputs in float64, from whole gathered tensors."""
    nnz, device = case.sides[0].nnz, case.sides[0].device
    indices = {side: entries.row.long() for side, entries in enumerate(case.sides)}
    calls = TorchCalls([output.value for output in case.program.outputs])
    values = calls.run(Inputs(operands, SCALARS, torch.float64, device, range(nnz), indices))
    outs = []
    for (value, side, kind), computed in zip(case.program.outputs, values, strict=True):
        x = computed.expand(nnz, *value.shape)
        if side < 0:
            outs.append(x if side == EDGE else x.sum(0))
            continue
        index = indices[side].view(-1, *[1] * len(value.shape)).expand(x.shape)
        # A start that no value ties with: torch would give it a share of the gradient.
        start = x.new_full((case.sides[side].shape[0], *value.shape), math.pi)
        out = start.scatter_reduce(0, index, x, kind if kind == "sum" else f"a{kind}", include_self=False)
        outs.append(torch.where(out == math.pi, 0, out))
    return outs


def results_and_gradients(case, backend, dtype, grads):
    """The outputs, and for each floating operand the gradient or None, from `backend.evaluate` alone."""
    program, operands, grads = case.program, case.operands, list(grads)
    outs = case.evaluate(backend, program, dtype, operands)
    extremes = tuple(number for number, output in enumerate(program.outputs) if output.kind != "sum")
    if extremes:
        ties = case.evaluate(
            backend, derivative.ties(program, len(operands), extremes), dtype, [*operands, *outs]
        )
        for number, count in zip(extremes, ties, strict=True):
            grads[number] = grads[number] / count.clamp(min=1)
    needs = tuple(x.is_floating_point() for x in operands)
    backward, slots = derivative.gradients(program, needs, (True,) * len(outs))
    found = case.evaluate(backend, backward, dtype, [*operands, *outs, *grads]) if slots else ()
    by_slot = dict(zip(slots, found, strict=True))
    return outs, [by_slot.get(slot) for slot, need in enumerate(needs) if need]


def check(case, backend, dtype=torch.float64, **tolerance):
    """`backend` gives autograd's outputs and gradients."""
    leaves = [x.double().requires_grad_() if x.is_floating_point() else x for x in case.operands]
    leaves = [x.detach().requires_grad_(x.requires_grad) for x in leaves]
    expected = by_autograd(case, leaves)
    grads = [torch.randn_like(out) for out in expected]
    loss = sum((out * grad).sum() for out, grad in zip(expected, grads, strict=True))
    floats = [x for x in leaves if x.requires_grad]
    wanted = torch.autograd.grad(loss + 0 * floats[0].sum(), floats, materialize_grads=True)
    outs, found = results_and_gradients(
        case._replace(operands=[x.detach() for x in case.operands]),
        backend,
        dtype,
        [grad.to(dtype) for grad in grads],
    )
    assert all(out.dtype is dtype and out.is_contiguous() for out in outs)
    for actual, right in zip([*outs, *found], [*expected, *wanted], strict=True):
        actual = torch.zeros_like(right) if actual is None else actual.double()
        torch.testing.assert_close(actual, right.detach(), **tolerance)
