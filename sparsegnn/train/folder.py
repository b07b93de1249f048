"""The files of a run's folder, and when they may be replaced."""

import tempfile
from pathlib import Path

from sparsegnn.train.recipes import TrainError

DESCRIPTION = "run.json"
WEIGHTS = "weights.safetensors"
CHECKPOINT = "checkpoint.safetensors"
PREDICTIONS = "predictions.csv"
HISTORY = "history.csv"
EDGES = "learned_edges.csv"
CURVES, CONFUSION, EMBEDDING = "curves.png", "confusion.png", "embedding.png"
REPORTS = (PREDICTIONS, HISTORY, EDGES, CURVES, CONFUSION, EMBEDDING)
RESULTS = (DESCRIPTION, WEIGHTS, *REPORTS)


def require_run(path: Path) -> None:
    if not (path / DESCRIPTION).is_file():
        unfinished = (path / CHECKPOINT).exists()
        hint = "finish it with train --resume" if unfinished else "make one with sparsegnn train --out DIR"
        raise TrainError(f"{path} holds no saved run; {hint}")


def require_vacant(path: Path, names: tuple[str, ...] = RESULTS) -> None:
    for name in names:
        if (path / name).exists():
            raise TrainError(f"{path} already holds {name}; choose another --out, or pass --overwrite")


def prepare(path: Path | None, overwrite: bool, resume: bool) -> bool:
    """Make sure before training that the run can be saved. Returns whether to resume from a checkpoint."""
    if path is None:
        if resume:
            raise TrainError("--resume needs the --out folder of the job")
        return False
    unfinished = (path / CHECKPOINT).exists()
    if unfinished and not (resume or overwrite):
        raise TrainError(
            f"{path} holds an unfinished run; pass --resume to go on, or --overwrite to start again"
        )
    if not (overwrite or unfinished):
        require_vacant(path)
    existing = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise TrainError(f"cannot write to {path}: {error.strerror}") from error
    return unfinished and resume
