"""Launching the softmax and attention kernels. `Backend` says what each computes."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from sparsegnn.kernels import dropout as dropout_hash
from sparsegnn.kernels.backend import sum_dtype
from sparsegnn.kernels.cpu.handwritten import attention as kernels
from sparsegnn.kernels.cpu.handwritten.attention import Shape
from sparsegnn.kernels.cpu.runtime.abi import rounded, written_dtype
from sparsegnn.kernels.cpu.simd.registers import REGISTER_BYTES
from sparsegnn.kernels.cpu.templates.rows import Hubs, Roles, over_rows, plan
from sparsegnn.kernels.cpu.templates.tiles import heads_per_tile
from sparsegnn.kernels.entries import Entries
from sparsegnn.kernels.host import WIDEST_HEAD
from sparsegnn.kernels.results import CPU, empty, like_rows

Maybe = Tensor | None

_EFFORT = 4


def shape_of(score: str, a: Tensor, features: Tensor, bias: Maybe) -> Shape | None:
    """What the fused kernels are compiled for, or None if they do not serve this shape."""
    _, heads, width = features.shape
    key_width = 1 if score == "gat" else a.shape[2]
    if max(width, key_width) > WIDEST_HEAD or not heads * width * key_width:
        return None
    return _shape(score, heads, key_width, width, bias is not None and bias.dim() == 2, a.dtype)


@cache
def _shape(
    score: str, heads: int, key_width: int, width: int, bias_per_head: bool, dtype: torch.dtype
) -> Shape:
    widest = max(width, key_width)
    lanes = REGISTER_BYTES // sum_dtype(dtype).itemsize
    return Shape(
        heads,
        heads_per_tile(heads, widest, dtype),
        key_width,
        width,
        score,
        heads if bias_per_head else 1,
        lanes,
    )


def options(att: Maybe, factor: float, bias: Maybe, seed: Maybe, p: float) -> dict[str, Any]:
    """The arguments that forward and both passes of backward share."""
    return {
        "att": att,
        "factor": factor,
        "bias": bias,
        "seed": None if seed is None else int(seed),
        "threshold": dropout_hash.threshold(p),
        "rescale": dropout_hash.rescale(p),
    }


def _merge(hubs: Hubs, outputs: Mapping[str, Tensor], parts: Mapping[str, Tensor]) -> None:
    tops, totals = parts["stats"].unbind(1)
    top = hubs.reduce(tops, "max")
    shares = totals * (tops - top.repeat_interleave(hubs.lengths, 0)).exp()
    total = hubs.reduce(shares)
    mixed = hubs.reduce(parts["out"] * shares[..., None]) / total.masked_fill(total == 0, 1)[..., None]
    outputs["out"][hubs.rows] = mixed.to(outputs["out"].dtype)
    outputs["stats"][hubs.rows] = torch.stack([top, total], 1)


_FORWARD = Roles(("out", "stats"), ("a",), merge=_merge, effort=_EFFORT)
_BACKWARD = Roles(("d_keys", "d_v"), ("walked_keys", "walked_features", "stats", "out"), effort=_EFFORT)
_BY_ROWS = _BACKWARD._replace(once=("summary",))


def softmax(entries: Entries, scores: Tensor) -> Tensor:
    """For entries without hubs."""
    weights, heads = empty(scores.shape, scores.dtype), scores.shape[1]
    passes = [(kernels.softmax(heads_per_tile(heads, 1, scores.dtype)), {"heads": heads})]
    arguments = {"scores": scores, "weights": weights, "lowest": torch.finfo(scores.dtype).min}
    over_rows(entries, passes, Roles(), heads * 8, arguments)
    return weights


def forward(
    entries: Entries, shape: Shape, a: Tensor, b: Tensor, v: Maybe, shared: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """`shared` is from `options`."""
    features = b if v is None else v
    out = like_rows(entries, features, written_dtype(features))
    stats = empty((entries.shape[0], 2, shape.heads), sum_dtype(a.dtype))
    own = {"out": out, "stats": stats, "a": a, "b": b, "v": features, "lowest": torch.finfo(stats.dtype).min}
    over_rows(entries, [(kernels.forward(shape), {})], _FORWARD, shape.heads * shape.width, shared | own)
    return rounded(out, features), stats


def backward(
    entries: Entries,
    shape: Shape,
    a: Tensor,
    b: Tensor,
    v: Maybe,
    shared: dict[str, Any],
    out: Tensor,
    stats: Tensor,
    grad: Tensor,
    need_bias: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`shared` is from `options`."""
    (rows, heads, width), grad, dtype = out.shape, grad.contiguous(), stats.dtype
    summary = empty((rows, shape.summary_rows, heads), dtype)
    d_a = empty(a.shape, written_dtype(a))
    d_att = (
        torch.zeros(plan(entries).all_blocks, heads, width, dtype=dtype, device=CPU) if v is None else None
    )
    d_scores = empty((entries.nnz if need_bias else 0, heads), dtype)
    own = {
        "d_keys": d_a, "d_att": d_att, "d_scores": d_scores if need_bias else None,
        "walked_keys": a, "walked_features": grad, "gathered_keys": b, "gathered_features": v,
        "stats": stats, "out": out, "summary": summary,
    }  # fmt: skip
    over_rows(entries, [(kernels.backward(shape, "rows"), {})], _BY_ROWS, heads * width, shared | own)

    d_b = empty(b.shape, written_dtype(b))
    d_v = None if v is None else empty(v.shape, written_dtype(v))
    own = {
        "d_keys": d_b, "d_v": d_v, "walked_keys": b, "walked_features": v,
        "gathered_keys": summary if shape.formula == "gat" else a, "gathered_features": grad, "summary": summary,
    }  # fmt: skip
    over_rows(entries.T, [(kernels.backward(shape, "columns"), {})], _BACKWARD, heads * width, shared | own)
    if d_att is not None:  # NumPy adds the blocks in one order, whatever torch's thread count
        d_third = empty((heads, width), dtype)
        d_att.numpy().sum(0, out=d_third.numpy())
    else:
        assert v is not None and d_v is not None
        d_third = rounded(d_v, v)
    return rounded(d_a, a), rounded(d_b, b), d_third, d_scores
