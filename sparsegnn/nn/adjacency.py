"""The one form in which layers see a graph, with self-loops and normalisation written once."""

import math
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsegnn.compat import portable, saves_operands, smaller, under_functorch
from sparsegnn.kernels import sum_dtype
from sparsegnn.ops.checks import cast, check
from sparsegnn.ops.conditions import positive
from sparsegnn.ops.dense import dropout
from sparsegnn.ops.products import reduce_rows
from sparsegnn.ops.spmm import count_power, row_sums, scaled_sddmm, scaled_spmm
from sparsegnn.pattern import AnyStructure

_NEGATIVE_DEGREE = "node {index} has the negative degree {value:g}, so its edge weights cannot be normalised"


class Form(Enum):
    """The ways in which a caller can give a graph."""

    EDGES = "a list of edges"  # which has no values of its own
    MATRIX = "a SparseMatrix"
    LEARNED = "a TrainableAdjacency"
    TORCH = "a torch sparse tensor"
    TORCH_SPARSE = "a SparseTensor"


class Call(NamedTuple):
    """What stays the same during one call of a layer."""

    form: Form
    flipped: bool  # whether the flow is "target_to_source"
    swapped: bool  # whether the layer came from `accelerate`, and so follows PyG's conventions
    source: object  # the caller's source features
    weight_dtype: torch.dtype | None  # the dtype to which weights widen a message, if they do
    torch_masks: bool  # whether the layer drops something, and has to draw torch's masks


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
    call: Call
    values: Tensor | None = None
    mask: Tensor | None = None  # an explainer's, which takes no part in normalisation
    features: Tensor | None = None  # [E, D], for attention layers
    row_scale: Tensor | None = None  # scales need no gradient, and go with `reduce` "sum" only
    col_scale: Tensor | None = None

    def replace(self, **changes: Any) -> "Adjacency":
        """A copy with some fields changed. `dataclasses.replace` takes several times as long."""
        fields = self.structure, self.dtype, self.reduce, self.node_dim, self.call, self.values, self.mask
        new = Adjacency(*fields, self.features, self.row_scale, self.col_scale)
        for name, value in changes.items():
            setattr(new, name, value)
        return new

    @property
    def is_linear(self) -> bool:
        """Whether the product commutes with a linear map of the features."""
        return self.reduce in ("sum", "mean")

    @property
    def known_positive(self) -> bool:
        """Whether the values are positive by construction."""
        return self.call.form is Form.LEARNED

    @property
    def as_given(self) -> AnyStructure:
        """The structure whose rows are `edge_index[1]`, whatever the flow."""
        return self.structure.T if self.call.flipped else self.structure

    def full(self, size: int, fill: float) -> Tensor:
        """A constant vector with the dtype and device of the weights."""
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
                return self.replace(values=self.values.masked_fill(loops, 0))
            if not (under_functorch() or portable()):
                return self.replace(structure=structure.without_loops())
        kept = structure.derived("off diagonal", structure.off_diagonal)
        values, mask, features = (
            None if x is None else x.index_select(0, kept) for x in (self.values, self.mask, self.features)
        )
        return self.replace(
            structure=structure.without_loops(kept), values=values, mask=mask, features=features
        )

    def plus_loops(self, weights: Tensor | None = None, mask: Tensor | None = None) -> "Adjacency":
        """Append a self-loop for every node, beside any that it has. `weights` and `mask` default to ones."""
        structure, values = self.structure, self.values
        nodes = smaller(*structure.shape)
        if values is not None:
            values = torch.cat([values, self.full(nodes, 1) if weights is None else weights])
        if self.mask is not None:
            mask = torch.cat([self.mask, self.full(nodes, 1) if mask is None else mask])
        return self.replace(structure=structure.with_loops(), values=values, mask=mask)

    def with_loops(self, fill: float = 1.0, exact: bool = False) -> "Adjacency":
        """A self-loop of weight `fill` for every node, after the other entries.

        A node's last own loop keeps its weight instead. Swapped layers follow PyG, which adds `fill` to the
        loops of a torch sparse tensor, and resets those of a `SparseTensor`.
        """
        matrix = self if fill == 1 else self.replace(values=self.weights())
        form, swapped, nodes = self.call.form, self.call.swapped, smaller(*self.structure.shape)
        weights = mask = None
        if matrix.values is not None:
            if swapped and form is Form.TORCH:
                if self.reduce == "sum":  # in which it does not matter that a loop stands twice
                    return matrix.plus_loops(self.full(nodes, fill))
                weights = self._at_loops(matrix.values, 0) + fill
            elif swapped and form is Form.TORCH_SPARSE:
                weights = self.full(nodes, fill)
            else:
                weights = self._at_loops(matrix.values, fill)
        if self.mask is not None:  # PyG masks self-loops only in a graph that has them all
            complete = (self.structure.row == self.structure.col).sum() == nodes
            mask = torch.where(complete, self._at_loops(self.mask, 1), 1)
        return matrix.without_loops(exact).plus_loops(weights, mask)

    def _at_loops(self, per_entry: Tensor, fill: float) -> Tensor:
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
        rows, cols = self.structure.shape
        left = self.full(rows, 1) if self.row_scale is None else self.row_scale
        right = self.full(cols, 1) if self.col_scale is None else self.col_scale
        return values * scaled_sddmm(self.structure, left[:, None], right[:, None])

    def with_own_values(self) -> "Adjacency":
        """With a copy of the values, so that the caller may refill the original before backward."""
        if self.values is None or self.known_positive or not saves_operands():
            return self
        return self.replace(values=self.values.clone())

    def scaled(self, row_scale: Tensor | None, col_scale: Tensor | None) -> "Adjacency":
        """diag(row_scale) @ self @ diag(col_scale), for a matrix that has no scales yet."""
        scaled = self.replace(row_scale=row_scale, col_scale=col_scale)
        learns = any(scale is not None and scale.requires_grad for scale in (row_scale, col_scale))
        if learns or self.reduce != "sum" or under_functorch() or portable():
            return self.replace(values=scaled.weights())
        return scaled

    def dropped(self, p: float) -> "Adjacency":
        """With dropout on the weights."""
        values = self.full(self.structure.nnz, 1) if self.values is None else self.values
        return self.replace(values=dropout(values, p, self.call.torch_masks))

    def degree_power(self, exponent: float) -> Tensor:
        """Each row's sum to a negative power, and 0, with a finite gradient, where the sum is 0.

        The root of a negative sum is an error or, in a swapped layer, PyG's NaN.
        """
        if self.values is None:
            return count_power(self.structure, exponent, self.dtype)
        degree = row_sums(self.structure, self.values, self.dtype)
        if exponent == -1 or self.known_positive or self.call.swapped:
            absent = degree == 0
        else:
            absent = ~(positive(degree, _NEGATIVE_DEGREE) | degree.isnan())
        return degree.masked_fill(absent, 1).pow(exponent).masked_fill(absent, 0)

    def normalized(self, loops: bool, fill: float = 1.0, exact: bool = False) -> "Adjacency":
        """D^-1/2 (A + fill * I) D^-1/2, or without `loops` D^-1/2 A D^-1/2, for the degrees D of the targets."""
        matrix = self.with_loops(fill, exact) if loops else self.with_own_values()
        scale = matrix.degree_power(-0.5)
        return matrix.scaled(scale, scale)

    # Products

    def message_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype of a weight times a feature of `dtype`."""
        weight_dtype = self.call.weight_dtype
        if weight_dtype is None or weight_dtype is dtype:
            return dtype
        weighted = self.values is not None or self.mask is not None or self.row_scale is not None
        return torch.promote_types(dtype, weight_dtype) if weighted else dtype

    def widened(self, x: Tensor) -> Tensor:
        """x in its `message_dtype`, for a layer whose result has that dtype."""
        return cast(x, self.message_dtype(x.dtype))

    def apply(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        """self @ x + addend, with the nodes of x along `node_dim`."""
        values = self.values
        if self.mask is not None:
            values = self.mask if values is None else values * self.mask
        if self.call.swapped and x is self.call.source and self._backward_reads_features(values, x):
            x = x.clone()  # PyG keeps a gathered copy, so its callers may write `h += conv(h)`
        if x.dim() == 2 and self.node_dim in (0, -2):
            return self._product(values, x, addend)
        moved = x.movedim(self.node_dim, 0)
        out = self._product(values, moved.reshape(moved.shape[0], math.prod(moved.shape[1:])), None)
        out = out.view(out.shape[0], *moved.shape[1:]).movedim(0, self.node_dim).contiguous()
        return out if addend is None else out + addend

    def apply_times(self, factor: float | Tensor, x: Tensor, addend: Tensor | None = None) -> Tensor:
        """factor * (self @ x) + addend."""
        if self.reduce != "sum" or isinstance(factor, Tensor):
            out = self.apply(x) * factor
            return out if addend is None else out + addend
        rows = self.structure.shape[0]
        row_scale = self.full(rows, factor) if self.row_scale is None else self.row_scale * factor
        return self.replace(row_scale=row_scale).apply(x, addend)

    def _backward_reads_features(self, values: Tensor | None, x: Tensor) -> bool:
        if not saves_operands():
            return False
        return (values is not None and values.requires_grad) or (x.requires_grad and not self.is_linear)

    def _product(self, values: Tensor | None, x: Tensor, addend: Tensor | None) -> Tensor:
        if not x.is_floating_point():
            x = x.to(self.dtype)
        structure = self.structure
        rows, cols = structure.shape
        check(structure, "x", x, (cols, "F"))
        if sum_dtype(x.dtype) != self.dtype:
            x = cast(x, self.dtype)
        if addend is not None and not (
            addend.dtype == x.dtype
            and addend.device == x.device
            and addend.shape == (x.shape[1:] if addend.dim() == 1 else (rows, x.shape[1]))
        ):
            return self._product(values, x, None) + addend
        if self.reduce == "sum":
            return scaled_spmm(
                structure, values, x, row_scale=self.row_scale, col_scale=self.col_scale, addend=addend
            )
        return reduce_rows(structure, values, x, self.reduce, addend)


def _last_loops(structure: AnyStructure) -> Tensor:
    """For each node, the number of the last entry that is its self-loop, or -1."""
    row = structure.row.long()
    entries = torch.arange(row.shape[0], dtype=torch.int32, device=row.device)  # MPS cannot reduce int64
    last = entries.new_full((structure.shape[0],), -1)
    last = last.scatter_reduce(0, row, entries.masked_fill(row != structure.col, -1), "amax")
    return last[: smaller(*structure.shape)].long()
