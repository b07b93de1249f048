"""Values that stay the same from call to call, kept in CSR order.

Gathering each value through the CSR's permutation can take as long as the rest of a product. Comparing the
values with a copy, which is what makes the shortcut safe, takes a small part of that.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from sparsegnn.kernels.cpu import indices
from sparsegnn.kernels.cpu.frames import words
from sparsegnn.kernels.cpu.memory import empty
from sparsegnn.kernels.cpu.threads import launch, spread
from sparsegnn.kernels.entries import Entries
from sparsegnn.kernels.storage import is_wrapper

_LEAST_ENTRIES = 1 << 19  # fewer values than this are gathered from the cache
_PATIENCE = 3  # calls before a copy is likely to repay its making


def in_csr_order(entries: Entries, values: Tensor) -> Tensor | None:
    """`values` by CSR position, if this very tensor keeps coming back unchanged; else None."""
    if entries.nnz < _LEAST_ENTRIES or values.requires_grad or (order := entries.csr.order) is None:
        return None
    if is_wrapper(values):
        return None
    last = entries.derived("constant values", WeakTensorKeyDictionary)  # its one item dies with the tensor
    calls, copy, ordered = last.get(values, (0, None, None))
    if copy is not None and not _same_bits(copy, values):
        calls, copy, ordered = -8 * _PATIENCE, None, None
    elif calls == _PATIENCE:
        copy = empty(values.shape, values.dtype).copy_(values)
        ordered = torch.index_select(copy, 0, order, out=empty(values.shape, values.dtype))
    if calls == 0:
        last.clear()
    last[values] = calls + 1, copy, ordered
    return ordered


def _same_bits(copy: Tensor, values: Tensor) -> bool:
    if copy.shape != values.shape or copy.dtype != values.dtype or values.is_neg():
        return False
    old, new, (differs, place) = copy.view(torch.int32), values.contiguous().view(torch.int32), words(1)
    launch(
        (indices.compare,), (new, new, old, old, place), old.numel(), spread(old.numel()), old.numel() * 16
    )
    return not differs[0]
