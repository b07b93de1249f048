"""Bundled graphs, file readers, splits and loaders."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sparsegnn.data.errors import DataError
from sparsegnn.data.options import TableOptions

if TYPE_CHECKING:
    from sparsegnn.data.batches import DataLoader
    from sparsegnn.data.dataset import Dataset, from_data
    from sparsegnn.data.loader import LinkNeighborLoader, NeighborLoader
    from sparsegnn.data.sources import BUNDLED, load, read
    from sparsegnn.data.splits import Split

__all__ = [
    "BUNDLED",
    "DataError",
    "DataLoader",
    "Dataset",
    "LinkNeighborLoader",
    "NeighborLoader",
    "Split",
    "TableOptions",
    "from_data",
    "load",
    "read",
]

_HOMES = {
    "BUNDLED": "sources",
    "DataLoader": "batches",
    "Dataset": "dataset",
    "LinkNeighborLoader": "loader",
    "NeighborLoader": "loader",
    "Split": "splits",
    "from_data": "dataset",
    "load": "sources",
    "read": "sources",
}


def __getattr__(name: str) -> Any:
    """Readers load on first use, so that the errors and options are there without torch."""
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
