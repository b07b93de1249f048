"""Layers off the CPU: on this machine's accelerator, or else on a simulated one."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import compiled_cases
import pytest
import torch
import torch_geometric.nn as pyg
from device_checks import assert_as_on_the_cpu, never_waiting, simulated_run, simulation, with_gradients
from device_checks import like_mps as like_mps
from layer_cases import OPTIONS, WIDTH, build, call, extras, messy_graph, takes
from torch.utils._pytree import tree_leaves, tree_map_only

import sparsegnn
from sparsegnn import Pattern, nn

pytestmark = pytest.mark.filterwarnings("ignore:Synchronization debug mode")
test_on_a_simulated_device = simulated_run(__file__)
NODES = 11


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


@pytest.mark.parametrize("name", ["RGCNConv", "RGATConv", "HGTConv", "HANConv"])
def test_relational_layers(accelerator, name):
    layer, make = compiled_cases.build(nn, name)
    arguments = make(compiled_cases.Inputs())

    def compute(device):
        moved = tree_map_only(
            torch.Tensor, lambda x: x.detach().to(device).requires_grad_(x.requires_grad), arguments
        )
        own = copy.deepcopy(layer).to(device)
        found = compiled_cases.outputs_and_gradients(own, moved)
        assert sparsegnn.report(own)[0].path == "fast"
        return [x.detach() for x in tree_leaves(found)]

    assert_as_on_the_cpu(accelerator, compute)


class Steps(torch.nn.Module):
    """A model whose `forward` is given to it."""

    def __init__(self):
        super().__init__()
        self.conv = pyg.SimpleConv()

    def forward(self, steps):
        return steps()


triton_only = pytest.mark.parametrize("accelerator", ["triton"], indirect=True)


@pytest.fixture
def degrees(accelerator):
    """A swapped model, and a function that runs its layer and returns that result and the right one."""
    model, x = sparsegnn.accelerate(Steps()), torch.ones(NODES, 1, device=accelerator.device)

    def run(edge_index):
        return model.conv(x, edge_index), torch.zeros_like(x).index_add(0, edge_index[1], x[edge_index[0]])

    return model, run


def waits(accelerator, run, edge_index):
    try:
        with never_waiting(accelerator):
            results = run(edge_index)
    except RuntimeError as error:
        assert "waits for the device" in str(error) or "synchronizing" in str(error)
        return True
    torch.testing.assert_close(*results)
    return False


@triton_only
@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_a_swapped_model_waits_once_for_each_graph(accelerator, degrees, mode):
    (model, run), graphs = degrees, [messy_graph(edges=edges).to(accelerator.device) for edges in (20, 24)]

    def steps():
        assert all(waits(accelerator, run, graph) for graph in graphs)
        for graph in graphs:
            run(graph)
        assert not any(waits(accelerator, run, graph) for graph in graphs)
        assert not model(lambda: waits(accelerator, run, graphs[0]))
        raise KeyError

    for _ in ("new", "cached"):
        with mode(), pytest.raises(KeyError):
            model(steps)
    assert waits(accelerator, run, graphs[0])


@triton_only
def test_another_thread_is_outside_the_call(accelerator, degrees):
    (model, run), graph = degrees, messy_graph(edges=20).to(accelerator.device)

    def elsewhere():
        with sparsegnn.use_backend("triton"):
            return waits(accelerator, run, graph)

    with ThreadPoolExecutor(1) as pool:
        assert model(lambda: (run(graph), pool.submit(elsewhere).result())[1])


@triton_only
@pytest.mark.parametrize("case", ["in_place", "inference", "data", "strides"])
def test_a_graph_may_change_between_two_layers(accelerator, degrees, case):
    model, run = degrees

    def steps():
        graph = torch.arange(40, device=accelerator.device).view(2, 20) % 7
        if case == "strides":  # of the same addresses and sizes
            return run(graph[:, :10]), run(graph[:, ::2])
        first = run(graph.data if case == "data" else graph)
        graph[1].fill_(3)
        return first, run(graph.data if case == "data" else graph)

    with torch.inference_mode(case == "inference"):
        for results in model(steps):
            torch.testing.assert_close(*results)


@triton_only
@pytest.mark.skipif(not simulation, reason="a failed assertion ends all work on a GPU; see test_gpu.py")
def test_an_untracked_write_between_two_layers_is_an_error(accelerator, degrees):
    (model, run), graph = degrees, messy_graph(edges=20).to(accelerator.device)
    with pytest.raises(RuntimeError, match="changed between two layers"):
        model(lambda: (run(graph), graph.data.zero_(), run(graph)))
    torch.testing.assert_close(*run(graph))
