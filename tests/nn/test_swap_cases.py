"""Calls on which a swapped layer could part ways with PyG, each with its right value."""

import copy
import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch_geometric.nn as pyg
from layer_cases import ATTENTION, LAYERS, WIDTH, assert_same, build, call, features, messy_graph, takes
from torch_geometric import EdgeIndex
from torch_geometric.explain.algorithm.utils import set_masks

from sparsegnn import accelerate, nn, report, restore

PAIR = torch.tensor([[0, 1], [1, 0]])
X = torch.tensor([[1.0], [2.0]])
NO_EDGES = PAIR[:, :0]


def plain(layer):
    """Swapped, with weights 1 and no bias."""
    for name, parameter in layer.named_parameters():
        if name != "alpha":
            parameter.data.fill_(0 if "bias" in name else 1)
    return accelerate(layer)


def close(out, expected):
    torch.testing.assert_close(out.flatten(), torch.tensor(expected, dtype=out.dtype))


def swapped_twins(name, arguments=None, **options):
    theirs = build(pyg, name, arguments, **options)
    return accelerate(copy.deepcopy(theirs)), theirs


def path(layer):
    return report(layer)[0].path


# Settings that are tensors


@pytest.mark.parametrize("make", [lambda *a, **k: accelerate(pyg.APPNP(*a, **k)), nn.APPNP])
def test_a_learned_teleport(native, make):
    layer = make(1, alpha=torch.nn.Parameter(torch.tensor(0.1))).to(native.device)
    layer(X.to(native.device), PAIR.to(native.device))[0].backward()
    assert float(layer.alpha.grad) == pytest.approx(-0.5) and native.calls


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("source", ["swapped", "imported"])
@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("APPNP", "alpha"),
        ("GCN2Conv", "alpha"),
        ("SSGConv", "alpha"),
        ("ClusterGCNConv", "diag_lambda"),
        ("GATConv", "fill_value"),
        ("GATv2Conv", "fill_value"),
    ],
)
def test_settings_that_train(name, setting, source):
    options = {"edge_dim": 2} if setting == "fill_value" else {}
    theirs, mine = (build(package, name, **options) for package in (pyg, nn if source == "imported" else pyg))
    for layer in mine, theirs:
        setattr(layer, setting, torch.nn.Parameter(torch.tensor(0.3)))
    x, edge_index = features(11, WIDTH), messy_graph()
    arguments = {"edge_attr": torch.randn(edge_index.shape[1], 2)} if options else {}
    outs = (call(layer, x, edge_index, **arguments) for layer in (accelerate(mine), theirs))
    assert_same(mine, theirs, *outs, [x])


# Quirks


def test_a_self_loop_in_a_torch_matrix_counts_twice(native):
    matrix = torch.tensor([[1.0, 1.0], [1.0, 0.0]]).to_sparse_csr().to(native.device)
    out = plain(pyg.GCNConv(1, 1)).to(native.device)(X.to(native.device), matrix)
    close(out.cpu(), [2 / 3 + 2 / 6**0.5, 1 / 6**0.5 + 1])
    assert native.calls


class SparseTensorStandIn:
    """The two methods through which layers read a `SparseTensor`, since torch_sparse takes long to build."""

    def __init__(self, matrix):
        self.matrix = matrix

    def sparse_sizes(self):
        return self.matrix.shape

    def coo(self):
        row, col = self.matrix.nonzero().unbind(1)
        return row, col, self.matrix[row, col]


@pytest.mark.parametrize("real", [False, True], ids=["stand-in", "torch_sparse"])
def test_a_sparse_tensor_s_self_loops_are_reset(native, real):
    convert = pytest.importorskip("torch_sparse").SparseTensor.from_dense if real else SparseTensorStandIn
    x, matrix = X.to(native.device), convert(torch.tensor([[5.0, 3.0], [3.0, 0.0]], device=native.device))
    close(plain(pyg.GCNConv(1, 1)).to(native.device)(x, matrix).cpu(), [7 / 4, 5 / 4])
    close(plain(pyg.ClusterGCNConv(1, 1)).to(native.device)(x, matrix).cpu(), [3 / 4 + 1, 3 / 4 + 2])
    assert native.calls["spmm"] >= 2


def test_improved_needs_weights(native):
    layer = plain(pyg.GCNConv(1, 1, improved=True)).to(native.device)
    x, edge_index = X.to(native.device), PAIR.to(native.device)
    close(layer(x, edge_index).cpu(), [1.5, 1.5])
    close(layer(x, edge_index, x.new_ones(2)).cpu(), [4 / 3, 5 / 3])
    assert native.calls and path(layer) == "fast"


