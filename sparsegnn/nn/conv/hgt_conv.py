from itertools import accumulate
from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn.compat import has_own_hooks
from sparsegnn.nn.fallback import Unsupported, with_fallback
from sparsegnn.nn.features import by_nonzeros
from sparsegnn.nn.graphs import Graph, as_edge_index
from sparsegnn.nn.linear import linear
from sparsegnn.nn.relational import Relation, RelationalLayer, with_pairs_as_sources
from sparsegnn.ops.attention import fused_attention
from sparsegnn.ops.scores import dot_score
from sparsegnn.ops.typed import Typed, mapped_pairs
from sparsegnn.pattern import Structure
from sparsegnn.pattern.cache import cached


class HGTConv(RelationalLayer, torch_geometric.nn.HGTConv):
    """Dot-product attention over the edges of all relations, with keys and values mapped by each relation.

    The relations' edges form one graph, so the number of torch calls does not grow with theirs.
    """

    _maps_features = False  # which come in a dictionary

    @with_fallback
    def forward(self, x_dict: dict[str, Tensor], edge_index_dict: dict[Relation, Graph]) -> dict[str, Tensor]:
        """From features [N, in_channels] for each type of node to [N, out_channels] for each that is a target."""
        self._begin(self.k_rel.weight, *x_dict.values())
        if self._reduce != "sum" or self._is_flipped or not x_dict.keys() <= set(self.node_types):
            raise Unsupported("it has another aggregation or flow, or a type of node that it does not know")
        sizes = {kind: len(x_dict[kind]) for kind in self.node_types if kind in x_dict}
        typed = self._joined(edge_index_dict, sizes)
        heads = self.heads, self.out_channels // self.heads
        mapped = _by_type(self.kqv_lin, x_dict)
        parts = [mapped[kind].unflatten(1, (3, *heads)).unbind(1) for kind in sizes]
        keys, queries, values = (torch.cat(part) for part in zip(*parts, strict=True))

        priors = torch.cat([self.p_rel["__".join(relation)] for relation in edge_index_dict])
        numbers = torch.tensor(
            [self.edge_types_map[relation] for relation in edge_index_dict], device=keys.device
        )
        to_keys, to_values = (
            maps.weight.unflatten(0, (self.heads, -1)).transpose(0, 1).index_select(0, numbers)
            for maps in (self.k_rel, self.v_rel)
        )
        keys = mapped_pairs(typed.T, keys, to_keys * priors[:, :, None, None])
        structure = with_pairs_as_sources(typed)
        score = dot_score(structure, queries, keys, heads[1] ** -0.5)
        mixed = fused_attention(structure, score, mapped_pairs(typed.T, values, to_values), None, 0.0)

        by_kind = zip(sizes, mixed.flatten(1).split(list(sizes.values())), strict=True)
        activated = {kind: torch.nn.functional.gelu(x) for kind, x in by_kind if kind in self.dst_node_types}
        return {
            kind: torch.lerp(x_dict[kind], out, self.skip[kind].sigmoid())
            if out.shape == x_dict[kind].shape
            else out
            for kind, out in _by_type(self.out_lin, activated).items()
        }

    def _joined(self, graphs: dict[Relation, Graph], sizes: dict[str, int]) -> Typed:
        """The edges of all relations, between the nodes of all types. Relations count as in `graphs`."""
        numbers = [self.edge_types_map.get(relation, -1) for relation in graphs]
        if not graphs or numbers != sorted(numbers) or numbers[0] < 0:
            raise Unsupported("its relations are not those of its metadata in their order")
        if not all(relation[0] in sizes and relation[2] in sizes for relation in graphs):
            raise Unsupported("a relation has no features at one end")
        try:
            if self._swapped and not all(
                getattr(graph, "layout", None) is torch.strided for graph in graphs.values()
            ):
                raise Unsupported("it was given a sparse matrix")
            parts = [as_edge_index("HGTConv", graph, {}, False, False)[0] for graph in graphs.values()]
            sources, targets = torch.cat(parts, 1)
            joined = cached(targets, sources, (max(sizes.values()),) * 2, parts[0].untyped_storage())
        except (TypeError, ValueError, IndexError) as error:
            raise Unsupported(str(error), error) from None
        ranges = {
            kind: (stop - sizes[kind], stop)
            for kind, stop in zip(sizes, accumulate(sizes.values()), strict=True)
        }
        table = tuple(
            (part.shape[1], *ranges[target], *ranges[source])
            for (source, _, target), part in zip(graphs, parts, strict=True)
        )
        nodes = sum(sizes.values())
        return joined.derived(("relations", table, nodes), lambda: _renumbered(joined, table, nodes))

    @staticmethod
    def _swap_reason(layer: Any) -> str | None:
        maps = layer.k_rel, layer.v_rel
        plain = all(
            _is_stock(module, torch_geometric.nn.HeteroLinear) and module.bias is None for module in maps
        )
        return None if plain else "its relations' maps are replaced, or have hooks"


def _is_stock(module: Any, cls: type) -> bool:
    is_same = vars(type(module)).get("_unswapped_class", type(module)) is cls
    return is_same and not has_own_hooks(module) and "forward" not in vars(module)


def _by_type(module: Any, x_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """What a `HeteroDictLinear` gives. A lazy one has a hook."""
    if not _is_stock(module, torch_geometric.nn.HeteroDictLinear):
        return module(x_dict)
    return {
        kind: linear(lin, by_nonzeros(x_dict[kind])) for kind, lin in module.lins.items() if kind in x_dict
    }


def _renumbered(joined: Structure, table: tuple[tuple[int, ...], ...], nodes: int) -> Typed:
    """`table` has each relation's number of edges, and the start and stop of its targets and of its sources."""
    counts, *bounds = torch.tensor(table, dtype=torch.int32, device=joined.device).unbind(1)
    types = torch.repeat_interleave(counts, output_size=joined.nnz)
    first_row, row_stop, first_col, col_stop = (bound.index_select(0, types) for bound in bounds)
    row, col = joined.row + first_row, joined.col + first_col
    if ((row >= row_stop) | (col >= col_stop)).any():
        raise Unsupported("an edge has a node beyond those of its type")
    return Typed(Structure.of(row, col, (nodes, nodes)), Structure.of(types, types, (len(table), len(table))))
