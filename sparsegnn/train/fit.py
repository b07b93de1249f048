"""`fit`: what `sparsegnn train` does."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Data

from sparsegnn.data import Dataset, TableOptions, read
from sparsegnn.train import checkpoints, devices, folder, labelling, ranks, reports, storage
from sparsegnn.train.job import Job, Progress, State
from sparsegnn.train.recipes import Settings, TrainError
from sparsegnn.train.results import Interrupted, Result


def fit(
    data: Any = "cora",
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
    **options: Any,
) -> Result:
    """Train a node classifier. Epochs, recipes and the model returned are all chosen on validation nodes.

    Args:
        data: A path, a DataFrame of edges, a networkx graph, a SciPy matrix, a PyG `Data`, a bundled graph's
            name, or a `Dataset` from `data.read`.
        model: A key of `RECIPES`, or "auto" for an ensemble of the best of several. Default: "gcn" for a `Data`
            and the citation graphs, else "auto".
        runs: Repeats, with the seeds `seed`, `seed + 1` and so on, each on the next split.
        batch_size: Seed nodes per step, over all ranks. Default: the whole graph at once.
        fanout: Neighbours sampled per layer, -1 for all. It sets the number of layers. Default: 10, 10.
        time_budget: Seconds of epochs per run. Default: 240 for "auto", else no limit.
        out: A folder for the model, predictions and plots. It is locked while the job runs.
        overwrite: Replace an earlier run in `out`, once this one has finished.
        resume: Go on from the checkpoint in `out`, or start if there is none. If this very job has finished
            there, return its result.
        progress: Called with the `Trial` and its count of epochs after each batch or epoch, and when it ends.
        **options: Fields of `TableOptions`, such as `nodes` and `label`, and fields of `Recipe` to override,
            such as `epochs`, `hidden` or `learn_edges`.

    Warns:
        ResultWarning: For each of `result.warnings`, such as a likely leak or a baseline that wins.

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
    tables = {name: options.pop(name) for name in labelling.TABLE_KEYWORDS if name in options}
    if isinstance(data, Dataset) and tables:
        raise TrainError(f"a Dataset has been read already, so {next(iter(tables))} does not apply to it")
    dataset = devices.on_host(
        data if isinstance(data, Dataset) else read(data, TableOptions(**tables), seed=seed)
    )
    is_benchmark = isinstance(data, Data) or dataset.kind in ("bundled", "planetoid", "data")
    settings = Settings(
        model=model or ("gcn" if is_benchmark else "auto"),
        runs=runs,
        seed=seed,
        batch_size=batch_size,
        fanout=None if fanout is None else list(fanout),
        time_budget=time_budget,
        overrides={name: value for name, value in options.items() if value is not None},
    )
    path = None if out is None else Path(out).expanduser()
    hint = devices.SAMPLING_HINT if batch_size is None else devices.SMALLER_BATCHES_HINT
    with devices.working_on(device, hint) as device, ExitStack() as claim:

        def start() -> State:
            if path is None:
                folder.check(path, overwrite, resume)
                return State()
            claim.enter_context(folder.claimed(path, overwrite, resume, dataset.files))
            return checkpoints.starting_state(path, dataset, settings, overwrite, resume)

        with ranks.joined(device):
            if ranks.rank() > 0:
                path = progress = None
            state = ranks.run_on_rank_zero(start)
            save = None if path is None else partial(checkpoints.write_checkpoint, path)
            result = Job(dataset, settings, device, state, save, progress).run()
        saved = path is not None and _save(result, state, path)
    if result.interrupted:
        raise Interrupted(result, saved)
    labelling.warn(result.warnings)
    return result


def _save(result: Result, state: State, path: Path) -> bool:
    """Returns whether the folder now holds `result`. Only a finished run may replace a finished one."""
    if result.interrupted and folder.holds_finished_run(path):
        return False
    if state.saved is None:
        with folder.replacing_run(path) as draft:
            storage.write_run(result, draft, state.request["data"], checkpoints.trials_json(state))
            reports.write_reports(result, draft)
    return True
