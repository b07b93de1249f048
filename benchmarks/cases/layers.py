"""Layers, forward and backward, with the same parameters in every library. Ours are given `edge_index`."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch.nn import Module
from torch_geometric.utils import add_self_loops

import sparsegnn
from benchmarks import dgl_layers, peers
from benchmarks.graphs import STANDARD, Graph
from benchmarks.registry import OURS, Case, Run, Settings, SetUp, suite

HEADS = {7: 1, 40: 4, 64: 8, 100: 2}


def _heads(width: int) -> tuple[int, int]:
    heads = HEADS.get(
        width, max(h for h in (1, 2, 4, 8, 16) if width % h == 0 and (h == 1 or width // h >= 8))
    )
    return width // heads, heads


CONVOLUTIONS: dict[str, Callable[[int], Module]] = {
    "GCN": lambda width: pyg.GCNConv(width, width, cached=True),
    "SAGE": lambda width: pyg.SAGEConv(width, width),
    "GIN": lambda width: pyg.GINConv(torch.nn.Linear(width, width)),
}
ATTENTION: dict[str, Callable[[int], Module]] = {
    "GAT": lambda width: pyg.GATConv(width, *_heads(width)),
    "GATv2": lambda width: pyg.GATv2Conv(width, *_heads(width)),
    "Transformer": lambda width: pyg.TransformerConv(width, *_heads(width)),
}
OTHERS: dict[str, Callable[[int], Module]] = {
    "SAGE (max)": lambda width: pyg.SAGEConv(width, width, aggr="max"),
    "GraphConv": lambda width: pyg.GraphConv(width, width),
    "GCN2": lambda width: pyg.GCN2Conv(width, 0.1, 0.5, 1, cached=True),
    "APPNP": lambda width: pyg.APPNP(10, 0.1, cached=True),
    "AGNN": lambda width: pyg.AGNNConv(),
    "SG": lambda width: pyg.SGConv(width, width, 2),
    "SSG": lambda width: pyg.SSGConv(width, width, 0.1, 4),
    "TAG": lambda width: pyg.TAGConv(width, width),
    "Cheb": lambda width: pyg.ChebConv(width, width, 3),
    "ARMA": lambda width: pyg.ARMAConv(width, width, 2, 2, act=torch.nn.Tanh()),
    "LG": lambda width: pyg.LGConv(),
    "MixHop": lambda width: pyg.MixHopConv(width, width),
    "Simple": lambda width: pyg.SimpleConv("mean", "sum"),
    "GatedGraph": lambda width: pyg.GatedGraphConv(width, 2, "mean"),
    "ClusterGCN": lambda width: pyg.ClusterGCNConv(width, width),
}


def step(
    layer: Module, x: Tensor, graph: Callable[[], object], call: Callable[..., Tensor] | None = None
) -> Run:
    """Forward and backward for x and all parameters. The output and the gradient of x are compared."""
    features = (x, x) if isinstance(layer, pyg.GCN2Conv) else (x,)
    forward = partial(layer if call is None else call, *features)
    with torch.no_grad():
        shape = forward(graph()).shape
    grad = torch.randn(shape, generator=torch.Generator(x.device).manual_seed(0), device=x.device).to(x.dtype)
    return peers.training(lambda: forward(graph()), [x, *layer.parameters()], grad, compared=1)


def _contenders(settings: Settings, graph: Graph, name: str, layer: Module, x: Tensor) -> dict[str, SetUp]:
    def on(form: Callable[[], object], prepare: Callable[[Module], Module] = lambda layer: layer) -> Run:
        given, own = form(), copy.deepcopy(layer)
        return step(own, x, lambda: given, prepare(own))

    def compiled() -> Run:
        own, edge_index = copy.deepcopy(layer), graph.edge_index
        if name in ("GAT", "GATv2"):  # whose search for self-loops would break the compiled graph
            own.add_self_loops, edge_index = False, add_self_loops(edge_index, num_nodes=graph.nodes)[0]
        torch.compiler.reset()
        return step(own, x, lambda: edge_index, torch.compile(own, dynamic=False))

    def with_csr() -> Run:
        own, normalized = copy.deepcopy(layer), getattr(layer, "cached", False)
        if normalized:  # in advance, since PyG caches that for some forms only
            own.normalize = False
        adjacency = peers.pyg_csr(graph, x.dtype, normalized)
        return step(own, x, lambda: adjacency)

    def with_dgl() -> Run:
        twin, loops = dgl_layers.TWINS[name](layer)
        given = peers.dgl_graph(graph, loops)
        return step(twin, x, lambda: given, lambda x, given: twin(given, x))

    contenders = {OURS: partial(on, lambda: graph.edge_index, sparsegnn.accelerate)}
    if peers.fits(graph, x.shape[1]):
        contenders["PyG"] = partial(on, lambda: graph.edge_index)
    if settings.compiled and peers.fits(graph, x.shape[1], compiled=True):
        contenders["PyG compiled"] = compiled
    if layer.fuse and name != "SAGE (max)":  # whose sparse forms do not share the gradient among ties
        contenders["PyG CSR"] = with_csr
        if settings.has("torch_sparse"):
            contenders["PyG torch_sparse"] = partial(on, partial(peers.sparse_tensor, graph))
    if (
        settings.has("dgl")
        and name in dgl_layers.TWINS
        and (name != "GATv2" or peers.fits(graph, x.shape[1]))
    ):
        contenders["DGL"] = with_dgl
    return contenders


def _inputs(
    settings: Settings,
    layers: dict[str, Callable[[int], Module]],
    sizes: Iterable[tuple[Graph, Sequence[int]]],
) -> Iterator[tuple[str, Graph, str, Module, Tensor]]:
    for graph, widths in sizes:
        for (name, build), width in itertools.product(layers.items(), widths):
            x = torch.randn(
                graph.nodes, width, device=settings.device, dtype=settings.dtype, requires_grad=True
            )
            yield f"{name}, {graph.name}, width {width}", graph, name, build(width).to(x), x


def _cases(settings: Settings, group: str, *choice: object) -> Iterator[Case]:
    for label, graph, name, layer, x in _inputs(settings, *choice):
        memory = graph.edges > 10**6 and x.shape[1] == 64
        yield Case(group, label, _contenders(settings, graph, name, layer, x), memory=memory)


@suite
def convolutions(settings: Settings) -> Iterator[Case]:
    return _cases(
        settings, "GCN, SAGE and GIN layers", CONVOLUTIONS, settings.sizes(STANDARD, (7, 40, 64, 100))
    )


@suite
def attention(settings: Settings) -> Iterator[Case]:
    graphs = (*STANDARD[:3], "skewed-20k-1100k")
    return _cases(
        settings, "GAT, GATv2 and Transformer layers", ATTENTION, settings.sizes(graphs, (7, 64, 100))
    )


@suite
def other_layers(settings: Settings) -> Iterator[Case]:
    sizes = ((graph, settings.widths or [48]) for graph in settings.graphs("cora", "skewed-50k-500k"))
    return _cases(settings, "The other layers", OTHERS, sizes)


@suite
def new_graph(settings: Settings) -> Iterator[Case]:
    """Each call gets a fresh copy of `edge_index`, as with mini-batches."""
    layers = CONVOLUTIONS | ATTENTION | {"GCN": lambda width: pyg.GCNConv(width, width)}
    graphs = settings.graphs(*(f"skewed-{size}-shuffled" for size in ("30-130", "400-2100", "8k-61k")))
    for label, graph, _, layer, x in _inputs(
        settings, layers, ((graph, settings.widths or [64]) for graph in graphs)
    ):
        ours = sparsegnn.accelerate(copy.deepcopy(layer))
        fresh = {
            name: partial(step, own, x, graph.edge_index.clone)
            for name, own in {OURS: ours, "PyG": layer}.items()
        }
        yield Case(f"A layer on a new graph of {float(f'{graph.edges:.1g}'):,.0f} edges", label, fresh)
