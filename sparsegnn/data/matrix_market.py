"""Matrix Market files, checked for their size before SciPy reads them."""

import io
from pathlib import Path

import scipy.io
import scipy.sparse

from sparsegnn.data.errors import DataError
from sparsegnn.data.formats import open_bytes
from sparsegnn.data.limits import MAX_ROW_BYTES, check_graph_size

ENTRY_BYTES = 256  # far more than two indices and a complex number take


def read_matrix_market(path: Path) -> scipy.sparse.coo_array:
    """The matrix in a plain or compressed file of any name."""
    with open_bytes(path) as file:
        piece = file.read(MAX_ROW_BYTES)
        rows, columns, entries, *_ = scipy.io.mminfo(io.BytesIO(piece))
        check_graph_size(max(rows, columns), entries)
        size = len(piece)
        while piece := file.read(MAX_ROW_BYTES):
            size += len(piece)
            if len(piece) == MAX_ROW_BYTES and b"\n" not in piece:
                raise DataError(f"a line is longer than the limit of {MAX_ROW_BYTES >> 20} MiB")
            if size > MAX_ROW_BYTES + ENTRY_BYTES * entries:
                raise DataError(f"it holds far more text than the {entries:,} entries that it declares")
    if entries > 2 * size:  # a symmetric array stores half of them
        raise DataError(f"it declares {entries:,} entries, more than a file of its size can hold")
    with open_bytes(path) as file:
        return scipy.sparse.coo_array(scipy.io.mmread(file, spmatrix=False))
