"""The typed product: SpMM in which each entry maps its source's features by the weight matrix of its type.

Entries with the same type and row share one matrix product. The product's derivatives are the product on the
transpose, and a sum of outer products for each type, whose own derivatives are typed products again.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from sparsegnn.kernels import Pairs
from sparsegnn.ops.checks import check
from sparsegnn.ops.routing import EagerOperator, Maybe, Needs
from sparsegnn.ops.spmm import count_power
from sparsegnn.pattern import Structure
from sparsegnn.pattern.pairs import for_pair

Result = TypeVar("Result")


class Typed(NamedTuple):
    """An N x M structure whose entries have one of R types."""

    structure: Structure
    types: Structure  # R x anything, with the same entries: its rows are their types

    def derived(self, name: str, build: Callable[[], Result]) -> Result:
        """`build()`, kept while these entries and types keep coming back together."""
        return for_pair(name, self.structure, self.types, build)

    @property
    def T(self) -> "Typed":
        """The transpose, with the same types."""
        return Typed(self.structure.T, self.types)

    @property
    def pairs(self) -> Any:
        """Its `Pairs`, which are structures."""
        return self.derived("pairs", lambda: _pairs(self.structure, self.types))


def _pairs(structure: Structure, types: Structure) -> Pairs:
    (rows, cols), count = structure.shape, types.shape[0]
    # Two stable counting sorts order the entries by type, then by row.
    by_row = structure.csr.order
    kinds = types.row if by_row is None else types.row.index_select(0, by_row)
    order = Structure.of(
        kinds, structure.incidence.col if by_row is None else by_row, (count, structure.nnz)
    ).csr.indices
    row, kind = structure.row.index_select(0, order), types.row.index_select(0, order)
    is_first = torch.ones_like(row, dtype=torch.bool)
    is_first[1:] = (row[1:] != row[:-1]) | (kind[1:] != kind[:-1])
    pair = torch.empty_like(row).scatter_(0, order.long(), is_first.cumsum(0, dtype=torch.int32) - 1)
    firsts = is_first.nonzero()[:, 0]
    numbers = torch.arange(len(firsts), dtype=torch.int32, device=row.device)
    return Pairs(
        Structure.of(pair, structure.col, (len(firsts), cols)),
        Structure.of(row.index_select(0, firsts), numbers, (rows, len(firsts))),
        Structure.of(kind.index_select(0, firsts), numbers, (count, len(firsts))),
    )


def mean_shares(typed: Typed, dtype: torch.dtype) -> Tensor:
    """For each entry, 1 over the number of entries with its type and row: [E]."""

    def build() -> Tensor:
        entries = typed.pairs.entries
        return count_power(entries, -1.0, dtype).index_select(0, entries.row)

    return typed.derived(f"shares in {dtype}", build)


def typed_spmm(typed: Typed, values: Maybe, x: Tensor, weight: Tensor) -> Tensor:
    """out[i] = the sum of values[e] * x[j] @ weight[type of e]. The values are constants.

    x is [M, K] beside a weight [R, K, F], or [M, B, K] beside B diagonal blocks [R, B, K, F]. All tensors are
    float32, or all float64. The result is [N, F] or [N, B, F].
    """
    structure = typed.structure
    check(structure, "x", x, (structure.shape[1], "K"), (structure.shape[1], "B", "K"))
    check(structure, "weight", weight, (typed.types.shape[0], *x.shape[1:], "F"))
    if values is not None:
        check(structure, "values", values, (structure.nnz,))
    dtypes = {tensor.dtype for tensor in (values, x, weight) if tensor is not None}
    if dtypes not in ({torch.float32}, {torch.float64}):
        raise TypeError(f"a typed product takes all float32 or all float64, got {sorted(map(str, dtypes))}")
    if x.dim() == 3:
        return _PRODUCT.apply(structure, typed, values, x, weight)[0]
    return _PRODUCT.apply(structure, typed, values, x[:, None], weight[:, None])[0][:, 0]


def mapped_pairs(typed: Typed, x: Tensor, weight: Tensor) -> Tensor:
    """x[row] @ weight[type] for each of `typed.pairs`, where x has a row for each row of the structure: [P, ...]."""
    pairs = typed.pairs
    return typed_spmm(Typed(pairs.rows.T, pairs.types), None, x, weight)


def _keep(needs: Needs, results: Any, typed: Typed, values: Maybe, a: Tensor, b: Tensor) -> tuple[Any, ...]:
    *_, need_a, need_b = needs
    return typed, values, a if need_b else None, b if need_a else None


def _product_backward(
    structure: Structure,
    needs: Needs,
    grads: Sequence[Maybe],
    typed: Typed,
    values: Maybe,
    x: Any,
    weight: Any,
) -> tuple[Maybe, ...]:
    (grad,), (*_, need_x, need_weight) = grads, needs
    d_x = _PRODUCT.apply(structure.T, typed.T, values, grad, weight.mT)[0] if need_x else None
    return None, None, d_x, _OUTER.apply(structure, typed, values, x, grad)[0] if need_weight else None


def _outer_backward(
    structure: Structure, needs: Needs, grads: Sequence[Any], typed: Typed, values: Maybe, x: Any, y: Any
) -> tuple[Maybe, ...]:
    (grad,), (*_, need_x, need_y) = grads, needs
    d_x = _PRODUCT.apply(structure.T, typed.T, values, y, grad.mT)[0] if need_x else None
    return None, None, d_x, _PRODUCT.apply(structure, typed, values, x, grad)[0] if need_y else None


_PRODUCT = EagerOperator("typed_spmm", keep=_keep, backward=_product_backward)
_OUTER = EagerOperator("typed_outer", keep=_keep, backward=_outer_backward)
