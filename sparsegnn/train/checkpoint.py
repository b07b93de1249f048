"""All that an unfinished job has done, as one safetensors file with JSON in its header."""

import hashlib
import json
import math
import warnings
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sparsegnn.data import Dataset
from sparsegnn.train import folder, saving
from sparsegnn.train.recipes import Recipe, TrainError
from sparsegnn.train.results import Trial
from sparsegnn.train.settings import Settings
from sparsegnn.train.trainer import Epoch

CHECKPOINT_VERSION = 2  # version 1 has no checksum, and no hash of the ids and class names
Weights = dict[str, Tensor]


@dataclass
class State:
    request: dict[str, Any] = field(default_factory=dict)  # the settings, and hashes of the data
    trials: list[Trial] = field(default_factory=list)
    kept: Weights = field(default_factory=dict)  # of the best finished trial
    best: Weights = field(default_factory=dict)  # of the last trial's best epoch
    current: Weights = field(default_factory=dict)  # of its last epoch
    adam: dict[int, Weights] = field(default_factory=dict)  # by parameter number
    finished: bool = False  # and saved, by an earlier call

    def scored(self) -> list[Trial]:
        return [trial for trial in self.trials if not math.isnan(trial.test)]


def starting_state(path: Path, dataset: Dataset, settings: Settings, overwrite: bool, resume: bool) -> State:
    """What the job has already done in the folder `path`, if it is to `resume`."""
    names = json.dumps([list(map(str, dataset.node_ids.tolist())), dataset.class_names])
    request = settings.flat() | {
        "data": saving.fingerprint(dataset),
        "names": hashlib.sha256(names.encode()).hexdigest(),
    }
    if resume and (path / folder.CHECKPOINT).exists():
        return _read_checkpoint(path / folder.CHECKPOINT, request, dataset)
    if resume and not overwrite and (path / folder.TRIALS).exists():
        return _saved_state(path, request)
    return State(request)


def write_checkpoint(path: Path, state: State) -> None:
    """Replace the checkpoint in the folder `path`."""
    groups = [("kept", state.kept), ("best", state.best), ("current", state.current), *state.adam.items()]
    tensors = {
        f"{group}/{name}": tensor.detach().to("cpu", copy=True).contiguous()
        for group, weights in groups
        for name, tensor in weights.items()
    }
    header = trials_json(state)
    with folder.writing(path):
        metadata = {"sparsegnn": header, "sha256": _checksum(header, tensors)}
        saving.write_tensors(path / folder.CHECKPOINT, tensors, metadata)


def trials_json(state: State) -> str:
    """What was asked for, and every trial's epochs: a checkpoint's header, and a saved run's `trials.json`."""
    trials = [vars(trial) | {"recipe": asdict(trial.recipe)} for trial in state.trials]
    return json.dumps({"version": CHECKPOINT_VERSION, "job": state.request, "trials": trials})


def _parse_trials(header: dict[str, Any]) -> State:
    state = State(dict(header["job"]))
    for trial in header["trials"]:
        history = [Epoch(*epoch) for epoch in trial["history"]]
        state.trials.append(Trial(**trial | {"recipe": Recipe(**trial["recipe"]), "history": history}))
    return state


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
        state = _parse_trials(header)
        groups = {"kept": state.kept, "best": state.best, "current": state.current}
        for key, tensor in tensors.items():
            group, name = key.split("/")
            weights = state.adam.setdefault(int(group), {}) if group.isdigit() else groups[group]
            weights[name] = tensor
    except TrainError:
        raise
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise damaged(error) from error
    if not has_checksum:
        state.request["names"] = request["names"]
        if request["data"] != state.request.get("data") == saving.fingerprint(dataset, sampled=True):
            raise TrainError(
                f"cannot resume from {path}: the release that wrote it hashed only a sample of these "
                "features, so it cannot show that they are unchanged; finish with that release, or remove it"
            )
    if difference := _difference(state.request, request):
        raise TrainError(f"cannot resume from {path}: {difference}")
    if not has_checksum:
        warnings.warn(
            f"{path} is from a release that wrote no checksum, so damage may go unseen", stacklevel=2
        )
    return state


def _saved_state(path: Path, request: dict[str, Any]) -> State:
    """A restart may come after the job was saved. It then has nothing left to train or to write."""
    try:
        state = _parse_trials(json.loads((path / folder.TRIALS).read_bytes()))
    except (ValueError, KeyError, TypeError):
        state = State()
    if state.request != request:
        folder.require_vacant(path)
    if not folder.holds_finished_run(path):  # Ctrl-C came before its first checkpoint
        return State(request)
    saved = saving.read(path)
    state.kept, state.finished = saved.tensors, True
    return state


def _difference(then: dict[str, Any], now: dict[str, Any]) -> str | None:
    """The first way in which two requests differ, in words."""
    hashed = {"data": "the data has changed", "names": "the data's node ids or class names have changed"}
    for name in sorted(then.keys() | now.keys()):
        if then.get(name) != now.get(name):
            return hashed.get(name, f"{name} was {then.get(name)}, and is now {now.get(name)}")
    return None


def _checksum(header: str, tensors: Weights) -> str:
    digest = hashlib.sha256(header.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
