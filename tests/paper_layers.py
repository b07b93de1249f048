"""Layers as researchers write them for PyG, each from its paper's equations."""

import math

import torch
from torch.nn import Embedding, GRUCell, Linear, ModuleList, Parameter, ReLU, Sequential, SiLU, functional
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import add_self_loops, degree, scatter


class TutorialGCN(MessagePassing):
    """Kipf and Welling 2017, with the normalisation worked out in `forward`."""

    def __init__(self, width):
        super().__init__(aggr="add")
        self.lin = Linear(width, width)

    def forward(self, x, edge_index):
        edge_index, _ = add_self_loops(edge_index, num_nodes=len(x))
        scale = degree(edge_index[1], len(x), dtype=x.dtype).rsqrt()
        return self.propagate(edge_index, x=self.lin(x), norm=scale[edge_index[0]] * scale[edge_index[1]])

    def message(self, x_j, norm):
        return norm.view(-1, 1) * x_j


class BondGIN(MessagePassing):
    """Hu et al. 2020: GIN with a sum of embeddings of each bond's categories."""

    def __init__(self, width, categories=(5, 6, 2)):
        super().__init__(aggr="add")
        self.tables = ModuleList(Embedding(count, width) for count in categories)
        self.mlp = Sequential(Linear(width, width), ReLU(), Linear(width, width))
        self.eps = Parameter(torch.zeros(1))

    def forward(self, x, edge_index, bonds):
        return self.mlp((1 + self.eps) * x + self.propagate(edge_index, x=x, bonds=bonds))

    def message(self, x_j, bonds):
        encoded = 0
        for column, table in enumerate(self.tables):
            encoded += table(bonds[:, column])
        return functional.relu(x_j + encoded)


class GatedGCN(MessagePassing):
    """Bresson and Laurent 2017, with the normalised gates and edge states of Dwivedi et al. 2020."""

    def __init__(self, width):
        super().__init__()
        self.own, self.value, self.edge, self.target, self.source = (Linear(width, width) for _ in range(5))

    def forward(self, x, edge_index, e):
        ends = {"t": self.target(x), "s": self.source(x)}
        return self.propagate(edge_index, own=self.own(x), v=self.value(x), e=self.edge(e), **ends)

    def message(self, t_i, s_j, e):
        self.state = t_i + s_j + e
        return torch.sigmoid(self.state)

    def aggregate(self, gates, index, v_j, dim_size):
        weighted = scatter(gates * v_j, index, 0, dim_size, reduce="sum")
        return weighted / (scatter(gates, index, 0, dim_size, reduce="sum") + 1e-6)

    def update(self, aggregated, own):
        state = self.state
        del self.state
        return own + aggregated, state


class MPNN(MessagePassing):
    """Gilmer et al. 2017, with a pair message and a GRU."""

    def __init__(self, width, edge_width=4):
        super().__init__(aggr="mean")
        self.mlp = Sequential(Linear(2 * width + edge_width, width), ReLU(inplace=True), Linear(width, width))
        self.gru = GRUCell(width, width)

    def forward(self, x, edge_index, e):
        return self.propagate(edge_index, x=x, e=e)

    def message(self, x_i, x_j, e):
        return self.mlp(torch.cat([x_i, x_j, e], dim=-1))

    def update(self, aggregated, x):
        return self.gru(aggregated, x)


class EGNN(MessagePassing):
    """Satorras et al. 2021: features and coordinates."""

    def __init__(self, width):
        super().__init__()
        self.edge_mlp = Sequential(Linear(2 * width + 1, width), SiLU(), Linear(width, width), SiLU())
        self.step_mlp = Sequential(Linear(width, width), SiLU(), Linear(width, 1))
        self.node_mlp = Sequential(Linear(2 * width, width), SiLU(), Linear(width, width))

    def forward(self, h, pos, edge_index):
        return self.propagate(edge_index, h=h, pos=pos)

    def message(self, h_i, h_j, pos_i, pos_j):
        offset = pos_i - pos_j
        m = self.edge_mlp(torch.cat([h_i, h_j, offset.pow(2).sum(-1, keepdim=True)], dim=-1))
        return m, offset * self.step_mlp(m)

    def aggregate(self, inputs, index, dim_size):
        m, steps = inputs
        return scatter(m, index, 0, dim_size, "sum"), scatter(steps, index, 0, dim_size, "mean")

    def update(self, aggregated, h, pos):
        m, step = aggregated
        return h + self.node_mlp(torch.cat([h, m], dim=-1)), pos + step


class ContinuousFilter(MessagePassing):
    """Schuett et al. 2017: SchNet's filter, generated from Gaussians of the distance."""

    def __init__(self, width, gaussians=10, cutoff=5.0):
        super().__init__(aggr="add")
        self.register_buffer("centres", torch.linspace(0, cutoff, gaussians))
        self.cutoff, self.lin = cutoff, Linear(width, width, bias=False)
        self.first, self.second = Linear(gaussians, width), Linear(width, width)

    def forward(self, x, pos, edge_index):
        return self.propagate(edge_index, x=self.lin(x), pos=pos)

    def message(self, x_j, pos_i, pos_j):
        distance = (pos_i - pos_j).norm(dim=-1, keepdim=True)
        hidden = functional.softplus(self.first(torch.exp(-2 * (distance - self.centres) ** 2))) - math.log(2)
        return x_j * self.second(hidden) * 0.5 * (torch.cos(distance * math.pi / self.cutoff) + 1)


class DistMult(MessagePassing):
    """Zhu et al. 2021: NBFNet's message on [B, N, F], with a vector for each query and relation."""

    def __init__(self, width, relations=3, aggr="add"):
        super().__init__(aggr=aggr, node_dim=-2)
        self.project, self.relations = Linear(width, relations * width), relations

    def forward(self, x, query, edge_index, edge_type):
        relation = self.project(query).view(len(query), self.relations, -1)
        return self.propagate(edge_index, x=x, relation=relation, edge_type=edge_type)

    def message(self, x_j, relation, edge_type):
        return x_j * relation.index_select(self.node_dim, edge_type)
