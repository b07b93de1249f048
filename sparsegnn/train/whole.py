"""Running a model on the whole graph at once."""

import torch
from torch import Tensor
from torch_geometric.data import Data

from sparsegnn.train.classifier import NodeClassifier
from sparsegnn.train.features import compressed, finite_rows
from sparsegnn.train.network import Hop


class WholeGraph:
    """Holds the prepared features and the graph on `device`, where the model must be too."""

    def __init__(self, model: NodeClassifier, data: Data, device: torch.device) -> None:
        self.network, self.index_device = model.network, device
        self.x = compressed(model.inputs(finite_rows(model.raw_features(data)).to(device)))
        weight = None if data.edge_weight is None else data.edge_weight.to(device)
        graph = model.graph(data.edge_index.to(device), weight, data.num_nodes)
        self.hops = [Hop(graph)] * len(model.network.blocks)

    def training_logits(self, network: torch.nn.Module, seeds: Tensor) -> Tensor:
        """`network` is the model's, or a wrapper of it."""
        return network(self.x, self.hops)[0].index_select(0, seeds)

    @torch.no_grad()
    def infer(self, nodes: Tensor, embed: bool = False) -> Tensor:
        """The logits of `nodes`, or with `embed` their embeddings."""
        return self.network(self.x, self.hops)[embed].index_select(0, nodes)
