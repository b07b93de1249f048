"""Parts of a matrix. Each function works on rows, and gradients reach the values that it picks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsegnn.ops.compressed import csr_of
from sparsegnn.ops.conditions import checked_passthrough, in_range
from sparsegnn.ops.segments import add_into, entries_in, ranks, take
from sparsegnn.pattern import Pattern, structure_of
from sparsegnn.pattern.pattern import check_index, unchecked

Ids = Tensor | Sequence[int]


def select_rows(pattern: Pattern, values: Tensor, index: Ids) -> tuple[Pattern, Tensor]:
    """The rows that `index` [K] lists, as a K x M pattern and its values."""
    ids = _row_ids("index", index, pattern)
    return _picked(pattern, values, ids.shape[0], *entries_in(pattern, ids))


def slice_rows(pattern: Pattern, values: Tensor, index: slice) -> tuple[Pattern, Tensor]:
    """`select_rows` for the rows in a slice."""
    if not isinstance(index, slice):
        raise TypeError(f"index must be a slice, got {type(index).__name__}")
    span = range(*index.indices(pattern.shape[0]))
    return select_rows(
        pattern, values, torch.arange(len(span), device=pattern.device) * span.step + span.start
    )


def sample_rows(
    pattern: Pattern, values: Tensor, fanout: int, ids: Ids | None, *, replace: bool, bias: bool
) -> tuple[Pattern, Tensor]:
    """The rows `ids`, or all, each cut down to `fanout` random entries. With `bias` the values [E] are the odds."""
    device = pattern.device
    rows = torch.arange(pattern.shape[0], device=device) if ids is None else _row_ids("ids", ids, pattern)
    if fanout < -1:
        raise ValueError(f"fanout must be at least 0, or -1 for all entries; got {fanout}")
    if bias and values.dim() != 1:
        raise ValueError(f"bias=True needs one number for each entry, got val of shape {list(values.shape)}")
    count = rows.shape[0]
    place, entries = entries_in(pattern, rows)
    weights = values.detach()[entries] if bias else torch.ones_like(place)
    if not place.is_cuda:  # the draws need float64, which devices such as MPS lack
        place, entries, weights = place.cpu(), entries.cpu(), weights.cpu()
    weights = weights.double()
    if bias:
        valid = ((weights >= 0) & weights.isfinite()).all()
        weights = checked_passthrough(valid, weights, "bias=True needs values that are finite and at least 0")
        place, entries, weights = (x[weights > 0] for x in (place, entries, weights))
    if fanout >= 0:
        drawn = _with_repeats(place, weights, count, fanout) if replace else _distinct(place, weights, fanout)
        place, entries = place[drawn], entries[drawn]
    return _picked(pattern, values, count, place.to(device), entries.to(device))


def compact_rows(pattern: Pattern, leading_indices: Ids | None) -> tuple[Pattern, Tensor]:
    """The same entries without the empty rows, and the old number of each row. `leading_indices` come first."""
    rows, cols = pattern.shape
    leading = _row_ids("leading_indices", [] if leading_indices is None else leading_indices, pattern)
    row = pattern.row
    times_leading = add_into(leading, rows, torch.ones_like(leading))
    leading = checked_passthrough((times_leading <= 1).all(), leading, "leading_indices must not repeat")
    others = (csr_of(pattern).indptr.diff() > 0) & (times_leading == 0)
    kept = torch.cat([leading, others.nonzero()[:, 0]])
    labels = row.new_zeros(rows).scatter(0, kept, torch.arange(kept.shape[0], device=pattern.device))
    return Pattern.wrap(unchecked(labels[row], pattern.col, (kept.shape[0], cols))), kept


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


def _picked(
    pattern: Pattern, values: Tensor, rows: int, place: Tensor, entries: Tensor
) -> tuple[Pattern, Tensor]:
    structure = unchecked(place, structure_of(pattern).col[entries], (rows, pattern.shape[1]))
    return Pattern.wrap(structure), take(values, entries)


def _row_ids(name: str, ids: Any, pattern: Pattern) -> Tensor:
    if isinstance(ids, (list, tuple, range)):
        ids = (
            torch.tensor(ids, device=pattern.device)
            if ids
            else torch.zeros(0, dtype=torch.int64, device=pattern.device)
        )
    check_index(name, ids)
    if ids.dim() != 1:
        raise ValueError(f"{name} must have shape [K], got {list(ids.shape)}")
    return in_range(ids.to(pattern.device), pattern.shape[0], name)
