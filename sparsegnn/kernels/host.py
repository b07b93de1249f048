"""The further kernels of the CPU backend. Without it, callers use torch's own operators for these jobs."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from sparsegnn.kernels.backend import Backend
from sparsegnn.kernels.entries import Entries
from sparsegnn.kernels.host_algebra import HostAlgebra

WIDEST_HEAD = 512  # for a kernel that unrolls a whole head, whose compile time grows with the width


class Projection(NamedTuple):
    """The sizes of several linear maps of one input [N, inner]."""

    inner: int
    widths: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]  # of a row of each result, such as (heads, width of a head)
    vectors: int  # with which each head of the first result is multiplied


class HostBackend(Backend, HostAlgebra):
    """A backend with dense kernels and sparse-sparse algebra. The rules of `Backend` hold here too."""

    @abstractmethod
    def beats_blas(self, rows: int, inner: int, width: int) -> bool:
        """Whether our kernel is known to be the faster for [rows, inner] @ [inner, width]. `matmul` then uses it."""

    @abstractmethod
    def linear_backward(
        self, grad: Tensor, x: Tensor | None, weight: Tensor | None, need_bias: bool
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """grad @ weight, grad.T @ x and the sum of grad's rows, in one pass of our kernel. None leaves one out."""

    @abstractmethod
    def project(
        self,
        how: Projection,
        x: Tensor,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        vectors: Sequence[Tensor],
    ) -> tuple[Tensor, ...]:
        """Each x @ weight.T + bias, and then the first one's dot products [N, H] with each of `vectors` [1, H, F].

        It is for sizes that `fuses_convolution` admits, and heads of at most `WIDEST_HEAD` numbers.
        """

    @abstractmethod
    def project_backward(
        self,
        how: Projection,
        needs: Sequence[bool],
        grads: Sequence[Tensor],
        x: Tensor | None,
        v: Tensor | None,
        weights: Sequence[Tensor | None],
        vectors: Sequence[Tensor],
    ) -> list[Tensor | None]:
        """The gradients of x, the weights and the biases, as `needs` flags them, and of the vectors.

        v is the first result. A factor may be None if no gradient that is needed reads it.
        """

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
