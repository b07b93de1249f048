"""An aggregation with its linear maps. An eager call on dense features is one operator, and one autograd node."""

from typing import Any

import torch
from torch import Tensor

from sparsegnn.compat import autocast_dtype, under_functorch
from sparsegnn.kernels import backend_for
from sparsegnn.kernels.convolution import CALLS_COST, Convolution
from sparsegnn.nn.adjacency import Adjacency
from sparsegnn.nn.features import Features, dense
from sparsegnn.nn.linear import (
    affine,
    cost_of_mapping_first,
    linear,
    linear_before_aggregation,
    plain_map,
    read_by_edges,
)
from sparsegnn.ops.checks import are_plain, cast
from sparsegnn.ops.convolution import convolve
from sparsegnn.ops.spmm import count_power
from sparsegnn.pattern import Structure


def can_convolve(
    adjacency: Adjacency, x: Any, weight: Tensor, bias: Tensor | None, root: Tensor | None = None
) -> bool:
    """Whether `convolved` takes these. What it does not take, faulty input too, goes through separate operators."""
    structure, values, dtype = adjacency.structure, adjacency.values, adjacency.dtype
    if type(structure) is not Structure or under_functorch() or adjacency.mask is not None:
        return False
    device = structure.row.device
    if not (adjacency.is_linear and are_plain(dtype, device, x, weight, bias, root)):
        return False
    shape, widths = x.shape, weight.shape
    return (
        len(shape) == 2 == len(widths)
        and shape == (structure.shape[1], widths[1])
        and adjacency.node_dim in (0, -2)
        and (bias is None or bias.shape == widths[:1])
        and (root is None or (root.shape == widths and structure.shape[0] == shape[0]))
        and (values is None or not values.requires_grad)
        and autocast_dtype(device.type) is None
        and adjacency.message_dtype(dtype) is dtype
    )


def convolved(
    adjacency: Adjacency,
    x: Tensor,
    weight: Tensor,
    addend: Tensor | None,
    root: Tensor | None = None,
    *,
    maps_first: bool | None = None,
    may_keep_x: bool = False,
    adds_self: bool = False,
) -> Tensor:
    """(A x, and x if `adds_self`) @ weight.T + x @ root.T + addend, for what `can_convolve`.

    With `maps_first` None the cheaper order is taken. `may_keep_x` says that PyG's backward reads x itself, so that
    ours may too.
    """
    structure: Any = adjacency.structure
    width, inner = weight.shape
    if maps_first is None:
        cost = cost_of_mapping_first(adjacency, x, inner, width, copies=not may_keep_x)
        maps_first = cost < -CALLS_COST or (
            cost < 0 and not backend_for(x.device).fuses_convolution(structure.shape[0], inner, width)
        )
    if maps_first and not may_keep_x:
        x = read_by_edges(adjacency, x)  # type: ignore[assignment]
    # From x, the weight's gradient needs an aggregation of `grad`. That of x needs one anyway, if it is no wider.
    from_x = maps_first or (may_keep_x and x.requires_grad and width <= inner)
    keeps_sums = not from_x and weight.requires_grad and torch.is_grad_enabled()
    row_scale = (
        adjacency.row_scale if adjacency.reduce == "sum" else count_power(structure, -1.0, adjacency.dtype)
    )
    how = Convolution((inner, width), row_scale, adjacency.col_scale, adds_self, maps_first, keeps_sums)
    return convolve(structure, how, adjacency.values, x, weight, root, addend)


def neighbours_and_root(
    adjacency: Adjacency, source: Features, module: Any, target: Features | None, root: Any
) -> Tensor:
    """module(A source) + root(target), in the cheaper order. Either of the last two may be None."""
    has_root = target is not None and root is not None
    copies = not (has_root and target is source)  # otherwise PyG's backward reads the source itself too
    if (out := _in_one_operator(adjacency, source, module, target if has_root else None, root)) is not None:
        return out
    if not linear_before_aggregation(adjacency, source, module, default=False, copies=copies):
        out = linear(module, adjacency.apply(dense(source)))
        return linear(root, target, out) if has_root else out  # type: ignore[arg-type]
    mapped = affine(read_by_edges(adjacency, source) if copies else source, module.weight)
    bias = None if module.bias is None else cast(module.bias, mapped.dtype)  # as autocast would
    return adjacency.apply(mapped, linear(root, target, bias) if has_root else bias)  # type: ignore[arg-type]


def _in_one_operator(
    adjacency: Adjacency, source: Any, module: Any, target: Features | None, root: Any
) -> Tensor | None:
    """`neighbours_and_root`, or None. Targets other than the sources are mapped by an operator of their own."""
    found, own = plain_map(module), (None, None) if target is None else plain_map(root)
    if found is None or own is None or own[1] is not None:
        return None
    (weight, bias), root_weight = found, own[0]
    if target is None or target is source:
        if not can_convolve(adjacency, source, weight, bias, root_weight):
            return None
        may_keep_x = root_weight is not None and root_weight.requires_grad
        maps_first = None if may_keep_x or root_weight is None else False
        return convolved(
            adjacency, source, weight, bias, root_weight, maps_first=maps_first, may_keep_x=may_keep_x
        )
    if not (
        can_convolve(adjacency, source, weight, bias)
        and are_plain(adjacency.dtype, source.device, root_weight)
    ):
        return None
    if len(target.shape) != 2 or root_weight.shape[:-1] != weight.shape[:1]:  # type: ignore[union-attr]
        return None
    addend = affine(target, root_weight, bias)  # type: ignore[arg-type]
    if not are_plain(adjacency.dtype, source.device, addend) or len(addend) != adjacency.structure.shape[0]:
        return convolved(adjacency, source, weight, None) + addend
    return convolved(adjacency, source, weight, addend)