CACHING = {
    "GCNConv": lambda: pyg.GCNConv(1, 1, cached=True),
    "APPNP": lambda: pyg.APPNP(1, 0.0, cached=True),
    "GCN2Conv": lambda: pyg.GCN2Conv(1, 0.0, cached=True),
    "SGConv": lambda: pyg.SGConv(1, 1, cached=True),
    "SSGConv": lambda: pyg.SSGConv(1, 1, 0.0, cached=True),
}


@pytest.mark.parametrize("name", CACHING)
def test_cached_keeps_the_first_graph(native, name):
    layer = plain(CACHING[name]()).to(native.device)
    x, pair, no_edges = (tensor.to(native.device) for tensor in (X, PAIR, NO_EDGES))
    close(call(layer, x, pair).cpu(), [1.5, 1.5])
    assert native.calls
    for _ in range(2):
        close(call(layer, x, no_edges).cpu(), [1.5, 1.5])
        close(call(restore(layer), x, no_edges).cpu(), [1.5, 1.5])
        layer = copy.deepcopy(accelerate(layer))
    layer.reset_parameters()
    close(call(plain(layer), x, no_edges).cpu(), [1, 2])


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("options", [{}, {"improved": True}, {"flow": "target_to_source"}], ids=str)
def test_a_cached_graph_serves_more_nodes_and_an_explainer(options):
    mine, theirs = swapped_twins("GCNConv", cached=True, **options)
    edge_index, mask = messy_graph(), features(messy_graph().shape[1])
    for nodes, seed in (11, 0), (11, 1), (15, 1):
        x = features(nodes, WIDTH)
        assert_same(mine, theirs, *(layer(x, messy_graph(seed=seed)) for layer in (mine, theirs)), [x])
    x = features(11, WIDTH)
    for layer in mine, theirs:
        set_masks(layer, mask, edge_index)
    assert_same(mine, theirs, mine(x, edge_index), theirs(x, edge_index), [x, mask])


def test_cached_leaves_learned_edges_learning():
    layer, adjacency = plain(pyg.GCNConv(1, 1, cached=True)), nn.TrainableAdjacency(PAIR, 2)
    close(layer(X, NO_EDGES), [1, 2])
    for _ in range(2):
        assert torch.autograd.grad(layer(X, adjacency)[0], adjacency.raw_weight)[0].all()


def test_weights_beside_a_torch_matrix_are_dropped():
    matrix = torch.tensor([[0.0, 3.0], [3.0, 0.0]]).to_sparse_csr()
    close(plain(pyg.SimpleConv())(X, matrix, torch.zeros(2)), [6, 3])


def test_a_negative_degree_gives_nan():
    assert plain(pyg.GCNConv(1, 1))(X, PAIR, torch.tensor([-2.0, -2.0])).isnan().all()


# Dtypes


@pytest.mark.parametrize(
    "layer", [accelerate(pyg.SimpleConv()), nn.SimpleConv()], ids=["swapped", "imported"]
)
def test_complex_numbers(layer):
    close(layer(X, PAIR, torch.tensor([1j, 1j])), [2j, 1j])
    assert report(layer)[0][2:4] == ("fallback", "in its last call, it was given complex numbers")
    close(layer(X * 1j, PAIR), [2j, 1j])
    close(layer(X, PAIR), [2, 1])
    assert path(layer) == "fast"


@pytest.mark.parametrize("width", [3, WIDTH, 15])
@pytest.mark.parametrize("name", [name for name, (arguments, _) in LAYERS.items() if WIDTH in arguments[:1]])
def test_the_dtype_under_autocast_is_pyg_s_at_any_width(native, name, width):
    arguments = LAYERS[name][0] if name == "GCN2Conv" else (WIDTH, width, *LAYERS[name][0][2:])
    layers = (*swapped_twins(name, arguments), build(nn, name, arguments))
    x, edge_index = torch.randn(11, WIDTH, device=native.device), messy_graph(device=native.device)
    with torch.autocast(native.device.type, torch.bfloat16):
        assert len({call(layer.to(native.device).float(), x, edge_index).dtype for layer in layers}) == 1


