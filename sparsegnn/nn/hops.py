"""A linear map of a fixed polynomial in the adjacency, as in SGC and SSGC."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sparsegnn.compat import tracing, under_functorch
from sparsegnn.kernels import matches_copy
from sparsegnn.nn import pyg
from sparsegnn.nn.adjacency import Adjacency
from sparsegnn.nn.features import Features, dense, is_dense
from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.layer import Layer
from sparsegnn.nn.linear import affine, linear, linear_before_aggregation, read_by_edges
from sparsegnn.ops.checks import cast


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


class SmoothingLayer(Layer):
    """What `SGConv` and `SSGConv` share."""

    @property
    def _maps_features(self) -> bool:
        return not self.cached

    def _smoothed_linear(
        self, graph: Graph, x: Features, edge_weight: Tensor | None, coefficients: Sequence[float]
    ) -> Tensor:
        """lin(polynomial(P, x)) for the normalised adjacency P, by the cheapest route."""
        follows_cache = self._follows_pyg_cache(graph)
        if follows_cache and (cache := pyg.cached_features(self)) is not None:
            return linear(self.lin, cache.detach())
        adjacency, lin = self._adjacency(graph, x, edge_weight).normalized(self.add_self_loops), self.lin
        if self.cached and follows_cache:
            smoothed = polynomial(adjacency, adjacency.widened(dense(x)), coefficients)
            pyg.cache_features(self, smoothed)
            return linear(lin, smoothed)
        width = getattr(lin, "out_channels", x.shape[-1])
        if self.cached and _repays_caching(adjacency, x, len(coefficients) - 1, width):
            return linear(lin, _remembered(adjacency, dense(x), coefficients, lin))
        # Without self-loops, a node's features may reach no result, and PyG's gradients ignore a NaN there.
        may_reorder = self.add_self_loops or not self._swapped
        if not (may_reorder and linear_before_aggregation(adjacency, x, lin, default=False, copies=True)):
            smoothed = polynomial(adjacency, dense(x), coefficients)
            return linear(lin, smoothed.clone() if smoothed is x and self._swapped else smoothed)
        out = polynomial(adjacency, affine(read_by_edges(adjacency, x), lin.weight), coefficients)
        return out if lin.bias is None else out + cast(lin.bias, out.dtype)


def _repays_caching(adjacency: Adjacency, x: Features, hops: int, width_out: int) -> bool:
    """Whether everything is constant, and comparing x with a copy costs less than the hops."""
    if tracing() or under_functorch() or not is_dense(x) or not x.is_cpu:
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
    if settings != old_settings or not all(map(matches_copy, copies, inputs)):
        with torch.inference_mode(False):
            copies = [tensor.clone() for tensor in inputs]
            result = polynomial(adjacency, copies[0], coefficients)
        last[module] = settings, copies, result
    return result
