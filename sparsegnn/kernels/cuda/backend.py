"""`Backend` in terms of the Triton kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparsegnn.compat.devices import assert_on_device
from sparsegnn.formula import Program
from sparsegnn.kernels.backend import Backend, sum_dtype
from sparsegnn.kernels.cuda import generated, head_dots, indices, probe
from sparsegnn.kernels.cuda.attention import attend
from sparsegnn.kernels.cuda.attention_backward import attend_backward
from sparsegnn.kernels.cuda.blocks import INTERPRETED
from sparsegnn.kernels.cuda.pairs import normalize, reduce_pairs
from sparsegnn.kernels.cuda.rows import reduce_rows
from sparsegnn.kernels.cuda.scores import Formula
from sparsegnn.kernels.cuda.tiles import WIDEST_HEAD
from sparsegnn.kernels.cuda.work import work_of
from sparsegnn.kernels.entries import Copied, Csr, Entries
from sparsegnn.kernels.results import like_entries, like_rows

Maybe = Tensor | None


def _fusable(*operands: Maybe) -> bool:
    """Whether a program can hold a whole head of each. If not, the base class composes the operator."""
    return all(x is None or (x.numel() and x.shape[-1] <= WIDEST_HEAD) for x in operands)


class Triton(Backend):
    """Triton kernels. `Backend` says what each method computes."""

    name = "triton"

    def accepts(self, device: torch.device) -> bool:
        return device.type == "cuda" or (device.type == "cpu" and INTERPRETED)

    def obstacle(self, device: torch.device) -> str | None:
        return probe.obstacle(device) if device.type == "cuda" else None

    def copy_indices(self, row: Tensor, col: Tensor, shape: tuple[int, int]) -> Copied | None:
        return indices.copy_indices(row, col, shape)

    def _same_integers(
        self, copy: Tensor, x: Tensor, second_copy: Maybe = None, second: Maybe = None
    ) -> bool:
        return bool(indices.compare(copy, x, second_copy, second))

    def assert_same_indices(self, entries: Entries, row: Tensor, col: Tensor, message: str) -> None:
        """`same_indices`, asserted on the device so that the host does not wait."""
        assert_on_device(indices.compare(entries.row, row, entries.col, col), message)

    def compress(self, entries: Entries) -> Csr:
        return indices.compress(entries)

    def spmm(
        self,
        entries: Entries,
        values: Maybe,
        x: Tensor,
        row_scale: Maybe = None,
        col_scale: Maybe = None,
        addend: Maybe = None,
    ) -> Tensor:
        out = like_rows(entries, x)
        reduce_rows(work_of(entries), out, values, x, row_scale=row_scale, col_scale=col_scale, addend=addend)
        return out

    def sddmm(
        self, entries: Entries, a: Tensor, b: Tensor, row_scale: Maybe = None, col_scale: Maybe = None
    ) -> Tensor:
        if not _fusable(a, b):
            return reduce_pairs(entries, a, b, row_scale=row_scale, col_scale=col_scale)
        dots = like_entries(entries, a)
        reduce_rows(
            work_of(entries), None, None, b, row_scale=row_scale, col_scale=col_scale, own=a, dots=dots
        )
        return dots

    def spmm_backward(
        self, entries: Entries, values: Tensor, x: Tensor, grad: Tensor, row_scale: Maybe, col_scale: Maybe
    ) -> tuple[Tensor, Tensor]:
        if not _fusable(x, grad):
            return super().spmm_backward(entries, values, x, grad, row_scale, col_scale)
        transposed = entries.T
        d_values, d_x = like_entries(entries, x), like_rows(transposed, x)
        work = work_of(transposed)
        reduce_rows(work, d_x, values, grad, row_scale=col_scale, col_scale=row_scale, own=x, dots=d_values)
        return d_values, d_x

    _generator = generated

    def generates(self, program: Program) -> bool:
        return generated.fits(program.origin)

    def extremum(self, entries: Entries, values: Maybe, x: Tensor, largest: bool) -> Tensor:
        out = like_rows(entries, x)
        reduce_rows(work_of(entries), out, values, x, mode="max" if largest else "min")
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
        out = like_rows(entries, own)
        mode = "flipped" if flipped else "gated"
        reduce_rows(
            work_of(entries), out, values, x, mode=mode, own=own, other=other, gate_values=gate_values
        )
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
        return reduce_pairs(entries, a, b, own=own, other=other, gate_values=gate_values, flipped=flipped)

    def head_dots(self, entries: Entries, x: Tensor, *vectors: Tensor) -> tuple[Tensor, ...]:
        return head_dots.head_dots(x, vectors) if _fusable(x) else super().head_dots(entries, x, *vectors)

    def head_dots_backward(
        self, x: Tensor, vectors: Sequence[Tensor], grads: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        fused = head_dots.head_dots_backward if _fusable(x) else super().head_dots_backward
        return fused(x, vectors, grads)

    def gatv2_scores(self, entries: Entries, a: Tensor, b: Tensor, att: Tensor, slope: float) -> Tensor:
        return reduce_pairs(entries, a, b, att=att, slope=slope)

    def gatv2_slopes(self, entries: Entries, grad: Tensor, a: Tensor, b: Tensor, slope: float) -> Tensor:
        out = like_rows(entries, a, grad.dtype)
        reduce_rows(work_of(entries), out, grad, None, mode="slopes", own=a, other=b, slope=slope)
        return out

    def _stats(self, entries: Entries, scores: Tensor) -> Tensor:
        stats = scores.new_empty(entries.shape[0], 2, scores.shape[1])
        if stats.numel():
            attend(work_of(entries), Formula("bias", bias=scores), None, stats)
        return stats

    def _weights(self, entries: Entries, scores: Tensor, stats: Tensor) -> Tensor:
        return normalize(entries, scores, stats)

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
        if not _fusable(a, b, v):
            return super().attention(entries, score, a, b, v, att, factor, bias, seed, p)
        out = like_rows(entries, b if v is None else v)
        stats = a.new_empty((entries.shape[0], 2, a.shape[1]), dtype=sum_dtype(a.dtype))
        attend(work_of(entries), Formula(score, a, b, v, att, factor, bias, seed, p), out, stats)
        return out, stats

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
        given = score, a, b, v, att, factor, bias, seed, p
        if not _fusable(a, b, v):
            return super().attention_backward(entries, *given, out, stats, grad, need_bias)
        d_scores = stats.new_empty(entries.nnz if need_bias else 0, a.shape[1])
        rows, cols = work_of(entries), work_of(entries.T)
        grads = attend_backward(
            rows, cols, Formula(*given), out, stats, grad, d_scores if need_bias else None
        )
        return *grads, d_scores
