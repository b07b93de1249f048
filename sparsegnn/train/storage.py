"""The formats of a saved run and of a checkpoint. The run's, in docs/training.md, is permanent."""

import hashlib
import json
import os
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from sparsegnn import __version__
from sparsegnn.data import Dataset, TableOptions
from sparsegnn.data.dataset import check_encoding
from sparsegnn.data.errors import Wording, is_out_of_memory, option, phrase
from sparsegnn.train import folder
from sparsegnn.train.features import Identities, Scaling
from sparsegnn.train.job import State, Weights
from sparsegnn.train.model import NodeClassifier
from sparsegnn.train.recipes import Recipe, Settings, TrainError
from sparsegnn.train.reports import parts_of
from sparsegnn.train.results import Result, Trial
from sparsegnn.train.trainer import Epoch

FORMAT = "sparsegnn-run"
VERSION = 1
HASHED_AT_ONCE = 2**22  # numbers
_EDGES = "network.adjacency.indices"
_EDGE_WEIGHTS = "network.adjacency.raw_weight"

CHECKPOINT_VERSION = 2  # version 1 has no checksum, and no hash of the ids and class names


@dataclass
class SavedRun:
    """A run as read from its folder."""

    model: NodeClassifier  # without its learned edges, which belong to the training graph
    tensors: dict[str, Tensor]  # its state dict, with them
    classes: list[str]
    encoding: dict[str, Any]
    source: str | None  # of the training graph, unless that was in memory
    options: TableOptions  # with which it was read
    fingerprint: str
    sampled: bool  # it was trained in mini-batches
    parts: Tensor  # [N], each training-graph node's place in the split
    node_ids: list[str] | None  # of the training graph, if the model holds weights per node or per edge
    learned: tuple[Tensor, Tensor] | None  # [2, E] targets above sources, and their raw weights [E]

    def was_trained_on(self, dataset: Dataset) -> bool:
        """Whether `dataset` has the edges, labels, features and splits of the training graph."""
        return any(self.fingerprint == fingerprint(dataset, sampled) for sampled in (True, False))


