"""Layers under torch's compiler, transforms, autocast and the rest."""

import copy
import pickle

import pytest
import torch
from layer_cases import LAYERS, WIDTH, assert_same, call, extras, features, messy_graph, twins
from torch.utils.checkpoint import checkpoint

import sparsegnn
from sparsegnn import Pattern, nn

pytestmark = pytest.mark.usefixtures("float64")
MAIN = ["GCNConv", "SAGEConv", "GATConv", "GATv2Conv", "TransformerConv"]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", LAYERS)
def test_compile_whole_graph_once(name):
    mine, theirs = twins(name)
    compiled = torch.compile(
        lambda x, graph: call(mine, x, graph), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for nodes, edges in (11, 40), (17, 70), (23, 30):
        x, edge_index = features(nodes, WIDTH), messy_graph(nodes, nodes, edges)
        with torch.compiler.set_stance("default" if nodes == 11 else "fail_on_recompile"):
            assert_same(mine, theirs, compiled(x, edge_index), call(theirs, x, edge_index), [x])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GCNConv", {}),
        ("GCNConv", {"aggr": "max"}),
        ("GATConv", {"edge_dim": 2}),
        ("TransformerConv", {"edge_dim": 2}),
    ],
)
@pytest.mark.parametrize("fullgraph", [True, False])
def test_compile_with_per_edge_inputs(name, options, fullgraph):
    (mine, theirs), x, edge_index = twins(name, **options), features(11, WIDTH), messy_graph().unique(dim=1)
    arguments = extras(mine, edge_index, weighted=True)
    out = torch.compile(mine, fullgraph=fullgraph, backend="aot_eager")(x, edge_index, **arguments)
    assert_same(mine, theirs, out, theirs(x, edge_index, **arguments), [x, *arguments.values()])


