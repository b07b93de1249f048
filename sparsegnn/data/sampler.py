"""Uniform neighbour sampling on CSR arrays. Time and memory follow the batch, not the graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np

GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Sample(NamedTuple):
    nodes: np.ndarray  # the seeds, then the nodes that each hop found
    source: np.ndarray  # [E], positions in `nodes`
    target: np.ndarray  # [E], positions in `nodes`, ascending
    positions: np.ndarray  # [E], positions in the CSR arrays
    nodes_per_hop: list[int]
    edges_per_hop: list[int]


def sample(
    indptr: np.ndarray,
    indices: np.ndarray,
    seeds: np.ndarray,
    fanouts: Sequence[int],
    replace: bool,
    key: int,
) -> Sample:
    """Row v of the CSR arrays lists the sources of v's edges. The caller has checked them and the seeds."""
    nodes, empty = seeds.astype(np.int64), np.empty(0, np.int64)
    hops, nodes_per_hop = [(empty, empty, empty)], [len(seeds)]
    state = np.array([key], np.uint64)
    for fanout in fanouts:
        first = len(nodes) - nodes_per_hop[-1]
        starts = indptr[nodes[first:]].astype(np.int64)
        degrees = indptr[nodes[first:] + 1] - starts
        repeat = replace and fanout >= 0
        counts = degrees if fanout < 0 else (degrees > 0) * fanout if repeat else np.minimum(degrees, fanout)
        positions, target, source = (np.empty(counts.sum(), np.int64) for _ in range(3))
        taken = np.zeros(degrees.max(initial=0), bool)
        _choose(starts, degrees, counts, repeat, state, taken, first, positions, target)

        known, room = len(nodes), len(nodes) + min(len(source), len(indptr))
        nodes = np.concatenate([nodes, np.empty(room - known + 1, np.int64)])
        slots = np.zeros(1 << (2 * room).bit_length(), np.int64)
        nodes = nodes[: _number(indices[positions], nodes, known, slots, len(slots) >= len(indptr), source)]
        hops.append((source, target, positions))
        nodes_per_hop.append(len(nodes) - known)
    source, target, positions = map(np.concatenate, zip(*hops, strict=True))
    return Sample(nodes.copy(), source, target, positions, nodes_per_hop, [len(hop[0]) for hop in hops[1:]])


def _compiled(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(nogil=True, cache=True)(function)
    except RuntimeError:  # no folder can be written
        return numba.njit(nogil=True)(function)


@numba.njit(inline="always")
def _below(bits: np.uint64, limit: int) -> int:
    """SplitMix64's output for the counter `bits`, scaled into [0, limit)."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return int(np.int64(bits >> np.uint64(11)) * 2.0**-53 * limit)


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
    bits, edge = state[0], 0
    for i in range(len(starts)):
        start, degree, count = starts[i], degrees[i], counts[i]
        if repeat:
            for j in range(count):
                bits += GOLDEN
                positions[edge + j] = start + _below(bits, degree)
        elif count == degree:
            for j in range(count):
                positions[edge + j] = start + j
        else:  # Floyd's method: a uniform subset in `count` draws, however large the degree
            for j in range(count):
                bits += GOLDEN
                top = degree - count + j
                pick = _below(bits, top + 1)
                pick = top if taken[pick] else pick
                taken[pick] = True
                positions[edge + j] = start + pick
            for j in range(count):
                taken[positions[edge + j] - start] = False
        for j in range(count):
            target[edge + j] = first + i
        edge += count
    state[0] = bits


@numba.njit(inline="always")
def _slot(slots: np.ndarray, node: int, direct: bool) -> int:
    """Where `node` is or belongs. A slot holds `node << 32 | place + 1`, or 0."""
    if direct:
        return node
    slot = np.int64((np.uint64(node) * GOLDEN) >> np.uint64(31)) & (len(slots) - 1)
    while (slots[slot] != 0) & (slots[slot] >> 32 != node):
        slot = (slot + 1) & (len(slots) - 1)
    return int(slot)


@_compiled
def _number(
    found: np.ndarray, nodes: np.ndarray, count: int, slots: np.ndarray, direct: bool, places: np.ndarray
) -> int:
    """Append the new nodes of `found` to `nodes[:count]`, give each one's place, and return the new count."""
    for place in range(count - 1, -1, -1):  # backwards, so that a repeated seed keeps its first place
        slots[_slot(slots, nodes[place], direct)] = nodes[place] << 32 | place + 1
    for edge in range(len(found)):
        node = found[edge] + 0  # widened to 64 bits
        slot = _slot(slots, node, direct)
        new = slots[slot] == 0  # unpredictable, so there is no branch on it
        entry = slots[slot] | new * (node << 32 | count + 1)
        slots[slot], nodes[count], places[edge] = entry, node, (entry & 0xFFFFFFFF) - 1
        count += new
    return count
