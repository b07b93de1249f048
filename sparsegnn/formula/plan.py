"""From formulas to steps: what runs on the nodes, what is a plain SpMM, and which reductions share a pass.

Each step appends its results to the list of operands, where later steps find them by slot.
"""

from collections.abc import Sequence
from typing import NamedTuple

from sparsegnn.formula import expression as e
from sparsegnn.formula.elementwise import COSTLY
from sparsegnn.formula.expression import EDGE, SHARED, Expr
from sparsegnn.formula.program import Output, Program
from sparsegnn.formula.rewrites import Setting, on_connected_rows, on_few_rows, rewritten

_KERNEL_PRODUCTS = 2048  # multiply-adds for each edge, beyond which BLAS is faster than a generated kernel


class Dense(NamedTuple):
    """Compute `value` with torch, once for each row of `side`. It reads no other side."""

    value: Expr
    side: int


class OnIndex(NamedTuple):
    """A "count", or the "connected" rows or the "centre" of the operand in `slot`."""

    op: str
    side: int
    slot: int


class Product(NamedTuple):
    """The hand-written SpMM of weights [E] or [E, H], if any, with features of a side or of `EDGE`."""

    kind: str
    sides: tuple[int, int]  # of the rows and the columns
    weights: int | None
    features: int
    heads: int
    shape: e.Shape


class Generated(NamedTuple):
    """Run `program`, whose sides and slots stand for these `sides` and `slots`."""

    program: Program
    sides: tuple[int, ...]
    slots: tuple[int, ...]


Step = Dense | OnIndex | Product | Generated


