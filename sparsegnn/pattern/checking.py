"""From unchecked index tensors to a new structure on private copies of them."""

from typing import NoReturn
from weakref import WeakValueDictionary

from torch import Tensor

from sparsegnn.compat import HAS_KERNELS, capturing, outside_transient_modes, unwrapped
from sparsegnn.kernels import backend_for
from sparsegnn.pattern.structure import Memo, Structure, check_size

# Private copies, by address. A memo lives no longer than its copy, so a hit here needs no comparison.
_private: WeakValueDictionary[tuple[object, ...], Memo] = WeakValueDictionary()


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
    copies = outside_transient_modes(lambda: backend_for(row.device).copy_indices(row, col, shape))
    if copies is None:
        _refuse(row, col, shape)
    structure = Structure.of_copies(copies, shape)
    if structure.nnz and HAS_KERNELS:
        _private[_private_key(structure.row, structure.col, shape)] = structure.memo
    return structure


def _refuse(row: Tensor, col: Tensor, shape: tuple[int, int]) -> NoReturn:
    for name, index, size in ("row (target node)", row, shape[0]), ("column (source node)", col, shape[1]):
        outside = ((index < 0) | (index >= size)).nonzero()
        if len(outside):
            entry = int(outside[0])
            raise IndexError(f"entry {entry} has {name} {int(index[entry])}, outside the range [0, {size})")
    raise RuntimeError("the indices changed while they were being read")


def of_private_copies(row: Tensor, col: Tensor, shape: tuple[int, int]) -> Structure | None:
    """The structure whose own `row` and `col` these are, or None."""
    if (memo := _private.get(_private_key(row, col, shape))) is not None:
        return Structure(row, col, shape, memo)
    if (memo := _private.get(_private_key(col, row, (shape[1], shape[0])))) is not None:
        return Structure(row, col, shape, memo, flipped=True)
    return None
