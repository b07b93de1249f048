"""Between a pattern and the index tensors of COO, CSR and CSC.

A matrix remembers the tensors that it was made from, and hands them back for as long as they still hold its
pattern. Nothing else reads them, so writing to them cannot change the matrix.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeGuard
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sparsegnn.kernels import Csr, backend_for
from sparsegnn.kernels.reference import DIFFERENTIABLE
from sparsegnn.pattern import AnyStructure, Pattern, Structure, Traced, structure_of, transformed
from sparsegnn.pattern.modes import lasting, tracing, unwrapped
from sparsegnn.pattern.pattern import check_index, structure_of_entries
from sparsegnn.sparse.conditions import provided


class Origin(NamedTuple):
    """What a matrix was made from: (row, col), (row, col, both stacked), (indptr, indices) or nothing."""

    layout: str  # "coo", "csr", "csc" or "diag"
    tensors: tuple[Tensor, ...] = ()


def is_diagonal(origin: Origin | None) -> bool:
    return origin is not None and origin.layout == "diag"


def portable(origin: Origin | None) -> Origin | None:
    """The part of an origin that still holds for a copy."""
    return origin if is_diagonal(origin) else None


def transposed(origin: Origin | None) -> Origin | None:
    if origin is None or origin.layout == "diag":
        return origin
    if origin.layout == "coo":
        return Origin("coo", (origin.tensors[1], origin.tensors[0]))
    return Origin("csc" if origin.layout == "csr" else "csr", origin.tensors)


def _given(pattern: Pattern, origin: Origin | None, layout: str) -> tuple[Tensor, ...]:
    """The caller's tensors in that layout, if they are unchanged."""
    if tracing() or transformed() or origin is None or origin.layout != layout:
        return ()
    structure, (first, second, *_) = pattern.structure, origin.tensors
    if not isinstance(structure, Structure) or second.shape != (structure.nnz,):
        return ()
    if layout == "csr":
        intact = torch.equal(first, structure.csr.indptr) and torch.equal(second, structure.col)
    else:
        intact = first.shape == second.shape and backend_for(first.device).same_indices(
            structure, first, second
        )
    return origin.tensors if intact else ()


def given_coo(pattern: Pattern, origin: Origin | None) -> tuple[Tensor, Tensor] | None:
    # On an accelerator the comparison would wait for the device, and a copy does not.
    given = _given(pattern, origin, "coo") if pattern.device.type == "cpu" else ()
    return (given[0], given[1]) if given else None


def stacked(pattern: Pattern, origin: Origin | None) -> Tensor:
    given = _given(pattern, origin, "coo")
    return given[2] if len(given) == 3 else torch.stack([pattern.row, pattern.col])


def compressed(pattern: Pattern, origin: Origin | None) -> tuple[Tensor, Tensor, Tensor | None]:
    if given := _given(pattern, origin, "csr"):
        return given[0], given[1], None
    indptr, indices, order = csr_of(pattern)
    return indptr.long(), indices.long(), None if order is None else order.long()


def csr_of(pattern: Pattern) -> Csr:
    """Internal tensors, never to be written to or handed out."""
    structure = structure_of(pattern)
    if isinstance(structure, Structure):
        return structure.csr
    return DIFFERENTIABLE.compress(Traced(pattern.row.int(), pattern.col, *pattern.shape))  # type: ignore[arg-type]


def on_cpu_kernels(structure: AnyStructure) -> TypeGuard[Structure]:
    """Whether this call may work on raw memory with Numba."""
    return (
        isinstance(structure, Structure)
        and not transformed()
        and backend_for(structure.row.device).name == "cpu"
    )


def unchecked(row: Tensor, col: Tensor, shape: tuple[int, int]) -> AnyStructure:
    """The structure of fresh indices that were computed from checked ones."""
    if tracing():
        return Traced(row, col, *shape)
    return lasting(lambda: Structure.of(_private(row), _private(col), shape))


def _private(index: Tensor) -> Tensor:
    index = unwrapped(index)
    return index.to(torch.int32, copy=index.is_inference())


# For the memory of each `indptr`: a copy to compare it with, and the row of each entry.
_expanded: WeakKeyDictionary[torch.UntypedStorage, tuple[Tensor, Tensor]] = WeakKeyDictionary()


def from_compressed(indptr: Tensor, indices: Tensor, shape: Sequence[int]) -> Pattern:
    """The cached pattern of CSR tensors. Rows that `indptr` does not reach are empty."""
    check_index("indptr", indptr)
    check_index("indices", indices)
    if indptr.dim() != 1 or indices.dim() != 1 or not 1 <= indptr.shape[0] <= shape[0] + 1:
        raise ValueError(
            f"indptr and indices must have shapes [{shape[0] + 1}] and [E], "
            f"got {list(indptr.shape)} and {list(indices.shape)}"
        )
    nnz = indices.shape[0]
    if tracing():
        indptr = provided(_ascends(indptr, nnz), indptr, "indptr must rise from 0 to the number of entries")
        row = torch.searchsorted(indptr[1:], torch.arange(nnz, device=indptr.device), right=True)
    else:
        row = lasting(lambda: _expand(unwrapped(indptr), nnz))
    return Pattern.wrap(structure_of_entries(row, indices, shape))


def _ascends(indptr: Tensor, nnz: int) -> Tensor:
    return (indptr[0] == 0) & (indptr[-1] == nnz) & (indptr[1:] >= indptr[:-1]).all()


def _expand(indptr: Tensor, nnz: int) -> Tensor:
    known = _expanded.get(indptr.untyped_storage())
    if known is None or known[1].shape[0] != nnz or not torch.equal(known[0], indptr):
        copy = indptr.clone()
        if not _ascends(copy, nnz):
            raise ValueError(
                f"indptr must rise from 0 to the number of entries, {nnz}, and never fall; got {copy}"
            )
        known = _expanded[indptr.untyped_storage()] = (
            copy,
            torch.repeat_interleave(copy.diff(), output_size=nnz),
        )
    return known[1]
