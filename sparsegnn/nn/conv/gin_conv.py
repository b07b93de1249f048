from typing import Any

import torch_geometric.nn
from torch import Tensor

from sparsegnn.compat import submodule, tracing, under_functorch
from sparsegnn.kernels import chosen
from sparsegnn.nn.adjacency import Form
from sparsegnn.nn.convolution import can_convolve, convolved
from sparsegnn.nn.fallback import REDUCTIONS, with_fallback
from sparsegnn.nn.features import Features, Pair, dense, pair
from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.layer import Layer, Size
from sparsegnn.nn.linear import network, plain_map, steps_of
from sparsegnn.ops.checks import WIDE_FLOATS

_MOST_AS_GIVEN = 1 << 16  # numbers in all messages


class GINConv(Layer, torch_geometric.nn.GINConv):
    """x'_i = nn((1 + eps) x_i + sum_j x_j)."""

    _takes_pairs = True
    _unweighted_forms = (Form.TORCH_SPARSE,)

    @with_fallback
    def forward(self, x: Features | Pair, edge_index: Graph, size: Size = None) -> Tensor:
        """From x [..., N, F] to what `nn` makes of [..., N, F].

        x may be a pair of sources [M, ...] and targets [N, ...]. If the targets are None, `size` is (M, N).
        """
        if size is None and (sums := self._sums_as_given(x, edge_index)) is not None:
            return network(steps_of(submodule(self, "nn")), sums)
        adjacency = self._adjacency(edge_index, x, size=size)
        source, target = pair(x)
        root = None if target is None else self._scaled(dense(target))
        steps = steps_of(submodule(self, "nn"))
        first = plain_map(steps[0]) if steps and (root is None or root is source) else None
        is_square = adjacency.structure.shape[0] == adjacency.structure.shape[1]
        if first is not None and can_convolve(adjacency, source, *first) and (root is None or is_square):
            out = convolved(adjacency, dense(source), *first, maps_first=False, adds_self=root is not None)
            return network(steps[1:], out)
        return network(steps, adjacency.apply(dense(source), root))

    def _sums_as_given(self, x: Any, graph: Any) -> Tensor | None:
        """What `nn` gets, by torch's own gather and scatter, if they take less time than finding the graph would."""
        if tracing() or not (self._is_usual(graph, x) and x.is_cpu and x.dtype in WIDE_FLOATS):
            return None
        if graph.shape[:-1] != (2,) or not 0 < graph.shape[1] * x.shape[1] <= _MOST_AS_GIVEN:
            return None
        if under_functorch() or chosen.name or REDUCTIONS[type(submodule(self, "aggr_module"))] != "sum":
            return None
        source, target = graph.clone().unbind()  # which backward reads
        try:
            messages = x.index_select(0, source)
            sums = self._scaled(x).scatter_add(0, target[:, None].expand_as(messages), messages)
        except (IndexError, RuntimeError):  # the usual path names the cause
            return None
        self._forget_last_call()
        return sums

    def _scaled(self, x: Tensor) -> Tensor:
        eps = self.eps
        readable = eps.is_cpu and not (eps.requires_grad or tracing() or under_functorch())
        is_zero = readable and eps.shape == (1,) and eps.dtype == x.dtype and eps.item() == 0
        return x if is_zero else (1 + eps) * x