# In place


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", ["LGConv", "TAGConv", "ARMAConv", "ChebConv"])
def test_one_weight_buffer_refilled_before_backward(name):
    (mine, theirs), x, edge_index = swapped_twins(name), features(11, WIDTH), messy_graph()[:, 1:-1]
    weights = torch.rand(2, edge_index.shape[1]) + 0.2

    def run(layer):
        buffer = torch.empty(edge_index.shape[1])
        return sum(layer(x, edge_index, buffer.copy_(weight)) for weight in weights)

    assert_same(mine, theirs, run(mine), run(theirs), [x])
    imported = build(nn, name)
    assert_same(imported, theirs, run(imported), run(theirs), [x])


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("SimpleConv", (), {"aggr": "max"}),
        ("SAGEConv", (WIDTH, WIDTH), {"aggr": "max", "root_weight": False}),
        ("GINConv", (torch.nn.Tanh,), {"aggr": "max"}),
        ("SGConv", (WIDTH, 1), {}),
        ("LGConv", (), {"normalize": False}),
    ],
)
def test_a_residual_added_in_place(name, arguments, options):
    mine, theirs = swapped_twins(name, arguments, **options)
    x, edge_index = features(11, WIDTH), messy_graph().unique(dim=1)
    weights = [features(edge_index.shape[1])] if name == "LGConv" else []

    def run(layer):
        h = x * 2
        h += layer(h, edge_index, *weights)
        return h

    assert_same(mine, theirs, run(mine), run(theirs), [x, *weights])


# Other inputs that PyG takes


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", ["SAGEConv", "GraphConv", "GINConv", "SimpleConv", "GATConv"])
def test_a_size_that_holds_a_tensor(name):
    (mine, theirs), x, edge_index = swapped_twins(name), features(11, WIDTH), messy_graph(11, 7)
    size = (11, edge_index[1].max() + 2)
    assert_same(mine, theirs, *(layer((x, None), edge_index, size=size) for layer in (mine, theirs)), [x])
    assert path(mine) == "fast"


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("dtype", [torch.int16, torch.int8, torch.uint8], ids=str)
@pytest.mark.parametrize("name", ["GCNConv", "GATConv", "SAGEConv"])
def test_narrow_indices(name, dtype):
    (mine, theirs), x, edge_index = swapped_twins(name), features(11, WIDTH), messy_graph()
    assert_same(mine, theirs, mine(x, edge_index.to(dtype)), theirs(x, edge_index), [x])


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", ATTENTION)
def test_edge_features_with_a_middle_dimension(name):
    (mine, theirs), x, edge_index = swapped_twins(name, edge_dim=2), features(11, WIDTH), messy_graph()
    attributes = features(edge_index.shape[1], 1, 2)
    assert_same(
        mine, theirs, *(layer(x, edge_index, attributes) for layer in (mine, theirs)), [x, attributes]
    )
    assert path(mine) == "fast"


@pytest.mark.parametrize("name", [name for name in LAYERS if name not in ("ChebConv", "ClusterGCNConv")])
def test_the_meta_device(name):
    """Finding self-loops, as those two always do, needs the indices' values, in PyG too."""
    options = {"add_self_loops": False} if hasattr(build(pyg, name), "add_self_loops") else {}
    mine, theirs = swapped_twins(name, **options)
    x, edge_index = features(11, WIDTH), messy_graph()
    weighted = {"edge_weight": torch.rand(edge_index.shape[1]).double()} if takes(name, "edge_weight") else {}
    for arguments in {}, weighted:
        expected = call(theirs, x, edge_index, **arguments)
        on_meta = {key: value.to("meta") for key, value in arguments.items()}
        out = call(copy.deepcopy(mine).to("meta"), x.to("meta"), edge_index.to("meta"), **on_meta)
        assert (out.shape, out.dtype, out.device.type) == (expected.shape, expected.dtype, "meta")


@pytest.mark.usefixtures("float64")
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", ["SAGEConv", "GraphConv", "GINConv", "SimpleConv", "TransformerConv"])
def test_vmap_over_graphs(name):
    mine, theirs = swapped_twins(name)
    x, graphs = features(3, 11, WIDTH), torch.randint(11, (3, 2, 30))
    expected = torch.stack([theirs(*one) for one in zip(x, graphs, strict=True)])
    assert_same(mine, theirs, torch.vmap(mine)(x, graphs), expected, [x])


@pytest.mark.parametrize("source", ["swapped", "imported"])
def test_global_backward_hooks_see_the_linear_maps(source):
    layer, seen = accelerate(pyg.SAGEConv(1, 1)) if source == "swapped" else nn.SAGEConv(1, 1), []
    with torch.nn.modules.module.register_module_full_backward_hook(lambda module, *_: seen.append(module)):
        layer(X.clone().requires_grad_(), PAIR).sum().backward()
    assert {layer.lin_l, layer.lin_r} <= set(seen)


