"""Sorting entries, and adding up those that repeat."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsegnn.compat import tracing
from sparsegnn.kernels import host_backend
from sparsegnn.ops.routing import OpaqueOperator, dynamic_size, on_cpu_kernels
from sparsegnn.ops.segments import add_into, take
from sparsegnn.pattern import AnyStructure, Pattern, Structure, Traced, resolve, structure_of


class Merge(NamedTuple):
    """The distinct positions of a structure's entries, in row-major order, and the position of each entry."""

    merged: AnyStructure
    slots: Tensor  # [E], int64


def merge_of(structure: AnyStructure) -> Merge | None:
    """How the entries merge, or None if they are known to be sorted and distinct already."""
    if isinstance(structure, Traced):
        merge = (
            _MERGE.apply if tracing() else _MERGE.library_op
        )  # which takes off the wrappers of `torch.func`
        row, col, slots = merge(structure.row, structure.col, *structure.shape)
        return Merge(Traced(row, col, *structure.shape), slots)
    return None if _known_coalesced(structure) else structure.derived("merge", lambda: _merge(structure))


def is_coalesced(structure: Structure) -> bool:
    """Whether the entries are sorted and distinct. It sorts nothing, and needs the CPU's kernels."""
    known = _known_coalesced(structure)
    if known is not None:
        return known
    return structure.derived("coalesced", lambda: host_backend().run_length(structure, 0) == structure.nnz)


def _known_coalesced(structure: Structure) -> bool | None:
    return None if structure.flipped else structure.memo.is_coalesced


def coalesce(pattern: Pattern, values: Tensor) -> tuple[Pattern, Tensor]:
    """The entries sorted by row and column, with repeats added up; the arguments themselves if nothing changes."""
    merge = merge_of(structure_of(pattern))
    if merge is None:
        return pattern, values
    return Pattern.wrap(merge.merged), add_into(merge.slots, merge.merged.nnz, values)


def has_duplicate(pattern: Pattern) -> bool:
    """Whether two entries share a position."""
    merge = merge_of(structure_of(pattern))
    return merge is not None and merge.merged.nnz != pattern.nnz


def locate(structure: AnyStructure, among: AnyStructure) -> tuple[Tensor, Tensor]:
    """Each entry's place among the sorted, distinct entries `among`, and whether it is there."""
    keys, wanted = keys_of(among), keys_of(structure)
    places = torch.searchsorted(keys, wanted)
    return places, torch.cat([keys, keys.new_full((1,), -1)])[places] == wanted


def values_at(pattern: Pattern, values: Tensor, wanted: Pattern) -> Tensor:
    """What the matrix of `pattern` and `values` holds at each entry of `wanted`; 0 where it has no entry."""
    pattern, values = coalesce(pattern, values)
    places, found = locate(structure_of(wanted), structure_of(pattern))
    padded = torch.cat([values, values.new_zeros((1, *values.shape[1:]))])
    return take(padded, torch.where(found, places, pattern.nnz))


def keys_of(structure: AnyStructure) -> Tensor:
    """Each entry's place in the flattened dense matrix."""
    return torch.add(structure.col.long(), structure.row.long(), alpha=structure.shape[1])


def coalesced_structure(row: Tensor, col: Tensor, shape: tuple[int, int]) -> Structure:
    """The structure of int32 indices that are known to be in range, sorted and distinct."""
    structure = Structure.of(row, col, shape)
    structure.memo.is_coalesced = True
    return structure


def _from_keys(keys: Tensor, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    row = keys // max(shape[1], 1)
    return row.int(), torch.sub(keys, row, alpha=shape[1]).int()


def _merge(structure: Structure) -> Merge | None:
    shape = structure.shape
    if on_cpu_kernels(structure):
        kernels = host_backend()
        split = kernels.run_length(structure, 0)
        if split == structure.nnz:
            return None
        if split + kernels.run_length(structure, split) == structure.nnz:  # as in a sum of coalesced matrices
            a = structure.row[:split], structure.col[:split]
            b = structure.row[split:], structure.col[split:]
            alignment = kernels.align_runs(a, b)
            merged = coalesced_structure(*kernels.run_union(alignment, a, b), shape)
            return Merge(merged, kernels.union_slots(alignment, torch.int64))
    keys = keys_of(structure)
    if (keys[1:] > keys[:-1]).all():
        return None
    order = _counting_order(structure) if keys.is_cpu and sum(shape) < 8 * len(keys) else keys.argsort()
    distinct, places = torch.unique_consecutive(keys.index_select(0, order), return_inverse=True)
    slots = torch.empty_like(places).scatter_(0, order, places)
    return Merge(coalesced_structure(*_from_keys(distinct, shape), shape), slots)


def _counting_order(structure: Structure) -> Tensor:
    """The entries in row-major order, from a stable sort by column and then one by row."""
    _, rows, entries = structure.T.csr
    entries = torch.arange(structure.nnz, dtype=torch.int32, device="cpu") if entries is None else entries
    return Structure.of(rows, entries, (structure.shape[0], structure.nnz)).csr.indices.long()


def _run_merge(row: Tensor, col: Tensor, rows: int, cols: int) -> tuple[Tensor, Tensor, Tensor]:
    structure = resolve(row, col, rows, cols, "")
    merged, slots = merge_of(structure) or (structure, torch.arange(structure.nnz, device=row.device))
    return merged.row.clone(), merged.col.clone(), slots.clone()  # a compiled program may write to them


def _fake_merge(row: Tensor, col: Tensor, rows: int, cols: int) -> tuple[Tensor, Tensor, Tensor]:
    nnz = dynamic_size()
    index = row.new_empty(nnz, dtype=torch.int32)
    return index, torch.empty_like(index), row.new_empty(row.shape, dtype=torch.int64)


def _plain_merge(row: Tensor, col: Tensor, rows: int, cols: int) -> tuple[Tensor, Tensor, Tensor]:
    distinct, slots = torch.unique(row.long() * cols + col, return_inverse=True)
    return (distinct // cols).int(), (distinct % cols).int(), slots


_MERGE = OpaqueOperator(
    "merge",
    "(Tensor row, Tensor col, SymInt rows, SymInt cols) -> (Tensor, Tensor, Tensor)",
    run=_run_merge,
    fake=_fake_merge,
    plain=_plain_merge,
)
