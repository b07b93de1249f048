"""A program in the terms that `values` writes code for. Each rule looks at one node alone.

Beyond `Program.lowered`: a "sum" or "largest" has one dimension, which fits in a register if it is the last, and a
shared input whose data is (slot, side, "transposed") stands for a transposed copy of its operand.
"""

import math

from sparsegnn.formula import SHARED, Expr, Program
from sparsegnn.formula import expression as e
from sparsegnn.formula.elementwise import in_primitives
from sparsegnn.kernels.cpu.generated.loops import full_lanes


def lowered(program: Program, bits: int) -> Program:
    """The same outputs, for floats of that many `bits`."""
    lanes = full_lanes(bits)
    values = e.transform([output.value for output in program.outputs], lambda node: _oriented(node, lanes))
    spelled_out = _with_values(program, values).lowered(bits == 64)
    values = e.transform(
        [output.value for output in spelled_out.outputs], lambda node: _in_steps(node, lanes)
    )
    return _with_values(program, values)


def is_transposed(node: Expr) -> bool:
    """Whether an input is the transpose of its operand."""
    return len(node.data) > 2


def _with_values(program: Program, values: list[Expr]) -> Program:
    return Program([old._replace(value=new) for old, new in zip(program.outputs, values, strict=True)])


def _oriented(node: Expr, lanes: int) -> Expr:
    """A linear map whose weight lies along the result, or along the argument if the result is far shorter."""
    if node.op != "linear":
        return node
    x, weight = node.args
    inner, width = weight.shape
    lies_along_result = weight.op != "permute"
    source = weight if lies_along_result else weight.args[0]
    is_narrowing = width <= lanes and 4 * width <= inner
    if source.op != "input" or 1 in weight.shape or lies_along_result != is_narrowing:
        return node
    copy = Expr("input", (), source.shape[::-1], (source.data[0], SHARED, "transposed"))
    return e.linear(x, e.transpose(copy) if lies_along_result else copy)


def _in_steps(node: Expr, lanes: int) -> Expr:
    if node.op not in ("sum", "largest"):
        return node
    (x,) = node.args
    if not x.size:
        return e.constant(0, node.shape)
    kept = max((dim + 1 for dim, size in enumerate(node.shape) if size != 1), default=0)
    x = e.reshape(x, (*x.shape[:kept], math.prod(x.shape[kept:])))
    for dim in node.data:
        if dim < kept:
            x = e.over_features(node.op, x, [dim])
    return e.reshape(e.over_features(node.op, _folded(node.op, x, lanes), [kept]), node.shape)


def _folded(op: str, x: Expr, lanes: int) -> Expr:
    """x with the registers of each row combined into one."""
    *rows, width = x.shape
    if width <= lanes:
        return x
    dim, (whole, rest) = len(rows), divmod(width, lanes)
    registers = e.reshape(e.narrow(x, dim, 0, whole * lanes), (*rows, whole, lanes))
    folded = e.reshape(e.over_features(op, registers, [dim]), (*rows, lanes))
    if not rest:
        return folded
    padding = e.constant(0 if op == "sum" else -math.inf, (*rows, lanes - rest))
    tail = e.cat([e.narrow(x, dim, whole * lanes, rest), padding], dim)
    return in_primitives(e.apply("add" if op == "sum" else "maximum", folded, tail), double=False)
