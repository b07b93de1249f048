"""From index tensors to their structure: checked once, and never stale."""

from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor

from sparsegnn.compat import capturing, outside_transient_modes, unwrapped, version_of
from sparsegnn.kernels import backend_for
from sparsegnn.pattern.budget import Slot, ledger
from sparsegnn.pattern.checking import checked, of_private_copies
from sparsegnn.pattern.structure import Structure

# Slices of one long tensor share its storage, and must not pile up while it lives.
_PER_STORAGE = 8


class _Owned(NamedTuple):
    buffer: ref[Tensor]
    stamp: object = None  # the buffer's version and the sizes, when it was last compared
    structure: Structure | None = None


# A hit here proves nothing, since NumPy, DLPack and `.data` write without a trace: it is compared in full.
_seen: WeakKeyDictionary[object, dict[tuple[int, ...], Slot]] = WeakKeyDictionary()
# Module buffers, with the state in which each was last compared.
_owned: WeakKeyDictionary[torch.UntypedStorage, _Owned] = WeakKeyDictionary()

_STEPS: dict[str, Callable[[Structure], Structure]] = {
    "T": attrgetter("T"),
    "I": attrgetter("incidence"),
    "L": Structure.with_loops,
    "D": Structure.without_loops,
}


def cached(
    row: Tensor, col: Tensor, shape: tuple[int, int], owner: object = None, *, pinned: bool = False
) -> Structure:
    """The structure of these indices, built once while their memory lives and holds the same numbers.

    `owner` stands in for the memory when it hands out new tensors on every request. Unless it is `pinned`,
    the structure may be evicted when it is no longer in use; see `budget`.
    """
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
    memory = first.untyped_storage() if owner is None else owner
    slots = _seen.get(memory)
    slot = None if slots is None else slots.get(key)
    if slots is None or slot is None:
        slot = _new_slot(memory, key)
    elif len(slots) > 1:
        with ledger.lock:
            slots[key] = slots.pop(key, slot)  # now the most recent
    if pinned and not slot.is_pinned:
        ledger.pin(slot)

    known = slot.structure
    if known is not None and not capturing(row):
        known.on_this_stream()
        if outside_transient_modes(lambda: backend_for(row.device).same_indices(known, first, second)):
            if ledger.last is not slot.ref and not slot.is_pinned:
                ledger.hit(slot)
            return known.T if flip else known
    found = checked(row, col, shape)
    ledger.fill(slot, found.T if flip else found)
    return found


def _new_slot(memory: object, key: tuple[int, ...]) -> Slot:
    with ledger.lock:
        slots = _seen.setdefault(memory, {})
        slot = slots.setdefault(key, Slot())
        for old in list(slots)[:-_PER_STORAGE]:
            del slots[old]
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


def owned(indices: Tensor, shape: tuple[int, int]) -> Structure:
    """`cached` for a module's [2, E] buffer. A CUDA graph takes it as it was on its last use before capture."""
    if indices.is_inference():  # which has no version
        return cached(indices[0], indices[1], shape, pinned=True)
    storage = indices.untyped_storage()
    stamp = (version_of(indices), indices.shape, shape)
    last = _owned.get(storage) if capturing(indices) else None
    if last is not None and last.structure is not None and last.stamp == stamp and last.buffer() is indices:
        return last.structure
    structure = cached(indices[0], indices[1], shape, pinned=True)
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
        structure = cached(row, col, (rows, cols)) if buffer is None else owned(buffer, (rows, cols))
    structure.on_this_stream()
    for step in steps:
        structure = _STEPS[step](structure)
    return structure
