import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.hops import polynomial
from sparsegnn.nn.layer import Layer
from sparsegnn.nn.linear import Features, all_map_first, dense, linear


class MixHopConv(Layer, torch_geometric.nn.MixHopConv):
    """X' = the concatenation of P^p X W_p over the `powers` p, plus b, with P as in `GCNConv`."""

    def forward(self, x: Features, edge_index: Graph, edge_weight: Tensor | None = None) -> Tensor:
        if self.detour():
            return self.via_pyg(x, edge_index, edge_weight=edge_weight)
        adjacency = self.adjacency(edge_index, x, edge_weight).normalized(self.add_self_loops)
        lins = [self.lins[power] for power in self.powers]
        narrow = sum(self.powers) * self.out_channels < max(self.powers) * x.shape[-1]
        if narrow and all_map_first(adjacency, x, lins):
            outs = [
                polynomial(adjacency, linear(lin, x), [0] * power + [1])
                for power, lin in zip(self.powers, lins, strict=True)
            ]
        else:
            hops = [dense(x)]
            for _ in range(max(self.powers)):
                hops.append(adjacency.apply(hops[-1]))
            outs = [linear(lin, hops[power]) for power, lin in zip(self.powers, lins, strict=True)]
        out = torch.cat(outs, -1)
        return out if self.bias is None else out + self.bias
