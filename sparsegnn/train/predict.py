"""`predict`: a saved run on its own graph, or on a newer one."""

from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from sparsegnn.data import TableOptions
from sparsegnn.train import devices, folder, labelling, storage
from sparsegnn.train.tables import is_escaped, write_table


def predict(
    run: str | PathLike[str],
    data: Any = None,
    options: TableOptions | None = None,
    *,
    device: str | torch.device = "cpu",
    out: str | PathLike[str] | None = None,
    overwrite: bool = False,
    **tables: Any,
) -> pd.DataFrame:
    """Label every node with the model saved in the folder `run`.

    Args:
        data: A graph with the same columns as in training, in any form that `fit` takes. Default: the files
            trained on, as they are now.
        options: The `tables`, as one object.
        out: A .csv, .tsv or .parquet file for the table. It may be neither an input nor a file of a run.
            If a text file has cells that are escaped for spreadsheets, NAME.exact.parquet is written beside it.
        overwrite: Replace `out` if it exists.
        **tables: Fields of `TableOptions`, such as `nodes`. Columns default to those of training.

    Returns:
        The columns id, prediction, confidence and label, on the unchanged training graph also split, and then
        each class's probability as p_CLASS. `attrs["notes"]` says how the graph was read, and `attrs["warnings"]`
        has the reasons for doubt, each of which is also issued as a `ResultWarning`. `attrs["files"]` lists
        what was written.

    >>> import tempfile
    >>> import sparsegnn
    >>> from torch_geometric.datasets import KarateClub
    >>> data = KarateClub()[0]
    >>> del data.train_mask  # so that `fit` draws a split
    >>> with tempfile.TemporaryDirectory() as run:
    ...     result = sparsegnn.fit(data, epochs=5, out=run)
    ...     table = sparsegnn.predict(run, data)
    >>> len(table), list(table.columns[:6])
    (34, ['id', 'prediction', 'confidence', 'label', 'split', 'p_0'])
    """
    options = (options or TableOptions()).updated(labelling.table_options(tables))
    run_folder = Path(run).expanduser()
    path = None if out is None else Path(out).expanduser()
    if path is not None:
        folder.check_table(path, overwrite)
    with devices.working_on(device, labelling.MEMORY_HINT) as device:
        saved = storage.read_run(run_folder)
        dataset = labelling.newer_dataset(saved, data, options)
        inputs = [
            *dataset.files,
            *(folder.locate(run_folder, name) for name in (folder.DESCRIPTION, folder.WEIGHTS)),
        ]
        if path is not None:
            folder.protect_inputs(path, inputs)
        table = labelling.label(saved, dataset, device, expect_unchanged=data is None)
        files = [] if path is None else _write(table, path, inputs, overwrite)
    table.attrs["files"] = list(map(str, files))
    labelling.warn(table.attrs["warnings"])
    return table


def _write(table: pd.DataFrame, path: Path, inputs: list[Path], overwrite: bool) -> list[Path]:
    files = [path]
    is_text_file = folder.table_suffix(path) != ".parquet" and (path.is_file() or not path.exists())
    exact = path.with_suffix(".exact.parquet")
    if is_text_file and (
        is_escaped(table) or (overwrite and exact.exists())
    ):  # an earlier copy would be stale
        folder.check_table(exact, overwrite)
        folder.protect_inputs(exact, inputs)
        files.append(exact)
    for file in files:
        with folder.writing(file):
            write_table(table, file)
    return files
