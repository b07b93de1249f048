"""`accelerate` on the user's own classes, and what has to keep working around them."""

import copy
import gc
import io
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
import torch_geometric.nn as pyg
from compiled_cases import METADATA, WIDTH, Inputs, assert_as_pyg, build, mlp
from paper_layers import MPNN, BondGIN
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.utils import softmax

from sparsegnn import Pattern, accelerate, nn, report, restore

pytestmark = pytest.mark.usefixtures("float64")


def paths(model):
    return [row.path for row in report(model)]


def mpnn_call(inputs=None):
    inputs = inputs or Inputs()
    return inputs.x(), inputs.graph, inputs.attr(4)


class OrthogonalGCN(pyg.GCNConv):
    def reset_parameters(self):
        super().reset_parameters()
        torch.nn.init.orthogonal_(self.lin.weight)


class ResidualGAT(pyg.GATConv):
    def forward(self, x, edge_index):
        return x + super().forward(x, edge_index)


class Unnormalised(pyg.GCNConv):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=self.lin(x), edge_weight=None)


class SquaredSAGE(pyg.SAGEConv):
    def message(self, x_j):
        return x_j.square()


class Clashing(pyg.GCNConv):
    def _adjacency(self):
        return "the user's own"


@pytest.mark.parametrize(
    ("kind", "path", "kernel"),
    [
        (OrthogonalGCN, "fast", "convolve"),
        (ResidualGAT, "fast", "attention"),
        (Unnormalised, "compiled", "spmm"),
        (SquaredSAGE, "compiled", "evaluate"),
        (Clashing, "compiled", "spmm"),
    ],
)
def test_subclasses_of_the_hand_written_layers(native, kind, path, kernel):
    inputs = Inputs(native.device)
    mine = assert_as_pyg(kind(WIDTH, WIDTH).to(native.device), (inputs.x(), inputs.graph))
    assert paths(mine) == [path] and native.calls[kernel]
    assert isinstance(mine, kind) and type(mine).__name__ == kind.__name__
    twin = pickle.loads(pickle.dumps(mine))
    assert type(twin) is type(mine) and type(restore(twin)) is kind


def test_swap_and_restore(native):
    theirs, arguments = MPNN(WIDTH).to(native.device), mpnn_call(Inputs(native.device))
    mine = assert_as_pyg(theirs, arguments)
    assert isinstance(mine, MPNN) and repr(mine) == repr(theirs) and native.calls["evaluate"]
    assert "propagate" not in vars(mine) and mine.state_dict().keys() == theirs.state_dict().keys()
    assert type(restore(mine)) is MPNN and vars(mine).keys() == vars(theirs).keys()
    native.calls.clear()
    assert_as_pyg(theirs, arguments, mine)
    assert not native.calls


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_stand_alone(duplicate):
    theirs, arguments = MPNN(WIDTH), mpnn_call()
    mine = assert_as_pyg(theirs, arguments)
    twin = duplicate(mine)
    for parameter in mine.parameters():
        parameter.data.zero_()
    assert_as_pyg(theirs, arguments, twin)
    assert paths(twin) == ["compiled"]


def test_pickles_open_in_a_new_process():
    inputs, file = Inputs(), io.BytesIO()
    arguments = inputs.x(), inputs.graph
    layers = [accelerate(build(pyg, "EdgeConv")[0]), build(nn, "ResGatedGraphConv")[0]]
    torch.save((layers, arguments, [layer(*arguments) for layer in layers]), file)
    script = """
import io, sys, torch
layers, arguments, expected = torch.load(io.BytesIO(sys.stdin.buffer.read()), weights_only=False)
torch.testing.assert_close([layer(*arguments) for layer in layers], expected)
"""
    subprocess.run([sys.executable, "-c", script], input=file.getvalue(), check=True)


def test_a_call_leaves_no_cycle_that_holds_a_tensor():
    layer, arguments = accelerate(MPNN(WIDTH)), mpnn_call()
    gc.collect()
    gc.disable()
    try:
        x = arguments[0] * 2
        out = layer(x, *arguments[1:])
        alive = [weakref.ref(tensor.untyped_storage()) for tensor in (x, out)]
        del x, out
        assert [weak() for weak in alive] == [None, None]
    finally:
        gc.enable()


