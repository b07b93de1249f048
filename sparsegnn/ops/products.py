"""Sparse-dense products."""

from torch import Tensor

from sparsegnn.kernels import sum_dtype
from sparsegnn.ops.checks import alike, cast, check, coefficients
from sparsegnn.ops.extremum import EXTREMUM
from sparsegnn.ops.replay import replay
from sparsegnn.ops.spmm import count_power, scaled_sddmm, scaled_spmm
from sparsegnn.pattern import AnyStructure, Pattern, structure_of


def spmm(pattern: Pattern, values: Tensor | None, x: Tensor, reduce: str = "sum") -> Tensor:
    """Reduce values[e] * x[col[e]] over each row's entries. An empty row gives 0.

    Args:
        pattern: N x M with E entries.
        values: [E], [E, H] for one value per head, or None for ones.
        x: [M, F] or [M, H, F].
        reduce: "sum", "mean", "max" or "min". The mean divides by the number of entries, whatever their
            values. "max" and "min" pass NaN on, and share the gradient evenly among ties.

    Returns:
        [N, F] or [N, H, F], in the dtype of x.

    Example:
        >>> import torch
        >>> from sparsegnn import Pattern, ops
        >>> pattern = Pattern(torch.tensor([0, 0, 1]), torch.tensor([1, 2, 0]), (2, 3))
        >>> x = torch.tensor([[1.0], [10.0], [100.0]])
        >>> ops.spmm(pattern, torch.tensor([1.0, 2.0, 3.0]), x).tolist()
        [[210.0], [3.0]]
        >>> ops.spmm(pattern, None, x, reduce="mean").tolist()
        [[55.0], [1.0]]
    """
    call = replay(reduce, pattern, values, x) if reduce in ("sum", "mean") else None
    if isinstance(call, Tensor):
        return call
    structure = structure_of(pattern)
    cols, nnz = structure.shape[1], structure.nnz
    check(structure, "x", x, (cols, "F"), (cols, "H", "F"))
    if values is not None:
        shapes = [(nnz,), (nnz, x.shape[1])] if x.dim() == 3 else [(nnz,)]
        check(structure, "values", values, *shapes)
        given, values = values, coefficients("values", values, x)
        call = call if values is given else None
    if x.dim() == 3 and (values is None or values.dim() == 1):
        return reduce_rows(structure, values, x.flatten(1), reduce).unflatten(1, x.shape[1:])
    if call is not None:
        shares = count_power(structure, -1.0, sum_dtype(x.dtype)) if reduce == "mean" else None
        call.checked(lambda backend: backend.prepare_spmm(call.structure, values, x, shares))
    return reduce_rows(structure, values, x, reduce)


def reduce_rows(
    structure: AnyStructure, values: Tensor | None, x: Tensor, reduce: str, addend: Tensor | None = None
) -> Tensor:
    """`spmm` on checked arguments, plus `addend`."""
    if reduce == "sum":
        return scaled_spmm(structure, values, x, addend=addend)
    if reduce == "mean":
        shares = count_power(structure, -1.0, sum_dtype(x.dtype))
        return scaled_spmm(structure, values, x, row_scale=shares, addend=addend)
    if reduce not in ("max", "min"):
        raise ValueError(f"reduce must be 'sum', 'mean', 'max' or 'min', got {reduce!r}")
    out = cast(EXTREMUM.apply(structure, values, cast(x, sum_dtype(x.dtype)), reduce == "max"), x.dtype)
    return out if addend is None else out + addend


def sddmm(pattern: Pattern, a: Tensor, b: Tensor) -> Tensor:
    """out[e] = a[row[e]] . b[col[e]].

    Args:
        pattern: N x M with E entries.
        a: [N, F] or [N, H, F].
        b: [M, F] or [M, H, F].

    Returns:
        [E] or [E, H].

    Example:
        >>> import torch
        >>> from sparsegnn import Pattern, ops
        >>> pattern = Pattern(torch.tensor([0, 0, 1]), torch.tensor([1, 2, 0]), (2, 3))
        >>> ops.sddmm(pattern, torch.tensor([[1.0], [2.0]]), torch.tensor([[1.0], [10.0], [100.0]])).tolist()
        [10.0, 100.0, 2.0]
    """
    call = replay("sddmm", pattern, a, b)
    if isinstance(call, Tensor):
        return call
    structure = structure_of(pattern)
    rows, cols = structure.shape
    check(structure, "a", a, (rows, "F"), (rows, "H", "F"))
    check(structure, "b", b, (cols, *a.shape[1:]))
    if call is not None and a.dtype is b.dtype is sum_dtype(a.dtype):
        call.checked(lambda backend: backend.prepare_sddmm(call.structure, a))
    a, b = alike("a and b", a, b)
    return cast(scaled_sddmm(structure, a, b), a.dtype)
