"""Row maxima and minima. Their derivatives are SpMM and SDDMM over the terms that won."""

from typing import Any

import torch
from torch import Tensor

from sparsegnn.kernels import like_entries, like_rows
from sparsegnn.ops.routing import Maybe, Needs, Operator
from sparsegnn.pattern import AnyStructure

_GATE = "Tensor? gate_values, Tensor own, Tensor other, bool flipped"


def _transposed(gate_values: Maybe, own: Tensor, other: Tensor, flipped: bool) -> tuple[Any, ...]:
    return gate_values, other, own, not flipped


def _extremum_backward(
    structure: AnyStructure, needs: Needs, grad: Tensor, values: Maybe, x: Tensor, out: Tensor
) -> tuple[Any, ...]:
    gate = (None if values is None else values.detach(), out.detach(), x.detach(), False)
    with torch.no_grad():  # with neither values nor features, the product counts the terms that won
        ties = _GATED_SPMM.apply(structure, None, None, *gate).clamp_min_(1)
        ties = torch.where(out.isnan(), out, ties)  # no term won there, and all get NaN
    return *_gated_spmm_backward(structure, needs, grad / ties, values, x, *gate)[:2], None


def _gated_spmm_backward(
    structure: AnyStructure, needs: Needs, grad: Tensor, values: Maybe, x: Tensor, *gate: Any
) -> tuple[Any, ...]:
    need_values, need_x = needs[:2]
    d_values = _GATED_SDDMM.apply(structure, grad, x, *gate) if need_values else None
    d_x = _GATED_SPMM.apply(structure.T, values, grad, *_transposed(*gate)) if need_x else None
    return d_values, d_x, None, None, None, None


def _gated_sddmm_backward(
    structure: AnyStructure, needs: Needs, grad: Tensor, a: Tensor, b: Tensor, *gate: Any
) -> tuple[Any, ...]:
    need_a, need_b = needs[:2]
    d_a = _GATED_SPMM.apply(structure, grad, b, *gate) if need_a else None
    d_b = _GATED_SPMM.apply(structure.T, grad, a, *_transposed(*gate)) if need_b else None
    return d_a, d_b, None, None, None, None


EXTREMUM = Operator(
    "extremum",
    "Tensor? values, Tensor x, bool largest) -> Tensor",
    fake=lambda structure, values, x, largest: like_rows(structure, x),
    keep=lambda needs, out, values, x, largest: (values, x, out),
    backward=_extremum_backward,
)
_GATED_SPMM = Operator(
    "gated_spmm",
    f"Tensor? values, Tensor? x, {_GATE}) -> Tensor",
    fake=lambda structure, values, x, gate_values, own, *_: like_rows(structure, own),
    backward=_gated_spmm_backward,
)
_GATED_SDDMM = Operator(
    "gated_sddmm",
    f"Tensor a, Tensor b, {_GATE}) -> Tensor",
    fake=lambda structure, a, *_: like_entries(structure, a),
    backward=_gated_sddmm_backward,
)
