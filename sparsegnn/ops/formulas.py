"""SpMM, SDDMM and attention with any formula, written as a few lines of ordinary torch.

A formula's parameters are named as in PyG. For the keyword argument `x`, `x_j` is each entry's column (source)
row of it and `x_i` its row (target) row. `x` may be a pair (sources, targets). Any other parameter gets the
argument of its name as it is, and tensors among those have a row for each entry. Formulas may close over
parameters and modules, which get gradients.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any, overload

import torch
from torch import Tensor

from sparsegnn.compat import subclasses
from sparsegnn.formula import EDGE
from sparsegnn.kernels import sum_dtype
from sparsegnn.ops.checks import cast
from sparsegnn.ops.products import reduce_rows
from sparsegnn.ops.recorder import Recording, StandIn, Tape, Value, can_record
from sparsegnn.ops.recorder.indexing import reduction
from sparsegnn.ops.recorder.rules import Unknown, as_edges
from sparsegnn.ops.recorder.stand_in import make_real
from sparsegnn.ops.sides import Sides
from sparsegnn.ops.spmm import spread_rows
from sparsegnn.pattern import AnyStructure, Pattern, Structure, structure_of

Formula = Callable[..., Tensor]

_ROWS, _COLUMNS = 0, 1
_REDUCTIONS = ("sum", "mean", "max", "min", "var", "std", "softmax")


@overload
def aggregate(pattern: Pattern, message: Formula, /, reduce: str = "sum", **tensors: Any) -> Tensor: ...
@overload
def aggregate(
    pattern: Pattern, message: Formula, /, reduce: list[str] | tuple[str, ...], **tensors: Any
) -> tuple[Tensor, ...]: ...
def aggregate(
    pattern: Pattern, message: Formula, /, reduce: str | Sequence[str] = "sum", **tensors: Any
) -> Any:
    """Reduce a message over each row's entries, without storing it. An empty row gives 0.

    Args:
        pattern: N x M with E entries.
        message: From its arguments, each [E, ...], to [E, ...].
        reduce: "sum", "mean", "max", "min", "var", "std" or "softmax", which weighs each feature by its own
            softmax. Several, in a list, share their passes and give a tuple.
        **tensors: What `message` reads: [M, ...] for `_j`, [N, ...] for `_i`, and else [E, ...].

    Returns:
        [N, ...].

    >>> pattern = Pattern.from_edge_index(torch.tensor([[0, 1], [2, 2]]), 3)
    >>> x, e = torch.tensor([[1.0], [2.0], [0.0]]), torch.tensor([[-3.0], [1.0]])
    >>> aggregate(pattern, lambda x_j, e: (x_j + e).relu(), x=x, e=e).tolist()
    [[0.0], [0.0], [3.0]]
    """
    kinds = [reduce] if isinstance(reduce, str) else list(reduce)
    for kind in kinds:
        if kind not in _REDUCTIONS:
            raise ValueError(f"reduce must be one of {', '.join(map(repr, _REDUCTIONS))}, got {kind!r}")
    with _edges_of(pattern) as edges:
        results = edges.reductions(edges.call("message", message, tensors), kinds)
    return results[0] if isinstance(reduce, str) else results


def per_edge(pattern: Pattern, formula: Formula, /, **tensors: Any) -> Tensor:
    """A formula's value for each entry, with none of its intermediate values stored.

    Args:
        pattern: N x M with E entries.
        formula: From its arguments, each [E, ...], to [E, ...].
        **tensors: What `formula` reads: [M, ...] for `_j`, [N, ...] for `_i`, and else [E, ...].

    >>> pattern = Pattern.from_edge_index(torch.tensor([[0, 1], [2, 2]]), 3)
    >>> x = torch.tensor([[1.0, 1.0], [2.0, 0.0], [0.0, 0.0]])
    >>> per_edge(pattern, lambda x_i, x_j: (x_i - x_j).square().sum(-1), x=x).tolist()
    [2.0, 4.0]
    """
    with _edges_of(pattern) as edges:
        return edges.call("formula", formula, tensors)


def attend(
    pattern: Pattern, score: Formula, message: Formula, /, dropout: float = 0.0, **tensors: Any
) -> Tensor:
    """Sum a message over each row's entries, weighted by the softmax of a score. Neither is stored.

    An empty row, and one whose scores are all -inf, gives 0.

    Args:
        pattern: N x M with E entries.
        score: From its arguments to [E], or [E, H] with heads.
        message: From its arguments to [E, ...], or [E, H, ...] with heads.
        dropout: The share of the weights to zero after the softmax. The rest are rescaled.
        **tensors: What the formulas read: [M, ...] for `_j`, [N, ...] for `_i`, and else [E, ...].

    Returns:
        [N, ...], with the message's other dimensions.

    >>> pattern = Pattern.from_edge_index(torch.tensor([[0, 1], [2, 2]]), 3)
    >>> x = torch.tensor([[1.0], [-1.0], [0.0]])
    >>> attend(pattern, lambda x_i, x_j: -(x_i - x_j).abs().sum(-1), lambda x_j: x_j + 4, x=x).tolist()
    [[0.0], [0.0], [4.0]]
    """
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be between 0 and 1, got {dropout}")
    with _edges_of(pattern) as edges:
        return edges.attend(
            edges.call("score", score, tensors), edges.call("message", message, tensors), dropout
        )


@contextmanager
def _edges_of(pattern: Pattern) -> Iterator["_Edges"]:
    structure = structure_of(pattern)
    if isinstance(structure, Structure) and can_record(structure.device) and structure.nnz > 1:
        with Recording(Tape(Sides.of(structure))) as tape:
            yield _RecordedEdges(structure, tape)
    else:
        yield _Edges(structure)


def _parameters(formula: Formula) -> tuple[list[str], list[str]]:
    """The names of its parameters without a default, and of those with one."""
    if isinstance(formula, FunctionType) and not hasattr(
        formula, "__wrapped__"
    ):  # quicker, and Dynamo follows it
        names = list(formula.__code__.co_varnames[: formula.__code__.co_argcount])
        count = len(names) - len(formula.__defaults__ or ())
        if not formula.__code__.co_kwonlyargcount:
            return names[:count], names[count:]
    parameters = inspect.signature(getattr(formula, "forward", formula)).parameters.values()
    return [p.name for p in parameters if p.default is p.empty], [
        p.name for p in parameters if p.default is not p.empty
    ]


class _Edges:
    """Gathering and reducing with a real row for each entry, which any transform or tracer can follow."""

    def __init__(self, structure: AnyStructure) -> None:
        self.structure = structure

    def gather(self, x: Tensor, side: int) -> Tensor:
        structure = self.structure if side == _ROWS else self.structure.T
        if not x.is_floating_point():
            return x.index_select(0, structure.row)
        return spread_rows(structure, x) if x.dim() > 1 else spread_rows(structure, x[:, None]).squeeze(1)

    def reduce(self, x: Tensor, kind: str) -> Tensor:
        """The "sum", "mean", "max" or "min" within each row."""
        flat = x.flatten(1) if x.dim() > 1 else x[:, None]
        out = reduce_rows(self.structure.incidence, None, flat, kind)
        return out.unflatten(1, x.shape[1:]) if x.dim() > 1 else out.squeeze(1)

    def call(self, role: str, formula: Formula, tensors: dict[str, Any]) -> Tensor:
        required, optional = _parameters(formula)
        wanted = required + [name for name in optional if name in tensors or name[:-2] in tensors]
        out = formula(**{name: self._argument(role, name, tensors) for name in wanted})
        if not isinstance(out, Tensor) or not out.dim() or out.shape[0] != self.structure.nnz:
            got = list(out.shape) if isinstance(out, Tensor) else type(out).__name__
            raise ValueError(
                f"the {role} must return a tensor of shape [{self.structure.nnz}, ...], got {got}"
            )
        return out

    def _argument(self, role: str, name: str, tensors: dict[str, Any]) -> Any:
        side = {"_i": _ROWS, "_j": _COLUMNS}.get(name[-2:], EDGE) if name not in tensors else EDGE
        key = name if side == EDGE else name[:-2]
        if key not in tensors:
            raise TypeError(f"the {role} takes {name}, but no {key} was given")
        x = tensors[key]
        if side != EDGE and isinstance(x, (tuple, list)):
            x = x[side == _ROWS]
        if not isinstance(x, Tensor):
            return x
        rows = self.structure.nnz if side == EDGE else self.structure.shape[side]
        if x.layout is not torch.strided or x.device != self.structure.device:
            raise ValueError(
                f"{key} must be a dense tensor on {self.structure.device}, got {x.layout} on {x.device}"
            )
        if not x.dim() or x.shape[0] != rows:
            raise ValueError(f"for {name}, {key} must have shape [{rows}, ...], got {list(x.shape)}")
        return x if side == EDGE else self.gather(x, side)

    def reductions(self, x: Tensor, kinds: Sequence[str]) -> tuple[Tensor, ...]:
        if not x.is_floating_point():
            raise TypeError(f"the message must be floating-point, got {x.dtype}")
        return tuple(self._reduction(x, kind) for kind in kinds)

    def _reduction(self, x: Tensor, kind: str) -> Tensor:
        if kind == "softmax":
            return self.attend(x, x, 0)
        if kind not in ("var", "std"):
            return self.reduce(x, kind)
        wide = cast(x, sum_dtype(x.dtype))
        # The mean's own gradient adds up to zero.
        variance = self.reduce((wide - self.gather(self.reduce(wide, "mean"), _ROWS)).square(), "mean")
        if kind == "var":
            return cast(variance, x.dtype)
        is_constant = variance == 0  # where the root's gradient would be infinite
        return cast(variance.masked_fill(is_constant, 1).sqrt().masked_fill(is_constant, 0), x.dtype)

    def attend(self, scores: Tensor, messages: Tensor, p: float) -> Tensor:
        if scores.shape != messages.shape[: scores.dim()]:
            raise ValueError(
                f"the message's shape must start with the score's, got {list(messages.shape)} and {list(scores.shape)}"
            )
        scores = cast(scores, sum_dtype(scores.dtype))
        top = self.reduce(scores.detach(), "max")
        weights = (scores - self.gather(top.masked_fill(top == -torch.inf, 0), _ROWS)).exp()
        total = self.reduce(weights, "sum")
        spread = (..., *[None] * (messages.dim() - scores.dim()))
        mixed = self.reduce(torch.nn.functional.dropout(weights, p)[spread] * messages, "sum")
        return cast(mixed / total.masked_fill(total == 0, 1)[spread], messages.dtype)


class _RecordedEdges(_Edges):
    """The same on stand-ins, wherever the recording takes them."""

    def __init__(self, structure: Structure, tape: Tape) -> None:
        super().__init__(structure)
        self.tape = tape

    def gather(self, x: Tensor, side: int) -> Tensor:
        tape = self.tape
        with subclasses.ignoring_modes():
            if type(x) is StandIn and x.value is not None and x.value.side == side:
                return tape.stand_in(x.value._replace(side=EDGE))
            make_real(x, "gather")
            if not tape.accepts(x):
                return super().gather(x, side)
            return tape.stand_in(Value(tape.operands.read(x, side), EDGE, x.dim() - 1, x.dtype))

    def reduce(self, x: Tensor, kind: str) -> Tensor:
        tape = self.tape
        with subclasses.ignoring_modes():
            try:
                value = as_edges(tape, x)
                if value.side == EDGE and value.axis == 0:
                    return tape.stand_in(value._replace(expr=reduction(kind, value.expr, _ROWS), side=_ROWS))
            except Unknown:
                pass
            make_real(x, "reduce")
            return super().reduce(x, kind)
