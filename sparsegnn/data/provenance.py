"""What a `Data` from `load` remembers of its source, and how much of that still holds when it is read again.

The record is a private attribute, which PyG copies along but never batches, slices or moves. It is one tensor of
bytes, so `torch.load` needs no class of ours for it, and a loader's workers share it instead of pickling it.
"""

import io
import json
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from sparsegnn.data import drift
from sparsegnn.data.classes import renumbered
from sparsegnn.data.dataset import MASKS, Dataset, from_data
from sparsegnn.data.errors import DataError, option
from sparsegnn.data.tables.features import encode_features
from sparsegnn.data.tables.table import Table

_RECORD = "_sparsegnn_source"
_FACTS = ("kind", "name", "class_names", "encoding", "notes", "warnings", "mapped", "split_description")


def attach(data: Data, dataset: Dataset, table: Table | None) -> None:
    """Record on `data` what `dataset` knows. The node `table` lets its features be encoded in another way."""
    facts = {name: getattr(dataset, name) for name in _FACTS}
    facts |= {"files": list(map(str, dataset.files)), "checksums": _checksums(data, dataset.mapped)}
    arrays: dict[str, Any] = {"y": data.y.numpy().astype(np.int16)}
    if dataset.node_ids.dtype.hasobject:
        facts["ids"] = dataset.node_ids.tolist()
    else:
        arrays["ids"] = dataset.node_ids
    if dataset.edge_statistics is not None:
        arrays["statistics"] = dataset.edge_statistics.numpy()
    if dataset.splits is not None:
        arrays["splits"] = dataset.splits[:1].numpy()
    if table is not None:
        arrays["table"] = np.frombuffer(table.serialized(), np.uint8)
    file = io.BytesIO()
    np.savez(file, facts=np.frombuffer(json.dumps(facts).encode(), np.uint8), **arrays)
    setattr(data, _RECORD, torch.frombuffer(file.getbuffer(), dtype=torch.uint8).clone())


def pass_on(source: Data, data: Data) -> None:
    """Give `data`, which was read from `source`, its record if it has one."""
    if (record := getattr(source, _RECORD, None)) is not None:
        setattr(data, _RECORD, record)


def read_data(data: Data, saved: dict[str, Any] | None) -> Dataset:
    """A PyG `Data` as a `Dataset`, in the `saved` encoding if there is one."""
    record = getattr(data, _RECORD, None) if isinstance(data, Data) else None
    # A model that was trained on bare tensors knows nodes and classes only by their numbers.
    if record is None or (saved is not None and not saved.keys() & {"directed", "edited"}):
        dataset = from_data(data)
        return dataset if saved is None else _adopt(dataset, saved)
    arrays = np.load(io.BytesIO(record.cpu().numpy().tobytes()))
    facts = json.loads(arrays["facts"].tobytes())
    checksums = facts["checksums"]
    mapped = facts["mapped"] and _checksum(data.x, sampled=True) == checksums["x"]
    dataset = from_data(data, facts["name"], mapped=mapped)
    now = _checksums(Data(**dataset.data.to_dict(), **{name: data.get(name) for name in MASKS}), mapped)
    same = {part for part, checksum in now.items() if checksum == checksums[part]}
    _restore(dataset, facts, arrays, same)
    return dataset if saved is None else _in_saved_encoding(dataset, facts, arrays, same, saved)


def _restore(dataset: Dataset, facts: dict[str, Any], arrays: Any, same: set[str]) -> None:
    """Give `dataset` what still holds, when the parts `same` of its data are as they were loaded."""
    y = dataset.data.y.cpu().numpy()
    loaded_y = arrays["y"]
    # Nodes that were picked or reordered change every tensor that tells them apart.
    in_order = len(y) == len(loaded_y) and (
        "edges" in same
        or ("x" in same and dataset.data.x is not None)
        or ({"y", "masks"} <= same and np.ptp(y) > 0)
    )
    encoding = facts["encoding"]
    own = dataset.encoding
    if in_order:
        for name in ("kind", "notes", "warnings"):
            setattr(dataset, name, facts[name])
        dataset.files = list(map(Path, facts["files"]))
        dataset.node_ids = np.array(facts["ids"], object) if "ids" in facts else arrays["ids"]
        if "edges" in same and "statistics" in arrays:
            dataset.edge_statistics = torch.from_numpy(arrays["statistics"])
        if {"y", "masks"} <= same and "splits" in arrays:
            dataset.splits = torch.from_numpy(arrays["splits"]).to(dataset.data.y.device)
            dataset.split_description = facts["split_description"]
        kept = (y == loaded_y) | (y < 0) | (loaded_y < 0)
        if kept.all() and y.max() < len(facts["class_names"]):
            dataset.class_names = facts["class_names"]
            same.add("classes")
        dataset.encoding = encoding | {"classes": dataset.class_names}
        same.add("nodes")
    else:
        dataset.notes.append("its nodes have changed since it was loaded, so they go by their numbers")
    if not {"nodes", "x"} <= same:
        dataset.encoding = {key: value for key, value in dataset.encoding.items() if key != "plan"}
        dataset.encoding |= {"features": own["features"], "profile": own["profile"]}
        if encoding.get("plan"):
            dataset.encoding["edited"] = _plan_checksum(encoding)


