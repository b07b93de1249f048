"""From index tensors to their structure: checked once, and never stale."""

import ctypes
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor

from sparsegnn.compat import (
    HAS_KERNELS,
    capturing,
    outside_transient_modes,
    under_functorch,
    unwrapped,
    version_of,
)
from sparsegnn.kernels import backend_for
from sparsegnn.pattern.budget import Slot, ledger
from sparsegnn.pattern.checking import checked, of_private_copies
from sparsegnn.pattern.comparing import note_match, still_holds
from sparsegnn.pattern.structure import Structure

# Slices of one long tensor share its storage, and must not pile up while it lives.
_PER_STORAGE = 8
_CPU = torch.device("cpu")
_HostMemory = ctypes.c_char * (1 << 40)  # longer than any row of indices


class _Owned(NamedTuple):
    buffer: ref[Tensor]
    stamp: object = None  # the buffer's version and the sizes, when it was last compared
    structure: Structure | None = None


# A hit here proves nothing, since NumPy, DLPack and `.data` write without a trace: it is compared in full.
# By the `id` of the memory, with the reference that removes the item when the memory dies.
_seen: dict[int, tuple[dict[tuple[int, ...], Slot], ref[Any]]] = {}
# Module buffers, with the state in which each was last compared.
_owned: WeakKeyDictionary[torch.UntypedStorage, _Owned] = WeakKeyDictionary()

_STEPS: dict[str, Callable[[Structure], Structure]] = {
    "T": attrgetter("T"),
    "I": attrgetter("incidence"),
    "L": Structure.with_loops,
    "D": Structure.without_loops,
}


def cached(
    row: Tensor,
    col: Tensor,
    shape: tuple[int, int],
    owner: object = None,
    *,
    pinned: bool = False,
    tracked: bool = True,
) -> Structure:
    """The structure of these indices, built once while their memory lives and holds the same numbers.

    `owner` stands in for the memory when it hands out new tensors on every request. Unless it is `pinned`,
    the structure may be evicted when it is no longer in use; see `budget`. `tracked` says that torch
    counts its own writes to the indices, which a compiled program does not; see `comparing`.
    """
    if not HAS_KERNELS:  # so there is no telling whether these have memory
        return checked(row, col, shape)
    row, col = unwrapped(row), unwrapped(col)
    row_at, col_at = row.data_ptr(), col.data_ptr()
    flip = owner is None and row_at < col_at  # both directions of a graph share one slot
    first, second = (col, row) if flip else (row, col)
    key: tuple[int, ...]
    if owner is not None:  # whose tensors may lie anywhere
        key = (row.shape[0], *shape)
    elif flip:
        key = (col_at, row_at, row.shape[0], shape[1], shape[0])
    else:
        key = (row_at, col_at, row.shape[0], shape[0], shape[1])
    slot = _slot(first.untyped_storage() if owner is None else owner, key)
    if pinned and not slot.is_pinned:
        ledger.pin(slot)

    known = slot.structure
    if known is not None and not capturing(row):
        known.on_this_stream()
        if outside_transient_modes(partial(still_holds, known, first, second, tracked)):
            if ledger.last is not slot.ref:
                ledger.hit(slot)
            return known.T if flip else known
    found = checked(row, col, shape)
    stored = found.T if flip else found
    ledger.fill(slot, stored)
    if tracked and not row.is_cpu:
        note_match(stored, first, second)
    return found


