"""Random layers, options and graphs against PyG. SPARSEGNN_TRIALS sets how many."""

import os
import random

import pytest
import torch
from layer_cases import FLIP, LAYERS, WIDTH, compare, extras, features, twins

from sparsegnn import nn

pytestmark = pytest.mark.usefixtures("float64")


def random_graph(chance, nodes, device):
    """Duplicates, hubs, loops and isolated nodes, all by chance; but PyG misdifferentiates a repeated loop."""
    edges = (torch.rand(2, chance.choice([1, 5, 60, 900])) ** chance.choice([1, 4]) * nodes).long()
    edges[:, 0] = torch.tensor([0, 1])  # on loops alone, PyG's unnormalised Laplacian is NaN
    loops = edges[0] == edges[1]
    edges = torch.cat([edges[:, ~loops], edges[0, loops].unique().repeat(2, 1)], 1)
    order = chance.choice([torch.randperm(edges.shape[1]), edges[0].argsort(), edges[1].argsort()])
    return edges[:, order].to(device)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SPARSEGNN_TRIALS", 100))))
def test_random_layer(native, seed):
    chance = random.Random(seed)
    name = chance.choice(list(LAYERS))
    arguments, choices = LAYERS[name]
    options = {}
    for choice in chance.sample([*choices, FLIP, {"aggr": "mean"}, {}], chance.randint(0, 3)):
        options |= choice
    if arguments[:2] == (WIDTH, 3):
        arguments = (WIDTH, chance.choice([3, 15]), *arguments[2:])
    mine, theirs = twins(name, arguments, native.device, **options)
    torch.manual_seed(seed)
    nodes = chance.choice([2, 9, 150])
    edge_index, x = random_graph(chance, nodes, native.device), features(nodes, WIDTH, device=native.device)
    # With weights, PyG's gradient is NaN at a node of degree 0, which self-loops rule out.
    normalises = getattr(mine, "normalize", True) and name not in (
        "GraphConv",
        "SimpleConv",
        "GatedGraphConv",
    )
    weighted = chance.random() < 0.5 and (getattr(mine, "add_self_loops", False) or not normalises)
    compare(mine, theirs, x, edge_index, **extras(mine, edge_index, weighted))


def test_memory_stays_flat_on_fresh_graphs():
    psutil = pytest.importorskip("psutil")
    layers, x = [nn.GCNConv(WIDTH, WIDTH), nn.GATConv(WIDTH, 5, 3)], torch.randn(30, WIDTH)
    sizes = []
    for step in range(10_000):
        layers[step % 2](x, torch.randint(30, (2, 200 + step % 100))).sum().backward()
        if step in (999, 9999):
            sizes.append(psutil.Process().memory_info().rss)
    assert sizes[1] - sizes[0] < 4e6  # one leaked pattern a step would be over 50 MB
