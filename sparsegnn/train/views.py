"""The two ways to run a model on a graph: whole, or in pieces that need less memory."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor
from torch_geometric.data import Data

from sparsegnn.data import NeighborLoader
from sparsegnn.ops.segments import add_into, take
from sparsegnn.pattern import Pattern
from sparsegnn.sparse import SparseMatrix
from sparsegnn.train.features import Features, Scaling, finite_rows, sparsify
from sparsegnn.train.model import Block, Hop, NodeClassifier, WithContext
from sparsegnn.train.recipes import NORMALIZED
from sparsegnn.train.structure import statistics_of

PIECE_NUMBERS = 2**22  # of input to one piece of a layer; larger pieces lose their time to page faults
SMALL_INPUT = 2**25  # numbers; a piece may read all of such an input
PIECE_EDGES = 2**22

Rows = Callable[[Tensor], Features | WithContext]  # from node numbers to their rows, on the device


class WholeGraph:
    """Holds the prepared features and the graph on `device`, where the model must be too."""

    def __init__(self, model: NodeClassifier, data: Data, device: torch.device) -> None:
        self.model = model
        self.network = model.network
        self.index_device = device
        self.features = sparsify(model.inputs(finite_rows(model.raw_features(data)).to(device)))
        self.x: Features | WithContext = self.features
        self.statistics = statistics_of(data).to(device) if model.recipe.edge_statistics else None
        weight = None if data.edge_weight is None else data.edge_weight.to(device)
        self.hops = model.hops(data.edge_index.to(device), weight, data.num_nodes)

    def show(self, labels: Tensor | None) -> None:
        """Set the `labels` [N] that the model reads, -1 where hidden. Call this before running the model."""
        if self.model.recipe.has_context:
            self.x = WithContext(self.features, self.model.context(self.statistics, labels))

    def training_logits(self, network: torch.nn.Module, seeds: Tensor) -> Tensor:
        """The logits [n, classes] of `seeds` [n]. `network` is the model's, or a wrapper of it."""
        return network(self.x, self.hops)[0].index_select(0, seeds)

    @torch.no_grad()
    def infer(self, nodes: Tensor, embed: bool = False) -> Tensor:
        """The logits of `nodes`, or with `embed` their embeddings."""
        logits, embeddings = self.network(self.x, self.hops)
        return (embeddings if embed else logits).index_select(0, nodes)


