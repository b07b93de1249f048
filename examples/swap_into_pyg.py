"""Train one of PyG's stock models on PubMed, then the same model swapped in one line."""

import argparse
import copy
import statistics
import time

import torch
from torch_geometric.nn import GAT

import sparsegnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=20)
epochs = parser.parse_args().epochs
data = sparsegnn.load("pubmed")


def train(model: torch.nn.Module) -> tuple[float, float]:
    """The median seconds per epoch, and the last loss."""
    optimizer, seconds = torch.optim.Adam(model.parameters(), lr=0.01), []
    for _ in range(epochs):
        start = time.perf_counter()
        optimizer.zero_grad()
        logits = model(data.x, data.edge_index)
        loss = torch.nn.functional.cross_entropy(logits[data.train_mask], data.y[data.train_mask])
        loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), loss.item()


torch.manual_seed(0)
model = GAT(data.num_features, hidden_channels=64, num_layers=3, out_channels=3, heads=8)
before, loss_before = train(copy.deepcopy(model))

sparsegnn.accelerate(model)  # the one line

after, loss_after = train(model)
print(sparsegnn.report(model))
print(f"PyG        {before * 1e3:6.1f} ms per epoch, loss {loss_before:.4f}")
print(f"sparsegnn  {after * 1e3:6.1f} ms per epoch, loss {loss_after:.4f}: {before / after:.1f}x as fast")
