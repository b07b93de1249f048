"""How rows and features are cut into pieces of work.

A row kernel starts `(block, first, last, starts, stops, index, order, ahead)`: row r has the CSR positions
starts[r] to stops[r], and positions below `ahead` may prefetch features for the one `LOOKAHEAD`
further on, and values for the one `FAR_AHEAD`.

A hub, a row too long for one thread, looks empty to the first launch. A second launch takes its segments as
rows of their own, and their results are merged in a fixed order.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from sparsegnn.kernels.backend import sum_dtype
from sparsegnn.kernels.cpu.compiler import Kernel
from sparsegnn.kernels.cpu.frames import Argument, Int32s
from sparsegnn.kernels.cpu.lanes import REGISTER_BYTES
from sparsegnn.kernels.cpu.memory import empty
from sparsegnn.kernels.cpu.threads import ROW_COST, launch
from sparsegnn.kernels.entries import Csr, Entries

LOOKAHEAD, FAR_AHEAD = 16, 96
_CACHED_NUMBERS = 1 << 18  # gathers from fewer numbers than this need no prefetch
_TILE_REGISTERS = 8
_BLOCK_COST, _MAX_BLOCKS = 512, 1024
_SEGMENT, _MAX_SEGMENTS = 1 << 14, 128


class Hubs(NamedTuple):
    rows: Tensor  # [K]
    lengths: Tensor  # [K], each hub's number of segments
    owner: Tensor  # [S], each segment's row
    starts: Tensor  # [S]
    stops: Tensor  # [S]

    def reduce(self, parts: Tensor, how: str = "sum") -> Tensor:
        """From one row per segment to one per hub."""
        return torch.segment_reduce(parts, how, lengths=self.lengths)


class Plan(NamedTuple):
    csr: Csr
    stops: Tensor | None  # [N], where hubs make them differ from the next row's start
    addresses: tuple[Int32s | None, ...]  # of starts, stops, index and order
    cost: int
    blocks: int  # of the first launch; each segment is one more
    hubs: Hubs | None

    @property
    def all_blocks(self) -> int:
        return self.blocks + (0 if self.hubs is None else len(self.hubs.owner))


def plan(entries: Entries) -> Plan:
    return entries.derived("cpu plan", lambda: _plan(entries.csr, entries.shape[0], entries.nnz))


def _plan(csr: Csr, rows: int, nnz: int) -> Plan:
    cost = nnz + ROW_COST * rows
    blocks = min(cost // _BLOCK_COST + 1, _MAX_BLOCKS)
    indptr, index, order = csr
    starts_at, index_at = Int32s(indptr.data_ptr()), Int32s(index.data_ptr())
    order_at = None if order is None else Int32s(order.data_ptr())
    longest = max(_SEGMENT, nnz // _MAX_SEGMENTS)
    if nnz <= longest or not len(hubs := (indptr.diff() > longest).nonzero()[:, 0]):
        return Plan(csr, None, (starts_at, Int32s(starts_at + 4), index_at, order_at), cost, blocks, None)
    begin, end = indptr[hubs].long(), indptr[hubs + 1].long()
    lengths = (end - begin + longest - 1) // longest
    hub = torch.repeat_interleave(lengths)
    starts = (
        begin[hub]
        + (torch.arange(len(hub), device=hub.device) - (lengths.cumsum(0) - lengths)[hub]) * longest
    )
    segments = Hubs(hubs, lengths, hubs[hub], starts.int(), torch.minimum(starts + longest, end[hub]).int())
    stops = indptr[1:].index_put((hubs,), begin.int())
    return Plan(csr, stops, (starts_at, Int32s(stops.data_ptr()), index_at, order_at), cost, blocks, segments)


def add_parts(hubs: Hubs, outs: Sequence[Tensor | None], parts: Sequence[Tensor | None]) -> None:
    for out, part in zip(outs, parts, strict=True):
        if out is not None and part is not None:
            out[hubs.rows] = (out[hubs.rows] + hubs.reduce(part)).to(out.dtype)


def over_rows(
    entries: Entries,
    passes: Sequence[tuple[Kernel, Sequence[int]]],
    width: int,
    outs: Sequence[Tensor | None],
    own: Sequence[Tensor | None],
    shared: Sequence[Argument],
    once: Sequence[Tensor | None] = (),
    merge: Callable[..., None] = add_parts,
    in_order: bool = False,
    effort: int = 1,
) -> None:
    """Launch each (kernel, span) of `passes` with the further arguments `outs`, `own`, `shared`, `once`, span.

    `outs` and `own` have one row per row of the matrix. Segments get None for `once`. `width` is the number of
    features that an entry gathers, and `effort` its cost relative to SpMM.
    With `in_order`, per-entry arguments are given by CSR position.
    """
    (indptr, index, order), _, addresses, cost, blocks, hubs = plan(entries)
    if in_order:
        order, addresses = None, (*addresses[:3], None)
    rows, cols = entries.shape
    scattered = cols * width + (0 if order is None else entries.nnz)
    ahead = entries.nnz - FAR_AHEAD if scattered > _CACHED_NUMBERS else 0
    arguments = (*addresses, ahead, *outs, *own, *shared, *once)
    for kernel, span in passes:
        launch(kernel, (*arguments, *span), rows, blocks, cost * max(width, 16) * effort, indptr)
    if hubs is not None:
        count = len(hubs.owner)
        parts = [None if x is None else empty((count, *x.shape[1:]), sum_dtype(x.dtype)) for x in outs]
        mine = [None if x is None else x.index_select(0, hubs.owner) for x in own]
        arguments = (
            hubs.starts,
            hubs.stops,
            index,
            order,
            ahead,
            *parts,
            *mine,
            *shared,
            *[None] * len(once),
        )
        for kernel, span in passes:
            launch(kernel, (*arguments, *span), count, count, cost * width, first_block=blocks)
        merge(hubs, outs, parts)


def tile_size(dtype: torch.dtype) -> int:
    """How many numbers a kernel can accumulate in registers."""
    return _TILE_REGISTERS * max(REGISTER_BYTES, 32) // sum_dtype(dtype).itemsize


@cache
def heads_per_tile(heads: int, width: int, dtype: torch.dtype) -> int:
    """The most heads that fit in a tile and divide `heads`, and at least one."""
    most = min(heads, tile_size(dtype) // max(width, 1))
    return next((count for count in range(most, 1, -1) if heads % count == 0), 1)


@cache
def tiles(heads: int, width: int, dtype: torch.dtype) -> list[tuple[tuple[int, int, bool], tuple[int, ...]]]:
    """The launches that cover [heads, width] features with tiles of a bounded number of shapes.

    Each has the constants (heads of a tile, its width, whether it is the whole row) and the arguments
    (heads, width, begin, end), where begin and end bound the features of each head that it handles.
    """
    size = tile_size(dtype)
    if not heads or not width:
        return []
    if width <= size:
        group = heads_per_tile(heads, width, dtype)
        return [((group, width, group == heads), (heads, width, 0, width))]
    rest = width % size
    spans = [(size, 0, width - rest), (rest, width - rest, width)]
    return [((1, step, False), (heads, width, begin, end)) for step, begin, end in spans if step]
