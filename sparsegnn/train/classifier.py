"""The model that `fit` returns."""

import torch
from torch import Tensor
from torch_geometric.data import Data

from sparsegnn.nn import TrainableAdjacency
from sparsegnn.nn.graphs import Graph
from sparsegnn.pattern import Pattern
from sparsegnn.sparse import SparseMatrix
from sparsegnn.train.features import Identities, Scaling, structure_columns
from sparsegnn.train.network import Hop, Network
from sparsegnn.train.recipes import Recipe


class NodeClassifier(torch.nn.Module):
    """Maps raw features and a graph to logits [N, classes]. `inputs` prepares features for `network`.

    Edge weights are divided by `edge_unit`, their mean in training, so that their units do not matter.
    """

    edge_unit: Tensor

    def __init__(self, recipe: Recipe, inputs: Scaling | Identities, classes: int) -> None:
        super().__init__()
        self.recipe = recipe
        self.inputs = inputs
        self.network = Network(recipe, inputs.width, classes)
        self.register_buffer("edge_unit", torch.tensor(1.0))
        self.float()  # like the data, whatever torch's default dtype is

    @staticmethod
    def untrained(recipe: Recipe, data: Data, classes: int) -> "NodeClassifier":
        """A new model for `data`, with weights drawn from torch's generator."""
        if data.x is None:
            model = NodeClassifier(recipe, Identities(data.num_nodes), classes)
        else:
            model = NodeClassifier(
                recipe, Scaling(data.x.shape[1]).fit(data.x, recipe.normalize_rows), classes
            )
        if data.edge_weight is not None and data.edge_weight.any():
            model.edge_unit.copy_(data.edge_weight.abs().mean(dtype=torch.float64))
        if recipe.learn_edges:
            model.network.adjacency = model.trainable(data)
        return model

    def in_units(self, edge_weight: Tensor | None) -> Tensor | None:
        if edge_weight is None:
            return None
        return edge_weight.to(self.edge_unit.dtype) / self.edge_unit.to(edge_weight.device)

    def trainable(self, data: Data) -> TrainableAdjacency:
        return TrainableAdjacency(data.edge_index, data.num_nodes, self.in_units(data.edge_weight)).float()

    def raw_features(self, data: Data) -> Tensor:
        """What `inputs` takes. Without features, `data.places` says where each node was in training."""
        if isinstance(self.inputs, Scaling):
            return data.x
        return structure_columns(data.edge_index, data.get("places", torch.arange(data.num_nodes)))

    def graph(self, edge_index: Tensor, edge_weight: Tensor | None, nodes: int) -> Graph:
        """The graph in the form that costs the layers no check."""
        if self.network.adjacency is not None:
            return self.network.adjacency
        pattern = Pattern(edge_index[1], edge_index[0], (nodes, nodes))
        values = self.in_units(edge_weight)
        return pattern if values is None else SparseMatrix(pattern, values)

    def forward(self, x: Tensor | None, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        """With x=None or learned edges, this takes the training graph only; `predict` takes newer ones."""
        if x is None:
            if not isinstance(self.inputs, Identities):
                raise ValueError(f"this model needs x with {self.inputs.width} features")
            x = structure_columns(edge_index, torch.arange(self.inputs.known_nodes))
        learned = self.network.adjacency
        if learned is not None and not torch.equal(learned.edge_index, edge_index):
            raise ValueError(
                "this model's edge weights belong to its own graph; for another, use train.predict"
            )
        graph = self.graph(edge_index, edge_weight, len(x))
        return self.network(self.inputs(x), [Hop(graph)] * len(self.network.blocks))[0]
