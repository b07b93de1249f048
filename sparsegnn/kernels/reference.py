"""The primitives in plain torch, for any device. They write to no tensor, so torch can differentiate them."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from sparsegnn.formula import Program
from sparsegnn.kernels.backend import Backend, sum_dtype
from sparsegnn.kernels.entries import Entries
from sparsegnn.kernels.interpreter import evaluate_in_blocks
from sparsegnn.kernels.storage import explains_wrappers

Terms = Callable[[slice], Tensor]  # from a run of entries to one row of numbers for each


def _gather(x: Tensor, index: Tensor) -> Tensor:
    return x.index_select(0, index).to(sum_dtype(x.dtype))


def _times(x: Tensor, factors: Tensor | None, run: slice | None = None) -> Tensor:
    """Multiply by factors that line up with the leading dimensions of x."""
    if factors is None:
        return x
    factors = factors if run is None else factors[run]
    return x * factors.reshape(factors.shape + (1,) * (x.dim() - factors.dim()))


def _add_at(out: Tensor, index: Tensor, terms: Tensor) -> Tensor:
    """`index_add`, which ONNX Runtime gets wrong for repeated indices on several threads."""
    rows = index.long().reshape(-1, *[1] * (terms.dim() - 1))
    return out.scatter_add(0, rows.expand_as(terms), terms)


def _pick(scale: Tensor | None, index: Tensor) -> Tensor | None:
    return None if scale is None else scale.index_select(0, index)


def _gate(entries: Entries, values: Tensor | None, own: Tensor, other: Tensor, flipped: bool) -> Terms:
    def is_open(run: slice) -> Tensor:
        left, right = _gather(own, entries.row[run]), _gather(other, entries.col[run])
        return _times(left, values, run) == right if flipped else left == _times(right, values, run)

    return is_open


class Reference(Backend):
    """`chunk` bounds the numbers gathered at once. With None all are, as torch's own derivatives need."""

    def __init__(self, name: str, chunk: int | None) -> None:
        self.name = name
        self.chunk = chunk

    def _runs(self, entries: Entries, like: Tensor) -> Iterator[slice]:
        if self.chunk is None:
            yield slice(None)
            return
        # Each run copies the N rows of the result, so shorter runs than N would cost more than O(E).
        step = max(self.chunk // max(math.prod(like.shape[1:]), 1), entries.shape[0], 1)
        for start in range(0, max(entries.nnz, 1), step):
            yield slice(start, start + step)

    def _sum_rows(self, entries: Entries, like: Tensor, terms: Terms) -> Tensor:
        out = torch.zeros(
            (entries.shape[0], *like.shape[1:]), dtype=sum_dtype(like.dtype), device=like.device
        )
        for run in self._runs(entries, like):
            out = _add_at(out, entries.row[run], terms(run))
        return out

    def _sum_features(self, entries: Entries, like: Tensor, terms: Terms) -> Tensor:
        return torch.cat(
            [terms(run).sum(-1, dtype=sum_dtype(like.dtype)) for run in self._runs(entries, like)]
        )

    def evaluate(
        self,
        entries: Entries,
        lookups: Sequence[Entries],
        program: Program,
        dtype: torch.dtype,
        scalars: Sequence[float],
        *operands: Tensor | None,
    ) -> tuple[Tensor, ...]:
        sides = (entries, entries.T, *lookups)
        return evaluate_in_blocks(sides, program, dtype, scalars, operands, whole=self.chunk is None)

    def _counts(self, entries: Entries) -> Tensor:
        row = entries.row.long()
        counts = torch.zeros(entries.shape[0], dtype=torch.int32, device=row.device)
        return _add_at(counts, row, torch.ones_like(row, dtype=torch.int32))

    @explains_wrappers
    def spmm(
        self,
        entries: Entries,
        values: Tensor | None,
        x: Tensor,
        row_scale: Tensor | None = None,
        col_scale: Tensor | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        scaled = _times(x, col_scale)
        out = self._sum_rows(entries, x, lambda run: _times(_gather(scaled, entries.col[run]), values, run))
        out = _times(out, row_scale)
        return (out if addend is None else out + addend).to(x.dtype)

    @explains_wrappers
    def sddmm(
        self,
        entries: Entries,
        a: Tensor,
        b: Tensor,
        row_scale: Tensor | None = None,
        col_scale: Tensor | None = None,
    ) -> Tensor:
        row, col = entries.row, entries.col
        out = self._sum_features(entries, a, lambda run: _gather(a, row[run]) * _gather(b, col[run]))
        return _times(_times(out, _pick(row_scale, row)), _pick(col_scale, col))

    @explains_wrappers
    def extremum(self, entries: Entries, values: Tensor | None, x: Tensor, largest: bool) -> Tensor:
        rows = entries.shape[0]
        out = torch.full(
            (rows, *x.shape[1:]), -math.inf if largest else math.inf, dtype=x.dtype, device=x.device
        )
        ones = (1,) * (x.dim() - 1)
        for run in self._runs(entries, x):
            terms = _times(_gather(x, entries.col[run]), values, run)
            index = entries.row[run].long().reshape(terms.shape[:1] + ones).expand(terms.shape)
            out = out.scatter_reduce(0, index, terms, "amax" if largest else "amin")
        return torch.where(self._counts(entries).reshape((rows, *ones)) > 0, out, 0)

    @explains_wrappers
    def gated_spmm(
        self,
        entries: Entries,
        values: Tensor | None,
        x: Tensor | None,
        gate_values: Tensor | None,
        own: Tensor,
        other: Tensor,
        flipped: bool,
    ) -> Tensor:
        is_open = _gate(entries, gate_values, own, other, flipped)
        source = torch.ones_like(other) if x is None else x

        def terms(run: slice) -> Tensor:
            return is_open(run) * _times(_gather(source, entries.col[run]), values, run)

        return self._sum_rows(entries, own, terms)

    @explains_wrappers
    def gated_sddmm(
        self,
        entries: Entries,
        a: Tensor,
        b: Tensor,
        gate_values: Tensor | None,
        own: Tensor,
        other: Tensor,
        flipped: bool,
    ) -> Tensor:
        is_open = _gate(entries, gate_values, own, other, flipped)

        def terms(run: slice) -> Tensor:
            return is_open(run) * (_gather(a, entries.row[run]) * _gather(b, entries.col[run]))

        return self._sum_features(entries, a, terms)

    @explains_wrappers
    def gatv2_scores(self, entries: Entries, a: Tensor, b: Tensor, att: Tensor, slope: float) -> Tensor:
        def terms(run: slice) -> Tensor:
            sums = _gather(a, entries.row[run]) + _gather(b, entries.col[run])
            return torch.nn.functional.leaky_relu(sums, slope) * att

        return self._sum_features(entries, a, terms)

    @explains_wrappers
    def gatv2_slopes(self, entries: Entries, grad: Tensor, a: Tensor, b: Tensor, slope: float) -> Tensor:
        def terms(run: slice) -> Tensor:
            rising = _gather(a, entries.row[run]) + _gather(b, entries.col[run]) > 0
            share = grad[run].unsqueeze(-1)
            return torch.where(rising, share, share * slope)

        return self._sum_rows(entries, a, terms)


BACKEND = Reference("reference", chunk=1 << 22)
DIFFERENTIABLE = Reference("differentiable", chunk=None)
