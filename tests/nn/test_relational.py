"""The layers with a weight for each relation: PyG's results, on the typed product."""

import copy
import itertools

import pytest
import torch
import torch_geometric.nn as pyg
from compiled_cases import METADATA, NODES, RELATIONS, WIDTH, Inputs, assert_as_pyg, outputs_and_gradients

from sparsegnn import accelerate, nn, report, restore

pytestmark = pytest.mark.usefixtures("float64")


def shaken(layer):
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.copy_(torch.randn_like(parameter) * 0.5)
    return layer


def assert_fast(theirs, arguments):
    (row,) = report(assert_as_pyg(shaken(theirs), arguments))
    assert (row.path, row.reason) == ("fast", "")


@pytest.mark.parametrize("kind", [pyg.RGCNConv, pyg.FastRGCNConv])
@pytest.mark.parametrize("options", [{}, {"num_bases": 2}, {"num_blocks": 2}], ids=str)
def test_rgcn_on_every_backend(backend, kind, options):
    inputs = Inputs(backend.device)
    assert_fast(kind(WIDTH, 4, 5, **options).to(backend.device), (inputs.x(), inputs.graph, inputs.types(4)))
    assert backend.calls["typed_spmm"] == 2 and backend.calls["typed_outer"] == 1


@pytest.mark.parametrize("kind", [pyg.RGCNConv, pyg.FastRGCNConv])
@pytest.mark.parametrize(
    "options",
    [{"aggr": "add"}, {"root_weight": False, "bias": False}, {"flow": "target_to_source"}, {"num_bases": 3}],
    ids=str,
)
@pytest.mark.parametrize("features", ["dense", "pair", "none", "numbers"])
def test_rgcn_inputs(kind, options, features):
    inputs, extra = Inputs(), 0 if "flow" in options else 2
    width, x = {
        "dense": (WIDTH, inputs.x()),
        "pair": ((WIDTH, 3), (inputs.x(), inputs.leaf(NODES + extra, 3))),
        "none": (NODES, None),
        "numbers": (20, inputs.types(20, NODES)),
    }[features]
    assert_fast(kind(width, 4, 3, **options), (x, inputs.graph, inputs.types(3)))


@pytest.mark.parametrize("mod", [None, "additive", "scaled", "f-additive", "f-scaled"])
@pytest.mark.parametrize(
    "options",
    [
        {"heads": 2, "concat": False, "edge_dim": 3},
        {"attention_mechanism": "within-relation", "num_blocks": 2, "heads": 2},
        {
            "attention_mode": "multiplicative-self-attention",
            "dim": 3,
            "heads": 2,
            "num_bases": 2,
            "edge_dim": 3,
        },
    ],
    ids=["edges", "within", "multiplicative"],
)
def test_rgat(mod, options):
    inputs = Inputs()
    layer, attributes = shaken(pyg.RGATConv(WIDTH, 4, 3, mod=mod, **options)), inputs.attr(3)
    arguments = (
        inputs.x(),
        inputs.graph,
        inputs.types(3),
        attributes if "edge_dim" in options else None,
        None,
        True,
    )
    assert_fast(layer, arguments)


def test_hgt(backend):
    inputs = Inputs(backend.device)
    features = {"b": inputs.leaf(NODES + 3, 4), "a": inputs.x()}
    graphs = dict(zip(RELATIONS, (inputs.graph, inputs.graph[:, :9], inputs.graph.flip(0)), strict=True))
    layer = pyg.HGTConv({"a": WIDTH, "b": 4}, 4, METADATA, heads=2).to(backend.device)
    assert_fast(layer, (features, graphs))
    assert backend.calls["attention"] == 1
    assert_fast(layer, (features, {RELATIONS[1]: inputs.graph}))


def test_han(native):
    features, graphs = Inputs(native.device).hetero()
    theirs = shaken(pyg.HANConv(WIDTH, 4, METADATA, heads=2, dropout=0.5)).to(native.device)
    assert_as_pyg(
        theirs, (features, graphs), accelerate(copy.deepcopy(theirs), strict=True, torch_masks=True)
    )
    assert_fast(theirs.eval(), (features, graphs, True))
    assert native.calls["attention"] == 3
    assert accelerate(theirs)(features, {RELATIONS[0]: graphs[RELATIONS[0]]})["a"] is None


def test_hgt_with_lazy_maps_and_a_graph_that_changes_in_place():
    features, graphs = Inputs().hetero()
    theirs = pyg.HGTConv(-1, 4, METADATA)
    mine = accelerate(copy.deepcopy(theirs))
    for _ in range(4):
        assert_as_pyg(theirs, (features, graphs), mine)
        graphs[RELATIONS[0]].numpy()[0] = torch.randint(NODES, graphs[RELATIONS[0]].shape[1:]).numpy()
    assert report(mine)[0].path == "fast"


