"""A sampler for PyG's `NodeLoader` and `LinkLoader` that needs no compiled extension."""

import operator
from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, from_numpy
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import (
    BaseSampler,
    EdgeSamplerInput,
    HeteroSamplerOutput,
    NegativeSampling,
    NodeSamplerInput,
    NumNeighbors,
    SamplerOutput,
    neighbor_sampler,
)
from torch_geometric.sampler.base import SubgraphType

from sparsegnn.data.in_edges import Clock, checked_weights, edge_index_of, in_edges
from sparsegnn.data.negatives import BatchNegatives, Candidates
from sparsegnn.data.neighbourhoods import Options, Relation, Sample, Sampler

Output: TypeAlias = SamplerOutput | HeteroSamplerOutput


def check_graph(data: object) -> None:
    """Refuse what is neither a `Data` nor a `HeteroData`."""
    if isinstance(data, tuple):
        raise NotImplementedError(
            "sparsegnn's loaders take no feature and graph stores; pass a Data or HeteroData"
        )
    if not isinstance(data, (Data, HeteroData)):
        raise TypeError(f"data must be a Data or a HeteroData, got {type(data).__name__}")


def check_nodes(name: str, nodes: Tensor, size: int) -> None:
    """Require integers that number nodes of a type with that `size`."""
    if nodes.numel() and (nodes.is_floating_point() or nodes.is_complex() or nodes.dtype is torch.bool):
        raise ValueError(f"{name} must hold integers, got {nodes.dtype}")
    numbers = nodes.cpu().numpy()
    for node in (numbers.min(), numbers.max()) if numbers.size else ():
        if not 0 <= node < size:
            raise IndexError(f"{name} has the node {node}, outside the range [0, {size})")


