"""Lining up the entries of two matrices of one shape, for arithmetic between them."""

import torch
from torch import Tensor

from sparsegnn.kernels import host_backend
from sparsegnn.ops.coalescing import coalesced_structure, locate
from sparsegnn.ops.conditions import checked_passthrough
from sparsegnn.ops.routing import on_cpu_kernels
from sparsegnn.ops.segments import take
from sparsegnn.pattern import AnyStructure, Pattern, Structure, structure_of
from sparsegnn.pattern.pairs import for_pair
from sparsegnn.pattern.pattern import unchecked


def same_entries(first: Pattern, second: Pattern) -> bool:
    """Whether two patterns are known to list the same entries in the same order."""
    if first is second:
        return True
    a, b = structure_of(first), structure_of(second)
    return (
        isinstance(a, Structure) and isinstance(b, Structure) and a.memo is b.memo and a.flipped == b.flipped
    )


def concatenated(first: Pattern, second: Pattern) -> Pattern:
    """The entries of `first`, then those of `second`."""
    a, b = structure_of(first), structure_of(second)

    def build() -> AnyStructure:
        return unchecked(torch.cat([a.row, b.row]), torch.cat([a.col, b.col]), a.shape)

    return Pattern.wrap(for_pair("sum", a, b, build))


def multiply(
    first: Pattern, first_values: Tensor, second: Pattern, second_values: Tensor
) -> tuple[Pattern, Tensor]:
    """The products of two coalesced matrices' values, at the positions where both have an entry."""
    a, b = structure_of(first), structure_of(second)
    common, in_a, in_b = for_pair("intersection", a, b, lambda: _intersection(a, b))
    return Pattern.wrap(common), first_values.index_select(0, in_a) * second_values.index_select(0, in_b)


def divide(first: Pattern, first_values: Tensor, second: Pattern, second_values: Tensor) -> Tensor:
    """The quotients in the order of `first`. `second` is coalesced, and must have entries at the same positions."""
    places, found = locate(structure_of(first), structure_of(second))
    used = found.new_zeros(second.nnz + 1).index_fill(0, places, 1)[:-1]  # `jit.trace` refuses True
    places = checked_passthrough(
        found.all() & used.all(), places, "to divide, both must have entries at the same positions"
    )
    return first_values / take(second_values, places)


def _intersection(a: AnyStructure, b: AnyStructure) -> tuple[AnyStructure, Tensor, Tensor]:
    if on_cpu_kernels(a) and on_cpu_kernels(b):
        row, col, in_a, in_b = host_backend().run_intersection(a, b)
        return coalesced_structure(row, col, a.shape), in_a, in_b
    places, found = locate(a, b)
    shared = found.nonzero()[:, 0]
    return unchecked(a.row[shared], a.col[shared], a.shape), shared, places[shared]