@pytest.mark.parametrize("name", ATTENTION)
def test_return_attention_weights_false_is_as_in_this_pyg(name):
    x, edge_index = features(11, WIDTH), messy_graph()
    torch.testing.assert_close(
        *(layer(x, edge_index, return_attention_weights=False) for layer in swapped_twins(name))
    )


def test_padding_with_self_loops_out_of_range():
    layer = plain(pyg.GCNConv(1, 1))
    close(layer(X, torch.tensor([[0, 1, -1], [1, 0, -1]])), [1.5, 1.5])
    with pytest.raises(IndexError, match=r"2, outside the range \[0, 2\)"):
        layer(X, torch.tensor([[0, 1], [1, 2]]))


def test_an_edge_index_s_own_size_wins():
    (mine, theirs), x = swapped_twins("GCN2Conv", normalize=False), features(11, WIDTH)
    edge_index = EdgeIndex(messy_graph(11, 7), sparse_size=(11, 7))
    torch.testing.assert_close(mine(x, x, edge_index), theirs(x, x, edge_index))


def test_input_that_pyg_refuses_too_gets_our_message():
    with pytest.raises(ValueError, match=r"edge_weight must have shape \[2\]"):
        plain(pyg.GraphConv(1, 1))(X, PAIR, torch.ones(3))


def test_strict_refuses_a_call_that_needs_pyg():
    with pytest.raises(RuntimeError, match=r"strict=True.*complex64"):
        accelerate(pyg.SimpleConv(), strict=True)(X * 1j, PAIR)


# Numbers that are not finite


@pytest.mark.parametrize("nodes", [11, 6000])
@pytest.mark.parametrize("parameter", ["lin.weight", "att_src"])
def test_inf_in_one_head_stays_there(native, parameter, nodes):
    theirs = pyg.GATConv(WIDTH, 5, heads=3).to(native.device)
    theirs.get_parameter(parameter).data.view(-1)[0] = torch.inf
    mine = accelerate(copy.deepcopy(theirs))
    x, edge_index = (
        torch.randn(nodes, WIDTH, device=native.device),
        messy_graph(nodes, nodes, 3 * nodes, native.device),
    )
    outs = [layer(x, edge_index) for layer in (mine, theirs)]
    assert outs[0][:, 5:].isfinite().all() and outs[0][:, :5].isnan().any()
    torch.testing.assert_close(outs[0][:, 5:], outs[1][:, 5:])
    grads = [
        torch.autograd.grad(out.sum(), layer.lin.weight)[0][5:]
        for out, layer in zip(outs, (mine, theirs), strict=True)
    ]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-3)


@pytest.mark.usefixtures("float64")
def test_nan_in_a_source_that_no_edge_reads_reaches_no_gradient():
    mine, theirs = swapped_twins("SAGEConv", (40, 1))
    source, target, edge_index = torch.randn(11, 40), torch.randn(30, 40), messy_graph(11, 30, 200)
    source[-1] = torch.nan
    assert_same(mine, theirs, *(layer((source, target), edge_index) for layer in (mine, theirs)), [])


# Pickles


def test_a_swapped_model_pickled_by_the_first_release():
    model = torch.load(Path(__file__).parents[1] / "fixtures" / "swapped-0.1.0.pt", weights_only=False)
    close(model[0](X, PAIR), [1.5, 1.5])
    assert [row.path for row in report(model)] == ["fast", "fast"]
    assert [type(layer) for layer in restore(model)] == [pyg.GCNConv, nn.GATConv]


def test_a_swapped_model_in_a_new_process_runs_pyg_s_generated_code():
    """PyG's generic code reads a pair the other way round under this flow."""
    layer, file = pyg.SimpleConv(flow="target_to_source"), io.BytesIO()
    inputs = (torch.randn(5, 1), torch.randn(3, 1)), torch.tensor([[0, 2], [4, 1]])
    expected = layer(*inputs)
    torch.save((accelerate(layer), inputs, expected), file)
    script = """
import io, sys, torch
layer, inputs, expected = torch.load(io.BytesIO(sys.stdin.buffer.read()), weights_only=False)
torch.testing.assert_close(layer(*inputs), expected)
"""
    subprocess.run([sys.executable, "-c", script], input=file.getvalue(), check=True)
