"""Link prediction and recommendation. Negative links are drawn anew in each step."""

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.data import Data

from benchmarks.scripts import data as sets
from benchmarks.scripts.registry import Script, script

FAMILY = "Autoencoders, link prediction and LightGCN"


def random_links(data: Data) -> Tensor:
    return torch.randint(data.num_nodes, data.edge_index.shape)


class VariationalEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.shared, self.mean, self.spread = pyg.GCNConv(1433, 32), pyg.GCNConv(32, 16), pyg.GCNConv(32, 16)

    def forward(self, x: Tensor, edge_index: Tensor) -> tuple[Tensor, Tensor]:
        x = self.shared(x, edge_index).relu()
        return self.mean(x, edge_index), self.spread(x, edge_index)


@script(FAMILY, "VGAE, Cora")
def vgae() -> Script:
    def loss(model: pyg.VGAE, data: Data) -> Tensor:
        z = model.encode(data.x, data.edge_index)
        return model.recon_loss(z, data.edge_index, random_links(data)) + model.kl_loss() / data.num_nodes

    return Script(pyg.VGAE(VariationalEncoder()), loss, [sets.citations("cora")])


class LinkPredictor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = pyg.GCNConv(500, 128), pyg.GCNConv(128, 64)

    def encode(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.second(self.first(x, edge_index).relu(), edge_index)

    def decode(self, z: Tensor, pairs: Tensor) -> Tensor:
        return (z[pairs[0]] * z[pairs[1]]).sum(dim=-1)


@script(FAMILY, "GCN with a dot-product decoder, PubMed")
def link_prediction() -> Script:
    def loss(model: LinkPredictor, data: Data) -> Tensor:
        z = model.encode(data.x, data.edge_index)
        scores = model.decode(z, torch.cat([data.edge_index, random_links(data)], dim=1))
        return F.binary_cross_entropy_with_logits(
            scores, (torch.arange(len(scores)) < data.num_edges).float()
        )

    return Script(LinkPredictor(), loss, [sets.citations("pubmed")])


@script(FAMILY, "LightGCN, 400k interactions")
def lightgcn() -> Script:
    users, items = 6000, 10_000
    liked = sets.links(users, items, 420_000) + torch.tensor([[0], [users]])

    def loss(model: pyg.LightGCN, data: Data) -> Tensor:
        positive = liked[:, torch.randint(liked.shape[1], (8192,))]
        negative = torch.stack([positive[0], torch.randint(users, users + items, (8192,))])
        pairs = torch.cat([positive, negative], dim=1)
        return model.recommendation_loss(*model(data.edge_index, pairs).chunk(2), node_id=pairs.unique())

    data = Data(edge_index=torch.cat([liked, liked.flip(0)], dim=1), num_nodes=users + items)
    return Script(pyg.LightGCN(users + items, 64, num_layers=2), loss, [data])
