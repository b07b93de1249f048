"""Memory for results: for every backend, and for the fake results that tracing asks for."""

import ctypes
import math
import mmap
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from sparsegnn.kernels.backend import sum_dtype

CPU = torch.device("cpu")
_HUGE_FROM = 4 << 20

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class _Sized(Protocol):
    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def nnz(self) -> int: ...


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device = CPU) -> Tensor:
    """`torch.empty`, on huge pages when large: faults on small pages can take as long as the kernel."""
    # torch parses separate sizes faster than a tuple of them.
    out = (
        torch.empty(*shape, dtype=dtype, device=device)
        if shape
        else torch.empty((), dtype=dtype, device=device)
    )
    size = out.numel() * dtype.itemsize  # `nbytes` raises for a symbolic size
    if type(out) is Tensor and size >= _HUGE_FROM and out.is_cpu and sys.platform == "linux":
        skip = -out.data_ptr() % mmap.PAGESIZE
        whole_pages = (size - skip) // mmap.PAGESIZE * mmap.PAGESIZE
        _madvise(out.data_ptr() + skip, whole_pages, mmap.MADV_HUGEPAGE)
    return out


def allocator(shape: Sequence[int], dtype: torch.dtype) -> Callable[[], Tensor]:
    """`empty` on the CPU, for many calls with these arguments. `shape` has at least one size."""
    if math.prod(shape) * dtype.itemsize >= _HUGE_FROM:
        return partial(empty, shape, dtype)
    return partial(torch.empty, *shape, dtype=dtype, device=CPU)


def like_rows(entries: _Sized, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Room for features like x for each row: [N, F] or [N, H, F], by default in x's dtype."""
    _, *row = x.shape
    return empty((entries.shape[0], *row), dtype or x.dtype, x.device)


def like_entries(entries: _Sized, x: Tensor) -> Tensor:
    """Room for one coefficient for each entry and head of the features x: [E] or [E, H]."""
    _, *heads, _ = x.shape
    return empty((entries.nnz, *heads), sum_dtype(x.dtype), x.device)
