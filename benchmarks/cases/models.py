"""Whole models, the command line, and how costs grow."""

import copy
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch.nn import Module, functional
from torch_geometric.data import Batch, Data

import sparsegnn
from benchmarks import peers
from benchmarks.cases.layers import ATTENTION, CONVOLUTIONS, step
from benchmarks.graphs import Graph, named, skewed
from benchmarks.registry import OURS, Case, Run, Settings, suite
from sparsegnn.data import Split
from sparsegnn.train import RECIPES, Trainer

STOCK_MODELS = {"GCN": pyg.GCN, "GraphSAGE": pyg.GraphSAGE, "GIN": pyg.GIN, "GAT": partial(pyg.GAT, heads=4)}


def pyg_epoch(model: str, data: Data, sparse: bool) -> Run:
    """A step and an evaluation as PyG's users write them; with `sparse`, tuned: CSR features and fused Adam."""
    rate, activation = (0.5, functional.relu) if model == "gcn" else (0.6, functional.elu)
    if model == "gcn":
        layers = pyg.GCNConv(data.num_features, 16, cached=sparse), pyg.GCNConv(16, 7, cached=sparse)
    else:
        layers = pyg.GATConv(data.num_features, 8, 8, dropout=rate), pyg.GATConv(64, 7, dropout=rate)
    network = torch.nn.ModuleList(layers).to(data.x.device)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01, weight_decay=5e-4, fused=sparse or None)
    x = functional.normalize(data.x, p=1)
    x = x.to_sparse_csr() if sparse else x

    def logits() -> Tensor:
        dropped = functional.dropout(x.values() if sparse else x, rate, network.training)
        if sparse:
            dropped = torch.sparse_csr_tensor(x.crow_indices(), x.col_indices(), dropped, x.shape)
        hidden = activation(layers[0](dropped, data.edge_index))
        return layers[1](functional.dropout(hidden, rate, network.training), data.edge_index)

    def epoch() -> float:
        network.train()
        optimizer.zero_grad()
        functional.cross_entropy(logits()[data.train_mask], data.y[data.train_mask]).backward()
        optimizer.step()
        network.eval()
        with torch.no_grad():
            return float((logits().argmax(1) == data.y)[data.val_mask].float().mean())

    return epoch


@suite
def epoch(settings: Settings) -> Iterator[Case]:
    data = sparsegnn.load("cora").to(settings.device)
    split = Split(data.train_mask, data.val_mask, data.test_mask, "")
    for sparse, model in itertools.product((False, True), ("gcn", "gat")):
        contenders = {
            OURS: lambda model=model: Trainer(RECIPES[model], data, split, device=settings.device).epoch,
            "PyG": partial(pyg_epoch, model, data, sparse),
        }
        group = f"Cora epoch, against {'PyG with CSR features' if sparse else 'the usual PyG script'}"
        yield Case(group, model.upper(), contenders, tolerance=None)


def _model_run(model: Module, x: Tensor, edges: list[Tensor], swap: bool, train: bool, compiled: bool) -> Run:
    own = sparsegnn.accelerate(copy.deepcopy(model), strict=True) if swap else copy.deepcopy(model)
    forward = torch.compile(own, dynamic=False) if compiled else own
    # One graph is the same tensor every time. Several are mini-batches, each of which is new.
    graphs = itertools.repeat(edges[0]) if len(edges) == 1 else map(Tensor.clone, itertools.cycle(edges))
    if not train:
        return torch.no_grad()(lambda: forward(x, next(graphs)))
    grad = torch.randn(len(x), model.out_channels).to(x)
    return peers.training(lambda: forward(x, next(graphs)), list(own.parameters()), grad, compared=0)


@suite
def models(settings: Settings) -> Iterator[Case]:
    """PyG's stock models as written, before and after `accelerate`. With --compiled, both sides are compiled."""
    inputs = [
        (graph.name, graph.nodes, [graph.edge_index])
        for graph in settings.graphs("pubmed", "skewed-50k-500k")
    ]
    small = [Data(edge_index=skewed(26, 56, settings.device, seed), num_nodes=26) for seed in range(128)]
    inputs.append(("new batches of 128 small graphs", 128 * 26, [Batch.from_data_list(small).edge_index] * 2))
    for (graph, nodes, edges), (name, kind), train in itertools.product(
        inputs, STOCK_MODELS.items(), (True, False)
    ):
        x = torch.randn(nodes, 50, device=settings.device, dtype=settings.dtype)
        model = kind(50, (settings.widths or [128])[0], 3, 10).to(x)
        torch.compiler.reset()
        run = partial(_model_run, model, x, edges, train=train, compiled=settings.compiled)
        group = f"Stock models, {'training' if train else 'inference'}, against the script as written"
        yield Case(
            group, f"{name}, {graph}", {OURS: partial(run, swap=True), "PyG": partial(run, swap=False)}
        )


