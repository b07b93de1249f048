"""Growing a batch from its seeds, hop by hop. A homogeneous graph is one relation on one type of node."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from sparsegnn.kernels import Draw, Drawn, InEdges, Scratch, backend_for

_CPU = torch.device("cpu")
_NONE = np.empty(0, np.int64)
_NO_EDGES = Drawn(_NONE, _NONE, _NONE)
_TREE_SHIFT = 32  # in a disjoint batch, a node's key is its seed's number above its own


class Relation(NamedTuple):
    """Edges from one type of node to another."""

    source: Hashable
    target: Hashable
    graph: InEdges


class Sample(NamedTuple):
    """A sampled subgraph, by type of node and by relation. Edges count their nodes' places in the batch."""

    nodes: dict[Hashable, np.ndarray]  # the seeds, then the nodes that each hop found
    trees: dict[Hashable, np.ndarray] | None  # each node's seed, in a disjoint batch
    edges: dict[Hashable, Drawn]
    nodes_per_hop: dict[Hashable, list[int]]
    edges_per_hop: dict[Hashable, list[int]]


class Options(NamedTuple):
    """How to sample."""

    fanouts: Mapping[Hashable, Sequence[int]]  # for each relation and hop
    replace: bool
    latest: bool
    disjoint: bool  # which times need
    induced: bool  # whether the edges are all those between the sampled nodes


class Sampler:
    """The caller has checked the graph and the seeds. A batch costs time in proportion to itself."""

    def __init__(self, sizes: Mapping[Hashable, int], relations: Mapping[Hashable, Relation]) -> None:
        self.sizes, self.relations = sizes, relations
        # One for each concurrent call. An interrupted call does not give its own back.
        self._spare: list[dict[Hashable, Scratch]] = []

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_spare": []}

    def sample(
        self, seeds: Mapping[Hashable, np.ndarray], times: np.ndarray | None, options: Options, key: int
    ) -> Sample:
        """`times` are those of all seeds in order. The draws depend on `key` alone."""
        try:
            scratch = self._spare.pop()
        except IndexError:
            scratch = {kind: Scratch(np.zeros(size, np.uint32)) for kind, size in self.sizes.items()}
        growth = _Growth(scratch, seeds, times, options.disjoint)
        edges = dict.fromkeys(self.relations, _NO_EDGES)
        counts: dict[Hashable, list[int]] = {name: [] for name in self.relations}
        for hop in range(max(map(len, options.fanouts.values()), default=0)):
            for name, relation in self.relations.items():
                # An odd multiplier scatters the steps' counters, so that their draws do not overlap.
                key, before = (key * 0x2545F4914F6CDD1D + 1) % 2**63, len(edges[name].edges)
                draw = Draw(options.fanouts[name][hop], options.replace, options.latest, key, before)
                edges[name] = growth.extend(relation, draw, edges[name])
                counts[name].append(len(edges[name].edges) - before)
            growth.end_hop()
        if options.induced:
            edges = {name: growth.edges_within(relation) for name, relation in self.relations.items()}
        nodes, trees = growth.finish()
        hops = {kind: [len(keys) for keys in parts] for kind, parts in growth.hops.items()}
        sample = Sample(nodes, trees, edges, hops, counts)
        self._spare.append(scratch)
        return sample


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(parts) if parts else _NONE


class _Growth:
    """The nodes of one batch so far, as keys."""

    def __init__(
        self,
        scratch: dict[Hashable, Scratch],
        seeds: Mapping[Hashable, np.ndarray],
        times: np.ndarray | None,
        disjoint: bool,
    ) -> None:
        self.backend, self.scratch, self.times, self.disjoint = backend_for(_CPU), scratch, times, disjoint
        self.frontier = dict.fromkeys(scratch, _NONE)
        trees = 0
        for kind, nodes in seeds.items():
            if disjoint:
                self.frontier[kind] = nodes + (np.arange(trees, trees + len(nodes)) << _TREE_SHIFT)
                trees += len(nodes)
            else:
                self.frontier[kind] = np.ascontiguousarray(nodes)
        for kind, nodes in () if disjoint else self.frontier.items():
            scratch[kind].place_seeds(nodes)
        self.hops = {kind: [keys] for kind, keys in self.frontier.items()}
        self.found: dict[Hashable, list[np.ndarray]] = {kind: [] for kind in scratch}  # in this hop

    def extend(self, relation: Relation, draw: Draw, earlier: Drawn) -> Drawn:
        """The `earlier` edges, then some into the last hop's nodes, whose sources are taken in."""
        frontier, source = self.frontier[relation.target], relation.source
        if not (len(frontier) and draw.fanout):
            return earlier
        first = sum(map(len, self.hops[relation.target])) - len(frontier)
        drawn = self._edges_into(relation, frontier, first, draw)
        scratch = None if self.disjoint else self.scratch[source]
        new = self.backend.number_nodes(
            self.hops[source] + self.found[source], drawn.sources[draw.room :], scratch
        )
        self.found[source].append(new)
        for whole, part in zip(drawn, earlier, strict=True) if draw.room else ():
            whole[: draw.room] = part
        return drawn

    def _edges_into(self, relation: Relation, keys: np.ndarray, first: int, draw: Draw) -> Drawn:
        """With keys for sources."""
        scratch = self.scratch[relation.source]
        if not self.disjoint:
            return self.backend.sample_edges(relation.graph, keys, first, None, draw, scratch)
        trees = keys >> _TREE_SHIFT
        limits, roots = None if self.times is None else self.times[trees], trees << _TREE_SHIFT
        drawn = self.backend.sample_edges(relation.graph, keys - roots, first, limits, draw, scratch)
        drawn.sources[draw.room :] += roots[drawn.targets[draw.room :] - first]
        return drawn

    def end_hop(self) -> None:
        for kind, parts in self.found.items():
            self.frontier[kind] = parts[0] if len(parts) == 1 else _joined(parts)
            self.hops[kind].append(self.frontier[kind])
            parts.clear()

    def edges_within(self, relation: Relation) -> Drawn:
        """All edges, up to their seed's time, between nodes of the batch."""
        drawn = self._edges_into(relation, _joined(self.hops[relation.target]), 0, Draw(-1, False, False, 0))
        known = self.hops[relation.source]
        self.backend.number_nodes(known, drawn.sources, None)
        inside = np.flatnonzero(drawn.sources < sum(map(len, known)))
        return Drawn(*(part[inside] for part in drawn))

    def finish(self) -> tuple[dict[Hashable, np.ndarray], dict[Hashable, np.ndarray] | None]:
        """The nodes and, if the batch is disjoint, their seeds."""
        nodes, trees = {kind: _joined(parts) for kind, parts in self.hops.items()}, None
        if self.disjoint:
            trees = {kind: keys >> _TREE_SHIFT for kind, keys in nodes.items()}
            nodes = {kind: keys & ((1 << _TREE_SHIFT) - 1) for kind, keys in nodes.items()}
        else:
            for kind, keys in nodes.items():
                self.scratch[kind].base += len(keys)
        return nodes, trees
