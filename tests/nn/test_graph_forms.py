"""Every form of graph gives what PyG gives for `edge_index`."""

import os

import pytest
import torch
from layer_cases import ATTENTION, FLIP, LAYERS, WIDTH, assert_same, call, features, messy_graph, takes, twins
from torch_geometric import EdgeIndex

from sparsegnn import Pattern
from sparsegnn.nn import TrainableAdjacency, TrainableSparseMatrix
from sparsegnn.nn.graphs import parse
from sparsegnn.sparse import from_edge_index

pytestmark = pytest.mark.usefixtures("float64")
os.environ.setdefault("DGLBACKEND", "pytorch")


def coo(edge_index, weight, nodes=11):
    return torch.sparse_coo_tensor(
        edge_index.flip(0), weight, (nodes, nodes, *weight.shape[1:]), check_invariants=True
    )


def sparse_tensor(edge_index, weight):
    source, target = edge_index
    return pytest.importorskip("torch_sparse").SparseTensor(
        row=target, col=source, value=weight, sparse_sizes=(11, 11)
    )


PLAIN = {
    "int32": lambda edges: edges.int(),
    "strided": lambda edges: edges.T.contiguous().T,
    "EdgeIndex": lambda edges: EdgeIndex(edges, sparse_size=(11, 11)),
    "Pattern": lambda edges: Pattern.from_edge_index(edges, 11),
    "DGL": lambda edges: pytest.importorskip("dgl").graph(tuple(edges), num_nodes=11),
    "DGL as CSC": lambda edges: PLAIN["DGL"](edges).formats("csc"),
    "DGL as CSR": lambda edges: PLAIN["DGL"](edges).formats("csr"),
}
WEIGHTED = {
    "COO": coo,
    "CSR": lambda edges, weight: coo(edges, weight).to_sparse_csr(),
    "CSC": lambda edges, weight: coo(edges, weight).to_sparse_csc(),
    "SparseTensor": sparse_tensor,
    "SparseMatrix": lambda edges, weight: from_edge_index(edges, weight, 11),
    "TrainableSparseMatrix": lambda edges, weight: TrainableSparseMatrix(edges.flip(0), weight, 11),
    "TrainableAdjacency": lambda edges, weight: TrainableAdjacency(edges, 11, weight),
}


@pytest.mark.parametrize("form", [*PLAIN, *WEIGHTED])
@pytest.mark.parametrize("name", LAYERS)
def test_forms(name, form):
    edge_index = messy_graph() if form in PLAIN else messy_graph().unique(dim=1)
    x, weight, arguments = features(11, WIDTH), torch.ones(edge_index.shape[1]), {}
    if form in WEIGHTED and takes(name, "edge_weight"):
        weight = arguments["edge_weight"] = torch.rand_like(weight) + 0.2
    graph = PLAIN[form](edge_index) if form in PLAIN else WEIGHTED[form](edge_index, weight)
    for options in {}, FLIP:
        mine, theirs = twins(name, **options)
        assert_same(mine, theirs, call(mine, x, graph), call(theirs, x, edge_index, **arguments), [x])


@pytest.mark.parametrize("form", ["COO", "CSR", "CSC", "SparseMatrix"])
def test_gradients_reach_a_matrix_s_values(form):
    (mine, theirs), edge_index, x = twins("GCNConv"), messy_graph().unique(dim=1), features(11, WIDTH)
    weight = (torch.rand(edge_index.shape[1]) + 0.2).requires_grad_()
    assert_same(
        mine, theirs, mine(x, WEIGHTED[form](edge_index, weight)), theirs(x, edge_index, weight), [weight]
    )


@pytest.mark.parametrize("name", ["SAGEConv", "GINConv", "ClusterGCNConv", *ATTENTION, "AGNNConv"])
def test_whole_weights_count_as_repeated_edges(name):
    """So a weight of 0 removes an edge. Layers that divide by a count of edges are given a sum instead."""
    edge_index, x = messy_graph(), features(11, WIDTH)
    edge_index = edge_index[:, edge_index[0] != edge_index[1]]
    counts = torch.randint(3, (edge_index.shape[1],))
    mine, theirs = twins(name, aggr="sum")
    out = mine(x, from_edge_index(edge_index, counts.double(), 11))
    if name == "ClusterGCNConv":
        adjacency = coo(edge_index, counts.double()).to_dense() + torch.eye(11)
        degree = edge_index[1].bincount(minlength=11)[:, None] + 1
        expected = theirs.lin_out(adjacency @ x / degree) + theirs.lin_root(x)
    else:
        expected = theirs(x, edge_index.repeat_interleave(counts, 1))
    assert_same(mine, theirs, out, expected, [x])


