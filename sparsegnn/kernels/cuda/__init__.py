"""The kernels in Triton, for CUDA tensors. docs/gpu.md describes the design."""

from sparsegnn.kernels.cuda.backend import Triton

BACKEND = Triton()

__all__ = ["BACKEND"]
