"""Add random edges to Cora, and let a GCN learn which edges to trust."""

import argparse

import torch
from torch import Tensor

import sparsegnn
from sparsegnn.nn import Dropout, GCNConv, TrainableAdjacency
from sparsegnn.sparse import from_torch_sparse

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=200)
epochs = parser.parse_args().epochs

torch.manual_seed(0)
data = sparsegnn.load("cora")
x = from_torch_sparse(torch.nn.functional.normalize(data.x, p=1).to_sparse())
noise = torch.randint(data.num_nodes, (2, data.num_edges // 2))
noisy = torch.cat([data.edge_index, noise, noise.flip(0)], 1)
is_real = torch.arange(noisy.shape[1]) < data.num_edges
# An edge learns from the labels near it, so train on every node but the test nodes.
labelled = ~data.test_mask


def accuracy(graph: Tensor | TrainableAdjacency) -> float:
    torch.manual_seed(0)
    first, second, dropout = GCNConv(x.shape[1], 16), GCNConv(16, 7), Dropout(0.5)
    groups = [{"params": [*first.parameters(), *second.parameters()], "weight_decay": 5e-4}]
    if isinstance(graph, TrainableAdjacency):
        groups.append({"params": graph.parameters()})
    optimizer = torch.optim.Adam(groups, lr=0.01)

    def predict() -> Tensor:
        return second(dropout(first(dropout(x), graph).relu()), graph)

    for _ in range(epochs):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(predict()[labelled], data.y[labelled]).backward()
        optimizer.step()
    dropout.eval()
    return (predict().argmax(1) == data.y)[data.test_mask].float().mean().item()


adjacency = TrainableAdjacency(noisy, data.num_nodes)
print(f"clean graph                   {accuracy(data.edge_index):.1%}")
print(f"half noise, fixed weights     {accuracy(noisy):.1%}")
print(f"half noise, learned weights   {accuracy(adjacency):.1%}")
weights = adjacency.edge_weight.detach()
print(
    f"mean weight of real edges {weights[is_real].mean():.2f}, of noise edges {weights[~is_real].mean():.2f}"
)
print(f"real edges in the stronger half: {is_real[weights > weights.median()].float().mean():.0%}")
