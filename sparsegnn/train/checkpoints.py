"""The formats of a checkpoint and of `trials.json`, from which a job resumes."""

import hashlib
import json
import math
import warnings
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from sparsegnn.data import Dataset
from sparsegnn.data.errors import Wording, option, phrase
from sparsegnn.train import folder
from sparsegnn.train.job import State, Weights
from sparsegnn.train.judge import Scores
from sparsegnn.train.recipes import Recipe, Settings, TrainError
from sparsegnn.train.saved_run import fingerprint
from sparsegnn.train.storage import read_run, write_tensors
from sparsegnn.train.trainer import Epoch
from sparsegnn.train.trials import Outcome, Trial

# Version 1 has no checksum, and no hash of the ids and class names. Versions 1 and 2 have no outcomes, metric or hash
# of the edge statistics, and keep the weights of the best trial alone.
CHECKPOINT_VERSION = 3


def starting_state(path: Path, dataset: Dataset, settings: Settings, overwrite: bool, resume: bool) -> State:
    """What the job has already done in the folder `path`, if it is to `resume`."""
    names = json.dumps([list(map(str, dataset.node_ids.tolist())), dataset.class_names])
    request = settings.flat() | {
        "data": fingerprint(dataset),
        "names": hashlib.sha256(names.encode()).hexdigest(),
    }
    if dataset.edge_statistics is not None:
        request["statistics"] = hashlib.sha256(dataset.edge_statistics.contiguous().numpy().data).hexdigest()
    if resume and (path / folder.CHECKPOINT).exists():
        return _read_checkpoint(path / folder.CHECKPOINT, request, dataset)
    if resume and not overwrite and (path / folder.TRIALS).exists():
        return _saved_state(path, request, dataset)
    return State(request)


def write_checkpoint(path: Path, state: State) -> None:
    """Replace the checkpoint in the folder `path`."""
    kept = [(f"kept{place}", weights) for place, weights in state.kept.items()]
    groups = [*kept, ("best", state.best), ("current", state.current), *state.adam.items()]
    tensors = {
        f"{group}/{name}": tensor.detach().to("cpu", copy=True).contiguous()
        for group, weights in groups
        for name, tensor in weights.items()
    }
    header = trials_json(state)
    with folder.writing(path):
        metadata = {"sparsegnn": header, "sha256": _checksum(header, tensors)}
        write_tensors(path / folder.CHECKPOINT, tensors, metadata)


def trials_json(state: State) -> str:
    """What was asked for, and every trial's epochs: a checkpoint's header, and a saved run's `trials.json`."""
    trials = [vars(trial) | {"recipe": asdict(trial.recipe)} for trial in state.trials]
    outcomes = [vars(outcome) for outcome in state.outcomes]
    return json.dumps(
        {
            "version": CHECKPOINT_VERSION,
            "job": state.request,
            "metric": state.metric,
            "trials": trials,
            "outcomes": outcomes,
        }
    )


def _parse_trials(header: dict[str, Any], request: dict[str, Any], dataset: Dataset) -> State:
    state = State(dict(header["job"]))
    for trial in header["trials"]:
        history = [Epoch(*epoch) for epoch in trial["history"]]
        state.trials.append(Trial(**trial | {"recipe": Recipe(**trial["recipe"]), "history": history}))
    if header["version"] < 3:
        state.metric = _metric_before_version_3(dataset, request)
        state.outcomes = _outcomes_of_trials(state.trials, len(dataset.class_names))
        state.request |= {name: request[name] for name in request.keys() & {"statistics"}}
        return state
    state.metric = header["metric"]
    for stored in header["outcomes"]:
        outcome = Outcome(**stored)
        outcome.scores = Scores(*outcome.scores)
        outcome.baselines = {name: Scores(*scores) for name, scores in outcome.baselines.items()}
        outcome.members = [(name, weight) for name, weight in outcome.members]
        outcome.label_free = outcome.label_free and Scores(*outcome.label_free)
        state.outcomes.append(outcome)
    return state


