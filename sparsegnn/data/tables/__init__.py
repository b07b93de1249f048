"""A graph from an edge table and node tables."""

from sparsegnn.data.tables.files import Request
from sparsegnn.data.tables.join import read_tables
from sparsegnn.data.tables.table import Table

__all__ = ["Request", "Table", "read_tables"]
