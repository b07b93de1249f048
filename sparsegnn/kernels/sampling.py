"""Uniform neighbour sampling: what backends share, and a version in plain NumPy that makes the same draws.

Draw number k of a call, counted from 1, is the SplitMix64 output for the counter `key + k * GAMMA`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

GAMMA = 0x9E3779B97F4A7C15
MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


class InEdges(NamedTuple):
    """A checked graph as contiguous int32 CSR arrays. Row v lists the sources of v's edges."""

    indptr: np.ndarray
    indices: np.ndarray
    order: np.ndarray | None  # the edge at each position; None when position p holds edge p


class Scratch(NamedTuple):
    """Work arrays for one call at a time. They are zero before it and after it."""

    places: np.ndarray  # uint32, one for each node: its place in `Sample.nodes`, plus 1
    taken: np.ndarray  # uint8, as long as the largest degree


class Sample(NamedTuple):
    """A sampled subgraph, in int64 arrays."""

    nodes: np.ndarray  # the seeds, then the nodes that each hop found
    source: np.ndarray  # [E], places in `nodes`
    target: np.ndarray  # [E], places in `nodes`, ascending
    edges: np.ndarray  # [E], the graph's own edge numbers
    nodes_per_hop: list[int]
    edges_per_hop: list[int]


def sample_neighbors(
    graph: InEdges, seeds: np.ndarray, fanouts: Sequence[int], replace: bool, key: int, scratch: Scratch
) -> Sample:
    """See `Backend.sample_neighbors`."""
    places = scratch.places
    nodes = seeds.astype(np.int64)
    places[nodes] = np.arange(1, len(nodes) + 1)
    nodes_per_hop, edges_per_hop = [len(nodes)], []
    target = positions = np.empty(0, np.int64)
    for fanout in fanouts:
        first = len(nodes) - nodes_per_hop[-1]
        starts = graph.indptr[nodes[first:]].astype(np.int64)
        degrees = graph.indptr[nodes[first:] + 1] - starts
        rows, picks, key = _choose(degrees, fanout, replace, key)
        chosen = starts[rows] + picks
        target = np.concatenate([target, first + rows])
        positions = np.concatenate([positions, chosen])

        found = graph.indices[chosen]
        new, first_seen = np.unique(found[places[found] == 0], return_index=True)
        new = new[first_seen.argsort()]
        places[new] = np.arange(len(new)) + len(nodes) + 1
        nodes = np.concatenate([nodes, new])
        nodes_per_hop.append(len(new))
        edges_per_hop.append(len(chosen))
    source = places[graph.indices[positions]].astype(np.int64) - 1
    places[nodes] = 0
    edges = positions if graph.order is None else graph.order[positions].astype(np.int64)
    return Sample(nodes, source, target, edges, nodes_per_hop, edges_per_hop)


def _choose(degrees: np.ndarray, fanout: int, replace: bool, key: int) -> tuple[np.ndarray, np.ndarray, int]:
    """The row of each chosen edge, its place in that row, and the key for the draws that follow."""
    if fanout < 0:
        counts, is_random = degrees, np.zeros(len(degrees), bool)
    elif replace:
        counts, is_random = fanout * (degrees > 0), degrees > 0
    else:
        counts, is_random = np.minimum(degrees, fanout), degrees > fanout
    rows = np.repeat(np.arange(len(degrees)), counts)
    picks = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    if not is_random.any():
        return rows, picks, key
    limits = degrees[is_random]
    uniform = _uniform(key, len(limits) * fanout).reshape(len(limits), fanout)
    drawn = (uniform * limits[:, None]).astype(np.int64) if replace else _subsets(uniform, limits)
    picks[is_random[rows]] = drawn.ravel()
    return rows, picks, (key + uniform.size * GAMMA) % 2**64


def _subsets(uniform: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Floyd's method on every row at once: distinct numbers below the row's limit, one for each draw."""
    subsets = np.empty(uniform.shape, np.int64)
    size = uniform.shape[1]
    for step in range(size):
        top = limits - size + step
        pick = (uniform[:, step] * (top + 1)).astype(np.int64)
        subsets[:, step] = np.where((subsets[:, :step] == pick[:, None]).any(1), top, pick)
    return subsets


def _uniform(key: int, count: int) -> np.ndarray:
    bits = np.uint64(key) + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(GAMMA)
    bits = (bits ^ (bits >> 30)) * np.uint64(MULTIPLIERS[0])
    bits = (bits ^ (bits >> 27)) * np.uint64(MULTIPLIERS[1])
    return (bits >> 11) * 2.0**-53
