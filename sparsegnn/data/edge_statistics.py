"""What each node's edges say about it, taken from the edges as listed: merging repeats would lose it."""

import numpy as np

EDGES_AT_ONCE = 2**22  # bounds the temporaries
WEIGHTED_COLUMNS = 6  # for each direction


def edge_statistics(
    source: np.ndarray, target: np.ndarray, weight: np.ndarray | None, nodes: int, directed: bool
) -> np.ndarray:
    """float32 [N, S]: each node's count of edges and their weights' sum, mean, deviation, least and largest.

    The count is column 0, and the only one without weights. A directed graph has these columns for the incoming
    edges, then for the outgoing ones. Self-loops do not count, and a node without edges has zeros.

    >>> edge_statistics(np.array([0, 0]), np.array([1, 1]), np.array([2.0, 6.0]), 2, False)[0].tolist()
    [2.0, 8.0, 4.0, 2.0, 2.0, 6.0]
    """
    sides = [[target], [source]] if directed else [[target, source]]
    linked = source != target
    columns = [column for ends in sides for column in _columns(ends, linked, weight, nodes)]
    largest = np.finfo(np.float32).max
    return np.stack(columns, 1).clip(-largest, largest).astype(np.float32)


def _columns(
    sides: list[np.ndarray], linked: np.ndarray, weight: np.ndarray | None, nodes: int
) -> list[np.ndarray]:
    count, total, squares = np.zeros((3, nodes))
    least = np.full(nodes, np.inf)
    largest = np.full(nodes, -np.inf)
    for ends in sides:
        for start in range(0, len(ends), EDGES_AT_ONCE):
            part = slice(start, start + EDGES_AT_ONCE)
            piece = ends[part][linked[part]]
            np.add.at(count, piece, 1.0)
            if weight is not None:
                values = weight[part][linked[part]].astype(np.float64)
                np.add.at(total, piece, values)
                np.add.at(squares, piece, values**2)
                np.minimum.at(least, piece, values)
                np.maximum.at(largest, piece, values)
    if weight is None:
        return [count]
    mean = total / count.clip(min=1)
    deviation = np.sqrt((squares / count.clip(min=1) - mean**2).clip(min=0))
    deviation[least >= largest] = 0  # exactly, whatever the rounding
    return [count, total, mean, deviation, np.where(count > 0, least, 0), np.where(count > 0, largest, 0)]


def listed_both_ways(statistics: np.ndarray) -> np.ndarray:
    """The `statistics` of an undirected graph that lists every pair in both directions, as if it did so once."""
    statistics[:, :2] /= 2  # the count, and the sum if there is one
    return statistics
