"""Neighbour sampling. A batch costs time in proportion to itself, not to the graph.

The kernels avoid branches on random data, and stores to an address that waits on a cache miss, so that their
misses overlap. Arrays are NumPy's, which are cheaper than tensors to make and to slice.
"""

from collections.abc import Callable
from typing import Any, no_type_check

import numpy as np
import torch
from numba.extending import register_jitable
from numpy import uint64

from sparsegnn.kernels.cpu.runtime.abi import Floats, Int32s, Int64s, Integers, address_of, counters
from sparsegnn.kernels.cpu.runtime.kernel import kernel_factory
from sparsegnn.kernels.cpu.runtime.threads import Grid
from sparsegnn.kernels.cpu.simd.vector import entry_at
from sparsegnn.kernels.cpu.templates.search import first_above
from sparsegnn.kernels.sampling import GAMMA, MULTIPLIERS, Draw, Drawn, InEdges, Scratch, check_count

_RUN = 16  # rows this short are written as one block of fixed length, which spares a mispredicted branch
_CHUNK = 1024  # edges, which stay in the first-level cache between two loops
_EDGE_WORK = 128  # an edge's cache misses, in numbers that a streaming kernel would move meanwhile
_ATTEMPTS = 4  # at a weighted draw that is no repeat, before the row is scanned instead


