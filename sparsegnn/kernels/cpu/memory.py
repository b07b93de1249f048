"""The name under which `sparse.runs` imports `kernels.empty`."""

from sparsegnn.kernels.results import empty

__all__ = ["empty"]
