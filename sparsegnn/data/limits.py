"""The sizes past which input is refused before any work, and the refusal of a damaged file."""

import lzma
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sparsegnn.data.errors import DataError, option, wording_of

MAX_NODES = 2**31 - 1  # the kernels index with int32
MAX_EDGES = 2**31 - 1
MAX_CLASSES = 10_000
MAX_COLUMNS = 100_000
MAX_DENSE_BYTES = 2**34
MAX_ROW_BYTES = 2**22
FREE_BYTES = 2**28  # what a file may expand to, however small it is
# Declaring nodes costs a file nothing, so their number must be backed by content.
FREE_NODES = 10_000_000
NODES_PER_EDGE = 10


# What NumPy, SciPy, Arrow, json and the decompressors raise on a damaged file.
_DAMAGED = (
    *(OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RuntimeError),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError),
)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn what goes wrong inside into a `DataError` that names the file."""
    if not path.exists():
        raise DataError(f"there is no file {path}")
    try:
        yield
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20].decode(errors="replace")
        raise DataError(
            f"cannot read {path}: it is not {error.encoding} text near {near!r}; save it as UTF-8, or name its "
            "encoding, which for Excel is often ",
            option("encoding", "cp1252"),
        ) from error
    except _DAMAGED as error:
        raise DataError(f"cannot read {path}: ", wording_of(error)) from error


def check_graph_size(nodes: int, edges: int, described_nodes: int = 0) -> None:
    """Refuse a declared size. `described_nodes` counts the nodes that have features or labels."""
    if nodes > MAX_NODES or edges > MAX_EDGES:
        raise DataError(f"{nodes:,} nodes and {edges:,} edges are past the limit of {MAX_NODES:,} of each")
    if nodes > max(FREE_NODES, NODES_PER_EDGE * edges, described_nodes):
        raise DataError(
            f"{nodes:,} nodes are declared for only {edges:,} edges; above {FREE_NODES:,} nodes "
            f"the limit is {NODES_PER_EDGE} nodes per edge"
        )


def check_expansion(size: int, file_size: int, ratio: int = 1000) -> None:
    """Refuse contents of `size` bytes that no real data packs into `file_size` bytes, or that are too large."""
    if size > (limit := min(MAX_DENSE_BYTES, max(FREE_BYTES, ratio * file_size))):
        raise DataError(
            f"its {file_size:,} bytes expand past {limit >> 20:,} MiB, the limit for a file of this size"
        )


def check_dense_size(what: str, shape: tuple[int, ...], itemsize: int = 4) -> None:
    """Refuse an array that would be too large to hold in memory."""
    size = math.prod(shape) * itemsize
    if size > MAX_DENSE_BYTES:
        raise DataError(
            f"{what} of shape {list(shape)} would take {size / 2**30:,.0f} GiB; the limit is "
            f"{MAX_DENSE_BYTES >> 30} GiB, except for memory-mapped .npy files"
        )
