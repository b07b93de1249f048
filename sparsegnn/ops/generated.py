"""Running formulas: the operator for generated kernels, and the steps of a plan around it."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsegnn.formula import EDGE, SHARED, Expr, Program, derivative
from sparsegnn.formula.expression import VIEWS, nodes
from sparsegnn.formula.plan import Dense, Generated, OnIndex, Product, Step, plan
from sparsegnn.formula.rewrites import Setting
from sparsegnn.kernels import backend_for
from sparsegnn.kernels.torch_calls import Inputs, TorchCalls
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
        self.given, self.copies = len(operands), copies
        self.methods: list[str] = []  # how each pass over the edges ran
        self._copied: dict[Tensor, Tensor] = {}

    def results(self, roots: tuple[tuple[Expr, int], ...]) -> list[Tensor]:
        """For each (value, side), a tensor with that side's rows first."""
        operands, sides = self.operands, self.sides
        self.dtype, precise, learns = torch.float32, True, False
        for slot in _slots(roots):
            x = operands[slot]
            if x.dtype is torch.float64:
                self.dtype = torch.float64
            precise = precise and x.dtype not in HALF_FLOATS
            learns = learns or x.requires_grad
        self.differentiated = learns and torch.is_grad_enabled()
        self._unprotected = set(range(self.given) if self.copies and self.differentiated else ())
        degrees = tuple([1 << (sides.edges // size).bit_length() >> 1 if size else 0 for size in sides.sizes])
        steps, results, self._may_share = _prepared(roots, self.given, degrees, precise, self.differentiated)
        for run, step in steps:
            operands += run(self, step)
        return [operands[slot] for slot in results]

    def is_shared(self, result: Tensor) -> bool:
        """Whether one of the `results` lies in the memory of a given operand."""
        if not self._may_share:
            return False
        address = result.untyped_storage().data_ptr()
        return any(x.untyped_storage().data_ptr() == address for x in self.operands[: self.given])

    def _protect(self, *slots: int) -> None:
        """A wide tensor with a row for each edge is not copied: that would take the memory that fusing saves."""
        edges = self.sides.edges
        for slot in self._unprotected.intersection(slots):
            self._unprotected.remove(slot)
            x = self.operands[slot]
            if type(x) is torch.nn.Parameter:
                continue
            is_per_edge = x.dim() > 1 and x.shape[0] == edges > max(self.sides.sizes, default=0)
            if not (is_per_edge and x.numel() > 4 * edges):
                if x not in self._copied:  # both ends of the edges often read one tensor
                    self._copied[x] = x.clone()
                self.operands[slot] = self._copied[x]

    def _dense(self, step: "_DenseCalls") -> list[Tensor]:
        sides = self.sides
        self._protect(*step.read_by_backward)
        (out,) = step.calls.run(
            Inputs(self.operands, self.scalars, self.dtype, sides.device, range(sides.edges))
        )
        return [out if step.repeated_on is None else out.expand(sides.size(step.repeated_on), *out.shape)]

    def _on_index(self, step: OnIndex) -> list[Tensor]:
        structure = self.sides.structure(step.side)
        if step.op == "count":
            return [count_power(structure, 1.0, self.dtype).clone()]  # the cached one must not get out
        x = self.operands[step.slot]
        if step.op == "centre":
            return [x.detach().index_select(0, structure.row[:1]).nan_to_num(0, 0, 0).squeeze(0)]
        replacements = structure.derived("connected rows", lambda: _connected_rows(structure))
        if replacements is None:
            self._protect(step.slot)
            return [self.operands[step.slot]]
        has_edges, first = replacements
        return [torch.where(has_edges.view(-1, *[1] * (x.dim() - 1)), x, x.detach().index_select(0, first))]

    def _product(self, step: Product) -> list[Tensor]:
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
            weights, x = weights.reshape(-1, step.heads), x.reshape(x.shape[0], step.heads, -1)
            return [reduce_rows(structure, weights, x, "sum")]
        weights = weights if weights is None or weights.dim() == 1 else weights.reshape(-1)
        return [reduce_rows(structure, weights, x if x.dim() == 2 else x.reshape(x.shape[0], -1), step.kind)]

    def _generated(self, step: Generated) -> tuple[Tensor, ...]:
        program, sides, slots = step
        structure = self.sides.structure(*sides[:2])
        lookups = tuple([self.sides.structure(side, sides[1]) for side in sides[2:]])
        self.methods.append("a kernel" if backend_for(self.sides.device).generates(program) else "blocks")
        operands = [self.operands[slot] for slot in slots]
        if self.differentiated:
            backward = _backward_of(program, tuple([x.requires_grad for x in operands]))
            if not backward.outputs:
                operands = [x.detach() if x.requires_grad else x for x in operands]
            elif self._unprotected:
                self._protect(*[slot for place, slot in enumerate(slots) if place in backward.slots])
                operands = [self.operands[slot] for slot in slots]
        return _EVALUATE.apply(structure, lookups, program, self.dtype, self.scalars, *operands)


# What is decided once for each kind of call


class _DenseCalls(NamedTuple):
    """A `Dense` step."""

    calls: TorchCalls
    read_by_backward: tuple[int, ...]
    repeated_on: int | None  # the side that needs a row of a shared value


class _Prepared(NamedTuple):
    """A plan in which each step comes with the method of `Run` that runs it."""

    steps: tuple[tuple[Callable[[Run, Any], Sequence[Tensor]], Any], ...]
    results: tuple[int, ...]
    may_share: bool  # whether a result may lie in the memory of a given operand


@lru_cache(maxsize=1024)
def _prepared(
    roots: tuple[tuple[Expr, int], ...],
    operands: int,
    degrees: tuple[int, ...],
    precise: bool,
    differentiated: bool,
) -> _Prepared:
    steps, results = plan(roots, operands, Setting(degrees, precise, differentiated))
    shares = [True] * operands  # for each slot
    for step in steps:
        if isinstance(step, Dense):
            source = _past_views(step.value, "detach")
            shares.append(source.op == "input" and shares[source.data[0]])
        elif isinstance(step, Generated):
            shares += [False] * len(step.program.outputs)
        else:
            shares.append(isinstance(step, OnIndex) and step.op == "connected")
    return _Prepared(tuple(map(_with_method, steps)), results, any(shares[slot] for slot in results))


def _with_method(step: Step) -> tuple[Callable[[Run, Any], Sequence[Tensor]], Any]:
    match step:
        case Dense(value, side):
            calls = TorchCalls([value], dense.linear, any_row_shape=True)
            repeated_on = None if value.sides or side == SHARED else side
            return Run._dense, _DenseCalls(calls, _read_by_backward(value), repeated_on)
        case OnIndex():
            return Run._on_index, step
        case Product():
            return Run._product, step
        case Generated():
            return Run._generated, step


@lru_cache(maxsize=1024)
def _slots(roots: tuple[tuple[Expr, int], ...]) -> tuple[int, ...]:
    return tuple(node.data[0] for node in nodes(value for value, _ in roots) if node.op == "input")


def _past_views(x: Expr, *others: str) -> Expr:
    while x.op in VIEWS or x.op in others:
        x = x.args[0]
    return x


def _read_by_backward(value: Expr) -> tuple[int, ...]:
    """The operands that reach an operation which may save them, through views alone."""
    harmless = ("add", "sub", "neg", "cat", "sum", "detach", *VIEWS)
    read = [_past_views(arg) for node in nodes([value]) if node.op not in harmless for arg in node.args]
    return tuple(node.data[0] for node in read if node.op == "input")


def _connected_rows(structure: Structure) -> tuple[Tensor, Tensor] | None:
    """Which rows have entries, and one that does; or None if all are known to."""
    counts = count_power(structure, 1.0, torch.float32)
    return None if counts.is_cpu and counts.all() else (counts > 0, structure.row[:1].clone())


# The operator


@lru_cache(maxsize=1024)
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
    kept: list[Any] = list(tensors)
    extremes: tuple[int, ...] = ()
    for number, result in enumerate(tensors[count:]):
        if result is not None:  # only a maximum or a minimum is kept
            kept[count + number] = result.detach()
            extremes += () if grads[number] is None else (number,)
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
        program, tuple(needs[4:]), tuple([grad is not None for grad in grads])
    )
    found = _EVALUATE.apply(structure, lookups, backward, dtype, scalars, *kept, *grads) if slots else ()
    by_slot: list[Tensor | None] = [None] * count
    for slot, grad in zip(slots, found, strict=True):
        by_slot[slot] = grad if grad.shape == shapes[slot] else grad.view(shapes[slot])
    return None, None, None, None, *by_slot


_EVALUATE = EagerOperator("evaluate", keep=_keep, backward=_backward)
