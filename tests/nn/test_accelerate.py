"""The swap, and PyG's own machinery around our layers."""

import copy
import subprocess
import sys

import pytest
import torch
import torch_geometric.nn as pyg
from layer_cases import FLIP, LAYERS, WIDTH, assert_same, build, call, compare, features, messy_graph, twins
from torch_geometric.data import Data
from torch_geometric.explain import Explainer, GNNExplainer, GraphMaskExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.loader import DataLoader
from torch_geometric.utils import get_num_hops

import sparsegnn
from sparsegnn import accelerate, nn, report, restore

pytestmark = pytest.mark.usefixtures("float64")


def paths(model):
    return [row.path for row in report(model)]


@pytest.mark.parametrize("name", LAYERS)
def test_swap_and_restore(native, name):
    theirs = build(pyg, name).to(native.device)
    mine = copy.deepcopy(theirs)
    parameters = list(map(id, mine.parameters()))
    assert accelerate(mine, strict=True) is mine and type(mine) is getattr(nn, name)
    assert list(map(id, mine.parameters())) == parameters
    x, edge_index = features(11, WIDTH, device=native.device), messy_graph(device=native.device)
    compare(mine, theirs, x, edge_index)
    assert native.calls
    assert type(restore(mine)) is type(theirs) and vars(mine).keys() == vars(theirs).keys()
    native.calls.clear()
    compare(mine, theirs, x, edge_index)
    assert not native.calls


@pytest.mark.parametrize("kind", [pyg.GCN, pyg.GraphSAGE, pyg.GAT, pyg.GIN])
def test_stock_models_on_batches_and_trimmed(kind):
    theirs = kind(WIDTH, 5, num_layers=2, out_channels=3, norm="batch_norm", jk="last")
    mine = accelerate(copy.deepcopy(theirs), strict=True)
    assert paths(mine) == ["fast"] * 2 and get_num_hops(mine) == 2
    graphs = [Data(torch.randn(11, WIDTH), messy_graph(seed=seed)) for seed in range(4)]
    for batch in DataLoader(graphs, batch_size=3):
        assert_same(mine, theirs, mine(batch.x, batch.edge_index), theirs(batch.x, batch.edge_index), [])
    x, hops = features(6, WIDTH), torch.tensor([[2, 3, 3, 4, 5], [0, 0, 1, 2, 3]])
    trim = {"num_sampled_nodes_per_hop": [2, 2, 2], "num_sampled_edges_per_hop": [3, 2]}
    assert_same(mine, theirs, mine(x, hops, **trim), theirs(x, hops, **trim), [x])


RELATIONS = {("a", "to", "b"): (11, 7), ("b", "to", "a"): (7, 11), ("a", "self", "a"): (11, 11)}


@pytest.mark.parametrize("route", ["to_hetero, then swap", "swap, then to_hetero", "HeteroConv"])
def test_heterogeneous_models(route):
    def make(swap):
        torch.manual_seed(0)
        if route == "HeteroConv":
            return swap(
                pyg.HeteroConv({key: pyg.GATConv((-1, -1), 5, add_self_loops=False) for key in RELATIONS})
            )
        model, metadata = pyg.GraphSAGE((-1, -1), 5, 2), (["a", "b"], list(RELATIONS))
        return (
            swap(pyg.to_hetero(model, metadata))
            if route.endswith("swap")
            else pyg.to_hetero(swap(model), metadata)
        )

    x = {"a": features(11, WIDTH), "b": features(7, 3)}
    edges = {key: messy_graph(*sizes) for key, sizes in RELATIONS.items()}
    mine, theirs = make(accelerate), make(lambda model: model)
    expected = theirs(x, edges)
    mine.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(mine(x, edges), expected)
    assert set(paths(mine)) == {"fast"}


def test_sequential():
    def make(source):
        layers = [
            (build(source, "GCNConv"), "x, e -> x"),
            torch.nn.ReLU(),
            (build(source, "LGConv"), "x, e -> x"),
        ]
        return pyg.Sequential("x, e", layers)

    x, edge_index = features(11, WIDTH), messy_graph()
    for model in make(nn), accelerate(make(pyg)):
        torch.testing.assert_close(model(x, edge_index), make(pyg)(x, edge_index))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("loops", ["some", "all"])
def test_explainer_masks(native, name, loops):
    (mine, theirs), x = twins(name, device=native.device), features(11, WIDTH, device=native.device)
    edge_index = messy_graph()
    if loops == "all" or name == "SimpleConv":
        edge_index = torch.cat(
            [edge_index[:, edge_index[0] != edge_index[1]], torch.arange(11).repeat(2, 1)], 1
        )
    edge_index = edge_index.to(native.device)
    mask, plain = features(edge_index.shape[1], device=native.device), call(mine, x, edge_index)
    for layer in mine, theirs:
        set_masks(layer, mask, edge_index)
    native.calls.clear()
    out = call(mine, x, edge_index)
    assert native.calls and not torch.allclose(out, plain)
    assert_same(mine, theirs, out, call(theirs, x, edge_index), [x, mask])
    clear_masks(mine)
    torch.testing.assert_close(call(mine, x, edge_index), plain)


