"""SpMM and SDDMM as operators. Each is the other's derivative. Scales are constants."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsegnn.kernels import like_entries, like_rows
from sparsegnn.ops.checks import check
from sparsegnn.ops.routing import Maybe, Needs, Operator
from sparsegnn.pattern import AnyStructure


def scaled_spmm(
    structure: AnyStructure,
    values: Maybe,
    x: Tensor,
    *,
    row_scale: Maybe = None,
    col_scale: Maybe = None,
    addend: Maybe = None,
) -> Tensor:
    """diag(row_scale) @ A @ diag(col_scale) @ x + addend, on checked arguments; see `Backend.spmm`."""
    return _SPMM.apply(structure, values, x, row_scale, col_scale, addend)


def scaled_sddmm(
    structure: AnyStructure, a: Tensor, b: Tensor, *, row_scale: Maybe = None, col_scale: Maybe = None
) -> Tensor:
    """row_scale[i] * (a[i] . b[j]) * col_scale[j] at each entry, on checked arguments; see `Backend.sddmm`."""
    return _SDDMM.apply(structure, a, b, row_scale, col_scale)


def spmm_gradients(
    backend: str,
    structure: AnyStructure,
    values: Tensor,
    x: Maybe,
    grad: Tensor,
    *,
    need_values: bool,
    need_x: bool,
) -> tuple[Maybe, Maybe]:
    """The differentiable gradients of an unscaled SpMM for its values and for x, on the backend of that name."""
    needs = _SpmmNeeds(values=need_values, x=need_x)
    d_values, d_x, *_ = _SPMM.differentiate(
        backend, structure, needs, grad, _keep_spmm(needs, grad, values, x)
    )
    return d_values, d_x


class _SpmmNeeds(NamedTuple):
    values: bool
    x: bool
    row_scale: bool = False
    col_scale: bool = False
    addend: bool = False


def _keep_spmm(
    needs: Needs,
    out: Tensor,
    values: Maybe,
    x: Any,
    row_scale: Maybe = None,
    col_scale: Maybe = None,
    addend: Maybe = None,
) -> tuple[Any, ...]:
    need_values, _, _, _, _ = needs
    is_bias = addend is not None and addend.dim() < x.dim()
    return values, x if need_values else None, row_scale, col_scale, is_bias


def _keep_sddmm(needs: Needs, out: Tensor, a: Tensor, b: Tensor, *scales: Maybe) -> tuple[Any, ...]:
    need_a, need_b, _, _ = needs
    return a if need_b else None, b if need_a else None, *scales


def _spmm_backward(
    structure: AnyStructure,
    needs: Needs,
    grad: Tensor,
    values: Maybe,
    x: Tensor,  # None unless the values need a gradient
    row_scale: Maybe,
    col_scale: Maybe,
    is_bias: bool,
) -> tuple[Any, ...]:
    need_values, need_x, _, _, need_addend = needs
    d_values = d_x = d_addend = None
    if need_values and need_x and not torch.is_grad_enabled():
        d_values, d_x = _SPMM_BACKWARD.apply(structure, values, x, grad, row_scale, col_scale)
    else:
        if need_values:
            d_values = scaled_sddmm(structure, grad, x, row_scale=row_scale, col_scale=col_scale)
        if need_x:
            d_x = scaled_spmm(structure.T, values, grad, row_scale=col_scale, col_scale=row_scale)
    if need_addend:
        d_addend = grad.sum(0) if is_bias else grad
    return d_values, d_x, None, None, d_addend


def _sddmm_backward(
    structure: AnyStructure,
    needs: Needs,
    grad: Tensor,
    a: Tensor,  # each is None unless the other needs a gradient
    b: Tensor,
    row_scale: Maybe,
    col_scale: Maybe,
) -> tuple[Any, ...]:
    need_a, need_b, _, _ = needs
    d_a = scaled_spmm(structure, grad, b, row_scale=row_scale, col_scale=col_scale) if need_a else None
    d_b = scaled_spmm(structure.T, grad, a, row_scale=col_scale, col_scale=row_scale) if need_b else None
    return d_a, d_b, None, None


_SPMM = Operator(
    "spmm",
    "Tensor? values, Tensor x, Tensor? row_scale, Tensor? col_scale, Tensor? addend) -> Tensor",
    fake=lambda structure, values, x, *_: like_rows(structure, x),
    keep=_keep_spmm,
    backward=_spmm_backward,
)
_SDDMM = Operator(
    "sddmm",
    "Tensor a, Tensor b, Tensor? row_scale, Tensor? col_scale) -> Tensor",
    fake=lambda structure, a, *_: like_entries(structure, a),
    keep=_keep_sddmm,
    backward=_sddmm_backward,
)
_SPMM_BACKWARD = Operator(
    "spmm_backward",
    "Tensor values, Tensor x, Tensor grad, Tensor? row_scale, Tensor? col_scale) -> (Tensor, Tensor)",
    fake=lambda structure, values, x, *_: (like_entries(structure, x), x.new_empty(x.shape)),
)
_COUNT_POWER = Operator(
    "count_power",
    "float exponent, ScalarType dtype) -> Tensor",
    fake=lambda structure, exponent, dtype: structure.base_row.new_empty(structure.shape[0], dtype=dtype),
)


def sum_rows(structure: AnyStructure, data: Tensor) -> Tensor:
    """Add per-entry data [E, F] within each row: [N, F]."""
    return scaled_spmm(structure.incidence, None, data)


def spread_rows(structure: AnyStructure, data: Tensor) -> Tensor:
    """Give each entry its row's data [N, ...]: [E, ...]. Unlike indexing, it has a repeatable backward."""
    if data.dim() > 2:
        return spread_rows(structure, data.flatten(1)).unflatten(1, data.shape[1:])
    check(structure, "data", data, (structure.shape[0], "F"))
    return scaled_spmm(structure.incidence.T, None, data)


def row_sums(structure: AnyStructure, values: Maybe, dtype: torch.dtype) -> Tensor:
    """The sum of each row's values [E], or its number of entries: [N]."""
    if values is None:
        return count_power(structure, 1.0, dtype)
    ones = torch.ones(structure.shape[1], 1, dtype=dtype, device=structure.device)
    return scaled_spmm(structure, values, ones).squeeze(1)


def count_power(structure: AnyStructure, exponent: float, dtype: torch.dtype) -> Tensor:
    """Each row's number of entries to the power 1, -0.5 or -1, and 0 for an empty row: [N]. It is cached."""
    return structure.derived(
        ("counts", exponent, dtype), lambda: _COUNT_POWER.apply(structure, exponent, dtype)
    )
