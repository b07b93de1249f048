"""Work lists: rows cut into segments of bounded length, built on the device without synchronising.

The host never learns how many segments or hubs there are. Lists are as long as they could ever need to be,
and end in padding: segments of row -1 and length 0.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsegnn.kernels.entries import Entries

SHORTEST_CUT = 32
SEGMENTS = 1 << 15  # cuts are as long as leaves about this many segments, enough to fill a large GPU
WINDOW = 1 << 12  # short segments are sorted by length only this locally, as nearby rows share columns
MAX_WALKERS = 256  # lists are padded to a multiple of this, so that programs need no bounds check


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

    def arguments(self) -> dict[str, Tensor | None]:
        """The parameters that every row kernel starts with."""
        return {"segments": self.segments, "indices": self.indices, "order": self.order}


def work_of(entries: Entries) -> Work:
    """The work list of these entries, built once."""
    return entries.derived("triton work", lambda: _build(entries))


def _build(entries: Entries) -> Work:
    indptr, indices, order = entries.csr
    rows, nnz = entries.shape[0], entries.nnz
    cut = max(SHORTEST_CUT, nnz // SEGMENTS)
    count = rows + nnz // cut
    most_hubs = min(rows, nnz // (cut + 1))
    if not rows:
        return Work(indptr.new_empty(0, 4), 0, indices, order, slots=0, hubs=None)

    lengths = indptr.diff()
    # A hub's parts are merged one after another, so none has more parts than a part has entries.
    cuts = lengths.sqrt().int().clamp_(min=cut)
    parts = ((lengths - 1) // cuts).clamp_(min=0).add_(1)
    number, row, live = _repeat_rows(parts, count)
    cuts, lengths = cuts[row], lengths[row]
    skipped = torch.where(live, number * cuts, 0).int()
    length = torch.minimum(lengths - skipped, cuts) * live
    slots = torch.where(parts > 1, parts, 0)
    first_slot = slots.cumsum(0, dtype=torch.int32) - slots
    slot = torch.where((lengths > cuts) & live, first_slot[row] + number, -1).int()
    segments = torch.stack([torch.where(live, row, -1), indptr[row] + skipped, length, slot], 1)

    # Walkers of one program advance together, so they should be equally long. Long segments start first.
    window = torch.where(length > cut // 2, 0, torch.arange(len(row), device=row.device) // WINDOW + 1)
    key = torch.where(live, window * (1 << 20) - (length + 3) // 4, 1 << 62)
    segments = segments[key.argsort(stable=True)]
    if not most_hubs:
        return Work(segments, count, indices, order, slots=0, hubs=None)

    _, hub, live = _repeat_rows(parts > 1, most_hubs)
    merges = [torch.where(live, hub, -1), first_slot[hub], parts[hub] * live, torch.full_like(hub, -1)]
    hubs = Work(torch.stack(merges, 1), most_hubs, indices=None, order=None, slots=0, hubs=None)
    return Work(segments, count, indices, order, slots=nnz // cut + most_hubs, hubs=hubs)


def _repeat_rows(copies: Tensor, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """List each row `copies` times, then padding: which copy an item is, its row, and whether it exists."""
    ends = copies.cumsum(0)
    item = torch.arange(most + -most % MAX_WALKERS, device=copies.device)
    row = torch.searchsorted(ends, item, right=True, out_int32=True).clamp_(max=len(copies) - 1)
    return item - ends[row] + copies[row], row, item < ends[-1]
