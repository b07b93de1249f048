"""The kernel interface.

A backend supplies the abstract primitives. The other methods are compositions of them that hold at most
[E, H]; a backend overrides those that it can fuse.

Callers have checked all shapes, dtypes and devices. Tensors may have any strides, and any size may be 0.

- *Features* are [N, F] or [N, H, F], all of one floating dtype, which feature results share.
- *Coefficients* (anything per entry, scales, GAT's scores, `att`, statistics) have the features' `sum_dtype`,
  and sums are taken in it. Per-entry tensors are in entry order: [E] beside [N, F], [E, H] beside [N, H, F].
- Results are fresh and contiguous: never an input, a view, or a cached tensor.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsegnn.compat import without_autocast
from sparsegnn.formula import Program
from sparsegnn.kernels import convolution, dropout, sampling
from sparsegnn.kernels.convolution import Convolution, Gradients, Kept
from sparsegnn.kernels.entries import Copied, Csr, Entries
from sparsegnn.kernels.interpreter import evaluate_in_blocks
from sparsegnn.kernels.sampling import Draw, Drawn, InEdges, Scratch
from sparsegnn.kernels.storage import explains_wrappers
from sparsegnn.kernels.typed import Pairs, TypedEntries, tiles_of

Prepared = Callable[[Entries, Any, Tensor], Tensor]  # a product, from its entries and its two operands

_INDEX_DTYPES = (torch.int32, torch.int64)
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are summed."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def _bits(x: Tensor) -> Tensor:
    """A vector of integers with the bits of x."""
    flat = x.detach().resolve_conj().resolve_neg().contiguous().as_strided((x.numel(),), (1,))
    return flat.view(_INTEGERS_BY_SIZE[min(x.itemsize, 8)])


class Backend(ABC):
    """The kernels for one kind of device."""

    name: str

    def accepts(self, device: torch.device) -> bool:
        """Whether the kernels are for tensors on `device`."""
        return True

    def obstacle(self, device: torch.device) -> str | None:
        """Why this installation cannot run the kernels on a device that they accept, or None if it can."""
        return None

    # Structure

    @explains_wrappers
    def copy_indices(self, row: Tensor, col: Tensor, shape: tuple[int, int]) -> Copied | None:
        """Copies of unchecked indices, with the number on the diagonal, or None if one is out of range."""
        outside = (row < 0) | (row >= shape[0]) | (col < 0) | (col >= shape[1])
        faults, loops = torch.stack([outside, row == col]).sum(1).tolist()
        if faults:
            return None
        row, col = (i.to(torch.int32, copy=True, memory_format=torch.contiguous_format) for i in (row, col))
        return Copied(row, col, loops)

    def with_diagonal(self, entries: Entries) -> Copied:
        """The entries, then (0, 0), (1, 1) and so on down the diagonal."""
        diagonal = torch.arange(min(entries.shape), dtype=torch.int32, device=entries.row.device)
        return Copied(torch.cat([entries.row, diagonal]), torch.cat([entries.col, diagonal]), None)

    def same_indices(self, entries: Entries, row: Tensor, col: Tensor) -> bool:
        """Whether `row` and `col`, of length E and int32 or int64, hold these entries."""
        return self._same_integers(entries.row, row, entries.col, col)

    def matches_copy(self, copy: Tensor, x: Tensor) -> bool:
        """See `kernels.matches_copy`."""
        if copy.shape != x.shape or copy.device != x.device:
            return False
        if copy.dtype in _INDEX_DTYPES and x.dtype in _INDEX_DTYPES:
            return self._same_integers(copy.reshape(-1), x.reshape(-1))
        return copy.dtype == x.dtype and (not x.numel() or self._same_integers(_bits(copy), _bits(x)))

    def _same_integers(
        self, copy: Tensor, x: Tensor, second_copy: Tensor | None = None, second: Tensor | None = None
    ) -> bool:
        """Compare vectors of one length with their copies. A second pair shares the wait for the device."""
        same = copy == x
        return bool((same if second is None else same & (second_copy == second)).all())

    def compress(self, entries: Entries) -> Csr:
        """Group the entries by row, stably."""
        rows, order = torch.sort(entries.row, stable=True)
        bounds = torch.arange(entries.shape[0] + 1, dtype=torch.int32, device=rows.device)
        return Csr(torch.searchsorted(rows, bounds, out_int32=True), entries.col[order], order.int())

    def count_power(self, entries: Entries, exponent: float, dtype: torch.dtype) -> Tensor:
        """Each row's number of entries to the power 1, -0.5 or -1, and 0 for an empty row: [N]."""
        return self._counts(entries).to(dtype).pow(exponent).nan_to_num(posinf=0)

    def _counts(self, entries: Entries) -> Tensor:
        return entries.csr.indptr.diff()

    def gather_ranges(
        self, x: Tensor, dim: int, starts: np.ndarray, ends: np.ndarray, added: np.ndarray | None
    ) -> Tensor:
        """Ranges of x along `dim`, one after another. Range k begins at starts[k], and lands at ends[k] to ends[k + 1].

        `added` [ranges, the size of the dimensions before `dim`] is added to them, for an x of int32 or int64. The
        arrays are contiguous int64. The ranges have not been checked: one outside x is an IndexError.
        """
        sizes = np.diff(ends)
        if sizes.min() < 0 or starts.min() < 0 or (starts + sizes).max() > x.shape[dim]:
            raise IndexError(f"a range is outside the {x.shape[dim]} items of its tensor")
        index = torch.from_numpy(np.arange(ends[-1]) + np.repeat(starts - ends[:-1], sizes))
        out = x.index_select(dim, index.to(x.device))
        if added is not None:
            shape = (*out.shape[: dim + 1], *[1] * (x.dim() - dim - 1))
            out += torch.from_numpy(np.repeat(added, sizes, 0)).T.reshape(shape).to(out)
        return out

    # Neighbour sampling, on the host. Nodes are int64.

    def sample_edges(
        self,
        graph: InEdges,
        frontier: np.ndarray,
        first: int,
        limits: np.ndarray | None,
        draw: Draw,
        scratch: Scratch,
    ) -> Drawn:
        """Draw edges into each node of `frontier`, none later than its limit. Targets count from `first`."""
        return sampling.sample_edges(graph, frontier, first, limits, draw)

    def number_nodes(self, known: list[np.ndarray], found: np.ndarray, scratch: Scratch | None) -> np.ndarray:
        """Replace each of `found` by its place among the `known` nodes and then the new ones, and return those.

        New nodes count in the order of their first appearance. With a `scratch`, whose places are those of the known
        nodes, they are nodes of a graph. Without one they are any numbers from 0.
        """
        return sampling.number_nodes(known, found)

    # Products. With scales, entry e = (i, j) has the coefficient row_scale[i] * values[e] * col_scale[j].

    @abstractmethod
    def spmm(
        self,
        entries: Entries,
        values: Tensor | None,
        x: Tensor,
        row_scale: Tensor | None = None,
        col_scale: Tensor | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        """out[i] = addend[i] + the sum of coefficient[e] * x[j].

        Without `values`, x is [M, F]. `addend` is a feature tensor shaped like the result or like one row.
        """

    @abstractmethod
    def sddmm(
        self,
        entries: Entries,
        a: Tensor,
        b: Tensor,
        row_scale: Tensor | None = None,
        col_scale: Tensor | None = None,
    ) -> Tensor:
        """out[e] = row_scale[i] * col_scale[j] * (a[i] . b[j])."""

    def prepare_spmm(
        self, entries: Entries, values: Tensor | None, x: Tensor, row_scale: Tensor | None
    ) -> Prepared:
        """`spmm` with this scale, for these entries and operands of these shapes and dtypes. It keeps no operand."""
        return lambda entries, values, x: self.spmm(entries, values, x, row_scale)

    def prepare_sddmm(self, entries: Entries, a: Tensor) -> Prepared:
        """`sddmm` likewise, in float32 or float64."""
        return lambda entries, a, b: self.sddmm(entries, a, b)

    def spmm_backward(
        self,
        entries: Entries,
        values: Tensor,
        x: Tensor,
        grad: Tensor,
        row_scale: Tensor | None,
        col_scale: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """The gradients of `spmm` for `values` and for `x`."""
        return (
            self.sddmm(entries, grad, x, row_scale, col_scale),
            self.spmm(entries.T, values, grad, col_scale, row_scale),
        )

    # Dense products of a tall matrix, in float32 or float64, and the convolution; see `kernels.convolution`.

    def matmul(self, a: Tensor, b: Tensor, addend: Tensor | None = None) -> Tensor:
        """a [N, K] @ b [K, F] + addend, which is [F] or [N, F]."""
        return torch.mm(a, b) if addend is None else torch.addmm(addend, a, b)

    def transposed_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """a.T @ b for a [N, K] and b [N, F]."""
        return torch.mm(a.T, b)

    def fuses_convolution(self, rows: int, inner: int, width: int) -> bool:
        """Whether `convolve` multiplies that many rows, from `inner` to `width` numbers, as it aggregates them."""
        return False

    def convolve(self, entries: Entries, how: Convolution, *operands: Any) -> tuple[Tensor, ...]:
        """See `convolution.convolve`."""
        return convolution.convolve(self, entries, how, *operands)

    def convolve_backward(
        self, entries: Entries, how: Convolution, kept: Kept, grad: Tensor, need_bias: bool
    ) -> Gradients:
        """See `convolution.gradients`."""
        return convolution.gradients(self, entries, how, kept, grad, need_bias)

    # Typed products. Features are [rows, B, K], for B diagonal blocks, and float32 or float64. By default the pairs'
    # sums are stored and multiplied in padded tiles, so the number of calls does not depend on that of the types.

    def typed_spmm(
        self, entries: Entries, typed: TypedEntries, values: Tensor | None, x: Tensor, weight: Tensor
    ) -> tuple[Tensor]:
        """out[i] = the sum of values[e] * x[j] @ weight[type of e], for a weight [R, B, K, F]: [N, B, F]."""
        pairs = typed.pairs
        tiles = tiles_of(pairs.types, x.shape[2])
        with without_autocast(x.device.type):
            mapped = tiles.padded(self._pair_sums(pairs, values, x)) @ weight.index_select(0, tiles.types)
        (_, blocks, _, width), slots = weight.shape, tiles.pairs.numel()
        by_pair = mapped.transpose(1, 2).reshape(slots, blocks * width).index_select(0, tiles.slots)
        return (self.spmm(pairs.rows, None, by_pair).reshape(entries.shape[0], blocks, width),)

    def typed_outer(
        self, entries: Entries, typed: TypedEntries, values: Tensor | None, x: Tensor, y: Tensor
    ) -> tuple[Tensor]:
        """out[r] = the sum of values[e] * outer(x[j], y[i]) over the entries of type r: [R, B, K, F]."""
        pairs = typed.pairs
        tiles = tiles_of(pairs.types, x.shape[2])
        sums, rows = (
            tiles.padded(self._pair_sums(pairs, values, x)),
            tiles.padded(y.index_select(0, pairs.rows.row)),
        )
        with without_autocast(x.device.type):
            parts = sums.mT @ rows
        zeros = parts.new_zeros(pairs.types.shape[0], *parts.shape[1:])
        return (zeros.index_put((tiles.types,), parts, accumulate=True),)  # which adds in one order on a GPU

    def _pair_sums(self, pairs: Pairs, values: Tensor | None, x: Tensor) -> Tensor:
        rows, blocks, width = x.shape  # batched gradients have no `flatten`
        return self.spmm(pairs.entries, values, x.reshape(rows, blocks * width)).reshape(
            pairs.rows.nnz, blocks, width
        )

    # Formulas

    _generator: ModuleType  # whose `evaluate` runs the programs that `generates` admits

    def generates(self, program: Program) -> bool:
        """Whether `evaluate` runs this program, and so all its derivatives, in generated kernels."""
        return False

    def evaluate(
        self,
        entries: Entries,
        lookups: Sequence[Entries],
        program: Program,
        dtype: torch.dtype,
        scalars: Sequence[float],
        *operands: Tensor | None,
    ) -> tuple[Tensor, ...]:
        """The outputs of `program`, computed and returned in `dtype`, which is float32 or float64.

        The rows of `lookups[k]` are the indices of side k + 2, and its columns are those of `entries`. An input
        is [the side's size, ...], [E, ...] or, if shared, [...], in any floating dtype. A seed is an int64 scalar.
        Operands that the program does not read may be None.
        """
        sides = (entries, entries.T, *lookups)
        if self.generates(program):
            return self._generator.evaluate(sides, program, dtype, scalars, operands)
        return evaluate_in_blocks(sides, program, dtype, scalars, operands, whole=False)

    # Maxima and minima. Features are float32 or float64 here, so that backward can find the winners again.
    # A gate compares own[i] with other[j], feature by feature. It is open where
    # own[i] == gate_values[e] * other[j], or, when `flipped`, where gate_values[e] * own[i] == other[j].
    # A closed gate multiplies its term by 0, so a NaN gets through it, as in the backward of `scatter_reduce`.

    @abstractmethod
    def extremum(self, entries: Entries, values: Tensor | None, x: Tensor, largest: bool) -> Tensor:
        """out[i] = the largest or smallest values[e] * x[j]; NaN if one is NaN; 0 for an empty row."""

    @abstractmethod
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
        """`spmm` over the open terms. Without `x`, which stands for ones, it counts them."""

    @abstractmethod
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
        """`sddmm` over the open terms."""

    # Attention. `score` names the formula, and `factor` is its scale or its negative slope:
    #   "dot"    factor * (a[i] . b[j])           a [N, H, K], b [M, H, K], v [M, H, F]
    #   "gat"    leaky_relu(a[i] + b[j])          a [N, H], b [M, H], v [M, H, F]
    #   "gatv2"  att . leaky_relu(a[i] + b[j])    a [N, H, F], b [M, H, F], att [H, F]; v is None and means b
    # `bias` is [E] or [E, H]. `seed` is an int64 scalar on the device, or None for no dropout.
    # `stats` is [N, 2, H]: each row's top score (at least finfo.min), and its sum of exp(score - top).
    # A score of +inf or NaN makes that sum NaN, and with it every weight of its row and head.

    def head_dots(self, entries: Entries, x: Tensor, *vectors: Tensor) -> tuple[Tensor, ...]:
        """GAT's scores [N, H] of the features x [N, H, F], for each of one or two coefficient `vectors` [1, H, F]."""
        return tuple((x * vector).sum(-1) for vector in vectors)

    def head_dots_backward(
        self, x: Tensor, vectors: Sequence[Tensor], grads: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        """The gradients of `head_dots` for x and for each vector."""
        columns = [grad.unsqueeze(-1) for grad in grads]
        d_x = reduce(torch.add, map(torch.mul, columns, vectors))
        return d_x.to(x.dtype), *((column * x).sum(0, keepdim=True) for column in columns)

    @abstractmethod
    def gatv2_scores(self, entries: Entries, a: Tensor, b: Tensor, att: Tensor, slope: float) -> Tensor:
        """[E, H]."""

    @abstractmethod
    def gatv2_slopes(self, entries: Entries, grad: Tensor, a: Tensor, b: Tensor, slope: float) -> Tensor:
        """out[i] = the sum of grad[e] * (1 where a[i] + b[j] > 0, else slope); [N, H, F] in `grad`'s dtype."""

    def gatv2_scores_backward(
        self, entries: Entries, a: Tensor, b: Tensor, att: Tensor, slope: float, grad: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of `gatv2_scores` for `a`, `b` and `att`."""
        by_row = self.gatv2_slopes(entries, grad, a, b, slope)
        by_col = self.gatv2_slopes(entries.T, grad, b, a, slope)
        # leaky_relu(z) = z * leaky_relu'(z). A node without entries takes no part, even if it is not finite.
        row_terms = torch.where(self._counts(entries)[:, None, None] > 0, by_row * a, 0)
        col_terms = torch.where(self._counts(entries.T)[:, None, None] > 0, by_col * b, 0)
        d_att = row_terms.sum(0) + col_terms.sum(0)
        return (by_row * att).to(a.dtype), (by_col * att).to(b.dtype), d_att

    @explains_wrappers
    def edge_softmax(self, entries: Entries, scores: Tensor) -> Tensor:
        """The softmax of [E, H] scores within each row; zeros for a row whose scores are all -inf."""
        return self._weights(entries, scores, self._stats(entries, scores))

    @explains_wrappers
    def attention(
        self,
        entries: Entries,
        score: str,
        a: Tensor,
        b: Tensor,
        v: Tensor | None,
        att: Tensor | None,
        factor: float,
        bias: Tensor | None,
        seed: Tensor | None,
        p: float,
    ) -> tuple[Tensor, Tensor]:
        """The weighted sums [N, H, F], and `stats`."""
        scores = self._scores(entries, score, a, b, att, factor, bias)
        stats = self._stats(entries, scores)
        weights = self._weights(entries, scores, stats)
        if seed is not None:
            weights = weights * dropout.factors(seed, p, weights)
        return self.spmm(entries, weights, b if v is None else v), stats

    @explains_wrappers
    def attention_backward(
        self,
        entries: Entries,
        score: str,
        a: Tensor,
        b: Tensor,
        v: Tensor | None,
        att: Tensor | None,
        factor: float,
        bias: Tensor | None,
        seed: Tensor | None,
        p: float,
        out: Tensor,
        stats: Tensor,
        grad: Tensor,
        need_bias: bool,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The gradients for `a`, `b`, whichever of `v` and `att` is given, and the scores.

        The last is [E, H] if `need_bias`, else [0, H].
        """
        weights = self._weights(entries, self._scores(entries, score, a, b, att, factor, bias), stats)
        kept = weights if seed is None else weights * dropout.factors(seed, p, weights)
        d_kept, d_v = self.spmm_backward(entries, kept, b if v is None else v, grad, None, None)
        shares = kept * d_kept
        d_scores = shares - weights * self.spmm(entries.incidence, None, shares).index_select(0, entries.row)
        if att is not None:
            d_a, d_b, d_third = self.gatv2_scores_backward(entries, a, b, att, factor, d_scores)
            d_b = d_b + d_v
        elif score == "dot":
            scaled = d_scores * factor
            d_a, d_b, d_third = self.spmm(entries, scaled, b), self.spmm(entries.T, scaled, a), d_v
        else:
            rising = a.index_select(0, entries.row) + b.index_select(0, entries.col) > 0
            d_sums = torch.where(rising, d_scores, d_scores * factor)
            d_a, d_b = (self.spmm(side.incidence, None, d_sums) for side in (entries, entries.T))
            d_third = d_v
        return d_a, d_b, d_third, d_scores if need_bias else stats.new_empty(0, stats.shape[2])

    def _scores(
        self,
        entries: Entries,
        score: str,
        a: Tensor,
        b: Tensor,
        att: Tensor | None,
        factor: float,
        bias: Tensor | None,
    ) -> Tensor:
        if att is not None:
            scores = self.gatv2_scores(entries, a, b, att, factor)
        elif score == "dot":
            scores = self.sddmm(entries, a, b) * factor
        else:
            sums = a.index_select(0, entries.row) + b.index_select(0, entries.col)
            scores = torch.nn.functional.leaky_relu(sums, factor)
        if bias is None:
            return scores
        return scores + (bias[:, None] if bias.dim() == 1 else bias)

    def _stats(self, entries: Entries, scores: Tensor) -> Tensor:
        top = self.extremum(entries.incidence, None, scores.detach(), True)
        top = top.clamp(min=torch.finfo(top.dtype).min)
        total = self.spmm(entries.incidence, None, (scores - top.index_select(0, entries.row)).exp())
        return torch.stack([top, total], 1)

    def _weights(self, entries: Entries, scores: Tensor, stats: Tensor) -> Tensor:
        top, total = stats.unbind(1)
        total = total.masked_fill(total == 0, 1)
        weights = (scores - top.index_select(0, entries.row)).exp() / total.index_select(0, entries.row)
        return weights.contiguous()
