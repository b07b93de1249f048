"""`predict`: a saved run on its own graph, or on a newer one."""

import copy
from dataclasses import replace
from os import PathLike
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor
from torch_geometric.data import Data

from sparsegnn.data import Dataset, TableOptions, read
from sparsegnn.nn import TrainableAdjacency
from sparsegnn.train import devices, folder, storage
from sparsegnn.train.features import Scaling
from sparsegnn.train.recipes import TrainError
from sparsegnn.train.reports import prediction_table, write_table
from sparsegnn.train.views import infer


def predict(
    run: str | PathLike[str],
    data: Data | str | PathLike[str] | None = None,
    options: TableOptions | None = None,
    *,
    device: str | torch.device = "cpu",
    out: str | PathLike[str] | None = None,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Label every node with the model saved in the folder `run`.

    Args:
        data: A graph with the same columns as in training. Default: the files trained on, as they are now.
        options: For tables: where the node table is. Columns default to those of training.
        out: A .csv, .tsv or .parquet file for the table. It may be neither an input nor a file of a run.
        overwrite: Replace `out` if it exists.

    Returns:
        The columns id, prediction, confidence and label, and on the unchanged training graph also split.
        `attrs["notes"]` lists what a user should know about the graph.

    >>> import tempfile
    >>> from torch_geometric.datasets import KarateClub
    >>> from sparsegnn.train import fit, predict
    >>> data = KarateClub()[0]
    >>> del data.train_mask  # so that `fit` draws a split
    >>> with tempfile.TemporaryDirectory() as run:
    ...     result = fit(data, epochs=5, out=run)
    ...     table = predict(run, data)
    >>> len(table), list(table.columns)
    (34, ['id', 'prediction', 'confidence', 'label', 'split'])
    """
    run_folder = Path(run).expanduser()
    path = None if out is None else Path(out).expanduser()
    if path is not None and not overwrite:
        folder.require_vacant(path.parent, [path.name])
    with devices.working_on(device, "free some, or use a larger machine") as device:
        saved = storage.read_run(run_folder)
        dataset = _dataset(saved, data, options or TableOptions())
        if path is not None:
            run_files = [folder.locate(run_folder, name) for name in (folder.DESCRIPTION, folder.WEIGHTS)]
            folder.protect_inputs(path, [*dataset.files, *run_files])
            folder.protect_runs(path)
        table = _label(saved, dataset, device, expect_unchanged=data is None)
        if path is not None:
            with folder.writing(path):
                write_table(table, path)
    return table


def _label(
    saved: storage.SavedRun, dataset: Dataset, device: torch.device, expect_unchanged: bool
) -> pd.DataFrame:
    model = saved.model
    unchanged = saved.was_trained_on(dataset)
    graph = copy.copy(dataset.data)
    notes = list(dataset.notes)
    if expect_unchanged and not unchanged:
        notes.append("the data has changed since training")
    expected = model.inputs.width if isinstance(model.inputs, Scaling) else 0
    if graph.num_node_features != expected:
        raise TrainError(
            f"{dataset.name} has {graph.num_node_features:,} features, but the model takes {expected:,}"
        )
    if saved.node_ids is not None:
        graph.places = torch.tensor(
            pd.Index(saved.node_ids).get_indexer(list(map(str, dataset.node_ids.tolist())))
        )
        if 2 * (new := int((graph.places < 0).sum())) > graph.num_nodes and not expected:
            raise TrainError(
                f"this model had no features and knows nodes by their ids, but {new:,} of the "
                f"{graph.num_nodes:,} ids in {dataset.name} are new; train on this graph instead"
            )
        if new:
            notes.append(f"nodes that were not in the training graph: {new:,}")
    if saved.learned is not None:
        model.network.adjacency = _with_learned_weights(
            *saved.learned, model.trainable(graph), graph.places, len(saved.parts)
        )
    sizes = devices.Sizes.of(graph, len(saved.classes))
    piecewise = saved.sampled or devices.full_batch_bytes(model.recipe, sizes) > devices.free_bytes(device)
    logits = infer(model.to(device), graph, device, piecewise=piecewise)
    table = prediction_table(dataset, logits, saved.classes, saved.parts if unchanged else None)
    table.attrs["notes"] = notes
    return table


def _dataset(
    saved: storage.SavedRun, data: Data | str | PathLike[str] | None, options: TableOptions
) -> Dataset:
    if data is None:
        if saved.source is None:
            raise TrainError("this run was trained on a graph in memory, so name the graph to label")
        given = {name: value for name, value in vars(options).items() if value != getattr(TableOptions, name)}
        data = saved.source
        options = replace(saved.options, **given)
    return devices.on_host(read(data, options, saved.encoding))


@torch.no_grad()
def _with_learned_weights(
    indices: Tensor, raw_weight: Tensor, adjacency: TrainableAdjacency, places: Tensor, old_nodes: int
) -> TrainableAdjacency:
    """`adjacency` with the learned weight on each edge that training saw. New edges keep the weight given."""
    ends = places[adjacency.indices]
    if torch.equal(ends, indices):  # this keeps repeated edges apart
        adjacency.raw_weight.copy_(raw_weight)
    elif len(raw_weight):
        known, order = (indices[0] * old_nodes + indices[1]).sort()
        keys = ends[0] * old_nodes + ends[1]
        place = torch.searchsorted(known, keys).clamp(max=len(known) - 1)
        found = (known[place] == keys) & (ends >= 0).all(0)
        adjacency.raw_weight[found] = raw_weight[order[place[found]]]
    return adjacency
