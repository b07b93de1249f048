"""Layers, the algebra and training off the CPU: on this machine's accelerator, or else on a simulated one."""

import copy
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
import torch_geometric.nn as pyg
from layer_cases import OPTIONS, WIDTH, build, call, extras, messy_graph, takes
from training_graphs import communities

import sparsegnn
from sparsegnn import Pattern, nn
from sparsegnn import sparse as sp
from sparsegnn.train import RECIPES, fit, plots, predict

pytestmark = pytest.mark.filterwarnings("ignore:Synchronization debug mode")
simulation = sys.modules.get("simulated_device")
NODES = 11


@pytest.mark.skipif(torch.accelerator.is_available(), reason="the other tests have a device")
@pytest.mark.parametrize("name", ["reference", "triton"])
def test_on_a_simulated_device(name):
    if name == "triton":
        pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", name]
    done = subprocess.run(command, env=os.environ | {"SIMULATE_DEVICE": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout


@pytest.fixture(autouse=True)
def _no_float64(monkeypatch):
    if simulation:
        monkeypatch.setattr(simulation, "has_float64", False)


@contextmanager
def never_waiting(accelerator):
    if accelerator.name != "triton":  # the plain-torch kernels make no such promise
        yield
        return
    if simulation:
        simulation.may_wait = False
    elif torch.cuda.is_available():
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if simulation:
            simulation.may_wait = True
        elif torch.cuda.is_available():
            torch.cuda.set_sync_debug_mode("default")


def with_gradients(out, inputs):
    out = out.val if isinstance(out, sp.SparseMatrix) else out
    grad = torch.arange(out.numel(), device=out.device).view(out.shape).cos()
    return out.detach(), *torch.autograd.grad(out, inputs, grad, materialize_grads=True)


def assert_as_on_the_cpu(accelerator, compute, repeatable=True):
    """`compute(device)` gives the CPU's numbers and, with Triton, the same bits every time."""
    with sparsegnn.use_backend("cpu"):
        expected = compute(torch.device("cpu"))
    actual = compute(accelerator.device)
    assert all(x.device == accelerator.device for x in actual)
    for ours, theirs in zip(actual, expected, strict=True):  # float32 sums, in another order
        torch.testing.assert_close(ours.cpu(), theirs, rtol=1e-4, atol=1e-5 * max(1, theirs.abs().max()))
    if accelerator.name == "triton" and repeatable:
        torch.testing.assert_close(compute(accelerator.device), actual, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "options"), OPTIONS)
def test_layers(accelerator, name, options):
    layer, x, edge_index = (
        build(nn, name, **options).float(),
        torch.randn(NODES, WIDTH),
        messy_graph(edges=70),
    )
    edge_index = edge_index.unique(dim=1)  # repeated edges would tie in a maximum
    arguments = {key: x.detach().float() for key, x in extras(layer, edge_index).items()}
    # Weights that are positive by construction need no check, which would wait.
    adjacency = nn.TrainableAdjacency(edge_index, NODES, torch.rand(edge_index.shape[1]) + 0.5)
    weighted = takes(name, "edge_weight") and not options

    def compute(device):
        own, learned = (copy.deepcopy(module).to(device) for module in (layer, adjacency))
        if isinstance(options.get("fill_value"), torch.Tensor):  # which is not a buffer
            own.fill_value = own.fill_value.to(device)
        given = {key: x.to(device, copy=True).requires_grad_() for key, x in ({"x": x} | arguments).items()}
        inputs = [*given.values(), *own.parameters(), learned.raw_weight]
        pattern = Pattern.from_edge_index(edge_index.to(device), NODES)
        with never_waiting(accelerator):
            results = with_gradients(call(own, graph=pattern, **given), inputs)
        return results + (with_gradients(call(own, graph=learned, **given), inputs) if weighted else ())

    assert_as_on_the_cpu(accelerator, compute)


def test_chebyshev_with_given_eigenvalues(accelerator):
    layer, x, edge_index = nn.ChebConv(WIDTH, 3, 3), torch.randn(NODES, WIDTH), messy_graph(edges=70)

    def compute(device):
        own, features = copy.deepcopy(layer).to(device), x.to(device)
        pattern = Pattern.from_edge_index(edge_index.to(device), NODES)
        each, batch = torch.tensor([2.0, 3.0], device=device), torch.arange(NODES, device=device) % 2
        with never_waiting(accelerator):
            out = own(features, pattern, lambda_max=2.5) + own(features, pattern, None, batch, each)
            return with_gradients(out, list(own.parameters()))

    assert_as_on_the_cpu(accelerator, compute)


def test_an_exported_layer_under_torch_func(accelerator):
    layer, edge_index = nn.SimpleConv("mean"), messy_graph(device=accelerator.device)
    x = torch.randn(NODES, WIDTH, device=accelerator.device)
    exported = torch.export.export(layer, (x, edge_index)).module()

    def gradient(forward):
        return torch.func.grad(lambda x: forward(x, edge_index).square().sum())(x)

    torch.testing.assert_close(gradient(exported), gradient(pyg.SimpleConv("mean")))


ALGEBRA = {
    "A @ x": lambda A, B, x: A @ x,
    "x @ A": lambda A, B, x: x.T @ A,
    "A @ B": lambda A, B, x: A @ B,
    "diagonal": lambda A, B, x: sp.diag(x[:, 0]) @ A,
    "A + B": lambda A, B, x: A + B,
    "A * B": lambda A, B, x: A * B,
    "A / B": lambda A, B, x: A / sp.val_like(A, B.val.exp()),
    "sddmm": lambda A, B, x: sp.sddmm(A, x, x.T),
    "masked_matmul": lambda A, B, x: sp.masked_matmul(x, x.T, A.indices()),
    "broadcast": lambda A, B, x: sp.sp_mul_v(A, x[:, 0]),
    "softmax": lambda A, B, x: A.softmax(0),
    "coalesce": lambda A, B, x: A.coalesce(),
    "to_dense": lambda A, B, x: A.to_dense(),
    "index_select": lambda A, B, x: A.index_select(0, [2, 0, 2, 2, 2, 2]),
    "range_select": lambda A, B, x: A.range_select(1, slice(1, 4)),
    "sample": lambda A, B, x: A.sample(0, 1000).to_dense(),
    "compact": lambda A, B, x: A.compact(0, [3])[0],
    **{how: lambda A, B, x, how=how: A.reduce(1, how) for how in ("sum", "smean", "smax", "smin", "sprod")},
}


@pytest.mark.parametrize("name", ALGEBRA)
def test_algebra(accelerator, name):
    indices, numbers = torch.randint(5, (2, 2, 60)), (torch.randn(60), torch.randn(60), torch.randn(5, 3))

    def compute(device):
        a, b, x = inputs = [x.to(device, copy=True).requires_grad_() for x in numbers]
        A, B = (sp.spmatrix(at.to(device), val, (5, 5)) for at, val in zip(indices, (a, b), strict=True))
        return with_gradients(ALGEBRA[name](A, B, x), inputs)

    assert_as_on_the_cpu(accelerator, compute, repeatable=name != "sprod")


@pytest.mark.parametrize("replace", [False, True])
def test_sampling_follows_the_weights(accelerator, replace):
    rows, device = 2000, accelerator.device
    places = torch.arange(3 * rows, device=device)
    A = sp.from_coo(places // 3, places % 3, torch.tensor([0.0, 1.0, 3.0], device=device).repeat(rows))
    drawn = A.sample(0, 1, replace=replace, bias=True)
    assert drawn.device == device and drawn.row.tolist() == list(range(rows))
    assert (drawn.col.bincount() / rows).tolist() == pytest.approx([0, 0.25, 0.75], abs=0.04)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_pruned_layer_loads_another_pattern(accelerator, dtype):
    weight, x = torch.randn(4, 5).relu().to(dtype), torch.randn(3, 5).to(dtype)
    layer = nn.SparseLinear(torch.ones_like(weight)).to(accelerator.device)
    earlier = layer(x.to(accelerator.device))
    layer.load_state_dict(nn.SparseLinear(weight).state_dict())
    out = layer(x.to(accelerator.device))
    out.sum().backward()
    torch.testing.assert_close(out.cpu(), x @ weight.T)
    torch.testing.assert_close(layer.values.grad.cpu(), x.sum(0)[weight.nonzero()[:, 1]])
    assert earlier.grad_fn is not None


TRAINING = [
    *(({"model": name, "layers": 2}, {}) for name in RECIPES),
    ({}, {"weighted": True, "classes": 2}),
    ({}, {"features": 0}),
    ({"learn_edges": True}, {}),
    ({"batch_size": 20}, {"weighted": True}),
    ({"batch_size": 20, "learn_edges": True}, {}),
]


@pytest.mark.parametrize(("options", "graph"), TRAINING, ids=str)
def test_training(accelerator, tmp_path, monkeypatch, options, graph):
    monkeypatch.setattr(plots, "save", lambda *_: None)
    data, options = (
        communities(45, **graph),
        options | {"epochs": 2, "hidden": 8, "device": accelerator.device},
    )
    result = fit(data, out=tmp_path, **options)
    assert result.backend == accelerator.name and (accelerator.calls or options.get("model") == "mlp")
    with sparsegnn.use_backend("cpu"):
        confidence = predict(tmp_path, data).confidence
    assert list(confidence) == pytest.approx(result.logits.softmax(1).amax(1).tolist(), abs=1e-3)
    if accelerator.name == "triton":
        assert torch.equal(fit(data, **options).logits, result.logits)