def fingerprint(dataset: Dataset, sampled: bool = False) -> str:
    """A hash of all the graph's numbers. Mapped features are read in pieces.

    With `sampled` it skips rows of features past 2**26 numbers, as the hash in runs of release 0.1.0 does.
    """
    data = dataset.data
    digest = hashlib.sha256()

    def add(tensor: Tensor | None) -> None:
        if tensor is not None:
            digest.update(tensor.contiguous().numpy().reshape(-1).data)

    for tensor in (data.edge_index, data.edge_weight, data.y):
        add(tensor)
    if data.x is not None:
        step = max(1, data.x.numel() >> 25) if sampled else 1
        for rows in data.x[::step].split(max(1, HASHED_AT_ONCE // data.x.shape[1])):
            add(rows.float())
    add(dataset.splits)
    return digest.hexdigest()


def _write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file, whole or not at all. A full disk raises `OSError`, as for any other file."""
    with folder.atomic(path) as draft:
        try:
            save_file(tensors, draft, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error


def write_run(result: Result, path: Path, data_fingerprint: str, trials: str) -> None:
    """Write the weights, `run.json` and the text `trials` into the folder `path`."""
    model = result.model
    dataset = result.dataset
    tensors = {name: tensor.to("cpu").contiguous() for name, tensor in model.state_dict().items()}
    tensors["split"] = parts_of(result.split)
    from_structure = isinstance(model.inputs, Identities)
    if from_structure or model.recipe.learn_edges:
        text = json.dumps([str(name) for name in dataset.node_ids.tolist()])
        tensors["node_ids"] = torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)
    _write_tensors(path / folder.WEIGHTS, tensors)
    description = {
        "format": FORMAT,
        "version": VERSION,
        "sparsegnn": __version__,
        "recipe": asdict(model.recipe),
        "inputs": "structure" if from_structure else "features",
        "classes": dataset.class_names,
        "encoding": dataset.encoding,
        "origin": dataset.origin,
        "fingerprint": data_fingerprint,
        "settings": result.settings.flat(),
        "seed": result.settings.seed + result.best.run,
        "summary": result.summary(),
        "weights_sha256": _sha256(path / folder.WEIGHTS),
    }
    for name, text in (folder.DESCRIPTION, json.dumps(description, indent=1)), (folder.TRIALS, trials):
        with folder.atomic(path / name) as draft:
            draft.write_text(text + "\n", encoding="utf-8")


def read_run(path: Path) -> SavedRun:
    """The run in the folder `path`, checked against its hash. Nothing in its files is run as code."""
    folder.require_run(path)
    try:
        return _read_run(path)
    except TrainError:
        raise
    except KeyError as error:
        raise TrainError(f"the run in {path} is damaged: it lacks {error}") from error
    except (ValueError, TypeError, RuntimeError, OSError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise
        raise TrainError(f"the run in {path} is damaged: {type(error).__name__}: {error}") from error


def _read_run(path: Path) -> SavedRun:
    """Every key that is needed later is read here, where a missing one can be reported as damage."""
    description = json.loads(folder.locate(path, folder.DESCRIPTION).read_bytes())
    if description["format"] != FORMAT or description["version"] > VERSION:
        raise TrainError(f"{path} is in format {description['version']}, which needs a newer sparsegnn")
    weights = folder.locate(path, folder.WEIGHTS)
    if _sha256(weights) != description["weights_sha256"]:
        raise TrainError(f"{weights} is not the file that {folder.DESCRIPTION} describes")
    tensors = load_file(weights)
    parts = tensors.pop("split")
    ids = tensors.pop("node_ids", None)
    inputs = (
        Identities(len(parts))
        if description["inputs"] == "structure"
        else Scaling(len(tensors["inputs.scale"]))
    )
    with torch.random.fork_rng(devices=[]):
        model = NodeClassifier(Recipe(**description["recipe"]), inputs, len(description["classes"]))
    model.load_state_dict({name: tensor for name, tensor in tensors.items() if ".adjacency." not in name})
    check_encoding(description["encoding"])
    origin = description["origin"]
    return SavedRun(
        model=model.eval(),
        tensors=tensors,
        classes=description["classes"],
        encoding=description["encoding"],
        source=None if origin is None else os.fspath(origin["source"]),
        options=TableOptions() if origin is None else TableOptions(**origin["options"]),
        fingerprint=description["fingerprint"],
        sampled=description["settings"]["batch_size"] is not None,
        parts=parts,
        node_ids=None if ids is None else json.loads(np.asarray(ids).tobytes()),
        learned=(tensors[_EDGES], tensors[_EDGE_WEIGHTS]) if _EDGES in tensors else None,
    )


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def starting_state(path: Path, dataset: Dataset, settings: Settings, overwrite: bool, resume: bool) -> State:
    """What the job has already done in the folder `path`, if it is to `resume`."""
    names = json.dumps([list(map(str, dataset.node_ids.tolist())), dataset.class_names])
    request = settings.flat() | {
        "data": fingerprint(dataset),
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
        _write_tensors(path / folder.CHECKPOINT, tensors, metadata)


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
        if request["data"] != state.request.get("data") == fingerprint(dataset, sampled=True):
            raise TrainError(
                f"cannot resume from {path}: the release that wrote it hashed only a sample of these "
                "features, so it cannot show that they are unchanged; finish with that release, or remove it"
            )
    if difference := _difference(state.request, request):
        raise TrainError(f"cannot resume from {path}: ", difference)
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
    saved = read_run(path)
    state.kept = saved.tensors
    state.finished = True
    return state


def _difference(then: dict[str, Any], now: dict[str, Any]) -> str | Wording | None:
    """The first way in which two requests differ, in words."""
    hashed = {"data": "the data has changed", "names": "the data's node ids or class names have changed"}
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
