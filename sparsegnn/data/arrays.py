"""Graphs kept as arrays: `.npz` files, folders of `.npy` files, and Matrix Market."""

import math
import mmap
import sys
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import scipy.io
import scipy.sparse

from sparsegnn.data.dataset import MASKS
from sparsegnn.data.errors import DataError
from sparsegnn.data.graph import RawGraph
from sparsegnn.data.limits import check_dense_size, check_graph_size

FEATURES = ("x", "node_features", "features", "attr_matrix")
LABELS = ("y", "node_labels", "labels")
DEFLATE_RATIO = 1100  # deflate cannot shrink data further
SCAN_BYTES = 1 << 24


def read_npz(path: Path) -> RawGraph:
    """The graph in the named arrays of an `.npz` file, or in a matrix from `scipy.sparse.save_npz`."""
    with zipfile.ZipFile(path) as archive:
        return _from_arrays(_Archive(archive))


def read_npy_folder(folder: Path) -> RawGraph:
    """The graph in a folder of `NAME.npy` files, with its features memory-mapped."""
    return _from_arrays(_Folder(folder))


def read_matrix_market(path: Path) -> RawGraph:
    """The graph of a Matrix Market file. Its declared size is checked before it is read."""
    rows, columns, entries, *_ = scipy.io.mminfo(path)
    check_graph_size(max(rows, columns), entries)
    if entries > path.stat().st_size * (1 if path.suffix.lower() == ".mtx" else DEFLATE_RATIO):
        raise DataError(f"it declares {entries:,} entries, more than a file of its size can hold")
    return _from_matrix(scipy.sparse.coo_array(scipy.io.mmread(path)))


def map_features(path: Path) -> np.memmap:
    """Map a feature matrix, after one pass in small pieces to see that it is finite."""
    x = np.load(path, mmap_mode="r")
    if x.ndim != 2 or x.dtype.kind not in "biuf" or not x.dtype.isnative or not x.size:
        raise DataError(f"{path.name} must hold numbers of shape [N, F], got {x.dtype} {list(x.shape)}")
    order: Any = "C" if x.flags.c_contiguous else "F"
    with path.open("rb") as file:
        if x.dtype.kind == "f":
            file.seek(x.offset)
            step = SCAN_BYTES // x.itemsize
            for start in range(0, x.size, step):
                finite = np.isfinite(np.fromfile(file, x.dtype, min(step, x.size - start)))
                if not finite.all():
                    row = np.unravel_index(start + finite.argmin(), x.shape, order)[0]
                    raise DataError(f"row {row} of {path.name} holds a number that is not finite")
        # Copy-on-write, because torch has no read-only tensors. Linux would refuse such a map when it
        # is larger than RAM, unless told to reserve nothing for it.
        if sys.platform == "linux":
            pages = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))
        else:
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return np.ndarray(x.shape, x.dtype, pages, x.offset, order=order).view(np.memmap)


def checked_csr(*arrays: np.ndarray, shape: Any) -> scipy.sparse.csr_array:
    """A CSR matrix from its data, indices and indptr, all checked: SciPy's own constructor trusts them."""
    matrix = scipy.sparse.csr_array(arrays, shape=tuple(map(int, shape)))
    matrix.check_format(full_check=True)
    return matrix


