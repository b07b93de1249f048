"""Each layer and option against PyG."""

import inspect

import pytest
import torch
import torch_geometric.nn as pyg
from layer_cases import (
    ATTENTION,
    BIPARTITE,
    FLIP,
    LAYERS,
    OPTIONS,
    WIDTH,
    assert_same,
    build,
    call,
    compare,
    extras,
    features,
    messy_graph,
    takes,
    twins,
)
from torch_geometric.utils import add_remaining_self_loops

import sparsegnn
import sparsegnn.nn as ours
from sparsegnn.sparse import from_torch_sparse

MAPPING = [name for name, (arguments, _) in LAYERS.items() if arguments[:2] == (WIDTH, 3)]
pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize(("name", "options"), OPTIONS)
def test_options(native, name, options):
    edge_index = messy_graph(device=native.device)
    if options.get("aggr") == "max":  # repeated edges would tie, and which of them wins depends on rounding
        edge_index = edge_index.unique(dim=1)
    for weighted in {False, takes(name, "edge_weight")}:
        mine, theirs = twins(name, device=native.device, **options)
        x = features(11, WIDTH, device=native.device)
        compare(mine, theirs, x, edge_index, **extras(mine, edge_index, weighted))
    assert native.calls or options.get("K") == 0
    assert sparsegnn.report(mine)[0].path == "fast"


@pytest.mark.parametrize("name", [*ATTENTION, "AGNNConv"])
def test_attention_is_fused_with_dropout_too(native, name):
    layer = build(ours, name, **({} if name == "AGNNConv" else {"dropout": 0.5})).to(native.device)
    x, edge_index = features(11, WIDTH, device=native.device), messy_graph(device=native.device)
    out = layer(x, edge_index)
    out.sum().backward()
    assert native.calls == {"attention": 1, "attention_backward": 1}
    assert torch.equal(out, layer.eval()(x, edge_index)) == (name == "AGNNConv")


@pytest.mark.parametrize("name", MAPPING)
def test_widening_layers(name):
    mine, theirs = twins(name, (WIDTH, 15, *LAYERS[name][0][2:]))
    edge_index = messy_graph()
    compare(mine, theirs, features(11, WIDTH), edge_index, **extras(mine, edge_index, True))
    compare(mine, theirs, features(11, WIDTH).detach(), edge_index)


@pytest.mark.parametrize("name", LAYERS)
def test_same_signature_seed_and_state_dict(name):
    mine, theirs = build(ours, name), build(pyg, name)
    assert isinstance(mine, type(theirs)) and repr(mine) == repr(theirs)
    torch.testing.assert_close(mine.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    signatures = [inspect.signature(layer.forward).parameters.values() for layer in (mine, theirs)]
    assert [(p.name, p.default) for p in signatures[0]] == [(p.name, p.default) for p in signatures[1]]


@pytest.mark.parametrize("name", BIPARTITE)
@pytest.mark.parametrize("targets", [7, 14])
def test_bipartite(name, targets):
    arguments = LAYERS[name][0]
    paired = arguments[:1] == (WIDTH,)
    mine, theirs = twins(name, ((WIDTH, 3), *arguments[1:]) if paired else arguments)
    edge_index, source = messy_graph(11, targets), features(11, WIDTH)
    compare(mine, theirs, (source, features(targets, 3 if paired else WIDTH)), edge_index)
    if takes(name, "size"):
        compare(mine, theirs, (source, None), edge_index, size=(11, targets))


@pytest.mark.parametrize("name", [*MAPPING, *ATTENTION])
def test_lazy_input_width(name):
    arguments = (-1, *LAYERS[name][0][1:])
    x, edge_index, mine = features(11, WIDTH), messy_graph(), build(ours, name, arguments)
    out = mine(x, edge_index)
    theirs = build(pyg, name, arguments)
    if name in ("TAGConv", "MixHopConv", "ChebConv"):  # whose `forward` in PyG skips some maps' lazy hooks
        for lin in theirs.lins:
            lin(x)
    assert_same(mine, theirs, out, theirs(x, edge_index), [x])


@pytest.mark.parametrize("name", LAYERS)
def test_batched_features_match_a_loop(name):
    mine, theirs = twins(name)
    x, edge_index = features(2, 11, WIDTH), messy_graph()
    expected = torch.stack([call(theirs, part, edge_index) for part in x])
    assert_same(mine, theirs, call(mine, x, edge_index), expected, [x])


@pytest.mark.parametrize(("shape", "node_dim"), [((11,), 0), ((11, 2, 3), 0), ((3, 11), -1)])
def test_node_dim(shape, node_dim):
    compare(*twins("SimpleConv", aggr="mean", node_dim=node_dim), features(*shape), messy_graph())


@pytest.mark.parametrize("name", LAYERS)
def test_no_edges(name):
    compare(*twins(name), features(4, WIDTH), torch.empty(2, 0, dtype=torch.long))


@pytest.mark.parametrize("name", LAYERS)
def test_results_can_be_changed_in_place(name):
    layer = build(ours, name, **({"bias": False} if name in ATTENTION else {}))
    x = features(11, WIDTH)
    (got,) = torch.autograd.grad(call(layer, x, messy_graph()).relu_().sum(), x)
    torch.testing.assert_close(got, torch.autograd.grad(call(layer, x, messy_graph()).relu().sum(), x)[0])


@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.parametrize("options", [{}, FLIP, {"edge_dim": 2}], ids=str)
def test_returned_attention_weights(name, options):
    mine, theirs = twins(name, **options)
    x, edge_index = features(11, WIDTH), messy_graph()
    arguments = {"return_attention_weights": True, **extras(mine, edge_index)}
    (out, (edges, weights)), expected = mine(x, edge_index, **arguments), theirs(x, edge_index, **arguments)
    torch.testing.assert_close((out, edges), (expected[0], expected[1][0]))
    assert_same(mine, theirs, weights, expected[1][1], [x])


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "GCN2Conv"])
@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse_csr, lambda x: from_torch_sparse(x.to_sparse())])
def test_sparse_features(name, convert):
    mine, theirs = twins(name)
    x, edge_index = features(11, WIDTH).detach().relu(), messy_graph()
    out, expected = mine(convert(x), edge_index), theirs(x, edge_index)
    assert_same(mine, theirs, out, expected, []) if out.requires_grad else torch.testing.assert_close(
        out, expected
    )


