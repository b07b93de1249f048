"""The kernel interface on the CPU: allocate results, pick tiles, launch."""

from collections.abc import Mapping
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from sparsegnn.formula import Program
from sparsegnn.kernels import dropout as dropout_hash
from sparsegnn.kernels.backend import sum_dtype
from sparsegnn.kernels.cpu import generated, programs
from sparsegnn.kernels.cpu.algebra import CpuAlgebra
from sparsegnn.kernels.cpu.handwritten import (
    attention,
    dropout,
    groups,
    indices,
    matmul,
    nonzeros,
    products,
    ranges,
    sampling,
    transpose,
)
from sparsegnn.kernels.cpu.handwritten import typed as typed_kernels
from sparsegnn.kernels.cpu.runtime.abi import counters
from sparsegnn.kernels.cpu.runtime.threads import Grid, blocks_for
from sparsegnn.kernels.cpu.simd.registers import REGISTER_BYTES
from sparsegnn.kernels.cpu.templates.rows import Hubs, over_rows, plan
from sparsegnn.kernels.cpu.templates.tiles import heads_per_tile, tiles
from sparsegnn.kernels.cpu.value_cache import in_csr_order
from sparsegnn.kernels.entries import Csr, Entries
from sparsegnn.kernels.host import HostBackend
from sparsegnn.kernels.results import empty, like_entries, like_rows
from sparsegnn.kernels.typed import TypedEntries

Maybe = Tensor | None

_ATTENTION_EFFORT = 4
_WIDEST_FUSED_HEAD = 512  # a fused kernel unrolls a whole head, so its compile time grows with the width


def _heads_and_width(x: Tensor) -> tuple[int, int]:
    shape = x.shape
    return (1, shape[1]) if len(shape) == 2 else (shape[1], shape[2])


def _row_shape(x: Tensor) -> tuple[int, ...]:
    return tuple(x.shape[1:])


