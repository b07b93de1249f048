"""The layers whose linear maps share an operator with the aggregation, or with each other, against PyG."""

import copy
import itertools

import pytest
import torch
import torch_geometric.nn as pyg
from layer_cases import assert_same, features, messy_graph

import sparsegnn
from sparsegnn.kernels.cpu import blas, products
from sparsegnn.kernels.cpu.runtime import threads
from sparsegnn.kernels.cpu.templates import rows

CONVOLUTIONS = {
    "GCN": pyg.GCNConv,
    "SAGE": pyg.SAGEConv,
    "GraphConv": pyg.GraphConv,
    "GIN": lambda inner, width: pyg.GINConv(torch.nn.Sequential(torch.nn.Linear(inner, width))),
}
ATTENTION = {
    "GAT": lambda inner, width: pyg.GATConv(inner, 5, 3),
    "GATv2": lambda inner, width: pyg.GATv2Conv(inner, 5, 3),
    "Transformer": lambda inner, width: pyg.TransformerConv(inner, 5, 3),
}
LAYERS = CONVOLUTIONS | ATTENTION


def swapped_and_original(name, inner, width):
    theirs = LAYERS[name](inner, width).double()
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.2)
    return sparsegnn.accelerate(copy.deepcopy(theirs), strict=True), theirs


def nodes_of(out):
    found, pending = set(), [out.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return sorted(node.name() for node in found if not node.name().endswith("AccumulateGrad"))


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_is_one_autograd_node(native, name):
    layer = swapped_and_original(name, 11, 3)[0].to(native.device)
    out = layer(features(11, 11, device=native.device), messy_graph(device=native.device))
    assert nodes_of(out) == ["sparsegnn_convolveBackward"]
    out.sum().backward()
    assert native.calls["convolve"] == native.calls["convolve_backward"] == 1


@pytest.mark.parametrize(("name", "most"), [("GCN", 4), ("SAGE", 5), ("GIN", 4), ("GAT", 7)])
def test_the_launches_of_a_step_on_a_known_graph(monkeypatch, name, most):
    layer, x, graph = swapped_and_original(name, 11, 11)[0], features(11, 11), messy_graph()
    layer(x, graph).sum().backward()
    launches, entry_point = [], threads._entry_point()
    monkeypatch.setattr(threads, "_entry_point", lambda: launches.append(1) or entry_point)
    layer(x, graph).sum().backward()
    assert 0 < len(launches) <= most


@pytest.mark.parametrize("fuses", [True, False], ids=["chained", "composed"])
@pytest.mark.parametrize(("inner", "width"), [(11, 11), (11, 3), (3, 11)])
@pytest.mark.parametrize("name", LAYERS)
def test_many_blocks_hubs_and_each_set_of_gradients(monkeypatch, name, inner, width, fuses):
    monkeypatch.setattr(blas, "is_beaten_by_fusing", lambda *_: fuses)
    monkeypatch.setattr(rows, "_SEGMENT", 500)
    mine, theirs = swapped_and_original(name, inner, width)
    plain = messy_graph(900, 900, 20_000)
    starred = torch.cat([plain, torch.stack([torch.arange(900), torch.full((900,), 5)])], 1)
    x = features(900, inner)
    for graph, given in (plain, x), (plain, x.detach()), (starred, x), (starred.flip(0), x):
        assert_same(mine, theirs, mine(given, graph), theirs(given, graph), [given])
    assert rows.plan(sparsegnn.Pattern.from_edge_index(starred, 900).structure).hubs is not None
    for frozen in range(len(list(mine.parameters()))):
        results = []
        for layer in mine, theirs:
            wanted = [
                x,
                *(p for k, p in enumerate(layer.parameters()) if p.requires_grad_(k != frozen).requires_grad),
            ]
            results.append(torch.autograd.grad(layer(x, plain).square().sum(), wanted))
        torch.testing.assert_close(*results)


@pytest.mark.parametrize(("sources", "targets"), [(900, 500), (500, 900)])
@pytest.mark.parametrize("has_targets", [True, False])
@pytest.mark.parametrize("name", ["SAGE", "GraphConv", "GIN"])
def test_bipartite_graphs(name, has_targets, sources, targets):
    mine, theirs = swapped_and_original(name, 11, 11)
    x, graph = (features(sources, 11), features(targets, 11)), messy_graph(sources, targets, 3000)
    given, size = (x[0], x[1] if has_targets else None), (sources, targets)
    assert_same(mine, theirs, mine(given, graph, size=size), theirs(given, graph, size=size), x)


@pytest.mark.parametrize("name", LAYERS)
def test_second_derivatives_and_batched_gradients(name):
    x, graph, results = features(11, 11), messy_graph(), []
    for layer in swapped_and_original(name, 11, 11):
        inputs = [x, *layer.parameters()]
        out = layer(x, graph)
        grads = torch.arange(3 * out.numel()).double().cos().view(3, *out.shape)
        batched = torch.autograd.grad(out, inputs, grads, is_grads_batched=True, retain_graph=True)
        first = torch.autograd.grad(out.square().sum(), inputs, create_graph=True)
        results.append((batched, torch.autograd.grad(sum(g.square().sum() for g in first), inputs)))
    torch.testing.assert_close(*results)


def test_gin_keeps_no_features_that_its_caller_may_change():
    x, graph, results = features(11, 11), messy_graph(), []
    for layer in swapped_and_original("GIN", 11, 11):
        hidden = x.tanh() + 1
        hidden += layer(hidden, graph)
        results.append(torch.autograd.grad(hidden.square().sum(), [x, *layer.parameters()]))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", LAYERS)
def test_features_of_another_width_never_reach_a_kernel(name):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        swapped_and_original(name, 11, 11)[0](features(11, 10), messy_graph())


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_narrow_rows_of_a_dense_graph_are_padded(monkeypatch, name):
    widths, launch = [], products._launch
    monkeypatch.setattr(products, "_LEAST_PADDED", 0)
    monkeypatch.setattr(
        products,
        "_launch",
        lambda *given, **options: (widths.append(given[1].shape[1]), launch(*given, **options)),
    )
    (mine, theirs), x, graph = swapped_and_original(name, 7, 7), features(11, 7), torch.randint(11, (2, 900))
    assert_same(mine, theirs, mine(x, graph), theirs(x, graph), [x])
    assert set(widths) == {8}


@pytest.mark.real_thresholds
@pytest.mark.parametrize("options", [{}, {"eps": 0.3, "train_eps": True}, {"aggr": "mean"}], ids=str)
def test_a_tiny_gin_sums_along_the_edges_as_given(monkeypatch, options):
    theirs = pyg.GINConv(torch.nn.Linear(5, 3), **options).double()
    mine, x, graph = sparsegnn.accelerate(copy.deepcopy(theirs), strict=True), features(11, 5), messy_graph()
    edited = graph.clone()
    out = mine(x, edited)
    edited.zero_()
    assert ("sparsegnn_convolveBackward" in nodes_of(out)) == ("aggr" in options)
    assert_same(mine, theirs, out, theirs(x, graph), [x])
    for end, wrong in itertools.product(range(2), (-1, 11)):
        edited[end, 3] = wrong
        with pytest.raises(IndexError, match=f"entry 3 has .* {wrong}, outside"):
            sparsegnn.nn.GINConv(theirs.nn, **options)(x, edited)
        edited.zero_()
