"""Dropout of dense or sparse features."""

import torch
from torch import Tensor

from sparsegnn.ops.dense import dropout
from sparsegnn.sparse import SparseMatrix, from_torch_sparse, val_like


class Dropout(torch.nn.Module):
    """In training, zero each feature with probability `p` and scale the rest by 1 / (1 - p).

    Of a sparse matrix it drops the values, and a torch sparse tensor comes back as a `SparseMatrix`.
    """

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"p must be between 0 and 1, got {p}")
        self.p = p

    def forward(self, x: Tensor | SparseMatrix) -> Tensor | SparseMatrix:
        """x of any shape, or a sparse [N, F], with some of its numbers dropped."""
        if isinstance(x, Tensor) and x.layout is not torch.strided:
            x = from_torch_sparse(x)
        if not self.training or self.p == 0:
            return x
        return val_like(x, dropout(x.val, self.p)) if isinstance(x, SparseMatrix) else dropout(x, self.p)

    def extra_repr(self) -> str:
        """The probability, for `repr`."""
        return f"p={self.p}"