def _tuned_run(model: Module, x: Tensor, graph: Graph, form: str) -> Run:
    """Training of a stock model on a prepared `adj_t`, with GCN's normalisation done in advance."""
    own, is_gcn = copy.deepcopy(model), isinstance(model, pyg.GCN)
    for layer in own.convs if is_gcn else ():
        layer.cached, layer.normalize = True, form != "CSR"
    adjacency = peers.pyg_csr(graph, x.dtype, is_gcn) if form == "CSR" else peers.sparse_tensor(graph)
    return _model_run(own, x, [adjacency], swap=False, train=True, compiled=False)


@suite
def tuned_models(settings: Settings) -> Iterator[Case]:
    """The same models after `accelerate`, against PyG at its best."""
    for graph, (name, kind) in itertools.product(
        settings.graphs("pubmed", "skewed-50k-500k"), STOCK_MODELS.items()
    ):
        x = torch.randn(graph.nodes, 50, device=settings.device, dtype=settings.dtype)
        model = kind(50, (settings.widths or [128])[0], 3, 10).to(x)
        run = partial(_model_run, model, x, [graph.edge_index], train=True, compiled=False)
        contenders = {OURS: partial(run, swap=True), "PyG": partial(run, swap=False)}
        if name != "GAT":  # which passes messages whatever the form
            contenders["PyG CSR"] = partial(_tuned_run, model, x, graph, "CSR")
            if settings.has("torch_sparse"):
                contenders["PyG torch_sparse"] = partial(_tuned_run, model, x, graph, "torch_sparse")
        yield Case("Stock models, training, against PyG at its best", f"{name}, {graph.name}", contenders)


@suite
def growth(settings: Settings) -> Iterator[Case]:
    """Our layers alone, on ten times the edges and nodes, with the features past the caches at both sizes."""
    for graph in settings.graphs("skewed-200k-2m", "skewed-2m-20m"):
        x = torch.randn(graph.nodes, 64, device=settings.device, requires_grad=True)
        for name in "GCN", "GAT":
            layer = sparsegnn.accelerate((CONVOLUTIONS | ATTENTION)[name](64).to(x))
            set_up = partial(step, layer, x, lambda graph=graph: graph.edge_index)
            yield Case("Growth", f"{name}, {graph.name}", {OURS: set_up}, memory=True)


def _stream(graph: Graph, x: Tensor) -> Run:
    """Read, in sequence, as many bytes as SpMM gathers and writes."""
    numbers = (graph.edges + graph.nodes) * x.shape[1] + 2 * graph.edges
    return torch.ones(numbers, device=x.device).sum


@suite
def bandwidth(settings: Settings) -> Iterator[Case]:
    """The "speed-up" is SpMM's share of the memory's sequential bandwidth."""
    nodes = 1_000_000
    graph = named("skewed-1m-10m", settings.device)
    uniform = Graph("uniform-1m-10m", torch.randint(nodes, (2, 10 * nodes), device=settings.device), nodes)
    x = torch.randn(nodes, 64, device=settings.device)
    for given in uniform, graph:
        pattern = sparsegnn.Pattern.from_edge_index(given.edge_index, nodes)
        contenders = {
            OURS: lambda pattern=pattern: partial(sparsegnn.ops.spmm, pattern, None, x),
            "streaming read": partial(_stream, given, x),
        }
        yield Case("SpMM against memory bandwidth", f"{given.name}, width 64", contenders, tolerance=None)


@suite
def start(settings: Settings) -> Iterator[Case]:
    """`sparsegnn train` as a new process. The difference between the two caches is the time spent compiling."""

    def train(model: str, cache: str | None) -> None:
        with tempfile.TemporaryDirectory() as empty:
            command = [
                sys.executable,
                "-m",
                "sparsegnn",
                "train",
                "--model",
                model,
                "--epochs",
                "200",
                "--json",
            ]
            subprocess.run(
                command, env=os.environ | {"NUMBA_CACHE_DIR": cache or empty}, check=True, capture_output=True
            )

    with tempfile.TemporaryDirectory() as filled:
        for model, cache in itertools.product(("gcn", "gat"), (None, filled)):
            name = f"{model}, 200 epochs, {'filled' if cache else 'empty'} kernel cache"
            yield Case("The command line", name, {OURS: lambda m=model, c=cache: partial(train, m, c)})
