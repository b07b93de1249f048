"""Attention scores and weights as per-entry tensors."""

from typing import Any

import torch
from torch import Tensor

from sparsegnn.kernels import sum_dtype
from sparsegnn.kernels.reference import DIFFERENTIABLE
from sparsegnn.ops.checks import alike, cast, check, coefficients
from sparsegnn.ops.linear import Needs, like_entries, spread_rows, sum_rows
from sparsegnn.ops.routing import Operator, regraphed
from sparsegnn.pattern import AnyStructure, Pattern, structure_of


def edge_softmax(pattern: Pattern, scores: Tensor) -> Tensor:
    """The softmax of `scores`, [E] or [E, H], within each row. A row whose scores are all -inf gives zeros."""
    structure = structure_of(pattern)
    check(structure, "scores", scores, (structure.nnz,), (structure.nnz, "H"))
    wide = cast(scores, sum_dtype(scores.dtype))
    weights = SOFTMAX(structure, wide) if scores.dim() == 2 else SOFTMAX(structure, wide[:, None]).squeeze(1)
    return cast(weights, scores.dtype)


def gatv2_scores(
    pattern: Pattern, x_row: Tensor, x_col: Tensor, att: Tensor, *, negative_slope: float = 0.2
) -> Tensor:
    """out[e] = att . leaky_relu(x_row[row[e]] + x_col[col[e]]), the scores of `gatv2_attention`: [E, H]."""
    structure = structure_of(pattern)
    x_row, x_col, att = gatv2_operands(structure, x_row, x_col, att)
    return cast(GATV2_SCORES(structure, x_row, x_col, att, float(negative_slope)), x_row.dtype)


def gatv2_operands(
    structure: AnyStructure, x_row: Tensor, x_col: Tensor, att: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    check(structure, "x_row", x_row, (structure.shape[0], "H", "F"))
    check(structure, "x_col", x_col, (structure.shape[1], *x_row.shape[1:]))
    check(structure, "att", att, x_row.shape[1:])
    x_row, x_col = alike("x_row and x_col", x_row, x_col)
    return x_row, x_col, coefficients("att", att, x_row)


def _softmax_backward(structure: AnyStructure, needs: Needs, grad: Tensor, weights: Tensor) -> tuple[Tensor]:
    shares = weights * grad
    return (torch.addcmul(shares, weights, spread_rows(structure, sum_rows(structure, shares)), value=-1),)


def _gatv2_backward(
    structure: Any, needs: Needs, grad: Tensor, a: Tensor, b: Tensor, att: Tensor, slope: float
) -> tuple[Any, ...]:
    if not torch.is_grad_enabled():
        return *_GATV2_SCORES_BACKWARD(structure, a, b, att, slope, grad), None

    def scores(a: Tensor, b: Tensor, att: Tensor) -> Tensor:
        return DIFFERENTIABLE.gatv2_scores(structure, a, b, att, slope)

    return *regraphed(scores, (a, b, att), needs[:3], grad), None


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
    keep=lambda needs, out, *args: args,
    backward=_gatv2_backward,
)
_GATV2_SCORES_BACKWARD = Operator(
    "gatv2_scores_backward",
    "Tensor a, Tensor b, Tensor att, float slope, Tensor grad) -> (Tensor, Tensor, Tensor)",
    fake=lambda structure, a, b, att, *_: tuple(x.new_empty(x.shape) for x in (a, b, att)),
)
