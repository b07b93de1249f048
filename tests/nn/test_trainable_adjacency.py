import pytest
import torch
from layer_cases import LAYERS, WIDTH, call, features, messy_graph, twins

from sparsegnn.nn import GCNConv, TrainableAdjacency

pytestmark = pytest.mark.usefixtures("float64")


def test_starts_from_the_given_weights():
    edge_index, weight = torch.tensor([[0, 1, 1, 0], [1, 0, 0, 0]]), torch.tensor([1e-8, 0.5, 30.0, 1e6])
    adjacency = TrainableAdjacency(edge_index, 2, weight)
    torch.testing.assert_close(adjacency.edge_weight, weight, rtol=1e-7, atol=0)
    assert torch.equal(adjacency.edge_index, edge_index)
    torch.testing.assert_close(TrainableAdjacency(edge_index, 2).edge_weight, torch.ones(4))


@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_trains_it(name):
    layer, x, edge_index = twins(name)[0], features(11, WIDTH), messy_graph()
    adjacency = TrainableAdjacency(edge_index, 11, torch.rand(edge_index.shape[1]) + 0.2)
    assert torch.autograd.gradcheck(lambda _: call(layer, x, adjacency), adjacency.raw_weight, fast_mode=True)
    call(layer, x, adjacency).square().sum().backward()
    assert adjacency.raw_weight.grad[1:-1].all()


def test_prune_keeps_the_strongest_edges_in_order_and_survives_a_reload():
    edge_index = torch.tensor([[0, 1, 2, 3], [1, 2, 3, 0]])
    adjacency = TrainableAdjacency(edge_index, 4, torch.tensor([3.0, 1.0, 2.0, 4.0])).prune(0.5)
    assert adjacency.edge_index.tolist() == [[0, 3], [1, 0]]
    torch.testing.assert_close(adjacency.edge_weight, torch.tensor([3.0, 4.0]))
    loaded, layer, x = TrainableAdjacency(edge_index, 4), GCNConv(2, 2), torch.randn(4, 2)
    loaded.load_state_dict(adjacency.state_dict())
    torch.testing.assert_close(layer(x, loaded), layer(x, adjacency.edge_index, adjacency.edge_weight))


def test_in_a_loader_worker():
    adjacency, layer, x = TrainableAdjacency(messy_graph(), 11), GCNConv(2, 2), torch.randn(11, 2)
    expected = layer(x, adjacency).detach()
    loader = torch.utils.data.DataLoader(
        [x],
        num_workers=1,
        collate_fn=lambda xs: layer(xs[0], adjacency).detach(),
        multiprocessing_context="fork",
    )
    torch.testing.assert_close(next(iter(loader)), expected)


def test_bad_input():
    pair = torch.tensor([[0, 1], [1, 0]])
    for bad in 0.0, -1.0, torch.nan, torch.inf:
        with pytest.raises(ValueError, match="edge 1 has"):
            TrainableAdjacency(pair, 2, torch.tensor([1.0, bad]))
    with pytest.raises(ValueError, match=r"shape \[2\]"):
        TrainableAdjacency(pair, 2, torch.ones(3))
    with pytest.raises(ValueError, match="between 0 and 1"):
        TrainableAdjacency(pair, 2).prune(50)
