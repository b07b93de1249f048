"""`fit`: what `sparsegnn train` does."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Data

from sparsegnn.data import Dataset, read
from sparsegnn.train import devices, folder, ranks, reports, storage
from sparsegnn.train.job import Job, Progress, State
from sparsegnn.train.recipes import Settings
from sparsegnn.train.results import Interrupted, Result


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
        out: A folder for the model, predictions and plots. It is locked while the job runs.
        overwrite: Replace an earlier run in `out`, once this one has finished.
        resume: Go on from the checkpoint in `out`, or start if there is none. If this very job has finished
            there, return its result.
        progress: Called with the `Trial` and its count of epochs after each batch or epoch, and when it ends.
        **recipe: Fields of `Recipe` to override, such as `epochs`, `hidden` or `learn_edges`.

    Raises:
        TrainError, DataError: The job cannot be done as asked.
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that carries the best result so far.

    >>> import sparsegnn
    >>> data = sparsegnn.load("cora")
    >>> result = sparsegnn.fit(data, "gcn", epochs=30, lr=0.05)
    >>> result.test > 0.7  # accuracy on the test nodes
    True
    >>> result.model(data.x, data.edge_index).shape  # logits [N, classes]
    torch.Size([2708, 7])
    """
    dataset = devices.on_host(data if isinstance(data, Dataset) else read(data))
    settings = Settings(
        model=model or default_model(dataset),
        runs=runs,
        seed=seed,
        batch_size=batch_size,
        fanout=None if fanout is None else list(fanout),
        time_budget=time_budget,
        overrides={name: value for name, value in recipe.items() if value is not None},
    )
    path = None if out is None else Path(out).expanduser()
    hint = devices.SAMPLING_HINT if batch_size is None else devices.SMALLER_BATCHES_HINT
    with devices.working_on(device, hint) as device, ExitStack() as claim:

        def start() -> State:
            if path is None:
                folder.check(path, overwrite, resume)
                return State()
            claim.enter_context(folder.claimed(path, overwrite, resume, dataset.files))
            return storage.starting_state(path, dataset, settings, overwrite, resume)

        with ranks.joined(device):
            if ranks.rank() > 0:
                path = progress = None
            state = ranks.run_on_rank_zero(start)
            save = None if path is None else partial(storage.write_checkpoint, path)
            result = Job(dataset, settings, device, state, save, progress).run()
        saved = path is not None and _save(result, state, path, device)
    if result.interrupted:
        raise Interrupted(result, saved)
    return result


def _save(result: Result, state: State, path: Path, device: torch.device) -> bool:
    """Returns whether the folder now holds `result`. Only a finished run may replace a finished one."""
    if result.interrupted and folder.holds_finished_run(path):
        return False
    if not state.finished:
        with folder.replacing_run(path) as draft:
            storage.write_run(result, draft, state.request["data"], storage.trials_json(state))
            reports.write_reports(result, draft, device)
    return True
