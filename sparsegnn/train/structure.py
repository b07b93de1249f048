"""Facts about a graph's edges that do not depend on their order."""

import torch
from torch import Tensor
from torch_geometric.data import Data

from sparsegnn.data.edge_statistics import EDGES_AT_ONCE, edge_statistics, listed_both_ways

HASHED_IN_CACHE = 2**15  # edges
_MIXERS = (0x2545F4914F6CDD1D, 0x369DEA0F31A53F85)  # odd, with well-spread bits


def edge_hash(source: Tensor, target: Tensor, weight: Tensor | None = None) -> int:
    """A 64-bit hash of the edges `source` [E] -> `target` [E] and any `weight` [E], the same in any order."""
    total = source.new_zeros((), dtype=torch.int64)
    step = HASHED_IN_CACHE if source.is_cpu else EDGES_AT_ONCE
    for start in range(0, len(source), step):
        part = slice(start, start + step)
        key = target[part].long().add(source[part], alpha=1 << 32).add_(1)
        if weight is not None:
            key = _mixed(key).add_(weight[part].detach().float().view(torch.int32))
        total += _mixed(key).sum()
    return int(total)


def _mixed(key: Tensor) -> Tensor:
    for mixer in _MIXERS:
        key *= mixer
        key ^= key >> 29
    return key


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