def _metric_before_version_3(dataset: Dataset, request: dict[str, Any]) -> str:
    """Such a job goes on with the metric of the scores that it has."""
    splits = [dataset.split(run, request["seed"]) for run in range(request["runs"])]
    both = all(
        len(dataset.data.y[mask].unique()) == 2 for split in splits for mask in (split.val, split.test)
    )
    return "roc_auc" if both and len(dataset.class_names) == 2 else "accuracy"


def _outcomes_of_trials(trials: list[Trial], classes: int) -> list[Outcome]:
    """Before version 3, a run came to its best trial."""
    scored = [place for place, trial in enumerate(trials) if not math.isnan(trial.test)]
    outcomes = []
    for run, places in groupby(scored, lambda place: trials[place].run):
        best = max(places, key=lambda place: trials[place].validation_key)
        outcomes.append(Outcome(run, best, Scores(trials[best].val, trials[best].test), [1.0] * classes))
    return outcomes


def _read_checkpoint(path: Path, request: dict[str, Any], dataset: Dataset) -> State:
    def damaged(cause: object) -> TrainError:
        return TrainError(f"{path} is damaged: {cause}; remove it to start again")

    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        header = json.loads(metadata["sparsegnn"])
        has_checksum = header["version"] != 1 or "sha256" in metadata
        if header["version"] > CHECKPOINT_VERSION:
            raise TrainError(f"{path} needs a newer sparsegnn")
        if has_checksum and metadata["sha256"] != _checksum(metadata["sparsegnn"], tensors):
            raise damaged("its checksum does not match its contents")
        state = _parse_trials(header, request, dataset)
        for key, tensor in tensors.items():
            group, name = key.split("/")
            _group(state, group)[name] = tensor
    except TrainError:
        raise
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise damaged(error) from error
    if not has_checksum:
        state.request["names"] = request["names"]
        if request["data"] != state.request.get("data") == fingerprint(dataset, sampled=True):
            raise TrainError(
                f"cannot resume from {path}: the release that wrote it hashed only a sample of these "
                "features, so it cannot show that they are unchanged; finish with that release, or remove it"
            )
    if difference := _difference(state.request, request):
        raise TrainError(f"cannot resume from {path}: ", difference)
    if header["version"] < 3 and request["model"] == "auto":
        warnings.warn(
            f"{path} is from a release whose auto had other recipes, so the job starts again", stacklevel=2
        )
        return State(request)
    if not has_checksum:
        warnings.warn(
            f"{path} is from a release that wrote no checksum, so damage may go unseen", stacklevel=2
        )
    return state


def _group(state: State, name: str) -> Weights:
    """Where the tensors of the checkpoint's group `name` belong."""
    if name.isdigit():
        return state.adam.setdefault(int(name), {})
    if name.startswith("kept"):
        return state.kept.setdefault(int(name.removeprefix("kept") or state.best_outcome().trial), {})
    return {"best": state.best, "current": state.current}[name]


def _saved_state(path: Path, request: dict[str, Any], dataset: Dataset) -> State:
    """A restart may come after the job was saved. It then has nothing left to train or to write."""
    try:
        state = _parse_trials(json.loads((path / folder.TRIALS).read_bytes()), request, dataset)
    except (ValueError, KeyError, TypeError):
        state = State()
    if state.request != request:
        folder.require_vacant(path)
    if not folder.holds_finished_run(path):  # Ctrl-C came before its first checkpoint
        return State(request)
    state.saved = read_run(path).model
    return state


def _difference(then: dict[str, Any], now: dict[str, Any]) -> str | Wording | None:
    """The first way in which two requests differ, in words."""
    hashed = {
        "data": "the data has changed",
        "statistics": "the data has changed",
        "names": "the data's node ids or class names have changed",
    }
    for name in sorted(then.keys() | now.keys()):
        if then.get(name) != now.get(name):
            return hashed.get(
                name, phrase(option(name), f" was {then.get(name)}, and is now {now.get(name)}")
            )
    return None


def _checksum(header: str, tensors: Weights) -> str:
    digest = hashlib.sha256(header.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
