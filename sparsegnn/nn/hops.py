"""A linear map of a fixed polynomial in the adjacency, as in SGC and SSGC."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sparsegnn.nn.adjacency import Adjacency
from sparsegnn.nn.linear import Features, affine, dense, is_dense, linear, maps_first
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
    if cached and _repays_caching(
        adjacency, x, len(coefficients) - 1, getattr(module, "out_channels", x.shape[-1])
    ):
        return linear(module, _remembered(adjacency, dense(x), coefficients, module))
    if not maps_first(adjacency, x, module, otherwise=False):
        return linear(module, polynomial(adjacency, dense(x), coefficients))
    out = polynomial(adjacency, affine(x, module.weight), coefficients)
    return out if module.bias is None else out + module.bias


def _repays_caching(adjacency: Adjacency, x: Features, hops: int, width_out: int) -> bool:
    """Whether everything is constant, and comparing x with a copy costs less than the hops."""
    if tracing() or transformed() or not is_dense(x) or not x.is_cpu:
        return False
    constant = (
        not any(t is not None and t.requires_grad for t in (x, adjacency.values)) and adjacency.mask is None
    )
    return constant and hops * adjacency.structure.nnz * min(2 * width_out, x.shape[-1]) > 2 * x.numel()


def _remembered(adjacency: Adjacency, x: Tensor, coefficients: Sequence[float], module: Any) -> Tensor:
    """The polynomial of this module's last call on this graph, if nothing has changed. It dies with either."""
    last: WeakKeyDictionary[Any, Any] = adjacency.structure.derived("smoothed", WeakKeyDictionary)
    inputs = [x] if adjacency.values is None else [x, adjacency.values]
    settings = (adjacency.reduce, adjacency.node_dim, list(coefficients), [tensor.dtype for tensor in inputs])
    old_settings, copies, result = last.get(module, (None, None, None))
    if settings != old_settings or not all(map(torch.equal, copies, inputs)):
        with torch.inference_mode(False):
            copies = [tensor.clone() for tensor in inputs]
            result = polynomial(adjacency, copies[0], coefficients)
        last[module] = settings, copies, result
    return result