class Plan(NamedTuple):
    """The steps, and the slots in which they leave the results."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]


def plan(roots: tuple[tuple[Expr, int], ...], operands: int, setting: Setting) -> Plan:
    """How to compute each (value, side) of `roots` from that many `operands`.

    A root on `EDGE` gets a row for each edge. A root on an index depends on that index alone.
    """
    planner = _Planner(operands, setting)
    values = rewritten([value for value, _ in roots], setting)
    while reductions := _ready_reductions(values):
        values = e.substitute(values, planner.reduce(reductions))
    results = planner.finish(values, [side for _, side in roots])
    return Plan(tuple(planner.steps), tuple(results))


def _ready_reductions(values: Sequence[Expr]) -> list[Expr]:
    """The reductions that wait for no other."""
    return [n for n in e.nodes(values) if n.op == "reduce" and not e.contains(n.args[0], ["reduce"])]


def _widest_input(x: Expr) -> int:
    return max((node.size for node in e.nodes([x]) if node.op == "input" and node.sides), default=0)


def _unexpanded(x: Expr) -> Expr:
    while x.op in ("reshape", "expand"):
        x = x.args[0]
    return x


class _Planner:
    def __init__(self, operands: int, setting: Setting) -> None:
        self.steps: list[Step] = []
        self.operands = operands
        self.setting = setting
        self.computed: dict[tuple[Expr, int], Expr] = {}

    def _result(self, side: int, shape: e.Shape) -> Expr:
        self.operands += 1
        return e.operand(self.operands - 1, side, shape)

    def dense(self, value: Expr, side: int) -> Expr:
        """`value` as an input on `side`."""
        if value.op == "input" and value.data[1] == side:
            return value
        if (value, side) not in self.computed:
            (simple,) = e.transform([value], self._on_index)
            if simple.op == "input" and simple.data[1] == side:
                return simple
            self.steps.append(Dense(simple, side))
            self.computed[value, side] = self._result(side, value.shape)
        return self.computed[value, side]

    def _on_index(self, node: Expr) -> Expr:
        if node.op not in ("count", "connected", "centre"):
            return node
        side = SHARED if node.op == "centre" else node.data
        if (node, side) not in self.computed:
            slot = self.dense(node.args[0], node.data).data[0] if node.args else -1
            self.steps.append(OnIndex(node.op, node.data, slot))
            self.computed[node, side] = self._result(side, node.shape)
        return self.computed[node, side]

    def _moved_off_edges(self, values: Sequence[Expr]) -> list[Expr]:
        """`values`, with inputs in place of what is shared, and of what is cheaper on the rows of one side."""
        replacements = {}
        for node in e.nodes(values, stop=self._is_worth_moving):
            if self._is_worth_moving(node):
                side = min(node.sides, default=SHARED)
                replacements[node] = self.dense(
                    node if side == EDGE else on_connected_rows(node, self.setting), side
                )
        return e.substitute(values, replacements)

    def _is_worth_moving(self, node: Expr) -> bool:
        if node.op in ("input", "reshape", "expand", *e.NUMBERS):
            return False
        if node.op in ("count", "connected", "centre"):
            return True
        if not node.sides:
            return e.contains(node, ["input"])
        if node.sides == {EDGE}:  # a wide map of a tensor that has a row as large for each edge already
            x = node.args[0] if node.op == "linear" else None
            return (
                x is not None
                and x.size * node.shape[-1] > _KERNEL_PRODUCTS
                and node.size <= 2 * _widest_input(x)
            )
        return on_few_rows(node, self.setting) and e.contains(node, [*COSTLY, "linear", "matmul", "sum"])

    def reduce(self, reductions: Sequence[Expr]) -> dict[Expr, Expr]:
        """Add the steps for `reductions`, and return the input that stands for each."""
        messages = self._moved_off_edges([node.args[0] for node in reductions])
        outputs = [
            Output(x, node.data[1], node.data[0]) for node, x in zip(reductions, messages, strict=True)
        ]
        if len(outputs) == 1 and (product := self._as_product(outputs[0])) is not None:
            return {reductions[0]: product}
        return dict(zip(reductions, self._generated(outputs), strict=True))

    def _as_product(self, output: Output) -> Expr | None:
        """The result of an SpMM, if the message is a gathered row, or that times a weight given for each edge."""
        x, side, kind = output
        pairs = [x.args, x.args[::-1]] if x.op == "mul" and kind == "sum" else [(None, x)]
        for weight, features in pairs:
            while features.op == "reshape":
                features = features.args[0]
            if features.op != "input" or features.data[1] == SHARED:
                continue
            heads, slot = 1, None
            if weight is not None:
                core = weight.args[0] if weight.op == "expand" else weight
                varying = max((dim + 1 for dim, size in enumerate(core.shape) if size != 1), default=0)
                per_head = core.shape[:varying] == x.shape[:varying] and (core.size < x.size or x.size == 1)
                if weight.sides != {EDGE} or not per_head or e.contains(weight, ["keep", "linear", "matmul"]):
                    continue
                heads, slot = (
                    core.size,
                    self.dense(_unexpanded(core) if core.size == 1 else core, EDGE).data[0],
                )
            self.steps.append(Product(kind, (side, features.data[1]), slot, features.data[0], heads, x.shape))
            return self._result(side, x.shape)
        return None

    def _generated(self, outputs: Sequence[Output]) -> list[Expr]:
        """One program, with its sides and slots numbered from 0, so that equal formulas share a kernel."""
        leaves = [n for n in e.nodes(output.value for output in outputs) if n.op in ("input", "keep")]
        slots = list(dict.fromkeys(node.data[0] for node in leaves))
        read = sorted(node.data[1] for node in leaves if node.op == "input")
        sides = list(
            dict.fromkeys(side for side in (*(output.side for output in outputs), *read) if side >= 0)
        )
        number = {side: place for place, side in enumerate(sides)} | {EDGE: EDGE, SHARED: SHARED}
        renamed = {}
        for node in leaves:
            second = number[node.data[1]] if node.op == "input" else node.data[1]
            renamed[node] = Expr(node.op, (), node.shape, (slots.index(node.data[0]), second))
        values = e.substitute([output.value for output in outputs], renamed)
        program = Program([Output(x, number[o.side], o.kind) for x, o in zip(values, outputs, strict=True)])
        self.steps.append(Generated(program, tuple(sides), tuple(slots)))
        return [self._result(output.side, output.value.shape) for output in outputs]

    def finish(self, values: Sequence[Expr], sides: Sequence[int]) -> list[int]:
        """Add the steps for `values`, which have no reductions left, and return their slots."""
        gathering = [x for x, side in zip(values, sides, strict=True) if side == EDGE and x.sides - {EDGE}]
        gathering = list(dict.fromkeys(gathering))
        outputs = [Output(x, EDGE) for x in self._moved_off_edges(gathering)]
        gathered = dict(zip(gathering, self._generated(outputs) if outputs else [], strict=True))
        results = [
            gathered[x] if side == EDGE and x in gathered else self.dense(x, side)
            for x, side in zip(values, sides, strict=True)
        ]
        return [result.data[0] for result in results]
