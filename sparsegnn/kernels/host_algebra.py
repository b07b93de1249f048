"""The CPU backend's kernels for arithmetic between two sparse matrices."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from sparsegnn.kernels.entries import Csr, Entries


class HostAlgebra(ABC):
    """A part of `HostBackend`."""

    # A run is a stretch of entries that are sorted by row and column, and distinct.

    @abstractmethod
    def run_length(self, entries: Entries, start: int) -> int:
        """The length of the run that begins at entry `start`."""

    @abstractmethod
    def run_union(self, entries: Entries, split: int) -> tuple[Tensor, Tensor, Tensor]:
        """For two runs that meet at `split`: the rows and columns of their union, and each entry's place in it."""

    @abstractmethod
    def run_intersection(self, a: Entries, b: Entries) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The rows and columns that two runs share, and the entry at each in `a` and in `b`."""

    # C = A @ B for sparse A and B. Values are [E], all float32 or all float64.

    @abstractmethod
    def product_entries(
        self, a: Entries, b: Entries, check_count: Callable[[int], None]
    ) -> tuple[Tensor, Csr]:
        """C's entries, sorted and distinct: their rows, and their CSR. `check_count` may refuse their number."""

    @abstractmethod
    def product_values(self, a: Entries, b: Entries, c: Entries, a_val: Tensor, b_val: Tensor) -> Tensor:
        """C's values."""

    @abstractmethod
    def product_left_gradient(
        self, a: Entries, b: Entries, c: Entries, b_val: Tensor, c_val: Tensor
    ) -> Tensor:
        """C @ B.T at A's entries."""
