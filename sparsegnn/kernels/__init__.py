"""Raw tensors in and out, with no autograd and no checks. `Backend` is the one interface."""

from sparsegnn.kernels.backend import Backend, sum_dtype
from sparsegnn.kernels.entries import Csr, Entries
from sparsegnn.kernels.selection import backend_for, backend_named, chosen, use_backend

__all__ = [
    "Backend",
    "Csr",
    "Entries",
    "backend_for",
    "backend_named",
    "chosen",
    "sum_dtype",
    "use_backend",
]
