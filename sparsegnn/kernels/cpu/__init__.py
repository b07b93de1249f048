from sparsegnn.kernels.reference import BACKEND

__all__ = ["BACKEND"]
