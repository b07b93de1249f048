"""A formula as a list of torch's calls, which is worked out once and then replayed.

A value that varies has a first dimension for its rows, and a shared one has none. Each call costs microseconds, and
as much again in backward. So a value stays in the shape that it has until an operation needs another, leading
dimensions of size 1 are left out, and expanding is left to broadcasting.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter, methodcaller
from typing import NamedTuple

import torch
from torch import Tensor

from sparsegnn.formula import EDGE, SHARED, Expr
from sparsegnn.formula import expression as e
from sparsegnn.formula.expression import Shape
from sparsegnn.kernels import dropout

Linear = Callable[[Tensor, Tensor], Tensor]  # x [rows, K] times the transpose of a weight [N, K]

_COMPARISONS = ("lt", "le", "eq", "ne")
_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name)
    for name in (
        *("add", "sub", "mul", "div", "neg", "exp", "expm1", "log", "log1p", "sqrt", "floor", "erf", "sin"),
        *("cos", "abs", "relu", "sigmoid", "tanh", "maximum", "minimum", "pow", "detach", "where"),
        *_COMPARISONS,
    )
} | {"relu_gradient": lambda grad, x: torch.ops.aten.threshold_backward(grad, x, 0)}


class Inputs(NamedTuple):
    """What one replay reads. Without `indices`, each input is its whole operand."""

    operands: Sequence[Tensor | None]
    scalars: Sequence[float]
    dtype: torch.dtype  # of the computation
    device: torch.device
    entries: range
    indices: Mapping[int, Tensor] | None = None  # the rows of `entries` on each side


class _Register(NamedTuple):
    """The place of a call's result in a replay. Place 0 holds the `Inputs`."""

    place: int
    shape: Shape | None  # of a row; None for an operand, which may have any with as many numbers
    is_bool: bool = False


class TorchCalls:
    """The calls that compute `roots`. Autograd can differentiate them all.

    With `any_row_shape`, the rows of a result may have any shape with as many numbers as its root.
    """

    def __init__(
        self, roots: Sequence[Expr], linear: Linear = torch.nn.functional.linear, any_row_shape: bool = False
    ) -> None:
        self._linear = linear
        self._calls: list[tuple[Callable[..., Tensor], Callable[..., Tensor], bool]] = []
        self._computed: dict[Expr, _Register] = {}
        self._reshaped: dict[tuple[Expr, Shape], _Register] = {}
        roots = e.transform(roots, _with_weight_transposed)
        for node in e.nodes(roots):
            if node.op not in ("reshape", "expand", *e.NUMBERS):
                self._computed[node] = self._operation(node)
        shapes = [_trimmed(x.shape) if any_row_shape and x.sides else x.shape for x in roots]
        self._results = [
            self._number(self._in_shape(*pair)).place for pair in zip(roots, shapes, strict=True)
        ]

    def run(self, inputs: Inputs) -> list[Tensor]:
        """Each root's value: [rows, *shape], or only its shape if it is shared."""
        values: list = [inputs]
        for function, pick, is_unary in self._calls:
            values.append(function(pick(values)) if is_unary else function(*pick(values)))
        return [values[place] for place in self._results]

    def _call(
        self,
        function: Callable[..., Tensor],
        args: Sequence[_Register],
        shape: Shape | None,
        is_bool: bool = False,
    ) -> _Register:
        self._calls.append((function, itemgetter(*(arg.place for arg in args)), len(args) == 1))
        return _Register(len(self._calls), shape, is_bool)

    def _number(self, x: _Register) -> _Register:
        return self._call(_cast, [_INPUTS, x], x.shape) if x.is_bool else x

    def _in_shape(self, node: Expr, shape: Shape) -> _Register:
        """The numbers of `node` in `shape`, which has as many."""
        while node.op == "reshape":
            node = node.args[0]
        if (node, shape) not in self._reshaped:
            x = self._computed[node] if node in self._computed else self._expanded(node)
            if x.shape != shape:
                x = self._call(
                    partial(with_rows_of if node.sides else _reshape, shape), [x], shape, x.is_bool
                )
            self._reshaped[node, shape] = x
        return self._reshaped[node, shape]

    def _unexpanded(self, node: Expr, rank: int) -> _Register:
        """A value that broadcasts to the last `rank` dimensions of `node`."""
        if node.op in e.NUMBERS:
            return self._call(partial(_full, node), [_INPUTS], ())
        return self._last_dims(node.args[0] if node.op == "expand" else node, rank)

    def _expanded(self, node: Expr) -> _Register:
        shape = _trimmed(node.shape)
        x = self._unexpanded(node, len(shape))
        if x.shape != shape:
            sizes = (-1, *shape) if node.sides else shape
            x = self._call(methodcaller("expand", sizes), [x], shape, x.is_bool)
        self._computed[node] = x
        return x

    def _last_dims(self, node: Expr, rank: int) -> _Register:
        return self._in_shape(node, node.shape[len(node.shape) - rank :])

    def _operation(self, node: Expr) -> _Register:
        if node.op == "input":
            return self._call(partial(_read, *node.data), [_INPUTS], None)
        if node.op == "keep":
            return self._call(partial(_keep_mask, node), [_INPUTS], None, is_bool=True)
        if node.op in _ELEMENTWISE:
            return self._elementwise(node)
        if node.op == "linear_transposed":
            return self._linear_map(node)
        if node.op == "matmul":
            shapes = [x.shape if x.sides or not node.sides else (1, *x.shape) for x in node.args]
            factors = [self._number(self._in_shape(*pair)) for pair in zip(node.args, shapes, strict=True)]
            return self._call(torch.matmul, factors, node.shape)
        if node.op == "permute":
            x = self._in_shape(node.args[0], node.args[0].shape)
            order = (0, *(dim + 1 for dim in node.data)) if node.sides else node.data
            return self._call(methodcaller("permute", order), [x], node.shape, x.is_bool)
        return self._along_dims(node)

    def _elementwise(self, node: Expr) -> _Register:
        shape = _trimmed(node.shape)
        is_spanned = not shape or any(x.op not in ("expand", *e.NUMBERS) for x in node.args)
        args = [(self._unexpanded if is_spanned else self._last_dims)(x, len(shape)) for x in node.args]
        conditions = []
        if node.op == "where":
            x = args.pop(0)
            conditions = [x if x.is_bool else self._call(methodcaller("ne", 0), [x], x.shape, is_bool=True)]
        args = [*conditions, *map(self._number, args)]
        return self._call(_ELEMENTWISE[node.op], args, shape, node.op in _COMPARISONS)

    def _linear_map(self, node: Expr) -> _Register:
        x, weight = node.args
        (width, inner), count = weight.shape, x.size // max(x.shape[-1], 1)
        is_matrix = count == 1 or not x.sides
        batch = () if count == 1 and x.sides else (count,)
        args = [self._in_shape(x, (*batch, inner)), self._in_shape(weight, weight.shape)]
        function = self._linear if is_matrix else partial(_batched_linear, self._linear)
        return self._call(function, [self._number(arg) for arg in args], (*batch, width))

    def _along_dims(self, node: Expr) -> _Register:
        """A "slice", "cat", "sum" or "largest". Dimensions count from the end, so that rows make no difference."""
        full = len(node.shape)
        dims = node.data[:1] if node.op == "slice" else (node.data,) if node.op == "cat" else node.data
        dims = [dim - full for dim in dims]
        rank = max(len(_trimmed(node.shape)), -min(dims))
        shape, args = node.shape[full - rank :], [self._last_dims(x, rank) for x in node.args]
        if node.op == "slice":
            narrow = methodcaller("narrow", dims[0], node.data[1], shape[dims[0]])
            return self._call(narrow, args, shape, args[0].is_bool)
        function = partial(_cat, dims[0]) if node.op == "cat" else partial(_REDUCTIONS[node.op], dims)
        return self._call(function, [self._number(arg) for arg in args], shape)


