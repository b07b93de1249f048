"""Tell graphs that grew by preferential attachment from random trees with as many edges. They are made up here."""

import argparse

import torch
from torch_geometric.data import Data, InMemoryDataset
from torch_geometric.nn import GIN, global_max_pool
from torch_geometric.utils import to_undirected

import sparsegnn
from sparsegnn.data import DataLoader  # in place of torch_geometric.loader's

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10)
epochs = parser.parse_args().epochs


def grown(label: int) -> Data:
    """Each new node joins the end of a random edge if `label` is 1, and else a random node."""
    ends = [0, 1]
    for node, draw in enumerate(torch.rand(int(torch.randint(30, 50, ()))).tolist(), 2):
        ends += [ends[int(draw * len(ends))] if label else int(draw * node), node]
    edge_index = to_undirected(torch.tensor(ends).view(-1, 2).T)
    return Data(torch.ones(len(ends) // 2 + 1, 1), edge_index, y=torch.tensor([label]))


class Trees(InMemoryDataset):
    """Half of each kind."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.data, self.slices = self.collate([grown(number % 2) for number in range(count)])


class Classifier(torch.nn.Module):
    """GIN, and the maximum over each graph's nodes."""

    def __init__(self) -> None:
        super().__init__()
        self.gin, self.head = GIN(1, 32, num_layers=3, norm="batch_norm"), torch.nn.Linear(32, 2)

    def forward(self, batch: Data) -> torch.Tensor:
        """Logits [graphs, 2]."""
        return self.head(global_max_pool(self.gin(batch.x, batch.edge_index), batch.batch))


torch.manual_seed(0)
dataset = Trees(1500).shuffle()
training, test = (
    DataLoader(dataset[:1200], batch_size=64, shuffle=True),
    DataLoader(dataset[1200:], batch_size=300),
)
model = sparsegnn.accelerate(Classifier())
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
for epoch in range(1, epochs + 1):
    model.train()
    for batch in training:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch), batch.y).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        right = torch.cat([model(batch).argmax(1) == batch.y for batch in test])
    print(f"epoch {epoch}: test accuracy {right.float().mean():.1%}")
