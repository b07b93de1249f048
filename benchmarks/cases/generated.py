"""Layers without a hand-written kernel after `accelerate`, against the faster of eager and compiled PyG."""

import copy
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch.nn import Linear, Module, ReLU, Sequential
from torch_geometric.data import Batch, Data
from torch_geometric.utils import to_undirected

import sparsegnn
from benchmarks import peers
from benchmarks.graphs import Graph
from benchmarks.registry import OURS, Case, Run, Settings, suite
from tests import paper_layers as papers

EDGE_WIDTH = 8


def _mlp(*widths: int) -> Module:
    layers = [module for pair in itertools.pairwise(widths) for module in (Linear(*pair), ReLU())]
    return Sequential(*layers[:-1])


# From the width to a layer, and the letters of its arguments; see `_arguments`.
Layers = dict[str, tuple[Callable[[int], Module], str]]
FUSABLE: Layers = {
    "tutorial GCN": (papers.TutorialGCN, "xg"),
    "GINE": (lambda width: pyg.GINEConv(Linear(width, width), edge_dim=EDGE_WIDTH), "xge"),
    "GIN with bond embeddings": (papers.BondGIN, "xgb"),
    "ResGatedGraph": (lambda width: pyg.ResGatedGraphConv(width, width), "xg"),
    "EdgeConv, two layers, sum": (lambda width: pyg.EdgeConv(_mlp(2 * width, width, width), "sum"), "xg"),
    "MPNN": (partial(papers.MPNN, edge_width=EDGE_WIDTH), "xge"),
    "CG": (lambda width: pyg.CGConv(width, EDGE_WIDTH), "xge"),
    "FiLM": (lambda width: pyg.FiLMConv(width, width), "xg"),
    "GEN": (lambda width: pyg.GENConv(width, width, norm=None), "xg"),
    "PNA": (
        lambda width: pyg.PNAConv(width, width, ["mean", "min", "max", "std"], ["identity"], torch.ones(20)),
        "xg",
    ),
    "GATv2 with edge features": (
        lambda width: pyg.GATv2Conv(width, width // 4, 4, edge_dim=EDGE_WIDTH),
        "xge",
    ),
    "Transformer with edge features": (
        lambda width: pyg.TransformerConv(width, width // 4, 4, edge_dim=EDGE_WIDTH),
        "xge",
    ),
}
PRODUCT_PER_EDGE: Layers = {
    "NNConv": (lambda width: pyg.NNConv(width // 2, 32, _mlp(EDGE_WIDTH, 32, width // 2 * 32)), "hge"),
    "DNA": (lambda width: pyg.DNAConv(width, heads=4), "sg"),
    "EdgeConv, three layers, max": (lambda width: pyg.EdgeConv(_mlp(2 * width, width, width, width)), "xg"),
    "EGNN": (papers.EGNN, "xpg"),
    "SchNet's filter": (partial(papers.ContinuousFilter, gaussians=50), "xpg"),
}


def _arguments(letters: str, graph: Graph, width: int, dtype: torch.dtype) -> list[Tensor]:
    random = partial(torch.randn, device=graph.edge_index.device, dtype=dtype)
    makers = {
        "x": lambda: random(graph.nodes, width).requires_grad_(),
        "h": lambda: random(graph.nodes, width // 2).requires_grad_(),
        "s": lambda: random(graph.nodes, 3, width).requires_grad_(),  # a stack of earlier layers' results
        "p": lambda: random(graph.nodes, 3),
        "g": lambda: graph.edge_index,
        "e": lambda: random(graph.edges, EDGE_WIDTH),
        "b": lambda: torch.randint(2, (graph.edges, 3), device=graph.edge_index.device),
    }
    return [makers[letter]() for letter in letters]


def _molecules(count: int, device: torch.device) -> Graph:
    """Chains of 23 atoms with two rings each, so the mean degree is about 2."""
    generator, graphs = torch.Generator().manual_seed(0), []
    for _ in range(count):
        atoms = torch.arange(1, 23)
        parents = (atoms - 1 - torch.randint(2, (22,), generator=generator)).clamp(min=0)
        rings = torch.randint(17, (2,), generator=generator)
        bonds = torch.stack([torch.cat([atoms, rings]), torch.cat([parents, rings + 5])])
        graphs.append(Data(edge_index=to_undirected(bonds), num_nodes=23))
    batch = Batch.from_data_list(graphs)
    return Graph(f"{count} molecules", batch.edge_index.to(device), batch.num_nodes)


def _step(layer: Module, arguments: list[Tensor], prepare: Callable[[Module], Any], fresh: bool) -> Run:
    """With `fresh`, each call gets new index tensors, as each mini-batch has."""
    own = copy.deepcopy(layer)
    torch.compiler.reset()
    call = prepare(own)

    def forward() -> Tensor:
        out = call(*(x.clone() if fresh and not x.is_floating_point() else x for x in arguments))
        return torch.cat(out, -1) if isinstance(out, tuple) else out

    shape = forward().shape
    grad = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(arguments[0])
    return peers.training(forward, [arguments[0], *own.parameters()], grad, compared=1)


def _cases(
    settings: Settings, group: str, layers: Layers, graphs: list[Graph], fresh: bool = False
) -> Iterator[Case]:
    for graph, (name, (build, letters)), width in itertools.product(
        graphs, layers.items(), settings.widths or [64]
    ):
        shuffled = (
            graph if fresh else graph._replace(edge_index=graph.edge_index[:, torch.randperm(graph.edges)])
        )
        layer = build(width).to(settings.device, settings.dtype)
        step = partial(_step, layer, _arguments(letters, shuffled, width, settings.dtype), fresh=fresh)
        contenders = {OURS: partial(step, sparsegnn.accelerate), "PyG": partial(step, lambda own: own)}
        if settings.compiled:
            contenders["PyG compiled"] = partial(step, partial(torch.compile, dynamic=False))
        # A maximum's winner, and the side of 0 on which a ReLU's input falls, depend on rounding.
        yield Case(
            group, f"{name}, {graph.name}, width {width}", contenders, tolerance=1e-2, memory=not fresh
        )


@suite
def generated(settings: Settings) -> Iterator[Case]:
    return _cases(settings, "Fusable messages", FUSABLE, list(settings.graphs("skewed-12k-200k")))


@suite
def generated_dense(settings: Settings) -> Iterator[Case]:
    return _cases(
        settings, "Fusable messages, mean degree 50", FUSABLE, list(settings.graphs("skewed-8k-420k"))
    )


@suite
def generated_molecules(settings: Settings) -> Iterator[Case]:
    batches = [_molecules(count, settings.device) for count in (128, 512)]
    return _cases(settings, "Fusable messages, new batches of molecules", FUSABLE, batches, fresh=True)


@suite
def product_per_edge(settings: Settings) -> Iterator[Case]:
    return _cases(
        settings, "A matrix product per edge", PRODUCT_PER_EDGE, list(settings.graphs("skewed-6k-100k"))
    )
