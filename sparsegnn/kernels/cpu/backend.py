"""The kernel interface on the CPU: allocate results, pick tiles, launch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsegnn.formula import Program
from sparsegnn.kernels.backend import Prepared, sum_dtype
from sparsegnn.kernels.convolution import Convolution, Gradients, Kept, maps_before_spreading
from sparsegnn.kernels.cpu import (
    attention,
    blas,
    convolution,
    generated,
    probe,
    products,
    programs,
    projection,
    sorting,
)
from sparsegnn.kernels.cpu.algebra import CpuAlgebra
from sparsegnn.kernels.cpu.handwritten import (
    dropout,
    groups,
    indices,
    nonzeros,
    ranges,
    sampling,
    transpose,
)
from sparsegnn.kernels.cpu.handwritten import typed as typed_kernels
from sparsegnn.kernels.cpu.runtime.abi import counters
from sparsegnn.kernels.cpu.runtime.threads import Grid, blocks_for
from sparsegnn.kernels.cpu.templates.rows import plan
from sparsegnn.kernels.entries import Copied, Entries
from sparsegnn.kernels.host import WIDEST_HEAD, HostBackend
from sparsegnn.kernels.results import empty
from sparsegnn.kernels.typed import TypedEntries

Maybe = Tensor | None


def _row_shape(x: Tensor) -> tuple[int, ...]:
    return tuple(x.shape[1:])


def _has_short_heads(x: Tensor) -> bool:
    return x.shape[2] <= WIDEST_HEAD and x.dtype is sum_dtype(x.dtype)


class Cpu(CpuAlgebra, HostBackend):
    """Numba kernels. `Backend` and `HostBackend` say what each method computes."""

    name = "cpu"

    spmm = staticmethod(products.spmm)
    sddmm = staticmethod(products.sddmm)
    spmm_backward = staticmethod(products.spmm_backward)
    compress = staticmethod(sorting.compress)
    copy_indices = staticmethod(sorting.copy)
    linear_backward = staticmethod(convolution.linear_backward)
    project = staticmethod(projection.project)
    project_backward = staticmethod(projection.project_backward)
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
        return probe.obstacle()

    def add(self, x: Tensor, addend: Tensor) -> Tensor:
        return torch.add(x, addend, out=empty(x.shape, x.dtype))

    def gather_ranges(
        self, x: Tensor, dim: int, starts: np.ndarray, ends: np.ndarray, added: np.ndarray | None
    ) -> Tensor:
        if x.requires_grad or x.is_complex() or x.is_quantized or not x.is_contiguous():
            return super().gather_ranges(x, dim, starts, ends, added)
        return ranges.gather_ranges(x, dim, starts, ends, added)

    def with_diagonal(self, entries: Entries) -> Copied:
        copied = sorting.copy(entries.row, entries.col, entries.shape, min(entries.shape))
        assert copied is not None
        return copied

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

    def count_power(self, entries: Entries, exponent: float, dtype: torch.dtype) -> Tensor:
        rows = entries.shape[0]
        out = empty((rows,), dtype)
        indices.count_power().launch(
            Grid(rows), indptr=plan(entries).addresses[0], exponent=exponent, out=out
        )
        return out

    def prepare_spmm(self, entries: Entries, values: Maybe, x: Tensor, row_scale: Maybe) -> Prepared:
        found = products.prepare_spmm(entries, values, x, row_scale)
        return found or super().prepare_spmm(entries, values, x, row_scale)

    def prepare_sddmm(self, entries: Entries, a: Tensor) -> Prepared:
        return products.prepare_sddmm(entries, a) or super().prepare_sddmm(entries, a)

    def beats_blas(self, rows: int, inner: int, width: int) -> bool:
        return blas.is_beaten(rows, inner, width)

    def matmul(self, a: Tensor, b: Tensor, addend: Maybe = None) -> Tensor:
        if self.beats_blas(a.shape[0], *b.shape):
            return convolution.matmul(a, b, addend)
        return super().matmul(a, b, addend)

    def transposed_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        if self.fuses_convolution(b.shape[0], b.shape[1], a.shape[1]):
            return convolution.linear_backward(a, b, None, False)[1]  # type: ignore[return-value]
        return super().transposed_matmul(a, b)

    def fuses_convolution(self, rows: int, inner: int, width: int) -> bool:
        return (
            0 < inner <= convolution.WIDEST
            and 0 < width <= convolution.WIDEST
            and blas.is_beaten_by_fusing(rows, inner, width)
        )

    def convolve(self, entries: Entries, how: Convolution, *operands: Any) -> tuple[Tensor, ...]:
        if how.maps_first or not self.fuses_convolution(entries.shape[0], *how.widths):
            return super().convolve(entries, how, *operands)
        return convolution.convolve(self, entries, how, *operands)

    def convolve_backward(
        self, entries: Entries, how: Convolution, kept: Kept, grad: Tensor, need_bias: bool
    ) -> Gradients:
        if maps_before_spreading(entries, kept) or not self.fuses_convolution(entries.shape[1], *how.widths):
            return super().convolve_backward(entries, how, kept, grad, need_bias)
        return convolution.convolve_backward(self, entries, how, kept, grad, need_bias)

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

    def head_dots(self, entries: Entries, x: Tensor, *vectors: Tensor) -> tuple[Tensor, ...]:
        return projection.dots(x, vectors) if _has_short_heads(x) else super().head_dots(entries, x, *vectors)

    def head_dots_backward(
        self, x: Tensor, vectors: Sequence[Tensor], grads: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        fused = projection.dots_backward if _has_short_heads(x) else super().head_dots_backward
        return fused(x, vectors, grads)

    def gatv2_scores(self, entries: Entries, a: Tensor, b: Tensor, att: Tensor, slope: float) -> Tensor:
        return self._evaluate_one(entries, programs.gatv2_scores(_row_shape(a)), a, b, att, scalar=slope)

    def gatv2_slopes(self, entries: Entries, grad: Tensor, a: Tensor, b: Tensor, slope: float) -> Tensor:
        return self._evaluate_one(entries, programs.gatv2_slopes(_row_shape(a)), a, b, grad, scalar=slope)

    def edge_softmax(self, entries: Entries, scores: Tensor) -> Tensor:
        if plan(entries).hubs is not None:  # a hub's segments need each other's sums
            return super().edge_softmax(entries, scores)
        return attention.softmax(entries, scores)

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
        shape = attention.shape_of(score, a, b if v is None else v, bias)
        if shape is None:
            return super().attention(entries, score, a, b, v, att, factor, bias, seed, p)
        return attention.forward(entries, shape, a, b, v, attention.options(att, factor, bias, seed, p))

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
        shape = attention.shape_of(score, a, out, bias)
        if shape is None:
            arguments = (score, a, b, v, att, factor, bias, seed, p, out, stats, grad, need_bias)
            return super().attention_backward(entries, *arguments)
        options = attention.options(att, factor, bias, seed, p)
        return attention.backward(entries, shape, a, b, v, options, out, stats, grad, need_bias)
