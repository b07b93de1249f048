"""The bundled citation graphs, and random stand-ins with the sizes and densities of other well-known sets."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.utils import coalesce, to_undirected

import sparsegnn


@cache
def citations(name: str) -> Data:
    """With dense, row-normalised features, as `Planetoid` and `NormalizeFeatures` give them."""
    data = sparsegnn.load(name)
    x = data.x if data.x.layout is torch.strided else data.x.to_dense()
    return Data(functional.normalize(x, p=1), data.edge_index, y=data.y, train_mask=data.train_mask)


def popular(nodes: int, count: int) -> Tensor:
    """Nodes drawn with a power law."""
    return torch.randperm(nodes)[(torch.rand(count) ** 2.2 * nodes).long()]


def links(sources: int, targets: int, count: int) -> Tensor:
    return coalesce(torch.stack([popular(sources, count), popular(targets, count)]))


def words(rows: int, vocabulary: int, each: int) -> Tensor:
    return torch.zeros(rows, vocabulary).scatter_(1, popular(vocabulary, rows * each).view(rows, each), 1.0)


def _label(nodes: Data, classes: int) -> None:
    nodes.y, nodes.train_mask = torch.randint(classes, (len(nodes.x),)), torch.rand(len(nodes.x)) < 0.1


def bibliography() -> HeteroData:
    """Like DBLP."""
    data = HeteroData()
    data["author"].x, data["paper"].x = words(4057, 334, 12), words(14328, 4231, 7)
    data["term"].x, data["venue"].x = torch.randn(7723, 50), torch.ones(20, 1)
    for kind, count in ("author", 20_000), ("term", 88_000), ("venue", 15_000):
        edges = links(14328, len(data[kind].x), count)
        data["paper", "to", kind].edge_index, data[kind, "to", "paper"].edge_index = edges, edges.flip(0)
    _label(data["author"], 4)
    return data


def films() -> HeteroData:
    """Like IMDB, with two metapaths between films."""
    data = HeteroData()
    data["film"].x = words(4278, 3066, 5)
    for path, count in ("director", 9_000), ("actor", 44_000):
        data["film", path, "film"].edge_index = to_undirected(links(4278, 4278, count))
    _label(data["film"], 3)
    return data


def ratings() -> HeteroData:
    """Like MovieLens 100k: users are one-hot, and films have a text embedding and genres."""
    data = HeteroData()
    data["user"].x, data["film"].x = torch.eye(610), torch.randn(9742, 404)
    edges = links(610, 9742, 85_000)
    data["user", "rates", "film"].edge_index, data["film", "rated", "user"].edge_index = edges, edges.flip(0)
    data["user", "rates", "film"].edge_label = torch.randint(6, edges.shape[1:]).float()
    return data


def knowledge(nodes: int, triples: int, relations: int) -> Data:
    """With an inverse for each triple, so there are twice the `relations`."""
    edges, types = (
        torch.stack([popular(nodes, triples), popular(nodes, triples)]),
        popular(relations, triples),
    )
    return Data(
        edge_index=torch.cat([edges, edges.flip(0)], 1),
        edge_type=torch.cat([types, types + relations]),
        num_nodes=nodes,
    )


def _small_graph(nodes: int, extra_edges: int) -> Tensor:
    """A tree of near neighbours, with some rings."""
    children = torch.arange(1, nodes)
    parents = (children - 1 - torch.randint(2, (nodes - 1,))).clamp(min=0)
    starts = torch.randint(nodes - 5, (extra_edges,))
    ends = starts + torch.randint(2, 6, (extra_edges,))
    return to_undirected(torch.stack([torch.cat([children, starts]), torch.cat([parents, ends])]))


def molecules(size: int) -> list[Batch]:
    """Like ZINC: 23 atoms of 28 kinds and 25 bonds of 4 kinds, on average."""

    def molecule() -> Data:
        atoms = int(torch.randint(12, 35, ()))
        bonds = _small_graph(atoms, 3)
        return Data(popular(28, atoms), bonds, torch.randint(4, bonds.shape[1:]), torch.randn(1))

    return [Batch.from_data_list([molecule() for _ in range(size)]) for _ in range(4)]


def proteins(size: int, mean_nodes: int) -> list[Batch]:
    """Like PROTEINS and D&D: one-hot residues, and a mean degree of 4."""

    def protein() -> Data:
        nodes = int(torch.randint(mean_nodes // 3, mean_nodes * 5 // 3, ()))
        x = functional.one_hot(torch.randint(20, (nodes,)), 20).float()
        return Data(x, _small_graph(nodes, nodes * 3 // 2), y=torch.randint(2, (1,)))

    return [Batch.from_data_list([protein() for _ in range(size)]) for _ in range(4)]


def neighbourhoods(width: int, classes: int, seeds: int, fanouts: list[int]) -> list[Data]:
    """What a neighbour loader gives on a large graph: trees in which two nodes in five recur."""

    def sample() -> Data:
        edges, start, nodes = [], 0, seeds
        for fanout in fanouts:
            targets = torch.arange(start, nodes).repeat_interleave(fanout)
            start, nodes = nodes, nodes + len(targets) * 3 // 5
            edges.append(torch.stack([torch.randint(nodes, targets.shape), targets]))
        return Data(torch.randn(nodes, width), torch.cat(edges, 1), y=torch.randint(classes, (seeds,)))

    return [sample() for _ in range(3)]
