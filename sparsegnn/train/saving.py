"""The saved run: `run.json` and `weights.safetensors`. Its format, in docs/training.md, is permanent."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from sparsegnn import __version__
from sparsegnn.data import Dataset
from sparsegnn.train import folder
from sparsegnn.train.classifier import NodeClassifier
from sparsegnn.train.features import Identities, Scaling, sample_rows
from sparsegnn.train.files import atomic
from sparsegnn.train.predictions import parts_of
from sparsegnn.train.recipes import Recipe, TrainError
from sparsegnn.train.results import Result

FORMAT, VERSION = "sparsegnn-run", 1
_EDGES, _EDGE_WEIGHTS = "network.adjacency.indices", "network.adjacency.raw_weight"


@dataclass
class SavedRun:
    """A run as read from its folder."""

    description: dict[str, Any]  # run.json
    model: NodeClassifier  # without its learned edges, which belong to the training graph
    parts: Tensor  # [N], each training-graph node's place in the split
    node_ids: list[str] | None  # of the training graph, if the model holds weights per node or per edge
    learned: tuple[Tensor, Tensor] | None  # [2, E] targets above sources, and their raw weights [E]


def fingerprint(dataset: Dataset) -> str:
    """Tells whether a graph is the one trained on. Of very large features it reads a sample."""
    data, digest = dataset.data, hashlib.sha256()
    x = None if data.x is None else sample_rows(data.x)
    for tensor in (data.edge_index, data.edge_weight, data.y, x, dataset.splits):
        if tensor is not None:
            digest.update(tensor.contiguous().numpy().reshape(-1).data)
    return digest.hexdigest()


def write(result: Result, path: Path, data_fingerprint: str) -> None:
    model, dataset = result.model, result.dataset
    tensors = {name: tensor.to("cpu").contiguous() for name, tensor in model.state_dict().items()}
    tensors["split"] = parts_of(result.split)
    from_structure = isinstance(model.inputs, Identities)
    if from_structure or model.recipe.learn_edges:
        text = json.dumps([str(name) for name in dataset.node_ids.tolist()])
        tensors["node_ids"] = torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)
    with atomic(path / folder.DESCRIPTION) as description, atomic(path / folder.WEIGHTS) as weights:
        save_file(tensors, weights)
        content = {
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
            "weights_sha256": _sha256(weights),
        }
        description.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def read(path: Path) -> SavedRun:
    folder.require_run(path)
    try:
        return _read(path)
    except TrainError:
        raise
    except (ValueError, KeyError, TypeError, RuntimeError, OSError, SafetensorError) as error:
        raise TrainError(f"the run in {path} is damaged: {type(error).__name__}: {error}") from error


def _read(path: Path) -> SavedRun:
    description = json.loads((path / folder.DESCRIPTION).read_bytes())
    if description["format"] != FORMAT or description["version"] > VERSION:
        raise TrainError(f"{path} is in format {description['version']}, which needs a newer sparsegnn")
    if _sha256(path / folder.WEIGHTS) != description["weights_sha256"]:
        raise TrainError(f"{path / folder.WEIGHTS} is not the file that {folder.DESCRIPTION} describes")
    tensors = load_file(path / folder.WEIGHTS)
    parts, ids = tensors.pop("split"), tensors.pop("node_ids", None)
    learned = (tensors[_EDGES], tensors[_EDGE_WEIGHTS]) if _EDGES in tensors else None
    inputs = (
        Identities(len(parts))
        if description["inputs"] == "structure"
        else Scaling(len(tensors["inputs.scale"]))
    )
    with torch.random.fork_rng(devices=[]):
        model = NodeClassifier(Recipe(**description["recipe"]), inputs, len(description["classes"]))
    model.load_state_dict({name: tensor for name, tensor in tensors.items() if ".adjacency." not in name})
    node_ids = None if ids is None else json.loads(np.asarray(ids).tobytes())
    return SavedRun(description, model.eval(), parts, node_ids, learned)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
