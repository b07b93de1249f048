"""Every layer with its options, and a comparison with PyG's layer of the same name."""

import inspect

import pytest
import torch
import torch_geometric.nn as pyg

import sparsegnn.nn as ours

WIDTH = 6
FLIP = {"flow": "target_to_source"}


def mlp():
    return torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(WIDTH, 5))


# The arguments of each layer, then its options. Widths 3 and 15 lead to both orders of map and aggregation.
LAYERS = {
    "GCNConv": (
        (WIDTH, 3),
        [{"bias": False}, {"normalize": False}, {"add_self_loops": False}, {"cached": True}],
    ),
    "SAGEConv": (
        (WIDTH, 3),
        [{"normalize": True}, {"root_weight": False}, {"project": True}, {"bias": False}, {"aggr": "min"}],
    ),
    "GraphConv": ((WIDTH, 3), [{"bias": False}]),
    "GINConv": ((mlp,), [{"eps": 0.3}, {"train_eps": True}]),
    "GCN2Conv": (
        (WIDTH, 0.2),
        [
            {"theta": 0.5, "layer": 2},
            {"shared_weights": False},
            {"normalize": False},
            {"add_self_loops": False},
        ],
    ),
    "APPNP": ((3, 0.2), [{"normalize": False}, {"add_self_loops": False}]),
    "GATConv": (
        (WIDTH, 5, 3),
        [
            {"concat": False},
            {"negative_slope": 0.05, "bias": False},
            {"add_self_loops": False},
            {"residual": True},
            {"edge_dim": 2},
            {"edge_dim": 2, "fill_value": 0.5},
            {"edge_dim": 2, "fill_value": torch.tensor([1.0, -2.0])},
            {"edge_dim": 2, "fill_value": "max", **FLIP},
            {"edge_dim": 2, "fill_value": "add", **FLIP},
        ],
    ),
    "GATv2Conv": (
        (WIDTH, 5, 3),
        [
            {"concat": False, "residual": True},
            {"share_weights": True, "bias": False},
            {"add_self_loops": False, "negative_slope": 0.05},
            {"edge_dim": 2},
        ],
    ),
    "TransformerConv": (
        (WIDTH, 5, 3),
        [{"concat": False}, {"beta": True}, {"root_weight": False, "bias": False}, {"edge_dim": 2}],
    ),
    "AGNNConv": ((), [{"requires_grad": False}, {"add_self_loops": False}]),
    "SGConv": ((WIDTH, 3, 2), [{"add_self_loops": False, "bias": False}]),
    "SSGConv": ((WIDTH, 3, 0.2, 3), [{"add_self_loops": False}]),
    "TAGConv": ((WIDTH, 3), [{"K": 0}, {"normalize": False, "bias": False}]),
    "ChebConv": ((WIDTH, 3, 4), [{"normalization": "rw"}, {"normalization": None, "bias": False}]),
    "ARMAConv": ((WIDTH, 3, 2, 3), [{"shared_weights": True}, {"act": None, "bias": False}]),
    "LGConv": ((), [{"normalize": False}]),
    "MixHopConv": ((WIDTH, 3), [{"powers": [3, 1]}, {"add_self_loops": False, "bias": False}]),
    "SimpleConv": ((), [{"combine_root": root} for root in ("sum", "cat", "self_loop")]),
    "GatedGraphConv": ((15, 2), [{"bias": False}]),
    "ClusterGCNConv": ((WIDTH, 3), [{"diag_lambda": 0.4}]),
}
COMMON = [{}, FLIP, {"aggr": "mean"}, {"aggr": "max"}]
OPTIONS = [
    pytest.param(name, o, id=f"{name}-{o}")
    for name, (_, own) in LAYERS.items()
    for o in COMMON + own
    if (name, o) != ("GCN2Conv", {"aggr": "max"})  # for which PyG has no backward
]
ATTENTION = ["GATConv", "GATv2Conv", "TransformerConv"]
BIPARTITE = ["SAGEConv", "GraphConv", "GINConv", "SimpleConv", *ATTENTION]


def takes(name, argument):
    return argument in inspect.signature(getattr(pyg, name).forward).parameters


def build(source, name, arguments=None, **options):
    torch.manual_seed(0)
    arguments = LAYERS[name][0] if arguments is None else arguments
    return getattr(source, name)(*(a() if callable(a) else a for a in arguments), **options).double()


def twins(name, arguments=None, device="cpu", **options):
    """Our layer and PyG's, with the same parameters, none of them at a special value."""
    theirs, mine = build(pyg, name, arguments, **options), build(ours, name, arguments, **options)
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.2)
    mine.load_state_dict(theirs.state_dict())
    return mine.to(device), theirs.to(device)


def messy_graph(sources=11, targets=11, edges=40, device="cpu", seed=0):
    """Unsorted and directed, with duplicates, two self-loops, and an isolated last node."""
    generator = torch.Generator().manual_seed(seed)
    index = torch.stack(
        [torch.randint(size - 1, (edges,), generator=generator) for size in (sources, targets)]
    )
    index = index[:, index[0] != index[1]]
    return torch.cat([torch.tensor([[2], [2]]), index, index[:, :3], torch.tensor([[0], [0]])], 1).to(device)


def call(layer, x, graph, **arguments):
    return (
        layer(x, x.cos(), graph, **arguments)
        if isinstance(layer, pyg.GCN2Conv)
        else layer(x, graph, **arguments)
    )


def extras(layer, edge_index, weighted=False):
    """The per-edge arguments that `layer` needs or, with `weighted`, can take."""
    edges, options = edge_index.shape[1], {"dtype": torch.float64, "device": edge_index.device}
    if getattr(layer, "edge_dim", None):
        return {"edge_attr": torch.randn(edges, layer.edge_dim, **options, requires_grad=True)}
    if weighted and takes(type(layer).__name__, "edge_weight"):
        return {"edge_weight": (torch.rand(edges, **options) + 0.2).requires_grad_()}
    return {}


def features(*shape, device="cpu"):
    return torch.randn(*shape, dtype=torch.float64, device=device, requires_grad=True)


def assert_same(mine, theirs, out, expected, inputs):
    """Equal outputs, and equal gradients for `inputs` and every parameter."""
    torch.testing.assert_close(out, expected)
    grad, inputs = torch.randn_like(out), [x for x in inputs if x.requires_grad]
    got, wanted = (
        torch.autograd.grad(y, [*inputs, *layer.parameters()], grad, materialize_grads=True)
        for layer, y in ((mine, out), (theirs, expected))
    )
    torch.testing.assert_close(got, wanted)


def compare(mine, theirs, x, edge_index, **arguments):
    tensors = [
        t for t in (*(x if isinstance(x, tuple) else [x]), *arguments.values()) if isinstance(t, torch.Tensor)
    ]
    assert_same(
        mine,
        theirs,
        call(mine, x, edge_index, **arguments),
        call(theirs, x, edge_index, **arguments),
        tensors,
    )
