"""From index tensors to their structure: checked once, and never stale."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import torch
from torch import Tensor

from sparsegnn.kernels import backend_for
from sparsegnn.pattern.modes import capturing, lasting, unwrapped
from sparsegnn.pattern.structure import Memo, Structure, check_size

# Slices of one long tensor share its storage, and must not pile up while it lives.
_PER_STORAGE = 8

# A hit here proves nothing, since NumPy, DLPack and `.data` write without a trace: it is compared in full.
_seen: WeakKeyDictionary[object, dict[tuple[int, ...], Structure]] = WeakKeyDictionary()
# Private copies, by address. A memo lives no longer than its copy, so a hit here needs no comparison.
_private: WeakValueDictionary[tuple[object, ...], Memo] = WeakValueDictionary()
# Module buffers, with the state in which each was last compared.
_owned: WeakKeyDictionary[torch.UntypedStorage, tuple[object, ref[Tensor], Any]] = WeakKeyDictionary()

_STEPS: dict[str, Callable[[Structure], Structure]] = {
    "T": attrgetter("T"),
    "I": attrgetter("incidence"),
    "L": Structure.with_loops,
    "D": Structure.without_loops,
}


def _private_key(row: Tensor, col: Tensor, shape: tuple[int, int]) -> tuple[object, ...]:
    return row.data_ptr(), col.data_ptr(), row.shape[0], shape, row.device


def checked(row: Tensor, col: Tensor, shape: tuple[int, int]) -> Structure:
    """A new structure on private copies of the indices."""
    check_size(shape, row.shape[0])
    if capturing(row):
        raise RuntimeError(
            "indices cannot be checked while a CUDA graph is being captured: build a Pattern before and pass "
            "that, or run a module that owns its pattern once before"
        )
    row, col = unwrapped(row), unwrapped(col)
    copies = lasting(lambda: backend_for(row.device).copy_indices(row, col, shape))
    if copies is None:
        _refuse(row, col, shape)
    structure = Structure.of(copies[0], copies[1], shape, loops=copies[2])
    if structure.nnz:
        _private[_private_key(structure.row, structure.col, shape)] = structure.memo
    return structure


def _refuse(row: Tensor, col: Tensor, shape: tuple[int, int]) -> NoReturn:
    for name, index, size in ("row (target node)", row, shape[0]), ("column (source node)", col, shape[1]):
        for entry in ((index < 0) | (index >= size)).nonzero()[:1, 0].tolist():
            raise IndexError(f"entry {entry} has {name} {int(index[entry])}, outside the range [0, {size})")
    raise RuntimeError("the indices changed while they were being read")


def cached(row: Tensor, col: Tensor, shape: tuple[int, int], owner: object = None) -> Structure:
    """The structure of these indices, built once while their memory lives and holds the same numbers.

    `owner` stands in for the memory when it hands out new tensors on every request.
    """
    row, col = unwrapped(row), unwrapped(col)
    flip = row.data_ptr() < col.data_ptr()  # both directions of a graph share one entry
    first, second, size = (col, row, (shape[1], shape[0])) if flip else (row, col, shape)
    recent = _seen.setdefault(first.untyped_storage() if owner is None else owner, {})
    key = (first.data_ptr(), second.data_ptr(), first.shape[0], *size)
    known = None if capturing(row) else recent.pop(key, None)
    if known is not None and lasting(lambda: backend_for(row.device).same_indices(known, first, second)):
        recent[key], found = known, known.T if flip else known
    else:
        found = checked(row, col, shape)
        recent[key] = found.T if flip else found
    for old in list(recent)[:-_PER_STORAGE]:
        recent.pop(old, None)
    return found


def claim(indices: Tensor) -> None:
    """Tell `resolve` that a compiled program which reads these [2, E] indices may go through `owned`."""
    _owned.setdefault(indices.untyped_storage(), (None, ref(indices), None))


def owned(indices: Tensor, shape: tuple[int, int]) -> Structure:
    """`cached` for a module's [2, E] buffer. A CUDA graph takes it as it was on its last use before capture."""
    if indices.is_inference():  # which has no version
        return cached(indices[0], indices[1], shape)
    storage, stamp = indices.untyped_storage(), (indices._version, indices.shape, shape)
    entry = _owned.get(storage) if capturing(indices) else None
    if entry is None or entry[0] != stamp or entry[1]() is not indices:
        entry = _owned[storage] = stamp, ref(indices), cached(indices[0], indices[1], shape)
    return entry[2]


def _buffer_of(row: Tensor, col: Tensor) -> Tensor | None:
    """The claimed buffer whose two rows these are."""
    entry = _owned.get(row.untyped_storage())
    buffer = None if entry is None else entry[1]()
    return buffer if buffer is not None and row.is_set_to(buffer[0]) and col.is_set_to(buffer[1]) else None


def resolve(row: Tensor, col: Tensor, rows: int, cols: int, steps: str) -> Structure:
    """The structure that a `Traced` with these fields stands for."""
    if (memo := _private.get(_private_key(row, col, (rows, cols)))) is not None:
        structure = Structure(row, col, (rows, cols), memo)
    elif (memo := _private.get(_private_key(col, row, (cols, rows)))) is not None:
        structure = Structure(row, col, (rows, cols), memo, flipped=True)
    elif (buffer := _buffer_of(row, col)) is not None:
        structure = owned(buffer, (rows, cols))
    else:
        structure = cached(row, col, (rows, cols))
    for step in steps:
        structure = _STEPS[step](structure)
    return structure