def cached_edges(edge_index: Tensor, shape: tuple[int, int]) -> Structure:
    """`cached` for a checked [2, E] tensor, with `edge_index[1]` as the rows.

    On the CPU a hit makes no views, which would take as long as all the rest.
    """
    is_plain = type(edge_index) is Tensor and edge_index.is_cpu and edge_index.is_contiguous()
    if under_functorch() or not (is_plain and (col_at := edge_index.data_ptr())):
        col, row = edge_index.unbind()
        return cached(row, col, shape)
    nnz = edge_index.shape[1]
    row_at = col_at + nnz * edge_index.itemsize
    slot = _slot(edge_index.untyped_storage(), (row_at, col_at, nnz, shape[0], shape[1]))
    known = slot.structure
    if known is not None and nnz:
        # Views would keep the storage alive. These own nothing, and are read only while the key finds them.
        aliases = slot.aliases
        if aliases is None:
            aliases = slot.aliases = _alias(row_at, edge_index), _alias(col_at, edge_index)
        if backend_for(_CPU).same_indices(known.on_this_stream(), *aliases):
            if ledger.last is not slot.ref:
                ledger.hit(slot)
            return known
    col, row = edge_index.unbind()
    found = checked(row, col, shape)
    ledger.fill(slot, found)
    return found


def _alias(address: int, edge_index: Tensor) -> Tensor:
    """The row of `edge_index` at this address."""
    memory = _HostMemory.from_address(address)
    return torch.frombuffer(memory, dtype=edge_index.dtype, count=edge_index.shape[1])


def _slot(memory: object, key: tuple[int, ...]) -> Slot:
    """The place for a graph in this memory, which becomes the memory's most recent."""
    seen = _seen.get(id(memory))
    if seen is None:
        slot = Slot()
        # Should another thread be first, its graph is only built again.
        _seen[id(memory)] = {key: slot}, ref(memory, partial(_seen.pop, id(memory)))
        return slot
    slots = seen[0]
    found = slots.get(key)
    if found is not None and len(slots) == 1:
        return found
    with ledger.lock:
        slot = slots[key] = slots.pop(key) if key in slots else Slot()
        if len(slots) > _PER_STORAGE:
            del slots[next(iter(slots))]
    return slot


def clear_cache() -> None:
    """Free what has been derived from the `edge_index` tensors seen so far. It is built again when needed.

    A `Pattern`, a `SparseMatrix`, a module that owns a pattern and a pending backward pass keep their own.
    Without this call the cache holds at most 256 MB beyond the graphs of the current step.
    """
    ledger.clear()


def claim(indices: Tensor) -> None:
    """Tell `resolve` that a compiled program which reads these [2, E] indices may go through `owned`."""
    _owned.setdefault(indices.untyped_storage(), _Owned(ref(indices)))


def owned(indices: Tensor, shape: tuple[int, int], tracked: bool = True) -> Structure:
    """`cached` for a module's [2, E] buffer. A CUDA graph takes it as it was on its last use before capture."""
    if indices.is_inference():  # which has no version
        return cached(indices[0], indices[1], shape, pinned=True, tracked=tracked)
    storage = indices.untyped_storage()
    stamp = (version_of(indices), indices.shape, shape)
    last = _owned.get(storage) if capturing(indices) else None
    if last is not None and last.structure is not None and last.stamp == stamp and last.buffer() is indices:
        return last.structure
    structure = cached(indices[0], indices[1], shape, pinned=True, tracked=tracked)
    _owned[storage] = _Owned(ref(indices), stamp, structure)
    return structure


def _buffer_of(row: Tensor, col: Tensor) -> Tensor | None:
    """The claimed buffer whose two rows these are."""
    entry = _owned.get(row.untyped_storage())
    buffer = None if entry is None else entry.buffer()
    return buffer if buffer is not None and row.is_set_to(buffer[0]) and col.is_set_to(buffer[1]) else None


def resolve(row: Tensor, col: Tensor, rows: int, cols: int, steps: str) -> Structure:
    """The structure that a `Traced` with these fields stands for."""
    structure = of_private_copies(row, col, (rows, cols))
    if structure is None:
        buffer = _buffer_of(row, col)
        if buffer is None:
            structure = cached(row, col, (rows, cols), tracked=False)
        else:
            structure = owned(buffer, (rows, cols), tracked=False)
    structure.on_this_stream()
    for step in steps:
        structure = _STEPS[step](structure)
    return structure
