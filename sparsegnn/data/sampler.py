"""Uniform neighbour sampling on CSR arrays. A batch costs time in proportion to itself, not to the graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy import uint64

RUN = 16  # rows this short are written as one block of fixed length, which spares a mispredicted branch


class Sample(NamedTuple):
    nodes: np.ndarray  # the seeds, then the nodes that each hop found
    source: np.ndarray  # [E], places in `nodes`
    target: np.ndarray  # [E], places in `nodes`, ascending
    edges: np.ndarray  # [E], the graph's own edge numbers
    nodes_per_hop: list[int]
    edges_per_hop: list[int]


class Sampler:
    """Row v of the CSR arrays lists the sources of v's edges. The caller has checked them and the seeds."""

    def __init__(self, indptr: np.ndarray, indices: np.ndarray, order: np.ndarray | None) -> None:
        self.indptr, self.indices, self.order = indptr, indices, order
        self.max_degree = int(np.diff(indptr).max(initial=0))
        # Zeroed work arrays, one pair per concurrent call. An interrupted call does not give its pair back.
        self.spare: list[tuple[np.ndarray, np.ndarray]] = []

    def sample(self, seeds: np.ndarray, fanouts: Sequence[int], replace: bool, key: int) -> Sample:
        try:
            places, taken = self.spare.pop()
        except IndexError:
            places, taken = np.zeros(len(self.indptr), np.uint32), np.zeros(self.max_degree, bool)
        nodes, nodes_per_hop, edges_per_hop = seeds.astype(np.int64), [len(seeds)], []
        places[nodes] = np.arange(1, len(nodes) + 1)  # a node's place in `nodes`, plus 1
        source = target = edges = np.empty(0, np.int64)
        state = np.array([key], uint64)
        for fanout in fanouts:
            known, done, repeat = len(nodes), len(edges), replace and fanout >= 0
            first = known - nodes_per_hop[-1]
            starts, degrees, counts = rows = np.empty((3, known - first), np.uint32)
            count = _count(self.indptr, nodes[first:], fanout, repeat, rows)
            source, target, edges = (_grown(array, count + RUN) for array in (source, target, edges))
            _choose(starts, degrees, counts, repeat, state, taken, first, edges[done:], target[done:])
            source, target, edges = source[:-RUN], target[:-RUN], edges[:-RUN]
            nodes = _grown(nodes, min(count, len(places)) + 1)
            nodes = nodes[
                : _number(self.indices, self.order, edges[done:], source[done:], places, nodes, known)
            ]
            nodes_per_hop.append(len(nodes) - known)
            edges_per_hop.append(count)
        places[nodes] = 0
        self.spare.append((places, taken))
        return Sample(nodes.copy(), source, target, edges, nodes_per_hop, edges_per_hop)


def _grown(array: np.ndarray, room: int) -> np.ndarray:
    grown = np.empty(len(array) + room, array.dtype)
    grown[: len(array)] = array
    return grown


def _compiled(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(nogil=True, cache=True)(function)
    except RuntimeError:  # no folder can be written
        return numba.njit(nogil=True)(function)


# The kernels index with unsigned integers, for which Numba emits no test for a negative index. They do
# not branch on random data, nor store to an address that waits on a cache miss, so their misses overlap.


@_compiled
def _count(indptr: np.ndarray, frontier: np.ndarray, fanout: int, repeat: bool, rows: np.ndarray) -> int:
    """Fill `rows` with each node's first position, degree and number of draws. Returns the total drawn."""
    total = 0
    for i in range(len(frontier)):
        start = indptr[uint64(frontier[i])]
        degree = indptr[uint64(frontier[i] + 1)] - start
        count = degree if fanout < 0 else fanout * (degree > 0) if repeat else min(degree, fanout)
        rows[0, i], rows[1, i], rows[2, i] = start, degree, count
        total += count
    return total


@numba.njit(inline="always")
def _draw(counter: uint64, limit: int) -> tuple[uint64, int]:
    """One step of SplitMix64, and its output scaled into [0, limit)."""
    counter += uint64(0x9E3779B97F4A7C15)
    bits = (counter ^ (counter >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> uint64(27))) * uint64(0x94D049BB133111EB)
    return counter, int(np.int64(bits >> uint64(11)) * 2.0**-53 * limit)


@_compiled
def _choose(
    starts: np.ndarray,
    degrees: np.ndarray,
    counts: np.ndarray,
    repeat: bool,
    state: np.ndarray,
    taken: np.ndarray,
    first: int,
    positions: np.ndarray,
    target: np.ndarray,
) -> None:
    """Draw `counts[i]` of the `degrees[i]` positions from `starts[i]`, for the target `first + i`."""
    counter, edge = state[0], 0
    for i in range(len(starts)):
        start, degree, count = starts[i] + 0, degrees[i] + 0, counts[i] + 0  # as int64
        for j in range(RUN):
            positions[uint64(edge + j)] = start + j
        for j in range(RUN):
            target[uint64(edge + j)] = first + i
        for j in range(RUN, count):
            positions[uint64(edge + j)], target[uint64(edge + j)] = start + j, first + i
        if repeat:
            for j in range(count):
                counter, pick = _draw(counter, degree)
                positions[uint64(edge + j)] = start + pick
        elif count < degree:  # Floyd's method: a uniform subset in `count` draws, however large the degree
            for j in range(count):
                top = degree - count + j
                counter, pick = _draw(counter, top + 1)
                again = taken[uint64(pick)]
                taken[uint64(top)] = again
                taken[uint64(pick)] = True
                positions[uint64(edge + j)] = start + pick + again * (top - pick)
            for j in range(count):
                taken[uint64(positions[uint64(edge + j)] - start)] = False
        edge += count
    state[0] = counter


@_compiled
def _number(
    indices: np.ndarray,
    order: np.ndarray | None,
    edges: np.ndarray,
    source: np.ndarray,
    places: np.ndarray,
    nodes: np.ndarray,
    count: int,
) -> int:
    """Turn the positions in `edges` into edge numbers, and append their new sources to `nodes[:count]`."""
    for edge in range(len(edges)):
        position = uint64(edges[edge])
        source[edge] = indices[position]
        if order is not None:
            edges[edge] = order[position]
    total = count
    for edge in range(len(edges)):
        node = source[edge]
        place = places[uint64(node)] + 0
        new = place == 0
        total += new
        place += new * total
        places[uint64(node)], source[edge] = place, node << 32 | place - 1
    for edge in range(len(edges)):
        nodes[uint64(count)], place = source[edge] >> 32, source[edge] & 0xFFFFFFFF
        source[edge] = place
        count += place == count
    return count
