"""The CPU backend's kernels for arithmetic between two sparse matrices."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sparsegnn.kernels.entries import Csr, Entries

Run = tuple[Tensor, Tensor]  # the rows and columns of entries that are sorted by both, and distinct; int32


class Alignment(NamedTuple):
    """How two runs, a and b, interleave. It does not refer to them, and only the backend reads its tensors."""

    steps: Tensor  # a byte for each position in the union, which says who has an entry there
    segments: Tensor  # where each stretch of steps begins, so that threads can share them
    a_size: int
    b_size: int
    shared: int  # the number of positions at which both have an entry


class HostAlgebra(ABC):
    """A part of `HostBackend`."""

    @abstractmethod
    def run_length(self, entries: Entries, start: int) -> int:
        """The length of the run that begins at entry `start`."""

    @abstractmethod
    def align_runs(self, a: Run, b: Run) -> Alignment:
        """Compare the positions of two runs, neither of which is empty."""

    @abstractmethod
    def run_union(self, alignment: Alignment, a: Run, b: Run) -> Run:
        """The positions at which either run has an entry."""

    @abstractmethod
    def union_slots(self, alignment: Alignment, dtype: torch.dtype) -> Tensor:
        """The place in the union of each entry of a, then of each entry of b."""

    @abstractmethod
    def union_sum(self, alignment: Alignment, a_val: Tensor, b_val: Tensor) -> Tensor:
        """0 + a + b at each position of the union. Values are [E] or [E, D], all float32 or all float64."""

    @abstractmethod
    def run_intersection(self, alignment: Alignment, a: Run) -> tuple[Run, Tensor, Tensor]:
        """The positions at which both runs have an entry, and that entry in a and in b, as int32."""

    # C = A @ B for sparse A and B. Values are [E], all float32 or all float64.

    @abstractmethod
    def product(
        self,
        a: Entries,
        b: Entries,
        a_val: Tensor,
        b_val: Tensor,
        *,
        b_is_coalesced: bool,
        check_count: Callable[[int], None],
    ) -> tuple[Tensor, Csr, Tensor]:
        """C's entries, sorted and distinct: their rows, CSR and values. `check_count` may refuse their number."""

    @abstractmethod
    def product_values(self, a: Entries, b: Entries, c: Entries, a_val: Tensor, b_val: Tensor) -> Tensor:
        """C's values, with the same bits as from `product`."""

    @abstractmethod
    def product_left_gradient(
        self, a: Entries, b: Entries, c: Entries, b_val: Tensor, c_val: Tensor
    ) -> Tensor:
        """C @ B.T at A's entries."""
