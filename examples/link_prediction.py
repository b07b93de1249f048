"""Predict which item a user will pick next, on a heterogeneous graph with times. The data are made up here."""

import argparse

import torch
from torch_geometric.data import HeteroData
from torch_geometric.nn import GraphSAGE, to_hetero
from torch_geometric.transforms import ToUndirected

import sparsegnn
from sparsegnn.data import LinkNeighborLoader  # in place of torch_geometric.loader's

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=5)
epochs = parser.parse_args().epochs

# Each user mostly picks items of one genre. Only an item's features tell its genre, so history is needed.
torch.manual_seed(0)
USERS, ITEMS, GENRES, PICKS = 500, 1000, 10, 10_000
users = torch.randint(USERS, (PICKS,))
genres = torch.where(torch.rand(PICKS) < 0.9, users % GENRES, torch.randint(GENRES, (PICKS,)))
items = torch.randint(ITEMS // GENRES, (PICKS,)) * GENRES + genres

PICKED = ("user", "picks", "item")
data = HeteroData()
data["user"].x = torch.ones(USERS, 1)
data["item"].x = torch.eye(GENRES)[torch.arange(ITEMS) % GENRES] + 0.2 * torch.randn(ITEMS, GENRES)
data[PICKED].edge_index, data[PICKED].time = torch.stack([users, items]), torch.arange(PICKS)
data = ToUndirected()(data)


def loader(period: slice, shuffle: bool) -> LinkNeighborLoader:
    """The picks of a period, each with a random pair and the history of both."""
    return LinkNeighborLoader(
        data,
        num_neighbors=[5, 5],
        edge_label_index=(PICKED, data[PICKED].edge_index[:, period]),
        edge_label_time=data[PICKED].time[period] - 1,  # so that a pick is not part of its own history
        time_attr="time",
        temporal_strategy="last",
        neg_sampling="binary",
        batch_size=256,
        shuffle=shuffle,
    )


model = to_hetero(GraphSAGE((-1, -1), 32, num_layers=2), data.metadata())
model(data.x_dict, data.edge_index_dict)  # sizes the lazy weights
sparsegnn.accelerate(model)


def scores(batch: HeteroData) -> torch.Tensor:
    """One for each pair in `edge_label_index`."""
    z, (user, item) = model(batch.x_dict, batch.edge_index_dict), batch[PICKED].edge_label_index
    return (z["user"][user] * z["item"][item]).sum(-1)


optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
training, test = loader(slice(4000, 8000), shuffle=True), loader(slice(8000, None), shuffle=False)
for epoch in range(1, epochs + 1):
    for batch in training:
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(
            scores(batch), batch[PICKED].edge_label
        ).backward()
        optimizer.step()
    with torch.no_grad():
        right = torch.cat([(scores(batch) > 0) == batch[PICKED].edge_label for batch in test])
    print(f"epoch {epoch}: {right.float().mean():.1%} of later picks and random pairs told apart")
