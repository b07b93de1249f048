import torch_geometric.nn
from torch import Tensor

from sparsegnn.nn.graphs import Form, Graph
from sparsegnn.nn.layer import Layer
from sparsegnn.nn.linear import Features, neighbours_and_root
from sparsegnn.ops.linear import count_power


class ClusterGCNConv(Layer, torch_geometric.nn.ClusterGCNConv):
    """X' = (P + diag_lambda diag(P)) X W_out + X W_root + b, with P = (D + I)^-1 (A + I).

    D counts edges, and edge weights scale the messages.
    """

    unweighted = (Form.TORCH, Form.TORCH_SPARSE)

    def forward(self, x: Features, edge_index: Graph) -> Tensor:
        if self.detour():
            return self.via_pyg(x, edge_index)
        adjacency = self.adjacency(edge_index, x)
        if self.add_self_loops:
            adjacency = adjacency.with_loops(exact=self.diag_lambda != 0 or adjacency.values is not None)
        structure = adjacency.structure
        if self.diag_lambda != 0:
            boost = 1 + self.diag_lambda * (structure.row == structure.col).to(adjacency.dtype)
            adjacency = adjacency.but(values=adjacency.weights() * boost)
        # Degrees are those of edge_index[1], whatever the flow.
        if self.flow == "target_to_source":
            adjacency = adjacency.scaled(None, count_power(structure.T, -1.0, adjacency.dtype))
        else:
            adjacency = adjacency.scaled(count_power(structure, -1.0, adjacency.dtype), None)
        return neighbours_and_root(adjacency, x, self.lin_out, x, self.lin_root)
