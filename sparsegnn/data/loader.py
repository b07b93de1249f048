"""PyG's `NeighborLoader` and `LinkNeighborLoader`, on our sampler."""

import pickle
from collections.abc import Callable, Sequence
from multiprocessing.context import get_spawning_popen
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch_geometric.loader
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import BaseSampler, NegativeSampling
from torch_geometric.sampler.base import SubgraphType

from sparsegnn.compat.loaders import ArrayIndexed, Places
from sparsegnn.data.in_edges import edge_index_of
from sparsegnn.data.matrices import matrix_layouts, restore_matrices, without_matrices
from sparsegnn.data.sampler import NeighborSampler, check_graph, check_nodes

Fanouts = Sequence[int] | dict[tuple[str, str, str], Sequence[int]]

_SAMPLING = (
    "num_neighbors",
    "replace",
    "subgraph_type",
    "disjoint",
    "temporal_strategy",
    "time_attr",
    "weight_attr",
)


class _Loader(ArrayIndexed):
    """What both loaders add to PyG's."""

    data: Any
    dataset: Any
    generator: torch.Generator | None
    transform: Callable[..., Any] | None
    _pyg_loader: Any
    _own_sampler: NeighborSampler | None

    def _sampler_for(self, arguments: dict[str, Any]) -> Any:
        check_graph(arguments["data"])
        self._own_sampler = None
        if arguments["neighbor_sampler"] is None:
            options = {name: arguments[name] for name in _SAMPLING}
            if not arguments["directed"]:
                options["subgraph_type"] = SubgraphType.induced
            generator = arguments["kwargs"].get("generator")
            self._own_sampler = NeighborSampler(arguments["data"], generator=generator, **options)
        return self._own_sampler or arguments["neighbor_sampler"]

    def _keep(self, arguments: dict[str, Any], *names: str) -> None:
        """Lightning makes a loader anew from the attributes that are named like its arguments."""
        vars(self)["dataset"] = Places(len(self.dataset))
        vars(self).update(
            {name: arguments[name] for name in (*_SAMPLING, "neighbor_sampler", "directed", *names)}
        )

    def collate_fn(self, index: Tensor | np.ndarray | list[int]) -> Any:
        """Sample the subgraph around these places among the seeds."""
        if not isinstance(index, Tensor):  # NumPy reads a list several times faster than torch does
            index = torch.from_numpy(np.array(index, np.int64, ndmin=1))
        return self._pyg_loader.collate_fn(self, index)

    def filter_fn(self, out: Any) -> Any:
        """The batch for a sampler's output."""
        layouts = matrix_layouts(self.data)
        if not layouts:
            return self._pyg_loader.filter_fn(self, out)
        changes = {"data": without_matrices(self.data, layouts), "transform": None}
        batch = self._pyg_loader.filter_fn(SimpleNamespace(**vars(self) | changes), out)
        restore_matrices(batch, self.data, layouts)
        return batch if self.transform is None else self.transform(batch)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        if get_spawning_popen() is not None and self.generator is not None:
            # By value: a generator pickles a temporary tensor, whose shared memory would be closed before the
            # new process could open it.
            holders = {name: state.pop(name) for name in ("generator", "sampler", "batch_sampler")}
            state["_by_value"] = pickle.dumps(holders)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "_by_value" in state:
            self.__dict__.update(pickle.loads(self.__dict__.pop("_by_value")))
        if self._own_sampler is not None:
            self._own_sampler.generator = self.generator


