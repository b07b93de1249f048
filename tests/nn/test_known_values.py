"""Faults that users have met in other libraries, each with its right value."""

import pytest
import torch

from sparsegnn import nn
from sparsegnn.sparse import from_edge_index

PAIR = [[0, 1], [1, 0]]


@pytest.fixture
def run(native):
    """Apply a layer with weights 1, no bias and no attention to one feature per node."""

    def run(layer, edges, x=(1.0, 2.0), *arguments, **options):
        for name, parameter in layer.to(native.device).named_parameters():
            parameter.data.fill_(0 if "bias" in name or "att" in name else 1)
        graph = torch.tensor(edges, dtype=torch.long) if isinstance(edges, list) else edges
        moved = [item.to(native.device) for item in (torch.tensor(x)[:, None], graph, *arguments)]
        return layer(*moved, **options)

    return run


def close(out, expected):
    torch.testing.assert_close(
        out.flatten().tolist(), [float(value) for value in expected], rtol=1e-6, atol=1e-6
    )


@pytest.mark.parametrize("layer", [nn.GCNConv(1, 1), nn.SGConv(1, 1), nn.ChebConv(1, 1, 2)], ids=repr)
def test_negative_degree(run, layer):
    with pytest.raises(ValueError, match="node 0 has the negative degree"):
        run(layer, PAIR, (1.0, 2.0), torch.tensor([-2.0, -2.0]))


def test_negative_weight_in_attention(run):
    with pytest.raises(ValueError, match="edge 1 has -2"):
        run(nn.GATConv(1, 1), from_edge_index(torch.tensor(PAIR), torch.tensor([1.0, -2.0])))


def test_zero_degree(run):
    weight = torch.tensor([0.0, 1.0], requires_grad=True)
    out = run(nn.GCNConv(1, 1, add_self_loops=False), PAIR, (1.0, 2.0), weight)
    close(out, [0, 0])
    assert torch.autograd.grad(out.sum(), weight)[0].isfinite().all()


def test_zero_weight_in_attention(run):
    weight = torch.tensor([0.0, 1.0], requires_grad=True)
    out = run(nn.GATConv(1, 1), from_edge_index(torch.tensor(PAIR), weight))
    close(out, [1.5, 2])
    assert torch.autograd.grad(out.sum(), weight)[0].isfinite().all()


def test_existing_self_loop(run):
    close(run(nn.GCNConv(1, 1), [[0, 1, 0], [1, 0, 0]]), [1.5, 1.5])
    close(run(nn.GCNConv(1, 1), torch.tensor([[1.0, 1.0], [1.0, 0.0]]).to_sparse_csr()), [1.5, 1.5])


def test_improved(run):
    close(run(nn.GCNConv(1, 1, improved=True), PAIR), [4 / 3, 5 / 3])


def test_duplicate_edges(run):
    edges, x = [[0, 0, 1], [2, 2, 2]], (1.0, 4.0, 0.0)
    close(run(nn.SimpleConv("sum"), edges, x)[2], [6])
    close(run(nn.SimpleConv("mean"), edges, x)[2], [2])
    close(run(nn.GATConv(1, 1, add_self_loops=False), edges, x)[2], [2])


def test_no_edges_and_no_neighbours(run):
    close(run(nn.SimpleConv("max"), [[], []]), [0, 0])
    close(run(nn.SimpleConv("max"), [[0], [1]], (-1.0, -2.0)), [0, -1])


@pytest.mark.parametrize("layer", [nn.GCNConv(1, 1, cached=True), nn.SGConv(1, 1, cached=True)], ids=repr)
def test_stale_graph(run, native, layer):
    close(run(layer, PAIR), [1.5, 1.5])
    close(run(layer, [[], []]), [1, 2])
    edge_index = torch.tensor(PAIR, device=native.device)
    close(run(layer, edge_index), [1.5, 1.5])
    edge_index.data[1] = edge_index[0]
    close(run(layer, edge_index), [1, 2])


def test_order_of_attention_weights(run):
    _, (edges, weights) = run(nn.GATConv(1, 1), [[1, 0, 1], [1, 1, 0]], return_attention_weights=True)
    assert edges.tolist() == [[0, 1, 0, 1], [1, 0, 0, 1]]
    close(weights, [0.5] * 4)


@pytest.mark.parametrize(
    ("edges", "error", "message"),
    [
        ([[0, -1], [1, 0]], IndexError, "-1"),
        ([[0, 1], [2, 0]], IndexError, r"2, outside the range \[0, 2\)"),
        ([[0, 2**32], [1, 0]], IndexError, "4294967296"),
        (torch.tensor(PAIR).float(), TypeError, "float32"),
        ([[0, 1], [1, 0], [1, 1]], ValueError, r"\[3, 2\]"),
    ],
)
@pytest.mark.parametrize("layer", [nn.GCNConv(1, 1), nn.SAGEConv(1, 1), nn.GATConv(1, 1)], ids=repr)
def test_bad_index(run, layer, edges, error, message):
    with pytest.raises(error, match=message):
        run(layer, edges)


def saved_sizes(compute):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: (sizes.append(x.numel()), x)[1], lambda x: x):
        compute()
    return sizes


@pytest.mark.parametrize("kind", [nn.GATConv, nn.GATv2Conv, nn.TransformerConv])
def test_attention_keeps_nothing_per_edge(kind):
    layer, x = kind(8, 8, heads=8, dropout=0.5), torch.randn(500, 8)
    sizes = [sum(saved_sizes(lambda e=e: layer(x, torch.randint(500, (2, e))))) for e in (20_000, 200)]
    assert sizes[0] == sizes[1]


def test_trainable_weights_on_200_000_nodes():
    count = 200_000
    adjacency = nn.TrainableAdjacency(torch.randint(count, (2, count)), count)
    with torch.profiler.profile(profile_memory=True) as profile:
        nn.GCNConv(4, 4)(torch.randn(count, 4), adjacency).square().sum().backward()
    assert adjacency.raw_weight.grad.any()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 4 * 8 * count


@pytest.mark.parametrize("kind", [nn.GCNConv, nn.SAGEConv, nn.GATConv, nn.GATv2Conv, nn.TransformerConv])
def test_the_same_seed_gives_the_same_bits(native, kind):
    def train():
        torch.manual_seed(3)
        edges = (torch.rand(2, 60_000) ** 4 * 500).long()
        adjacency = nn.TrainableAdjacency(edges, 500).to(native.device)
        layer = kind(8, 8, **({"dropout": 0.3} if kind not in (nn.GCNConv, nn.SAGEConv) else {})).to(
            native.device
        )
        x = torch.randn(500, 8, device=native.device, requires_grad=True)
        out = layer(nn.Dropout(0.5)(x), adjacency)
        return out, torch.autograd.grad(out.square().sum(), [x, adjacency.raw_weight, *layer.parameters()])

    torch.testing.assert_close(train(), train(), rtol=0, atol=0)


def test_chebyshev_on_a_laplacian_of_zeros(run):
    close(run(nn.ChebConv(1, 1, 3, normalization=None), [[], []]), [1, 2])  # x - x + x
