"""PyG's other layers, and layers written from papers: PyG's outputs and gradients, and the path that gave them."""

import copy

import paper_layers as papers
import pytest
import torch
import torch_geometric.nn as pyg
from compiled_cases import (
    CASES,
    NODES,
    OPTIONS,
    WIDTH,
    Inputs,
    assert_as_pyg,
    build,
    mlp,
    outputs_and_gradients,
)
from torch.utils._pytree import tree_map
from torch_geometric import EdgeIndex

from sparsegnn import Pattern, accelerate, nn, report
from sparsegnn.kernels import backend_named
from sparsegnn.sparse import from_edge_index

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore:.*[Ss]parse")]

# What has a row for each edge in the layers that are not fused whole: "keeps" for what they store on themselves.
PER_EDGE = {
    "DNAConv": ("max", "matmul"),
    "FAConv": ("keeps",),
    "MeshCNNConv": ("__getitem__",),
    "PPFConv": ("cross",),
}


def test_every_layer_that_needs_no_extension_is_offered():
    missing = {name for name in pyg.conv.__all__ if name not in nn.__all__ and not name.startswith("CuGraph")}
    assert missing == {"DynamicEdgeConv", "FusedGATConv", "GravNetConv", "PANConv", "SplineConv", "XConv"}
    assert set(CASES) == {*nn.offered.LAYERS, "FastRGCNConv", "HANConv", "HGTConv", "RGATConv", "RGCNConv"}


@pytest.mark.parametrize(("name", "options"), OPTIONS)
def test_options(native, name, options):
    theirs, call = build(pyg, name, options)
    arguments = call(Inputs(native.device))
    mine = build(nn, name, options)[0].to(native.device)
    swapped = copy.deepcopy(theirs.to(native.device))
    assert_as_pyg(theirs, arguments, mine)
    if name == "WLConv":  # which passes no messages
        return
    assert native.calls
    for layer in mine, assert_as_pyg(theirs, arguments, accelerate(swapped)):
        for row in report(layer):
            assert row.path == "fast" or (row.path == "compiled" and row.fused)
            assert (
                any(cause in row.per_edge for cause in PER_EDGE[name])
                if name in PER_EDGE
                else not row.per_edge
            )


def coo(edge_index, weight):
    return torch.sparse_coo_tensor(edge_index.flip(0), weight, (NODES, NODES)).coalesce()


