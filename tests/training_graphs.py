"""Small graphs whose classes can be learned, in memory and as a user's tables."""

import csv
from contextlib import contextmanager

import pytest
import torch
from torch_geometric.data import Data

from sparsegnn.data import TableOptions


def communities(nodes=150, classes=3, features=8, weighted=False, seed=0):
    """Edges mostly within a class, with a hub, an isolated node and self-loops. Features are noisy."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(nodes) % classes
    odds = torch.where(y[:, None] == y, 24 / nodes, 1 / nodes)
    odds[0] = 0.4
    linked = torch.rand(nodes, nodes, generator=generator) < odds
    linked[-1] = linked[:, -1] = False
    edge_index = linked.nonzero().T.flip(0)
    edge_index = edge_index[:, torch.randperm(edge_index.shape[1], generator=generator)]
    data = Data(edge_index=edge_index, y=y, num_nodes=nodes)
    if features:
        data.x = torch.randn(nodes, features, generator=generator) + 1.5 * torch.eye(classes, features)[y]
    if weighted:
        data.edge_weight = 0.5 + torch.rand(edge_index.shape[1], generator=generator)
    return data


def with_masks(data):
    """`data` with a fixed 60/20/20 split."""
    part = torch.arange(data.num_nodes) // 3 % 5
    return data.update({"train_mask": part < 3, "val_mask": part == 3, "test_mask": part == 4})


def write_tables(folder, data, ids=None, names=("red", "green", "blue"), order=None):
    """Writes edges.csv and nodes.csv, with every tenth node unlabelled. Returns the command's arguments."""
    folder.mkdir(exist_ok=True)
    ids = ids or [f"n{7 * node}" for node in range(data.num_nodes)]
    with (folder / "edges.csv").open("w", newline="") as file:
        ends = ([ids[node] for node in edge] for edge in data.edge_index.T.tolist())
        csv.writer(file).writerows([("source", "target"), *ends])
    with (folder / "nodes.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "team", *(f"f{column}" for column in range(data.num_node_features))])
        for node in order or range(data.num_nodes):
            values = [] if data.x is None else data.x[node].tolist()
            writer.writerow([ids[node], names[data.y[node]] if node % 10 else "", *values])
    return [str(folder / "edges.csv"), "--nodes", str(folder / "nodes.csv"), "--label", "team"]


def tables(folder, data, **options):
    """As `write_tables`, but returns the arguments of `read`."""
    edges, _, nodes, _, label = write_tables(folder, data, **options)
    return edges, TableOptions(nodes=nodes, label=label)


def interrupt_at(calls):
    """A progress callback that presses Ctrl-C once it has been called `calls` times."""
    remaining = iter(range(calls))

    def progress(trial, epochs):
        if next(remaining, None) is None:
            raise KeyboardInterrupt

    return progress


def contents(folder):
    """The bytes of each file in `folder`."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@contextmanager
def file_size_limit(size):
    """The system refuses to write past `size` bytes of any file, as on a disk that has filled up."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def figures(history):
    """A history without its timings."""
    return torch.tensor([epoch[:3] for epoch in history])


def lopsided():
    """60 nodes, four fifths of them of one class. No generator goes into it, as stored jobs hold its hash."""
    node = torch.arange(60)
    y = (node % 10 - 7).clamp(min=0)
    x = torch.stack([(node * 7 % 11) / 8 + (y == 1), (node * 5 % 13) / 8 + (y == 2)], 1)
    return Data(x=x, y=y, edge_index=torch.stack([node, (node + 10) % 60]))
