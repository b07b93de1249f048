"""Attention scores and weights as per-entry tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsegnn.compat import tracing
from sparsegnn.kernels import backend_named, chosen, like_entries, sum_dtype
from sparsegnn.kernels.reference import DIFFERENTIABLE
from sparsegnn.ops.checks import FLOATS, alike, are_plain, cast, check, coefficients
from sparsegnn.ops.routing import EagerOperator, Maybe, Needs, Operator, regraphed
from sparsegnn.ops.spmm import scaled_sddmm, spread_rows, sum_rows
from sparsegnn.pattern import AnyStructure, Pattern, structure_of

_LEAST_FOR_KERNEL = 1 << 12  # numbers


def edge_softmax(pattern: Pattern, scores: Tensor) -> Tensor:
    """The softmax of `scores`, [E] or [E, H], within each row. A row whose scores are all -inf gives zeros.

    Example:
        >>> import torch
        >>> from sparsegnn import Pattern, ops
        >>> pattern = Pattern(torch.tensor([0, 0, 1]), torch.tensor([1, 2, 0]), (2, 3))
        >>> ops.edge_softmax(pattern, torch.tensor([3.0, 3.0, 7.0]))
        tensor([0.5000, 0.5000, 1.0000])
    """
    structure = structure_of(pattern)
    check(structure, "scores", scores, (structure.nnz,), (structure.nnz, "H"))
    wide = cast(scores, sum_dtype(scores.dtype))
    weights = (
        SOFTMAX.apply(structure, wide)
        if scores.dim() == 2
        else SOFTMAX.apply(structure, wide[:, None]).squeeze(1)
    )
    return cast(weights, scores.dtype)


def gatv2_scores(
    pattern: Pattern, x_row: Tensor, x_col: Tensor, att: Tensor, *, negative_slope: float = 0.2
) -> Tensor:
    """out[e] = att . leaky_relu(x_row[row[e]] + x_col[col[e]]), the scores of `gatv2_attention`: [E, H].

    Example:
        >>> import torch
        >>> from sparsegnn import Pattern, ops
        >>> pattern = Pattern(torch.tensor([0, 0, 1]), torch.tensor([1, 2, 0]), (2, 3))
        >>> ops.gatv2_scores(pattern, torch.randn(2, 4, 8), torch.randn(3, 4, 8), torch.randn(4, 8)).shape
        torch.Size([3, 4])
    """
    structure = structure_of(pattern)
    score = gatv2_score(structure, x_row, x_col, att, negative_slope)
    return cast(scores_of(structure, score), score.a.dtype)


class Score(NamedTuple):
    """A formula for attention scores with its checked operands; see `kernels.Backend.attention`."""

    kind: str
    a: Tensor  # of the rows
    b: Tensor  # of the columns
    att: Tensor | None
    factor: float


def dot_score(structure: AnyStructure, q: Tensor, k: Tensor, scale: float) -> Score:
    """scale * (q[row] . k[col]), for q [N, H, K] and k [M, H, K]."""
    check(structure, "q", q, (structure.shape[0], "H", "K"))
    check(structure, "k", k, (structure.shape[1], *q.shape[1:]))
    q, k = alike("q and k", q, k)
    return Score("dot", q, k, None, _number(scale))


def gat_score(
    structure: AnyStructure, score_row: Tensor, score_col: Tensor, v: Tensor, slope: float
) -> Score:
    """leaky_relu(score_row[row] + score_col[col]), for [N, H] and [M, H] beside the values v [M, H, F]."""
    rows, cols = structure.shape
    check(structure, "v", v, (cols, "H", "F"))
    check(structure, "score_row", score_row, (rows, v.shape[1]))
    check(structure, "score_col", score_col, (cols, v.shape[1]))
    a, b = coefficients("score_row", score_row, v), coefficients("score_col", score_col, v)
    return Score("gat", a, b, None, _number(slope))


def gatv2_score(structure: AnyStructure, x_row: Tensor, x_col: Tensor, att: Tensor, slope: float) -> Score:
    """att . leaky_relu(x_row[row] + x_col[col]), for [N, H, F], [M, H, F] and [H, F]."""
    check(structure, "x_row", x_row, (structure.shape[0], "H", "F"))
    check(structure, "x_col", x_col, (structure.shape[1], *x_row.shape[1:]))
    check(structure, "att", att, x_row.shape[1:])
    x_row, x_col = alike("x_row and x_col", x_row, x_col)
    return Score("gatv2", x_row, x_col, coefficients("att", att, x_row), _number(slope))


def _number(factor: float) -> float:
    if isinstance(factor, Tensor):
        raise TypeError("scale and negative_slope must be numbers; to learn a scale, multiply q by it")
    return float(factor)


def scores_of(structure: AnyStructure, score: Score, edge_keys: Tensor | None = None) -> Tensor:
    """The scores [E, H]. `edge_keys` has a row for each entry, which is added to its column's row of `b`."""
    kind, a, b, att, factor = score
    if kind == "dot":
        dots = scaled_sddmm(structure, a, b)
        if edge_keys is not None:
            dots = dots + scaled_sddmm(structure.incidence, a, cast(edge_keys, a.dtype))
        return dots * factor
    if kind == "gatv2" and edge_keys is None:
        return GATV2_SCORES.apply(structure, a, b, att, factor)
    keys = spread_rows(structure.T, b)
    if edge_keys is not None:
        keys = keys + cast(edge_keys, b.dtype)
    if kind == "gatv2":
        return GATV2_SCORES.apply(structure.incidence, a, keys, att, factor)
    return torch.nn.functional.leaky_relu(spread_rows(structure, a) + keys, factor)


