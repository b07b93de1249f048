"""SpMM and SDDMM as operators. Each is the other's derivative. Scales are constants."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsegnn.kernels import sum_dtype
from sparsegnn.ops.checks import check
from sparsegnn.ops.routing import Operator
from sparsegnn.pattern import AnyStructure

Needs = Sequence[bool]
Maybe = Tensor | None


def like_rows(structure: AnyStructure, x: Tensor) -> Tensor:
    return x.new_empty((structure.shape[0], *x.shape[1:]))


def like_entries(structure: AnyStructure, x: Tensor) -> Tensor:
    return x.new_empty((structure.nnz, *x.shape[1:-1]), dtype=sum_dtype(x.dtype))


def _keep_spmm(
    needs: Needs, out: Tensor, values: Maybe, x: Tensor, row_scale: Maybe, col_scale: Maybe, addend: Maybe
) -> tuple[Any, ...]:
    is_bias = addend is not None and addend.dim() < x.dim()
    return values, x if needs[0] else None, row_scale, col_scale, is_bias


def _spmm_backward(
    structure: AnyStructure,
    needs: Needs,
    grad: Tensor,
    values: Maybe,
    x: Maybe,
    row_scale: Maybe,
    col_scale: Maybe,
    is_bias: bool,
) -> tuple[Any, ...]:
    d_values = d_x = d_addend = None
    if needs[0] and needs[1] and not torch.is_grad_enabled():
        d_values, d_x = _SPMM_BACKWARD(structure, values, x, grad, row_scale, col_scale)
    else:
        if needs[0]:
            d_values = SDDMM(structure, grad, x, row_scale, col_scale)
        if needs[1]:
            d_x = SPMM(structure.T, values, grad, col_scale, row_scale, None)
    if needs[4]:
        d_addend = grad.sum(0) if is_bias else grad
    return d_values, d_x, None, None, d_addend


def _sddmm_backward(
    structure: AnyStructure,
    needs: Needs,
    grad: Tensor,
    a: Maybe,
    b: Maybe,
    row_scale: Maybe,
    col_scale: Maybe,
) -> tuple[Any, ...]:
    d_a = SPMM(structure, grad, b, row_scale, col_scale, None) if needs[0] else None
    d_b = SPMM(structure.T, grad, a, col_scale, row_scale, None) if needs[1] else None
    return d_a, d_b, None, None


SPMM = Operator(
    "spmm",
    "Tensor? values, Tensor x, Tensor? row_scale, Tensor? col_scale, Tensor? addend) -> Tensor",
    fake=lambda structure, values, x, *_: like_rows(structure, x),
    keep=_keep_spmm,
    backward=_spmm_backward,
)
SDDMM = Operator(
    "sddmm",
    "Tensor a, Tensor b, Tensor? row_scale, Tensor? col_scale) -> Tensor",
    fake=lambda structure, a, *_: like_entries(structure, a),
    keep=lambda needs, out, a, b, *scales: (a if needs[1] else None, b if needs[0] else None, *scales),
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
    return SPMM(structure.incidence, None, data, None, None, None)


def spread_rows(structure: AnyStructure, data: Tensor) -> Tensor:
    """Give each entry its row's data [N, ...]: [E, ...]. Unlike indexing, it has a repeatable backward."""
    if data.dim() > 2:
        return spread_rows(structure, data.flatten(1)).unflatten(1, data.shape[1:])
    check(structure, "data", data, (structure.shape[0], "F"))
    return SPMM(structure.incidence.T, None, data, None, None, None)


def row_sums(structure: AnyStructure, values: Maybe, dtype: torch.dtype) -> Tensor:
    """The sum of each row's values [E], or its number of entries: [N]."""
    if values is None:
        return count_power(structure, 1.0, dtype)
    ones = torch.ones(structure.shape[1], 1, dtype=dtype, device=structure.device)
    return SPMM(structure, values, ones, None, None, None).squeeze(1)


def count_power(structure: AnyStructure, exponent: float, dtype: torch.dtype) -> Tensor:
    """Each row's number of entries to the power 1, -0.5 or -1, and 0 for an empty row: [N]. It is cached."""
    return structure.derived(("counts", exponent, dtype), lambda: _COUNT_POWER(structure, exponent, dtype))
