"""Graphs kept as arrays: `.npz` files, folders of `.npy` files, and sparse matrices."""

import math
import mmap
import re
import sys
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
import scipy.sparse

from sparsegnn.data.errors import DataError
from sparsegnn.data.graph import RawGraph
from sparsegnn.data.limits import FREE_NODES, check_dense_size

# Each tuple lists the names of one thing, the most preferred first.
FEATURES = ("x", "node_features", "features", "attr_matrix", "attr", "node_feat", "node_attr")
LABELS = ("y", "node_labels", "labels", "node_label")
ADJACENCY = ("adj", "adj_matrix", "")
PARTS = (("train",), ("val", "valid"), ("test",))
# What an encoding of version 1 did not read, and so must not find now.
_SINCE_VERSION_2 = re.compile(
    r"node_(feat|attr|label)([._].*)?|(x|(node_)?features)[._].*|attr|adj|adj_matrix|(attr|adj)(\.|_matrix_).*"
    r"|.*_idx|idx_.*|valid_masks?"
)
SCAN_BYTES = 1 << 24


def read_npz(path: Path, saved: dict[str, Any] | None) -> RawGraph:
    """The graph in the named arrays of an `.npz` file, or in a matrix from `scipy.sparse.save_npz`."""
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        return _from_arrays(_Arrays(members, lambda key: _member(archive, members[key], key), saved), saved)


def read_npy_folder(folder: Path, saved: dict[str, Any] | None) -> RawGraph:
    """The graph in a folder of `NAME.npy` files, with its features memory-mapped."""

    def mapped(key: str) -> np.ndarray:
        path = folder / f"{key}.npy"
        return map_features(path) if key in FEATURES else np.load(path, mmap_mode="r")

    return _from_arrays(_Arrays(sorted(path.stem for path in folder.glob("*.npy")), mapped, saved), saved)


def from_matrix(matrix: Any, bipartite: bool, saved: dict[str, Any] | None) -> RawGraph:
    """The graph of a COO matrix. Entry (i, j) is an edge from i to j."""
    rows, columns = matrix.shape
    raw = RawGraph(rows, matrix.row, matrix.col)
    if rows != columns or bipartite:
        raw = RawGraph(rows + columns, matrix.row, matrix.col.astype(np.int64) + rows)
        raw.notes.append(f"the {rows:,} x {columns:,} matrix is read as a bipartite graph, rows first")
        raw.encoding["bipartite"] = bipartite
    if (matrix.data != 1).any():
        raw.weight = weight = _weights(matrix.data, raw)
        mirrored = raw.nodes == rows and float(weight.min()) == -float(weight.max()) < 0
        if mirrored and saved is None and not (matrix + matrix.T).count_nonzero():
            raw.directed = True
            raw.notes.append("the matrix is skew-symmetric, so it is read as directed")
    return raw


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


class _Arrays:
    """Named arrays, each loaded when it is asked for. It keeps track of those that never are."""

    def __init__(
        self, names: Iterable[str], load: Callable[[str], np.ndarray], saved: dict[str, Any] | None
    ) -> None:
        self.unread = [name for name in names if name != "_is_array"]  # a mark of `save_npz`
        legacy = saved is not None and saved["version"] == 1
        self.names = {name for name in self.unread if not (legacy and _SINCE_VERSION_2.fullmatch(name))}
        self.load = load

    def __contains__(self, key: str) -> bool:
        return key in self.names

    def __getitem__(self, key: str) -> np.ndarray:
        if key not in self.names:
            raise DataError(f"it lacks the array {key}")
        self.unread = [name for name in self.unread if name != key]
        return self.load(key)

    def first(self, keys: Iterable[str]) -> np.ndarray | None:
        return next((self[key] for key in keys if key in self), None)


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, key: str) -> np.ndarray:
    """An array of an `.npz` file, checked against its declared size before it is allocated."""
    with archive.open(member) as file:
        shape, dtype = _header(file)
        if dtype.hasobject:
            raise _PickledError(f"the array {key} is pickled, and pickles can run code; save plain numbers")
        check_dense_size(f"the array {key}", shape, dtype.itemsize)
        size = math.prod(shape) * dtype.itemsize
        if size > member.file_size or (not size and max(shape, default=0) > FREE_NODES):
            raise DataError(f"the array {key} declares the shape {list(shape)}, more than the file holds")
        file.seek(0)
        return np.lib.format.read_array(file)


