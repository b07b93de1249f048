"""The forms that node features take."""

from typing import TypeGuard

import torch
from torch import Tensor

from sparsegnn.sparse import SparseMatrix

Features = Tensor | SparseMatrix  # a tensor may be sparse too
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
