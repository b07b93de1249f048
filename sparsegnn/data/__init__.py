"""Bundled graphs, file readers, splits and neighbour sampling."""

from .dataset import Dataset, from_data
from .limits import DataError
from .options import TableOptions
from .sources import BUNDLED, load, read
from .splits import Split

__all__ = ["BUNDLED", "DataError", "Dataset", "Split", "TableOptions", "from_data", "load", "read"]
