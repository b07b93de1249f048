"""A graph convolution as one eager operator: an aggregation, its linear map, a root map and a bias."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsegnn.compat import without_autocast
from sparsegnn.kernels import backend_named, chosen, convolution
from sparsegnn.kernels.convolution import Convolution, Kept
from sparsegnn.kernels.reference import DIFFERENTIABLE
from sparsegnn.ops.routing import EagerOperator, Maybe, Needs
from sparsegnn.ops.spmm import scaled_spmm
from sparsegnn.pattern import Structure


def convolve(
    structure: Structure,
    how: Convolution,
    values: Maybe,
    x: Tensor,
    weight: Tensor,
    root: Maybe,
    addend: Maybe,
) -> Tensor:
    """See `kernels.convolution`. The arguments have been checked, `values` need no gradient, and autocast is off."""
    return _CONVOLVE.apply(structure, how, values, x, weight, root, addend)[0]


class _Operators:
    """`convolution.Products` with derivatives."""

    matmul, transposed_matmul = DIFFERENTIABLE.matmul, DIFFERENTIABLE.transposed_matmul

    def spmm(
        self, entries: Any, values: Maybe, x: Tensor, row_scale: Maybe, col_scale: Maybe, addend: Maybe
    ) -> Tensor:
        return scaled_spmm(entries, values, x, row_scale=row_scale, col_scale=col_scale, addend=addend)


def _keep(
    needs: Needs,
    results: Sequence[Tensor],
    how: Convolution,
    values: Maybe,
    x: Tensor,
    weight: Tensor,
    root: Maybe,
    addend: Maybe,
) -> tuple[Any, ...]:
    _, _, need_x, need_weight, need_root, _ = needs
    sums = results[1] if how.keeps_sums else None
    reads_x = need_weight and sums is None
    return (
        how,
        addend is not None and addend.dim() == 1,
        values if need_x or reads_x else None,
        weight if need_x else None,
        root if need_x else None,
        x if reads_x else None,
        sums,
        x if need_root else None,
    )


def _backward(
    structure: Structure,
    needs: Needs,
    grads: Sequence[Maybe],
    how: Convolution,
    is_bias: bool,
    *tensors: Maybe,
) -> tuple[Maybe, ...]:
    """The sums get a gradient of their own only in a second derivative."""
    grad, d_sums, kept = grads[0], grads[-1] if how.keeps_sums else None, Kept(*tensors)
    _, _, need_x, _, _, need_addend = needs
    d_x = d_weight = d_root = d_bias = None
    if grad is not None:
        device, need_bias = grad.device, need_addend and is_bias
        with without_autocast(device.type):
            if torch.is_grad_enabled() or chosen.name == DIFFERENTIABLE.name:
                found = convolution.gradients(_Operators(), structure, how, kept, grad, need_bias)
            else:
                found = backend_named(chosen.name, device).convolve_backward(
                    structure, how, kept, grad, need_bias
                )
        d_x, d_weight, d_root, d_bias = found
    if d_sums is not None and need_x:
        share = convolution.spread(_Operators(), structure, how, kept.values, d_sums)
        d_x = share if d_x is None else d_x + share
    return None, None, d_x, d_weight, d_root, grad if need_addend and not is_bias else d_bias


_CONVOLVE = EagerOperator("convolve", keep=_keep, backward=_backward)