def _written_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a kernel writes features like x. `_rounded` converts them back."""
    return torch.float32 if x.dtype is torch.float16 else x.dtype


def _rounded(out: Tensor, like: Tensor) -> Tensor:
    return out.half() if like.dtype is torch.float16 else out


class Cpu(CpuAlgebra, HostBackend):
    """Numba kernels. `Backend` and `HostBackend` say what each method computes."""

    name = "cpu"
    has_fast_matmul = REGISTER_BYTES >= 32  # on Arm, BLAS may have a matrix unit to itself
    has_faster_matmul = REGISTER_BYTES >= 64

    transposed_matmul = staticmethod(matmul.transposed_matmul)
    matmul = staticmethod(matmul.matmul)
    dropout_at = staticmethod(dropout.dropout_at)
    dropout = staticmethod(dropout.dropout)

    nonzeros = staticmethod(nonzeros.nonzeros)
    reduce_groups = staticmethod(groups.reduce_groups)
    gather_groups = staticmethod(groups.gather_groups)
    transposed = staticmethod(transpose.transposed)
    to_slab = staticmethod(transpose.to_slab)
    from_slab = staticmethod(transpose.from_slab)
    sample_edges = staticmethod(sampling.sample_edges)
    number_nodes = staticmethod(sampling.number_nodes)

    def accepts(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def obstacle(self, device: torch.device) -> str | None:
        return "NUMBA_DISABLE_JIT is set" if numba.config.DISABLE_JIT else None

    def add(self, x: Tensor, addend: Tensor) -> Tensor:
        return torch.add(x, addend, out=empty(x.shape, x.dtype))

    def gather_ranges(
        self, x: Tensor, dim: int, starts: np.ndarray, ends: np.ndarray, added: np.ndarray | None
    ) -> Tensor:
        if x.requires_grad or x.is_complex() or x.is_quantized or not x.is_contiguous():
            return super().gather_ranges(x, dim, starts, ends, added)
        return ranges.gather_ranges(x, dim, starts, ends, added)

    def copy_indices(
        self, row: Tensor, col: Tensor, shape: tuple[int, int]
    ) -> tuple[Tensor, Tensor, int] | None:
        nnz = row.shape[0]
        blocks = blocks_for(nnz)
        new_row, new_col = empty((nnz,), torch.int32), empty((nnz,), torch.int32)
        counts, counts_address = counters(2 * blocks)
        indices.copy().launch(
            Grid(rows=nnz, blocks=blocks, work=nnz * 16),
            row=row, col=col, rows=shape[0], cols=shape[1], new_row=new_row, new_col=new_col, counts=counts_address,
        )  # fmt: skip
        faults, loops = counts[::2], counts[1::2]
        return None if any(faults) else (new_row, new_col, sum(loops))

    def _same_integers(
        self, copy: Tensor, x: Tensor, second_copy: Maybe = None, second: Maybe = None
    ) -> bool:
        size = copy.shape[0]
        differs, differs_address = counters(1)
        indices.compare().launch(
            Grid(size, blocks_for(size), size * 16),
            copy=copy, x=x, second_copy=second_copy, second=second, differs=differs_address,
        )  # fmt: skip
        return not differs[0]

    def compress(self, entries: Entries) -> Csr:
        rows, nnz = entries.shape[0], entries.nnz
        indptr = empty((rows + 1,), torch.int32)
        index, order = empty((nnz,), torch.int32), empty((nnz,), torch.int32)
        moved, moved_address = counters(1)
        indices.compress().launch(
            Grid(rows=nnz),
            row=entries.row, col=entries.col, rows=rows, indptr=indptr, index=index, order=order, moved=moved_address,
        )  # fmt: skip
        return Csr(indptr, index, order) if moved[0] else Csr(indptr, entries.col, None)

    def count_power(self, entries: Entries, exponent: float, dtype: torch.dtype) -> Tensor:
        rows = entries.shape[0]
        out = empty((rows,), dtype)
        indices.count_power().launch(Grid(rows), indptr=entries.csr.indptr, exponent=exponent, out=out)
        return out

    def spmm(
        self,
        entries: Entries,
        values: Maybe,
        x: Tensor,
        row_scale: Maybe = None,
        col_scale: Maybe = None,
        addend: Maybe = None,
    ) -> Tensor:
        out = like_rows(entries, x, _written_dtype(x))
        ordered = None if values is None else in_csr_order(entries, values)
        _product(
            entries, x, row_scale, col_scale,
            out=out, values=values if ordered is None else ordered, addend=addend, is_ordered=ordered is not None,
        )  # fmt: skip
        return _rounded(out, x)

    def sddmm(
        self, entries: Entries, a: Tensor, b: Tensor, row_scale: Maybe = None, col_scale: Maybe = None
    ) -> Tensor:
        dots, transposed = like_entries(entries, a), entries.T
        if transposed.csr.order is None:  # walk the side whose results need no scattering
            _product(transposed, a, col_scale, row_scale, dots=dots, sddmm_lhs=b)
        else:
            _product(entries, b, row_scale, col_scale, dots=dots, sddmm_lhs=a)
        return dots

    def spmm_backward(
        self, entries: Entries, values: Tensor, x: Tensor, grad: Tensor, row_scale: Maybe, col_scale: Maybe
    ) -> tuple[Tensor, Tensor]:
        d_values, d_x = like_entries(entries, x), empty(x.shape, _written_dtype(x))
        _product(entries.T, grad, col_scale, row_scale, out=d_x, values=values, dots=d_values, sddmm_lhs=x)
        return d_values, _rounded(d_x, x)

    def typed_spmm(
        self, entries: Entries, typed: TypedEntries, values: Maybe, x: Tensor, weight: Tensor
    ) -> tuple[Tensor]:
        return (typed_kernels.typed_spmm(typed.pairs, values, x, weight),)

    def typed_outer(
        self, entries: Entries, typed: TypedEntries, values: Maybe, x: Tensor, y: Tensor
    ) -> tuple[Tensor]:
        return (typed_kernels.typed_outer(typed.pairs, values, x, y),)

    _generator = generated

    def generates(self, program: Program) -> bool:
        return generated.is_worthwhile(program.origin)

    def _evaluate_one(
        self, entries: Entries, program: Program, *operands: Maybe, scalar: float = 0
    ) -> Tensor:
        dtype = sum_dtype(next(x.dtype for x in reversed(operands) if x is not None))
        return self.evaluate(entries, (), program, dtype, (scalar,), *operands)[0]

    def extremum(self, entries: Entries, values: Maybe, x: Tensor, largest: bool) -> Tensor:
        program = programs.extremum(_row_shape(x), values is not None, largest)
        return self._evaluate_one(entries, program, values, x)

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
        given = values is not None, x is not None, gate_values is not None
        program = programs.gated_spmm(_row_shape(own), *given, flipped)
        return self._evaluate_one(entries, program, values, x, gate_values, own, other)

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
        program = programs.gated_sddmm(_row_shape(a), gate_values is not None, flipped)
        return self._evaluate_one(entries, program, a, b, gate_values, own, other)

    def gatv2_scores(self, entries: Entries, a: Tensor, b: Tensor, att: Tensor, slope: float) -> Tensor:
        return self._evaluate_one(entries, programs.gatv2_scores(_row_shape(a)), a, b, att, scalar=slope)

    def gatv2_slopes(self, entries: Entries, grad: Tensor, a: Tensor, b: Tensor, slope: float) -> Tensor:
        return self._evaluate_one(entries, programs.gatv2_slopes(_row_shape(a)), a, b, grad, scalar=slope)

    def edge_softmax(self, entries: Entries, scores: Tensor) -> Tensor:
        if plan(entries).hubs is not None:  # a hub's segments need each other's sums
            return super().edge_softmax(entries, scores)
        weights, heads = empty(scores.shape, scores.dtype), scores.shape[1]
        over_rows(
            entries,
            [(attention.softmax(heads_per_tile(heads, 1, scores.dtype)), {"heads": heads})],
            width=heads * 8,
            shared={"scores": scores, "weights": weights, "lowest": torch.finfo(scores.dtype).min},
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
        shape = _attention_shape(score, a, features, bias)
        if shape is None:
            return super().attention(entries, score, a, b, v, att, factor, bias, seed, p)
        out = like_rows(entries, features, _written_dtype(features))
        stats = empty((entries.shape[0], 2, shape.heads), sum_dtype(a.dtype))
        options = _attention_options(att, factor, bias, seed, p)
        over_rows(
            entries,
            [(attention.forward(shape), {})],
            width=shape.heads * shape.width,
            outputs={"out": out, "stats": stats},
            per_row={"a": a},
            shared={**options, "b": b, "v": v, "lowest": torch.finfo(stats.dtype).min},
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
        shape = _attention_shape(score, a, out, bias)
        if shape is None:
            arguments = (score, a, b, v, att, factor, bias, seed, p, out, stats, grad, need_bias)
            return super().attention_backward(entries, *arguments)
        rows, heads, width = out.shape
        size = rows * heads * width
        grad = grad.contiguous()
        summary = empty((rows, 3, heads), stats.dtype)
        attention.summarize(heads, shape.tile_heads, width).launch(
            Grid(rows, blocks_for(size), size), summary=summary, stats=stats, out=out, grad=grad
        )

        options = _attention_options(att, factor, bias, seed, p)
        d_a = empty(a.shape, _written_dtype(a))
        d_att = None if att is None else empty((plan(entries).all_blocks, heads, width), att.dtype).zero_()
        d_scores = empty((entries.nnz if need_bias else 0, heads), stats.dtype)
        over_rows(
            entries,
            [(attention.backward(shape, "rows"), {})],
            width=heads * width,
            outputs={"d_keys": d_a},
            per_row={"walked_keys": a, "walked_features": grad, "walked_summary": summary},
            shared={
                **options,
                "gathered_keys": b,
                "gathered_features": v,
                "d_att": d_att,
                "d_scores": d_scores if need_bias else None,
            },
            effort=_ATTENTION_EFFORT,
        )

        d_b = empty(b.shape, _written_dtype(b))
        d_v = None if v is None else empty(v.shape, _written_dtype(v))
        over_rows(
            entries.T,
            [(attention.backward(shape, "columns"), {})],
            width=heads * width,
            outputs={"d_keys": d_b, "d_v": d_v},
            per_row={"walked_keys": b, "walked_features": v},
            shared={**options, "gathered_keys": a, "gathered_features": grad, "gathered_summary": summary},
            effort=_ATTENTION_EFFORT,
        )
        if d_att is not None:  # NumPy adds the blocks in one order, whatever torch's thread count
            d_third = torch.tensor(d_att.numpy().sum(0), device=a.device)
        else:
            assert v is not None and d_v is not None
            d_third = _rounded(d_v, v)
        return _rounded(d_a, a), _rounded(d_b, b), d_third, d_scores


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
    sddmm_lhs: Maybe = None,
    is_ordered: bool = False,
) -> None:
    heads, width = _heads_and_width(x)
    if not width and dots is not None:  # no tile would write them
        dots.zero_()
    over_rows(
        entries,
        [(products.product(tile), span) for tile, span in tiles(heads, width, x.dtype)],
        width=heads * width,
        outputs={"out": out},
        per_row={"sddmm_lhs": sddmm_lhs, "row_scale": row_scale},
        shared={
            "x": x,
            "values": values,
            "col_scale": col_scale,
            "dots": dots,
            "addend_stride": heads * width if addend is not None and addend.dim() == x.dim() else 0,
        },
        once={"addend": addend},
        in_csr_order=is_ordered,
    )


def _attention_shape(score: str, a: Tensor, features: Tensor, bias: Maybe) -> attention.Shape | None:
    """What the fused kernels are compiled for, or None if they do not serve this shape."""
    _, heads, width = features.shape
    key_width = 1 if score == "gat" else a.shape[2]
    widest = max(width, key_width)
    if widest > _WIDEST_FUSED_HEAD or not heads * width * key_width:
        return None
    bias_heads = 1 if bias is None or bias.dim() == 1 else heads
    return attention.Shape(heads, heads_per_tile(heads, widest, a.dtype), key_width, width, score, bias_heads)


def _attention_options(att: Maybe, factor: float, bias: Maybe, seed: Maybe, p: float) -> dict[str, Any]:
    """The arguments that forward and both passes of backward share."""
    return {
        "att": att,
        "factor": factor,
        "bias": bias,
        "seed": None if seed is None else int(seed),
        "threshold": dropout_hash.threshold(p),
        "rescale": dropout_hash.rescale(p),
    }


def _merge_attention(hubs: Hubs, outputs: Mapping[str, Tensor], parts: Mapping[str, Tensor]) -> None:
    tops, totals = parts["stats"].unbind(1)
    top = hubs.reduce(tops, "max")
    shares = totals * (tops - top.repeat_interleave(hubs.lengths, 0)).exp()
    total = hubs.reduce(shares)
    mixed = hubs.reduce(parts["out"] * shares[..., None]) / total.masked_fill(total == 0, 1)[..., None]
    outputs["out"][hubs.rows] = mixed.to(outputs["out"].dtype)
    outputs["stats"][hubs.rows] = torch.stack([top, total], 1)
