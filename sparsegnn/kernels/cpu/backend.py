"""The kernel interface on the CPU: allocate results, pick tiles, launch."""

from collections.abc import Sequence

import numba
import numpy as np
import torch
from torch import Tensor

from sparsegnn.kernels import dropout
from sparsegnn.kernels.backend import Backend, sum_dtype
from sparsegnn.kernels.cpu import attention, indices, products, sampling
from sparsegnn.kernels.cpu.constants import in_csr_order
from sparsegnn.kernels.cpu.frames import words
from sparsegnn.kernels.cpu.memory import empty
from sparsegnn.kernels.cpu.schedule import Hubs, heads_per_tile, over_rows, plan, tiles
from sparsegnn.kernels.cpu.threads import launch, spread
from sparsegnn.kernels.entries import Csr, Entries
from sparsegnn.kernels.sampling import InEdges, Sample, Scratch

Maybe = Tensor | None

_ATTENTION_EFFORT = 4
_WIDEST_FUSED_HEAD = 512  # a fused kernel unrolls a whole head, so its compile time grows with the width


def _split(x: Tensor) -> tuple[int, int]:
    """(heads, width)."""
    shape = x.shape
    return (1, shape[1]) if len(shape) == 2 else (shape[1], shape[2])


def _per_row(rows: int, like: Tensor) -> Tensor:
    """Room for a feature result; see `_rounded`."""
    dtype = like.dtype
    return empty((rows, *like.shape[1:]), torch.float32 if dtype is torch.float16 else dtype)


def _rounded(out: Tensor, like: Tensor) -> Tensor:
    return out.half() if like.dtype is torch.float16 else out


def _per_entry(entries: Entries, like: Tensor) -> Tensor:
    out = empty((entries.nnz, *like.shape[1:-1]), sum_dtype(like.dtype))
    return out if like.shape[-1] else out.zero_()


def _product(
    entries: Entries,
    x: Tensor,
    row_scale: Maybe = None,
    col_scale: Maybe = None,
    *,
    out: Maybe = None,
    values: Maybe = None,
    addend: Maybe = None,
    dots: Maybe = None,
    mate: Maybe = None,
    gate: tuple[Maybe, Maybe, Maybe, bool] = (None, None, None, False),
    counting: bool = False,
    in_order: bool = False,
) -> None:
    heads, width = _split(x)
    gate_values, own, other, flipped = gate
    addend_stride = heads * width if addend is not None and addend.dim() == x.dim() else 0
    passes = [
        ((products.product, *shape, counting, flipped), span) for shape, span in tiles(heads, width, x.dtype)
    ]
    shared = (x, values, col_scale, dots, other, gate_values, addend_stride)
    over_rows(
        entries, passes, heads * width, (out,), (mate, row_scale, own), shared, (addend,), in_order=in_order
    )


