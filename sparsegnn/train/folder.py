"""The files of a run's folder: who may write them, and how they are replaced without loss.

A new run is written into a draft folder. Renaming that to `INCOMING` is the one step that makes it the folder's
run. Its files then move into place one by one. Readers look in `INCOMING` first, and the next job finishes a
move that was cut short. Nothing here imports torch.
"""

import bz2
import gzip
import json
import lzma
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from sparsegnn.data.errors import Wording, option, phrase
from sparsegnn.train.recipes import TrainError

DESCRIPTION = "run.json"
WEIGHTS = "weights.safetensors"
CHECKPOINT = "checkpoint.safetensors"
TRIALS = "trials.json"
PREDICTIONS = "predictions.csv"
EXACT_PREDICTIONS = "predictions.parquet"
HISTORY = "history.csv"
EDGES = "learned_edges.csv"
EXACT_EDGES = "learned_edges.parquet"
CURVES = "curves.png"
CONFUSION = "confusion.png"
EMBEDDING = "embedding.png"
RESULTS = (
    DESCRIPTION,
    WEIGHTS,
    TRIALS,
    PREDICTIONS,
    EXACT_PREDICTIONS,
    HISTORY,
    EDGES,
    EXACT_EDGES,
    CURVES,
    CONFUSION,
    EMBEDDING,
)
COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}

LOCK = ".sparsegnn.lock"
INCOMING = ".sparsegnn-incoming"
DRAFT_PREFIX = ".partial-"
_RANDOM = "[a-z0-9_]" * 8  # matches what `tempfile` adds to a prefix
LOCK_WAIT_SECONDS = 1.0  # another command may hold the lock for a moment, only to see whether it is free
_ANOTHER_OUT = phrase("choose another ", option("out", ...))


def locate(folder: Path, name: str) -> Path:
    """Where the file `name` of the folder's run is now."""
    incoming = folder / INCOMING / name
    return incoming if incoming.exists() else folder / name


def holds_finished_run(folder: Path) -> bool:
    """Whether there is a run that Ctrl-C did not cut short. One that cannot be read counts as finished."""
    description = locate(folder, DESCRIPTION)
    try:
        return json.loads(description.read_bytes())["summary"]["interrupted"] is not True
    except (OSError, ValueError, LookupError, TypeError):
        return description.exists()


def require_run(folder: Path) -> None:
    """Refuse a folder without a saved run."""
    if not locate(folder, DESCRIPTION).is_file():
        if (folder / CHECKPOINT).exists():
            hint = phrase("finish it with ", Wording("fit(..., resume=True)", "train --resume"))
        else:
            hint = phrase("make one with ", Wording("fit(..., out=...)", "sparsegnn train --out DIR"))
        raise TrainError(f"{folder} holds no saved run; ", hint)


def require_vacant(folder: Path, names: Collection[str] = RESULTS) -> None:
    """Refuse a folder that has a file with one of `names`."""
    for name in names:
        if (folder / name).exists():
            raise TrainError(
                f"{folder} already holds {name}; ", _ANOTHER_OUT, ", or pass ", option("overwrite", True)
            )


def table_suffix(path: Path) -> str:
    """The format that `path` asks for: ".csv", ".tsv" or ".parquet". Any other is refused."""
    compressed = path.suffix.lower() in COMPRESSIONS
    suffix = Path(path.stem if compressed else path.name).suffix.lower()
    if suffix in (".csv", ".txt", ""):
        return ".csv"
    if suffix == ".tsv" or (suffix == ".parquet" and not compressed):
        return suffix
    raise TrainError(f"cannot write {path.name}: ", option("out"), " takes a .csv, .tsv or .parquet file")


def check_table(path: Path, overwrite: bool) -> None:
    """Refuse to write a table to a file that is there already, belongs to a run, or is of an unknown format."""
    if not overwrite:
        require_vacant(path.parent, [path.name])
    protect_runs(path)
    table_suffix(path)


def protect_inputs(output: Path, inputs: Collection[Path]) -> None:
    """Refuse to replace one of `inputs`, under any name or through any link."""
    for source in inputs:
        if output.exists() and source.exists() and output.samefile(source):
            raise TrainError(f"writing {output} would replace the input {source}; ", _ANOTHER_OUT)


def protect_runs(output: Path) -> None:
    """Refuse to replace a single file of a saved run, also through a link."""
    target = Path(os.path.realpath(output))
    if target.name in (*RESULTS, CHECKPOINT) and locate(target.parent, DESCRIPTION).exists():
        raise TrainError(f"writing {output} would damage the run in {target.parent}; ", _ANOTHER_OUT)


def check(folder: Path | None, overwrite: bool, resume: bool) -> None:
    """Refuse early, and changing no run, a job that `claimed` would refuse whatever its data."""
    if folder is None:
        if resume:
            raise TrainError(option("resume", True), " needs the ", option("out"), " folder of the job")
        return
    with writing(folder):
        if (folder / LOCK).exists():
            _lock(folder).release()
        _require_permission(folder, overwrite, resume)
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=existing).close()