def head_dots(graph: AnyStructure, x: Tensor, *vectors: Tensor) -> tuple[Tensor, ...]:
    """The dot products [N, H] of the features x [N, H, F] of a `graph`'s nodes with one or two `vectors` [1, H, F].

    One block-diagonal product would be as fast, but would leak a head's inf or NaN into the others.
    """
    fits = (
        not tracing()
        and x.dim() == 3
        and x.numel() >= _LEAST_FOR_KERNEL
        and x.dtype in FLOATS
        and are_plain(x.dtype, graph.device, x)
        and are_plain(sum_dtype(x.dtype), graph.device, *vectors)
        and all(vector.shape == (1, *x.shape[1:]) for vector in vectors)
    )
    return _HEAD_DOTS.apply(graph, x, *vectors) if fits else DIFFERENTIABLE.head_dots(graph, x, *vectors)  # type: ignore[arg-type]


def _head_dots_backward(
    graph: AnyStructure, needs: Needs, grads: Sequence[Maybe], x: Tensor, *vectors: Tensor
) -> tuple[Tensor, ...]:
    filled = [vectors[0].new_zeros(x.shape[:2]) if grad is None else grad for grad in grads]
    backend = DIFFERENTIABLE if torch.is_grad_enabled() else backend_named(chosen.name, x.device)
    return backend.head_dots_backward(x, vectors, filled)


def _softmax_backward(structure: AnyStructure, needs: Needs, grad: Tensor, weights: Tensor) -> tuple[Tensor]:
    shares = weights * grad
    return (torch.addcmul(shares, weights, spread_rows(structure, sum_rows(structure, shares)), value=-1),)


def _gatv2_backward(
    structure: Any, needs: Needs, grad: Tensor, a: Tensor, b: Tensor, att: Tensor, slope: float
) -> tuple[Any, ...]:
    if not torch.is_grad_enabled():
        return *_GATV2_SCORES_BACKWARD.apply(structure, a, b, att, slope, grad), None

    def scores(a: Tensor, b: Tensor, att: Tensor) -> Tensor:
        return DIFFERENTIABLE.gatv2_scores(structure, a, b, att, slope)

    return *regraphed(scores, (a, b, att), needs[:3], grad), None


_HEAD_DOTS = EagerOperator("head_dots", keep=lambda needs, dots, *given: given, backward=_head_dots_backward)
SOFTMAX = Operator(
    "edge_softmax",
    "Tensor scores) -> Tensor",
    fake=lambda structure, scores: scores.new_empty(scores.shape),
    keep=lambda needs, weights, scores: (weights,),
    backward=_softmax_backward,
)
GATV2_SCORES = Operator(
    "gatv2_scores",
    "Tensor a, Tensor b, Tensor att, float slope) -> Tensor",
    fake=lambda structure, a, *_: like_entries(structure, a),
    backward=_gatv2_backward,
)
_GATV2_SCORES_BACKWARD = Operator(
    "gatv2_scores_backward",
    "Tensor a, Tensor b, Tensor att, float slope, Tensor grad) -> (Tensor, Tensor, Tensor)",
    fake=lambda structure, a, b, att, *_: tuple(x.new_empty(x.shape) for x in (a, b, att)),
)