class Cpu(Backend):
    name = "cpu"

    def accepts(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def obstacle(self, device: torch.device) -> str | None:
        return "NUMBA_DISABLE_JIT is set" if numba.config.DISABLE_JIT else None

    def copy_indices(
        self, row: Tensor, col: Tensor, shape: tuple[int, int]
    ) -> tuple[Tensor, Tensor, int] | None:
        nnz = row.shape[0]
        blocks = spread(nnz)
        new_row, new_col, (counts, place) = (
            empty((nnz,), torch.int32),
            empty((nnz,), torch.int32),
            words(2 * blocks),
        )
        launch((indices.copy,), (row, col, *shape, new_row, new_col, place), nnz, blocks, nnz * 16)
        return None if any(counts[::2]) else (new_row, new_col, sum(counts[1::2]))

    def same_indices(self, entries: Entries, row: Tensor, col: Tensor) -> bool:
        (differs, place), nnz = words(1), entries.nnz
        launch((indices.compare,), (row, col, entries.row, entries.col, place), nnz, spread(nnz), nnz * 16)
        return not differs[0]

    def compress(self, entries: Entries) -> Csr:
        rows, nnz, (moved, place) = entries.shape[0], entries.nnz, words(1)
        indptr, index, order = (
            empty((rows + 1,), torch.int32),
            empty((nnz,), torch.int32),
            empty((nnz,), torch.int32),
        )
        launch((indices.compress,), (entries.row, entries.col, rows, indptr, index, order, place), nnz)
        return Csr(indptr, index, order) if moved[0] else Csr(indptr, entries.col, None)

    def count_power(self, entries: Entries, exponent: float, dtype: torch.dtype) -> Tensor:
        out = empty(entries.shape[:1], dtype)
        launch((indices.count_power,), (entries.csr.indptr, exponent, out), entries.shape[0])
        return out

    def sample_neighbors(
        self,
        graph: InEdges,
        seeds: np.ndarray,
        fanouts: Sequence[int],
        replace: bool,
        key: int,
        scratch: Scratch,
    ) -> Sample:
        return sampling.sample_neighbors(graph, seeds, fanouts, replace, key, scratch)

    def spmm(
        self,
        entries: Entries,
        values: Maybe,
        x: Tensor,
        row_scale: Maybe = None,
        col_scale: Maybe = None,
        addend: Maybe = None,
    ) -> Tensor:
        out = _per_row(entries.shape[0], x)
        ordered = None if values is None else in_csr_order(entries, values)
        values, in_order = (values, False) if ordered is None else (ordered, True)
        _product(entries, x, row_scale, col_scale, out=out, values=values, addend=addend, in_order=in_order)
        return _rounded(out, x)

    def sddmm(
        self, entries: Entries, a: Tensor, b: Tensor, row_scale: Maybe = None, col_scale: Maybe = None
    ) -> Tensor:
        dots = _per_entry(entries, a)
        if entries.T.csr.order is None:  # walk the side whose results need no scattering
            entries, a, b, row_scale, col_scale = entries.T, b, a, col_scale, row_scale
        _product(entries, b, row_scale, col_scale, dots=dots, mate=a)
        return dots

    def spmm_backward(
        self, entries: Entries, values: Tensor, x: Tensor, grad: Tensor, row_scale: Maybe, col_scale: Maybe
    ) -> tuple[Tensor, Tensor]:
        d_values, d_x = _per_entry(entries, x), _per_row(entries.shape[1], x)
        _product(entries.T, grad, col_scale, row_scale, out=d_x, values=values, dots=d_values, mate=x)
        return d_values, _rounded(d_x, x)

    def extremum(self, entries: Entries, values: Maybe, x: Tensor, largest: bool) -> Tensor:
        out, (heads, width) = _per_row(entries.shape[0], x), _split(x)

        def merge(hubs: Hubs, outs: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
            out[hubs.rows] = hubs.reduce(parts[0], "max" if largest else "min")

        passes = [((products.extremum, *constants), span) for constants, span in tiles(heads, width, x.dtype)]
        over_rows(entries, passes, heads * width, (out,), (), (x, values, 1 if largest else -1), merge=merge)
        return out

    def gated_spmm(
        self,
        entries: Entries,
        values: Maybe,
        x: Maybe,
        gate_values: Maybe,
        own: Tensor,
        other: Tensor,
        flipped: bool,
    ) -> Tensor:
        out, gate = _per_row(entries.shape[0], own), (gate_values, own, other, flipped)
        _product(entries, other if x is None else x, out=out, values=values, gate=gate, counting=x is None)
        return out

    def gated_sddmm(
        self,
        entries: Entries,
        a: Tensor,
        b: Tensor,
        gate_values: Maybe,
        own: Tensor,
        other: Tensor,
        flipped: bool,
    ) -> Tensor:
        dots = _per_entry(entries, a)
        _product(entries, b, dots=dots, mate=a, gate=(gate_values, own, other, flipped))
        return dots

    def gatv2_scores(self, entries: Entries, a: Tensor, b: Tensor, att: Tensor, slope: float) -> Tensor:
        scores = _per_entry(entries, a)
        _gatv2(entries, None, a, b, att, scores, None, slope)
        return scores

    def gatv2_slopes(self, entries: Entries, grad: Tensor, a: Tensor, b: Tensor, slope: float) -> Tensor:
        out = empty(a.shape, grad.dtype)
        _gatv2(entries, out, a, b, None, None, grad, slope)
        return out

    def edge_softmax(self, entries: Entries, scores: Tensor) -> Tensor:
        if plan(entries).hubs is not None:  # a hub's segments need each other's sums
            return super().edge_softmax(entries, scores)
        weights, heads = empty(scores.shape, scores.dtype), scores.shape[1]
        kernel = (attention.softmax, heads_per_tile(heads, 1, scores.dtype))
        over_rows(
            entries,
            [(kernel, ())],
            heads * 8,
            (),
            (),
            (scores, weights, heads, torch.finfo(scores.dtype).min),
        )
        return weights

    def attention(
        self,
        entries: Entries,
        score: str,
        a: Tensor,
        b: Tensor,
        v: Maybe,
        att: Maybe,
        factor: float,
        bias: Maybe,
        seed: Maybe,
        p: float,
    ) -> tuple[Tensor, Tensor]:
        features = b if v is None else v
        if (constants := _attention_constants(score, a, features, bias)) is None:
            return super().attention(entries, score, a, b, v, att, factor, bias, seed, p)
        heads, _, _, width = constants[:4]
        out, stats = (
            _per_row(entries.shape[0], features),
            empty((entries.shape[0], 2, heads), sum_dtype(a.dtype)),
        )
        shared = (b, v, att, factor, bias, *_dropout(seed, p), torch.finfo(stats.dtype).min)
        passes = [((attention.forward, *constants), ())]
        over_rows(
            entries,
            passes,
            heads * width,
            (out, stats),
            (a,),
            shared,
            merge=_merge_attention,
            effort=_ATTENTION_EFFORT,
        )
        return _rounded(out, features), stats

    def attention_backward(
        self,
        entries: Entries,
        score: str,
        a: Tensor,
        b: Tensor,
        v: Maybe,
        att: Maybe,
        factor: float,
        bias: Maybe,
        seed: Maybe,
        p: float,
        out: Tensor,
        stats: Tensor,
        grad: Tensor,
        need_bias: bool,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        if (constants := _attention_constants(score, a, out, bias)) is None:
            arguments = (score, a, b, v, att, factor, bias, seed, p, out, stats, grad, need_bias)
            return super().attention_backward(entries, *arguments)
        (rows, cols), (heads, group, _, width) = entries.shape, constants[:4]
        grad, summary = grad.contiguous(), empty((rows, 3, heads), stats.dtype)
        size = rows * heads * width
        launch(
            (attention.summarize, heads, group, width), (summary, stats, out, grad), rows, spread(size), size
        )

        d_a, d_b, d_v = _per_row(rows, a), _per_row(cols, b), None if v is None else _per_row(cols, v)
        d_att = None if att is None else empty((plan(entries).all_blocks, heads, width), att.dtype).zero_()
        d_scores = empty((entries.nnz if need_bias else 0, heads), stats.dtype)
        row_side, col_side, options = (a, grad, summary), (b, v, None), (factor, bias, *_dropout(seed, p))
        shared = (*col_side, att, d_att, d_scores if need_bias else None, *options)
        by_rows, by_cols = ([((attention.backward, *constants, side), ())] for side in (True, False))
        over_rows(entries, by_rows, heads * width, (d_a, None), row_side, shared, effort=_ATTENTION_EFFORT)
        over_rows(
            entries.T,
            by_cols,
            heads * width,
            (d_b, d_v),
            col_side,
            (*row_side, att, None, None, *options),
            effort=_ATTENTION_EFFORT,
        )
        if d_att is not None:  # NumPy adds the blocks in one order, whatever torch's thread count
            d_v = torch.tensor(d_att.numpy().sum(0), device=a.device)
        assert d_v is not None
        d_third = d_v if v is None else _rounded(d_v, v)
        return _rounded(d_a, a), _rounded(d_b, b), d_third, d_scores


def _gatv2(
    entries: Entries, out: Maybe, a: Tensor, b: Tensor, att: Maybe, scores: Maybe, grad: Maybe, slope: float
) -> None:
    heads, width = _split(a)
    passes = [((products.gatv2, *constants), span) for constants, span in tiles(heads, width, a.dtype)]
    over_rows(entries, passes, heads * width, (out,), (a,), (b, att, scores, grad, slope))


def _attention_constants(
    score: str, a: Tensor, features: Tensor, bias: Maybe
) -> tuple[int, int, int, int, str, int] | None:
    """What the fused kernels are compiled for, or None if they do not serve this shape."""
    _, heads, width = features.shape
    key_width = 1 if score == "gat" else a.shape[2]
    widest = max(width, key_width)
    if widest > _WIDEST_FUSED_HEAD or not heads * width * key_width:
        return None
    bias_heads = 1 if bias is None or bias.dim() == 1 else heads
    return heads, heads_per_tile(heads, widest, a.dtype), key_width, width, score, bias_heads


def _dropout(seed: Maybe, p: float) -> tuple[int | None, int, float]:
    return None if seed is None else int(seed), dropout.threshold(p), dropout.rescale(p)


def _merge_attention(hubs: Hubs, outs: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
    (out, stats), (means, (tops, totals)) = outs, (parts[0], parts[1].unbind(1))
    top = hubs.reduce(tops, "max")
    shares = totals * (tops - top.repeat_interleave(hubs.lengths, 0)).exp()
    total = hubs.reduce(shares)
    mixed = hubs.reduce(means * shares[..., None]) / total.masked_fill(total == 0, 1)[..., None]
    out[hubs.rows], stats[hubs.rows] = mixed.to(out.dtype), torch.stack([top, total], 1)
