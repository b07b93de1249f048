"""What the attention layers share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.utils import scatter

from sparsegnn.kernels import sum_dtype
from sparsegnn.nn.adjacency import Adjacency
from sparsegnn.nn.graphs import Form, Graph, edge_index_of
from sparsegnn.nn.layer import Layer, Pair, pair
from sparsegnn.nn.linear import Features, linear
from sparsegnn.ops.checks import beside, cast, check
from sparsegnn.ops.dense import add, dropout
from sparsegnn.ops.linear import SPMM, count_power, spread_rows
from sparsegnn.ops.products import reduce_rows
from sparsegnn.ops.scores import SOFTMAX
from sparsegnn.ops.signs import positive
from sparsegnn.pattern import Pattern
from sparsegnn.pattern.modes import smaller
from sparsegnn.sparse import SparseMatrix, to_torch_sparse_coo, to_torch_sparse_csc, to_torch_sparse_csr
from sparsegnn.sparse.coalescing import coalesce

_NEGATIVE_WEIGHT = "an attention layer cannot use negative edge weights, but edge {index} has {value:g}"


def log_weights(adjacency: Adjacency) -> Tensor | None:
    """The bias that scales unnormalised attention by the edge weights. A weight of 0 masks its edge."""
    weights = adjacency.values
    if weights is None:
        return None
    absent = weights == 0 if adjacency.trusted else ~(positive(weights, _NEGATIVE_WEIGHT) | weights.isnan())
    return weights.masked_fill(absent, 1).log().masked_fill(absent, -torch.inf)


def can_fuse(adjacency: Adjacency, return_weights: bool | None = False) -> bool:
    return (
        not return_weights
        and adjacency.features is None
        and adjacency.mask is None
        and adjacency.reduce == "sum"
    )


def softmax(adjacency: Adjacency, scores: Tensor) -> Tensor:
    """Attention weights [E, H] from scores, under the edge weights."""
    scores, bias = cast(scores, adjacency.dtype), log_weights(adjacency)
    return SOFTMAX(adjacency.structure, scores if bias is None else scores + bias[:, None])


def weighted_sum(adjacency: Adjacency, weights: Tensor, v: Tensor, per_edge: Tensor | None = None) -> Tensor:
    """Aggregate weights[e] * (v[source] + per_edge[e]); v is [M, H, F] and per_edge [E, H, F]."""
    structure = adjacency.structure
    check(structure, "x", v, (structure.shape[1], weights.shape[1], "F"))
    if adjacency.mask is not None:
        weights = weights * adjacency.mask[:, None]
    if per_edge is None:
        return reduce_rows(structure, weights, v, adjacency.reduce)
    return reduce_rows(structure.incidence, weights, at_sources(adjacency, v) + per_edge, adjacency.reduce)


def at_sources(adjacency: Adjacency, x: Tensor) -> Tensor:
    """Each edge's row of x [M, H, F]: [E, H, F]."""
    return spread_rows(adjacency.structure.T, x.flatten(1)).unflatten(1, x.shape[1:])


