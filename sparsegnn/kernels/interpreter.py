"""Formulas in plain torch: on whole tensors, or over the edges in blocks that fit the cache.

A value is a tensor whose first dimension counts rows, or is 1 if the value is shared.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from sparsegnn.compat import without_autocast
from sparsegnn.formula import EDGE, SHARED, Expr, Output, Program
from sparsegnn.formula.expression import nodes
from sparsegnn.kernels import dropout
from sparsegnn.kernels.entries import Entries

_BLOCK_NUMBERS = {"cpu": 1 << 18}  # of the widest value in a block; other devices need larger ones
_DEVICE_BLOCK_NUMBERS = 1 << 24
_FEWEST_EDGES = 256  # in a block, below which matrix products are slow

_COMPARISONS: dict[str, Callable[..., Tensor]] = {
    "lt": torch.lt,
    "le": torch.le,
    "eq": torch.eq,
    "ne": torch.ne,
}
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name)
    for name in (
        *("add", "sub", "mul", "div", "neg", "exp", "expm1", "log", "log1p", "sqrt", "floor", "erf", "sin"),
        *("cos", "abs", "relu", "sigmoid", "tanh", "maximum", "minimum", "pow", "detach", "matmul"),
    )
} | {"relu_gradient": lambda grad, x: torch.ops.aten.threshold_backward(grad, x, 0)}


class Interpreter:
    """Computes nodes in `dtype` on `device`. Autograd can differentiate all that it does."""

    def __init__(
        self,
        operands: Sequence[Tensor | None],
        scalars: Sequence[float],
        dtype: torch.dtype,
        device: torch.device,
        linear: Callable[[Tensor, Tensor], Tensor] = torch.matmul,
    ) -> None:
        self.operands, self.scalars, self.dtype, self.device = operands, scalars, dtype, device
        self.linear = linear

    def run(
        self, order: Iterable[Expr], entries: range, indices: Mapping[int, Tensor] | None = None
    ) -> dict[Expr, Tensor]:
        """The value of each node in `order` for `entries`, whose rows on each side are `indices`.

        Without `indices`, each input is its whole operand. Comparisons come back as booleans.
        """
        values: dict[Expr, Tensor] = {}
        for node in order:
            if node.args:
                values[node] = self._operation(node, [values[arg] for arg in node.args])
            else:
                values[node] = self._leaf(node, entries, indices)
        return values

    def number(self, x: Tensor) -> Tensor:
        """x in the dtype of the computation."""
        return x if x.dtype is self.dtype else x.to(self.dtype)

    def _leaf(self, node: Expr, entries: range, indices: Mapping[int, Tensor] | None) -> Tensor:
        if node.op in ("constant", "scalar"):
            number = node.data if node.op == "constant" else self.scalars[node.data]
            return torch.full((), number, dtype=self.dtype, device=self.device).expand(1, *node.shape)
        slot, second = node.data
        x = self.operands[slot]
        assert x is not None
        if node.op == "keep":
            numbers = torch.arange(entries.start, entries.stop, device=self.device)
            return dropout.keep_mask(x, self.scalars[second], numbers, node.size).view(-1, *node.shape)
        if second == SHARED:
            x = x[None]
        elif indices is not None:
            x = x[entries.start : entries.stop] if second == EDGE else x.index_select(0, indices[second])
        return self.number(shaped(node, x))

    def _operation(self, node: Expr, args: list[Tensor]) -> Tensor:
        op, x = node.op, args[0]
        if op == "reshape":
            return x.reshape(x.shape[0], *node.shape)
        if op == "expand":
            return x.expand(x.shape[0], *node.shape)
        if op == "permute":
            return x.permute(0, *(dim + 1 for dim in node.data))
        if op == "slice":
            return x.narrow(node.data[0] + 1, node.data[1], node.shape[node.data[0]])
        if op == "where":
            return torch.where(
                x if x.dtype is torch.bool else x != 0, self.number(args[1]), self.number(args[2])
            )
        args = [self.number(arg) for arg in args]
        if op in _FUNCTIONS:
            return _FUNCTIONS[op](*args)
        if op in _COMPARISONS:
            return _COMPARISONS[op](*args)
        if op == "linear":
            return self.linear(args[0], args[1].squeeze(0))
        if op == "cat":
            rows = next((arg.shape[0] for arg in args if arg.shape[0] != 1), 1)
            return torch.cat([arg.expand(rows, *arg.shape[1:]) for arg in args], node.data + 1)
        dims = [dim + 1 for dim in node.data]
        return args[0].sum(dims, keepdim=True) if op == "sum" else args[0].detach().amax(dims, keepdim=True)


def shaped(node: Expr, x: Tensor | None) -> Tensor:
    """An input's operand as [rows, *node.shape]. It may be given in any shape with as many numbers in a row."""
    assert x is not None
    return x if x.shape[1:] == node.shape else x.reshape(x.shape[0], *node.shape)


