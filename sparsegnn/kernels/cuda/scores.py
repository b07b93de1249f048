# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs
"""Attention scores and dropout, as forward and both passes of backward compute them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sparsegnn.kernels import dropout
from sparsegnn.kernels.cuda.blocks import FEATURE, STEP, fetch, leaky, per_head, read
from sparsegnn.kernels.cuda.tiles import Tile, operand, tile_for

_HEAD_STEP = tl.constexpr(dropout.HEAD_STEP)
_FIRST, _SECOND = map(tl.constexpr, dropout.MULTIPLIERS)


class Formula(NamedTuple):
    """The arguments of `Backend.attention`."""

    score: str
    a: Tensor | None = None
    b: Tensor | None = None
    v: Tensor | None = None
    att: Tensor | None = None
    factor: float = 0.0
    bias: Tensor | None = None
    seed: Tensor | None = None
    p: float = 0.0

    def arguments(self) -> dict[str, Any]:
        """The parameters from `a` to `BIAS_HEADS` that every attention kernel ends with."""
        return {
            "a": operand(self.a),
            "b": operand(self.b),
            "v": operand(self.v),
            "att": operand(self.att),
            "bias": operand(self.bias),
            "seed": self.seed,
            "factor": self.factor,
            "threshold": dropout.threshold(self.p),
            "rescale": dropout.rescale(self.p),
            "SCORE": self.score,
            "BIAS_HEADS": self.bias is not None and self.bias.dim() == 2,
        }

    def tile(self, kind: str, out: Tensor) -> Tile:
        """The tile for results like `out`."""
        keys = self.a.shape[2] if self.a is not None and self.a.dim() == 3 else 1
        return tile_for(kind, out.shape[1], out.shape[2], out.element_size(), whole=True, keys=keys)


@triton.jit
def keys_of(x, index, live, h, k, T: tl.constexpr):
    """Rows of `a` or `b`."""
    found = per_head(x, index, live, h, T) if T.keys == 1 else read(x, index, live, h, k, T.heads, T.keys)
    return found


@triton.jit
def score_of(a, b, att, factor, SCORE: tl.constexpr):
    """The formula that `SCORE` names; see `Backend.attention`."""
    if SCORE == "dot":
        score = tl.sum(a * b, FEATURE, keep_dims=True) * factor
    elif SCORE == "gat":
        score = leaky(a + b, a + b, factor)
    else:
        score = tl.sum(att * leaky(a + b, a + b, factor), FEATURE, keep_dims=True)
    return score


@triton.jit
def score_gradient(d_score, own, other, att, factor, SCORE: tl.constexpr):
    """The gradient for `own`, which is either operand of `score_of`, summed over the steps."""
    if SCORE == "dot":
        gradient = tl.sum(d_score * factor * other, STEP, keep_dims=True)
    else:
        gradient = tl.sum(leaky(own + other, d_score, factor), STEP, keep_dims=True)
        if SCORE == "gatv2":
            gradient *= att
    return gradient


@triton.jit
def biased(score, bias, entry, live, h, PER_HEAD: tl.constexpr, T: tl.constexpr):
    """Scores with their bias, and -inf where there is no entry."""
    if bias is not None:
        if PER_HEAD:
            score += per_head(bias, entry, live, h, T)
        else:
            score += fetch(bias + entry, live, T)
    return tl.where(live, score, -float("inf"))


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * _FIRST
    x = (x ^ (x >> 15)) * _SECOND
    return x ^ (x >> 16)


@triton.jit
def is_kept(seed, threshold, entry, h):
    """Whether dropout keeps each entry and head; see `kernels.dropout`."""
    bits = tl.load(seed)
    key = _mix(entry.to(tl.uint32) ^ bits.to(tl.uint32)) + (bits >> 32).to(tl.uint32)
    return (_mix(key + h.to(tl.uint32) * _HEAD_STEP) >> 8).to(tl.int32) >= threshold


@triton.jit
def dropped(weights, seed, threshold, rescale, entry, h):
    """`weights` after dropout."""
    if seed is not None:
        weights *= tl.where(is_kept(seed, threshold, entry, h), tl.full((), rescale, weights.dtype), 0)
    return weights
