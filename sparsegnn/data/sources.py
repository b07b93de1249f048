"""From a name, a path or an object in memory to a `Dataset`."""

import sys
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path
from typing import Any

import pandas as pd
import scipy.sparse
import torch
from torch_geometric.data import Data

from sparsegnn.data import networks, provenance
from sparsegnn.data.arrays import from_matrix, read_npy_folder, read_npz
from sparsegnn.data.dataset import MASKS, Dataset, check_encoding
from sparsegnn.data.errors import DataError
from sparsegnn.data.feature_files import attach_features
from sparsegnn.data.formats import NETWORKS, format_of, parquet_files
from sparsegnn.data.graph import RawGraph, to_dataset
from sparsegnn.data.limits import reading
from sparsegnn.data.matrix_market import read_matrix_market
from sparsegnn.data.options import TableOptions, is_path
from sparsegnn.data.planetoid import read_planetoid
from sparsegnn.data.tables import Request, Table, read_tables

BUNDLED = ("cora", "citeseer", "pubmed")
_OPTIONS = frozenset(field.name for field in fields(TableOptions))


def load(source: Any = "cora", seed: int = 0, **options: Any) -> Data:
    """A bundled graph ("cora", "citeseer", "pubmed") or anything else that `read` takes, as a PyG `Data`.

    It has `edge_index`, `y` (-1 where unlabelled), `train_mask`, `val_mask` and `test_mask`, and `x` and
    `edge_weight` if the source has them. Bundled features are dense and not normalised. `seed` draws the
    split when the source has none. `options` are those of `TableOptions`. The `Data` remembers its node ids,
    class names and encoding, for `read`, `fit` and `predict`.

    >>> import sparsegnn
    >>> data = sparsegnn.load("cora")
    >>> data.x.shape, data.edge_index.shape  # [N, F] and [2, E]
    (torch.Size([2708, 1433]), torch.Size([2, 10556]))
    >>> int(data.train_mask.sum())
    140

    For tables, write `load("edges.csv", nodes="nodes.csv", label="topic")`.
    """
    dataset, table = _read(source, Request(TableOptions(**options), None, seed))
    data = dataset.data
    try:
        masks = list(dataset.split(seed=seed)[:3])
    except DataError:  # too few labels to train on, but still a graph
        masks = list(torch.zeros(3, data.num_nodes, dtype=torch.bool))
    data.update(dict(zip(MASKS, masks, strict=True)))
    if isinstance(source, Data):
        provenance.pass_on(source, data)
    else:
        provenance.attach(data, dataset, table)
    return data


def read(
    source: Any,
    options: TableOptions | None = None,
    encoding: dict[str, Any] | None = None,
    *,
    seed: int = 0,
) -> Dataset:
    """Read a graph, and leave the objects given as they are. Bad input raises `DataError`.

    Args:
        source: A file or folder, a DataFrame of edges, a networkx graph, a SciPy sparse matrix or a PyG `Data`.
            A string in `BUNDLED` always means the bundled graph; write "./cora" for a folder.
        options: Where the node table is, and which column is which.
        encoding: The `encoding` of an earlier `Dataset`. Features and classes are then encoded as they
            were, the options default to what they were, and the labels and the split may be missing.
        seed: Leaks are judged on the training rows of `split(0, seed)`.

    >>> from sparsegnn.data import read
    >>> dataset = read("citeseer")
    >>> dataset.data.num_nodes, len(dataset.class_names), dataset.split().description
    (3327, 6, 'the public split')
    """
    if encoding is not None:
        check_encoding(encoding)
    return _read(source, Request(options or TableOptions(), encoding, seed))[0]


