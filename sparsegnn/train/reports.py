"""The predictions and other reports that go beside a saved model, in the user's own ids and class names."""

from pathlib import Path

import pandas as pd
import torch

from sparsegnn.train import folder
from sparsegnn.train.ensemble import members_of
from sparsegnn.train.results import Result
from sparsegnn.train.tables import write_table

MAPPED_NODES = 1200  # t-SNE takes time in the square of this


def write_reports(result: Result, path: Path) -> None:
    """Write the predictions, the history, any learned edges and the plots into the folder `path`."""
    from sparsegnn.train import plots  # matplotlib takes a second to import

    dataset = result.dataset
    data = dataset.data
    for name in folder.PREDICTIONS, folder.EXACT_PREDICTIONS:
        write_table(result.predictions, path / name)
    history = pd.DataFrame(result.history, index=pd.RangeIndex(1, len(result.history) + 1, name="epoch"))
    write_table(history.round(6).reset_index(), path / folder.HISTORY)
    first = members_of(result.model)[0]
    if (learned := first.network.adjacency) is not None:
        source, target = dataset.node_ids[data.edge_index.numpy()]
        weight = (learned.edge_weight * first.edge_unit).detach().cpu().numpy()
        for name in folder.EDGES, folder.EXACT_EDGES:
            write_table(pd.DataFrame({"source": source, "target": target, "weight": weight}), path / name)

    nodes = torch.randperm(data.num_nodes, generator=torch.Generator().manual_seed(0))[:MAPPED_NODES]
    points = plots.tsne(result.embed(nodes))
    plots.save(path / folder.CURVES, plots.curves, result)
    plots.save(path / folder.CONFUSION, plots.confusion, result)
    plots.save(path / folder.EMBEDDING, plots.embedding, result, nodes, points)