class _PickledError(DataError):
    pass


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    if np.lib.format.read_magic(file) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    return shape, dtype


def _from_arrays(arrays: _Arrays, saved: dict[str, Any] | None) -> RawGraph:
    x = _matrix(arrays, FEATURES)
    labels = arrays.first(LABELS)
    if "edge_index" in arrays or "edges" in arrays:
        described = next((value.shape[0] for value in (x, labels) if value is not None), 0)
        raw = _from_edge_list(arrays, described)
    elif (matrix := _matrix(arrays, ADJACENCY)) is not None:
        raw = from_matrix(scipy.sparse.coo_array(matrix), False, saved)
    else:
        found = ", ".join(sorted(arrays.names))
        raise DataError(f"found no edge_index, edges, adj_matrix or adj_indptr among the arrays: {found}")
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
    raw.masks = [_mask(arrays, names, raw.nodes) for names in PARTS]
    if raw.masks[1] is None and raw.masks[2] is not None:
        raw.notes.append("its split names no validation nodes, so a fixed fifth of its training nodes serve")
    if arrays.unread:
        raw.notes.append(f"arrays not read: {', '.join(arrays.unread)}")
    return raw


def _mask(arrays: _Arrays, names: tuple[str, ...], nodes: int) -> np.ndarray | None:
    """One part of the split as [N] or [N, S], from its masks or from the numbers of its nodes."""
    forms = ("{}_mask", "{}_masks", "{}_idx", "idx_{}")
    key = next((key for form in forms for name in names if (key := form.format(name)) in arrays), None)
    if key is None:
        return None
    given = np.array(arrays[key])
    if "mask" in key or given.dtype == bool:
        return given if len(given) == nodes else given.T
    if given.size and (given.dtype.kind not in "iu" or given.min() < 0 or given.max() >= nodes):
        raise DataError(f"{key} must hold node numbers from 0 to {nodes - 1:,}")
    given = np.atleast_2d(given.squeeze()).astype(np.int64)  # [S, K]
    check_dense_size("the splits", (len(given), nodes), 1)
    mask = np.zeros((len(given), nodes), bool)
    np.put_along_axis(mask, given, True, axis=1)
    return mask.T


def _from_edge_list(arrays: _Arrays, nodes: int) -> RawGraph:
    edges = arrays["edge_index"] if "edge_index" in arrays else arrays["edges"].T
    if edges.ndim != 2 or len(edges) != 2 or edges.dtype.kind not in "iu":
        raise DataError("edge_index must be integers of shape [2, E], or edges integers of shape [E, 2]")
    raw = RawGraph(nodes or int(edges.max(initial=0)) + 1, edges[0], edges[1])
    if (weight := arrays.first(["edge_weight"])) is not None:
        raw.weight = _weights(weight.reshape(-1), raw)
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


def _matrix(arrays: _Arrays, names: tuple[str, ...]) -> Any:
    """The array `NAME`, or the matrix stored as `NAME_indptr`, ... or `NAME.indptr`, ...; "" is `save_npz`'s."""
    if (dense := arrays.first(names)) is not None:
        return dense
    for prefix in (name and name + mark for name in names for mark in "_."):
        if prefix + "shape" not in arrays or prefix + "data" not in arrays:
            continue
        layout = arrays["format"].astype(str).item() if "format" in arrays else "csr"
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


def _names(arrays: _Arrays, keys: tuple[str, ...], raw: RawGraph) -> np.ndarray | None:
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
