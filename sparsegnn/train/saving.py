"""The saved run: `run.json` and `weights.safetensors`. Its format, in docs/training.md, is permanent."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from sparsegnn import __version__
from sparsegnn.data import Dataset, TableOptions
from sparsegnn.data.dataset import check_encoding
from sparsegnn.train import folder
from sparsegnn.train.classifier import NodeClassifier
from sparsegnn.train.features import Identities, Scaling
from sparsegnn.train.predictions import parts_of
from sparsegnn.train.recipes import Recipe, TrainError, is_out_of_memory
from sparsegnn.train.results import Result

FORMAT, VERSION = "sparsegnn-run", 1
HASHED_AT_ONCE = 2**22  # numbers
_EDGES, _EDGE_WEIGHTS = "network.adjacency.indices", "network.adjacency.raw_weight"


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
    data, digest = dataset.data, hashlib.sha256()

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


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file, whole or not at all. A full disk raises `OSError`, as for any other file."""
    with folder.atomic(path) as draft:
        try:
            save_file(tensors, draft, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error


def write(result: Result, path: Path, data_fingerprint: str, trials: str) -> None:
    model, dataset = result.model, result.dataset
    tensors = {name: tensor.to("cpu").contiguous() for name, tensor in model.state_dict().items()}
    tensors["split"] = parts_of(result.split)
    from_structure = isinstance(model.inputs, Identities)
    if from_structure or model.recipe.learn_edges:
        text = json.dumps([str(name) for name in dataset.node_ids.tolist()])
        tensors["node_ids"] = torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)
    write_tensors(path / folder.WEIGHTS, tensors)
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


def read(path: Path) -> SavedRun:
    folder.require_run(path)
    try:
        return _read(path)
    except TrainError:
        raise
    except KeyError as error:
        raise TrainError(f"the run in {path} is damaged: it lacks {error}") from error
    except (ValueError, TypeError, RuntimeError, OSError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise
        raise TrainError(f"the run in {path} is damaged: {type(error).__name__}: {error}") from error


def _read(path: Path) -> SavedRun:
    """Every key that is needed later is read here, where a missing one can be reported as damage."""
    description = json.loads(folder.locate(path, folder.DESCRIPTION).read_bytes())
    if description["format"] != FORMAT or description["version"] > VERSION:
        raise TrainError(f"{path} is in format {description['version']}, which needs a newer sparsegnn")
    weights = folder.locate(path, folder.WEIGHTS)
    if _sha256(weights) != description["weights_sha256"]:
        raise TrainError(f"{weights} is not the file that {folder.DESCRIPTION} describes")
    tensors = load_file(weights)
    parts, ids = tensors.pop("split"), tensors.pop("node_ids", None)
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
