"""What the typed product needs of a graph whose entries have types, and its form as batched dense products."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sparsegnn.kernels.entries import Entries

_TILE = 32  # pairs that share a copy of their type's weight, at the least


class Pairs(NamedTuple):
    """The P distinct (type, row) pairs of an N x M matrix, numbered in that order."""

    entries: Entries  # P x M: the matrix with each entry moved to its pair's row
    rows: Entries  # N x P, with an entry at (p's row, p)
    types: Entries  # R x P, with an entry at (p's type, p)


class TypedEntries(Protocol):
    """Entries with one of R types each."""

    @property
    def pairs(self) -> Pairs:
        """Their grouping by type and row."""


class Tiles(NamedTuple):
    """The pairs cut into T tiles of one size, each of one type. A type's last tile is padded."""

    pairs: Tensor  # [T, size], with P for padding
    slots: Tensor  # [P], where each pair is in `pairs`
    types: Tensor  # [T]

    def padded(self, x: Tensor) -> Tensor:
        """From [P, B, F] to [T, B, size, F], with zeros for padding."""
        return torch.cat([x, x.new_zeros(1, *x.shape[1:])])[self.pairs].transpose(1, 2)


def tiles_of(types: Entries, width: int) -> Tiles:
    """Tiles of `width` pairs or more, so that the copies of the weights are no larger than the features."""
    size = max(_TILE, min(width, types.nnz // max(types.shape[0], 1)))
    return types.derived(("tiles", size), lambda: _tiles(types, size))


def _tiles(types: Entries, size: int) -> Tiles:
    starts, of_pair = types.csr.indptr.long(), types.row.long()
    counts = (starts.diff() + size - 1) // size
    numbers = torch.arange(types.nnz, device=starts.device)
    slots = numbers + ((counts.cumsum(0) - counts) * size - starts[:-1])[of_pair]
    of_tile = torch.repeat_interleave(counts)
    pairs = slots.new_full((len(of_tile) * size,), types.nnz).index_put_((slots,), numbers)
    return Tiles(pairs.view(-1, size), slots, of_tile)