class NeighborSampler(BaseSampler):
    """Its arguments are those of `NeighborLoader`. In a homogeneous graph, None is the one type and relation."""

    def __init__(
        self,
        data: Data | HeteroData,
        num_neighbors: Any,
        replace: bool,
        subgraph_type: SubgraphType | str,
        disjoint: bool,
        temporal_strategy: str,
        time_attr: str | None,
        weight_attr: str | None,
        generator: torch.Generator | None,
    ) -> None:
        if temporal_strategy not in ("uniform", "last"):
            raise ValueError(f"temporal_strategy must be 'uniform' or 'last', got {temporal_strategy!r}")
        self.is_hetero, self.is_temporal = isinstance(data, HeteroData), time_attr is not None
        self.replace, self.temporal_strategy, self.generator = bool(replace), temporal_strategy, generator
        self.subgraph_type, self.disjoint = SubgraphType(subgraph_type), disjoint or self.is_temporal
        nodes = dict(data.node_items()) if self.is_hetero else {None: data.stores[0]}
        edges = dict(data.edge_items()) if self.is_hetero else {None: data.stores[0]}
        if not any("edge_index" in store or "adj_t" in store for store in edges.values()):
            raise ValueError("data has neither an edge_index nor an adj_t")
        self.sizes = {kind: _size(kind, store) for kind, store in nodes.items()}
        self._sorts_edges = any("adj_t" in store for store in edges.values())

        node_times, edge_times = _times(time_attr, nodes, edges)
        # Where the times could be either's, PyG takes them for the nodes'.
        self._is_ambiguous = (
            None in node_times and "node" not in f"{time_attr}" and data.num_edges == data.num_nodes
        )
        floats = (torch.as_tensor(times).is_floating_point() for times in (node_times | edge_times).values())
        self.clock = Clock(any(floats))
        self.node_times = {
            kind: self.clock.ticks(_label(time_attr, kind), times, self.sizes[kind])
            for kind, times in node_times.items()
        }
        if weight_attr is not None and not any(weight_attr in store for store in edges.values()):
            raise ValueError(f"weight_attr is {weight_attr!r}, but no edges have that attribute")
        relations = {
            name: self._relation(name, store, time_attr if name in edge_times else None, weight_attr)
            for name, store in edges.items()
        }
        self._sampler = Sampler(self.sizes, relations)
        self._candidates: tuple[object, dict[Hashable, Candidates]] | None = None
        self.num_neighbors = num_neighbors

    def _relation(self, name: Any, store: Any, time_attr: str | None, weight_attr: str | None) -> Relation:
        source, _, target = name or (None,) * 3
        edge_index, shape = edge_index_of(store), (self.size_of(target), self.size_of(source))
        if edge_index.dim() != 2 or len(edge_index) != 2:
            raise ValueError(
                f"{_label('edge_index', name)} must have shape [2, E], got {list(edge_index.shape)}"
            )
        if self.is_hetero or self.is_temporal:  # else `in_edges` says as much
            check_nodes(_label("edge_index[0]", name), edge_index[0], shape[1])
            check_nodes(_label("edge_index[1]", name), edge_index[1], shape[0])
        times = weights = None
        if time_attr is not None:
            times = self.clock.ticks(_label(time_attr, name), store[time_attr], edge_index.shape[1])
        elif source in self.node_times:
            times = self.node_times[source][edge_index[0].numpy()]
        if weight_attr is not None and weight_attr in store:
            weights = checked_weights(_label(weight_attr, name), store[weight_attr], edge_index.shape[1])
        return Relation(source, target, in_edges(edge_index, shape, times, weights))

    def size_of(self, kind: Hashable) -> int:
        """The number of nodes of a type."""
        if kind not in self.sizes:
            raise ValueError(
                f"the graph has no nodes of type {kind!r}; it has {', '.join(map(repr, self.sizes))}"
            )
        return self.sizes[kind]

    @property
    def num_neighbors(self) -> NumNeighbors:
        """The fan-outs. Its length is the number of hops."""
        return self._num_neighbors

    @num_neighbors.setter
    def num_neighbors(self, given: Any) -> None:
        values, default = (given.values, given.default) if isinstance(given, NumNeighbors) else (given, None)
        if isinstance(values, dict) and not self.is_hetero:
            raise TypeError("num_neighbors is given by edge type, but the graph is homogeneous")
        values = (
            {key: _fanouts(own) for key, own in values.items()}
            if isinstance(values, dict)
            else _fanouts(values)
        )
        counts, names = (
            NumNeighbors(values, None if default is None else _fanouts(default)),
            self._sampler.relations,
        )
        for key in counts.values if isinstance(values, dict) else ():
            if key.to_tuple() not in names:
                raise ValueError(f"num_neighbors has the edge type {key.to_tuple()}, which the graph lacks")
        self._fanouts: Any = counts.get_values(list(names)) if self.is_hetero else {None: values}
        self._num_neighbors = counts

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"generator": None}  # the loader brings it along

    def sample_from_nodes(self, index: NodeSamplerInput, **_: Any) -> Output:
        """The subgraph around some seed nodes."""
        check_nodes("input_nodes", index.node, self.size_of(index.input_type))
        return self._finished(neighbor_sampler.node_sample(index, self._sample))

    def sample_from_edges(
        self, index: EdgeSamplerInput, neg_sampling: NegativeSampling | None = None
    ) -> Output:
        """The subgraph around both ends of some links, and of the negative links drawn for them."""
        for kind, nodes in zip(_ends(index.input_type), (index.row, index.col), strict=True):
            check_nodes("edge_label_index", nodes, self.size_of(kind))
        if neg_sampling is not None:
            limits = None
            if index.time is not None and self.node_times:
                limits = from_numpy(self.clock.ticks("edge_label_time", index.time, len(index.row)))
            candidates = self.candidates(neg_sampling, index.input_type)
            neg_sampling = BatchNegatives(neg_sampling, candidates, limits, self._generator())
        sizes = self.sizes if self.is_hetero else self.sizes[None]
        return self._finished(
            neighbor_sampler.edge_sample(index, self._sample, sizes, self.disjoint, None, neg_sampling)
        )

    def candidates(self, negatives: NegativeSampling, relation: Any) -> dict[Hashable, Candidates]:
        """What each end of a negative link is drawn from. The weights are read once."""
        known = self._candidates
        if known is None or known[0][0] is not negatives or known[0][1] != relation:  # type: ignore[index]
            ends = zip(
                ("src", "dst"), _ends(relation), (negatives.src_weight, negatives.dst_weight), strict=True
            )
            known = self._candidates = (
                (negatives, relation),
                {
                    end: Candidates(
                        f"neg_sampling's {end}_weight", self.size_of(kind), self.node_times.get(kind), weights
                    )
                    for end, kind, weights in ends
                },
            )
        return known[1]

    def _generator(self) -> torch.Generator | None:
        """Workers hold equal copies of ours, but `DataLoader` has seeded each worker's default from it."""
        return None if torch.utils.data.get_worker_info() else self.generator

    def _sample(self, seeds: Any, times: Any = None) -> Output:
        if not self.is_hetero:
            seeds, times = {None: seeds}, None if times is None else {None: times}
        arrays = {kind: nodes.long().numpy().reshape(-1) for kind, nodes in seeds.items()}
        ticks = None
        if self.is_temporal:
            ticks = np.concatenate([self._seed_times(kind, nodes, times) for kind, nodes in arrays.items()])
        is_induced = self.subgraph_type is SubgraphType.induced
        options = Options(
            self._fanouts, self.replace, self.temporal_strategy == "last", self.disjoint, is_induced
        )
        key = int(torch.randint(2**63 - 1, (), generator=self._generator(), device="cpu"))
        return self._output(self._sampler.sample(arrays, ticks, options, key), has_hops=not is_induced)

    def _seed_times(self, kind: Hashable, nodes: np.ndarray, times: Any) -> np.ndarray:
        if times is not None:
            return self.clock.ticks("input_time", times[kind], len(nodes))
        self.require_node_times(kind)
        return self.node_times[kind][nodes]

    def check_seed_times(self, name: str, times: Any, count: int) -> None:
        """Require `count` times, and that the graph's own are not mistaken for those of its nodes."""
        if self._is_ambiguous:
            raise ValueError(
                "the graph has as many nodes as edges, so its times could be those of either; put 'node' or 'edge' "
                "in the name of time_attr"
            )
        self.clock.ticks(name, times, count)

    def require_node_times(self, kind: Hashable) -> None:
        """Seeds that are given no time take their own."""
        if kind not in self.node_times:
            raise ValueError(
                f"{_label('the seeds', kind)} have no time of their own, so input_time is needed"
            )

    def _output(self, sample: Sample, has_hops: bool) -> Output:
        fields: dict[str, Any] = {
            "node": {kind: from_numpy(nodes) for kind, nodes in sample.nodes.items()},
            "row": {name: from_numpy(drawn.sources) for name, drawn in sample.edges.items()},
            "col": {name: from_numpy(drawn.targets) for name, drawn in sample.edges.items()},
            "edge": {name: from_numpy(drawn.edges) for name, drawn in sample.edges.items()},
        }
        if sample.trees is not None:
            fields["batch"] = {kind: from_numpy(trees) for kind, trees in sample.trees.items()}
        if has_hops:
            fields |= {"num_sampled_nodes": sample.nodes_per_hop, "num_sampled_edges": sample.edges_per_hop}
        if self._sorts_edges:  # as a matrix holds them, so that their attributes line up with its values
            for name, drawn in sample.edges.items():
                order = from_numpy((drawn.targets << 32) | drawn.sources).argsort(stable=True)
                fields["row"][name], fields["edge"][name] = (
                    fields["row"][name][order],
                    fields["edge"][name][order],
                )
        if self.is_hetero:
            return HeteroSamplerOutput(**fields)
        return SamplerOutput(**{name: field[None] for name, field in fields.items()})

    def _finished(self, out: Output) -> Output:
        return out.to_bidirectional() if self.subgraph_type is SubgraphType.bidirectional else out


