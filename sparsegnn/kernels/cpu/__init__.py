"""The CPU backend: Numba kernels on explicit vectors, run on torch's threads."""

from sparsegnn.kernels.cpu.backend import Cpu

BACKEND = Cpu()
