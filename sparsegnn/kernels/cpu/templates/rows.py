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

PLAN = "cpu plan"  # its key among what is derived from entries
WALK = {name: name for name in ("starts", "stops", "index", "order", "prefetch_below")}  # for a chain's stage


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


Addresses = tuple[Address, Address, Address, Address | None]  # of starts, stops, index and order


class Plan:
    """How a matrix's rows are shared out. A hub's stop is its start."""

    __slots__ = ("addresses", "blocks", "cost", "hubs", "memory")

    def __init__(
        self, addresses: Addresses, memory: Any, rows: int, nnz: int, hubs: Hubs | None = None
    ) -> None:
        self.addresses = addresses
        self.memory = memory  # the tensors that they point to
        self.cost = nnz + ROW_COST * rows
        self.blocks = min(self.cost // _BLOCK_COST + 1, _MAX_BLOCKS)  # of the first launch
        self.hubs = hubs

    @property
    def all_blocks(self) -> int:
        """The blocks of both launches: each segment is one more."""
        return self.blocks + (0 if self.hubs is None else len(self.hubs.owner))


def plan(entries: Entries) -> Plan:
    """The plan of these entries, made once."""
    return entries.derived(PLAN, lambda: _plan(entries.csr, entries.shape[0], entries.nnz))


def _plan(csr: Csr, rows: int, nnz: int) -> Plan:
    indptr, index, order = csr
    hubs = _hubs(indptr, nnz)
    starts = int32s_of(indptr)
    stops = None if hubs is None else indptr[1:].index_put((hubs.rows,), indptr[hubs.rows])
    addresses = (
        starts,
        Address(starts.address + 4, torch.int32) if stops is None else int32s_of(stops),
        int32s_of(index),
        None if order is None else int32s_of(order),
    )
    return Plan(addresses, (csr, stops), rows, nnz, hubs)


def int32s_of(x: Tensor) -> Address:
    """The address of contiguous int32."""
    return Address(x.data_ptr(), torch.int32)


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


class Roles(NamedTuple):
    """What a hub's segments get for a kernel's parameters. Those not named here they get as they are."""

    outputs: tuple[str, ...] = ()  # with a row for each of the matrix. Segments get their own, for `merge`.
    per_row: tuple[str, ...] = ()  # inputs with such rows. A segment gets its hub's.
    once: tuple[str, ...] = ()  # inputs that count once for each row, so that segments do not get them
    merge: Callable[[Hubs, Mapping[str, Tensor], Mapping[str, Tensor]], None] = add_parts
    effort: int = 1  # the cost of an entry, relative to SpMM


Passes = Sequence[tuple[Kernel, Mapping[str, int]]]  # kernels, each with further arguments


def walking(
    entries: Entries, walk: Plan, width: int, arguments: dict[str, Any], is_ordered: bool = False
) -> int:
    """Add the first parameters of a row kernel to `arguments`, and return about how many numbers it touches.

    An entry gathers `width` features. `is_ordered` says that per-entry arguments are given by CSR position.
    """
    arguments["starts"], arguments["stops"], arguments["index"], order = walk.addresses
    nnz, scattered = entries.nnz, entries.shape[1] * width
    if order is not None and not is_ordered:
        arguments["order"] = order
        scattered += nnz
    arguments["prefetch_below"] = prefetch_limit(nnz, scattered)
    return walk.cost * (width if width > 16 else 16)


def grid_of(entries: Entries, walk: Plan, work: int) -> tuple[int, int, int, int, int]:
    """The `Grid` of the first launch, as a plain tuple, which is made sooner."""
    return entries.shape[0], walk.blocks, work, walk.addresses[0][0], 0


def over_rows(
    entries: Entries,
    passes: Passes,
    roles: Roles,
    width: int,
    arguments: dict[str, Any],
    is_ordered: bool = False,
) -> None:
    """Launch each of `passes` over all rows, hubs included. See `walking`, which changes `arguments`."""
    walk = plan(entries)
    work = walking(entries, walk, width, arguments, is_ordered) * roles.effort
    grid = grid_of(entries, walk, work)
    for kernel, span in passes:
        arguments.update(span)
        kernel.launch(grid, **arguments)
    if walk.hubs is not None:
        _over_hubs(walk.hubs, Grid(0, work=work, first_block=walk.blocks), passes, roles, arguments)


def _over_hubs(hubs: Hubs, grid: Grid, passes: Passes, roles: Roles, arguments: dict[str, Any]) -> None:
    count = len(hubs.owner)
    given = {name: x for name, x in arguments.items() if x is not None and name not in roles.once}
    outputs = {name: given[name] for name in roles.outputs if name in given}
    parts = {name: empty((count, *x.shape[1:]), sum_dtype(x.dtype)) for name, x in outputs.items()}
    given |= {name: given[name].index_select(0, hubs.owner) for name in roles.per_row if name in given}
    given |= parts | {"starts": hubs.starts, "stops": hubs.stops}
    for kernel, span in passes:
        kernel.launch(grid._replace(rows=count, blocks=count), **{**given, **span})
    roles.merge(hubs, outputs, parts)