def _label(name: str | None, kind: Hashable) -> str:
    return f"{name}" if kind is None else f"{name} of {kind!r}"


def _ends(relation: Any) -> tuple[Hashable, Hashable]:
    return (None, None) if relation is None else (relation[0], relation[-1])


def _size(kind: Hashable, store: Any) -> int:
    size = store.num_nodes
    if size is None:
        raise ValueError(f"{_label('num_nodes', kind)} is unknown; set it")
    return int(size)


def _times(
    name: str | None, nodes: dict[Any, Any], edges: dict[Any, Any]
) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The attribute `name` by type of node, and by relation. One of the two is empty."""
    if name is None:
        return {}, {}
    of_nodes, of_edges = (
        {key: store[name] for key, store in stores.items() if name in store} for stores in (nodes, edges)
    )
    if None in of_nodes:
        if not (nodes[None].is_node_attr(name) or nodes[None].is_edge_attr(name)):
            raise ValueError(
                f"time_attr is {name!r}, which has a time neither for each node nor for each edge"
            )
        return (of_nodes, {}) if nodes[None].is_node_attr(name) else ({}, of_edges)
    if bool(of_nodes) == bool(of_edges):
        owners = "both nodes and edges" if of_nodes else "neither nodes nor edges"
        raise ValueError(f"time_attr is {name!r}, and {owners} have that attribute")
    return of_nodes, of_edges


def _fanouts(num_neighbors: Any) -> list[int]:
    try:
        fanouts = [operator.index(fanout) for fanout in num_neighbors]
    except TypeError:
        raise TypeError(
            f"num_neighbors must be a list of integers, one per hop, got {num_neighbors!r}"
        ) from None
    if not all(-1 <= fanout < 2**31 for fanout in fanouts):
        raise ValueError(f"num_neighbors must be counts below 2**31, or -1 for all, got {fanouts}")
    return fanouts
