"""Sorting entries, and adding up those that repeat."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsegnn.pattern import AnyStructure, Pattern, Structure, Traced, resolve, structure_of
from sparsegnn.pattern.modes import ON_HOST
from sparsegnn.sparse import runs
from sparsegnn.sparse.formats import is_diagonal, on_cpu_kernels
from sparsegnn.sparse.matrix import SparseMatrix
from sparsegnn.sparse.segments import add_into, take


class Merge(NamedTuple):
    """The distinct positions of a structure's entries, in row-major order, and the position of each entry."""

    merged: AnyStructure
    slots: Tensor  # [E], int64


def merge_of(structure: AnyStructure) -> Merge | None:
    """None if the entries are known to be sorted and distinct already."""
    if isinstance(structure, Traced):
        row, col, slots = _traced_merge(structure.row, structure.col, *structure.shape)
        return Merge(Traced(row, col, *structure.shape), slots)
    return structure.derived("merge", lambda: _merge(structure))


def coalesce(A: SparseMatrix) -> SparseMatrix:
    merge = None if is_diagonal(A._origin) else merge_of(structure_of(A.pattern))
    if merge is None:
        return A
    return SparseMatrix(Pattern.wrap(merge.merged), add_into(merge.slots, merge.merged.nnz, A.val))


def has_duplicate(pattern: Pattern) -> bool:
    merge = merge_of(structure_of(pattern))
    return merge is not None and merge.merged.nnz != pattern.nnz


def locate(structure: AnyStructure, among: AnyStructure) -> tuple[Tensor, Tensor]:
    """Each entry's place among the sorted, distinct entries `among`, and whether it is there."""
    keys, wanted = keys_of(among), keys_of(structure)
    places = torch.searchsorted(keys, wanted)
    return places, torch.cat([keys, keys.new_full((1,), -1)])[places] == wanted


def values_at(A: SparseMatrix, pattern: Pattern) -> Tensor:
    """What A holds at each entry of `pattern`; 0 where it has no entry."""
    A = coalesce(A)
    places, found = locate(structure_of(pattern), structure_of(A.pattern))
    padded = torch.cat([A.val, A.val.new_zeros((1, *A.val.shape[1:]))])
    return take(padded, torch.where(found, places, A.nnz))


def keys_of(structure: AnyStructure) -> Tensor:
    """Each entry's place in the flattened dense matrix."""
    return torch.add(structure.col.long(), structure.row.long(), alpha=structure.shape[1])


def from_keys(keys: Tensor, shape: tuple[int, int]) -> Structure:
    """The structure of sorted, distinct keys."""
    row = keys // max(shape[1], 1)
    structure = Structure.of(row.int(), torch.sub(keys, row, alpha=shape[1]).int(), shape)
    structure.derived("merge", lambda: None)
    return structure


def _merge(structure: Structure) -> Merge | None:
    if on_cpu_kernels(structure):
        split = runs.run_length(structure, 0)
        if split == structure.nnz:
            return None
        if (
            split + runs.run_length(structure, split) == structure.nnz
        ):  # as in a sum of two coalesced matrices
            return Merge(*runs.union(structure, split))
    keys = keys_of(structure)
    if (keys[1:] > keys[:-1]).all():
        return None
    order = (
        _counting_order(structure) if keys.is_cpu and sum(structure.shape) < 8 * len(keys) else keys.argsort()
    )
    distinct, places = torch.unique_consecutive(keys.index_select(0, order), return_inverse=True)
    return Merge(from_keys(distinct, structure.shape), torch.empty_like(places).scatter_(0, order, places))


def _counting_order(structure: Structure) -> Tensor:
    """The entries in row-major order, from a stable sort by column and then one by row."""
    _, rows, entries = structure.T.csr
    entries = torch.arange(structure.nnz, dtype=torch.int32, device="cpu") if entries is None else entries
    return Structure.of(rows, entries, (structure.shape[0], structure.nnz)).csr.indices.long()


@torch.library.custom_op("sparsegnn::merge", mutates_args=(), tags=ON_HOST)
def _traced_merge(row: Tensor, col: Tensor, rows: int, cols: int) -> tuple[Tensor, Tensor, Tensor]:
    structure = resolve(row, col, rows, cols, "")
    merged, slots = merge_of(structure) or (structure, torch.arange(structure.nnz, device=row.device))
    return merged.row.clone(), merged.col.clone(), slots.clone()  # a compiled program may write to them


@_traced_merge.register_fake
def _(row: Tensor, col: Tensor, rows: int, cols: int) -> tuple[Tensor, Tensor, Tensor]:
    nnz = torch.library.get_ctx().new_dynamic_size()
    index = row.new_empty(nnz, dtype=torch.int32)
    return index, torch.empty_like(index), row.new_empty(row.shape, dtype=torch.int64)
