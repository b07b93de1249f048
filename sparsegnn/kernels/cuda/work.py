# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs
"""Work lists: rows cut into segments of bounded length, built on the device without synchronising.

The host never learns how many segments or hubs there are. Lists are as long as they could ever need to be,
and hold padding: segments of row -1 and length 0.

Building them needs no prefix sum. Each row has a first segment. The others start at least `cut` positions apart,
so each stretch of `cut` positions has at most one, which belongs to the row in which the stretch begins.
"""

from functools import partial
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sparsegnn.kernels.cuda.indices import count_below, items
from sparsegnn.kernels.cuda.launchers import launcher
from sparsegnn.kernels.cuda.tiles import FLAT, MAX_WALKERS
from sparsegnn.kernels.entries import Entries

SHORTEST_CUT = 32
SEGMENTS = 1 << 15  # cuts are as long as leaves about this many segments, enough to fill a large GPU
# Short segments are sorted by length only this locally, as nearby rows share columns.
_WINDOW = tl.constexpr(1 << 12)


class Work(NamedTuple):
    """A segment is four int32: its row, first position, length, and the slot for its partial result.

    The slot is -1 if the segment is its whole row. Otherwise the row is a *hub*, with consecutive slots.
    """

    segments: Tensor  # [at least size, 4]
    size: int
    indices: Tensor | None  # the column at each position; None when it is the position itself
    order: Tensor | None  # likewise the entry
    slots: int
    hubs: "Work | None"  # one segment for each hub, whose positions are the hub's slots


@triton.jit
def _store_segments(segments, item, stored, live, row, start, length, slot):
    fields = segments + 4 * item
    tl.store(fields, tl.where(live, row, -1).to(tl.int32), stored)
    tl.store(fields + 1, tl.where(live, start, 0).to(tl.int32), stored)
    tl.store(fields + 2, tl.where(live, length, 0).to(tl.int32), stored)
    tl.store(fields + 3, tl.where(live, slot, -1).to(tl.int32), stored)


@partial(launcher, sizes=["rows", "stretches", "cut", "size", "hub_size"])
def _cut_rows(segments, keys, hubs, indptr, rows, stretches, cut, size, hub_size, T: tl.constexpr):
    item = items(T)
    stretch = item - rows
    is_later = (stretch >= 0) & (stretch < stretches)
    position = (stretch + 1) * cut  # the stretch at 0 has no later segment
    row = tl.where(is_later, count_below(indptr, rows, position + 1, is_later) - 1, item)
    exists = (item < rows) | is_later
    begin, end = tl.load(indptr + row, exists, 0), tl.load(indptr + row + 1, exists, 0)

    # A hub's parts are merged one after another, so none has more parts than a part has entries.
    row_cut = tl.maximum(tl.sqrt_rn((end - begin).to(tl.float32)).to(tl.int32), cut).to(tl.int64)
    part = tl.where(is_later, (position - begin + row_cut - 1) // row_cut, 0)
    start = begin + part * row_cut
    length = tl.minimum(end - start, row_cut)
    is_later &= (part > 0) & (start < end) & (start < position + cut)
    live = (item < rows) | is_later
    # A row may need one slot more than it has stretches, and only a row that has one can be a hub.
    first_slot = begin // cut + tl.minimum(row, begin // cut)
    slot = tl.where(end - begin > row_cut, first_slot + part, -1)
    _store_segments(segments, item, item < size, live, row, start, length, slot)
    parts, is_listed = (end - begin + row_cut - 1) // row_cut, (stretch >= 0) & (stretch < hub_size)
    _store_segments(hubs, stretch, is_listed, is_later & (part == 1), row, first_slot, parts, -1)

    # Walkers of one program advance together, so they should be equally long. Long segments start first.
    window = tl.where(length > cut // 2, 0, tl.minimum(item // _WINDOW + 1, 1 << 16))
    key = tl.where(live, (window << 14) - (length + 3) // 4, (1 << 31) - 1)
    tl.store(keys + item, key.to(tl.int32), item < size)


def work_of(entries: Entries) -> Work:
    """The work list of these entries, built once."""
    return entries.derived("triton work", lambda: _build(entries))


def _build(entries: Entries) -> Work:
    indptr, indices, order = entries.csr
    rows, nnz = entries.shape[0], entries.nnz
    cut = max(SHORTEST_CUT, nnz // SEGMENTS)
    stretches = max(nnz - 1, 0) // cut
    size, hub_size = (count + -count % MAX_WALKERS for count in (rows + stretches, stretches))
    segments, keys, merges = indptr.new_empty(size, 4), indptr.new_empty(size), indptr.new_empty(hub_size, 4)
    _cut_rows(
        FLAT, max(size, rows + hub_size), segments=segments, keys=keys, hubs=merges, indptr=indptr,
        rows=rows, stretches=stretches, cut=cut, size=size, hub_size=hub_size,
    )  # fmt: skip
    segments = segments.index_select(0, keys.argsort(stable=True))
    if not stretches:
        return Work(segments, rows, indices, order, slots=0, hubs=None)
    hubs = Work(merges, stretches, indices=None, order=None, slots=0, hubs=None)
    slots = nnz // cut + min(rows, nnz // cut)
    return Work(segments, rows + stretches, indices, order, slots, hubs)
