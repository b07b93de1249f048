from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.adjacency import Adjacency, Call, Form
from sparsegnn.nn.attention import attend
from sparsegnn.nn.fallback import Unsupported, with_fallback
from sparsegnn.nn.features import by_nonzeros
from sparsegnn.nn.graphs import Graph, parse
from sparsegnn.nn.linear import is_plain, linear
from sparsegnn.nn.relational import Relation, RelationalLayer
from sparsegnn.ops.scores import gat_score, head_dots


class HANConv(RelationalLayer, torch_geometric.nn.HANConv):
    """GAT's attention within each relation, then for each type of node a learned mix of its relations' results."""

    _maps_features = False  # which come in a dictionary
    _number_settings = ("negative_slope", "dropout")

    @with_fallback
    def forward(
        self,
        x_dict: dict[str, Tensor],
        edge_index_dict: dict[Relation, Graph],
        return_semantic_attention_weights: bool = False,
    ) -> Any:
        """From features [N, in_channels] for each type of node to [N, out_channels], or None if it is no target.

        With `return_semantic_attention_weights` the result is a pair, with the weights of the mixes.
        """
        self._begin(self.q, *x_dict.values())
        if self._reduce != "sum" or self._is_flipped or not all(map(len, x_dict.values())):
            raise Unsupported("it has another aggregation or flow, or a type without nodes")
        graphs = {
            relation: self._graph(graph, relation, x_dict) for relation, graph in edge_index_dict.items()
        }
        mapped = {
            kind: linear(self.proj[kind], by_nonzeros(x)).unflatten(1, (self.heads, -1))
            for kind, x in x_dict.items()
        }
        results: dict[str, list[Tensor]] = {kind: [] for kind in x_dict}
        for relation, adjacency in graphs.items():
            structure, name, v = adjacency.structure, "__".join(relation), mapped[relation[0]]
            (at_source,) = head_dots(structure, v, self.lin_src[name])
            (at_target,) = head_dots(structure, mapped[relation[2]], self.lin_dst[name])
            score = gat_score(structure, at_target, at_source, v, self.negative_slope)
            out, _ = attend(adjacency, score, v, self.dropout if self.training else 0.0)
            results[relation[2]].append(out.flatten(1).relu())
        mixes = {kind: self._mix(outs) if outs else (None, None) for kind, outs in results.items()}
        outs, weights = ({kind: mix[part] for kind, mix in mixes.items()} for part in (0, 1))
        return (outs, weights) if return_semantic_attention_weights else outs

    def _graph(self, graph: Graph, relation: Relation, x_dict: dict[str, Tensor]) -> Adjacency:
        try:
            form, structure, values = parse(graph, len(x_dict[relation[0]]), len(x_dict[relation[2]]), False)
        except (TypeError, ValueError, LookupError) as error:
            raise Unsupported(str(error), error) from None
        if form is not Form.EDGES:
            self._require_no_values(form, values)
        torch_masks = self._torch_masks and self.training and self.dropout > 0
        return Adjacency(
            structure, self.q.dtype, "sum", 0, Call(form, False, self._swapped, None, None, torch_masks)
        )

    def _mix(self, outs: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The mix, and its weights."""
        if is_plain(self.k_lin):
            # A lone relation weighs 1 whatever its score, so one node gives the same gradients, which are zeros.
            scored = outs if len(outs) > 1 else [outs[0][:1].detach()]
            summaries = torch.stack([linear(self.k_lin, out).tanh().mean(0) for out in scored])
        else:
            summaries = self.k_lin(torch.stack(outs)).tanh().mean(1)
        weights = (summaries * self.q).sum(-1).softmax(0)
        first, *others = weights.unbind()
        mixed = outs[0] * first
        for out, weight in zip(outs[1:], others, strict=True):
            mixed = torch.addcmul(mixed, out, weight)
        return mixed, weights