@pytest.mark.parametrize("name", ATTENTION)
def test_a_torch_matrix_s_values_are_edge_features_in_attention(name):
    edge_index, x = messy_graph().unique(dim=1), features(11, WIDTH)
    attributes = torch.randn(edge_index.shape[1], 2)
    mine, theirs = twins(name, edge_dim=2)
    torch.testing.assert_close(mine(x, coo(edge_index, attributes)), theirs(x, edge_index, attributes))
    mine, theirs = twins(name)
    torch.testing.assert_close(mine(x, coo(edge_index, attributes[:, 0])), theirs(x, edge_index))


@pytest.mark.parametrize("form", ["COO", "CSR", "CSC", "SparseTensor"])
def test_attention_weights_come_back_in_the_matrix_s_form(form):
    (mine, theirs), edge_index, x = twins("GATConv"), messy_graph().unique(dim=1), features(11, WIDTH)
    _, returned = mine(
        x, WEIGHTED[form](edge_index, torch.ones(edge_index.shape[1])), return_attention_weights=True
    )
    expected = coo(*theirs(x, edge_index, return_attention_weights=True)[1]).to_dense()
    torch.testing.assert_close((returned if form == "SparseTensor" else returned[0]).to_dense(), expected)


@pytest.mark.parametrize("form", ["DGL", "DGL as CSC", "DGL as CSR"])
def test_edge_weights_follow_a_dgl_graph_s_edge_ids(form):
    (mine, theirs), edge_index, x = twins("GraphConv"), messy_graph(), features(11, WIDTH)
    weight = features(edge_index.shape[1])
    assert_same(
        mine, theirs, mine(x, PLAIN[form](edge_index), weight), theirs(x, edge_index, weight), [weight]
    )


def test_a_dgl_graph_held_as_csc_is_sorted_once():
    graph = PLAIN["DGL as CSC"](messy_graph())
    assert parse(graph, 11, 11, False).structure.memo is parse(graph, 11, 11, False).structure.memo


def test_a_dgl_block_and_a_graph_that_grows():
    dgl = pytest.importorskip("dgl")
    (mine, theirs), edge_index, x = twins("SAGEConv"), messy_graph(11, 5), features(11, WIDTH)
    block = dgl.create_block(tuple(edge_index), num_src_nodes=11, num_dst_nodes=5)
    torch.testing.assert_close(mine((x, x[:5]), block), theirs((x, x[:5]), edge_index))
    graph = dgl.graph(tuple(edge_index), num_nodes=11)
    mine(x, graph)
    graph.add_edges(10, 9)
    torch.testing.assert_close(mine(x, graph), theirs(x, torch.stack(graph.edges())))


@pytest.mark.parametrize("form", WEIGHTED)
def test_weights_beside_a_matrix_are_refused(form):
    edge_index = messy_graph().unique(dim=1)
    weight = torch.ones(edge_index.shape[1])
    with pytest.raises(ValueError, match="edge_weight cannot be given beside"):
        twins("GCNConv")[0](features(11, WIDTH), WEIGHTED[form](edge_index, weight), weight)


def test_bad_graphs():
    layer, x, edge_index = twins("GraphConv")[0], features(11, WIDTH), messy_graph()
    with pytest.raises(TypeError, match="got list"):
        layer(x, edge_index.tolist())
    with pytest.raises(ValueError, match="12 sources and 12 targets, but the features have 11"):
        layer(x, Pattern.from_edge_index(edge_index, 12))
    with pytest.raises(ValueError, match=r"edge_weight must have shape \[\d+\]"):
        layer(x, edge_index, torch.ones(3))
    with pytest.raises(ValueError, match=r"size is \(11, 4\)"):
        layer(x, edge_index, size=(11, 4))
    with pytest.raises(ValueError, match=r"not a \(source, target\) pair"):
        twins("GCNConv")[0]((x, x), edge_index)
