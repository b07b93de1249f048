"""The predictions and other reports that go beside a saved model, in the user's own ids and class names."""

import csv
import sys
from pathlib import Path
from typing import TextIO

import pandas as pd
import torch
from torch import Tensor

from sparsegnn.data import Dataset, Split
from sparsegnn.train import folder
from sparsegnn.train.results import Result
from sparsegnn.train.views import infer

PARTS = ("train", "val", "test")
# What a spreadsheet would run. A plain signed number is no formula.
_FORMULA = r"\s*[=+\-@]|[\t\r]"
_NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"

MAPPED_NODES = 1200  # t-SNE takes time in the square of this


def parts_of(split: Split) -> Tensor:
    """[N] int8: each node's index in `PARTS`, or -1."""
    parts = torch.full(split.train.shape, -1, dtype=torch.int8)
    for number, mask in enumerate(split[:3]):
        parts[mask] = number
    return parts


def prediction_table(
    dataset: Dataset, logits: Tensor, classes: list[str], parts: Tensor | None
) -> pd.DataFrame:
    """A row per node. `label` is the one in the input, and `split` is given for the training graph only."""
    confidence, predicted = logits.softmax(1).max(1)
    table = {
        "id": dataset.node_ids,
        "prediction": pd.Categorical.from_codes(predicted.numpy(), classes),
        "confidence": confidence.double().numpy().round(4),
        "label": pd.Categorical.from_codes(dataset.data.y.numpy(), dataset.class_names),
    }
    if parts is not None:
        table["split"] = pd.Categorical.from_codes(parts.numpy(), PARTS)
    return pd.DataFrame(table)


def write_table(table: pd.DataFrame, path: Path | None) -> None:
    """Write CSV, or by the suffix TSV or Parquet. With no `path`, write CSV to stdout."""
    if path is None:
        _write_text(table, sys.stdout, ",")
        return
    suffixes = [suffix.lower() for suffix in path.suffixes]
    with folder.atomic(path) as draft:
        if ".parquet" in suffixes:
            table.to_parquet(draft, index=False)
        else:
            _write_text(table, draft, "\t" if ".tsv" in suffixes else ",")


def _write_text(table: pd.DataFrame, file: Path | TextIO, separator: str) -> None:
    """A cell that a spreadsheet would take for a formula gets an apostrophe in front."""
    table = table.copy(deep=False)
    quoting = csv.QUOTE_MINIMAL
    for name in table.select_dtypes(exclude="number"):
        cells = table[name].astype("string")
        risky = cells.str.match(_FORMULA, na=False) & ~cells.str.fullmatch(_NUMBER, na=False)
        table[name] = cells.mask(risky, "'" + cells)
        if cells.str.contains(r"[\r\t;]", na=False).any():  # a spreadsheet may start a new cell there
            quoting = csv.QUOTE_NONNUMERIC
    table.to_csv(file, index=False, sep=separator, quoting=quoting, lineterminator="\n")


def write_reports(result: Result, path: Path, device: torch.device) -> None:
    """Write the predictions, the history, any learned edges and the plots into the folder `path`."""
    from sparsegnn.train import plots  # matplotlib takes a second to import

    dataset = result.dataset
    data = result.dataset.data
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
    points = plots.tsne(infer(result.model, data, device, piecewise=piecewise, nodes=nodes, embed=True))
    plots.save(path / folder.CURVES, plots.curves, result)
    plots.save(path / folder.CONFUSION, plots.confusion, result)
    plots.save(path / folder.EMBEDDING, plots.embedding, result, nodes, points)
