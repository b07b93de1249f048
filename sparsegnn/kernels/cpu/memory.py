"""Memory for results."""

import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

CPU = torch.device("cpu")
_HUGE_FROM = 4 << 20

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`torch.empty`, on huge pages when large: faults on small pages can take as long as the kernel."""
    out = torch.empty(shape, dtype=dtype, device=CPU)
    if sys.platform == "linux" and out.nbytes >= _HUGE_FROM:
        skip = -out.data_ptr() % mmap.PAGESIZE
        _madvise(
            out.data_ptr() + skip, (out.nbytes - skip) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_HUGEPAGE
        )
    return out
