"""The one form in which layers see a graph, with self-loops and normalisation written once."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsegnn.kernels import sum_dtype
from sparsegnn.ops.checks import cast, check
from sparsegnn.ops.dense import dropout
from sparsegnn.ops.linear import SDDMM, SPMM, count_power, row_sums
from sparsegnn.ops.products import reduce_rows
from sparsegnn.ops.signs import positive
from sparsegnn.pattern import AnyStructure, transformed
from sparsegnn.pattern.modes import smaller

_NEGATIVE_DEGREE = "node {index} has the negative degree {value:g}, so its edge weights cannot be normalised"


@dataclass(eq=False)
class Adjacency:
    """A matrix with a row for each target and a column for each source, and the way a layer applies it.

    Entry e = (i, j) weighs row_scale[i] * values[e] * col_scale[j] * mask[e], where None stands for ones.
    Methods return new matrices. Per-entry and per-node tensors have `dtype`.
    """

    structure: AnyStructure
    dtype: torch.dtype
    reduce: str
    node_dim: int
    values: Tensor | None = None
    trusted: bool = False  # whether `values` are positive by construction
    mask: Tensor | None = None  # an explainer's, which takes no part in normalisation
    features: Tensor | None = None  # [E, D], for attention layers
    row_scale: Tensor | None = None  # scales need no gradient, and go with `reduce` "sum" only
    col_scale: Tensor | None = None

    def but(self, **changes: Any) -> "Adjacency":
        """A copy with some fields changed."""
        fields = self.structure, self.dtype, self.reduce, self.node_dim, self.values, self.trusted, self.mask
        new = Adjacency(*fields, self.features, self.row_scale, self.col_scale)
        for name, value in changes.items():
            setattr(new, name, value)
        return new

    @property
    def is_linear(self) -> bool:
        return self.reduce in ("sum", "mean")

    def full(self, size: int, fill: float) -> Tensor:
        return torch.full((size,), fill, dtype=self.dtype, device=self.structure.device)

    # Self-loops

    def without_loops(self, exact: bool = False) -> "Adjacency":
        """Drop self-loops. Set `exact` if the result's entries will be counted or given tensors of their own.

        Otherwise a loop may stay behind at weight 0. A compiled program then needs no data-dependent size.
        """
        structure = self.structure
        if not structure.may_have_loops:
            return self
        if not (exact or self.reduce != "sum" or self.mask is not None or self.features is not None):
            if self.values is not None:
                loops = structure.derived("on diagonal", lambda: structure.row == structure.col)
                return self.but(values=self.values.masked_fill(loops, 0))
            if not transformed():
                return self.but(structure=structure.without_loops())
        kept = structure.derived("off diagonal", structure.off_diagonal)
        values, mask, features = (
            None if x is None else x.index_select(0, kept) for x in (self.values, self.mask, self.features)
        )
        return self.but(
            structure=structure.without_loops(kept.shape[0]), values=values, mask=mask, features=features
        )

    def plus_loops(self, weights: Tensor | None = None, mask: Tensor | None = None) -> "Adjacency":
        """Append a self-loop for every node, beside any that it has. `weights` and `mask` default to ones."""
        structure, values = self.structure, self.values
        nodes = smaller(*structure.shape)
        if values is not None:
            values = torch.cat([values, self.full(nodes, 1) if weights is None else weights])
        if self.mask is not None:
            mask = torch.cat([self.mask, self.full(nodes, 1) if mask is None else mask])
        return self.but(structure=structure.with_loops(), values=values, mask=mask)

    def with_loops(self, fill: float = 1.0, exact: bool = False) -> "Adjacency":
        """One self-loop per node, after the other entries. A node's last own loop keeps its weight."""
        matrix = self if fill == 1 else self.but(values=self.weights())
        weights, mask = None if matrix.values is None else self._of_loops(matrix.values, fill), None
        if self.mask is not None:  # PyG masks self-loops only in a graph that has them all
            complete = (self.structure.row == self.structure.col).sum() == min(self.structure.shape)
            mask = torch.where(complete, self._of_loops(self.mask, 1), 1)
        return matrix.without_loops(exact).plus_loops(weights, mask)

    def _of_loops(self, per_entry: Tensor, fill: float) -> Tensor:
        """For each node, the number that its last self-loop has, or `fill`."""
        structure = self.structure
        if not structure.may_have_loops:
            return self.full(smaller(*structure.shape), fill)
        last = structure.derived("last loops", lambda: _last_loops(structure) + 1)
        return torch.cat([self.full(1, fill), per_entry]).index_select(0, last)

    # Weights

    def weights(self) -> Tensor:
        """Each entry's weight before the mask: [E]."""
        values = self.full(self.structure.nnz, 1) if self.values is None else self.values
        if self.row_scale is None and self.col_scale is None:
            return values
        return values * self._outer(self.row_scale, self.col_scale)

    def _outer(self, row_scale: Tensor | None, col_scale: Tensor | None) -> Tensor:
        rows, cols = self.structure.shape
        left = self.full(rows, 1) if row_scale is None else row_scale
        right = self.full(cols, 1) if col_scale is None else col_scale
        return SDDMM(self.structure, left[:, None], right[:, None], None, None)

    def scaled(self, row_scale: Tensor | None, col_scale: Tensor | None) -> "Adjacency":
        """diag(row_scale) @ self @ diag(col_scale), for a matrix that has no scales yet."""
        learns = any(scale is not None and scale.requires_grad for scale in (row_scale, col_scale))
        scaled = self.but(row_scale=row_scale, col_scale=col_scale)
        return (
            self.but(values=scaled.weights()) if learns or self.reduce != "sum" or transformed() else scaled
        )

    def times(self, factor: float) -> "Adjacency":
        """The matrix whose products are `factor` times as large; for max and min it must not be negative."""
        if self.reduce != "sum":
            return self.but(values=self.weights() * factor)
        rows = self.structure.shape[0]
        return self.but(
            row_scale=self.full(rows, factor) if self.row_scale is None else self.row_scale * factor
        )

    def dropped(self, p: float) -> "Adjacency":
        return self.but(
            values=dropout(self.full(self.structure.nnz, 1) if self.values is None else self.values, p)
        )

    def degree_power(self, exponent: float) -> Tensor:
        """Each row's sum to a negative power, and 0, with a finite gradient, where the sum is 0."""
        if self.values is None:
            return count_power(self.structure, exponent, self.dtype)
        degree = row_sums(self.structure, self.values, self.dtype)
        if exponent != -1 and not self.trusted:
            absent = ~(positive(degree, _NEGATIVE_DEGREE) | degree.isnan())
        else:
            absent = degree == 0
        return degree.masked_fill(absent, 1).pow(exponent).masked_fill(absent, 0)

    def normalized(self, loops: bool, fill: float = 1.0, exact: bool = False) -> "Adjacency":
        """D^-1/2 (A + fill * I) D^-1/2, or without `loops` D^-1/2 A D^-1/2, for the degrees D of the targets."""
        matrix = self.with_loops(fill, exact) if loops else self
        scale = matrix.degree_power(-0.5)
        return matrix.scaled(scale, scale)

    # Products

    def apply(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        """self @ x + addend, with the nodes of x along `node_dim`."""
        if x.dim() != 2 or self.node_dim not in (0, -2):
            moved = x.movedim(self.node_dim, 0)
            out = self.but(node_dim=0).apply(moved.reshape(moved.shape[0], math.prod(moved.shape[1:])))
            out = out.view(out.shape[0], *moved.shape[1:]).movedim(0, self.node_dim).contiguous()
            return out if addend is None else out + addend
        if not (x.is_floating_point() or x.is_complex()):
            x = x.to(self.dtype)
        structure, values = self.structure, self.values
        rows, cols = structure.shape
        check(structure, "x", x, (cols, "F"))
        if sum_dtype(x.dtype) != self.dtype:
            x = cast(x, self.dtype)
        if addend is not None and not (
            addend.dtype == x.dtype
            and addend.device == x.device
            and addend.shape in (x.shape[1:], (rows, x.shape[1]))
        ):
            return self.apply(x) + addend
        if self.mask is not None:
            values = self.mask if values is None else values * self.mask
        if self.reduce == "sum":
            return SPMM(structure, values, x, self.row_scale, self.col_scale, addend)
        return reduce_rows(structure, values, x, self.reduce, addend)


def _last_loops(structure: AnyStructure) -> Tensor:
    """For each node, the number of the last entry that is its self-loop, or -1."""
    row = structure.row.long()
    entries = torch.arange(row.shape[0], device=row.device).masked_fill(row != structure.col, -1)
    last = torch.full((structure.shape[0],), -1, device=row.device).scatter_reduce(0, row, entries, "amax")
    return last[: smaller(*structure.shape)]
