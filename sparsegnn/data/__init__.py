"""Bundled graphs, file readers, splits and neighbour sampling."""

from sparsegnn.data.dataset import Dataset, from_data
from sparsegnn.data.limits import DataError
from sparsegnn.data.loader import NeighborLoader
from sparsegnn.data.options import TableOptions
from sparsegnn.data.sources import BUNDLED, load, read
from sparsegnn.data.splits import Split

__all__ = [
    "BUNDLED",
    "DataError",
    "Dataset",
    "NeighborLoader",
    "Split",
    "TableOptions",
    "from_data",
    "load",
    "read",
]
