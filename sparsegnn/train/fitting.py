"""`fit`: what `sparsegnn train` does."""

from collections.abc import Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Data

from sparsegnn.data import Dataset, read
from sparsegnn.train import checkpoint, folder, ranks, reports, saving
from sparsegnn.train.devices import on_host, working_on
from sparsegnn.train.job import Job, Progress
from sparsegnn.train.results import Interrupted, Result
from sparsegnn.train.settings import Settings


def default_model(dataset: Dataset) -> str:
    """The published baseline for the benchmarks and a PyG `Data`, and a search for the user's own files."""
    return "gcn" if dataset.kind in ("bundled", "planetoid", "data") else "auto"


def fit(
    data: Data | Dataset | str | PathLike[str] = "cora",
    model: str | None = None,
    *,
    runs: int = 1,
    seed: int = 0,
    device: str | torch.device = "cpu",
    batch_size: int | None = None,
    fanout: Sequence[int] | None = None,
    time_budget: float | None = None,
    out: str | PathLike[str] | None = None,
    overwrite: bool = False,
    resume: bool = False,
    progress: Progress | None = None,
    **recipe: Any,
) -> Result:
    """Train a node classifier. Epochs, recipes and the model returned are all chosen on validation nodes.

    Args:
        data: A PyG `Data`, a bundled graph's name, a path, or for tables the `Dataset` from `data.read`.
        model: A key of `RECIPES`, or "auto" to try several. Default: "auto" for your own files, else "gcn".
        runs: Repeats, with the seeds `seed`, `seed + 1` and so on, each on the next split.
        batch_size: Seed nodes per step, over all ranks. Default: the whole graph at once.
        fanout: Neighbours sampled per layer, -1 for all. It sets the number of layers. Default: 10, 10.
        time_budget: Seconds of epochs per run. Default: 240 for "auto", else no limit.
        out: A folder for the model, predictions and plots. An earlier run there needs `overwrite`.
        resume: Go on from the checkpoint in `out`, or start if there is none.
        progress: Called with the `Trial` and its count of epochs after each batch or epoch, and when it ends.
        **recipe: Fields of `Recipe` to override, such as `epochs`, `hidden` or `learn_edges`.

    Raises:
        TrainError, DataError: The job cannot be done as asked.
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that carries the best result so far.
    """
    dataset = on_host(data if isinstance(data, Dataset) else read(data))
    settings = Settings(
        model=model or default_model(dataset),
        runs=runs,
        seed=seed,
        batch_size=batch_size,
        fanout=None if fanout is None else list(fanout),
        time_budget=time_budget,
        overrides={name: value for name, value in recipe.items() if value is not None},
    )
    with working_on(device) as device:
        with ranks.joined(device):
            first, state, save = ranks.rank() == 0, checkpoint.State(), None
            path = Path(out).expanduser() if first and out is not None else None
            resumes = first and folder.prepare(path, overwrite, resume)
            if path is not None:
                job = settings.flat() | {"data": saving.fingerprint(dataset)}
                if resumes:
                    state = checkpoint.read(path / folder.CHECKPOINT, job)
                save = partial(checkpoint.write, path / folder.CHECKPOINT, job)
            result = Job(
                dataset, settings, device, ranks.from_first(state), save, progress if first else None
            ).run()
        if path is not None:
            if not (overwrite or resume):
                folder.require_vacant(path)  # again: another job may have finished there meanwhile
            for name in folder.REPORTS:
                (path / name).unlink(missing_ok=True)
            saving.write(result, path, job["data"])
            reports.write(result, path, device)
            if not result.interrupted:
                (path / folder.CHECKPOINT).unlink(missing_ok=True)
    if result.interrupted:
        raise Interrupted(result)
    return result
