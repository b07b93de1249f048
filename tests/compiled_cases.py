"""Each of PyG's layers that has no hand-written kernel, with its options and a call."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from layer_cases import messy_graph
from torch.nn import Linear, ReLU, Sequential, Tanh
from torch.utils._pytree import tree_leaves

NODES, WIDTH = 11, 6
RELATIONS = [("a", "to", "b"), ("b", "to", "a"), ("a", "self", "a")]
METADATA = (["a", "b"], RELATIONS)


def mlp(*widths):
    return lambda: Sequential(Linear(*widths[:2]), Tanh(), Linear(*widths[1:]))


class Inputs:
    """A graph without repeated edges, which would tie in a maximum, and what layers take beside it."""

    def __init__(self, device="cpu", nodes=NODES, edges=60):
        self.device, self.nodes = device, nodes
        self.graph = messy_graph(nodes, nodes, edges).unique(dim=1).to(device)
        self.edges = self.graph.shape[1]

    def leaf(self, *shape):
        return torch.randn(shape, device=self.device, requires_grad=True)

    def x(self, *shape):
        return self.leaf(self.nodes, *(shape or (WIDTH,)))

    def attr(self, *shape):
        return self.leaf(self.edges, *shape)

    def weight(self):
        return (torch.rand(self.edges, device=self.device) + 0.2).requires_grad_()

    def types(self, count, size=None):
        return torch.randint(count, (size or self.edges,), device=self.device)

    def hetero(self):
        return {"a": self.x(), "b": self.x()}, dict.fromkeys(RELATIONS, self.graph)

    def mesh(self):
        targets = torch.arange(self.nodes).repeat_interleave(4)
        return torch.stack([torch.randint(self.nodes, targets.shape), targets]).to(self.device)


def plain(i):
    return i.x(), i.graph


def with_attr(width):
    return lambda i: (i.x(), i.graph, i.attr(width))


def weighted(i):
    return i.x(), i.graph, i.weight()


def typed(i):
    return i.x(), i.graph, i.types(3)


def positioned(i):
    return i.x(), i.x(3), i.graph


PNA = {
    "aggregators": ["mean", "min", "max", "std"],
    "scalers": ["identity", "amplification"],
    "deg": torch.tensor([1, 3, 4, 2]),
}
# Name: (arguments, call, options). An option may bring its own call.
CASES = {
    "AntiSymmetricConv": ((WIDTH,), plain, [{"num_iters": 2}]),
    "CGConv": ((WIDTH,), plain, [{"dim": 3, "call": with_attr(3)}, {"batch_norm": True}, {"aggr": "max"}]),
    "DirGNNConv": ((lambda: pyg.LEConv(WIDTH, 4),), plain, [{"root_weight": False}]),
    "DNAConv": ((WIDTH,), lambda i: (i.x(3, WIDTH), i.graph), [{"heads": 3}, {"heads": 2, "groups": 2}]),
    "EdgeConv": (
        (mlp(2 * WIDTH, 8, 5),),
        plain,
        [{"aggr": "sum"}, {"aggr": "mean", "flow": "target_to_source"}],
    ),
    "EGConv": (
        (WIDTH, 8),
        plain,
        [{"aggregators": ["symnorm", "max", "std", "mean", "var"], "num_heads": 4}],
    ),
    "FAConv": ((WIDTH,), lambda i: (i.x(), i.x(), i.graph), [{"add_self_loops": False}]),
    "FastRGCNConv": ((WIDTH, 4, 3), typed, [{"num_bases": 2}, {"num_blocks": 2}, {"aggr": "sum"}]),
    "FeaStConv": ((WIDTH, 4), plain, [{"heads": 3}]),
    "FiLMConv": ((WIDTH, 4), plain, [{"num_relations": 3, "call": typed}, {"act": None}]),
    "GENConv": (
        (WIDTH, 4),
        plain,
        [
            {"learn_t": True, "msg_norm": True},
            {"aggr": "softmax_sg"},
            {"aggr": "powermean", "p": 1.5, "learn_p": True},
            {"edge_dim": 3, "call": with_attr(3)},
            {"aggr": ["mean", "var"]},
        ],
    ),
    "GeneralConv": (
        (WIDTH, 4),
        plain,
        [
            {"heads": 2, "attention": True},
            {"heads": 2, "attention": True, "attention_type": "dot_product", "directed_msg": False},
            {"in_edge_channels": 3, "l2_normalize": True, "call": with_attr(3)},
        ],
    ),
    "GINEConv": (
        (mlp(WIDTH, 8, 5),),
        with_attr(WIDTH),
        [{"edge_dim": 3, "call": with_attr(3)}, {"aggr": "max"}],
    ),
    "GMMConv": ((WIDTH, 4, 2, 3), with_attr(2), [{"separate_gaussians": True}]),
    "GPSConv": ((WIDTH, lambda: pyg.ResGatedGraphConv(WIDTH, WIDTH)), plain, [{"heads": 2}]),
    "HANConv": ((WIDTH, 4, METADATA), Inputs.hetero, [{"heads": 2}]),
    "HEATConv": (
        (WIDTH, 4, 2, 3, 5, 2, 3),
        lambda i: (i.x(), i.graph, i.types(2, i.nodes), i.types(3), i.attr(2)),
        [{"heads": 2}, {"heads": 2, "concat": False}],
    ),
    "HeteroConv": (
        (lambda: {key: pyg.LEConv(WIDTH, 4) for key in RELATIONS},),
        Inputs.hetero,
        [{"aggr": "max"}],
    ),
    "HGTConv": ((WIDTH, 4, METADATA), Inputs.hetero, [{"heads": 2}]),
    "HypergraphConv": (
        (WIDTH, 4),
        plain,
        [{"use_attention": True, "heads": 2, "call": lambda i: (i.x(), i.graph, None, i.x(), i.nodes)}],
    ),
    "LEConv": ((WIDTH, 4), plain, [{"call": weighted}]),
    "MeshCNNConv": ((WIDTH, 4), lambda i: (i.x(), i.mesh()), []),
    "MFConv": ((WIDTH, 4), plain, [{"max_degree": 2}]),
    "NNConv": ((WIDTH, 4, mlp(3, 8, WIDTH * 4)), with_attr(3), [{"aggr": "mean"}, {"aggr": "max"}]),
    "PDNConv": ((WIDTH, 4, 3, 8), with_attr(3), [{"normalize": False}]),
    "PNAConv": (
        (WIDTH, 4, *PNA.values()),
        plain,
        [
            {"towers": 2, "divide_input": True},
            {"edge_dim": 3, "towers": 2, "pre_layers": 2, "call": with_attr(3)},
        ],
    ),
    "PointGNNConv": ((mlp(WIDTH, 8, 3), mlp(WIDTH + 3, 8, 5), mlp(5, 8, WIDTH)), positioned, []),
    "PointNetConv": ((mlp(WIDTH + 3, 8, 5),), positioned, [{"add_self_loops": False, "aggr": "mean"}]),
    "PointTransformerConv": ((WIDTH, 4), positioned, [{"attn_nn": mlp(4, 8, 4)}]),
    "PPFConv": ((mlp(WIDTH + 4, 8, 5),), lambda i: (i.x(), i.x(3), i.x(3), i.graph), []),
    "ResGatedGraphConv": ((WIDTH, 4), plain, [{"edge_dim": 3, "call": with_attr(3)}, {"act": ReLU}]),
    "RGATConv": (
        (WIDTH, 4, 3),
        typed,
        [
            {"heads": 2, "num_bases": 2},
            {"num_blocks": 2, "mod": "additive"},
            {
                "attention_mechanism": "within-relation",
                "attention_mode": "multiplicative-self-attention",
                "dim": 2,
            },
        ],
    ),
    "RGCNConv": ((WIDTH, 4, 3), typed, [{"num_bases": 2}, {"num_blocks": 2}, {"aggr": "max"}]),
    "SignedConv": ((WIDTH, 4, True), lambda i: (i.x(), i.graph, i.graph.flip(0)), []),
    "SuperGATConv": (
        (WIDTH, 4),
        lambda i: (i.x(), i.graph, i.graph.flip(0)),
        [{"heads": 2, "attention_type": "SD"}],
    ),
    "WLConv": ((), lambda i: (i.types(3, i.nodes), i.graph), []),
    "WLConvContinuous": ((), plain, [{"call": weighted}]),
}
OPTIONS = [
    pytest.param(name, options, id=f"{name}-{number}")
    for name, (_, _, own) in CASES.items()
    for number, options in enumerate([{}, *own])
]


def build(source, name, options=None):
    """The layer, with no parameter at a special value, and its call."""
    arguments, call, _ = CASES[name]
    options = dict(options or {})
    call = options.pop("call", call)
    torch.manual_seed(0)
    made = [item() if callable(item) else item for item in (*arguments, *options.values())]
    layer = getattr(source, name)(
        *made[: len(arguments)], **dict(zip(options, made[len(arguments) :], strict=True))
    )
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.copy_(parameter.nan_to_num(0).clamp(-3, 3) + torch.randn_like(parameter) * 0.1)
    return layer, call


def outputs_and_gradients(layer, arguments, seed=0):
    """Of a fixed loss, for every tensor among `arguments` and every parameter."""
    torch.manual_seed(seed)
    outs = tree_leaves(layer(*arguments))
    leaves = [
        x
        for x in (*tree_leaves(arguments), *layer.parameters())
        if getattr(x, "requires_grad", False) is True
    ]
    loss = sum(
        (out * torch.arange(out.numel(), device=out.device).view(out.shape).cos()).sum() for out in outs
    )
    return outs, torch.autograd.grad(loss, leaves, materialize_grads=True) if loss.requires_grad else ()


def assert_as_pyg(theirs, arguments, mine=None, **tolerance):
    """Returns our twin of the layer."""
    from sparsegnn import accelerate

    mine = accelerate(copy.deepcopy(theirs)) if mine is None else mine
    actual, expected = outputs_and_gradients(mine, arguments), outputs_and_gradients(theirs, arguments)
    torch.testing.assert_close(actual, expected, **tolerance)
    return mine
