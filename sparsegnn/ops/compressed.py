"""Between a pattern and the index tensors of CSR."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sparsegnn.compat import outside_transient_modes, tracing, unwrapped
from sparsegnn.kernels import Csr, matches_copy
from sparsegnn.kernels.reference import DIFFERENTIABLE
from sparsegnn.ops.conditions import checked_passthrough
from sparsegnn.pattern import Pattern, Structure, Traced, structure_of
from sparsegnn.pattern.pattern import check_index, structure_of_entries

# For the memory of each `indptr`: a copy to compare it with, and the row of each entry.
_expanded: WeakKeyDictionary[torch.UntypedStorage, tuple[Tensor, Tensor]] = WeakKeyDictionary()


def csr_of(pattern: Pattern) -> Csr:
    """The entries grouped by row, in cached tensors that must never be written to or handed out."""
    structure = structure_of(pattern)
    if isinstance(structure, Structure):
        return structure.csr
    return DIFFERENTIABLE.compress(Traced(pattern.row.int(), pattern.col, *pattern.shape))  # type: ignore[arg-type]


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
        indptr = checked_passthrough(
            _ascends(indptr, nnz), indptr, "indptr must rise from 0 to the number of entries"
        )
        row = torch.searchsorted(indptr[1:], torch.arange(nnz, device=indptr.device), right=True)
    else:
        row = outside_transient_modes(lambda: _expand(unwrapped(indptr), nnz))
    return Pattern.wrap(structure_of_entries(row, indices, shape))


def _ascends(indptr: Tensor, nnz: int) -> Tensor:
    return (indptr[0] == 0) & (indptr[-1] == nnz) & (indptr[1:] >= indptr[:-1]).all()


def _expand(indptr: Tensor, nnz: int) -> Tensor:
    known = _expanded.get(indptr.untyped_storage())
    if known is not None:
        copy, row = known
        if row.shape[0] == nnz and matches_copy(copy, indptr):
            return row
    copy = indptr.clone()
    if not _ascends(copy, nnz):
        raise ValueError(
            f"indptr must rise from 0 to the number of entries, {nnz}, and never fall; got {copy}"
        )
    row = torch.repeat_interleave(copy.diff(), output_size=nnz)
    _expanded[indptr.untyped_storage()] = copy, row
    return row