def result_shape(output: Output, sides: Sequence[Entries]) -> tuple[int, ...]:
    """The shape of a program's result. The rows of `sides[s]` are the indices of side s."""
    if output.side == SHARED:
        return output.value.shape
    return (sides[0].nnz if output.side == EDGE else sides[output.side].shape[0], *output.value.shape)


def evaluate_in_blocks(
    sides: Sequence[Entries],
    program: Program,
    dtype: torch.dtype,
    scalars: Sequence[float],
    operands: Sequence[Tensor | None],
    whole: bool,
) -> tuple[Tensor, ...]:
    """`Backend.evaluate`. With `whole` there is one block and no write to a tensor, as `vmap` needs."""
    device, nnz = sides[0].row.device, sides[0].nnz
    numbers = _BLOCK_NUMBERS.get(device.type, _DEVICE_BLOCK_NUMBERS)
    step = max(nnz, 1) if whole else max(numbers // max(program.origin.widest, 1), _FEWEST_EDGES)
    interpreter = Interpreter(operands, scalars, dtype, device)
    results = [_Result(output, result_shape(output, sides), interpreter, whole) for output in program.outputs]
    order = nodes(value for result in results for value in result.values)
    with without_autocast(device.type):
        for start in range(0, nnz, step):
            entries = range(start, min(start + step, nnz))
            indices = {side: of.row[entries.start : entries.stop].long() for side, of in enumerate(sides)}
            values = interpreter.run(order, entries, indices)
            for result in results:
                result.add(entries, indices, [values[value] for value in result.values])
    return tuple(result.finished(sides) for result in results)


class _Result:
    """One output, which takes in a block of edges at a time."""

    def __init__(self, output: Output, shape: tuple[int, ...], interpreter: Interpreter, whole: bool) -> None:
        self.output, self.number, self.whole = output, interpreter.number, whole
        start = {"sum": 0, "max": -math.inf, "min": math.inf}[output.kind]
        self.tensor = torch.empty(shape, dtype=interpreter.dtype, device=interpreter.device)
        if output.side != EDGE:
            self.tensor.fill_(start)
        # The total of a product, as a weight's gradient is, is one larger product of its factors.
        is_total_product = output.side == SHARED and output.value.op == "matmul"
        self.values = output.value.args if is_total_product else (output.value,)

    def add(self, entries: range, indices: Mapping[int, Tensor], values: list[Tensor]) -> None:
        """Take in the `values` of some edges."""
        (_, side, kind), out = self.output, self.tensor
        x, *other = (self.number(value).expand(len(entries), *value.shape[1:]) for value in values)
        if side == SHARED:
            self.tensor = out + (torch.einsum("e...mk,e...kn->...mn", x, *other) if other else x.sum(0))
        elif side == EDGE and self.whole:
            self.tensor = x.clone(memory_format=torch.contiguous_format)
        elif side == EDGE:
            out[entries.start : entries.stop] = x
        elif kind != "sum":
            index = indices[side].view(-1, *[1] * (x.dim() - 1)).expand(x.shape)
            self.tensor = (out.scatter_reduce if self.whole else out.scatter_reduce_)(0, index, x, f"a{kind}")
        elif self.whole or x.is_cpu:
            self.tensor = (out.index_add if self.whole else out.index_add_)(0, indices[side], x)
        else:  # where `index_add_` would add in any order
            out.index_put_((indices[side],), x, accumulate=True)

    def finished(self, sides: Sequence[Entries]) -> Tensor:
        """The result."""
        if self.output.kind == "sum":
            return self.tensor
        has_edges = sides[self.output.side].csr.indptr.diff() > 0
        return torch.where(has_edges.view(-1, *[1] * (self.tensor.dim() - 1)), self.tensor, 0)
