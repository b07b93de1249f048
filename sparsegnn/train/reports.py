"""The tables and plots that go beside a saved model."""

from pathlib import Path

import pandas as pd
import torch

from sparsegnn.train import folder
from sparsegnn.train.inference import infer
from sparsegnn.train.predictions import parts_of, prediction_table, write_table
from sparsegnn.train.results import Result
from sparsegnn.train.tsne import tsne

MAPPED_NODES = 1200  # t-SNE takes time in the square of this


def write(result: Result, path: Path, device: torch.device) -> None:
    from sparsegnn.train import plots  # matplotlib takes a second to import

    dataset, data = result.dataset, result.dataset.data
    table = prediction_table(dataset, result.logits, dataset.class_names, parts_of(result.split))
    write_table(table, path / folder.PREDICTIONS)
    history = pd.DataFrame(result.history, index=pd.RangeIndex(1, len(result.history) + 1, name="epoch"))
    write_table(history.round(6).reset_index(), path / folder.HISTORY)
    if (learned := result.model.network.adjacency) is not None:
        source, target = dataset.node_ids[data.edge_index.numpy()]
        weight = (learned.edge_weight * result.model.edge_unit).detach().cpu().numpy()
        write_table(pd.DataFrame({"source": source, "target": target, "weight": weight}), path / folder.EDGES)

    nodes = torch.randperm(data.num_nodes, generator=torch.Generator().manual_seed(0))[:MAPPED_NODES]
    piecewise = result.settings.batch_size is not None
    points = tsne(infer(result.model, data, device, piecewise=piecewise, nodes=nodes, embed=True))
    plots.save(path / folder.CURVES, plots.curves, result)
    plots.save(path / folder.CONFUSION, plots.confusion, result)
    plots.save(path / folder.EMBEDDING, plots.embedding, result, nodes, points)
