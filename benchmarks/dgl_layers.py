"""DGL's layers with the parameters of PyG's. Each function returns the layer and whether it needs self-loops."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module


def _filled(twin: Module, like: Tensor, parameters: dict[str, Tensor]) -> Module:
    with torch.no_grad():
        for name, value in parameters.items():
            twin.to(like).get_parameter(name).copy_(value)
    return twin


class _Gcn(Module):
    """DGL's GraphConv scales sources by their out-degree, and recomputes that. Here the scale is cached."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.lin, self.bias, self.scale = copy.deepcopy(layer.lin), copy.deepcopy(layer.bias), None

    def forward(self, graph: Any, x: Tensor) -> Tensor:
        import dgl.ops

        if self.scale is None:
            self.scale = graph.in_degrees().to(x.dtype).rsqrt()[:, None]
        return torch.addcmul(self.bias, dgl.ops.copy_u_sum(graph, self.lin(x) * self.scale), self.scale)


class _Transformer(Module):
    """DGL has no such layer, so this one is made of its fused operators."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = copy.deepcopy(layer)

    def forward(self, graph: Any, x: Tensor) -> Tensor:
        import dgl.ops

        own = self.layer
        q, k, v = (lin(x).view(len(x), own.heads, -1) for lin in (own.lin_query, own.lin_key, own.lin_value))
        weights = dgl.ops.edge_softmax(graph, dgl.ops.u_dot_v(graph, k, q) * own.out_channels**-0.5)
        return dgl.ops.u_mul_e_sum(graph, v, weights).flatten(1) + own.lin_skip(x)


def _sage(layer: Any) -> tuple[Module, bool]:
    import dgl.nn

    twin = dgl.nn.SAGEConv(layer.in_channels, layer.out_channels, "mean")
    own = {
        "fc_neigh.weight": layer.lin_l.weight,
        "fc_self.weight": layer.lin_r.weight,
        "fc_self.bias": layer.lin_l.bias,
    }
    return _filled(twin, layer.lin_l.weight, own), False


def _gin(layer: Any) -> tuple[Module, bool]:
    import dgl.nn

    return dgl.nn.GINConv(copy.deepcopy(layer.nn)).to(layer.eps), False


def _gat(layer: Any) -> tuple[Module, bool]:
    import dgl.nn

    twin = dgl.nn.GATConv(layer.in_channels, layer.out_channels, layer.heads, allow_zero_in_degree=True)
    own = {
        "fc.weight": layer.lin.weight,
        "attn_l": layer.att_src,
        "attn_r": layer.att_dst,
        "bias": layer.bias,
    }
    return _filled(twin, layer.bias, own), True


def _gatv2(layer: Any) -> tuple[Module, bool]:
    import dgl.nn

    twin = dgl.nn.GATv2Conv(layer.in_channels, layer.out_channels, layer.heads, allow_zero_in_degree=True)
    sides = {"fc_src": layer.lin_l, "fc_dst": layer.lin_r}
    own = {f"{side}.{name}": value for side, lin in sides.items() for name, value in lin.named_parameters()}
    return _filled(twin, layer.att, own | {"attn": layer.att}), True


TWINS = {
    "GCN": lambda layer: (_Gcn(layer), True),
    "SAGE": _sage,
    "GIN": _gin,
    "GAT": _gat,
    "GATv2": _gatv2,
    "Transformer": lambda layer: (_Transformer(layer), False),
}
