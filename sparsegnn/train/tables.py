"""The table of predictions, and how tables are written."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import torch
from torch import Tensor

from sparsegnn.data import Dataset
from sparsegnn.train import folder

PARTS = ("train", "val", "test")
# What a spreadsheet would run. A plain signed number is no formula.
_FORMULA = r"\s*[=+\-@]|[\t\r]"
_NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
_CELL_BREAK = r'[,"\n\r\t;]'  # a spreadsheet may start a new cell at any of these


def decide(logits: Tensor, class_weights: Sequence[float]) -> Tensor:
    """[N]: the class whose probability in `logits` [N, classes], times its weight, is largest."""
    return (logits + torch.tensor(class_weights, dtype=torch.float64).log().float()).argmax(1)


def prediction_table(
    dataset: Dataset, logits: Tensor, predicted: Tensor, classes: list[str], parts: Tensor | None
) -> pd.DataFrame:
    """A row per node. `label` is the one in the input, and `split` is given for the training graph only."""
    probabilities = logits.softmax(1).double().numpy()
    table = {
        "id": dataset.node_ids,
        "prediction": pd.Categorical.from_codes(predicted.numpy(), classes),
        "confidence": probabilities[np.arange(len(predicted)), predicted.numpy()].round(4),
        "label": pd.Categorical.from_codes(dataset.data.y.numpy(), dataset.class_names),
    }
    if parts is not None:
        table["split"] = pd.Categorical.from_codes(parts.numpy(), PARTS)
    by_class = pd.DataFrame(
        probabilities.round(6, out=probabilities), columns=[f"p_{name}" for name in classes]
    )
    return pd.concat([pd.DataFrame(table), by_class], axis=1)


def write_table(table: pd.DataFrame, path: Path | None) -> None:
    """Write CSV, or by the suffix TSV or Parquet. With no `path`, write CSV to stdout."""
    if path is None:
        sys.stdout.flush()
        _write_text(table, sys.stdout.buffer, ",")
        return
    suffix = folder.table_suffix(path)
    with folder.atomic(path) as draft:
        if suffix == ".parquet":
            table.to_parquet(draft, index=False)
        else:
            with folder.COMPRESSIONS.get(path.suffix.lower(), open)(draft, "wb") as file:
                _write_text(table, file, "\t" if suffix == ".tsv" else ",")


def is_escaped(table: pd.DataFrame) -> bool:
    """Whether a text file of `table` would differ from it, so that its ids would no longer join."""
    return any(
        _is_formula(table[name].astype("string")).any() for name in table.select_dtypes(exclude="number")
    )


def _is_formula(cells: pd.Series) -> pd.Series:
    return cells.str.match(_FORMULA, na=False) & ~cells.str.fullmatch(_NUMBER, na=False)


def _write_text(table: pd.DataFrame, file: IO[bytes], separator: str) -> None:
    """A cell that a spreadsheet would take for a formula gets an apostrophe in front.

    Arrow writes numbers ten times as fast as pandas. It quotes all text or none.
    """
    table = table.copy(deep=False)
    needs_quotes = table.columns.str.contains(_CELL_BREAK).any()
    for name in table.select_dtypes(exclude="number"):
        cells = table[name].astype("string")
        table[name] = cells.mask(_is_formula(cells), "'" + cells)
        needs_quotes |= cells.str.contains(_CELL_BREAK, na=False).any()
    options = pyarrow.csv.WriteOptions(
        include_header=False, delimiter=separator, quoting_style="needed" if needs_quotes else "none"
    )
    pyarrow.csv.write_csv(pa.table({name: [name] for name in table.columns}), file, options)
    pyarrow.csv.write_csv(pa.Table.from_pandas(table, preserve_index=False), file, options)
