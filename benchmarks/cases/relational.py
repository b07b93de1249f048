"""Layers with a weight for each relation, global pooling and a link decoder, after `accelerate`."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch.nn import Module

import sparsegnn
from benchmarks import peers
from benchmarks.registry import OURS, Case, Run, Settings, suite
from benchmarks.scripts import data as sets


def _step(model: Module, arguments: tuple[Any, ...], leaves: list[Tensor], swap: bool) -> Run:
    own = sparsegnn.accelerate(copy.deepcopy(model), strict=True) if swap else copy.deepcopy(model)

    def forward() -> Tensor:
        out = own(*arguments)
        return torch.cat([x for x in out.values() if x is not None]) if isinstance(out, dict) else out

    grad = torch.randn(forward().shape, generator=torch.Generator().manual_seed(0)).to(leaves[0])
    run = peers.training(forward, [*leaves, *own.parameters()], grad, compared=1)
    if swap:
        run()  # a graph's second step still derives what later ones reuse
    return run


def _sides(model: Module, arguments: tuple[Any, ...], leaves: list[Tensor]) -> dict[str, Callable[[], Run]]:
    return {name: partial(_step, model, arguments, leaves, name == OURS) for name in (OURS, "PyG")}


def _dgl_rgcn(layer: pyg.RGCNConv, x: Tensor, edge_index: Tensor, edge_type: Tensor) -> Run:
    """With its edges sorted by relation, and the mean's shares worked out in advance."""
    import dgl

    edge_type, order = edge_type.sort()
    source, target = edge_index[:, order]
    _, pair, counts = (target * layer.num_relations + edge_type).unique(
        return_inverse=True, return_counts=True
    )
    shares, graph = 1 / counts[pair, None].to(x), dgl.graph((source, target), num_nodes=len(x))
    graph.create_formats_()
    twin = dgl.nn.RelGraphConv(x.shape[1], layer.out_channels, layer.num_relations).to(x)
    twin.linear_r.W.data, twin.loop_weight.data = layer.weight.detach().clone(), layer.root.detach().clone()
    grad = torch.randn(len(x), layer.out_channels, generator=torch.Generator().manual_seed(0)).to(x)
    forward = partial(twin, graph, x, edge_type, shares, presorted=True)
    return peers.training(forward, [x, *twin.parameters()], grad, compared=1)


@suite
def rgcn(settings: Settings) -> Iterator[Case]:
    for nodes, triples, relations, width in (
        (8000, 30_000, 45, 32),
        (14_000, 140_000, 100, 64),
        (40_000, 90_000, 20, 100),
    ):
        data = sets.knowledge(nodes, triples, relations).to(settings.device)
        width = (settings.widths or [width])[0]
        x = torch.randn(nodes, width, device=settings.device, requires_grad=True)
        layer, arguments = (
            pyg.RGCNConv(width, width, 2 * relations).to(x),
            (x, data.edge_index, data.edge_type),
        )
        contenders = _sides(layer, arguments, [x])
        if settings.has("dgl"):
            contenders["DGL"] = partial(_dgl_rgcn, layer, *arguments)
        name = f"{nodes:,} nodes, {2 * triples:,} edges, {2 * relations} relations, width {width}"
        yield Case("RGCN layers", name, contenders, memory=True)


@suite
def heterogeneous(settings: Settings) -> Iterator[Case]:
    for graph, data in ("like DBLP", sets.bibliography()), ("like MovieLens", sets.ratings()):
        for kind in pyg.HGTConv, pyg.HANConv:
            for width in settings.widths or [64]:
                x = {
                    name: torch.randn(len(given), width, device=settings.device, requires_grad=True)
                    for name, given in data.x_dict.items()
                }
                layer = kind(width, width, data.metadata(), heads=4).to(settings.device)
                contenders = _sides(layer, (x, data.to(settings.device).edge_index_dict), list(x.values()))
                yield Case(
                    "HGT and HAN layers", f"{kind.__name__}, {graph}, width {width}", contenders, memory=True
                )


class Readout(Module):
    def __init__(self, pool: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.pool = pool

    def forward(self, x: Tensor, batch: Tensor) -> Tensor:
        return self.pool(x, batch)


@suite
def pooling(settings: Settings) -> Iterator[Case]:
    for graphs, nodes in (128, 3000), (64, 18_000), (1024, 100_000):
        batch = torch.randint(graphs, (nodes,), device=settings.device).sort()[0]
        x = torch.randn(nodes, (settings.widths or [128])[0], device=settings.device, requires_grad=True)
        for pool in pyg.global_add_pool, pyg.global_mean_pool, pyg.global_max_pool:
            yield Case(
                "Global pooling", f"{pool.__name__}, {nodes:,} nodes", _sides(Readout(pool), (x, batch), [x])
            )


@suite
def decoder(settings: Settings) -> Iterator[Case]:
    for graph in settings.graphs("pubmed", "skewed-50k-500k"):
        for width in settings.widths or [40, 128]:
            z = (torch.randn(graph.nodes, width, device=settings.device) * 0.1).requires_grad_()
            pairs = graph.edge_index[:, torch.randperm(graph.edges)]
            contenders = _sides(pyg.InnerProductDecoder(), (z, pairs), [z])
            yield Case("A dot-product decoder", f"{graph.name}, width {width}", contenders, memory=True)