def test_what_falls_back():
    inputs = Inputs()
    arguments = inputs.x(), inputs.graph, inputs.types(3)
    assert report(assert_as_pyg(pyg.RGCNConv(WIDTH, 4, 3, aggr="std"), arguments))[0].path == "fallback"
    features, graphs = inputs.hetero()
    layer = assert_as_pyg(pyg.HGTConv(WIDTH, 4, METADATA), (features, dict(reversed(graphs.items()))))
    assert "in their order" in report(layer)[0].reason
    layer = accelerate(pyg.RGCNConv(WIDTH, 4, 3))
    torch.testing.assert_close(torch.compile(layer, backend="eager")(*arguments), layer(*arguments))


def test_relations_are_checked_and_never_stale():
    inputs, theirs = Inputs(), pyg.RGCNConv(WIDTH, 4, 3)
    mine, types = accelerate(copy.deepcopy(theirs)), inputs.types(3)
    for _ in range(4):
        assert_as_pyg(theirs, (inputs.x(), inputs.graph, types), mine)
    types.numpy()[:] = inputs.types(3).numpy()
    assert_as_pyg(theirs, (inputs.x(), inputs.graph, types), mine)
    with pytest.raises(IndexError, match=r"outside the range \[0, 3\)"):
        mine(inputs.x(), inputs.graph, types + 1)
    with pytest.raises(ValueError, match="a relation for each of the"):
        mine(inputs.x(), inputs.graph, types[1:])


@pytest.mark.parametrize("kind", [pyg.RGCNConv, pyg.RGATConv])
def test_features_may_change_before_backward(kind):
    class Residual(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = shaken(
                kind(WIDTH, WIDTH, 3, root_weight=False) if kind is pyg.RGCNConv else kind(WIDTH, WIDTH, 3)
            )

        def forward(self, x, *graph):
            x = x * 2
            x += self.conv(x, *graph).relu_()
            return x

    inputs = Inputs()
    assert_as_pyg(Residual(), (inputs.x(), inputs.graph, inputs.types(3)))


def operators(step):
    for _ in range(3):
        step()
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    return profile.events()


@pytest.mark.parametrize("name", ["RGCNConv", "RGATConv", "without features"])
def test_many_relations_cost_neither_calls_nor_memory(name):
    inputs, counts = Inputs(nodes=500, edges=4000), []
    for relations in 20, 300:
        if name == "without features":
            layer, x = nn.RGCNConv(500, 16, relations, num_bases=4), None
        else:
            layer, x = getattr(nn, name)(16, 16, relations), inputs.x(16)
        arguments = x, inputs.graph, inputs.types(relations)
        events = operators(lambda: outputs_and_gradients(layer, arguments))  # noqa: B023
        counts.append(len(events))
    assert counts[1] < 1.2 * counts[0]
    assert max(event.self_cpu_memory_usage for event in events) < 500 * 300 * 16 * 8 / 20


@pytest.mark.parametrize(("is_sorted", "bias"), list(itertools.product((False, True), repeat=2)))
def test_hetero_linear(backend, is_sorted, bias):
    inputs = Inputs(backend.device)
    types = inputs.types(9, NODES)
    theirs = shaken(pyg.HeteroLinear(WIDTH, 4, 9, is_sorted, bias=bias)).to(backend.device)
    mine = assert_as_pyg(theirs, (inputs.x(), types.sort()[0] if is_sorted else types))
    assert report(mine).steps == {"forward": {"typed product": 1}} and backend.calls["typed_spmm"] == 2
    assert type(restore(mine)) is pyg.HeteroLinear


def test_hgt_with_replaced_maps():
    class Doubling(pyg.HeteroDictLinear):
        def forward(self, x_dict):
            return {kind: 2 * x for kind, x in super().forward(x_dict).items()}

    theirs, arguments = pyg.HGTConv(WIDTH, 4, METADATA), Inputs().hetero()
    theirs.out_lin = Doubling(4, 4, METADATA[0])
    assert_fast(theirs, arguments)
    theirs.v_rel = pyg.HeteroLinear(4, 4, 3, is_sorted=True)
    assert report(assert_as_pyg(shaken(theirs), arguments))[0].path == "fallback"


def test_batched_gradients():
    inputs, theirs = Inputs(), pyg.RGCNConv(WIDTH, 4, 3)
    x, types = inputs.x(), inputs.types(3)
    ours, expected = (
        torch.autograd.functional.jacobian(lambda x: layer(x, inputs.graph, types), x, vectorize=True)  # noqa: B023
        for layer in (accelerate(copy.deepcopy(theirs)), theirs)
    )
    torch.testing.assert_close(ours, expected)
