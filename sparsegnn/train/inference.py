"""A trained model's output for the nodes of a graph."""

import torch
from torch import Tensor
from torch_geometric.data import Data

from sparsegnn.train.classifier import NodeClassifier
from sparsegnn.train.sampled import SampledGraph
from sparsegnn.train.whole import WholeGraph


def infer(
    model: NodeClassifier,
    data: Data,
    device: torch.device,
    *,
    piecewise: bool,
    nodes: Tensor | None = None,
    embed: bool = False,
) -> Tensor:
    """Logits, or embeddings, on the CPU. `piecewise` needs less memory, and differs by rounding only."""
    view = SampledGraph(model, data, device) if piecewise else WholeGraph(model, data, device)
    nodes = torch.arange(data.num_nodes) if nodes is None else nodes
    return view.infer(nodes.to(view.index_device), embed).cpu()