def _in_saved_encoding(
    dataset: Dataset, facts: dict[str, Any], arrays: Any, same: set[str], saved: dict[str, Any]
) -> Dataset:
    loaded = facts["encoding"]
    _check_edges(dataset.name, loaded, saved)
    data = dataset.data
    device = data.edge_index.device
    if "classes" in same:
        y = renumbered(data.y.cpu().numpy(), dataset.class_names, saved, dataset.notes)
        data.y = torch.from_numpy(y).to(device)
    elif saved["classes"] not in (loaded["classes"], dataset.class_names) and (data.y >= 0).any():
        raise DataError(
            f"y of {dataset.name} has changed since it was loaded, so its classes cannot be matched to the "
            "model's; load it again, or delete y"
        )
    rows = None
    if "edited" in saved:
        if dataset.encoding.get("edited") != saved["edited"]:
            raise DataError(
                "the model was trained on features that were changed after loading, so it takes only a "
                "graph that is loaded from the same node table and changed in the same way"
            )
    elif {"nodes", "x"} <= same and "table" in arrays and "plan" in saved:
        table = Table.deserialized(arrays["table"].tobytes())
        rows = len(table)
        dataset.notes = [note for note in dataset.notes if note not in table.notes]
        x = encode_features(table, saved, data.num_nodes, dataset.notes)
        data.x = _with_indices(torch.from_numpy(x).to(device), data.x, loaded, saved)
    elif (saved.get("plan") or []) != (loaded.get("plan") or []):
        is_edited = loaded.get("plan") and saved.get("plan")
        cause = "has changed since it was loaded" if is_edited else "is from another kind of source"
        raise DataError(
            f"x of {dataset.name} {cause}, so it cannot be encoded as the model's features were; "
            "load it as for training, and leave it as it is"
        )
    return _adopt(dataset, saved, rows)


def _check_edges(name: str, loaded: dict[str, Any], saved: dict[str, Any]) -> None:
    """Merged edges cannot be read again in another way."""
    if "directed" not in saved:
        return
    ways = [("directed", loaded["directed"], saved["directed"])]
    ways.append(("bipartite", bool(loaded.get("bipartite")), bool(saved.get("bipartite"))))
    if loaded.get("columns", {}).get("source") and saved.get("columns", {}).get("source"):
        ways.append(("weight", loaded["columns"].get("weight"), saved["columns"].get("weight")))
    for way, own, trained in ways:
        if bool(own) != bool(trained):
            raise DataError(f"load {name} with ", option(way, trained), ", as the model's graph was")


def _with_indices(
    x: Tensor, loaded_x: Tensor, loaded: dict[str, Any], saved: dict[str, Any]
) -> Tensor | None:
    """x with the columns that lists of indices added to `loaded_x`, as many as the model takes."""
    if (own := loaded.get("indices")) and (width := saved.get("indices")):
        x = torch.cat([x, torch.nn.functional.pad(loaded_x[:, -own:], (0, width - own))], dim=1)
    return x if x.shape[1] else None


def _adopt(dataset: Dataset, saved: dict[str, Any], rows: int | None = None) -> Dataset:
    """The warnings of loading were about training, so those of drift replace them."""
    dataset.check_width(saved)
    x = dataset.data.x
    warnings = drift.drift_warnings(None if x is None else x[:rows], saved)
    return replace(dataset, class_names=list(saved["classes"]), encoding=saved, warnings=warnings)


def _plan_checksum(encoding: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(encoding["plan"]).encode())


def _checksums(data: Data, mapped: bool) -> dict[str, Any]:
    return {
        "x": _checksum(data.x, sampled=mapped),
        "y": _checksum(data.y),
        "edges": [_checksum(data.edge_index), _checksum(data.edge_weight)],
        "masks": [_checksum(data.get(name)) for name in MASKS],
    }


def _checksum(values: Any, sampled: bool = False) -> str | None:
    """Of a mapped file only some rows are `sampled`."""
    if values is None:
        return None
    tensor = torch.as_tensor(values).detach().to_dense()
    part = tensor[:: max(1, tensor.numel() >> 20)].float() if sampled else tensor
    return f"{list(tensor.shape)} {zlib.crc32(part.cpu().contiguous().numpy().reshape(-1).data)}"
