"""The loaders, alone and within a mini-batch epoch. Draws are random, so samples are not compared."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch_geometric.loader
import torch_geometric.nn as pyg
from torch import Tensor
from torch.nn import ModuleList
from torch_geometric.data import Data, HeteroData, InMemoryDataset

import sparsegnn
from benchmarks import dgl_layers, peers
from benchmarks.graphs import Graph, named
from benchmarks.registry import OURS, Case, Run, Settings, suite
from benchmarks.scripts import data as sets
from sparsegnn.data import DataLoader, LinkNeighborLoader, NeighborLoader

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


def _papers(scale: float) -> HeteroData:
    """Like ogbn-mag at a `scale` of 1, with the reverse of each relation."""
    sizes = {"paper": 736_000, "author": 1_135_000, "field": 60_000, "institution": 8700}
    counts = {
        ("paper", "paper"): 5.4e6,
        ("author", "paper"): 7.1e6,
        ("paper", "field"): 7.5e6,
        ("author", "institution"): 1e6,
    }
    data = HeteroData({kind: {"num_nodes": int(size * scale)} for kind, size in sizes.items()})
    for (source, target), count in counts.items():
        edges = sets.links(data[source].num_nodes, data[target].num_nodes, int(count * scale))
        data[source, f"{source}_{target}", target].edge_index = edges
        data[target, f"rev_{source}_{target}", source].edge_index = edges.flip(0)
    return data


def _dgl_heterograph(data: HeteroData) -> Any:
    import dgl

    edges = {relation: tuple(edge_index) for relation, edge_index in data.edge_index_dict.items()}
    graph = dgl.heterograph(edges, data.num_nodes_dict)
    graph.create_formats_()
    return graph


def _hetero_nodes(data: HeteroData, fanouts: list[int], ours: bool) -> Any:
    from dgl import dataloading

    seeds = torch.arange(data["paper"].num_nodes)[:SEEDS]
    if ours:
        return NeighborLoader(data, fanouts, ("paper", seeds), batch_size=BATCH, shuffle=True)
    sampler = dataloading.NeighborSampler(fanouts[::-1])
    return dataloading.DataLoader(
        _dgl_heterograph(data), {"paper": seeds}, sampler, batch_size=BATCH, shuffle=True
    )


def _hetero_links(data: HeteroData, fanouts: list[int], ours: bool) -> Any:
    """One negative for each link, with another target, as DGL's uniform sampler draws it."""
    from dgl import dataloading

    relation = ("author", "author_paper", "paper")
    chosen = torch.randperm(data[relation].num_edges, generator=torch.Generator().manual_seed(0))[
        : SEEDS // 2
    ]
    if ours:
        links = relation, data[relation].edge_index[:, chosen]
        return LinkNeighborLoader(
            data, fanouts, links, neg_sampling="triplet", batch_size=BATCH, shuffle=True
        )
    negatives = dataloading.negative_sampler.Uniform(1)
    sampler = dataloading.as_edge_prediction_sampler(
        dataloading.NeighborSampler(fanouts[::-1]), negative_sampler=negatives
    )
    return dataloading.DataLoader(
        _dgl_heterograph(data), {relation: chosen}, sampler, batch_size=BATCH, shuffle=True
    )


@suite
def heterogeneous_sampling(settings: Settings) -> Iterator[Case]:
    if not settings.has("dgl"):
        return
    for graph, data in ("like DBLP", _papers(0.015)), ("a fifth of ogbn-mag", _papers(0.2)):
        for seeds, make in ("nodes", _hetero_nodes), ("links", _hetero_links):
            for fanouts in [10, 10], [5, 5, 5]:
                contenders = {
                    name: partial(_draining, partial(make, ours=name == OURS), data, fanouts)
                    for name in (OURS, "DGL")
                }
                name = f"{seeds}, {graph}, fan-out {fanouts}"
                yield Case("Heterogeneous and link sampling", name, contenders, tolerance=None)


@suite
def sampling_growth(settings: Settings) -> Iterator[Case]:
    """The same number of batches from a graph ten times as large."""
    for name in (
        settings.graph_names or ("skewed-200k-2m", "skewed-2m-20m") if settings.device.type == "cpu" else ()
    ):
        graph = named(name, settings.device)
        data = Data(edge_index=graph.edge_index, num_nodes=graph.nodes, time=torch.rand(graph.edges))
        seeds, late = torch.arange(SEEDS), torch.ones(SEEDS)
        modes = {
            "uniform": {},
            "weighted": {"weight_attr": "time"},
            "temporal": {"time_attr": "time", "input_time": late},
        }
        for mode, options in modes.items():
            make = partial(NeighborLoader, input_nodes=seeds, batch_size=BATCH, **options)
            contenders = {OURS: partial(_draining, make, data, [10, 10])}
            yield Case("Growth of sampling", f"{mode}, {graph.name}", contenders, tolerance=None, memory=True)


class _Stored(InMemoryDataset):
    def __init__(self, graphs: list[Any]) -> None:
        super().__init__()
        self.data, self.slices = self.collate(graphs)


def _batches(loader: type, dataset: InMemoryDataset, size: int) -> Run:
    """An epoch. PyG's data set has cached its graphs by the time that it is timed."""
    batches = loader(copy.deepcopy(dataset), size, shuffle=True)
    return lambda: torch.tensor(float(sum(batch.num_edges for batch in batches)))


@suite
def batching(settings: Settings) -> Iterator[Case]:
    def graphs(batches: list[Any]) -> list[Any]:
        return [graph for batch in batches for graph in batch.to_data_list()]

    molecules = graphs(sets.molecules(512))
    pairs = [
        HeteroData(atom={"x": a.x}, site={"x": b.x}, atom__to__atom={"edge_index": a.edge_index}, y=a.y)
        for a, b in zip(molecules, molecules[::-1], strict=True)
    ]
    for name, stored, sizes in (
        ("molecules", molecules, (32, 128, 512)),
        ("proteins", graphs(sets.proteins(128, 284)), (64,)),
        ("heterogeneous molecules", pairs, (128,)),
    ):
        for size in sizes:
            loaders = {OURS: DataLoader, "PyG": torch_geometric.loader.DataLoader}
            contenders = {
                key: partial(_batches, loader, _Stored(stored), size) for key, loader in loaders.items()
            }
            yield Case("Batches of small graphs", f"{len(stored):,} {name} in batches of {size}", contenders)