class Pair(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = pyg.ResGatedGraphConv((-1, -1), 5), pyg.EdgeConv(mlp(10, 8, 3)())

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).tanh(), edge_index)


@pytest.mark.parametrize("swap_first", [False, True])
def test_to_hetero(swap_first):
    x, edges = Inputs().hetero()
    theirs = pyg.to_hetero(Pair(), METADATA)
    mine = (
        pyg.to_hetero(accelerate(Pair()), METADATA)
        if swap_first
        else accelerate(pyg.to_hetero(Pair(), METADATA))
    )
    for model in mine, theirs:
        model(x, edges)
    mine.load_state_dict(theirs.state_dict())
    assert_as_pyg(theirs, (x, edges), mine)
    assert paths(mine) == ["compiled"] * 6


def test_gnn_explainer(native):
    inputs, theirs = Inputs(), Pair()
    x = inputs.x().detach()
    theirs(x, inputs.graph)
    settings = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}

    def explain(model):
        torch.manual_seed(1)
        explainer = Explainer(model, GNNExplainer(5), "model", settings, edge_mask_type="object")
        return explainer(x, inputs.graph, index=1).edge_mask

    mine = accelerate(copy.deepcopy(theirs))
    torch.testing.assert_close(explain(mine), explain(theirs))
    native.calls.clear()
    assert_as_pyg(theirs, (x, inputs.graph), mine)
    assert native.calls["evaluate"]
    torch.testing.assert_close(explain(restore(mine)), explain(theirs))


@pytest.mark.parametrize("stage", ["propagate", "message", "aggregate"])
def test_hooks_that_change_a_result(stage):
    theirs = MPNN(WIDTH)
    getattr(theirs, f"register_{stage}_forward_hook")(lambda _, __, out: out.tanh())
    assert report(assert_as_pyg(theirs, mpnn_call()))[0].fused


@pytest.mark.parametrize("x_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "name", ["EdgeConv", "CGConv", "GENConv", "PNAConv", "ResGatedGraphConv", "FeaStConv"]
)
def test_autocast(native, name, x_dtype):
    inputs, theirs = Inputs(native.device), build(pyg, name)[0].to(native.device, torch.float32)
    x = inputs.x().to(x_dtype)
    exact = copy.deepcopy(theirs).double()(x.double(), inputs.graph)
    with torch.autocast(native.device.type, torch.bfloat16):
        out, expected = (layer(x, inputs.graph) for layer in (accelerate(copy.deepcopy(theirs)), theirs))
    assert out.dtype is expected.dtype and native.calls
    assert (out - exact).norm() < 0.03 * exact.norm()
    assert torch.autograd.grad(out.float().sum(), x)[0].isfinite().all()


def test_inference_mode_and_then_training():
    theirs, arguments = MPNN(WIDTH), mpnn_call()
    mine = accelerate(copy.deepcopy(theirs))
    with torch.inference_mode():
        torch.testing.assert_close(mine(*arguments), theirs(*arguments))
    assert report(mine)[0].fused
    assert_as_pyg(theirs, arguments, mine)


def test_compile_export_and_transforms():
    theirs, inputs = build(pyg, "ResGatedGraphConv")[0], Inputs()
    mine, x = accelerate(copy.deepcopy(theirs)), inputs.x()
    torch.compiler.reset()
    compiled = torch.compile(mine, fullgraph=True, backend="aot_eager")
    assert_as_pyg(theirs, (x, inputs.graph), compiled)
    expected = theirs(x, inputs.graph)
    torch.testing.assert_close(
        torch.export.export(mine, (x, inputs.graph)).module()(x, inputs.graph), expected
    )
    torch.testing.assert_close(torch.jit.trace(mine, (x, inputs.graph))(x, inputs.graph), expected)
    jacobian = torch.autograd.functional.jacobian(lambda x: theirs(x, inputs.graph), x)
    torch.testing.assert_close(torch.func.jacfwd(mine)(x, inputs.graph), jacobian)
    batched = torch.autograd.functional.jacobian(lambda x: mine(x, inputs.graph), x, vectorize=True)
    torch.testing.assert_close(batched, jacobian)
    with pytest.raises(RuntimeError, match="restore"):
        torch.jit.script(mine)


