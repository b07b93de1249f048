"""From a name or a path to a `Dataset`."""

import dataclasses
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Data

from sparsegnn.data.arrays import read_matrix_market, read_npy_folder, read_npz
from sparsegnn.data.dataset import MASKS, Dataset, check_encoding, from_data
from sparsegnn.data.errors import DataError, option
from sparsegnn.data.feature_files import attach_lists, attach_matrix
from sparsegnn.data.graph import RawGraph, to_dataset
from sparsegnn.data.limits import reading
from sparsegnn.data.options import TableOptions
from sparsegnn.data.planetoid import read_planetoid
from sparsegnn.data.tables import read_tables

BUNDLED = ("cora", "citeseer", "pubmed")


def load(source: str | PathLike[str] | Data = "cora", seed: int = 0, **options: Any) -> Data:
    """A bundled graph ("cora", "citeseer", "pubmed") or a graph file, as a PyG `Data`.

    It has `edge_index`, `y` (-1 where unlabelled), `train_mask`, `val_mask` and `test_mask`, and `x` and
    `edge_weight` if the source has them. Bundled features are dense and not normalised. `seed` draws the
    split when the source has none. `options` are those of `TableOptions`.

    >>> import sparsegnn
    >>> data = sparsegnn.load("cora")
    >>> data.x.shape, data.edge_index.shape  # [N, F] and [2, E]
    (torch.Size([2708, 1433]), torch.Size([2, 10556]))
    >>> int(data.train_mask.sum())
    140

    For tables, write `load("edges.csv", nodes="nodes.csv", label="topic")`.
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
    *,
    seed: int = 0,
) -> Dataset:
    """Read a bundled graph, a file or folder, or a PyG `Data`. Bad input raises `DataError`.

    Args:
        source: A string in `BUNDLED` always means the bundled graph; write "./cora" for a folder.
        options: Where the node table is, and which column is which.
        encoding: The `encoding` of an earlier `Dataset`. Features and classes are then encoded as they
            were, the columns and `directed` default to what they were, and labels may be missing.

    >>> from sparsegnn.data import read
    >>> dataset = read("citeseer")
    >>> dataset.data.num_nodes, len(dataset.class_names), dataset.split().description
    (3327, 6, 'the public split')
    """
    options = options or TableOptions()
    if encoding is not None:
        check_encoding(encoding)
    if isinstance(source, Data) or not isinstance(source, str | PathLike):
        _refuse_options(options, allowed=(), subject="a Data object")
        dataset = from_data(source)
        if encoding is not None:
            dataset.check_width(encoding)
            dataset.class_names = list(encoding["classes"])
            dataset.encoding = encoding
        return dataset
    kind, path, name = _locate(source)
    raw = read_tables(path, options, encoding) if kind == "tables" else _read_arrays(kind, path, options)
    if options.features is not None:
        with reading(features := Path(options.features).expanduser()):
            if options.mapped_features:
                attach_matrix(raw, features)
            elif features.suffix.lower() == ".json":
                attach_lists(raw, features, encoding)
            else:
                raise DataError(
                    option("features"),
                    " takes a .npy or .json file; give a table with ",
                    option("nodes", ...),
                )
    directed = options.directed or bool(encoding and encoding.get("directed"))
    with reading(path):
        dataset = to_dataset(raw, kind, name, directed and kind != "bundled", encoding)
    if kind == "bundled":
        dataset.notes = []  # how the file stores its edges is of no interest
    dataset.origin = {
        "source": name if kind == "bundled" else str(path.absolute()),
        "options": options.as_json(),
    }
    dataset.files = _files(kind, path, options)
    return dataset


def _files(kind: str, path: Path, options: TableOptions) -> list[Path]:
    if kind == "arrays":
        files = sorted(path.glob("*.npy"))
    elif kind == "planetoid":
        files = sorted(path.parent.glob("ind.*"))
    else:
        files = [path]
    files += [Path(name).expanduser() for name in (options.nodes, options.features) if name is not None]
    return [file.absolute() for file in files]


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
    if suffixes[-1:] in ([".json"], [".npy"], [".pt"], [".pkl"], [".gml"], [".graphml"], [".gexf"]):
        raise DataError(f"{path} is not a graph that can be read: give an edge table, .npz, .mtx or a folder")
    kind = "npz" if suffixes[-1:] == [".npz"] else "matrix" if ".mtx" in suffixes[-2:] else "tables"
    return kind, path, path.name


def _read_arrays(kind: str, path: Path, options: TableOptions) -> RawGraph:
    bundled = kind == "bundled"
    _refuse_options(
        options, ("features",) if bundled else ("features", "directed"), path.stem if bundled else path.name
    )
    readers = {"planetoid": read_planetoid, "arrays": read_npy_folder, "matrix": read_matrix_market}
    with reading(path):
        return readers.get(kind, read_npz)(path)


def _refuse_options(options: TableOptions, allowed: tuple[str, ...], subject: str) -> None:
    for field in dataclasses.fields(options):
        if field.name not in allowed and getattr(options, field.name) != field.default:
            raise DataError(option(field.name), f" is an option for tables, and does not apply to {subject}")
