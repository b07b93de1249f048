"""The index vectors by which a formula gathers and scatters, and their checked structures."""

import torch
from torch import Tensor

from sparsegnn.formula import EDGE
from sparsegnn.pattern import Structure
from sparsegnn.pattern.cache import cached


class Sides:
    """Each side is a vector with an index for each edge, and the number of rows that it indexes."""

    def __init__(self, edges: int, device: torch.device) -> None:
        self.edges, self.device = edges, device
        self.indices: list[Tensor] = []
        self.sizes: list[int] = []
        self._numbers: dict[tuple[object, ...], int] = {}
        self._owners: dict[
            int, object
        ] = {}  # for a copied index, the memory by which the cache finds it again
        self._structures: dict[tuple[int, int], Structure] = {}

    @staticmethod
    def of(structure: Structure) -> "Sides":
        """Side 0 is the structure's rows, and side 1 its columns."""
        sides = Sides(structure.nnz, structure.device)
        sides.indices, sides.sizes = [structure.row, structure.col], list(structure.shape)
        sides._structures[0, 1] = structure
        return sides

    def number(self, index: Tensor, size: int, along: int = 0) -> int:
        """The side of `index`, which is new unless the same memory has indexed as many rows before.

        An `index` with more dimensions is the vector in dimension `along`, expanded.
        """
        stride = index.stride(along)
        key = index.data_ptr(), stride, index.dtype, size
        side = self._numbers.get(key)
        if side is None:
            side = self._numbers[key] = len(self.indices)
            self.indices.append(index if index.dim() == 1 else index.as_strided((self.edges,), (stride,)))
            self.sizes.append(size)
        return side

    def knows(self, index: Tensor) -> bool:
        """Whether `index` is a side already, of any size."""
        return any(key[:3] == (index.data_ptr(), index.stride(0), index.dtype) for key in self._numbers)

    def size(self, side: int) -> int:
        """The number of rows."""
        return self.edges if side == EDGE else self.sizes[side]

    def structure(self, rows: int, cols: int | None = None) -> Structure:
        """The checked structure of two sides. Any columns will do if none are asked for."""
        structures = self._structures
        if cols is None:
            cols = self._partner(rows)
        if (rows, cols) not in structures:
            if (cols, rows) in structures:
                return structures[cols, rows].T
            shape = self.sizes[rows], self.sizes[cols]
            structures[rows, cols] = cached(
                self.indices[rows], self.indices[cols], shape, self._owners.get(rows)
            )
        return structures[rows, cols]

    def _partner(self, side: int) -> int:
        """One with which `side` has a structure already, or else the first other side, or else itself."""
        for rows, cols in self._structures:
            if side in (rows, cols):
                return cols if side == rows else rows
        return int(side == 0 and len(self.sizes) > 1)

    def before_write(self, x: Tensor) -> None:
        """Copy the indices that share x's memory."""
        address = x.untyped_storage().data_ptr()
        for key, side in list(self._numbers.items()):
            if self.indices[side].untyped_storage().data_ptr() == address:
                self.indices[side], self._owners[side] = self.indices[side].clone(), x.untyped_storage()
                del self._numbers[key]