class BatchWeights:
    """Edge weights for a batch, such that a layer that normalises by degree finds the whole graph's degrees.

    A node's sampled edges are scaled up to the weight of all its edges. A node with none in the batch carries
    that weight on its self-loop instead. Without this, the rim of a batch would seem to have degree 1.
    """

    def __init__(self, edge_index: Tensor, weight: Tensor | None, degree: Tensor, normalized: bool) -> None:
        self.weight = weight
        self.normalized = normalized
        if not normalized:
            return
        target = edge_index[1]
        loops = (edge_index[0] == target).nonzero()[:, 0]
        total = degree.float() if weight is None else add_into(target, len(degree), weight)
        own = total.new_ones(len(loops)) if weight is None else weight[loops]
        self.neighbour_weight = total - add_into(target[loops], len(total), own)  # [N]
        # Of repeated loops, the layers keep the last. MPS cannot reduce int64.
        last = torch.full_like(total, -1, dtype=torch.int32)
        last.scatter_reduce_(0, target[loops], torch.arange(len(loops), device=loops.device).int(), "amax")
        self.loop_weight = torch.cat([own, own.new_ones(1)])[last]  # [N]

    def of_batch(self, batch: Data, edges: int, nodes: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """Sources, targets and weights, from the batch's leading `edges` and `nodes`."""
        source, target = batch.edge_index[:, :edges]
        values = None if self.weight is None else self.weight[batch.e_id[:edges]]
        if not self.normalized:
            return source, target, values
        kept = source != target
        n_id = batch.n_id[:nodes]
        source = source[kept]
        target = target[kept]
        neighbour_weight = self.neighbour_weight[n_id]
        values = neighbour_weight.new_ones(len(source)) if values is None else values[kept]
        rows = target.to(values.device)
        sampled = add_into(rows, len(neighbour_weight), values)
        none_sampled = sampled == 0
        values = values * take(neighbour_weight / sampled.masked_fill(none_sampled, 1), rows)
        diagonal = torch.arange(nodes)
        loops = self.loop_weight[n_id] + neighbour_weight * none_sampled
        return torch.cat([source, diagonal]), torch.cat([target, diagonal]), torch.cat([values, loops])


class SampledGraph:
    """Keeps the graph and the features on the host, and moves one batch at a time to `device`."""

    index_device = torch.device("cpu")

    def __init__(
        self, model: NodeClassifier, data: Data, device: torch.device, fanout: Sequence[int] = ()
    ) -> None:
        self.model = model
        self.data = data
        self.device = device
        self.x = model.raw_features(self.data)
        structure = Data(edge_index=self.data.edge_index, num_nodes=data.num_nodes)
        self.sample_hops = NeighborLoader(structure, list(fanout[: model.recipe.hops]))
        self.all_neighbours = NeighborLoader(structure, [-1])
        self.degree = torch.bincount(structure.edge_index[1], minlength=data.num_nodes)
        self.fixed_weights = None if model.network.adjacency is not None else self._weights()
        self.statistics = statistics_of(data) if model.recipe.edge_statistics else None
        self.labels: Tensor | None = None

    def show(self, labels: Tensor | None) -> None:
        """Set the `labels` [N] that the model reads, -1 where hidden."""
        self.labels = labels

    def training_logits(self, network: torch.nn.Module, seeds: Tensor) -> Tensor:
        """The logits [n, classes] of `seeds` [n], from a sample of their neighbourhoods.

        `network` is the model's, or a wrapper of it. Each block computes only what later blocks read.
        """
        batch = self.sample_hops(seeds)
        weights = self.fixed_weights or self._weights()
        nodes = list(accumulate(batch.num_sampled_nodes))
        edges = list(accumulate(batch.num_sampled_edges))
        hops = [
            self._hop(cast(Block, block), batch, weights, edges[-depth], nodes[-depth], nodes[-depth - 1])
            for depth, block in enumerate(self.model.network.blocks, 1)
        ]
        return network(self._inputs(batch.n_id), hops)[0]

    @torch.no_grad()
    def infer(self, nodes: Tensor, embed: bool = False) -> Tensor:
        """The logits of `nodes`, or with `embed` their embeddings, from all their neighbours.

        Each layer is finished for every node before the next begins, so each edge is read once per layer.
        """
        network = self.model.network
        weights = self.fixed_weights or self._weights()
        all_nodes = torch.arange(self.data.num_nodes)
        stages = [stage for stage in (network.encoder, *network.blocks, network.head) if stage is not None]
        if embed and len(stages) > 1:
            stages.pop()
        rows: Rows = self._inputs
        initial = rows
        width = self.x.shape[1] if isinstance(self.model.inputs, Scaling) else self.model.recipe.hidden
        for place, stage in enumerate(stages):
            wanted = all_nodes if any(isinstance(later, Block) for later in stages[place + 1 :]) else nodes
            table = None
            for seeds in self._pieces(wanted, width, isinstance(stage, Block)):
                if isinstance(stage, Block):
                    out = self._block(stage, seeds, rows, initial, weights)
                else:
                    out = stage(rows(seeds))
                if table is None:
                    # Rows that are never written cost no memory.
                    table = torch.empty(len(all_nodes), out.shape[1], dtype=out.dtype)
                table.index_copy_(0, seeds, out.cpu())
            assert table is not None
            rows = self._rows_of(table)
            width = table.shape[1]
            initial = rows if stage is network.encoder else initial
        return rows(nodes)  # type: ignore[return-value]

    def _inputs(self, nodes: Tensor) -> Features | WithContext:
        features = self.model.inputs(finite_rows(self.x, nodes).to(self.device), in_place=True)
        if not self.model.recipe.has_context:
            return features
        rows = (
            None if part is None else part[nodes].to(self.device) for part in (self.statistics, self.labels)
        )
        return WithContext(features, self.model.context(*rows))

    def _rows_of(self, table: Tensor) -> Rows:
        return lambda nodes: table.index_select(0, nodes).to(self.device)

    def _pieces(self, nodes: Tensor, width: int, with_neighbours: bool) -> Sequence[Tensor]:
        """`nodes`, cut so that each piece reads a bounded number of rows and edges, hubs aside."""
        limit = PIECE_EDGES if self.data.num_nodes * width <= SMALL_INPUT else max(1, PIECE_NUMBERS // width)
        if not with_neighbours:
            return nodes.split(limit)
        piece = (self.degree[nodes] + 1).cumsum(0) // limit
        return nodes.split(piece.unique_consecutive(return_counts=True)[1].tolist())

    def _block(self, block: Block, seeds: Tensor, rows: Rows, initial: Rows, weights: BatchWeights) -> Tensor:
        batch = self.all_neighbours(seeds)
        hop = self._hop(block, batch, weights, batch.num_edges, batch.num_nodes, len(seeds))
        return block(rows(batch.n_id), initial(batch.n_id) if block.uses_initial else None, hop)

    def _weights(self) -> BatchWeights:
        learned = self.model.network.adjacency
        weight = self.model.in_units(self.data.edge_weight) if learned is None else learned.edge_weight
        edge_index = self.data.edge_index if learned is None else learned.edge_index
        return BatchWeights(edge_index, weight, self.degree, self.model.recipe.model in NORMALIZED)

    def _hop(
        self, block: Block, batch: Data, weights: BatchWeights, edges: int, sources: int, targets: int
    ) -> Hop:
        source, target, values = weights.of_batch(batch, edges, sources)
        shape = (targets if block.takes_pairs else sources, sources)
        pattern = Pattern(target.to(self.device), source.to(self.device), shape)
        return Hop(pattern if values is None else SparseMatrix(pattern, values.to(self.device)), targets)


def infer(
    model: NodeClassifier,
    data: Data,
    device: torch.device,
    *,
    piecewise: bool,
    labels: Tensor | None = None,
    nodes: Tensor | None = None,
    embed: bool = False,
) -> Tensor:
    """The logits [n, classes] of `nodes` [n] or of all nodes, or with `embed` their embeddings, on the CPU.

    `piecewise` needs less memory, and differs by rounding only. `labels` [N] are for a model that reads them.
    """
    piecewise = piecewise and not model.recipe.both_directions  # a piece has only its incoming edges
    view = SampledGraph(model, data, device) if piecewise else WholeGraph(model, data, device)
    view.show(None if labels is None else labels.to(view.index_device))
    nodes = torch.arange(data.num_nodes) if nodes is None else nodes
    return view.infer(nodes.to(view.index_device), embed).cpu()
