"""Uniform neighbour sampling. A batch costs time in proportion to itself, not to the graph.

The kernels do not branch on random data, nor store to an address that waits on a cache miss, so their misses
overlap.
"""

from collections.abc import Callable, Sequence
from typing import no_type_check

import numpy as np
import torch
from numba.extending import register_jitable
from numpy import uint64

from sparsegnn.kernels.cpu.runtime.abi import Int32s, Int64s, Integers, counters
from sparsegnn.kernels.cpu.runtime.kernel import kernel_factory
from sparsegnn.kernels.cpu.runtime.threads import Grid
from sparsegnn.kernels.cpu.simd.vector import (
    entry_at,
)
from sparsegnn.kernels.sampling import GAMMA, MULTIPLIERS, InEdges, Sample, Scratch

_RUN = 16  # rows this short are written as one block of fixed length, which spares a mispredicted branch


def sample_neighbors(
    graph: InEdges, seeds: np.ndarray, fanouts: Sequence[int], replace: bool, key: int, scratch: Scratch
) -> Sample:
    """See `Backend.sample_neighbors`. Arrays are NumPy's, which are cheaper to make and to slice."""
    as_tensor = torch.from_numpy
    indptr, indices = as_tensor(graph.indptr), as_tensor(graph.indices)
    order = None if graph.order is None else as_tensor(graph.order)
    places, taken = as_tensor(scratch.places), as_tensor(scratch.taken)
    state = as_tensor(np.array([key], uint64))
    total, total_address = counters(1)

    nodes = seeds.astype(np.int64)
    scratch.places[nodes] = np.arange(1, len(nodes) + 1)
    nodes_per_hop, edges_per_hop = [len(nodes)], []
    source = target = edges = np.empty(0, np.int64)
    for fanout in fanouts:
        known, done = len(nodes), len(edges)
        first = known - nodes_per_hop[-1]
        frontier = Grid(rows=known - first)
        repeat = replace and fanout >= 0
        rows = as_tensor(np.empty((frontier.rows, 3), np.uint32))
        _count().launch(
            frontier,
            indptr=indptr, frontier=as_tensor(nodes[first:]), fanout=fanout, repeat=repeat,
            rows=rows, total=total_address,
        )  # fmt: skip
        count = total[0]

        source, target, edges = (_grown(array, count + _RUN) for array in (source, target, edges))
        positions = as_tensor(edges[done:])
        _choose().launch(
            frontier,
            rows=rows, repeat=repeat, state=state, taken=taken, first_target=first,
            positions=positions, target=as_tensor(target[done:]),
        )  # fmt: skip

        nodes = _grown(nodes, min(count, len(scratch.places)) + 1)
        _number().launch(
            Grid(rows=count),
            indices=indices, order=order, edges=positions, source=as_tensor(source[done:]),
            places=places, nodes=as_tensor(nodes), known=known, total=total_address,
        )  # fmt: skip
        source, target, edges = source[:-_RUN], target[:-_RUN], edges[:-_RUN]
        nodes = nodes[: total[0]]
        nodes_per_hop.append(len(nodes) - known)
        edges_per_hop.append(count)
    scratch.places[nodes] = 0
    return Sample(nodes.copy(), source, target, edges, nodes_per_hop, edges_per_hop)


def _grown(array: np.ndarray, room: int) -> np.ndarray:
    grown = np.empty(len(array) + room, array.dtype)
    grown[: len(array)] = array
    return grown


@register_jitable(inline="always")
def _draw(counter: uint64, limit: int) -> tuple[uint64, int]:
    """One step of SplitMix64, and its output scaled into [0, limit)."""
    counter += uint64(GAMMA)
    bits = (counter ^ (counter >> uint64(30))) * uint64(MULTIPLIERS[0])
    bits = (bits ^ (bits >> uint64(27))) * uint64(MULTIPLIERS[1])
    return counter, int(np.int64(bits >> uint64(11)) * 2.0**-53 * limit)


# fmt: off
@kernel_factory
@no_type_check
def _count() -> Callable[..., None]:
    """Fill `rows` [*, 3] with each node's first position, degree and number of draws, and sum the last."""

    def kernel(
        block: int, first: int, last: int, indptr: Int32s, frontier: Int64s, fanout: int, repeat: int,
        rows: Integers, total: Int64s,
    ) -> None:
        drawn = 0
        for i in range(last):
            start = np.int64(indptr[frontier[i]])
            degree = indptr[frontier[i] + 1] - start
            if fanout < 0:
                count = degree
            elif repeat:
                count = fanout * (degree > 0)
            else:
                count = min(degree, fanout)
            rows[3 * i], rows[3 * i + 1], rows[3 * i + 2] = start, degree, count
            drawn += count
        total[0] = drawn

    return kernel


@kernel_factory
@no_type_check
def _choose() -> Callable[..., None]:
    """Draw the positions that each of `rows` asks for. Row i has the target `first_target + i`."""

    def kernel(
        block: int, first: int, last: int, rows: Integers, repeat: int, state: Integers, taken: Integers,
        first_target: int, positions: Int64s, target: Int64s,
    ) -> None:
        counter = state[0]
        edge = 0
        for i in range(last):
            start, degree, count = np.int64(rows[3 * i]), np.int64(rows[3 * i + 1]), np.int64(rows[3 * i + 2])
            for j in range(_RUN):
                positions[edge + j] = start + j
            for j in range(_RUN):
                target[edge + j] = first_target + i
            for j in range(_RUN, count):
                positions[edge + j] = start + j
                target[edge + j] = first_target + i
            if repeat:
                for j in range(count):
                    counter, pick = _draw(counter, degree)
                    positions[edge + j] = start + pick
            elif count < degree:  # Floyd's method: a uniform subset in `count` draws, however large the degree
                for j in range(count):
                    top = degree - count + j
                    counter, pick = _draw(counter, top + 1)
                    again = np.int64(taken[pick])
                    taken[top] = again
                    taken[pick] = 1
                    positions[edge + j] = start + pick + again * (top - pick)
                for j in range(count):
                    taken[positions[edge + j] - start] = 0
            edge += count
        state[0] = counter

    return kernel


@kernel_factory
@no_type_check
def _number() -> Callable[..., None]:
    """Turn the positions in `edges` into edge numbers, and append their new sources to `nodes[:known]`."""

    def kernel(
        block: int, first: int, last: int, indices: Int32s, order: Int32s | None, edges: Int64s, source: Int64s,
        places: Integers, nodes: Int64s, known: int, total: Int64s,
    ) -> None:
        for edge in range(last):
            position = edges[edge]
            source[edge] = indices[position]
            edges[edge] = entry_at(order, position)
        count = known
        for edge in range(last):
            node = source[edge]
            place = np.int64(places[node])
            is_new = place == 0
            count += is_new
            place += is_new * count
            places[node] = place
            source[edge] = (node << 32) | (place - 1)  # both, until the next loop parts them
        count = known
        for edge in range(last):
            place = source[edge] & 0xFFFFFFFF
            nodes[count] = source[edge] >> 32  # overwritten unless the node is new
            source[edge] = place
            count += place == count
        total[0] = count

    return kernel
