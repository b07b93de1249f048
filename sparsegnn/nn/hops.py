"""A linear map of a fixed polynomial in the adjacency, as in SGC and SSGC."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsegnn.nn.adjacency import Adjacency
from sparsegnn.nn.linear import Features, affine, dense, linear, maps_first
from sparsegnn.pattern import tracing, transformed


def polynomial(adjacency: Adjacency, x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The sum of coefficients[k] * A^k x."""
    total = None
    for hop, coefficient in enumerate(coefficients):
        x = adjacency.apply(x) if hop else x
        if coefficient == 1 and total is None:
            total = x
        elif coefficient:
            total = x * coefficient if total is None else total.add(x, alpha=coefficient)
    return x * 0 if total is None else total


def smoothed_linear(
    adjacency: Adjacency, x: Features, coefficients: Sequence[float], module: Any, cached: bool
) -> Tensor:
    """module(polynomial(adjacency, x)) for a normalised adjacency, by the cheapest of three routes."""
    if cached and _repays_caching(adjacency, x, len(coefficients) - 1, module.out_channels):
        key = ("smoothed", adjacency.reduce, adjacency.node_dim, tuple(coefficients))
        return linear(module, _remembered(adjacency, dense(x), coefficients, key))
    if not maps_first(adjacency, x, module, otherwise=False):
        return linear(module, polynomial(adjacency, dense(x), coefficients))
    out = polynomial(adjacency, affine(x, module.weight), coefficients)
    return out if module.bias is None else out + module.bias


def _repays_caching(adjacency: Adjacency, x: Features, hops: int, width_out: int) -> bool:
    """Whether everything is constant, and comparing x with a copy costs less than the hops."""
    if (
        tracing()
        or transformed()
        or not isinstance(x, Tensor)
        or x.layout is not torch.strided
        or not x.is_cpu
    ):
        return False
    constant = (
        not any(t is not None and t.requires_grad for t in (x, adjacency.values)) and adjacency.mask is None
    )
    return constant and hops * adjacency.structure.nnz * min(2 * width_out, x.shape[-1]) > 2 * x.numel()


def _remembered(adjacency: Adjacency, x: Tensor, coefficients: Sequence[float], key: Hashable) -> Tensor:
    """The polynomial of the last call on this graph, if its features and weights were the same."""
    slot: list[tuple[list[Tensor], Tensor]] = adjacency.structure.derived(key, list)
    inputs = [x] if adjacency.values is None else [x, adjacency.values]
    for old, result in slot:
        if len(old) == len(inputs) and all(
            a.dtype == b.dtype and a.equal(b) for a, b in zip(old, inputs, strict=True)
        ):
            return result
    with torch.inference_mode(False):
        copies = [tensor.clone() for tensor in inputs]
        result = polynomial(adjacency, copies[0], coefficients)
    slot[:] = [(copies, result)]
    return result
