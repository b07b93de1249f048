"""Which programs get kernels, and how one is divided into passes over the edges."""

from collections.abc import Sequence
from functools import lru_cache

from sparsegnn.formula import EDGE, SHARED, Output, Program
from sparsegnn.formula.expression import nodes
from sparsegnn.kernels.cpu.generated.lowering import lowered

# Multiply-adds for each edge, beyond which BLAS on blocks of edges is faster.
_MOST_PRODUCTS = 1 << 14
_WIDEST = 1 << 15  # numbers in one value
_MOST_KEPT = 1 << 17  # numbers in all values that may take room on a thread's stack, as may their gradients
_KEPT = ("input", "permute", "slice", "cat", "sum", "linear", "matmul")


@lru_cache(maxsize=1024)
def is_worthwhile(origin: Program) -> bool:
    """Whether kernels beat torch on blocks of edges, for this program and its derivatives."""
    if origin.products > _MOST_PRODUCTS or origin.widest > _WIDEST:
        return False
    kept = {node for node in origin.nodes if node.op in _KEPT} | {output.value for output in origin.outputs}
    return sum(node.size for node in kept) <= _MOST_KEPT


class Pass:
    """The outputs that one kernel computes, and the `numbers` that they have in their program.

    It walks the CSR of `side`, or with `EDGE` the edges in their own order. Its words in a frame are `HEADER`, then
    one for each of `indexed`, two for each of `inputs` (the address and the row stride) and of `keeps` (the seed
    and the threshold), and one for each of `scalars` and each output.
    """

    HEADER = ("starts", "stops", "index", "order", "owner", "prefetch_below")

    def __init__(self, program: Program, side: int, numbers: Sequence[int]) -> None:
        self.side, self.numbers = side, tuple(numbers)
        self.program = Program([program.outputs[number] for number in numbers])
        self.inputs = self.program.inputs
        self.keeps = [node for node in self.program.nodes if node.op == "keep"]
        self.scalars = sorted({node.data for node in self.program.nodes if node.op == "scalar"})
        # The side that the CSR's indices give, and those whose index is looked up by entry.
        self.gathered = None if side == EDGE else 0 if side == 1 else 1
        self.indexed = sorted({node.data[1] for node in self.inputs} - {EDGE, SHARED, side, self.gathered})

    def __repr__(self) -> str:
        """All that the kernel's code depends on."""
        return f"{self.program!r} by {self.side}"


def passes(program: Program, bits: int) -> list[Pass]:
    """One pass for each side with outputs. Every other output joins the pass to which it adds the least."""
    program = lowered(program, bits)
    outputs = {number: output for number, output in enumerate(program.outputs) if output.value.size}
    sides = sorted({output.side for output in outputs.values() if output.side >= 0})
    members = {side: [n for n, output in outputs.items() if output.side == side] for side in sides}
    riders = [number for number, output in outputs.items() if output.side < 0]
    if riders and not members:
        members[_best_walk(program)] = []
    for number in riders:
        costs = {
            side: _added(outputs[number], [outputs[n] for n in others]) for side, others in members.items()
        }
        members[min(costs, key=lambda side: (side > 1, costs[side]))].append(number)
    return [Pass(program, side, numbers) for side, numbers in members.items()]


def _added(output: Output, others: Sequence[Output]) -> int:
    """The numbers that `output` needs for an edge and the `others` do not."""
    known = set(nodes(other.value for other in others))
    return sum(node.size for node in nodes([output.value], stop=known.__contains__) if node not in known)


def _best_walk(program: Program) -> int:
    """The side of which the most numbers are then read or written in order."""
    sizes = {EDGE: sum(output.value.size for output in program.outputs if output.side == EDGE), 0: 0, 1: 0}
    for node in program.inputs:
        if node.data[1] in sizes:
            sizes[node.data[1]] += node.size
    return max(sizes, key=sizes.__getitem__)
