"""The forms that node features take."""

from typing import Any, TypeGuard

import torch
from torch import Tensor

from sparsegnn.ops.nonzeros import Nonzeros, nonzeros_of
from sparsegnn.sparse import SparseMatrix

Features = Tensor | SparseMatrix | Nonzeros  # a tensor may be sparse too
Pair = tuple[Features, Features | None]  # of sources and targets


def is_dense(x: object) -> TypeGuard[Tensor]:
    """Whether x is a strided tensor."""
    return isinstance(x, Tensor) and x.layout is torch.strided


def dense(x: Features) -> Tensor:
    """x as a strided tensor."""
    return x if is_dense(x) else x.to_dense()


def pair(x: Features | Pair) -> Pair:
    """The features of sources and of targets."""
    return (x[0], x[1]) if isinstance(x, (tuple, list)) else (x, x)


def by_nonzeros(x: Any) -> Any:
    """Features, or a pair of them, with `Nonzeros` in the place of each mostly zero tensor."""
    if type(x) is not tuple or len(x) != 2:
        return nonzeros_of(x) or x
    source = nonzeros_of(x[0]) or x[0]
    return source, source if x[1] is x[0] else nonzeros_of(x[1]) or x[1]
