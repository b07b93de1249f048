"""From a name or a path to a `Dataset`."""

import dataclasses
import zipfile
import zlib
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Data

from sparsegnn.data.arrays import read_matrix_market, read_npy_folder, read_npz
from sparsegnn.data.dataset import ENCODING_VERSION, MASKS, Dataset, from_data
from sparsegnn.data.graph import RawGraph, to_dataset
from sparsegnn.data.limits import DataError
from sparsegnn.data.options import TableOptions
from sparsegnn.data.planetoid import read_planetoid

BUNDLED = ("cora", "citeseer", "pubmed")
# What NumPy, SciPy, Arrow and the decompressors raise on a damaged file.
DAMAGED = (
    *(OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, OverflowError),
    *(NotImplementedError, zipfile.BadZipFile, zlib.error),
)


def load(source: str | PathLike[str] | Data = "cora", seed: int = 0, **options: Any) -> Data:
    """A bundled graph ("cora", "citeseer", "pubmed") or a graph file, as a PyG `Data`.

    It has `edge_index`, `y` (-1 where unlabelled), `train_mask`, `val_mask` and `test_mask`, and `x` and
    `edge_weight` if the source has them. Bundled features are dense and not normalised. `seed` draws the
    split when the source has none. `options` are those of `TableOptions`.
    """
    dataset = read(source, TableOptions(**options))
    data = dataset.data
    try:
        masks = list(dataset.split(seed=seed)[:3])
    except DataError:  # too few labels to train on, but still a graph
        masks = list(torch.zeros(3, data.num_nodes, dtype=torch.bool))
    return data.update(dict(zip(MASKS, masks, strict=True)))


def read(
    source: str | PathLike[str] | Data,
    options: TableOptions | None = None,
    encoding: dict[str, Any] | None = None,
) -> Dataset:
    """Read a bundled graph, a file or folder, or a PyG `Data`. Bad input raises `DataError`.

    Args:
        source: A string in `BUNDLED` always means the bundled graph; write "./cora" for a folder.
        options: Where the node table is, and which column is which.
        encoding: The `encoding` of an earlier `Dataset`. Features and classes are then encoded as they
            were, the columns and `directed` default to what they were, and labels may be missing.
    """
    options = options or TableOptions()
    if encoding is not None and encoding.get("version") != ENCODING_VERSION:
        raise DataError(f"feature encoding version {encoding.get('version')} needs a newer sparsegnn")
    if isinstance(source, Data) or not isinstance(source, str | PathLike):
        return from_data(source)
    kind, path, name = _locate(source)
    try:
        raw = _read_raw(kind, path, options, encoding)
        directed = options.directed or bool(encoding and encoding.get("directed"))
        return to_dataset(raw, kind, name, directed, encoding)
    except DataError:
        raise
    except DAMAGED as error:
        raise DataError(f"cannot read {path}: {error}") from error


def _locate(source: str | PathLike[str]) -> tuple[str, Path, str]:
    """The kind of source, the path to read, and a name for it."""
    if isinstance(source, str) and source.lower() in BUNDLED:
        package = Path(__file__).parents[1]
        folder = package / "datasets" if (package / "datasets").is_dir() else package.parent / "datasets"
        return "bundled", folder / f"{source.lower()}.npz", source.lower()
    path = Path(source).expanduser()
    if not path.exists():
        raise DataError(f"{source} is neither a file, a folder nor a bundled graph ({', '.join(BUNDLED)})")
    if path.is_dir():
        graphs = sorted(path.glob("ind.*.graph")) or sorted(path.glob("raw/ind.*.graph"))
        if len(graphs) > 1:
            raise DataError(f"{path} holds several Planetoid graphs; name one, such as {graphs[0]}")
        if not graphs and not any(path.glob("*.npy")):
            raise DataError(
                f"{path} holds no Planetoid or .npy files; for tables, name the edge table itself"
            )
        if not graphs:
            return "arrays", path, path.resolve().name
        path = graphs[0]
    if path.match("ind.*.graph"):
        return "planetoid", path, path.stem.removeprefix("ind.")
    suffixes = [suffix.lower() for suffix in path.suffixes]
    kind = "npz" if suffixes[-1:] == [".npz"] else "matrix" if ".mtx" in suffixes[-2:] else "tables"
    return kind, path, path.name


def _read_raw(kind: str, path: Path, options: TableOptions, encoding: dict[str, Any] | None) -> RawGraph:
    if kind == "tables":
        raise DataError("tables cannot be read yet")
    for option in dataclasses.fields(options):
        if option.name not in ("directed", "features") and getattr(options, option.name) not in (
            None,
            (),
            [],
        ):
            raise DataError(f"--{option.name} applies to tables only, and {path.name} is not one")
    readers = {"planetoid": read_planetoid, "arrays": read_npy_folder, "matrix": read_matrix_market}
    return readers.get(kind, read_npz)(path)
