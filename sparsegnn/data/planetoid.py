"""Planetoid folders (`ind.NAME.x` and so on), read without letting their pickles run code."""

import collections
import io
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from sparsegnn.data.arrays import checked_csr
from sparsegnn.data.errors import DataError
from sparsegnn.data.graph import RawGraph
from sparsegnn.data.limits import check_dense_size, check_graph_size

VALIDATION_NODES = 500


class _Record:
    """Stands in for a NumPy or SciPy object: it keeps what the pickle passes, and does nothing with it."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle._Unpickler):  # the C one allocates whatever size a file declares
    dispatch = pickle._Unpickler.dispatch.copy()
    del dispatch[pickle.BYTEARRAY8[0]]  # as would this one

    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        if package in ("numpy", "scipy") and name in ("_reconstruct", "ndarray", "dtype", "csr_matrix"):
            return _Record
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes in protocol 2
            return lambda text, _: text
        if (module, name) == ("collections", "defaultdict"):
            return lambda *_: collections.defaultdict(list)
        if package in ("builtins", "__builtin__") and name == "list":
            return _Record
        raise DataError(f"it refers to {module}.{name}, but a Planetoid file holds only arrays and lists")


def read_planetoid(graph_file: Path) -> RawGraph:
    """The graph with its public split: the labelled rows first, then 500 more, then the test index."""

    def part(suffix: str) -> Any:
        path = graph_file.with_suffix(suffix)
        try:
            return _Unpickler(io.BytesIO(path.read_bytes()), encoding="latin1").load()
        except Exception as error:  # a damaged pickle can raise anything
            raise DataError(f"{path.name}: {str(error) or 'it is cut short'}") from error

    neighbours = part(".graph")
    test = np.loadtxt(graph_file.with_suffix(".test.index"), dtype=np.int64, ndmin=1)
    x = scipy.sparse.vstack([_matrix(part(".allx")), _matrix(part(".tx"))])
    one_hot = np.vstack([_array(part(".ally")), _array(part(".ty"))])
    rows = np.concatenate([np.arange(len(one_hot) - len(test)), test])
    if len(np.unique(rows)) != len(one_hot) or x.shape[0] != len(one_hot) or rows.min() < 0:
        raise DataError("the test index does not fit the features and labels beside it")
    nodes = max(len(neighbours), int(rows.max()) + 1)
    check_graph_size(nodes, edges := sum(map(len, neighbours.values())))
    if edges > graph_file.stat().st_size:
        raise DataError(f"it declares {edges:,} edges, more than a file of its size can hold")
    check_dense_size("features", (nodes, x.shape[1]))
    pairs = np.array([(a, b) for a, ends in neighbours.items() for b in ends], np.int64).reshape(-1, 2)

    raw = RawGraph(nodes, *pairs[pairs[:, 0] != pairs[:, 1]].T)
    if loops := len(pairs) - len(raw.source):
        raw.notes.append(f"self-loops, left out as in the published benchmark: {loops:,}")
    raw.x = np.zeros((nodes, x.shape[1]), np.float32)
    raw.y = np.full(nodes, -1)
    raw.x[rows] = x.toarray()
    raw.y[rows] = np.where(one_hot.any(1), one_hot.argmax(1), -1)
    raw.rows = nodes
    raw.class_names = [str(label) for label in range(one_hot.shape[1])]
    node = np.arange(nodes)
    train = len(_array(part(".y")))
    is_test = np.isin(node, test)
    raw.masks = [node < train, (node >= train) & (node < train + VALIDATION_NODES) & ~is_test, is_test]
    return raw


def _array(record: _Record) -> np.ndarray:
    _, shape, dtype, fortran, content = record.state
    dtype = np.dtype(dtype.arguments[0]).newbyteorder(dtype.state[1])
    if dtype.kind not in "biuf":
        raise DataError(f"it holds an array of {dtype}, but a Planetoid file holds only numbers")
    content = content.encode("latin1") if isinstance(content, str) else content
    return np.frombuffer(content, dtype).reshape(shape, order="F" if fortran else "C")


def _matrix(record: _Record) -> scipy.sparse.csr_array:
    arrays = (_array(record.state[key]) for key in ("data", "indices", "indptr"))
    return checked_csr(*arrays, shape=record.state["_shape"])