def test_chebyshev_with_an_eigenvalue_for_each_graph():
    edge_index = torch.cat([messy_graph(), messy_graph(seed=1) + 11], 1)
    arguments = {"batch": torch.arange(22) // 11, "lambda_max": torch.tensor([2.0, 3.0], dtype=torch.float64)}
    compare(*twins("ChebConv", normalization=None), features(22, WIDTH), edge_index, **arguments)
    compare(*twins("ChebConv"), features(22, WIDTH), edge_index, lambda_max=1.5)


def test_improved_gcn_with_weights():
    mine, theirs = twins("GCNConv", improved=True)
    edge_index = messy_graph()
    compare(mine, theirs, features(11, WIDTH), edge_index, **extras(mine, edge_index, True))


def test_appnp_edge_dropout_keeps_the_mean():
    layer, x, edge_index = ours.APPNP(1, 0.1, dropout=0.3), torch.ones(11, 1), messy_graph()
    draws = torch.stack([layer(x, edge_index) for _ in range(400)])
    assert draws.std(0).min() > 0
    torch.testing.assert_close(draws.mean(0), layer.eval()(x, edge_index), rtol=0, atol=0.12)


@pytest.mark.parametrize("name", ["SGConv", "SSGConv"])
def test_cached_smoothing_is_reused_and_never_stale(native, name):
    mine, _ = twins(name, cached=True)
    _, theirs = twins(name)
    x, edge_index = features(11, WIDTH).detach(), messy_graph()
    weight = torch.rand(edge_index.shape[1], dtype=torch.float64)
    if native.name != "cpu":
        pytest.skip("the cache is for the CPU")
    mine(x, edge_index)
    native.calls.clear()
    compare(mine, theirs, x, edge_index)
    assert not native.calls
    for array in x.numpy(), weight.numpy(), weight.numpy():
        array[1] += 1
        compare(mine, theirs, x, edge_index, edge_weight=weight)


def test_cluster_gcn_with_its_own_loops():
    edge_index = add_remaining_self_loops(messy_graph(), num_nodes=11)[0]  # PyG needs one on every node
    compare(*twins("ClusterGCNConv", add_self_loops=False, diag_lambda=0.4), features(11, WIDTH), edge_index)


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
def test_lazy_residual(name):
    x, edge_index = features(11, WIDTH), messy_graph()
    torch.testing.assert_close(
        *(build(source, name, (-1, 5), residual=True)(x, edge_index) for source in (ours, pyg))
    )


@pytest.mark.parametrize("name", ["TAGConv", "ChebConv", "MixHopConv"])
def test_inner_maps_that_were_given_a_bias(name):
    mine, theirs = twins(name, (WIDTH, 1, *LAYERS[name][0][2:]))
    for layer in mine, theirs:
        torch.manual_seed(0)
        layer.lins[1] = torch.nn.Linear(WIDTH, 1)
    compare(mine, theirs, features(11, WIDTH), messy_graph())


def test_loose_inputs_that_pyg_takes():
    edge_index, counts, x = messy_graph(), torch.randint(5, (11, WIDTH)), features(11, WIDTH)
    for name in "GINConv", "SimpleConv":
        torch.testing.assert_close(*(layer(counts, edge_index) for layer in twins(name)))
    for weight in torch.rand(1), torch.rand(1, edge_index.shape[1]), torch.rand(edge_index.shape[1], 1):
        compare(*twins("GraphConv"), x, edge_index, edge_weight=weight)
    compare(*twins("SimpleConv"), torch._neg_view(x), edge_index)
    wide = torch.rand(4, 11).round().to_sparse_csr()
    for name, options in (
        ("GCNConv", {"normalize": False}),
        ("SimpleConv", {}),
        ("LGConv", {"normalize": False}),
    ):
        compare(*twins(name, **options), x, wide)
    with pytest.raises(ValueError, match="11 sources and 4 targets"):
        twins("GCNConv")[0](x, wide)
