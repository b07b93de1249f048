"""Running a kernel over the rows of a sparse matrix.

A row kernel has the parameters `starts`, `stops`, `index`, `order` and `prefetch_below`. Row r has the CSR
positions starts[r] to stops[r]. A position below `prefetch_below` may prefetch the features of the one
`FEATURES_AHEAD` further on, and the values of the one `VALUES_AHEAD`.

A hub, a row too long for one thread, looks empty to the first launch. A second launch takes its segments as
rows of their own, and their results are merged in a fixed order.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsegnn.kernels.backend import sum_dtype
from sparsegnn.kernels.cpu.runtime.abi import Address
from sparsegnn.kernels.cpu.runtime.kernel import Kernel
from sparsegnn.kernels.cpu.runtime.threads import ROW_COST, Grid
from sparsegnn.kernels.entries import Csr, Entries
from sparsegnn.kernels.results import empty

FEATURES_AHEAD = 16
VALUES_AHEAD = 96
_CACHED_NUMBERS = 1 << 18  # gathers from fewer numbers than this need no prefetch
_BLOCK_COST = 512
_MAX_BLOCKS = 1024
_SEGMENT = 1 << 14
_MAX_SEGMENTS = 128

Tensors = Mapping[str, Tensor | None]  # by the name of the kernel's parameter
_NONE: dict[str, Any] = {}


class Hubs(NamedTuple):
    """K hubs, cut into S segments."""

    rows: Tensor  # [K]
    lengths: Tensor  # [K], each hub's number of segments
    owner: Tensor  # [S], each segment's row
    starts: Tensor  # [S]
    stops: Tensor  # [S]

    def reduce(self, parts: Tensor, how: str = "sum") -> Tensor:
        """From one row per segment to one per hub."""
        return torch.segment_reduce(parts, how, lengths=self.lengths)


class Plan(NamedTuple):
    """How a matrix's rows are shared out. It holds the tensors that its addresses point to."""

    csr: Csr
    stops: Tensor  # [N]; a hub's is its start
    addresses: tuple[Address, Address, Address, Address | None]  # of starts, stops, index and order
    cost: int
    blocks: int  # of the first launch; each segment is one more
    hubs: Hubs | None

    @property
    def all_blocks(self) -> int:
        """The blocks of both launches."""
        return self.blocks + (0 if self.hubs is None else len(self.hubs.owner))


def plan(entries: Entries) -> Plan:
    """The plan of these entries, made once."""
    return entries.derived("cpu plan", lambda: _plan(entries.csr, entries.shape[0], entries.nnz))


def _plan(csr: Csr, rows: int, nnz: int) -> Plan:
    indptr, index, order = csr
    cost = nnz + ROW_COST * rows
    hubs = _hubs(indptr, nnz)
    stops = indptr[1:] if hubs is None else indptr[1:].index_put((hubs.rows,), indptr[hubs.rows])
    addresses = (
        _address(indptr),
        _address(stops),
        _address(index),
        None if order is None else _address(order),
    )
    return Plan(csr, stops, addresses, cost, min(cost // _BLOCK_COST + 1, _MAX_BLOCKS), hubs)


def _address(x: Tensor) -> Address:
    return Address(x.data_ptr(), x.dtype)


def _hubs(indptr: Tensor, nnz: int) -> Hubs | None:
    longest = max(_SEGMENT, nnz // _MAX_SEGMENTS)
    if nnz <= longest:
        return None
    rows = (indptr.diff() > longest).nonzero()[:, 0]
    if not len(rows):
        return None
    begin, end = indptr[rows].long(), indptr[rows + 1].long()
    lengths = (end - begin + longest - 1) // longest
    hub = torch.repeat_interleave(lengths)
    place_in_hub = torch.arange(len(hub), device=hub.device) - (lengths.cumsum(0) - lengths)[hub]
    starts = begin[hub] + place_in_hub * longest
    stops = torch.minimum(starts + longest, end[hub])
    return Hubs(rows, lengths, rows[hub], starts.int(), stops.int())


def prefetch_limit(nnz: int, scattered: int) -> int:
    """`prefetch_below` for a kernel that jumps about in `scattered` numbers."""
    return nnz - VALUES_AHEAD if scattered > _CACHED_NUMBERS else 0


def add_parts(hubs: Hubs, outputs: Mapping[str, Tensor], parts: Mapping[str, Tensor]) -> None:
    """Merge hubs by adding the results of their segments."""
    for name, out in outputs.items():
        out[hubs.rows] = (out[hubs.rows] + hubs.reduce(parts[name])).to(out.dtype)


def over_rows(
    entries: Entries,
    passes: Sequence[tuple[Kernel, Mapping[str, int]]],
    *,
    width: int,
    shared: Mapping[str, Any],
    outputs: Tensors = _NONE,
    per_row: Tensors = _NONE,
    once: Tensors = _NONE,
    merge: Callable[[Hubs, Mapping[str, Tensor], Mapping[str, Tensor]], None] = add_parts,
    in_csr_order: bool = False,
    effort: int = 1,
) -> None:
    """Launch each kernel of `passes` with the arguments beside it, and with those given here by role.

    Args:
        width: The number of features that an entry gathers.
        shared: Arguments that a hub's segments get as they are.
        outputs: Results with one row per row of the matrix. Segments get their own, which go to `merge`.
        per_row: Inputs with one row per row of the matrix. A segment gets its hub's row.
        once: Inputs that count once for each row, so that segments do not get them.
        in_csr_order: Whether per-entry arguments are given by CSR position, not in entry order.
        effort: The cost of an entry, relative to SpMM.
    """
    _, _, (starts, stops, index, order), cost, blocks, hubs = plan(entries)
    rows, cols = entries.shape
    if in_csr_order:
        order = None
    prefetch_below = prefetch_limit(entries.nnz, cols * width + (0 if order is None else entries.nnz))
    common = {**shared, "index": index, "order": order, "prefetch_below": prefetch_below}

    grid = Grid(rows, blocks, cost * max(width, 16) * effort, starts.address)
    for kernel, span in passes:
        kernel.launch(grid, **common, starts=starts, stops=stops, **outputs, **per_row, **once, **span)
    if hubs is None:
        return

    count = len(hubs.owner)
    wanted = {name: x for name, x in outputs.items() if x is not None}
    parts = {name: empty((count, *x.shape[1:]), sum_dtype(x.dtype)) for name, x in wanted.items()}
    hub_rows = {name: x.index_select(0, hubs.owner) for name, x in per_row.items() if x is not None}
    grid = Grid(rows=count, blocks=count, work=cost * width, first_block=blocks)
    for kernel, span in passes:
        kernel.launch(grid, **common, starts=hubs.starts, stops=hubs.stops, **parts, **hub_rows, **span)
    merge(hubs, wanted, parts)