class _Archive(Mapping[str, np.ndarray]):
    """An `.npz` file whose arrays are checked against their declared size before they are allocated."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive = archive
        self.members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}

    def __iter__(self) -> Iterator[str]:
        return iter(self.members)

    def __len__(self) -> int:
        return len(self.members)

    def __contains__(self, key: object) -> bool:
        return key in self.members

    def __getitem__(self, key: str) -> np.ndarray:
        member = self.members[key]
        with self.archive.open(member) as file:
            shape, dtype = _header(file)
            if dtype.hasobject:
                raise _PickledError(
                    f"the array {key} is pickled, and pickles can run code; save plain numbers"
                )
            check_dense_size(f"the array {key}", shape, dtype.itemsize)
            if math.prod(shape) * dtype.itemsize > member.file_size:
                raise DataError(f"the array {key} declares the shape {list(shape)}, more than the file holds")
            file.seek(0)
            return np.lib.format.read_array(file)


class _Folder(dict[str, Any]):
    """The `.npy` files of a folder, mapped when asked for."""

    def __init__(self, folder: Path) -> None:
        super().__init__({path.stem: path for path in folder.glob("*.npy")})

    def __getitem__(self, key: str) -> np.ndarray:
        path = super().__getitem__(key)
        return map_features(path) if key in FEATURES else np.load(path, mmap_mode="r")


class _PickledError(DataError):
    pass


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    if np.lib.format.read_magic(file) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    return shape, dtype


def _from_arrays(arrays: Mapping[str, np.ndarray]) -> RawGraph:
    x = next((arrays[key] for key in FEATURES if key in arrays), None)
    x = _sparse(arrays, "attr") if x is None else x
    labels = next((arrays[key] for key in LABELS if key in arrays), None)
    if "edge_index" in arrays or "edges" in arrays:
        described = next((value.shape[0] for value in (x, labels) if value is not None), 0)
        raw = _from_edge_list(arrays, described)
    elif (matrix := _sparse(arrays, "adj")) is not None or (matrix := _sparse(arrays, "")) is not None:
        raw = _from_matrix(matrix.tocoo())
    else:
        raise DataError(f"found no edge_index, edges or adj_indptr among the arrays: {', '.join(arrays)}")
    raw.x = x
    raw.node_ids = _names(arrays, ("node_ids", "node_names"), raw)
    if raw.node_ids is not None and raw.node_ids.shape != (raw.nodes,):
        raise DataError(f"the node ids have shape {list(raw.node_ids.shape)}, for {raw.nodes:,} nodes")
    if raw.node_ids is not None and len(np.unique(raw.node_ids)) < raw.nodes:
        distinct, counts = np.unique(raw.node_ids, return_counts=True)
        raise DataError(f"the node id {distinct[counts.argmax()]} is repeated")
    for what, value in (("features", x), ("labels", labels), ("ids", raw.node_ids)):
        if value is not None:
            raw.rows = value.shape[0]
            if raw.rows != raw.nodes:
                raise DataError(f"it has {raw.nodes:,} nodes, but {what} for {raw.rows:,}")
    if labels is not None:
        raw.y, raw.class_names = _classes(labels, _names(arrays, ("class_names",), raw))
    masks = [np.array(arrays[key]) for name in MASKS for key in (name, name + "s") if key in arrays]
    if len(masks) not in (0, 3):
        raise DataError("the split needs all of train_mask, val_mask and test_mask")
    raw.masks = [mask if len(mask) == raw.nodes else mask.T for mask in masks]
    return raw


def _from_edge_list(arrays: Mapping[str, np.ndarray], nodes: int) -> RawGraph:
    edges = arrays["edge_index"] if "edge_index" in arrays else arrays["edges"].T
    if edges.ndim != 2 or len(edges) != 2 or edges.dtype.kind not in "iu":
        raise DataError("edge_index must be integers of shape [2, E], or edges integers of shape [E, 2]")
    raw = RawGraph(nodes or int(edges.max(initial=0)) + 1, edges[0], edges[1])
    if "edge_weight" in arrays:
        raw.weight = _weights(arrays["edge_weight"].reshape(-1), raw)
    return raw


def _from_matrix(matrix: scipy.sparse.coo_array) -> RawGraph:
    """Entry (i, j) is an edge from i to j."""
    rows, columns = matrix.shape
    raw = RawGraph(rows, matrix.row, matrix.col)
    if rows != columns:
        raw = RawGraph(rows + columns, matrix.row, matrix.col.astype(np.int64) + rows)
        raw.notes.append(f"the {rows:,} x {columns:,} matrix is read as a bipartite graph, rows first")
    if (matrix.data != 1).any():
        raw.weight = _weights(matrix.data, raw)
    return raw


def _weights(values: np.ndarray, raw: RawGraph) -> np.ndarray:
    if values.dtype.kind not in "biuf" or len(values) != len(raw.source):
        raise DataError(
            f"expected {len(raw.source):,} real weights, got {len(values):,} of type {values.dtype}"
        )
    if not (finite := np.abs(values) <= np.finfo(np.float32).max).all():
        raise DataError(
            f"entry {finite.argmin() + 1} has the weight {values[finite.argmin()]}, which is not finite"
        )
    if zeros := np.count_nonzero(values == 0):
        raw.notes.append(f"edges of weight 0, kept: {zeros:,}")
    return values


def _sparse(arrays: Mapping[str, np.ndarray], name: str) -> Any:
    """The matrix stored as `NAME_indptr`, ... or `NAME_matrix.indptr`, ...; with no name, by `save_npz`."""
    for prefix in (f"{name}_", f"{name}_matrix.") if name else ("",):
        if prefix + "shape" not in arrays:
            continue
        layout = np.asarray(arrays.get("format", "csr")).astype(str).item()
        shape = tuple(map(int, arrays[prefix + "shape"]))
        data = arrays[prefix + "data"]
        if layout == "coo":
            ends = arrays["coords"] if "coords" in arrays else (arrays["row"], arrays["col"])
            return scipy.sparse.coo_array((data, tuple(ends)), shape=shape)
        if layout not in ("csr", "csc"):
            raise DataError(f"a {layout} matrix cannot be read; save it as CSR, CSC or COO")
        parts = data, arrays[prefix + "indices"], arrays[prefix + "indptr"]
        if layout == "csc":
            return checked_csr(*parts, shape=shape[::-1]).T
        return checked_csr(*parts, shape=shape)
    return None


def _names(arrays: Mapping[str, np.ndarray], keys: tuple[str, ...], raw: RawGraph) -> np.ndarray | None:
    for key in keys:
        if key not in arrays:
            continue
        try:
            names = np.array(arrays[key])
            return np.char.decode(names, "utf-8") if names.dtype.kind == "S" else names
        except _PickledError:
            raw.notes.append(f"{key} is pickled, and was not read")
    return None


def _classes(labels: np.ndarray, names: np.ndarray | None) -> tuple[np.ndarray, list[str]]:
    """Class numbers and names. Negative numbers, NaN and empty text mean unlabelled."""
    if labels.ndim == 2 and labels.shape[1] > 1:
        if ((labels != 0).sum(1) > 1).any():
            raise DataError(f"the labels of shape {list(labels.shape)} give a node several classes")
        labels = np.where(labels.any(1), labels.argmax(1), -1)
    labels = labels.reshape(-1)
    text = labels.dtype.kind in "SU"
    known = labels.astype(str) != "" if text else labels >= 0
    if not text and (fraction := known & (labels % 1 != 0)).any():
        raise DataError(
            f"node {fraction.argmax()} has the label {labels[fraction.argmax()]}, not a whole number"
        )
    y = np.full(len(labels), -1)
    values, y[known] = np.unique(labels[known].astype(str if text else np.int64), return_inverse=True)
    if names is not None and not text:
        if values.max(initial=0) >= len(names):
            raise DataError(f"the label {values.max()} has no name among the {len(names)} class_names")
        values = names[values]
    return y, [str(value) for value in values]
