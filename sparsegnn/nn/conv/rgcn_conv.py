from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.fallback import Unsupported, with_fallback
from sparsegnn.nn.features import Features, dense, pair
from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.linear import affine
from sparsegnn.nn.relational import RelationalLayer
from sparsegnn.ops.products import reduce_rows
from sparsegnn.ops.typed import Typed, mean_shares, typed_spmm
from sparsegnn.pattern import Structure
from sparsegnn.pattern.checking import checked
from sparsegnn.pattern.structure import LIMIT

Inputs = Features | tuple[Features | None, Features] | None


def _convolve(layer: Any, x: Any, graph: Graph, edge_type: Tensor | None, is_fast: bool) -> Tensor:
    """`is_fast` says that the layer is a `FastRGCNConv`, which differs in details."""
    source, target = x if isinstance(x, tuple) else (x, x)
    if is_fast and layer._reduce not in ("sum", "mean"):
        raise Unsupported("FastRGCNConv has no such aggregation")
    if layer.weight.dtype is torch.float32 and torch.get_default_dtype() is torch.float64 and not is_fast:
        raise Unsupported("PyG widens its result to the default dtype")
    if _is_ids(source) and _is_ids(target) and (x is None or target is not None):
        layer._begin(layer.weight)
        sizes = [layer.in_channels_l if ids is None else len(ids) for ids in (source, target)]
        typed = layer._typed(graph, edge_type, *sizes, prefers_values=not is_fast)
        out = _embedded(layer, typed, None if is_fast else source)
        if layer.root is not None:
            out = out + (layer.root[: sizes[1]] if target is None else layer.root[target])
        return out if layer.bias is None else out + layer.bias

    layer._begin(layer.weight, source, target)
    source, target = pair(x)
    assert target is not None
    if source.shape[1] != layer.in_channels_l:
        raise Unsupported("its features have another width than its weights")
    out = _mapped(
        layer, layer._typed(graph, edge_type, source.shape[0], target.shape[0], not is_fast), source, target
    )
    out = out if layer.bias is None else out + layer.bias
    return out if layer.root is None else affine(target, layer.root.T, out)


def _is_ids(x: Any) -> bool:
    return x is None or (type(x) is Tensor and x.dtype is torch.int64 and x.dim() == 1)


def _mapped(layer: Any, typed: Typed, source: Features, target: Features) -> Tensor:
    x, weight = dense(source), layer.weight
    if layer.num_bases is not None:
        weight = (layer.comp @ weight.flatten(1)).unflatten(1, weight.shape[1:])
    if torch.is_grad_enabled() and (layer.root is None or target is not source or x is not source):
        x = x.clone()  # PyG's backward does not read it, so the caller may change it
    shares = mean_shares(typed, x.dtype) if layer._reduce == "mean" else None
    if layer._reduce in ("max", "min"):
        pairs = typed.pairs
        x, typed = reduce_rows(pairs.entries, None, x, layer._reduce), Typed(pairs.rows, pairs.types)
    if layer.num_blocks is None:
        return typed_spmm(typed, shares, x, weight)
    return typed_spmm(typed, shares, x.unflatten(1, weight.shape[1:3]), weight).flatten(1)


def _embedded(layer: Any, typed: Typed, ids: Tensor | None) -> Tensor:
    """For sources that are numbers of rows of the weights, which are never combined into [R, nodes, F]."""
    structure, weight, nodes = typed.structure, layer.weight, layer.in_channels_l
    if layer.num_blocks is not None or layer._reduce not in ("sum", "mean"):
        raise Unsupported("it has no features, and blocks or a maximum")
    shares = mean_shares(typed, weight.dtype) if layer._reduce == "mean" else None
    rows, relations = structure.shape[0], layer.num_relations
    if nodes * relations >= LIMIT and layer.num_bases is None:
        raise Unsupported("its weights have more rows than a pattern can")

    def build() -> Any:
        looked_up = structure.col if ids is None else ids.index_select(0, structure.col)
        try:
            by_node = checked(looked_up, typed.types.row, (nodes, relations))
        except IndexError as error:
            raise Unsupported("a node's number is outside its weights") from error
        if layer.num_bases is None:
            return Structure.of(structure.row, by_node.col * nodes + by_node.row, (rows, relations * nodes))
        # Each edge maps its relation's coefficients by its source's bases.
        return Typed(Structure.of(structure.row, typed.types.row, (rows, relations)), by_node)

    name = f"{nodes} embeddings, {layer.num_bases} bases"
    table = typed.derived(name, build) if ids is None else build()
    if layer.num_bases is None:
        return reduce_rows(table, shares, weight.flatten(0, 1), "sum")
    return typed_spmm(table, shares, layer.comp, weight.transpose(0, 1).contiguous())


class RGCNConv(RelationalLayer, torch_geometric.nn.RGCNConv):
    """x'_i = W_root x_i + sum_r W_r mean_{j in N_r(i)} x_j + b.

    >>> layer = RGCNConv(16, 4, num_relations=200)
    >>> layer(torch.randn(3, 16), torch.tensor([[0, 1], [1, 2]]), torch.tensor([7, 199])).shape
    torch.Size([3, 4])
    """

    @with_fallback
    def forward(self, x: Inputs, edge_index: Graph, edge_type: Tensor | None = None) -> Tensor:
        """From x [N, in_channels] and `edge_type` [E] to [N, out_channels].

        x may be the nodes' numbers [N], None for all of them, or a pair of sources and targets.
        """
        return _convolve(self, x, edge_index, edge_type, is_fast=False)


class FastRGCNConv(RelationalLayer, torch_geometric.nn.FastRGCNConv):
    """`RGCNConv` under its other name. Both run on the same kernels."""

    @with_fallback
    def forward(self, x: Inputs, edge_index: Graph, edge_type: Tensor | None = None) -> Tensor:
        """The arguments and the result are those of `RGCNConv`."""
        return _convolve(self, x, edge_index, edge_type, is_fast=True)
