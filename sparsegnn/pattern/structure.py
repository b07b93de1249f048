"""Checked, private indices, and everything that is derived from them once."""

from collections.abc import Callable, Hashable, MutableMapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparsegnn.compat import capturing, outside_transient_modes, unwrapped
from sparsegnn.kernels import Copied, Csr, backend_for
from sparsegnn.pattern.streams import Streams, has_streams

Result = TypeVar("Result")

LIMIT = 2**31 - 1  # on rows, columns and entries: indices are int32


class Memo(dict[Hashable, Any]):
    """What a structure and its transpose share. It never refers to them, so memory is freed without `gc`."""

    loops: int | None = None  # the number of entries on the diagonal, where known
    is_coalesced: bool | None = None  # whether the unflipped entries are sorted and distinct, where known
    streams: Streams | None = None  # on a GPU
    replays: dict[Any, Any] | None = None  # see `ops.replay`
    on_growth: Callable[[], None] | None = None  # tells the cache's budget


class Structure:
    """The implementation of `kernels.Entries`. Nothing here is checked, and users never see these tensors."""

    __slots__ = ("col", "flipped", "memo", "nnz", "row", "shape")

    def __init__(
        self, row: Tensor, col: Tensor, shape: tuple[int, int], memo: Memo, flipped: bool = False
    ) -> None:
        self.row = row
        self.col = col
        self.shape = shape
        self.nnz = row.shape[0]
        self.memo = memo
        self.flipped = flipped

    @staticmethod
    def of(row: Tensor, col: Tensor, shape: tuple[int, int], loops: int | None = None) -> "Structure":
        """A new structure that takes over int32 indices which are known to be in range."""
        check_size(shape, row.shape[0])
        memo = Memo()
        memo.loops = loops
        if has_streams(row):
            memo.streams = Streams(row.device)
            memo.streams.built((row, col))
        return Structure(row, col, shape, memo)

    @staticmethod
    def of_copies(copied: Copied, shape: tuple[int, int]) -> "Structure":
        """A new structure that takes over a backend's indices, and what it has derived from them."""
        row, col, loops, is_coalesced, derived = copied
        structure = Structure.of(row, col, shape, loops)
        structure.memo.is_coalesced = is_coalesced
        structure.memo.update(derived)
        return structure

    def derived(self, key: Hashable, build: Callable[[], Result]) -> Result:
        """`build()`, computed once for these entries. The result must not refer back to them."""
        memo = self.memo
        streams = memo.streams
        if streams is not None:
            streams.read(self)
        found = memo.get((key, self.flipped), _MISSING)
        if found is _MISSING:
            found = outside_transient_modes(build)
            if capturing(self.row):  # nothing is computed until the replay
                return found
            if streams is not None:
                streams.built(found)
            found = memo.setdefault((key, self.flipped), found)
            if memo.on_growth is not None:
                memo.on_growth()
        elif streams is not None and isinstance(found, MutableMapping):  # which its user fills later
            streams.protect(found)
        return found

    def on_this_stream(self) -> "Structure":
        """This structure, safe for the current CUDA stream to read even if it is freed before the reads run."""
        if self.memo.streams is not None:
            self.memo.streams.read(self)
        return self

    @property
    def device(self) -> torch.device:
        """Where the indices are."""
        return self.row.device

    @property
    def T(self) -> "Structure":
        """The same entries in the same order, with rows and columns swapped."""
        return Structure(self.col, self.row, (self.shape[1], self.shape[0]), self.memo, not self.flipped)

    @property
    def csr(self) -> Csr:
        """The entries grouped by row."""
        return self.derived("csr", lambda: backend_for(self.row.device).compress(self))

    @property
    def incidence(self) -> "Structure":
        """The N x E structure with an entry at (row[e], e)."""
        return self.derived(
            "incidence", lambda: Structure.of(self.row, self._count(self.nnz), (self.shape[0], self.nnz))
        )

    @property
    def may_have_loops(self) -> bool:
        """False if the diagonal is known to be empty."""
        return self.memo.loops != 0

    def with_loops(self) -> "Structure":
        """These entries, then (0, 0), (1, 1) and so on down the diagonal."""
        if self.flipped:
            return self.T.with_loops().T

        def build() -> Structure:
            check_size(self.shape, self.nnz + min(self.shape))
            return Structure.of_copies(backend_for(self.row.device).with_diagonal(self), self.shape)

        return self.derived("with loops", build)

    def off_diagonal(self) -> Tensor:
        """The numbers of the entries that are not on the diagonal."""
        off = self.row != self.col
        if self.memo.loops is None or off.is_cpu:
            return off.nonzero()[:, 0]
        # With a known count, the device does not have to report back.
        wanted = torch.arange(1, self.nnz - self.memo.loops + 1, device=off.device)
        return torch.searchsorted(off.cumsum(0), wanted)

    def without_loops(self, kept: Tensor | None = None) -> "Structure":
        """The entries off the diagonal, in order. `kept` is `off_diagonal()`, if the caller has it."""
        if not self.may_have_loops:
            return self
        if self.flipped:
            return self.T.without_loops().T

        def build() -> Structure:
            off = self.off_diagonal() if kept is None else unwrapped(kept)
            return Structure.of(
                self.row.index_select(0, off), self.col.index_select(0, off), self.shape, loops=0
            )

        return self.derived("without loops", build)

    def _count(self, stop: int) -> Tensor:
        return torch.arange(stop, dtype=torch.int32, device=self.row.device)


_MISSING: Any = object()


def check_size(shape: tuple[int, int], nnz: int) -> None:
    """Refuse sizes that int32 indices cannot hold."""
    if shape[0] >= LIMIT or shape[1] >= LIMIT or nnz >= LIMIT:
        raise ValueError(
            f"a pattern has fewer than {LIMIT:,} rows, columns and entries; got shape {shape} with {nnz:,} entries"
        )
