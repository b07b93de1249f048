"""Running formulas: the operator for generated kernels, and the steps of a plan around it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from sparsegnn.formula import EDGE, SHARED, Expr, Program, derivative
from sparsegnn.formula.expression import VIEWS, nodes
from sparsegnn.formula.plan import Dense, Generated, OnIndex, Product, plan
from sparsegnn.formula.rewrites import Setting
from sparsegnn.kernels import backend_for
from sparsegnn.kernels.interpreter import Interpreter
from sparsegnn.ops import dense
from sparsegnn.ops.checks import HALF_FLOATS, cast
from sparsegnn.ops.products import reduce_rows
from sparsegnn.ops.routing import EagerOperator
from sparsegnn.ops.sides import Sides
from sparsegnn.ops.spmm import count_power
from sparsegnn.pattern import Structure


class Run:
    """One computation of some formulas from their operands.

    With `copies`, backward reads copies of the operands that have no more rows than the nodes.
    """

    def __init__(self, sides: Sides, operands: list[Tensor], scalars: Sequence[float], copies: bool) -> None:
        self.sides, self.operands, self.scalars = sides, operands, tuple(scalars)
        self.given, self.copies = len(operands), copies and torch.is_grad_enabled()
        self.methods: list[str] = []  # how each pass over the edges ran
        self._copied: set[int] = set()

    def results(self, roots: Sequence[tuple[Expr, int]]) -> list[Tensor]:
        """For each (value, side), a tensor with that side's rows first."""
        operands, sides = self.operands, self.sides
        used = [operands[slot] for slot in _slots(tuple(roots))]
        dtypes = {x.dtype for x in used}
        self.dtype = torch.float64 if torch.float64 in dtypes else torch.float32
        setting = Setting(
            degrees=tuple(
                [1 << (sides.edges // size).bit_length() >> 1 if size else 0 for size in sides.sizes]
            ),
            precise=dtypes.isdisjoint(HALF_FLOATS),
            differentiated=torch.is_grad_enabled() and any(x.requires_grad for x in used),
        )
        self.copies = self.copies and setting.differentiated
        steps, results = plan(tuple(roots), len(operands), setting)
        for step in steps:
            match step:
                case Dense():
                    operands.append(self._dense(step))
                case OnIndex():
                    operands.append(self._on_index(step))
                case Product():
                    operands.append(self._product(step))
                case Generated():
                    operands.extend(self._generated(step))
        return [operands[slot] for slot in results]

    def is_shared(self, result: Tensor) -> bool:
        """Whether `result` lies in the memory of a given operand."""
        address = result.untyped_storage().data_ptr()
        return any(x.untyped_storage().data_ptr() == address for x in self.operands[: self.given])

    def _protect(self, slot: int) -> None:
        """A wide tensor with a row for each edge is not copied: that would take the memory that fusing saves."""
        if self.copies and slot < self.given and slot not in self._copied:
            x = self.operands[slot]
            is_wide = x.dim() > 1 and x.shape[0] == self.sides.edges > max(self.sides.sizes, default=0)
            if not (isinstance(x, torch.nn.Parameter) or (is_wide and x.numel() > 4 * self.sides.edges)):
                self.operands[slot] = x.clone()
            self._copied.add(slot)

    def _dense(self, step: Dense) -> Tensor:
        for slot in _read_by_backward(step):
            self._protect(slot)
        interpreter = Interpreter(self.operands, self.scalars, self.dtype, self.sides.device, _linear)
        out = interpreter.number(interpreter.run(step.order, range(self.sides.edges))[step.value])
        if step.side == SHARED:
            return out.squeeze(0)
        rows = self.sides.size(step.side)
        return out if out.shape[0] == rows else out.expand(rows, *out.shape[1:])

    def _on_index(self, step: OnIndex) -> Tensor:
        structure = self.sides.structure(step.side)
        if step.op == "count":
            return count_power(structure, 1.0, self.dtype).clone()  # the cached one must not get out
        x = self.operands[step.slot]
        if step.op == "centre":
            return x.detach().index_select(0, structure.row[:1]).nan_to_num(0, 0, 0).squeeze(0)
        replacements = structure.derived("connected rows", lambda: _connected_rows(structure))
        if replacements is None:
            self._protect(step.slot)
            return self.operands[step.slot]
        has_edges, first = replacements
        return torch.where(has_edges.view(-1, *[1] * (x.dim() - 1)), x, x.detach().index_select(0, first))

    def _product(self, step: Product) -> Tensor:
        self.methods.append("SpMM")
        rows, cols = step.sides
        structure = self.sides.structure(rows).incidence if cols == EDGE else self.sides.structure(rows, cols)
        weights = None
        if step.weights is not None:
            self._protect(step.weights)
            weights = cast(self.operands[step.weights], self.dtype)
        if step.kind != "sum" or (weights is not None and weights.requires_grad):
            self._protect(step.features)
        x = self.operands[step.features]
        if not (cols == EDGE and x.dtype in HALF_FLOATS and self.dtype is torch.float32):
            x = cast(x, self.dtype)
        if weights is not None and step.heads > 1:
            return reduce_rows(
                structure, weights.reshape(-1, step.heads), x.reshape(len(x), step.heads, -1), "sum"
            )
        weights = weights if weights is None or weights.dim() == 1 else weights.reshape(-1)
        return reduce_rows(structure, weights, x if x.dim() == 2 else x.reshape(len(x), -1), step.kind)

    def _generated(self, step: Generated) -> tuple[Tensor, ...]:
        program, sides = step.program, step.sides
        structure = self.sides.structure(*sides[:2])
        lookups = tuple(self.sides.structure(side, sides[1]) for side in sides[2:])
        self.methods.append("a kernel" if backend_for(structure.device).generates(program) else "blocks")
        needs = tuple(torch.is_grad_enabled() and self.operands[slot].requires_grad for slot in step.slots)
        backward = _backward_of(program, needs)
        for place, slot in enumerate(step.slots):
            if place in backward.slots:
                self._protect(slot)
        operands = [self.operands[slot] for slot in step.slots]
        if not backward.outputs:
            operands = [x.detach() for x in operands]
        return _EVALUATE.apply(structure, lookups, program, self.dtype, self.scalars, *operands)


@lru_cache(maxsize=1024)
def _slots(roots: tuple[tuple[Expr, int], ...]) -> tuple[int, ...]:
    return tuple(node.data[0] for node in nodes(value for value, _ in roots) if node.op == "input")


@lru_cache(maxsize=1024)
def _read_by_backward(step: Dense) -> tuple[int, ...]:
    """The operands that reach an operation which may save them, through views alone."""
    harmless = ("add", "sub", "neg", "cat", "sum", "detach", *VIEWS)
    slots = []
    for node in step.order:
        for arg in () if node.op in harmless else node.args:
            while arg.op in VIEWS:
                arg = arg.args[0]
            if arg.op == "input":
                slots.append(arg.data[0])
    return tuple(slots)


def _connected_rows(structure: Structure) -> tuple[Tensor, Tensor] | None:
    """Which rows have entries, and one that does; or None if all are known to."""
    has_edges = count_power(structure, 1.0, torch.float32) > 0
    return None if has_edges.is_cpu and has_edges.all() else (has_edges, structure.row[:1].clone())


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    return dense.linear(x.reshape(-1, x.shape[-1]), weight.T).view(*x.shape[:-1], weight.shape[1])


# The operator


def _backward_of(program: Program, needs: tuple[bool, ...]) -> Program:
    return derivative.gradients(program, needs, (True,) * len(program.outputs))[0]


def _keep(needs: Sequence[bool], results: tuple[Tensor, ...], *arguments: Any) -> tuple[Any, ...]:
    """Only what the derivative reads, and what finding the winners of a maximum does."""
    lookups, program, dtype, scalars, *operands = arguments
    read = _backward_of(program, tuple(needs[4:])).slots
    tensors = [x if slot in read else None for slot, x in enumerate([*operands, *results])]
    return lookups, program, dtype, scalars, [None if x is None else x.shape for x in operands], *tensors


def _backward(
    structure: Structure,
    needs: Sequence[bool],
    given: Sequence[Tensor | None],
    lookups: tuple[Structure, ...],
    program: Program,
    dtype: torch.dtype,
    scalars: tuple[float, ...],
    shapes: list[torch.Size],
    *tensors: Tensor | None,
) -> tuple[Tensor | None, ...]:
    count = len(shapes)
    grads: list[Any] = list(given)
    kept: list[Any] = [*tensors[:count], *(None if x is None else x.detach() for x in tensors[count:])]
    extremes = tuple(
        number
        for number, output in enumerate(program.outputs)
        if output.kind != "sum" and grads[number] is not None and kept[count + number] is not None
    )
    if extremes:
        with torch.no_grad():
            ties = _EVALUATE.apply(
                structure, lookups, derivative.ties(program, count, extremes), dtype, scalars, *kept
            )
        for number, winners in zip(extremes, ties, strict=True):
            # No edge wins where the result is NaN, and all get NaN, as in torch.
            grads[number] = grads[number] / torch.where(
                kept[count + number].isnan(), torch.nan, winners.clamp(min=1)
            )
    backward, slots = derivative.gradients(
        program, tuple(needs[4:]), tuple(grad is not None for grad in grads)
    )
    found = _EVALUATE.apply(structure, lookups, backward, dtype, scalars, *kept, *grads) if slots else ()
    by_slot = {slot: grad.view(shapes[slot]) for slot, grad in zip(slots, found, strict=True)}
    return None, None, None, None, *map(by_slot.get, range(count))


_EVALUATE = EagerOperator("evaluate", keep=_keep, backward=_backward)
