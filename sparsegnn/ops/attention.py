"""Fused attention: scores, edge softmax, dropout and SpMM in one pass that stores nothing per entry.

In all three operators `edge_bias`, [E] or [E, H], is added just before the softmax, and -inf masks an entry.
`dropout` zeroes that share of the weights after the softmax and rescales the rest. An empty or fully masked
row gives 0.
"""

from typing import Any

import torch
from torch import Tensor

from sparsegnn.kernels import dropout, like_rows, sum_dtype
from sparsegnn.ops.checks import alike, check, coefficients
from sparsegnn.ops.routing import Maybe, Needs, Operator, regraphed
from sparsegnn.ops.scores import SOFTMAX, Score, dot_score, gat_score, gatv2_score, scores_of
from sparsegnn.ops.spmm import scaled_spmm
from sparsegnn.pattern import AnyStructure, Pattern, structure_of


def dot_attention(
    pattern: Pattern,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    edge_bias: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attend with the scores scale * (q[row] . k[col]).

    q is [N, H, K], k is [M, H, K] and v is [M, H, F]; the result is [N, H, F]. With one head, H may be left
    out of all three. `scale` defaults to K ** -0.5.

    Example:
        >>> import torch
        >>> from sparsegnn import Pattern, ops
        >>> pattern = Pattern(torch.tensor([0, 0, 1]), torch.tensor([1, 2, 0]), (2, 3))
        >>> q, k, v = torch.randn(2, 4, 8), torch.randn(3, 4, 8), torch.randn(3, 4, 16)
        >>> out = ops.dot_attention(pattern, q, k, v)
        >>> out.shape
        torch.Size([2, 4, 16])
        >>> torch.allclose(out[1], v[0])  # the only entry of row 1 has all the weight
        True
    """
    structure = structure_of(pattern)
    rows, cols = structure.shape
    check(structure, "q", q, (rows, "H", "K"), (rows, "K"))
    check(structure, "k", k, (cols, *q.shape[1:]))
    check(structure, "v", v, (cols, *q.shape[1:-1], "F"))
    q, k, v = alike("q, k and v", q, k, v)
    factor = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    if q.dim() == 2:
        score = dot_score(structure, q[:, None], k[:, None], factor)
        return fused_attention(structure, score, v[:, None], edge_bias, dropout).squeeze(1)
    return fused_attention(structure, dot_score(structure, q, k, factor), v, edge_bias, dropout)


def gat_attention(
    pattern: Pattern,
    score_row: Tensor,
    score_col: Tensor,
    v: Tensor,
    *,
    negative_slope: float = 0.2,
    edge_bias: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attend with the scores leaky_relu(score_row[row] + score_col[col]).

    score_row is [N, H], score_col is [M, H] and v is [M, H, F]; the result is [N, H, F].

    Example:
        >>> import torch
        >>> from sparsegnn import Pattern, ops
        >>> pattern = Pattern(torch.tensor([0, 0, 1]), torch.tensor([1, 2, 0]), (2, 3))
        >>> ops.gat_attention(pattern, torch.randn(2, 4), torch.randn(3, 4), torch.randn(3, 4, 8)).shape
        torch.Size([2, 4, 8])
    """
    structure = structure_of(pattern)
    score = gat_score(structure, score_row, score_col, v, negative_slope)
    return fused_attention(structure, score, v, edge_bias, dropout)


def gatv2_attention(
    pattern: Pattern,
    x_row: Tensor,
    x_col: Tensor,
    att: Tensor,
    *,
    negative_slope: float = 0.2,
    edge_bias: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attend to x_col with the scores att . leaky_relu(x_row[row] + x_col[col]).

    x_row is [N, H, F], x_col is [M, H, F] and att is [H, F]; the result is [N, H, F].

    Example:
        >>> import torch
        >>> from sparsegnn import Pattern, ops
        >>> pattern = Pattern(torch.tensor([0, 0, 1]), torch.tensor([1, 2, 0]), (2, 3))
        >>> ops.gatv2_attention(pattern, torch.randn(2, 4, 8), torch.randn(3, 4, 8), torch.randn(4, 8)).shape
        torch.Size([2, 4, 8])
    """
    structure = structure_of(pattern)
    score = gatv2_score(structure, x_row, x_col, att, negative_slope)
    return fused_attention(structure, score, score.b, edge_bias, dropout)


def fused_attention(structure: AnyStructure, score: Score, v: Tensor, bias: Maybe, p: float) -> Tensor:
    """Mix v [M, H, F] by the softmax of `score` plus `bias`, with dropout `p`. GATv2 mixes its own keys."""
    kind, a, b, att, factor = score
    if kind == "dot":
        check(structure, "v", v, (*b.shape[:2], "F"))
        a, b, v = alike("q, k and v", a, b, v)
    if bias is not None:
        check(structure, "edge_bias", bias, (structure.nnz,), (structure.nnz, a.shape[1]))
        bias = coefficients("edge_bias", bias, a)
    seed = draw_seed(p, a.device)
    out, _ = _ATTENTION.apply(
        structure, kind, a, b, None if kind == "gatv2" else v, att, factor, bias, seed, float(p)
    )
    return out


def attention_weights(structure: AnyStructure, scores: Tensor, bias: Maybe) -> Tensor:
    """The softmax within each row of `scores` [E, H] plus `bias`, which is [E] or [E, H]."""
    if bias is not None:
        scores = scores + (bias[:, None] if bias.dim() == 1 else bias)
    return SOFTMAX.apply(structure, scores)


def draw_seed(p: float, device: torch.device) -> Maybe:
    """A dropout seed from torch's generator, or None if `p` is 0."""
    if not 0 <= p <= 1:
        raise ValueError(f"dropout must be between 0 and 1, got {p}")
    return torch.randint(1 << 62, (), device=device) if p > 0 else None


def _backward(structure: AnyStructure, needs: Needs, grad: Tensor, *kept: Any) -> tuple[Any, ...]:
    score, a, b, v, att, factor, bias, seed, p, _, _ = kept
    _, need_a, need_b, need_v, need_att, _, need_bias, _, _ = needs

    def unfused(a: Tensor, b: Tensor, v: Maybe, att: Maybe, bias: Maybe) -> Tensor:
        weights = attention_weights(structure, scores_of(structure, Score(score, a, b, att, factor)), bias)
        if seed is not None:
            weights = weights * dropout.factors(seed, p, weights)
        return scaled_spmm(structure, weights, b if v is None else v)

    if torch.is_grad_enabled():
        wanted = need_a, need_b, need_v, need_att, need_bias
        d_a, d_b, d_v, d_att, d_bias = regraphed(unfused, (a, b, v, att, bias), wanted, grad)
    else:
        d_a, d_b, d_third, d_scores = _ATTENTION_BACKWARD.apply(structure, *kept, grad, need_bias)
        d_v, d_att = (None, d_third) if v is None else (d_third, None)
        d_bias = None
        if need_bias:
            d_bias = d_scores.sum(1) if bias.dim() == 1 else d_scores
    return None, d_a, d_b, d_v, d_att, None, d_bias, None, None


def _fake(
    structure: AnyStructure, score: str, a: Tensor, b: Tensor, v: Maybe, *_: Any
) -> tuple[Tensor, Tensor]:
    stats = a.new_empty((structure.shape[0], 2, a.shape[1]), dtype=sum_dtype(a.dtype))
    return like_rows(structure, b if v is None else v), stats


def _fake_backward(structure: AnyStructure, score: str, *args: Any) -> tuple[Tensor, ...]:
    a, b, v, att, *_, stats, _, need_bias = args
    d_scores = stats.new_empty((structure.nnz if need_bias else 0, a.shape[1]))
    return *(x.new_empty(x.shape) for x in (a, b, att if v is None else v)), d_scores


_ARGUMENTS = (
    "str score, Tensor a, Tensor b, Tensor? v, Tensor? att, float factor, Tensor? bias, Tensor? seed, float p"
)
_ATTENTION = Operator(
    "attention",
    f"{_ARGUMENTS}) -> (Tensor, Tensor)",
    fake=_fake,
    keep=lambda needs, results, *args: (*args, *results),
    backward=_backward,
)
_ATTENTION_BACKWARD = Operator(
    "attention_backward",
    f"{_ARGUMENTS}, Tensor out, Tensor stats, Tensor grad, bool need_bias) -> (Tensor, Tensor, Tensor, Tensor)",
    fake=_fake_backward,
)
