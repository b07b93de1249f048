"""Lining up the entries of two matrices of one shape, for arithmetic between them."""

from typing import Any

import torch
from torch import Tensor

from sparsegnn.kernels import host_backend, sum_dtype
from sparsegnn.kernels.host_algebra import Alignment
from sparsegnn.ops.coalescing import coalesce, coalesced_structure, is_coalesced, locate
from sparsegnn.ops.conditions import checked_passthrough
from sparsegnn.ops.routing import differentiable, needs_plain_torch, on_cpu_kernels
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


def add(
    first: Pattern, first_values: Tensor, second: Pattern, second_values: Tensor
) -> tuple[Pattern, Tensor]:
    """The coalesced sum of two matrices, with an entry wherever either has one."""
    a, b = structure_of(first), structure_of(second)
    if (
        on_cpu_kernels(a)
        and isinstance(b, Structure)
        and _kernel_adds(first_values)
        and _kernel_adds(second_values)
    ):
        union = for_pair("union", a, b, lambda: _union(a, b))
        if union is not None:
            return Pattern.wrap(union[0]), _sum_values(*union, first_values, second_values)
    both = for_pair(
        "sum", a, b, lambda: unchecked(torch.cat([a.row, b.row]), torch.cat([a.col, b.col]), a.shape)
    )
    return coalesce(Pattern.wrap(both), torch.cat([first_values, second_values]))


def multiply(
    first: Pattern, first_values: Tensor, second: Pattern, second_values: Tensor
) -> tuple[Pattern, Tensor]:
    """The products of two coalesced matrices' values, at the positions where both have an entry."""
    a, b = structure_of(first), structure_of(second)
    common, in_a, in_b = for_pair("intersection", a, b, lambda: _intersection(a, b))
    if first_values.dim() == 2:  # the backward pass is fast on vectors only with int64
        in_a, in_b = in_a.long(), in_b.long()
    return Pattern.wrap(common), first_values.index_select(0, in_a) * second_values.index_select(0, in_b)


def divide(first: Pattern, first_values: Tensor, second: Pattern, second_values: Tensor) -> Tensor:
    """The quotients in the order of `first`. `second` is coalesced, and must have entries at the same positions."""
    places, found = locate(structure_of(first), structure_of(second))
    used = found.new_zeros(second.nnz + 1).index_fill(0, places, 1)[:-1]  # `jit.trace` refuses True
    places = checked_passthrough(
        found.all() & used.all(), places, "to divide, both must have entries at the same positions"
    )
    return first_values / take(second_values, places)


def _kernel_adds(values: Tensor) -> bool:
    return (
        type(values) in (Tensor, torch.nn.Parameter)
        and values.is_floating_point()
        and not needs_plain_torch(values)
    )


def _can_align(a: Structure, b: Structure) -> bool:
    return a.nnz > 0 and b.nnz > 0 and is_coalesced(a) and is_coalesced(b)


def _union(a: Structure, b: Structure) -> tuple[Structure, Alignment] | None:
    """None unless both are runs, and also if b begins after a's end: the sum is then their concatenation."""
    if not _can_align(a, b):
        return None
    kernels, runs = host_backend(), ((a.row, a.col), (b.row, b.col))
    alignment = kernels.align_runs(*runs)
    if not alignment.shared and (int(a.row[-1]), int(a.col[-1])) < (int(b.row[0]), int(b.col[0])):
        return None
    return coalesced_structure(*kernels.run_union(alignment, *runs), a.shape), alignment


def _sum_values(union: Structure, alignment: Alignment, first: Tensor, second: Tensor) -> Tensor:
    dtype = torch.promote_types(first.dtype, second.dtype)
    wide = sum_dtype(dtype)
    if first.dtype is not wide or second.dtype is not wide:
        return _sum_values(union, alignment, first.to(wide), second.to(wide)).to(dtype)
    if torch.is_grad_enabled() and (first.requires_grad or second.requires_grad):
        return _union_sum(union, alignment, first, second)
    return host_backend().union_sum(alignment, first, second)


def _union_sum_forward(
    ctx: Any, union: Structure, alignment: Alignment, first: Tensor, second: Tensor
) -> Tensor:
    kernels, sizes = host_backend(), [alignment.a_size, alignment.b_size]
    ctx.slots = union.derived(
        "slots of addends", lambda: kernels.union_slots(alignment, torch.int32).split(sizes)
    )
    return kernels.union_sum(alignment, first, second)


def _union_sum_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    sides = zip(ctx.slots, ctx.needs_input_grad[2:], strict=True)
    return None, None, *(take(grad, slots) if needed else None for slots, needed in sides)


_union_sum = differentiable("union_sum", _union_sum_forward, _union_sum_backward)


def _intersection(a: AnyStructure, b: AnyStructure) -> tuple[AnyStructure, Tensor, Tensor]:
    if on_cpu_kernels(a) and isinstance(b, Structure) and _can_align(a, b):
        kernels, run = host_backend(), (a.row, a.col)
        common, in_a, in_b = kernels.run_intersection(kernels.align_runs(run, (b.row, b.col)), run)
        return coalesced_structure(*common, a.shape), in_a, in_b
    places, found = locate(a, b)
    shared = found.nonzero()[:, 0]
    return unchecked(a.row[shared], a.col[shared], a.shape), shared, places[shared]
