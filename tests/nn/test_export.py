"""ONNX, `jit.trace` and `torch.export`: a program recorded on one graph gives eager's numbers on another."""

import copy
import io
from functools import partial

import pytest
import torch
import torch_geometric.nn as pyg
from layer_cases import LAYERS, WIDTH, build, call, messy_graph, takes

from sparsegnn import accelerate, nn, restore

NODES, EDGES, TARGETS = (torch.export.Dim(name) for name in ("nodes", "edges", "targets"))


class Called(torch.nn.Module):
    """Several layers side by side, since an export takes longer than a layer adds to it."""

    def __init__(self, layers):
        super().__init__()
        self.layers = torch.nn.ModuleList(layers)

    def forward(self, x, edge_index, weight):
        outs = []
        for layer in self.layers:
            if getattr(layer, "edge_dim", None):
                outs.append(layer(x, edge_index, torch.stack([weight, weight.cos()], 1)))
                continue
            outs.append(call(layer, x, edge_index))
            if takes(type(layer).__name__, "edge_weight"):
                outs.append(call(layer, x, edge_index, edge_weight=weight))
        return tuple(outs)


def inputs(nodes, edges):
    edge_index = messy_graph(nodes, nodes, edges, seed=edges)
    return torch.randn(nodes, WIDTH), edge_index, torch.rand(edge_index.shape[1]) + 0.2


VARIANTS = [
    ("SAGEConv", {"aggr": "max"}),
    ("GraphConv", {"aggr": "min"}),
    ("GCNConv", {"improved": True, "flow": "target_to_source"}),
    ("GATConv", {"edge_dim": 2}),
    ("GATv2Conv", {"edge_dim": 2}),
    ("TransformerConv", {"edge_dim": 2}),
]


def model(kind, cases):
    layers = Called([build(nn if kind == "imported" else pyg, name, **options) for name, options in cases])
    return (accelerate(layers, strict=True) if kind == "swapped" else layers).float().eval()


def through_onnx(module, example, shapes, optimize=True):
    onnxruntime = pytest.importorskip("onnxruntime")
    program = torch.onnx.export(module, example, dynamic_shapes=shapes, optimize=optimize, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 4
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)

    def run(*tensors):
        feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), tensors, strict=True)}
        return tuple(map(torch.from_numpy, session.run(None, feed)))

    return run


def through_torchscript(module, example, shapes):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(module, example), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    assert "sparsegnn::" not in str(loaded.inlined_graph)  # so that it runs without this package
    return loaded


def through_export(module, example, shapes):
    return torch.export.export(module, example, dynamic_shapes=shapes).module()


def assert_same_on_other_graphs(module, exporter):
    program = exporter(module, inputs(11, 40), ({0: NODES}, {1: EDGES}, {0: EDGES}))
    for other in inputs(17, 70), inputs(300, 9000):
        with torch.no_grad():
            for actual, expected in zip(program(*other), module(*other), strict=True):
                torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5 * expected.abs().max())


ALL = [(name, {}) for name in LAYERS] + VARIANTS


@pytest.mark.parametrize("exporter", [through_onnx, through_torchscript, through_export])
@pytest.mark.parametrize("kind", ["swapped", pytest.param("imported", marks=pytest.mark.exhaustive)])
def test_every_layer(kind, exporter):
    if exporter is through_onnx:  # whose optimiser takes a minute over so large a model
        exporter = partial(through_onnx, optimize=False)
    assert_same_on_other_graphs(model(kind, ALL), exporter)


def test_onnx_sums_repeated_targets_on_several_threads():
    module = accelerate(pyg.GCN(WIDTH, 32, 2)).eval()
    program = through_onnx(module, inputs(11, 40)[:2], ({0: NODES}, {1: EDGES}))
    x, edge_index, _ = inputs(20, 200_000)
    torch.testing.assert_close(program(x, edge_index)[0], module(x, edge_index), rtol=1e-3, atol=1e-4)


class Bipartite(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.sage, self.gat = pyg.SAGEConv(WIDTH, 3), pyg.GATConv(WIDTH, 2, 2)

    def forward(self, source, target, edge_index):
        return self.sage((source, target), edge_index), self.gat((source, target), edge_index)


@pytest.mark.parametrize("exporter", [through_onnx, through_torchscript])
def test_pairs_of_other_sizes(exporter):
    theirs = Bipartite().eval()
    example, other = (
        (torch.randn(m, WIDTH), torch.randn(n, WIDTH), messy_graph(m, n)) for m, n in [(11, 7), (8, 19)]
    )
    program = exporter(accelerate(copy.deepcopy(theirs)), example, ({0: NODES}, {0: TARGETS}, {1: EDGES}))
    torch.testing.assert_close(program(*other), theirs(*other))


class Learned(torch.nn.Module):
    def __init__(self):
        super().__init__()
        edge_index = messy_graph()
        self.adjacency = nn.TrainableAdjacency(edge_index, 11, torch.rand(edge_index.shape[1]) + 0.2)
        self.pruned = nn.SparseLinear(torch.randn(WIDTH, WIDTH).relu())
        self.gcn, self.gat = nn.GCNConv(WIDTH, 5), nn.GATConv(5, 2, 2)

    def forward(self, x):
        return (self.gat(self.gcn(self.pruned(x), self.adjacency), self.adjacency),)


@pytest.mark.parametrize("exporter", [through_onnx, through_torchscript])
def test_modules_that_own_a_pattern(exporter):
    module, x = Learned().eval(), torch.randn(11, WIDTH)
    torch.testing.assert_close(exporter(module, (torch.randn(11, WIDTH),), None)(x), module(x))


def test_onnx_of_a_program_that_was_exported_first():
    def exporter(module, example, shapes):
        return through_onnx(torch.export.export(module, example, dynamic_shapes=shapes), example, None)

    assert_same_on_other_graphs(model("imported", [("GCNConv", {}), ("GATConv", {})]), exporter)


def test_tensorboard_draws_a_swapped_model(tmp_path):
    writer = pytest.importorskip("torch.utils.tensorboard").SummaryWriter(tmp_path)
    with writer:
        writer.add_graph(accelerate(pyg.GAT(WIDTH, 4, 2)), inputs(11, 40)[:2])
    assert b"GATConv" in next(tmp_path.iterdir()).read_bytes()


def test_scripting_names_restore():
    x, edge_index, _ = inputs(11, 40)
    swapped = accelerate(pyg.GCN(WIDTH, 4, 2))
    expected = swapped(x, edge_index)
    with pytest.raises(RuntimeError, match=r"sparsegnn\.restore\(model\)"):
        torch.jit.script(swapped)
    torch.testing.assert_close(torch.jit.script(restore(swapped))(x, edge_index), expected)