class NeighborLoader(_Loader, torch_geometric.loader.NeighborLoader):
    """Mini-batches of seed nodes with a sample of their incoming edges, hop by hop.

    The first `batch_size` nodes of a batch are the seeds. It has `n_id` and `e_id` (positions in `data`),
    `input_id`, and `num_sampled_nodes` and `num_sampled_edges` for `trim_to_layer`. Draws follow `generator`, or
    else `torch.manual_seed`. Edges, times and weights are read once, when the loader is made.

    Args:
        data: A `Data` or `HeteroData` with `edge_index` or `adj_t`. Features may be memory-mapped.
        num_neighbors: How many edges to draw per node at each hop, or that for each edge type; -1 takes all.
        input_nodes: The seeds, as indices or a mask; by default every node. In a heterogeneous graph a type of
            node, or a pair of a type and seeds.
        input_time: Each seed's time, in place of its own.
        replace: Draw with replacement.
        subgraph_type: "directional"; "bidirectional" to add the reverse of each sampled edge; or "induced" for
            all edges between the sampled nodes.
        disjoint: Give each seed a subgraph of its own, which `batch` numbers. Times imply it.
        temporal_strategy: "uniform", or "last" for the latest edges that are in time.
        time_attr: The attribute with the times of nodes or of edges. None later than its seed's is sampled.
        weight_attr: The attribute with the edges' weights, to which their chances are proportional.
        transform: Applied to each batch.
        transform_sampler_output: Applied to the sampler's output, before features are gathered.
        is_sorted: Has no effect: sorted edges are recognised.
        filter_per_worker: Whether workers gather the features.
        neighbor_sampler: Another sampler to use instead.
        directed: False is PyG's older way to say "induced".
        **kwargs: Those of `torch.utils.data.DataLoader`.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> path = Data(x=torch.randn(4, 8), edge_index=torch.tensor([[0, 1, 2], [1, 2, 3]]))
        >>> batch = next(iter(NeighborLoader(path, num_neighbors=[5, 5], input_nodes=[3], batch_size=1)))
        >>> batch.n_id.tolist()  # the seed, then what two hops reach
        [3, 2, 1]
    """

    _pyg_loader = torch_geometric.loader.NodeLoader

    def __init__(
        self,
        data: Data | HeteroData,
        num_neighbors: Fanouts,
        input_nodes: Any = None,
        input_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: SubgraphType | str = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[..., Any] | None = None,
        transform_sampler_output: Callable[..., Any] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: BaseSampler | None = None,
        directed: bool = True,
        **kwargs: Any,
    ) -> None:
        arguments = dict(locals())
        if input_time is not None and time_attr is None:
            raise ValueError("input_time needs time_attr, the attribute that holds the graph's times")
        sampler, input_time = self._sampler_for(arguments), _as_tensor(input_time)
        if self._own_sampler is not None:
            input_nodes = _checked_seeds(sampler, input_nodes, input_time)
        self._pyg_loader.__init__(
            self,
            data,
            sampler,
            input_nodes,
            input_time,
            transform,
            transform_sampler_output,
            filter_per_worker,
            **kwargs,
        )
        self._keep(arguments)


class LinkNeighborLoader(_Loader, torch_geometric.loader.LinkNeighborLoader):
    """Mini-batches of links, with negative ones if asked, and a sample of the neighbourhoods of their ends.

    A batch has `edge_label_index`, `edge_label` and `edge_label_time`; with triplet negatives it has `src_index`,
    `dst_pos_index`, `dst_neg_index` and `seed_time` instead. The links themselves stay among the edges that may be
    sampled: keep them out of `data`, or give them times before their own.

    Args:
        data: As in `NeighborLoader`, like all arguments that are not listed here.
        edge_label_index: The links [2, L]; by default the graph's edges. In a heterogeneous graph an edge type, or a
            pair of an edge type and links.
        edge_label: Their labels. Under binary negatives, which get 0, labels that start at 0 are raised by 1.
        edge_label_time: Their times, which go with `time_attr`.
        neg_sampling: "binary", "triplet", or PyG's `NegativeSampling` with an amount and weights. A negative may
            by chance be a real link. If nodes have times, it is no later than its positive link.
        neg_sampling_ratio: The number of binary negatives for each link.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> path = Data(x=torch.randn(4, 8), edge_index=torch.tensor([[0, 1, 2], [1, 2, 3]]))
        >>> batch = next(iter(LinkNeighborLoader(path, [5], neg_sampling="binary", batch_size=2)))
        >>> batch.edge_label.tolist(), batch.n_id[batch.edge_label_index[:, :2]].tolist()
        ([1.0, 1.0, 0.0, 0.0], [[0, 1], [1, 2]])
    """

    _pyg_loader = torch_geometric.loader.LinkLoader

    def __init__(
        self,
        data: Data | HeteroData,
        num_neighbors: Fanouts,
        edge_label_index: Any = None,
        edge_label: Tensor | None = None,
        edge_label_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: SubgraphType | str = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: NegativeSampling | str | dict[str, Any] | None = None,
        neg_sampling_ratio: float | None = None,
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[..., Any] | None = None,
        transform_sampler_output: Callable[..., Any] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: BaseSampler | None = None,
        directed: bool = True,
        **kwargs: Any,
    ) -> None:
        arguments = dict(locals())
        if (edge_label_time is None) != (time_attr is None):
            raise ValueError(
                "temporal sampling needs both edge_label_time and time_attr, but only one was given"
            )
        sampler = self._sampler_for(arguments)
        edge_label, edge_label_time = _as_tensor(edge_label), _as_tensor(edge_label_time)
        if self._own_sampler is not None:
            edge_label_index = _checked_links(sampler, data, edge_label_index, edge_label, edge_label_time)
        self._pyg_loader.__init__(
            self, data, sampler, edge_label_index, edge_label, edge_label_time, neg_sampling, neg_sampling_ratio,
            transform, transform_sampler_output, filter_per_worker, **kwargs,
        )  # fmt: skip
        if self._own_sampler is not None and self.neg_sampling is not None:
            sampler.candidates(self.neg_sampling, self.input_data.input_type)  # once, before workers start
        self._keep(arguments, "edge_label", "edge_label_time")


