"""A graph convolution and its gradients, as compositions of SpMM and dense products.

    out = sums @ weight.T + x @ root.T + addend,    sums = diag(row_scale) A diag(col_scale) x

x is [M, K], `weight` and `root` are [F, K], and `addend` is [F] or [N, F]. All are float32, or all float64. `root`
and `addend` may be None; `root` needs a square A.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from sparsegnn.kernels.entries import Entries

Maybe = Tensor | None

# In multiply-adds: gathering a number, and the further calls of the order that cannot be fused.
GATHER_COST = 8
CALLS_COST = 1 << 20


class Convolution(NamedTuple):
    """What is constant in a convolution."""

    widths: tuple[int, int]  # K and F
    row_scale: Maybe
    col_scale: Maybe
    adds_self: bool  # whether x is added to the sums, for a square A that comes first
    maps_first: bool  # whether the weight is applied before A, so that there are no sums
    keeps_sums: bool  # whether they are a second result, from which the weight's gradient is taken


class Kept(NamedTuple):
    """What backward reads. Each factor is None unless the gradient of the one it multiplies is needed."""

    values: Maybe
    weight: Maybe  # for x
    root: Maybe  # for x
    x: Maybe  # for the weight, or else
    sums: Maybe
    targets: Maybe  # x again, for the root


Gradients = tuple[Maybe, Maybe, Maybe, Maybe]  # of x, the weight, the root and a bias


class Products(Protocol):
    """The methods of `Backend` from which a convolution is composed."""

    def spmm(
        self, entries: Entries, values: Maybe, x: Tensor, row_scale: Maybe, col_scale: Maybe, addend: Maybe, /
    ) -> Tensor:
        """See `Backend.spmm`."""

    def matmul(self, a: Tensor, b: Tensor, addend: Maybe = None) -> Tensor:
        """See `Backend.matmul`."""

    def transposed_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """See `Backend.transposed_matmul`."""


def aggregate(products: Products, entries: Entries, how: Convolution, values: Maybe, x: Tensor) -> Tensor:
    """The sums."""
    return products.spmm(entries, values, x, how.row_scale, how.col_scale, x if how.adds_self else None)


def spread(products: Products, entries: Entries, how: Convolution, values: Maybe, grad: Tensor) -> Tensor:
    """The transpose of `aggregate`."""
    return products.spmm(
        entries.T, values, grad, how.col_scale, how.row_scale, grad if how.adds_self else None
    )


def convolve(
    products: Products,
    entries: Entries,
    how: Convolution,
    values: Maybe,
    x: Tensor,
    weight: Tensor,
    root: Maybe,
    addend: Maybe,
) -> tuple[Tensor, ...]:
    """The result, and the sums if they are kept."""
    if root is not None:
        addend = products.matmul(x, root.T, addend)
    if how.maps_first:
        mapped = products.matmul(x, weight.T)
        return (products.spmm(entries, values, mapped, how.row_scale, how.col_scale, addend),)
    sums = aggregate(products, entries, how, values, x)
    out = products.matmul(sums, weight.T, addend)
    return (out, sums) if how.keeps_sums else (out,)


def maps_before_spreading(entries: Entries, kept: Kept) -> bool:
    """Whether the gradient of x is cheaper as A.T (grad weight) than as (A.T grad) weight."""
    if kept.weight is None or kept.x is not None:  # whose product needs A.T grad
        return False
    (rows, cols), (width, inner) = entries.shape, kept.weight.shape
    return entries.nnz * (width - inner) * GATHER_COST + (cols - rows) * inner * width > CALLS_COST


def gradients(
    products: Products, entries: Entries, how: Convolution, kept: Kept, grad: Tensor, need_bias: bool
) -> Gradients:
    """The gradients for which `kept` has the factors."""
    values, weight, root, x, sums, targets = kept
    d_x = None if root is None else products.matmul(grad, root)
    d_weight = None if sums is None else products.transposed_matmul(grad, sums)
    if weight is not None and maps_before_spreading(entries, kept):
        below = spread(products, entries, how, values, products.matmul(grad, weight))
        d_x = below if d_x is None else below + d_x
    elif x is not None or weight is not None:
        spread_grad = spread(products, entries, how, values, grad)
        d_x = None if weight is None else products.matmul(spread_grad, weight, d_x)
        d_weight = d_weight if x is None else products.transposed_matmul(spread_grad, x)
    d_root = None if targets is None else products.transposed_matmul(grad, targets)
    return d_x, d_weight, d_root, grad.sum(0) if need_bias else None
