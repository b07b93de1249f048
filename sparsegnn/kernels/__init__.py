"""Raw tensors in and out, with no autograd and no checks. `Backend` is the one interface."""

from sparsegnn.kernels.backend import Backend, sum_dtype
from sparsegnn.kernels.entries import Copied, Csr, Entries
from sparsegnn.kernels.forking import hold_during_fork
from sparsegnn.kernels.host import HostBackend
from sparsegnn.kernels.results import CPU, empty, like_entries, like_rows
from sparsegnn.kernels.sampling import Draw, Drawn, InEdges, Scratch
from sparsegnn.kernels.selection import (
    backend_for,
    backend_named,
    chosen,
    has_host_backend,
    host_backend,
    matches_copy,
    use_backend,
)
from sparsegnn.kernels.storage import is_wrapper
from sparsegnn.kernels.typed import Pairs

__all__ = [
    "CPU",
    "Backend",
    "Copied",
    "Csr",
    "Draw",
    "Drawn",
    "Entries",
    "HostBackend",
    "InEdges",
    "Pairs",
    "Scratch",
    "backend_for",
    "backend_named",
    "chosen",
    "empty",
    "has_host_backend",
    "hold_during_fork",
    "host_backend",
    "is_wrapper",
    "like_entries",
    "like_rows",
    "matches_copy",
    "sum_dtype",
    "use_backend",
]
