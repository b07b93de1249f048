"""What a kernel may know about a sparse matrix's structure."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor

Result = TypeVar("Result")


class Csr(NamedTuple):
    """Entries grouped by row, in their given order within a row. All tensors are contiguous int32."""

    indptr: Tensor  # [N + 1]
    indices: Tensor  # [E], the column at each position
    order: Tensor | None  # [E], the entry at each position; None when position p holds entry p


class Copied(NamedTuple):
    """New, contiguous int32 indices that are in range, and what was learned while they were made."""

    row: Tensor
    col: Tensor
    loops: int | None  # the number on the diagonal, if it is known
    is_coalesced: bool | None = None  # whether they are sorted by row and column, and distinct
    derived: Mapping[Any, Any] = {}  # for `Entries.derived`, by (its key, whether it is the transpose's)


class Entries(Protocol):
    """The E entries of an N x M matrix. Every index is in range, and no tensor here is ever written to."""

    @property
    def row(self) -> Tensor:
        """Each entry's row: [E], int32."""

    @property
    def col(self) -> Tensor:
        """Each entry's column: [E], int32."""

    @property
    def shape(self) -> tuple[int, int]:
        """(N, M)."""

    @property
    def nnz(self) -> int:
        """E."""

    @property
    def csr(self) -> Csr:
        """The entries grouped by row."""

    @property
    def T(self) -> "Entries":
        """The same entries in the same order, with rows and columns swapped."""

    @property
    def incidence(self) -> "Entries":
        """The N x E matrix with an entry at (row[e], e): it reduces per-entry data by row."""

    def derived(self, key: Hashable, build: Callable[[], Result]) -> Result:
        """Return `build()`, computed once for these entries. The result must not refer back to them."""
