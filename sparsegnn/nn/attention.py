"""What the attention layers share."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.utils import scatter

from sparsegnn import ops
from sparsegnn.compat import parameter, saves_operands, smaller, submodule
from sparsegnn.kernels import sum_dtype
from sparsegnn.nn import pyg
from sparsegnn.nn.adjacency import Adjacency, Form
from sparsegnn.nn.compiled import repays_fusing
from sparsegnn.nn.fallback import Unsupported
from sparsegnn.nn.features import Features, Pair, pair
from sparsegnn.nn.graphs import Graph, with_attention_weights
from sparsegnn.nn.layer import Layer, Size
from sparsegnn.nn.linear import is_plain, linear, plain_map
from sparsegnn.ops.attention import attention_weights, fused_attention
from sparsegnn.ops.checks import as_tensor_like, cast, check
from sparsegnn.ops.conditions import positive
from sparsegnn.ops.dense import add, dropout
from sparsegnn.ops.formulas import Formula
from sparsegnn.ops.products import reduce_rows
from sparsegnn.ops.projection import project
from sparsegnn.ops.recorder import can_record
from sparsegnn.ops.scores import Score, scores_of
from sparsegnn.ops.spmm import count_power, scaled_spmm, spread_rows
from sparsegnn.pattern import Pattern

Attended = tuple[Tensor, tuple[Tensor, Tensor] | None]

_NEGATIVE_WEIGHT = "an attention layer cannot use negative edge weights, but edge {index} has {value:g}"
_BATCHED = "its features have a batch dimension"


def can_fuse(adjacency: Adjacency, return_weights: bool = False) -> bool:
    """Whether attention can run without storing anything per edge."""
    return (
        not return_weights
        and adjacency.features is None
        and adjacency.mask is None
        and adjacency.reduce == "sum"
        and not adjacency.call.torch_masks
    )


def attend(
    adjacency: Adjacency,
    score: Score,
    v: Tensor,
    p: float = 0.0,
    return_weights: bool = False,
    edge_keys: Tensor | None = None,
    edge_values: Tensor | None = None,
) -> Attended:
    """The mix [N, H, F] of v [M, H, F] and, unless it is fused, the weights [E, H] before and after dropout.

    `edge_keys` and `edge_values` have a row for each edge, which is added to its source's key and value.
    """
    structure, bias = adjacency.structure, _log_weights(adjacency)
    if can_fuse(adjacency, return_weights) and edge_values is None:
        return fused_attention(structure, score, v, bias, p), None
    weights = attention_weights(structure, scores_of(structure, score, edge_keys), bias)
    kept = dropout(weights, p, adjacency.call.torch_masks)
    masked = kept if adjacency.mask is None else kept * adjacency.mask[:, None]
    check(structure, "x", v, (structure.shape[1], weights.shape[1], "F"))
    if edge_values is not None:
        structure, v = structure.incidence, spread_rows(structure.T, v) + edge_values
    return reduce_rows(structure, masked, v, adjacency.reduce), (weights, kept)


def can_generate(adjacency: Adjacency, lin_edge: Any, return_weights: bool) -> bool:
    """Whether attention with edge features can and should run in generated kernels, which store nothing per edge."""
    if adjacency.features is None or not can_fuse(adjacency.replace(features=None), return_weights):
        return False
    structure = adjacency.structure
    return (
        is_plain(lin_edge)
        and can_record(structure.device)
        and repays_fusing(structure.nnz, len(lin_edge.weight))
    )


def attend_with_edge_features(
    adjacency: Adjacency, score: Formula, message: Formula, p: float, q: Tensor, k: Tensor, v: Tensor
) -> Attended:
    """`attend` for `score(q_i, k_j, features)` and `message(v_j, features)`."""
    bias = _log_weights(adjacency)

    def biased(q_i: Tensor, k_j: Tensor, features: Tensor) -> Tensor:
        return score(q_i, k_j, features) if bias is None else score(q_i, k_j, features) + bias[:, None]

    pattern = Pattern.wrap(adjacency.structure)
    return ops.attend(pattern, biased, message, p, q=q, k=k, v=v, features=adjacency.features), None


def _log_weights(adjacency: Adjacency) -> Tensor | None:
    """The bias that scales unnormalised attention by the edge weights. A weight of 0 masks its edge."""
    weights = adjacency.values
    if weights is None:
        return None
    absent = weights == 0
    if not adjacency.known_positive:
        absent = ~(positive(weights, _NEGATIVE_WEIGHT) | weights.isnan())
    return weights.masked_fill(absent, 1).log().masked_fill(absent, -torch.inf)


class AttentionLayer(Layer):
    """A layer with `heads` heads of `out_channels`, optional edge features, and attention dropout."""

    _takes_pairs = True
    _unweighted_forms = (Form.TORCH, Form.TORCH_SPARSE)

    def _fall_back(self, reason: str, arguments: dict[str, Any]) -> Any:
        """PyG's path or, for features [B, N, F], which PyG lacks, one call for each of B."""
        x = arguments["x"]
        source, target = pair(x)
        if not isinstance(source, Tensor) or source.dim() <= 2 or self._pyg_flattens_batches:
            return super()._fall_back(reason, arguments)
        # Not a subclass's `forward`, which has run already.
        forward = next(c for c in type(self).__mro__ if c.__module__.startswith("sparsegnn.")).forward  # type: ignore[attr-defined]
        results = []
        for number, part in enumerate(source):
            given = part if source is x else (part, None if target is None else target[number])  # type: ignore[index]
            results.append(forward(self, **{**arguments, "x": given}))
        if isinstance(results[0], Tensor):
            return torch.stack(results)
        outs, returned = zip(*results, strict=True)
        if not isinstance(returned[0], tuple):
            return torch.stack(outs), list(returned)
        return torch.stack(outs), (returned[0][0], torch.stack([weights for _, weights in returned]))

    @property
    def _pyg_flattens_batches(self) -> bool:
        """Whether PyG's result for [B, N, F], which takes it as B * N nodes, has to be given."""
        return False

    def _attention_graph(
        self,
        graph: Graph,
        x: Features | Pair,
        edge_attr: Tensor | None,
        size: Size,
        loops: bool,
        return_weights: bool,
    ) -> Adjacency:
        """The adjacency, with `loops` if asked, and with edge features [E, D] if the layer has `edge_dim`."""
        if len(pair(x)[0].shape) > 2:
            raise Unsupported(_BATCHED)
        adjacency = self._adjacency(graph, x, None, size, edge_attr)
        features = adjacency.features
        if features is not None:
            adjacency.features = self._edge_features(adjacency, features, edge_attr is not None)
        if not loops:
            return adjacency
        looped = adjacency.with_loops(exact=not can_fuse(adjacency, return_weights))
        if looped.features is not None:
            assert features is not None
            at_loops = self._loop_features(looped, looped.features, features.shape[1:])
            looped.features = torch.cat([looped.features, at_loops])
        return looped

    def _edge_features(self, adjacency: Adjacency, features: Tensor, is_argument: bool) -> Tensor | None:
        """`features` as [E, D], or None if the layer has no map for them."""
        if getattr(self, "lin_edge", None) is None:
            return None
        if isinstance(features, Tensor) and features.dim() == 1:
            features = features[:, None]
        elif isinstance(features, Tensor) and all(size == 1 for size in features.shape[1:-1]):
            features = features.flatten(1)
        try:
            check(adjacency.structure, "edge_attr", features, (adjacency.structure.nnz, "D"))
        except (TypeError, ValueError) as error:
            self._refuse(error)
        return features

    def _loop_features(self, looped: Adjacency, features: Tensor, shape: torch.Size) -> Tensor:
        """[nodes, D], from `fill_value` and the other edges' `features`, which the caller gave as [E, *shape]."""
        fill, nodes = self.fill_value, smaller(*looped.structure.shape)
        if not isinstance(fill, str):
            filled = as_tensor_like(features, 1.0 if fill is None else fill).expand(nodes, *shape)
            return filled.reshape(nodes, features.shape[1])
        # The features of the edges into edge_index[1] are combined, whatever the flow.
        side = looped.as_given
        if fill not in ("sum", "add", "mean"):
            return scatter(features, side.row.long()[: features.shape[0]], 0, side.shape[0], fill)[:nodes]
        # `scatter` would add in any order on a GPU. The loops themselves add zeros, and do not count.
        scale = None
        if fill == "mean":
            scale = 1 / (count_power(side, 1.0, sum_dtype(features.dtype)) - 1).clamp(min=1)
        padded = torch.cat([features, features.new_zeros(nodes, features.shape[1])])
        return scaled_spmm(side.incidence, None, padded, row_scale=scale)[:nodes]

    def _split_heads(self, module: torch.nn.Module, x: Features) -> Tensor:
        return linear(module, x).unflatten(-1, (self.heads, self.out_channels))

    def _projected(
        self,
        adjacency: Adjacency,
        x: Features | Pair,
        names: tuple[str, ...],
        *vectors: Tensor,
        skip: Any = None,
    ) -> tuple[Tensor, ...] | None:
        """`_split_heads` for the modules of those names, skip(x), and the first's `head_dots`; or None.

        It is one operator, for one feature matrix and plain linear maps.
        """
        maps: list[Any] = [plain_map(submodule(self, name)) for name in names]
        shapes: Any = ((self.heads, self.out_channels),) * len(names)
        if skip is not None:
            maps.append(plain_map(skip))
            shapes += ((self.heads * self.out_channels if self.concat else self.out_channels,),)
        return (
            None
            if any(found is None for found in maps)
            else project(adjacency.structure, x, maps, shapes, vectors)
        )

    def _edge_heads(self, features: Tensor) -> Tensor:
        """[E, heads, out_channels], for a formula."""
        mapped = torch.nn.functional.linear(features, self.lin_edge.weight, self.lin_edge.bias)
        return mapped.view(-1, self.heads, self.out_channels)

    @property
    def _drop_rate(self) -> float:
        return self.dropout if self.training else 0.0

    def _merge_heads(self, out: Tensor, dtype: torch.dtype, *addends: Tensor | None) -> Tensor:
        """Concatenate or average the heads and add. The result is never what attention saved for backward."""
        saved = out.flatten(1) if self.concat else None
        out = cast(out.mean(1) if saved is None else saved, dtype)
        for addend in addends:
            if addend is not None:
                out = add(out, addend)
        return out.clone() if out is saved and out.requires_grad and saves_operands() else out


class AdditiveAttentionLayer(AttentionLayer):
    """What GAT and GATv2 share."""

    _number_settings = ("negative_slope", "dropout")

    def _returns_weights(self, return_attention_weights: bool | None) -> bool:
        if self._swapped and pyg.RETURNS_WEIGHTS_FOR_FALSE:
            return isinstance(return_attention_weights, bool)
        return bool(return_attention_weights)

    def _residual(self, target: Features | None) -> Tensor | None:
        """Call it before the other linear maps: lazy ones draw their weights in the order of their calls."""
        res = submodule(self, "res")
        return None if res is None or target is None else linear(res, target)

    def _result(
        self,
        graph: Graph,
        adjacency: Adjacency,
        attended: Attended,
        att: Tensor,
        residual: Tensor | None,
        return_weights: bool,
    ) -> Any:
        """What `forward` returns. Under autocast, the parameter `att` widens the weights and so the result."""
        out, weights = attended
        dtype = torch.promote_types(out.dtype, att.dtype)
        out = self._merge_heads(out, dtype, residual, parameter(self, "bias"))
        if not return_weights:
            return out
        assert weights is not None
        return out, with_attention_weights(graph, adjacency, cast(weights[1], dtype), self.add_self_loops)
