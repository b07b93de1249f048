"""The further kernels of the CPU backend. Without it, callers use torch's own operators for these jobs."""

from abc import abstractmethod

from torch import Tensor

from sparsegnn.kernels.backend import Backend
from sparsegnn.kernels.entries import Entries
from sparsegnn.kernels.host_algebra import HostAlgebra


class HostBackend(Backend, HostAlgebra):
    """A backend with dense kernels and sparse-sparse algebra. The rules of `Backend` hold here too."""

    has_fast_matmul: bool  # whether `matmul` is as fast as BLAS, so that it gains on a large result's memory
    has_faster_matmul: bool  # whether it and `transposed_matmul` beat BLAS even within the cache

    @abstractmethod
    def matmul(self, a: Tensor, b: Tensor, addend: Tensor | None = None) -> Tensor:
        """A tall a [N, K] @ b [K, F] + addend, which is [F] or [N, F]. All are float32."""

    @abstractmethod
    def transposed_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """a.T @ b for a [N, K] and b [N, F] in float32."""

    @abstractmethod
    def add(self, x: Tensor, addend: Tensor) -> Tensor:
        """x + addend, which has x's dtype and broadcasts to x's shape."""

    @abstractmethod
    def dropout(self, x: Tensor, seed: int, p: float) -> Tensor:
        """Zero each number with probability p and rescale the rest. The mask depends on the seed and the shape."""

    @abstractmethod
    def dropout_at(self, entries: Entries, values: Tensor, seed: int, p: float) -> Tensor:
        """`values` under the mask that `dropout` draws for the dense matrix in which they stand at `entries`."""

    @abstractmethod
    def nonzeros(self, x: Tensor, most: int) -> tuple[Tensor, Tensor, Tensor] | None:
        """The int32 rows and columns and the values of a matrix's non-zeros, in order.

        It is None if there are more than `most`, or if one is not finite.
        """

    # Groups. The int64 `index` has not been checked: one out of range is an IndexError. F is at least 1.

    @abstractmethod
    def reduce_groups(self, x: Tensor, index: Tensor, groups: int, kind: str) -> tuple[Tensor, Tensor]:
        """The "sum", "max" or "min" of the rows of x [N, F] with each index, or 0 for none: [groups, F].

        Beside an extremum stands the number of rows that equal it, or NaN if it is NaN.
        """

    @abstractmethod
    def gather_groups(self, x: Tensor, index: Tensor, gate: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """x[index] for x [groups, F]; with a gate (own, best), times whether `own` equals best[index]."""

    @abstractmethod
    def transposed(self, x: Tensor) -> Tensor:
        """A contiguous x.T, in float32 or float64."""

    @abstractmethod
    def to_slab(self, x: Tensor, width: int) -> Tensor:
        """x.T for x [B, M], with zeros up to `width` columns. A slab of width 1 is a view."""

    @abstractmethod
    def from_slab(self, slab: Tensor, out: Tensor, bias: Tensor | None) -> None:
        """Fill the contiguous `out` with slab.T + bias, without the padding."""