def _read(source: Any, request: Request) -> tuple[Dataset, Table | None]:
    """The dataset, and the node table that its features come from."""
    options = request.options
    saved = request.saved
    if isinstance(source, Data):
        options.refuse(_OPTIONS, "a Data object")
        return provenance.read_data(source, saved), None
    if saved is not None and "edited" in saved:
        raise DataError("the model was trained on features that were changed after loading; give such a Data")
    path = None
    if is_path(source):
        kind, path, name = _locate(source, request)
        raw = _from_file(kind, path, request)
    else:
        kind, name, raw = _from_object(source, request)
    attach_features(raw, options, saved)
    with nullcontext() if path is None else reading(path):
        dataset = to_dataset(raw, kind, name, (request.directed or raw.directed) and kind != "bundled", saved)
    if kind in ("bundled", "planetoid"):
        dataset.split_description = "the public split"
    if kind == "bundled":
        dataset.notes = []  # how the file stores its edges is of no interest
    if path is not None and not options.in_memory:
        whereabouts = name if kind == "bundled" else str(path.absolute())
        dataset.origin = {"source": whereabouts, "options": options.as_json()}
    dataset.files = _files(kind, path, options)
    return dataset, raw.table


def _from_object(source: Any, request: Request) -> tuple[str, str, RawGraph]:
    """The kind of source, a name for it, and its graph."""
    if isinstance(source, pd.DataFrame):
        return "frame", "DataFrame", read_tables(source, request)
    if scipy.sparse.issparse(source) and source.ndim == 2:
        request.options.refuse(["source", "target", "weight"], "a matrix")
        raw = from_matrix(source.tocoo(), request.bipartite, request.saved)
        if request.options.given().keys() - {"directed", "features", "bipartite"}:
            raw = networks.with_node_tables(raw, request)
        return "sparse", "matrix", raw
    networkx = sys.modules.get("networkx")
    if networkx is not None and isinstance(source, networkx.Graph):
        name = str(source.name or "graph")
        return "networkx", name, networks.from_networkx(source, name, request)
    raise DataError(
        "expected a path, a DataFrame, a networkx graph, a SciPy sparse matrix or a homogeneous "
        f"torch_geometric Data, got {type(source).__name__}"
    )


def _from_file(kind: str, path: Path, request: Request) -> RawGraph:
    options = request.options
    if kind == "tables":
        return read_tables(path, request)
    if kind == "network":
        with reading(path):
            graph = networks.read_network(path, format_of(path), options.encoding)
        return networks.from_networkx(graph, path.name, request)
    allowed = {"bundled": {"features"}, "matrix": {"features", "directed", "bipartite"}}
    subject = path.stem if kind == "bundled" else path.name
    options.refuse(_OPTIONS - allowed.get(kind, {"features", "directed"}), subject)
    with reading(path):
        if kind == "matrix":
            return from_matrix(read_matrix_market(path), request.bipartite, request.saved)
        if kind == "planetoid":
            return read_planetoid(path)
        return (read_npy_folder if kind == "arrays" else read_npz)(path, request.saved)


def _files(kind: str, path: Path | None, options: TableOptions) -> list[Path]:
    files = [] if path is None else [path]
    if path is not None and kind in ("arrays", "planetoid"):
        files = sorted(path.glob("*.npy") if kind == "arrays" else path.parent.glob("ind.*"))
    files += [Path(part).expanduser() for part in (*options.node_tables, options.features) if is_path(part)]
    return [part.absolute() for file in files for part in parquet_files(file)]


def _locate(source: Any, request: Request) -> tuple[str, Path, str]:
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
        if not graphs and any(path.glob("*.npy")):
            return "arrays", path, path.resolve().name
        if not graphs and format_of(path) == "folder":
            raise DataError(
                f"{path} holds no Planetoid, .npy or Parquet files; for tables, name the edge table itself"
            )
        path = graphs[0] if graphs else path
    if path.match("ind.*.graph"):
        return "planetoid", path, path.stem.removeprefix("ind.")
    if path.suffix.lower() == ".npz":
        return "npz", path, path.name
    with reading(path):
        found = format_of(path)
    if request.legacy and request.column("source") is not None and ".mtx" not in path.name.lower():
        found = "text"  # as it was read for training, whatever it holds
    kind = "matrix" if found == "Matrix Market" else "network" if found in NETWORKS else "tables"
    return kind, path, path.name
