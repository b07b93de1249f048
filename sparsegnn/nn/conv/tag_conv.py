import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.graphs import Graph
from sparsegnn.nn.layer import Layer
from sparsegnn.nn.linear import Features, all_map_first, dense, linear


class TAGConv(Layer, torch_geometric.nn.TAGConv):
    """X' = sum_k (D^-1/2 A D^-1/2)^k X W_k + b for k = 0 to K."""

    def forward(self, x: Features, edge_index: Graph, edge_weight: Tensor | None = None) -> Tensor:
        if self.detour():
            return self.via_pyg(x, edge_index, edge_weight=edge_weight)
        adjacency = self.adjacency(edge_index, x, edge_weight)
        if self.normalize:
            adjacency = adjacency.normalized(loops=False)
        lins = list(self.lins)
        if all_map_first(adjacency, x, lins):  # Horner's rule
            out = linear(lins[-1], x)
            for lin in lins[-2::-1]:
                out = adjacency.apply(out, linear(lin, x))
        else:
            out, hop = linear(lins[0], x), dense(x)
            for lin in lins[1:]:
                hop = adjacency.apply(hop)
                out = linear(lin, hop, out)
        return out if self.bias is None else out + self.bias
