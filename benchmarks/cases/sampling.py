"""Neighbour sampling, alone and within a mini-batch epoch. Draws are random, so results are not compared."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch.nn import ModuleList
from torch_geometric.data import Data

import sparsegnn
from benchmarks import dgl_layers, peers
from benchmarks.graphs import Graph
from benchmarks.registry import OURS, Case, Run, Settings, suite
from sparsegnn.data import NeighborLoader

GRAPHS = ("pubmed", "skewed-170k-2300k", "skewed-20k-3800k")
SEEDS, BATCH, CLASSES = 16_384, 1024, 40


def _our_loader(graph: Graph, fanouts: list[int], **node_data: Tensor) -> NeighborLoader:
    data = Data(edge_index=graph.edge_index, num_nodes=graph.nodes, **node_data)
    return NeighborLoader(data, fanouts, torch.arange(graph.nodes)[:SEEDS], batch_size=BATCH, shuffle=True)


def _dgl_loader(graph: Graph, fanouts: list[int]) -> Any:
    """DGL lists fan-outs from the input layer. It draws anew at each hop for the nodes of earlier hops."""
    from dgl.dataloading import DataLoader, NeighborSampler

    seeds, sampler = torch.arange(graph.nodes)[:SEEDS], NeighborSampler(fanouts[::-1])
    # int64: on an int32 graph DGL 1.1.3 soon returns blocks that lack most edges, and crashes in backward.
    given = peers.dgl_graph(graph).long()
    given.create_formats_()
    return DataLoader(given, seeds, sampler, batch_size=BATCH, shuffle=True)


def _draining(make: Any, graph: Graph, fanouts: list[int]) -> Run:
    loader = make(graph, fanouts)
    return lambda: torch.tensor(sum(1 for _ in loader))


def _epoch(layers: ModuleList, batches: Any) -> Run:
    """`batches()` yields features, labels, and for each layer its graph and its number of targets."""
    optimizer = torch.optim.Adam(layers.parameters())

    def run() -> Tensor:
        for x, y, hops in batches():
            for layer, (hop, targets) in zip(layers, hops, strict=True):
                pair = (x, x[:targets])
                x = layer(pair, hop) if isinstance(hop, Tensor) else layer(hop, pair)
                x = x if layer is layers[-1] else x.relu()
            loss = torch.nn.functional.cross_entropy(x, y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.detach()

    return run


def _our_epoch(graph: Graph, fanouts: list[int], layers: ModuleList, x: Tensor, y: Tensor) -> Run:
    loader = _our_loader(graph, fanouts, x=x, y=y)

    def batches() -> Iterator[Any]:
        for batch in loader:
            edges, nodes = batch.num_sampled_edges, batch.num_sampled_nodes
            depths = range(len(fanouts), 0, -1)
            hops = [(batch.edge_index[:, : sum(edges[:depth])], sum(nodes[:depth])) for depth in depths]
            yield batch.x, batch.y[: batch.batch_size], hops

    return _epoch(sparsegnn.accelerate(copy.deepcopy(layers)), batches)


def _dgl_epoch(graph: Graph, fanouts: list[int], layers: ModuleList, x: Tensor, y: Tensor) -> Run:
    loader = _dgl_loader(graph, fanouts)

    def batches() -> Iterator[Any]:
        for inputs, seeds, blocks in loader:
            yield x.index_select(0, inputs), y[seeds], [(block, block.num_dst_nodes()) for block in blocks]

    return _epoch(ModuleList(dgl_layers.TWINS["SAGE"](layer)[0] for layer in layers), batches)


@suite
def sampling(settings: Settings) -> Iterator[Case]:
    if not settings.has("dgl"):
        return
    for graph in settings.graphs(*GRAPHS):
        for fanouts in ([10, 10], [15, 10, 5]):
            loaders = {OURS: _our_loader, "DGL": _dgl_loader}
            contenders = {name: partial(_draining, make, graph, fanouts) for name, make in loaders.items()}
            yield Case("Neighbour sampling", f"{graph.name}, fan-out {fanouts}", contenders, tolerance=None)


@suite
def minibatch_epoch(settings: Settings) -> Iterator[Case]:
    if not settings.has("dgl"):
        return
    for graph in settings.graphs(*GRAPHS):
        for width in settings.widths or (64,):
            x, y = torch.randn(graph.nodes, 100), torch.randint(CLASSES, (graph.nodes,))
            layers = ModuleList([pyg.SAGEConv(100, width), pyg.SAGEConv(width, CLASSES)])
            epochs = {OURS: _our_epoch, "DGL": _dgl_epoch}
            contenders = {
                name: partial(epoch, graph, [10, 10], layers, x, y) for name, epoch in epochs.items()
            }
            yield Case("Mini-batch SAGE epoch", f"{graph.name}, hidden {width}", contenders, tolerance=None)