class Scored(pyg.MessagePassing):
    """Attention in two steps, on a `propagate` of its own."""

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x, alpha=self.edge_updater(edge_index, x=x))

    def propagate(self, edge_index, **kwargs):
        return super().propagate(edge_index, **kwargs) + 1

    def edge_update(self, x_i, x_j, index, size_i):
        return softmax(-(x_i - x_j).abs().sum(-1), index, num_nodes=size_i)

    def message(self, x_j, alpha):
        return alpha[:, None] * x_j


def test_edge_updater_and_a_propagate_of_the_user_s_own():
    inputs = Inputs()
    (row,) = report(assert_as_pyg(Scored(), (inputs.x(), inputs.graph)))
    assert (row.fused, row.per_edge) == ("a kernel, SpMM", "[1] for the result or what it keeps")


def test_a_layer_inside_a_message():
    class Nested(pyg.MessagePassing):
        def __init__(self):
            super().__init__()
            self.inner = pyg.GCNConv(WIDTH, 3)

        def forward(self, x, edge_index, line_graph):
            return self.propagate(edge_index, x=x, line_graph=line_graph)

        def message(self, x_i, x_j, line_graph):
            return self.inner(x_i * x_j, line_graph)

    inputs = Inputs()
    assert_as_pyg(Nested(), (inputs.x(), inputs.graph, torch.randint(inputs.edges, (2, inputs.edges))))


def test_our_base_class_takes_every_graph_form():
    class Weighted(nn.MessagePassing):
        def forward(self, x, graph):
            return self.propagate(graph, x=x)

        def message(self, x_i, x_j, edge_weight=None):
            return (x_j - x_i) * (1 if edge_weight is None else edge_weight[:, None])

    inputs, layer = Inputs(), Weighted()
    x, (source, target) = inputs.x(), inputs.graph
    adjacency = nn.TrainableAdjacency(inputs.graph, len(x), inputs.weight())
    for graph, weight in (
        (Pattern.from_edge_index(inputs.graph, len(x)), 1),
        (adjacency, adjacency.edge_weight[:, None]),
    ):
        torch.testing.assert_close(
            layer(x, graph), torch.zeros_like(x).index_add(0, target, (x[source] - x[target]) * weight)
        )
    assert paths(layer) == ["compiled"]


def test_report_prints_what_is_fused_and_what_is_not():
    inputs = Inputs()
    with_norm = pyg.EdgeConv(pyg.MLP([2 * WIDTH, 8, 3]))
    model = accelerate(torch.nn.ModuleDict({"gin": BondGIN(WIDTH), "edge": with_norm, "unused": MPNN(WIDTH)}))
    model["gin"](inputs.x(), inputs.graph, torch.zeros(inputs.edges, 3, dtype=torch.long))
    model["edge"](inputs.x(), inputs.graph)
    assert str(report(model)).splitlines() == [
        "name    layer     path      reason             fused as  a row per edge",
        "gin     BondGIN   compiled                     a kernel",
        "edge    EdgeConv  compiled                     a kernel  [8] for batch_norm",
        "unused  MPNN      compiled  no eager call yet",
    ]


def test_a_warning_when_nothing_changes():
    with pytest.warns(UserWarning, match="accelerate changed nothing: Linear has no MessagePassing layer"):
        accelerate(torch.nn.Linear(1, 1))
    layer = pyg.GCNConv(1, 1)
    torch.nn.utils.parametrize.register_parametrization(layer, "bias", torch.nn.Tanh())
    with pytest.warns(UserWarning, match="changed nothing: the model: its parametrizations"):
        accelerate(layer)
