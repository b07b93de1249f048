"""Facts about a graph's edges that do not depend on their order."""

import torch
from torch import Tensor
from torch_geometric.data import Data

from sparsegnn.data.edge_statistics import EDGES_AT_ONCE, edge_statistics, listed_both_ways

_MIXERS = (0x2545F4914F6CDD1D, 0x369DEA0F31A53F85)  # odd, with well-spread bits


def edge_hash(source: Tensor, target: Tensor, weight: Tensor | None = None) -> int:
    """A 64-bit hash of the edges `source` [E] -> `target` [E] and any `weight` [E], the same in any order."""
    total = source.new_zeros((), dtype=torch.int64)
    for start in range(0, len(source), EDGES_AT_ONCE):
        part = slice(start, start + EDGES_AT_ONCE)
        key = (source[part].long() << 32) + target[part] + 1
        bits = 0 if weight is None else weight[part].detach().float().view(torch.int32)
        for mixer in _MIXERS:
            key = key * mixer
            key = (key ^ (key >> 29)) + bits
        total += key.sum()
    return int(total)


def is_directed(edge_index: Tensor) -> bool:
    """Whether some edge of `edge_index` [2, E] has no reverse."""
    source, target = edge_index
    return edge_hash(source, target) != edge_hash(target, source)


def statistics_of(data: Data) -> Tensor:
    """[N, S]: `data.statistics`, which are from before repeats were merged, or else those of its edges."""
    if "statistics" in data:
        return data.statistics
    return computed_statistics(data, is_directed(data.edge_index), data.edge_weight)


def computed_statistics(data: Data, directed: bool, weight: Tensor | None) -> Tensor:
    """[N, S] on the CPU: the edge statistics of `data` with the weights `weight` [E]."""
    source, target = data.edge_index.cpu().numpy()
    weights = None if weight is None else weight.detach().cpu().numpy()
    statistics = edge_statistics(source, target, weights, data.num_nodes, directed)
    if not directed and not is_directed(data.edge_index):
        statistics = listed_both_ways(statistics)
    return torch.from_numpy(statistics)