def test_gnn_explainer():
    x, edge_index, theirs = torch.randn(11, WIDTH), messy_graph(), pyg.GCN(WIDTH, 5, 2, 3)
    settings = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}

    def explain(model):
        torch.manual_seed(1)
        return Explainer(model, GNNExplainer(5), "model", settings, edge_mask_type="object")(
            x, edge_index, index=1
        )

    expected = explain(theirs).edge_mask
    mine = accelerate(copy.deepcopy(theirs), strict=True)  # a copy of a model that has been explained
    torch.testing.assert_close(explain(mine).edge_mask, expected)
    torch.testing.assert_close(explain(restore(mine)).edge_mask, expected)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("options", [{}, FLIP], ids=["flow", "flipped"])
def test_message_hooks_take_pyg_s_path(name, options):
    (mine, theirs), x, edge_index = twins(name, **options), features(11, WIDTH), messy_graph()
    handle, _ = (layer.register_message_forward_hook(lambda _, __, out: 2 * out) for layer in (mine, theirs))
    assert report(mine)[0][2:4] == ("fallback", "it has message_forward_hooks")
    for graph in edge_index, sparsegnn.Pattern.from_edge_index(edge_index, 11):
        assert_same(mine, theirs, call(mine, x, graph), call(theirs, x, edge_index), [x])
    handle.remove()
    assert paths(mine) == ["fast"]


def test_hooks_on_a_layer_and_on_its_linear_maps():
    mine, theirs = twins("SAGEConv")
    for layer in mine, theirs:
        layer.lin_l.register_forward_pre_hook(lambda _, inputs: inputs[0].tanh())
        layer.register_forward_hook(lambda _, __, out: out + 1)
    compare(mine, theirs, features(11, WIDTH), messy_graph())
    assert paths(mine) == ["fast"]


@pytest.mark.parametrize("aggr", ["lstm", "std", ["mean", "max"]], ids=str)
def test_other_aggregations(aggr):
    (mine, theirs), edge_index = twins("SAGEConv", aggr=aggr), messy_graph()
    edge_index = edge_index[:, edge_index[1].argsort()]
    compare(mine, theirs, features(11, WIDTH), edge_index)
    assert paths(mine) == ["fallback"]
    with pytest.raises(ValueError, match="takes no edge weights"):
        mine(features(11, WIDTH), nn.TrainableAdjacency(edge_index, 11))


def test_a_subclass_keeps_its_meaning():
    def doubled(base):
        class Doubled(base):
            def message(self, x_j):
                return 2 * x_j

        torch.manual_seed(0)
        return Doubled(WIDTH, 3)

    mine, swapped, theirs = doubled(nn.SAGEConv), accelerate(doubled(pyg.SAGEConv)), doubled(pyg.SAGEConv)
    assert report(mine)[0][2:4] == ("fallback", "Doubled overrides message()")
    for layer in mine, swapped:
        compare(layer, theirs, features(11, WIDTH), messy_graph())
    assert report(swapped)[0][2:] == ("compiled", "", "a kernel", "")


def test_report_and_strict():
    layers = [
        pyg.GCNConv(1, 1),
        pyg.GCNConv(1, 1, improved=True),
        pyg.EdgeConv(None),
        pyg.SAGEConv(1, 1, "std"),
    ]
    model = torch.nn.ModuleList(layers)
    with pytest.raises(ValueError, match=r"(?s)accelerated:\s+3: .*Std"):
        accelerate(model, strict=True)
    assert paths(model) == ["left"] * 4
    assert paths(accelerate(model)) == ["fast", "fast", "compiled", "fallback"]
    assert "3     SAGEConv  fallback  its aggregation is Std" in str(report(model))
    accelerate(model[0], strict=True).register_propagate_forward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="strict=True"):
        model[0](torch.ones(11, 1), messy_graph())


def test_restore_leaves_layers_that_were_built_as_ours():
    assert type(restore(accelerate(nn.GCNConv(1, 1)))) is nn.GCNConv


def test_pyg_s_own_layers_still_work_when_ours_come_first():
    script = """
import torch, torch_geometric.nn as pyg, sparsegnn.nn as nn
x, edges = torch.randn(3, 2), torch.tensor([[0, 1], [1, 2]])
for name in "GCNConv", "GATConv":
    ours, theirs = getattr(nn, name)(2, 2), getattr(pyg, name)(2, 2)
    theirs.load_state_dict(ours.state_dict())
    torch.testing.assert_close(ours(x, edges), theirs(x, edges))
    assert theirs.propagate.__module__.endswith("_propagate")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_explainer_that_brings_its_own_messages():
    x, edge_index, theirs = torch.randn(11, WIDTH), messy_graph(), pyg.GCN(WIDTH, 5, 2, 3)
    settings = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}

    def explain(model):
        torch.manual_seed(1)
        algorithm = GraphMaskExplainer(2, epochs=2, log=False)
        return Explainer(model, algorithm, "model", settings, "attributes", "object")(
            x, edge_index, index=1
        ).edge_mask

    torch.testing.assert_close(explain(accelerate(copy.deepcopy(theirs))), explain(theirs))


def test_pyg_s_path_keeps_sparse_forms_and_improved():
    (mine, theirs), x = twins("SAGEConv"), features(11, WIDTH)
    for layer in mine, theirs:
        layer.register_message_and_aggregate_forward_hook(lambda _, __, out: 2 * out)
    compare(mine, theirs, x, torch.rand(11, 11).round().to_sparse_csr())
    layer = twins("GCNConv", improved=True)[0]
    expected = layer(x, messy_graph())
    layer.register_message_forward_hook(lambda *_: None)
    torch.testing.assert_close(layer(x, messy_graph()), expected)
