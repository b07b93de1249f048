"""The product of two sparse matrices.

With C's pattern fixed, the sum of a[i, k] * b[k, j] * c[i, j] is linear in each set of values. Its derivative
for c is the product, those for a and b are the gradients, and every higher one is one of the three again.
"""

from typing import Any

import torch
from torch import Tensor

from sparsegnn.kernels import host_backend, sum_dtype
from sparsegnn.ops.coalescing import coalesced_structure, is_coalesced, merge_of
from sparsegnn.ops.routing import differentiable, needs_plain_torch, on_cpu_kernels
from sparsegnn.ops.segments import add_into, entries_in, take
from sparsegnn.pattern import AnyStructure, Pattern, Structure, structure_of
from sparsegnn.pattern.pairs import for_pair
from sparsegnn.pattern.pattern import unchecked
from sparsegnn.pattern.structure import check_size

Triple = tuple[Structure, Structure, Structure]
_A, _B, _C = range(3)  # the places in a triple


def sparse_product(
    first: Pattern, first_values: Tensor, second: Pattern, second_values: Tensor
) -> tuple[Pattern, Tensor]:
    """The coalesced product of an N x M and an M x K matrix, with values [E]. Terms that cancel leave a stored zero."""
    a, b = structure_of(first), structure_of(second)
    dtype = torch.promote_types(first_values.dtype, second_values.dtype)
    wide = sum_dtype(dtype) if dtype.is_floating_point else dtype
    left, right = first_values.to(wide), second_values.to(wide)
    if dtype.is_floating_point and on_cpu_kernels(a) and isinstance(b, Structure) and _row_fits(a, b):
        found: list[Tensor] = []  # the values, if they came with a new structure
        c = for_pair("product", a, b, lambda: _structure_of_product(a, b, left, right, found))
        values = _product_derivative((a, b, c), _C, left, right, found)
    else:
        c, in_a, in_b, in_c = for_pair("terms", a, b, lambda: _terms(a, b))
        values = add_into(in_c, c.nnz, take(left, in_a) * take(right, in_b))
    return Pattern.wrap(c), values.to(dtype)


def _row_fits(a: Structure, b: Structure) -> bool:
    """Whether a dense row of C, which the kernels need, is in proportion to the operands."""
    return b.shape[1] <= 64 * (a.nnz + b.nnz) + 2**20


def _structure_of_product(
    a: Structure, b: Structure, left: Tensor, right: Tensor, found: list[Tensor]
) -> Structure:
    """C's structure. The pass that lists it also computes the values, which are appended to `found`."""
    shape = (a.shape[0], b.shape[1])
    row, csr, values = host_backend().product(
        a, b, left, right, b_is_coalesced=is_coalesced(b), check_count=lambda nnz: check_size(shape, nnz)
    )
    found.append(values)
    c = coalesced_structure(row, csr.indices, shape)
    c.derived("csr", lambda: csr)
    return c


def _terms(a: AnyStructure, b: AnyStructure) -> tuple[Any, Tensor, Tensor, Tensor]:
    """C's structure, and for every scalar product its entry in A, in B and in C."""
    in_a, in_b = entries_in(Pattern.wrap(b), Pattern.wrap(a).col)
    terms = unchecked(a.row[in_a], b.col[in_b], (a.shape[0], b.shape[1]))
    c, in_c = merge_of(terms) or (terms, torch.arange(terms.nnz, device=in_a.device))
    return c, in_a, in_b, in_c


def _product_derivative_forward(
    ctx: Any, triple: Triple, which: int, first: Tensor, second: Tensor, found: list[Tensor]
) -> Tensor:
    """The derivative for the values of `triple[which]`, given those of the other two in order.

    `found` may hold the result already. It is a list so that autograd does not take that for an input.
    """
    ctx.triple, ctx.which = triple, which
    ctx.save_for_backward(first, second)
    if found:
        return found.pop()
    a, b, c = triple
    if which == _C:
        return host_backend().product_values(a, b, c, first, second)
    if which == _A:
        return host_backend().product_left_gradient(a, b, c, first, second)
    return host_backend().product_left_gradient(b.T, a.T, c.T, first, second)


def _product_derivative_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    values = list(ctx.saved_tensors)
    values.insert(ctx.which, grad)
    is_plain = needs_plain_torch(grad)

    def derivative(which: int) -> Tensor:
        first, second = values[:which] + values[which + 1 :]
        if is_plain:
            return _by_terms(ctx.triple, which, first, second)
        return _product_derivative(ctx.triple, which, first, second, [])

    others = zip([k for k in (_A, _B, _C) if k != ctx.which], ctx.needs_input_grad[2:4], strict=True)
    return None, None, *(derivative(k) if needed else None for k, needed in others), None


_product_derivative = differentiable(
    "product_derivative", _product_derivative_forward, _product_derivative_backward
)


def _by_terms(triple: Triple, which: int, first: Tensor, second: Tensor) -> Tensor:
    """`_product_derivative` in plain torch, for gradients that are not plain memory."""
    a, b, _ = triple
    _, *places = for_pair("terms", a, b, lambda: _terms(a, b))
    slots = places.pop(which)
    return add_into(slots, triple[which].nnz, take(first, places[0]) * take(second, places[1]))