@contextmanager
def claimed(folder: Path, overwrite: bool, resume: bool, inputs: Collection[Path]) -> Iterator[None]:
    """Keep other jobs out of `folder`, and clear up after one that was killed there."""
    with writing(folder):
        for path in _managed_files(folder):
            protect_inputs(path, inputs)
            if path.is_symlink():
                protect_runs(path)
            if path.is_dir() and path.parent == folder:
                raise TrainError(f"cannot write to {path}: it is a folder")
        check(folder, overwrite=True, resume=False)
        folder.mkdir(parents=True, exist_ok=True)
        lock = _lock(folder)
    try:
        with writing(folder):
            _remove_drafts(_all_drafts(folder))
            _move_in(folder)
        _require_permission(folder, overwrite, resume)
        yield
    finally:
        lock.release()


@contextmanager
def replacing_run(folder: Path) -> Iterator[Path]:
    """An empty folder in which to write a run. If the block ends well, that replaces the run in `folder`."""
    with writing(folder), tempfile.TemporaryDirectory(dir=folder, prefix=DRAFT_PREFIX) as private:
        draft = Path(private, INCOMING)
        draft.mkdir()
        yield draft
        for path in draft.iterdir():
            _copy_permissions(folder / path.name, path)
        _flush_names(draft)
        draft.replace(folder / INCOMING)
        _flush_names(folder)
        _move_in(folder)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A file of the same name to write, which replaces `path` if the block ends well.

    A link stays a link, and the file keeps its permissions. A device or a pipe is written directly.
    """
    if path.exists() and not path.is_file():
        yield path
        return
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f"{DRAFT_PREFIX}{zlib.crc32(os.fsencode(target.name)):08x}-"  # others' drafts may be in use
    _remove_drafts(target.parent.glob(prefix + _RANDOM))
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=prefix) as private:
        draft = Path(private, path.name)
        draft.touch()
        default_mode = draft.stat().st_mode
        yield draft
        draft.chmod(default_mode)  # safetensors would leave its files unreadable to other users
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        _copy_permissions(target, draft)
        draft.replace(target)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk and the like into a `TrainError` that names `path`, rather than a draft."""
    try:
        yield
    except OSError as error:
        raise TrainError(f"cannot write to {path}: {error.strerror or error}") from error


def _lock(folder: Path) -> filelock.BaseFileLock:
    """The lock, held. The system frees it when its process dies, so the file that stays behind is harmless."""
    lock = filelock.FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=LOCK_WAIT_SECONDS)
    except filelock.Timeout:
        raise TrainError(f"another job is using {folder}; wait for it, or ", _ANOTHER_OUT) from None
    return lock


def _require_permission(folder: Path, overwrite: bool, resume: bool) -> None:
    if overwrite:
        return
    if (folder / CHECKPOINT).exists():
        if not resume:
            raise TrainError(
                f"{folder} holds an unfinished run; pass ",
                option("resume", True),
                " to go on, or ",
                option("overwrite", True),
                " to start again",
            )
    elif not (resume and locate(folder, TRIALS).exists()):  # which will tell whether it is the same job
        require_vacant(folder)


def _managed_files(folder: Path) -> list[Path]:
    """All that a job may replace or remove."""
    named = [folder / name for name in (*RESULTS, CHECKPOINT, LOCK)]
    drafted = [path for draft in _all_drafts(folder) for path in draft.rglob("*")]
    return [*named, *drafted, *folder.glob(f"{INCOMING}/*")]


def _all_drafts(folder: Path) -> list[Path]:
    """The draft folders of whole runs, and those of single files."""
    return [*folder.glob(DRAFT_PREFIX + _RANDOM), *folder.glob(f"{DRAFT_PREFIX}{_RANDOM}-{_RANDOM}")]


def _move_in(folder: Path) -> None:
    """Put the files of `INCOMING` in place. This can be cut short anywhere, and called again."""
    incoming = folder / INCOMING
    if not incoming.exists():
        return
    names = [name for name in RESULTS if (incoming / name).exists()]
    if DESCRIPTION in names:  # it moves first, so `names` is still the whole of the new run
        obsolete = [name for name in RESULTS if name not in names]
        if holds_finished_run(folder):
            obsolete.append(CHECKPOINT)
        for name in obsolete:
            (folder / name).unlink(missing_ok=True)
    for name in names:
        if (folder / name).is_symlink():  # perhaps to another disk, where a rename cannot reach
            with atomic(folder / name) as draft:
                draft.write_bytes((incoming / name).read_bytes())
            (incoming / name).unlink()
        else:
            (incoming / name).replace(folder / name)
    shutil.rmtree(incoming)


def _remove_drafts(drafts: Iterable[Path]) -> None:
    for draft in drafts:
        shutil.rmtree(draft, ignore_errors=True)


def _copy_permissions(old: Path, new: Path) -> None:
    if old.is_file():
        shutil.copymode(old, new)
        if hasattr(os, "chown"):
            status = old.stat()
            with suppress(OSError):  # anyone may pass a file to a group of theirs, only root to a user
                os.chown(new, -1, status.st_gid)
                os.chown(new, status.st_uid, -1)


def _flush_names(folder: Path) -> None:
    """Make renames outlast a power cut, on the systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