_INPUTS = _Register(0, None)
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": lambda dims, x: x.sum(dims, keepdim=True),
    "largest": lambda dims, x: x.detach().amax(dims, keepdim=True),
}


def with_rows_of(shape: Shape, x: Tensor) -> Tensor:
    """x as [rows, *shape]."""
    sizes = x.shape
    return x if sizes[1:] == shape else x.reshape(sizes[0], *shape)


def _reshape(shape: Shape, x: Tensor) -> Tensor:
    return x if x.shape == shape else x.reshape(shape)


def _trimmed(shape: Shape) -> Shape:
    """Without its leading 1s."""
    return shape[next((dim for dim, size in enumerate(shape) if size != 1), len(shape)) :]


def _with_weight_transposed(node: Expr) -> Expr:
    """A module's weight is [N, K], so this undoes the transposition with which its map was recorded."""
    if node.op != "linear":
        return node
    return Expr("linear_transposed", (node.args[0], _transposed(node.args[1])), node.shape)


def _transposed(weight: Expr) -> Expr:
    if weight.op != "slice":
        return e.transpose(weight)
    dim, start = weight.data
    return e.narrow(_transposed(weight.args[0]), 1 - dim, start, weight.shape[dim])


# What a replay calls, beside torch's own functions


def _read(slot: int, side: int, inputs: Inputs) -> Tensor:
    operands, _, dtype, _, entries, indices = inputs
    x = operands[slot]
    assert x is not None
    if indices is not None and side != SHARED:
        x = x[entries.start : entries.stop] if side == EDGE else x.index_select(0, indices[side])
    return x if x.dtype is dtype else x.to(dtype)


def _full(node: Expr, inputs: Inputs) -> Tensor:
    number = node.data if node.op == "constant" else inputs.scalars[node.data]
    return torch.full((), number, dtype=inputs.dtype, device=inputs.device)


def _keep_mask(node: Expr, inputs: Inputs) -> Tensor:
    seed, rate = inputs.operands[node.data[0]], inputs.scalars[node.data[1]]
    assert seed is not None
    numbers = torch.arange(inputs.entries.start, inputs.entries.stop, device=inputs.device)
    return dropout.keep_mask(seed, rate, numbers, node.size)


def _cast(inputs: Inputs, x: Tensor) -> Tensor:
    return x.to(inputs.dtype)


def _batched_linear(linear: Linear, x: Tensor, weight: Tensor) -> Tensor:
    return linear(x.flatten(0, 1), weight).view(*x.shape[:2], weight.shape[0])


def _cat(dim: int, *parts: Tensor) -> Tensor:
    """Shared parts are repeated for each row of the others."""
    tallest = max(parts, key=Tensor.dim)
    rank, rows = tallest.dim(), tallest.shape[0]
    return torch.cat([x if x.dim() == rank else x.expand(rows, *x.shape) for x in parts], dim)