def _as_tensor(numbers: Any) -> Tensor | None:
    return None if numbers is None else torch.as_tensor(numbers)


def _checked_seeds(sampler: NeighborSampler, given: Any, times: Tensor | None) -> Any:
    """`input_nodes`, with a tensor for its seeds."""
    kind, seeds = None, given
    if isinstance(given, str):
        kind, seeds = given, None
    elif isinstance(given, (tuple, list)) and len(given) == 2 and isinstance(given[0], str):
        kind, seeds = given
    if sampler.is_hetero != (kind is not None):
        wanted = "a type of node, or a pair of a type and seeds" if sampler.is_hetero else "indices or a mask"
        raise ValueError(f"input_nodes must be {wanted} for this graph")
    count = size = sampler.size_of(kind)
    if seeds is not None:
        seeds = torch.as_tensor(seeds, device="cpu")
        if seeds.dtype is torch.bool and seeds.shape != (size,):
            raise ValueError(f"a mask of input_nodes must have shape [{size}], got {list(seeds.shape)}")
        if seeds.dtype is torch.uint8 and seeds.shape == (size,) and not (seeds > 1).any():
            raise ValueError(
                "input_nodes looks like a mask, but is uint8; convert it with .bool() or .long()"
            )
        if seeds.dim() != 1:
            raise ValueError(
                f"input_nodes must be a mask or a list of integers, got shape {list(seeds.shape)}"
            )
        if seeds.dtype is not torch.bool:
            check_nodes("input_nodes", seeds, size)
            seeds = seeds.long()
        count = int(seeds.sum()) if seeds.dtype is torch.bool else len(seeds)
    if times is not None:
        sampler.check_seed_times("input_time", times, count)
    elif sampler.is_temporal:
        sampler.require_node_times(kind)
    return seeds if kind is None else (kind, seeds)


def _checked_links(
    sampler: NeighborSampler, data: Any, given: Any, labels: Tensor | None, times: Tensor | None
) -> Any:
    """`edge_label_index`, with a tensor for its links."""
    relation, links = None, given
    if sampler.is_hetero:
        if not isinstance(given, (tuple, list)) or not given:
            raise ValueError("edge_label_index must be an edge type, or a pair of an edge type and links")
        relation, links = (given, None) if isinstance(given[0], str) else given
        relation = _edge_type(data, relation, must_exist=links is None)
    if links is None:
        links = edge_index_of(data if relation is None else data[relation])
    links = torch.as_tensor(links.as_tensor() if hasattr(links, "as_tensor") else links, device="cpu")
    if links.dim() != 2 or len(links) != 2:
        raise ValueError(f"edge_label_index must have shape [2, links], got {list(links.shape)}")
    for nodes, kind in zip(links, (None, None) if relation is None else relation[::2], strict=True):
        check_nodes("edge_label_index", nodes, sampler.size_of(kind))
    if labels is not None and len(labels) != links.shape[1]:
        raise ValueError(f"edge_label has {len(labels)} labels for {links.shape[1]} links")
    if times is not None:
        sampler.check_seed_times("edge_label_time", times, links.shape[1])
    return links.long() if relation is None else (relation, links.long())


def _edge_type(data: HeteroData, given: Sequence[str], must_exist: bool) -> tuple[str, ...]:
    """As in PyG, the types at its two ends may stand for the one relation between them."""
    found = [known for known in data.edge_types if tuple(given) in (known, known[::2])]
    if len(found) == 1:
        return found[0]
    if must_exist or len(given) != 3:
        raise ValueError(f"{tuple(given)} is not one of the graph's edge types, {data.edge_types}")
    return tuple(given)