def sample_edges(
    graph: InEdges, frontier: np.ndarray, first: int, limits: np.ndarray | None, draw: Draw, scratch: Scratch
) -> Drawn:
    """See `Backend.sample_edges`."""
    size, repeat = len(frontier), draw.replace and draw.fanout >= 0
    blocks = min(4 * torch.get_num_threads(), size // 64 + 1)
    rows, (totals, totals_address) = np.empty((size, 3), np.int32), counters(blocks)
    _count().launch(
        Grid(size, blocks, size * _EDGE_WORK), indptr=address_of(graph.indptr), frontier=address_of(frontier),
        times=None if limits is None else address_of(graph.times), limits=address_of(limits),
        fanout=draw.fanout, repeat=repeat, latest=draw.latest, rows=address_of(rows), totals=totals_address,
    )  # fmt: skip
    count = sum(totals)
    check_count(count)
    if len(scratch.taken) < blocks * graph.max_degree:
        scratch.taken = np.zeros(blocks * graph.max_degree, np.uint8)
    whole = Drawn(*[np.empty(draw.room + count, np.int64) for _ in Drawn._fields])
    drawn = Drawn(*[numbers[draw.room :] for numbers in whole])
    if count:
        _choose().launch(
            Grid(size, blocks, count * _EDGE_WORK), rows=address_of(rows), totals=totals_address,
            repeat=repeat, key=draw.key,
            weights=address_of(graph.weights), running=address_of(graph.running),
            taken=address_of(scratch.taken), max_degree=graph.max_degree,
            indices=address_of(graph.indices), order=address_of(graph.order), first_target=first,
            targets=address_of(drawn.targets), sources=address_of(drawn.sources), edges=address_of(drawn.edges),
        )  # fmt: skip
    return whole


def number_nodes(known: list[np.ndarray], found: np.ndarray, scratch: Scratch | None) -> np.ndarray:
    """See `Backend.number_nodes`."""
    count, (total, total_address) = sum(map(len, known)), counters(1)
    new, keys, old, shift = np.empty(len(found) + 1, np.int64), None, None, 0
    if scratch is None:  # a hash table that is at most two thirds full
        bits = ((count + len(found)) * 3 // 2).bit_length()
        keys, old, shift = np.full(1 << bits, -1), np.concatenate(known), 64 - bits
        scratch = Scratch(np.zeros(1 << bits, np.uint32))
    _number().launch(
        Grid(len(found)), found=address_of(found), known=count, old=address_of(old), keys=address_of(keys),
        shift=shift, places=address_of(scratch.places), base=scratch.base, new=address_of(new), total=total_address,
    )  # fmt: skip
    return new[: total[0]]


@register_jitable(inline="always")
def _random_bits(counter: uint64) -> uint64:
    bits = (counter ^ (counter >> uint64(30))) * uint64(MULTIPLIERS[0])
    return (bits ^ (bits >> uint64(27))) * uint64(MULTIPLIERS[1])


@register_jitable(inline="always")
def _uniform(counter: uint64) -> float:
    return np.int64(_random_bits(counter) >> uint64(11)) * 2.0**-53


@register_jitable
@no_type_check
def _by_weight(
    weights: Any, running: Any, start: int, degree: int, taken: Any, marks: int, counter: uint64
) -> int:
    """A place in the row that is not `taken`, with a chance in proportion to its weight."""
    stream, low, span = _random_bits(counter), running[start], running[start + degree] - running[start]
    # The running sums cannot tell weights apart that are tiny beside those of later edges.
    for _ in range(_ATTEMPTS if span > 1e-3 else 0):
        stream += uint64(GAMMA)
        pick = first_above(running, start + 1, start + degree, low + _uniform(stream) * span) - start - 1
        if not taken[marks + pick]:
            return pick
    rest = 0.0
    for place in range(degree):
        rest += 0.0 if taken[marks + place] else weights[start + place]
    rest *= _uniform(stream + uint64(GAMMA))
    pick = 0
    for place in range(degree):
        if not taken[marks + place]:
            pick, rest = place, rest - weights[start + place]
            if rest < 0:
                break
    return pick


# fmt: off
@kernel_factory
@no_type_check
def _count() -> Callable[..., None]:
    """Fill `rows` [*, 3] with each node's first position, degree and number of draws, and sum the last by block."""

    def kernel(
        block: int, first: int, last: int, indptr: Int32s, frontier: Int64s, times: Int64s | None,
        limits: Int64s | None, fanout: int, repeat: int, latest: int, rows: Int32s, totals: Int64s,
    ) -> None:
        drawn = 0
        for i in range(first, last):
            start, stop = np.int64(indptr[frontier[i]]), np.int64(indptr[frontier[i] + 1])
            if times is not None:
                stop = first_above(times, start, stop, limits[i])
                if latest and fanout >= 0:
                    start = max(start, stop - fanout)
            degree = stop - start
            if fanout < 0:
                count = degree
            elif repeat:
                count = fanout * (degree > 0)
            else:
                count = min(degree, fanout)
            rows[3 * i], rows[3 * i + 1], rows[3 * i + 2] = start, degree, count
            drawn += count
        totals[block] = drawn

    return kernel


@kernel_factory
@no_type_check
def _choose() -> Callable[..., None]:
    """Draw the edges that each of `rows` asks for, after those of the earlier blocks."""

    def kernel(
        block: int, first: int, last: int, rows: Int32s, totals: Int64s, repeat: int, key: int,
        weights: Floats | None, running: Floats | None, taken: Integers, max_degree: int,
        indices: Int32s, order: Int32s | None, first_target: int, targets: Int64s, sources: Int64s, edges: Int64s,
    ) -> None:
        begin, marks = 0, block * max_degree
        for earlier in range(block):
            begin += totals[earlier]
        edge, end = begin, begin + totals[block]
        for i in range(first, last):
            start, degree, count = np.int64(rows[3 * i]), np.int64(rows[3 * i + 1]), np.int64(rows[3 * i + 2])
            written = _RUN if edge + _RUN <= end else 0
            if written:
                for j in range(_RUN):
                    edges[edge + j] = start + j
                for j in range(_RUN):
                    targets[edge + j] = first_target + i
            for j in range(written, count):
                edges[edge + j], targets[edge + j] = start + j, first_target + i
            if repeat or count < degree:
                counter = uint64(key) + uint64(edge) * uint64(GAMMA)
                for j in range(count):
                    counter += uint64(GAMMA)
                    if weights is not None:
                        pick = _by_weight(weights, running, start, degree, taken, marks, counter)
                        taken[marks + pick] = 1 - repeat
                    elif repeat:
                        pick = int(_uniform(counter) * degree)
                    else:  # Floyd's method: a uniform subset in `count` draws, however large the degree
                        top = degree - count + j
                        pick = int(_uniform(counter) * (top + 1))
                        again = np.int64(taken[marks + pick])
                        taken[marks + top] = again
                        taken[marks + pick] = 1
                        pick += again * (top - pick)
                    edges[edge + j] = start + pick
                for j in range(count):
                    taken[marks + edges[edge + j] - start] = 0
            edge += count
        for edge in range(begin, end):
            position = edges[edge]
            sources[edge] = indices[position]
            edges[edge] = entry_at(order, position)

    return kernel


@register_jitable
@no_type_check
def _slot_of(keys: Any, shift: int, node: int) -> int:
    """Its place in a hash table with linear probing, which it takes if it is new."""
    slot = np.int64((uint64(node) * uint64(GAMMA)) >> uint64(shift))
    while (keys[slot] != node) & (keys[slot] >= 0):
        slot = (slot + 1) & ((1 << (64 - shift)) - 1)
    keys[slot] = node
    return slot


@kernel_factory
@no_type_check
def _number() -> Callable[..., None]:
    """`places` has an item for each node or, with `keys`, for each slot of that hash table."""

    def kernel(
        block: int, first: int, last: int, found: Int64s, known: int, old: Int64s | None, keys: Int64s | None,
        shift: int, places: Integers, base: int, new: Int64s, total: Int64s,
    ) -> None:
        if keys is not None:
            for place in range(known):
                places[_slot_of(keys, shift, old[place])] = place + 1
        count = known
        for begin in range(0, last, _CHUNK):
            end, listed = min(begin + _CHUNK, last), count
            for edge in range(begin, end):
                slot = found[edge]
                if keys is not None:
                    slot = _slot_of(keys, shift, slot)
                place = max(np.int64(places[slot]) - base, 0)
                is_new = place == 0
                count += is_new
                place += is_new * count
                places[slot] = base + place
                found[edge] = (slot << 32) | (place - 1)  # both, until the next loop parts them
            for edge in range(begin, end):
                slot, place = np.int64(uint64(found[edge]) >> uint64(32)), found[edge] & 0xFFFFFFFF
                if keys is not None:
                    slot = keys[slot]
                new[listed - known] = slot  # overwritten unless the node is new
                found[edge] = place
                listed += place == listed
        total[0] = count - known

    return kernel
