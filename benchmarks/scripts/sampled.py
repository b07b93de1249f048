"""Mini-batches of sampled neighbourhoods. Sampling itself is not part of the step."""

import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.data import Data

from benchmarks.scripts.data import neighbourhoods
from benchmarks.scripts.registry import Script, script

FAMILY = "Sampled neighbourhoods"


def seed_loss(model: nn.Module, batch: Data) -> Tensor:
    return F.cross_entropy(model(batch.x, batch.edge_index)[: len(batch.y)], batch.y)


@script(FAMILY, "GraphSAGE, like ogbn-products")
def sage() -> Script:
    model = pyg.GraphSAGE(100, 256, num_layers=3, out_channels=47, dropout=0.5)
    return Script(model, seed_loss, neighbourhoods(100, 47, 128, [15, 10, 5]))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convs = nn.ModuleList(pyg.TransformerConv(128, 32, 4, beta=True, dropout=0.3) for _ in range(2))
        self.norms, self.classify = nn.ModuleList(nn.LayerNorm(128) for _ in range(2)), nn.Linear(128, 40)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = F.dropout(norm(conv(x, edge_index)).relu(), 0.3, self.training)
        return self.classify(x)


@script(FAMILY, "Transformer, like ogbn-arxiv")
def transformer() -> Script:
    return Script(Transformer(), seed_loss, neighbourhoods(128, 40, 256, [15, 10]))