FORMS = {
    "EdgeIndex": lambda edges: EdgeIndex(edges.contiguous(), sparse_size=(NODES, NODES), sort_order="col"),
    "Pattern": lambda edges: Pattern.from_edge_index(edges, NODES),
    "SparseMatrix": lambda edges: from_edge_index(edges, None, NODES),
    "DGL": lambda edges: pytest.importorskip("dgl").graph(tuple(edges), num_nodes=NODES),
    "COO": lambda edges: coo(edges, torch.ones(edges.shape[1])),
    "CSR": lambda edges: coo(edges, torch.ones(edges.shape[1])).to_sparse_csr(),
    "SparseTensor": lambda edges: pytest.importorskip("torch_sparse").SparseTensor(
        row=edges[1], col=edges[0], sparse_sizes=(NODES, NODES)
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", [name for name in CASES if name != "MeshCNNConv"])
def test_graph_forms(name, form):
    inputs = Inputs()
    edges = inputs.graph[
        :, inputs.graph[0] != inputs.graph[1]
    ]  # PyG counts a matrix's self-loops in other ways
    inputs.graph, inputs.edges = edges.flip(0).unique(dim=1).flip(0), edges.shape[1]  # in a matrix's order
    (theirs, call), mine = build(pyg, name), build(nn, name)[0]
    arguments = call(inputs)
    given = tree_map(lambda x: FORMS[form](x) if x is inputs.graph else x, arguments)
    torch.testing.assert_close(outputs_and_gradients(mine, given), outputs_and_gradients(theirs, arguments))


@pytest.mark.parametrize("name", ["LEConv", "DNAConv", "FAConv", "WLConvContinuous"])
def test_learned_edge_weights(name):
    inputs, options = Inputs(), {"normalize": False} if name == "FAConv" else {}
    (theirs, call), mine = build(pyg, name, options), build(nn, name, options)[0]
    *features, graph = call(inputs)
    adjacency = nn.TrainableAdjacency(graph, NODES, inputs.weight())
    outs = mine(*features, adjacency), theirs(*features, graph, adjacency.edge_weight)
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(
        *(torch.autograd.grad(out.square().sum(), adjacency.raw_weight) for out in outs)
    )


def test_a_layer_without_edge_weights_refuses_them():
    inputs = Inputs()
    with pytest.raises(
        ValueError, match="EdgeConv takes no edge weights, but was given a TrainableAdjacency"
    ):
        build(nn, "EdgeConv")[0](inputs.x(), nn.TrainableAdjacency(inputs.graph, NODES))


def bonds(i):
    return torch.stack([i.types(count) for count in (5, 6, 2)], 1)


PAPERS = {
    papers.TutorialGCN: lambda i: (i.x(), i.graph),
    papers.BondGIN: lambda i: (i.x(), i.graph, bonds(i)),
    papers.GatedGCN: lambda i: (i.x(), i.graph, i.attr(WIDTH)),
    papers.MPNN: lambda i: (i.x(), i.graph, i.attr(4)),
    papers.EGNN: lambda i: (i.x(), i.x(3), i.graph),
    papers.ContinuousFilter: lambda i: (i.x(), i.x(3), i.graph),
    papers.DistMult: lambda i: (i.leaf(2, NODES, WIDTH), i.leaf(2, WIDTH), i.graph, i.types(3)),
}


@pytest.mark.parametrize("kind", PAPERS, ids=lambda kind: kind.__name__)
def test_layers_from_papers(backend, kind):
    mine = assert_as_pyg(kind(WIDTH).to(backend.device), PAPERS[kind](Inputs(backend.device)))
    (row,) = report(mine)
    assert row.path == "compiled" and backend.calls
    assert row.fused == (
        "SpMM" if kind is papers.TutorialGCN else "blocks" if backend.name == "reference" else "a kernel"
    )
    assert row.per_edge == (f"[{WIDTH}] for the result or what it keeps" if kind is papers.GatedGCN else "")


@pytest.mark.parametrize("kind", PAPERS, ids=lambda kind: kind.__name__)
def test_second_derivatives(kind):
    theirs, arguments = kind(WIDTH), PAPERS[kind](Inputs())
    if kind is papers.ContinuousFilter:  # a distance of 0 has no second derivative
        arguments = (*arguments[:2], arguments[2][:, arguments[2][0] != arguments[2][1]])

    def penalty_gradients(layer):
        out = layer(*arguments)
        out = out[0] if isinstance(out, tuple) else out
        (slope,) = torch.autograd.grad(out.sin().sum(), arguments[0], create_graph=True)
        return torch.autograd.grad(
            slope.square().sum(), [arguments[0], *layer.parameters()], materialize_grads=True
        )

    torch.testing.assert_close(
        penalty_gradients(accelerate(copy.deepcopy(theirs))), penalty_gradients(theirs)
    )


def largest_allocation(step):
    step()  # which sorts the graph
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    return max(event.self_cpu_memory_usage for event in profile.events())


@pytest.mark.parametrize(
    "name", ["MPNN", "EGNN", "BondGIN", "PNAConv", "GENConv", "NNConv", "GATv2Conv", "TransformerConv"]
)
def test_nothing_has_a_row_of_features_for_each_edge(name):
    width, inputs = 32, Inputs(nodes=400, edges=60_000)
    x, graph, attributes = inputs.x(width), inputs.graph, inputs.attr(4).detach()
    layer, arguments = {
        "MPNN": lambda: (papers.MPNN(width), (x, graph, attributes)),
        "EGNN": lambda: (papers.EGNN(width), (x, inputs.x(3), graph)),
        "BondGIN": lambda: (papers.BondGIN(width), (x, graph, bonds(inputs))),
        "PNAConv": lambda: (
            pyg.PNAConv(width, width, ["mean", "max", "std"], ["identity"], torch.ones(9)),
            (x, graph),
        ),
        "GENConv": lambda: (pyg.GENConv(width, width, edge_dim=4), (x, graph, attributes)),
        "NNConv": lambda: (pyg.NNConv(width, 8, torch.nn.Linear(4, 8 * width)), (x, graph, attributes)),
        "GATv2Conv": lambda: (pyg.GATv2Conv(width, 8, 4, edge_dim=4), (x, graph, attributes)),
        "TransformerConv": lambda: (pyg.TransformerConv(width, 8, 4, edge_dim=4), (x, graph, attributes)),
    }[name]()
    accelerate(layer)
    assert (
        0 < largest_allocation(lambda: outputs_and_gradients(layer, arguments)) < inputs.edges * width * 8 / 4
    )


@pytest.mark.parametrize(("hidden", "moves"), [(8, True), (40, False)])
def test_nnconv_sums_outer_products_where_they_are_smaller_than_its_matrices(hidden, moves, monkeypatch):
    inputs, sizes = Inputs(), []
    kernels = backend_named("cpu", torch.device("cpu"))
    evaluate = kernels.evaluate
    monkeypatch.setattr(kernels, "evaluate", lambda *args: (sizes.append(args[2]), evaluate(*args))[1])
    assert_as_pyg(
        pyg.NNConv(WIDTH, 4, mlp(3, hidden, WIDTH * 4)()), (inputs.x(), inputs.graph, inputs.attr(3))
    )
    assert (sizes[0].outputs[0].value.size == hidden * WIDTH) == moves


def test_under_a_profiler_that_records_shapes():
    with torch.profiler.profile(record_shapes=True):
        assert_as_pyg(papers.GatedGCN(WIDTH), PAPERS[papers.GatedGCN](Inputs()))


@pytest.mark.real_thresholds
@pytest.mark.parametrize(("edges", "hidden", "fuses"), [(60, 8, False), (17_000, 8, True), (2100, 256, True)])
def test_a_small_call_runs_as_in_pyg(edges, hidden, fuses):
    arguments = torch.randn(50, 32, requires_grad=True), torch.randint(50, (2, edges))
    (row,) = report(assert_as_pyg(pyg.EdgeConv(mlp(64, hidden, 4)(), "sum"), arguments))
    assert bool(row.fused) == fuses and ("too small" in row.per_edge) != fuses
