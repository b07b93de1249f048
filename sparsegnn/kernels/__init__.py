"""Raw tensors in and out, with no autograd and no checks. `Backend` is the one interface."""

from sparsegnn.kernels.backend import Backend, sum_dtype
from sparsegnn.kernels.entries import Csr, Entries
from sparsegnn.kernels.forking import hold_during_fork
from sparsegnn.kernels.sampling import InEdges, Sample, Scratch
from sparsegnn.kernels.selection import backend_for, backend_named, chosen, use_backend
from sparsegnn.kernels.storage import is_wrapper

__all__ = [
    "Backend",
    "Csr",
    "Entries",
    "InEdges",
    "Sample",
    "Scratch",
    "backend_for",
    "backend_named",
    "chosen",
    "hold_during_fork",
    "is_wrapper",
    "sum_dtype",
    "use_backend",
]
