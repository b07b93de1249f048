"""A graph from an edge table and a node table."""

from sparsegnn.data.tables.join import read_tables

__all__ = ["read_tables"]
