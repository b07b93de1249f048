"""The index tensors of COO, CSR and CSC that a matrix hands out.

A matrix remembers the tensors that it was made from, and hands them back for as long as they still hold its
pattern. Nothing else reads them, so writing to them cannot change the matrix.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsegnn.compat import tracing, under_functorch
from sparsegnn.kernels import backend_for, matches_copy
from sparsegnn.ops.compressed import csr_of
from sparsegnn.pattern import Pattern, Structure


class Origin(NamedTuple):
    """What a matrix was made from: (row, col), (row, col, both stacked), (indptr, indices) or nothing."""

    layout: str  # "coo", "csr", "csc" or "diag"
    tensors: tuple[Tensor, ...] = ()


def is_diagonal(origin: Origin | None) -> bool:
    """Whether the matrix came from `diag` or `identity`."""
    return origin is not None and origin.layout == "diag"


def without_tensors(origin: Origin | None) -> Origin | None:
    """The part of an origin that still holds for a copy."""
    return origin if is_diagonal(origin) else None


def transposed(origin: Origin | None) -> Origin | None:
    """The origin of the transpose."""
    if origin is None or origin.layout == "diag":
        return origin
    if origin.layout == "coo":
        return Origin("coo", (origin.tensors[1], origin.tensors[0]))
    return Origin("csc" if origin.layout == "csr" else "csr", origin.tensors)


def _given(pattern: Pattern, origin: Origin | None, layout: str) -> tuple[Tensor, ...]:
    """The caller's tensors in that layout, if they are unchanged."""
    if tracing() or under_functorch() or origin is None or origin.layout != layout:
        return ()
    structure, (first, second, *_) = pattern.structure, origin.tensors
    if not isinstance(structure, Structure) or second.shape != (structure.nnz,):
        return ()
    if layout == "csr":
        intact = matches_copy(structure.csr.indptr, first) and matches_copy(structure.col, second)
    else:
        intact = first.shape == second.shape and backend_for(first.device).same_indices(
            structure, first, second
        )
    return origin.tensors if intact else ()


def given_coo(pattern: Pattern, origin: Origin | None) -> tuple[Tensor, Tensor] | None:
    # On an accelerator the comparison would wait for the device, and a copy does not.
    """The caller's own rows and columns, [E] each, if they are unchanged."""
    given = _given(pattern, origin, "coo") if pattern.device.type == "cpu" else ()
    return (given[0], given[1]) if given else None


def stacked(pattern: Pattern, origin: Origin | None) -> Tensor:
    """Rows above columns: [2, E]."""
    given = _given(pattern, origin, "coo")
    return given[2] if len(given) == 3 else torch.stack([pattern.row, pattern.col])


def compressed(pattern: Pattern, origin: Origin | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Row pointers [N + 1], columns [E], and the entry at each position, or None if that is the position."""
    if given := _given(pattern, origin, "csr"):
        return given[0], given[1], None
    indptr, indices, order = csr_of(pattern)
    return indptr.long(), indices.long(), None if order is None else order.long()
