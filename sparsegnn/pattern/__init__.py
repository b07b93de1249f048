"""`Pattern`: validated sparse structure, sorted on demand and cached."""

from sparsegnn.pattern.cache import clear_cache, resolve
from sparsegnn.pattern.pattern import Pattern, structure_of, structure_of_edges
from sparsegnn.pattern.structure import Structure
from sparsegnn.pattern.traced import AnyStructure, Traced

__all__ = [
    "AnyStructure",
    "Pattern",
    "Structure",
    "Traced",
    "clear_cache",
    "resolve",
    "structure_of",
    "structure_of_edges",
]