class AttentionLayer(Layer):
    """A layer with `heads` heads of `out_channels`, optional edge features, and attention dropout."""

    bipartite = True
    unweighted = (Form.TORCH, Form.TORCH_SPARSE)

    def is_diverted(self, x: Features | Pair) -> bool:
        return len(pair(x)[0].shape) > 2 or self.detour() is not None

    def divert(self, x: Features | Pair, graph: Graph, **arguments: Any) -> Any:
        """PyG's path, or for features [B, N, F] one call for each of B."""
        source, target = pair(x)
        if not isinstance(source, Tensor) or source.dim() <= 2:
            return self.via_pyg(x, graph, **arguments)
        forward = next(c for c in type(self).__mro__ if c.__module__.startswith("sparsegnn.")).forward  # type: ignore[attr-defined]
        parts = [(s, None if target is None else target[i]) for i, s in enumerate(source)]  # type: ignore[index]
        results = [
            forward(self, part if isinstance(x, (tuple, list)) else part[0], graph, **arguments)
            for part in parts
        ]
        if isinstance(results[0], Tensor):
            return torch.stack(results)
        outs, returned = zip(*results, strict=True)
        if not isinstance(returned[0], tuple):
            return torch.stack(outs), list(returned)
        return torch.stack(outs), (returned[0][0], torch.stack([weights for _, weights in returned]))

    def attention_graph(
        self,
        graph: Graph,
        x: Features | Pair,
        edge_attr: Tensor | None,
        size: Any,
        loops: bool,
        return_weights: Any,
    ) -> Adjacency:
        """The adjacency, with edge features [E, D] only if the layer uses them, and with `loops` if asked."""
        adjacency = self.adjacency(graph, x, None, size, edge_attr)
        features = adjacency.features if self.lin_edge is not None else None
        if features is not None:
            features = features[:, None] if features.dim() == 1 else features
            check(adjacency.structure, "edge_attr", features, (adjacency.structure.nnz, "D"))
        adjacency.features = features
        if not loops:
            return adjacency
        looped = adjacency.with_loops(exact=not can_fuse(adjacency, return_weights))
        if looped.features is not None:
            looped.features = torch.cat([looped.features, self._loop_features(looped, looped.features)])
        return looped

    def _loop_features(self, looped: Adjacency, features: Tensor) -> Tensor:
        structure, fill = looped.structure, self.fill_value
        nodes = smaller(*structure.shape)
        if not isinstance(fill, str):
            return beside(features, 1.0 if fill is None else fill).expand(nodes, features.shape[1])
        # The features of the edges into edge_index[1] are combined, whatever the flow.
        side = structure.T if self.flow == "target_to_source" else structure
        if fill not in ("sum", "add", "mean"):
            return scatter(features, side.row.long()[: features.shape[0]], 0, side.shape[0], fill)[:nodes]
        # `scatter` would add in any order on a GPU. The loops themselves add zeros, and do not count.
        scale = None
        if fill == "mean":
            scale = 1 / (count_power(side, 1.0, sum_dtype(features.dtype)) - 1).clamp(min=1)
        padded = torch.cat([features, features.new_zeros(nodes, features.shape[1])])
        return SPMM(side.incidence, None, padded, scale, None, None)[:nodes]

    def split_heads(self, module: torch.nn.Module, x: Features) -> Tensor:
        return linear(module, x).view(-1, self.heads, self.out_channels)

    def residual_of(self, target: Features | None) -> Tensor | None:
        """Call it before the other linear maps: lazy ones draw their weights in the order of their calls."""
        return None if self.res is None or target is None else linear(self.res, target)

    def attend(
        self,
        graph: Graph,
        adjacency: Adjacency,
        fused: Callable[..., Tensor],
        scores: Callable[[], Tensor],
        v: Tensor,
        residual: Tensor | None,
        return_weights: Any,
    ) -> Any:
        """The result of GAT or GATv2: by `fused(edge_bias=, dropout=)` where it serves, else from `scores()`."""
        if can_fuse(adjacency, return_weights):
            return self.merge_heads(
                fused(edge_bias=log_weights(adjacency), dropout=self.drop_rate), residual, self.bias
            )
        weights = dropout(softmax(adjacency, scores()), self.drop_rate)
        out = self.merge_heads(weighted_sum(adjacency, weights, v), residual, self.bias)
        return (out, self.returned_weights(graph, adjacency, weights)) if return_weights else out

    @property
    def drop_rate(self) -> float:
        return self.dropout if self.training else 0.0

    def merge_heads(self, out: Tensor, *addends: Tensor | None) -> Tensor:
        """Concatenate or average the heads and add. The result is never what attention saved for backward."""
        merged = out = out.flatten(1) if self.concat else out.mean(1)
        for addend in addends:
            out = out if addend is None else add(out, addend)
        return out.clone() if out is merged and self.concat and out.requires_grad else out

    def returned_weights(
        self, graph: Graph, adjacency: Adjacency, weights: Any, as_matrix: bool = True
    ) -> Any:
        """Attention weights in the form that PyG gives for this kind of graph."""
        structure = adjacency.structure.T if self.flow == "target_to_source" else adjacency.structure
        if hasattr(graph, "sparse_sizes") and not isinstance(graph, Tensor):
            row, col = structure.row.long(), structure.col.long()
            return type(graph)(row=row, col=col, value=weights, sparse_sizes=structure.shape)
        if not isinstance(graph, Tensor) or graph.layout is torch.strided:
            return edge_index_of(structure, False), weights
        if not as_matrix:
            return graph, weights
        matrix = coalesce(SparseMatrix(Pattern.wrap(structure), weights))
        if graph.layout is torch.sparse_coo:
            adj = to_torch_sparse_coo(matrix).coalesce()
        else:
            adj = (to_torch_sparse_csr if graph.layout is torch.sparse_csr else to_torch_sparse_csc)(matrix)
        return adj, adj.values()
