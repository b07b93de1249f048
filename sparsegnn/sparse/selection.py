"""Parts of a matrix. Each function works on rows, and gradients reach the values that it picks."""

from typing import Any

import torch
from torch import Tensor

from sparsegnn.pattern import Pattern, structure_of
from sparsegnn.pattern.pattern import check_index
from sparsegnn.sparse.conditions import in_range, provided
from sparsegnn.sparse.formats import csr_of, unchecked
from sparsegnn.sparse.matrix import Ids, SparseMatrix
from sparsegnn.sparse.segments import add_into, entries_in, ranks, take


def select_rows(A: SparseMatrix, index: Ids) -> SparseMatrix:
    ids = _row_ids("index", index, A)
    return _picked(A, ids.shape[0], *entries_in(A.pattern, ids))


def slice_rows(A: SparseMatrix, index: slice) -> SparseMatrix:
    if not isinstance(index, slice):
        raise TypeError(f"index must be a slice, got {type(index).__name__}")
    span = range(*index.indices(A.shape[0]))
    return select_rows(A, torch.arange(len(span), device=A.device) * span.step + span.start)


def sample_rows(A: SparseMatrix, fanout: int, ids: Ids | None, replace: bool, bias: bool) -> SparseMatrix:
    rows = torch.arange(A.shape[0], device=A.device) if ids is None else _row_ids("ids", ids, A)
    if fanout < -1:
        raise ValueError(f"fanout must be at least 0, or -1 for all entries; got {fanout}")
    if bias and A.val.dim() != 1:
        raise ValueError(f"bias=True needs one number for each entry, got val of shape {list(A.val.shape)}")
    count, (place, entries) = rows.shape[0], entries_in(A.pattern, rows)
    weights = A.val.detach()[entries] if bias else torch.ones_like(place)
    if not place.is_cuda:  # the draws need float64, which devices such as MPS lack
        place, entries, weights = place.cpu(), entries.cpu(), weights.cpu()
    weights = weights.double()
    if bias:
        valid = ((weights >= 0) & weights.isfinite()).all()
        weights = provided(valid, weights, "bias=True needs values that are finite and at least 0")
        place, entries, weights = (x[weights > 0] for x in (place, entries, weights))
    if fanout >= 0:
        drawn = _with_repeats(place, weights, count, fanout) if replace else _distinct(place, weights, fanout)
        place, entries = place[drawn], entries[drawn]
    return _picked(A, count, place.to(A.device), entries.to(A.device))


def compact_rows(A: SparseMatrix, leading_indices: Ids | None) -> tuple[SparseMatrix, Tensor]:
    leading = _row_ids("leading_indices", [] if leading_indices is None else leading_indices, A)
    row = A.pattern.row
    times_leading = add_into(leading, A.shape[0], torch.ones_like(leading))
    leading = provided((times_leading <= 1).all(), leading, "leading_indices must not repeat")
    others = (csr_of(A.pattern).indptr.diff() > 0) & (times_leading == 0)
    kept = torch.cat([leading, others.nonzero()[:, 0]])
    labels = row.new_zeros(A.shape[0]).scatter(0, kept, torch.arange(kept.shape[0], device=A.device))
    structure = unchecked(labels[row], A.pattern.col, (kept.shape[0], A.shape[1]))
    return SparseMatrix(Pattern.wrap(structure), A.val), kept


def _distinct(place: Tensor, weights: Tensor, fanout: int) -> Tensor:
    """The first `fanout` of each group to finish a race of exponential clocks, with the weights as rates."""
    by_time = (torch.empty_like(weights).exponential_().log() - weights.log()).argsort()
    by_group = by_time[place[by_time].argsort(stable=True)]
    return by_group[ranks(place) < fanout].sort().values


def _with_repeats(place: Tensor, weights: Tensor, groups: int, fanout: int) -> Tensor:
    """`fanout` independent draws from each group that has members."""
    totals = add_into(place, groups, weights)
    bounds = (weights / totals[place]).cumsum(0)  # the k-th such group covers k to k + 1
    group = totals.nonzero()[:, 0]
    points = torch.rand(group.shape[0], fanout, dtype=bounds.dtype, device=place.device)
    drawn = torch.searchsorted(bounds, points + torch.arange(group.shape[0], device=place.device)[:, None])
    first, stop = (torch.searchsorted(place, group, right=right)[:, None] for right in (False, True))
    return drawn.clamp(first, stop - 1).flatten()  # rounding must not reach a neighbouring group


def _picked(A: SparseMatrix, rows: int, place: Tensor, entries: Tensor) -> SparseMatrix:
    structure = unchecked(place, structure_of(A.pattern).col[entries], (rows, A.shape[1]))
    return SparseMatrix(Pattern.wrap(structure), take(A.val, entries))


def _row_ids(name: str, ids: Any, A: SparseMatrix) -> Tensor:
    if isinstance(ids, (list, tuple, range)):
        ids = (
            torch.tensor(ids, device=A.device) if ids else torch.zeros(0, dtype=torch.int64, device=A.device)
        )
    check_index(name, ids)
    if ids.dim() != 1:
        raise ValueError(f"{name} must have shape [K], got {list(ids.shape)}")
    return in_range(ids.to(A.device), A.shape[0], name)