class Model(torch.nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.adjacency = nn.TrainableAdjacency(messy_graph(), 11)
        self.drop, self.first = nn.Dropout(dropout), nn.GCNConv(WIDTH, 5)
        self.second, self.third = nn.GATConv(5, 5, heads=3, dropout=dropout), nn.SAGEConv(15, 3)

    def forward(self, x, graph):
        x = self.first(self.drop(x), self.adjacency).tanh()
        return self.third(self.second(x, self.adjacency).tanh(), graph)


@pytest.mark.parametrize("form", ["edge_index", "Pattern"])
def test_inductor(native, form):
    model, x = Model().to(native.device), features(11, WIDTH, device=native.device)
    compiled = torch.compile(model, fullgraph=True)
    for seed in 0, 1:
        graph = messy_graph(seed=seed, device=native.device)[:, :30].contiguous()
        graph = Pattern.from_edge_index(graph, 11) if form == "Pattern" else graph
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            assert_same(model, model, compiled(x, graph), model(x, graph), [x])


def test_a_compiled_layer_still_checks_its_input():
    layer = torch.compile(nn.GCNConv(1, 1), fullgraph=True, backend="aot_eager")
    x, pair = torch.ones(2, 1), torch.tensor([[0, 1], [1, 0]])
    with pytest.raises(IndexError, match="outside the range"):
        layer(x, pair + 1)
    with pytest.raises(ValueError, match="negative degree"):
        layer(x, pair, torch.tensor([-2.0, -2.0]))


@pytest.mark.parametrize("name", MAIN)
def test_export(name):
    mine, theirs = twins(name)
    nodes, edges = torch.export.Dim("nodes"), torch.export.Dim("edges")
    example = (features(11, WIDTH).detach(), messy_graph())
    program = torch.export.export(mine, example, dynamic_shapes=({0: nodes}, {1: edges}))
    x, edge_index = features(17, WIDTH), messy_graph(17, 17, 70)
    torch.testing.assert_close(program.module()(x, edge_index), theirs(x, edge_index))


@pytest.mark.parametrize("name", LAYERS)
def test_jacobians_and_vmap(name):
    (mine, theirs), x, edge_index = twins(name), features(11, WIDTH).detach(), messy_graph()
    expected = torch.autograd.functional.jacobian(lambda x: call(theirs, x, edge_index), x)

    def apply(x):
        return call(mine, x, edge_index)

    torch.testing.assert_close(torch.func.jacrev(apply)(x), expected)
    torch.testing.assert_close(torch.func.jacfwd(apply)(x), expected)
    torch.testing.assert_close(torch.autograd.functional.jacobian(apply, x, vectorize=True), expected)
    torch.testing.assert_close(torch.vmap(apply)(torch.stack([x, 2 * x]))[1], apply(2 * x))


@pytest.mark.parametrize("name", ["GCNConv", "ChebConv", "APPNP"])
def test_derivatives_for_edge_weights(name):
    (mine, _), x, edge_index = twins(name), features(11, WIDTH), messy_graph()
    weight = extras(mine, edge_index, weighted=True)["edge_weight"]

    def apply(weight, x=x):
        return mine(x, edge_index, weight)

    assert torch.autograd.gradcheck(apply, (weight, x), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(apply, (weight, x), fast_mode=True)
    torch.testing.assert_close(
        torch.func.jacfwd(apply)(weight), torch.autograd.functional.jacobian(apply, weight)
    )
    torch.testing.assert_close(torch.vmap(apply)(torch.stack([weight, 2 * weight]))[1], apply(2 * weight))


@pytest.mark.parametrize("name", LAYERS)
def test_autocast(native, name):
    layer = twins(name, device=native.device)[0].float()
    x, edge_index = features(11, WIDTH, device=native.device).float(), messy_graph(device=native.device)
    with torch.autocast(native.device.type, torch.bfloat16):
        out = call(layer, x, edge_index)
        (grad,) = torch.autograd.grad(out.float().square().sum(), x)
    exact = call(layer, x, edge_index)
    for got, wanted in (out, exact), (grad, torch.autograd.grad(exact.square().sum(), x)[0]):
        assert (got - wanted).norm() < 0.08 * wanted.norm()


@pytest.mark.parametrize("name", LAYERS)
def test_bfloat16_layers(native, name):
    layer = twins(name, device=native.device)[0]
    x, edge_index = features(11, WIDTH, device=native.device), messy_graph(device=native.device)
    exact, out = call(layer, x, edge_index), call(layer.bfloat16(), x.bfloat16(), edge_index)
    out.sum().backward()
    assert out.dtype is torch.bfloat16 and (out - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("name", LAYERS)
def test_training_after_inference_mode(name):
    (mine, theirs), x, edge_index = twins(name), features(11, WIDTH), messy_graph()
    arguments = extras(mine, edge_index, weighted=True)
    with torch.inference_mode():
        call(mine, x, edge_index, **arguments)
        torch.testing.assert_close(call(mine, x, edge_index.clone()), call(mine, x, edge_index))
    for given in {}, arguments:
        out, expected = call(mine, x, edge_index, **given), call(theirs, x, edge_index, **given)
        assert_same(mine, theirs, out, expected, [x, *given.values()])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_dropout(reentrant):
    model, x, edge_index = Model(dropout=0.4), features(11, WIDTH), messy_graph()
    grads = []
    for forward in model, lambda *inputs: checkpoint(model, *inputs, use_reentrant=reentrant):
        torch.manual_seed(1)
        model.zero_grad()
        forward(x, edge_index).square().sum().backward()
        grads.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_stand_alone(duplicate):
    model, x, edge_index = Model(), features(11, WIDTH), messy_graph()
    expected, twin = model(x, edge_index), duplicate(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    torch.testing.assert_close(twin(x, edge_index), expected)
    assert {row.path for row in sparsegnn.report(twin)} == {"fast"}


@pytest.mark.parametrize("name", LAYERS)
def test_second_derivative_of_an_absolute_error(name):
    """The derivative of a sign is a tensor of zeros that has no memory."""
    x, edge_index, results = features(11, WIDTH), messy_graph(), []
    for layer in twins(name):
        out = call(layer, nn.Dropout(1e-12)(x), edge_index)
        (grad,) = torch.autograd.grad(out.abs().sum() + x.square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(grad.square().sum(), x))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", MAIN)
def test_transforms_of_an_exported_program(name):
    (mine, theirs), x, edge_index = twins(name), features(11, WIDTH).detach(), messy_graph()
    program = torch.export.export(mine, (x, edge_index)).module()
    for transform in torch.func.jacfwd, torch.func.jacrev:
        torch.testing.assert_close(transform(program)(x, edge_index), transform(theirs)(x, edge_index))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo cannot take data-dependent sizes under grad")
@pytest.mark.parametrize("name", [*MAIN, "AGNNConv"])
def test_a_compiled_transform_checks_its_indices(name):
    (mine, theirs), x, edge_index = twins(name), features(11, WIDTH).detach(), messy_graph()
    ours, expected = (
        torch.func.grad(lambda x, e, layer=layer: layer(x, e).sin().sum()) for layer in (mine, theirs)
    )
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, edge_index), expected(x, edge_index))
    with pytest.raises(IndexError, match="outside the range"):
        compiled(x, edge_index - 1)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_compile_with_torch_sparse_inputs(layout):
    (mine, theirs), x, edge_index = (
        twins("SAGEConv"),
        features(11, WIDTH).detach().relu(),
        messy_graph().unique(dim=1),
    )
    adjacency = (
        torch.zeros(11, 11).index_put(tuple(edge_index.flip(0)), torch.ones(())).to_sparse(layout=layout)
    )
    compiled = torch.compile(mine, backend="aot_eager")
    torch.testing.assert_close(compiled(x, adjacency), theirs(x, edge_index))
    torch.testing.assert_close(compiled(x.to_sparse(layout=layout), edge_index), theirs(x, edge_index))


def test_meta_tensors():
    layer, x, edge_index = nn.SAGEConv(WIDTH, 3), features(11, WIDTH), messy_graph()
    assert layer.to("meta")(x.to("meta"), edge_index.to("meta")).shape == (11, 3)
