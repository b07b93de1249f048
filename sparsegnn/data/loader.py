"""PyG's `NeighborLoader`, on a sampler that needs no compiled extension."""

import operator
import pickle
from collections.abc import Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
import torch
import torch_geometric.loader
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.sampler import BaseSampler, NodeSamplerInput, SamplerOutput
from torch_geometric.sampler.base import SubgraphType

from sparsegnn.data.sampler import Sampler
from sparsegnn.pattern import Pattern

# PyG's options that this loader lacks, with their defaults.
UNSUPPORTED = {
    "disjoint": False,
    "temporal_strategy": "uniform",
    "time_attr": None,
    "weight_attr": None,
    "neighbor_sampler": None,
    "directed": True,
}


class NeighborLoader(torch_geometric.loader.NeighborLoader):
    """Mini-batches of seed nodes with a uniform sample of their incoming edges, hop by hop.

    A batch is a `Data` whose first `batch_size` nodes are the seeds. It has `n_id` and `e_id` (positions in
    `data`), `input_id`, and `num_sampled_nodes` and `num_sampled_edges` for `trim_to_layer`. Draws follow
    `generator`, or else `torch.manual_seed`. The edges are read once, when the loader is made.

    Args:
        data: A homogeneous graph with `edge_index`. `x` may be memory-mapped.
        num_neighbors: How many edges to draw per node at each hop; -1 takes all.
        input_nodes: The seeds, as indices or a mask. Default: every node.
        input_time: Must be None. Temporal, weighted, disjoint and induced sampling are not supported.
        replace: Draw with replacement.
        subgraph_type: "directional", or "bidirectional" to add the reverse of each sampled edge.
        **kwargs: `transform`, `filter_per_worker` and so on, and those of `torch.utils.data.DataLoader`.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> path = Data(x=torch.randn(4, 8), edge_index=torch.tensor([[0, 1, 2], [1, 2, 3]]))
        >>> batch = next(iter(NeighborLoader(path, num_neighbors=[5, 5], input_nodes=[3], batch_size=1)))
        >>> batch.n_id.tolist()  # the seed, then what two hops reach
        [3, 2, 1]
    """

    def __init__(
        self,
        data: Data,
        num_neighbors: Sequence[int],
        input_nodes: Tensor | Sequence[int] | None = None,
        input_time: None = None,
        replace: bool = False,
        subgraph_type: SubgraphType | str = "directional",
        **kwargs: Any,
    ) -> None:
        if not isinstance(data, Data) or data.edge_index is None:
            raise NotImplementedError(
                f"NeighborLoader needs a homogeneous Data with an edge_index, got {type(data).__name__}"
            )
        lacking = [name for name, default in UNSUPPORTED.items() if kwargs.pop(name, default) != default]
        if input_time is not None:
            lacking.append("input_time")
        if SubgraphType(subgraph_type) is SubgraphType.induced:
            lacking.append("subgraph_type='induced'")
        if lacking:
            raise NotImplementedError(f"sparsegnn's NeighborLoader does not support {', '.join(lacking)}")
        both_ways = SubgraphType(subgraph_type) is SubgraphType.bidirectional
        sampler = _Sampler(data, _fanouts(num_neighbors), replace, both_ways, kwargs.get("generator"))
        seeds = None if input_nodes is None else _seeds(input_nodes, data.num_nodes)
        super().__init__(data, num_neighbors, seeds, neighbor_sampler=sampler, **kwargs)

    def collate_fn(self, index: Tensor | list[int]) -> Any:
        """Sample the subgraph around these places in `input_nodes`."""
        # NumPy reads a list several times faster than torch does.
        return super().collate_fn(
            torch.from_numpy(np.array(index, np.int64)) if isinstance(index, list) else index
        )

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
        self.node_sampler.generator = self.generator


class _Sampler(BaseSampler):
    def __init__(
        self,
        data: Data,
        fanouts: list[int],
        replace: bool,
        both_ways: bool,
        generator: torch.Generator | None,
    ) -> None:
        structure: Any = Pattern.from_edge_index(data.edge_index.cpu(), data.num_nodes).structure
        indptr, indices, order = structure.csr
        self.sampler = Sampler(indptr.numpy(), indices.numpy(), None if order is None else order.numpy())
        self.fanouts, self.replace, self.both_ways, self.generator = fanouts, replace, both_ways, generator

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"generator": None}  # the loader brings it along

    def sample_from_nodes(self, index: NodeSamplerInput, **_: Any) -> SamplerOutput:
        seeds = _seeds(index.node, self.sampler.num_nodes).numpy().reshape(-1)
        # Workers hold equal copies of the generator, but DataLoader has seeded each worker's default from it.
        generator = None if torch.utils.data.get_worker_info() else self.generator
        key = int(torch.randint(2**63 - 1, (), generator=generator, device="cpu"))
        drawn = self.sampler.sample(seeds, self.fanouts, bool(self.replace), key)
        out = SamplerOutput(
            node=torch.from_numpy(drawn.nodes),
            row=torch.from_numpy(drawn.source),
            col=torch.from_numpy(drawn.target),
            edge=torch.from_numpy(drawn.edges),
            num_sampled_nodes=drawn.nodes_per_hop,
            num_sampled_edges=drawn.edges_per_hop,
            metadata=(index.input_id, None),
        )
        return out.to_bidirectional() if self.both_ways else out

    def sample_from_edges(self, *_: Any, **__: Any) -> SamplerOutput:
        raise NotImplementedError("this sampler starts from nodes only")


def _fanouts(num_neighbors: Sequence[int]) -> list[int]:
    try:
        fanouts = [operator.index(fanout) for fanout in num_neighbors]
    except TypeError:
        raise TypeError(
            f"num_neighbors must be a list of integers, one per hop, got {num_neighbors!r}"
        ) from None
    if not all(-1 <= fanout < 2**31 for fanout in fanouts):
        raise ValueError(f"num_neighbors must be counts below 2**31, or -1 for all, got {fanouts}")
    return fanouts


def _seeds(input_nodes: Tensor | Sequence[int], nodes: int) -> Tensor:
    seeds = torch.as_tensor(input_nodes, device="cpu")
    if seeds.dtype is torch.bool:
        if seeds.shape != (nodes,):
            raise ValueError(f"a mask of input_nodes must have shape [{nodes}], got {list(seeds.shape)}")
        return seeds
    if seeds.ndim != 1 or (seeds.is_floating_point() and len(seeds)):
        raise ValueError(
            f"input_nodes must be a mask or a list of integers, got {seeds.dtype} {list(seeds.shape)}"
        )
    for seed in map(int, seeds.aminmax()) if len(seeds) else ():
        if not 0 <= seed < nodes:
            raise IndexError(f"input_nodes has the node {seed}, outside the range [0, {nodes})")
    return seeds.long()
