"""Running a model on pieces of a graph: sampled neighbourhoods to train, and exact layers to evaluate."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor
from torch_geometric.data import Data

from sparsegnn.data import NeighborLoader
from sparsegnn.nn.linear import Features
from sparsegnn.pattern import Pattern
from sparsegnn.sparse import SparseMatrix
from sparsegnn.train.batch_weights import BatchWeights
from sparsegnn.train.classifier import NodeClassifier
from sparsegnn.train.features import Scaling, finite_rows
from sparsegnn.train.network import Block, Hop
from sparsegnn.train.recipes import NORMALIZED

PIECE_NUMBERS = 2**22  # of input to one piece of a layer; larger pieces lose their time to page faults
SMALL_INPUT = 2**25  # numbers; a piece may read all of such an input
PIECE_EDGES = 2**22

Rows = Callable[[Tensor], Features]  # from node numbers to their rows, on the device


class SampledGraph:
    """Keeps the graph and the features on the host, and moves one batch at a time to `device`."""

    index_device = torch.device("cpu")

    def __init__(
        self, model: NodeClassifier, data: Data, device: torch.device, fanout: Sequence[int] = ()
    ) -> None:
        self.model, self.data, self.device = model, data, device
        self.x = model.raw_features(self.data)
        bare = Data(edge_index=self.data.edge_index, num_nodes=data.num_nodes)
        self.sample = NeighborLoader(bare, list(fanout[: model.recipe.hops]))
        self.neighbours = NeighborLoader(bare, [-1])
        self.degree = torch.bincount(bare.edge_index[1], minlength=data.num_nodes)
        self.fixed = None if model.network.adjacency is not None else self._weights()

    def training_logits(self, network: torch.nn.Module, seeds: Tensor) -> Tensor:
        """`network` is the model's, or a wrapper of it. Each block computes only what later blocks read."""
        batch, weights = self.sample(seeds), self.fixed or self._weights()
        nodes, edges = list(accumulate(batch.num_sampled_nodes)), list(accumulate(batch.num_sampled_edges))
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
        network, weights = self.model.network, self.fixed or self._weights()
        everyone = torch.arange(self.data.num_nodes)
        stages = [stage for stage in (network.encoder, *network.blocks, network.head) if stage is not None]
        if embed and len(stages) > 1:
            stages.pop()
        rows: Rows = self._inputs
        initial = rows
        width = self.x.shape[1] if isinstance(self.model.inputs, Scaling) else self.model.recipe.hidden
        for place, stage in enumerate(stages):
            wanted = everyone if any(isinstance(later, Block) for later in stages[place + 1 :]) else nodes
            table = None
            for seeds in self._pieces(wanted, width, isinstance(stage, Block)):
                if isinstance(stage, Block):
                    out = self._block(stage, seeds, rows, initial, weights)
                else:
                    out = stage(rows(seeds))
                if table is None:
                    # Rows that are never written cost no memory.
                    table = torch.empty(len(everyone), out.shape[1], dtype=out.dtype)
                table.index_copy_(0, seeds, out.cpu())
            assert table is not None
            rows, width = self._rows_of(table), table.shape[1]
            initial = rows if stage is network.encoder else initial
        return rows(nodes)  # type: ignore[return-value]

    def _inputs(self, nodes: Tensor) -> Features:
        return self.model.inputs(finite_rows(self.x, nodes).to(self.device), in_place=True)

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
        batch = self.neighbours(seeds)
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
        shape = (targets if block.conv.bipartite else sources, sources)
        pattern = Pattern(target.to(self.device), source.to(self.device), shape)
        return Hop(pattern if values is None else SparseMatrix(pattern, values.to(self.device)), targets)
