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

    def number(self, index: Tensor, size: int) -> int:
        """The side of `index`, which is new unless the same memory has indexed as many rows before."""
        key = index.data_ptr(), index.stride(0), index.dtype, size
        if key not in self._numbers:
            self._numbers[key] = len(self.indices)
            self.indices.append(index)
            self.sizes.append(size)
        return self._numbers[key]

    def knows(self, index: Tensor) -> bool:
        """Whether `index` is a side already, of any size."""
        return any(key[:3] == (index.data_ptr(), index.stride(0), index.dtype) for key in self._numbers)

    def size(self, side: int) -> int:
        """The number of rows."""
        return self.edges if side == EDGE else self.sizes[side]

    def structure(self, rows: int, cols: int | None = None) -> Structure:
        """The checked structure of two sides. Any columns will do if none are asked for."""
        if cols is None:
            paired = (pair[pair[0] == rows] for pair in self._structures if rows in pair)
            cols = next(paired, next((side for side in range(len(self.sizes)) if side != rows), rows))
        if (cols, rows) in self._structures and (rows, cols) not in self._structures:
            return self._structures[cols, rows].T
        if (rows, cols) not in self._structures:
            shape = self.sizes[rows], self.sizes[cols]
            self._structures[rows, cols] = cached(
                self.indices[rows], self.indices[cols], shape, self._owners.get(rows)
            )
        return self._structures[rows, cols]

    def before_write(self, x: Tensor) -> None:
        """Copy the indices that share x's memory."""
        address = x.untyped_storage().data_ptr()
        for key, side in list(self._numbers.items()):
            if self.indices[side].untyped_storage().data_ptr() == address:
                self.indices[side], self._owners[side] = self.indices[side].clone(), x.untyped_storage()
                del self._numbers[key]
