"""The two steps of neighbour sampling: what backends share, and versions in plain NumPy.

Edge k of a step, counted from 1, is drawn from the SplitMix64 output for the counter `key + k * GAMMA`. So no draw
depends on how rows are shared among threads. Without weights, all backends make the same draws.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

GAMMA = 0x9E3779B97F4A7C15
MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
MOST_EDGES = 2**31 - 2  # in one step


class InEdges(NamedTuple):
    """A checked graph as contiguous CSR arrays. Row v lists the sources of v's edges."""

    indptr: np.ndarray  # int32
    indices: np.ndarray  # int32
    order: np.ndarray | None  # int32, the edge at each position; None when position p holds edge p
    max_degree: int
    times: np.ndarray | None = None  # int64, at each position, ascending within a row
    weights: np.ndarray | None = None  # float64, at each position, positive and at most 1
    running: np.ndarray | None = None  # [E + 1], the sum of the weights before each position


class Draw(NamedTuple):
    """How to choose among a node's edges."""

    fanout: int  # or -1 for all
    replace: bool
    latest: bool  # whether to choose among the last `fanout` only
    key: int
    room: int = 0  # unwritten places before the edges, for those of earlier hops


class Drawn(NamedTuple):
    """Edges, in int64 arrays."""

    targets: np.ndarray  # ascending
    sources: np.ndarray
    edges: np.ndarray  # the graph's own numbers


@dataclass
class Scratch:
    """Work arrays for one batch at a time. Each batch counts on from the last, so that none has to clear them."""

    places: (
        np.ndarray
    )  # uint32, one for each node: `base` + 1 + its place in the batch, or else at most `base`
    base: int = 0
    taken: np.ndarray = field(
        default_factory=lambda: np.zeros(0, np.uint8)
    )  # zeros, which a backend may grow

    def place_seeds(self, seeds: np.ndarray) -> None:
        """Begin a batch."""
        if self.base + len(seeds) + len(self.places) >= 2**32:
            self.places[:], self.base = 0, 0
        self.places[seeds] = np.arange(self.base + 1, self.base + 1 + len(seeds))


def check_count(edges: int) -> None:
    """Refuse a step that would draw more edges than a graph may have."""
    if edges > MOST_EDGES:
        raise ValueError(f"one hop would sample {edges:,} edges; lower num_neighbors or batch_size")


def sample_edges(
    graph: InEdges, frontier: np.ndarray, first: int, limits: np.ndarray | None, draw: Draw
) -> Drawn:
    """See `Backend.sample_edges`."""
    starts, stops = (graph.indptr[frontier + step].astype(np.int64) for step in (0, 1))
    if graph.times is not None and limits is not None:
        stops = _stops_in_time(graph.times, starts, stops, limits)
        starts = np.maximum(starts, stops - draw.fanout) if draw.latest and draw.fanout >= 0 else starts
    degrees = stops - starts
    if draw.fanout < 0:
        counts, is_random = degrees, np.zeros(len(degrees), bool)
    elif draw.replace:
        counts, is_random = draw.fanout * (degrees > 0), degrees > 0
    else:
        counts, is_random = np.minimum(degrees, draw.fanout), degrees > draw.fanout
    check_count(int(counts.sum()))
    rows = np.repeat(np.arange(len(degrees)), counts)
    picks = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    slots = np.flatnonzero(is_random[rows])
    if len(slots):
        uniform, sizes = _uniform(draw.key, slots).reshape(-1, draw.fanout), degrees[is_random]
        if graph.weights is not None:
            chosen = _weighted(graph.weights, starts[is_random], sizes, draw)
        else:
            chosen = (uniform * sizes[:, None]).astype(np.int64) if draw.replace else _subsets(uniform, sizes)
        picks[slots] = chosen.ravel()
    positions = starts[rows] + picks
    edges = positions if graph.order is None else graph.order[positions].astype(np.int64)
    return Drawn(*np.pad([first + rows, graph.indices[positions], edges], ((0, 0), (draw.room, 0))))


def _stops_in_time(times: np.ndarray, low: np.ndarray, high: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """A binary search in every row at once, for the first position that is later than its limit."""
    while (is_open := low < high).any():
        middle = (low + high) >> 1
        in_time = times[np.where(is_open, middle, 0)] <= limits
        low, high = np.where(is_open & in_time, middle + 1, low), np.where(is_open & ~in_time, middle, high)
    return low


def _subsets(uniform: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Floyd's method on every row at once: distinct numbers below the row's limit, one for each draw."""
    subsets = np.empty(uniform.shape, np.int64)
    size = uniform.shape[1]
    for step in range(size):
        top = limits - size + step
        pick = (uniform[:, step] * (top + 1)).astype(np.int64)
        subsets[:, step] = np.where((subsets[:, :step] == pick[:, None]).any(1), top, pick)
    return subsets


def _weighted(weights: np.ndarray, starts: np.ndarray, sizes: np.ndarray, draw: Draw) -> np.ndarray:
    choice = np.random.default_rng(draw.key).choice
    rows = (weights[start : start + size] for start, size in zip(starts, sizes, strict=True))
    return np.stack([choice(len(row), draw.fanout, draw.replace, row / row.sum()) for row in rows])


def _uniform(key: int, slots: np.ndarray) -> np.ndarray:
    bits = np.uint64(key) + (slots.astype(np.uint64) + 1) * np.uint64(GAMMA)
    bits = (bits ^ (bits >> 30)) * np.uint64(MULTIPLIERS[0])
    bits = (bits ^ (bits >> 27)) * np.uint64(MULTIPLIERS[1])
    return (bits >> 11) * 2.0**-53


def number_nodes(known: list[np.ndarray], found: np.ndarray) -> np.ndarray:
    """See `Backend.number_nodes`."""
    old = np.concatenate(known)
    keys, first_seen, inverse = np.unique(
        np.concatenate([old, found]), return_index=True, return_inverse=True
    )
    new = np.flatnonzero(first_seen >= len(old))
    new = new[first_seen[new].argsort()]
    places = np.empty(len(keys), np.int64)
    places[inverse[: len(old)]], places[new] = np.arange(len(old)), len(old) + np.arange(len(new))
    found[:] = places[inverse[len(old) :]]
    return keys[new]
