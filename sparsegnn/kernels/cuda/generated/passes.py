"""Which kernel computes which outputs."""

from typing import NamedTuple

from sparsegnn.formula import Expr, Output, Program
from sparsegnn.formula.expression import constant, nodes, transform


class Pass(NamedTuple):
    """One walk over the work list of `side`."""

    side: int
    outputs: dict[int, Output]  # lowered, by their number in the program
    double: bool
    ordered: frozenset[Expr]  # see `ordered_sums`

    @property
    def gathered(self) -> int:
        """The side whose indices the work list holds."""
        return 0 if self.side == 1 else 1


def passes_of(program: Program, double: bool) -> list[Pass]:
    """A pass for each index with outputs. The other outputs join the one that computes most of their nodes.

    They join no look-up, whose few long rows make few segments.
    """
    outputs = not_empty(program.lowered(double))
    by_side: dict[int, dict[int, Output]] = {}
    for number, output in sorted(outputs.items(), key=lambda item: item[1].side < 0):
        side = output.side
        if side < 0:
            needed = set(nodes([output.value]))
            shared = {
                host: len(needed.intersection(nodes(other.value for other in by_side[host].values())))
                for host in (0, 1)
                if host in by_side
            }
            side = max(shared, key=shared.__getitem__, default=0)
        by_side.setdefault(side, {})[number] = output
    ordered = ordered_sums(program.origin, double)
    return [Pass(side, own, double, ordered) for side, own in by_side.items()]


def compared(origin: Program) -> list[Output]:
    """The maxima and minima whose derivative must find the same bits again. A softmax's, detached, has none."""
    return [output for output in origin.outputs if output.kind != "sum" and output.value.op != "detach"]


def ordered_sums(origin: Program, double: bool) -> frozenset[Expr]:
    """The feature sums under the outputs that are `compared`.

    They are added term by term, since the order of `tl.sum` depends on a kernel's layout.
    """
    outputs = not_empty(Program(compared(origin)).lowered(double)).values()
    return frozenset(node for node in nodes(x.value for x in outputs) if node.op == "sum")


def not_empty(program: Program) -> dict[int, Output]:
    """The outputs that have any numbers, with 0 for each sum of none. No node of theirs is empty."""

    def without_empty_sum(node: Expr) -> Expr:
        return node if all(arg.size for arg in node.args) else constant(0, node.shape)

    values = transform([output.value for output in program.outputs], without_empty_sum)
    return {n: program.outputs[n]._replace(value=value) for n, value in enumerate(values) if value.size}
