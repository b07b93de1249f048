"""The format of a saved run, which docs/training.md describes. Every version of it stays readable."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from sparsegnn import __version__
from sparsegnn.data.dataset import check_encoding
from sparsegnn.data.errors import is_out_of_memory
from sparsegnn.nn import TrainableAdjacency
from sparsegnn.train import folder
from sparsegnn.train.ensemble import Ensemble, Vote, members_of
from sparsegnn.train.features import Identities, Scaling
from sparsegnn.train.model import NodeClassifier
from sparsegnn.train.recipes import Recipe, TrainError
from sparsegnn.train.results import Result
from sparsegnn.train.saved_run import SavedRun, ids_to_keep, origin_of
from sparsegnn.train.training_graph import TrainingGraph

FORMAT = "sparsegnn-run"
VERSION = 2  # version 1 has neither "ensemble" nor "class_weights"


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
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
    tensors["split"] = result.parts
    if (ids := ids_to_keep(model, dataset)) is not None:
        tensors["node_ids"] = torch.frombuffer(bytearray(json.dumps(ids), "ascii"), dtype=torch.uint8)
    ensemble = None
    if isinstance(model, Ensemble):
        ensemble = {
            "recipes": [asdict(member.recipe) for member in model.members],
            "votes": [vote._asdict() for vote in model.votes],
            "label_free": [vote._asdict() for vote in model.label_free],
            "label_free_weights": result.outcome.label_free_weights,
        }
    write_tensors(path / folder.WEIGHTS, tensors)
    description = {
        "format": FORMAT,
        "version": VERSION,
        "sparsegnn": __version__,
        "recipe": asdict(members_of(model)[0].recipe),
        "ensemble": ensemble,
        "inputs": "structure" if dataset.data.x is None else "features",
        "classes": dataset.class_names,
        "class_weights": result.outcome.class_weights,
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
    except (ValueError, TypeError, IndexError, RuntimeError, OSError, SafetensorError) as error:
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
    with torch.random.fork_rng(devices=[]):
        model = _model(description, tensors, len(parts))
    model.load_state_dict(tensors)
    classes = description["classes"]
    class_weights = description["class_weights"] if description["version"] > 1 else [1.0] * len(classes)
    label_free_weights = (
        description["ensemble"]["label_free_weights"] if isinstance(model, Ensemble) else None
    )
    check_encoding(description["encoding"])
    return SavedRun(
        model=model.eval(),
        classes=classes,
        class_weights=_one_each(class_weights, classes),
        label_free_weights=label_free_weights and _one_each(label_free_weights, classes),
        encoding=description["encoding"],
        origin=origin_of(description["origin"]),
        fingerprint=description["fingerprint"],
        sampled=description["settings"]["batch_size"] is not None,
        parts=parts,
        node_ids=None if ids is None else json.loads(np.asarray(ids).tobytes()),
    )


def _one_each(weights: list[Any], classes: list[str]) -> list[float]:
    return [float(weight) for weight, _ in zip(weights, classes, strict=True)]


def _model(description: dict[str, Any], tensors: dict[str, Tensor], nodes: int) -> NodeClassifier | Ensemble:
    """A model with the shapes of `tensors`, which is its state dict, for a training graph of that many `nodes`."""

    def network(fields: dict[str, Any], prefix: str) -> NodeClassifier:
        recipe = Recipe(**fields)
        inputs: Scaling | Identities
        if description["inputs"] == "structure":
            inputs = Identities.for_recipe(recipe, nodes)
        else:
            inputs = Scaling(len(tensors[f"{prefix}inputs.scale"]))
        statistics = len(tensors[f"{prefix}context.knee"]) if recipe.has_context else 0
        model = NodeClassifier(recipe, inputs, len(description["classes"]), statistics)
        if recipe.learn_edges:
            edge_index = tensors[f"{prefix}network.adjacency.indices"].flip(0)
            model.network.adjacency = TrainableAdjacency(edge_index, nodes).float()
        return model

    ensemble = description["ensemble"] if description["version"] > 1 else None
    if ensemble is None:
        return network(description["recipe"], "")
    models = [network(recipe, f"models.{place}.") for place, recipe in enumerate(ensemble["recipes"])]
    votes, label_free = ([Vote(**vote) for vote in ensemble[key]] for key in ("votes", "label_free"))
    if not votes or not all(
        vote.model in (None, *range(len(models))) and vote.weight > 0 for vote in votes + label_free
    ):
        raise ValueError("its votes do not fit its models")
    known = TrainingGraph({name.removeprefix("known."): tensor for name, tensor in tensors.items()})
    return Ensemble(models, votes, label_free, known)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
