"""What one call of a backend computes."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from sparsegnn.formula import expression as e
from sparsegnn.formula.elementwise import in_primitives
from sparsegnn.formula.expression import Expr


class Output(NamedTuple):
    """A result: `value` combined over all edges that share a row on `side`.

    So `EDGE` gives [E, ...], `SHARED` a total [...], and an index [its size, ...], with 0 in rows without edges.
    """

    value: Expr
    side: int
    kind: str = "sum"  # or on an index "max" or "min", which pass NaN on


class Program:
    """Outputs over one set of edges. Side 0 is the rows, side 1 the columns, and any others are look-ups.

    Its expressions have no "reduce", "count", "connected" or "centre". Slots number its operands from 0.
    """

    def __init__(self, outputs: Sequence[Output], origin: "Program | None" = None) -> None:
        self.outputs = tuple(outputs)
        # The program that this one is a derivative of. A backend must compute the expressions that they share
        # to the same bits, since the derivative of a maximum finds the winners by comparing.
        self.origin: Program = self if origin is None else origin.origin

    @cached_property
    def nodes(self) -> list[Expr]:
        """Every node once, after its arguments."""
        return e.nodes(output.value for output in self.outputs)

    @cached_property
    def inputs(self) -> list[Expr]:
        """The "input" nodes."""
        return [node for node in self.nodes if node.op == "input"]

    @cached_property
    def slots(self) -> frozenset[int]:
        """The operands that are read: the inputs, and the seeds of dropout."""
        return frozenset(node.data[0] for node in self.nodes if node.op in ("input", "keep"))

    @cached_property
    def widest(self) -> int:
        """The most numbers that a node has for one edge."""
        return max((node.size for node in self.nodes if node.sides), default=1)

    @cached_property
    def products(self) -> int:
        """The multiply-adds of the matrix products for one edge."""
        return sum(n.size * n.args[0].shape[-1] for n in self.nodes if n.op in ("linear", "matmul"))

    def lowered(self, double: bool) -> "Program":
        """The same outputs for a code generator: of elementwise `PRIMITIVES`, and with products spelled out."""
        values = e.transform(
            [output.value for output in self.outputs], lambda node: in_primitives(_spelled_out(node), double)
        )
        outputs = [old._replace(value=new) for old, new in zip(self.outputs, values, strict=True)]
        return Program(outputs, self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Program):
            return NotImplemented
        return (self.outputs, self.origin.outputs) == (other.outputs, other.origin.outputs)

    @cached_property
    def _hash(self) -> int:
        return hash(self.outputs)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        """It is the same in every process, so it can be a cache key."""
        places = [(output.side, output.kind) for output in self.outputs]
        return f"{e.listing([output.value for output in self.outputs])} -> {places}"


def _spelled_out(node: Expr) -> Expr:
    """A matrix product as a broadcast product and a sum, which reads a transposed right factor as it lies."""
    if node.op not in ("linear", "matmul"):
        return node
    a, b = node.args
    inner, rank = a.shape[-1], len(a.shape)
    batch = b.shape[:-2] + (1,) * (node.op == "matmul")
    if b.op == "permute" and e.transpose(b) is b.args[0]:
        terms = e.reshape(a, (*a.shape[:-1], 1, inner)) * e.reshape(b.args[0], batch + b.args[0].shape[-2:])
        return e.reshape(e.over_features("sum", terms, [rank]), node.shape)
    terms = e.reshape(a, (*a.shape, 1)) * e.reshape(b, batch + b.shape[-2:])
    return e.reshape(e.over_features("sum", terms, [rank - 1]), node.shape)
