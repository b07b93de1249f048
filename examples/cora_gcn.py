"""Build a two-layer GCN and classify the papers of Cora."""

import argparse

import torch
from torch import Tensor

import sparsegnn
from sparsegnn.nn import Dropout, GCNConv
from sparsegnn.sparse import SparseMatrix, from_torch_sparse


class GCN(torch.nn.Module):
    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.dropout = Dropout(0.5)
        self.first, self.second = GCNConv(features, 16), GCNConv(16, classes)

    def forward(self, x: SparseMatrix, edge_index: Tensor) -> Tensor:
        hidden = self.first(self.dropout(x), edge_index).relu()
        return self.second(self.dropout(hidden), edge_index)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=200)
epochs = parser.parse_args().epochs

torch.manual_seed(0)
data = sparsegnn.load("cora", seed=0)
# The word counts are 1% dense. As a sparse matrix, dropout and the first layer touch only that 1%.
x = from_torch_sparse(torch.nn.functional.normalize(data.x, p=1).to_sparse())
model = GCN(x.shape[1], int(data.y.max()) + 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)

for _ in range(epochs):
    optimizer.zero_grad()
    logits = model(x, data.edge_index)
    torch.nn.functional.cross_entropy(logits[data.train_mask], data.y[data.train_mask]).backward()
    optimizer.step()

correct = model.eval()(x, data.edge_index).argmax(1) == data.y
print(f"test accuracy {correct[data.test_mask].float().mean():.1%}")
