"""Values that stay the same from call to call, kept in CSR order.

Gathering each value through the CSR's permutation can take as long as the rest of a product. Comparing the
values with a copy, which is what makes the shortcut safe, takes a small part of that.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from sparsegnn.kernels.entries import Entries
from sparsegnn.kernels.results import empty
from sparsegnn.kernels.selection import matches_copy
from sparsegnn.kernels.storage import is_wrapper

_LEAST_ENTRIES = 1 << 19  # fewer values than this are gathered from the CPU's cache
_PATIENCE = 3  # calls before a copy is likely to repay its making
_PENALTY = 8 * _PATIENCE  # further calls, after the values have changed


def may_keep_in_order(entries: Entries) -> bool:
    """Whether `in_csr_order` ever gives anything for these entries."""
    return entries.nnz >= _LEAST_ENTRIES


def in_csr_order(entries: Entries, values: Tensor) -> Tensor | None:
    """`values` by CSR position, if this very tensor keeps coming back unchanged; else None."""
    if not may_keep_in_order(entries) or values.requires_grad or is_wrapper(values):
        return None
    order = entries.csr.order
    if order is None:
        return None
    last = entries.derived("constant values", WeakTensorKeyDictionary)  # its one item dies with the tensor
    calls, copy, ordered = last.get(values, (0, None, None))
    if copy is not None and not matches_copy(copy, values):
        calls = -_PENALTY
        copy = ordered = None
    elif calls == _PATIENCE:
        copy = empty(values.shape, values.dtype).copy_(values)
        ordered = torch.index_select(copy, 0, order, out=empty(values.shape, values.dtype))
    if calls == 0:
        last.clear()
    last[values] = calls + 1, copy, ordered
    return ordered
