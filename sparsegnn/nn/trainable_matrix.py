"""A sparse matrix whose values are parameters."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from sparsegnn.nn.stored_pattern import StoredPattern
from sparsegnn.sparse import SparseMatrix, spmatrix, spmm


class TrainableSparseMatrix(StoredPattern):
    """An N x M matrix with fixed entries and trainable values. Its gradient has one number for each entry.

    Args:
        indices: [2, E], rows above columns. Entries are sorted by row and column, and repeats are added up.
        values: [E], the initial values, which are copied. Whole numbers become floats.
        size: (N, M), or N for a square matrix. It defaults to the smallest shape that fits.

    Example:
        >>> import torch
        >>> matrix = TrainableSparseMatrix(torch.tensor([[0, 1], [1, 0]]), torch.tensor([2.0, 3.0]))
        >>> matrix(torch.tensor([1.0, 10.0])).sum().backward()
        >>> matrix.values.grad.tolist()
        [10.0, 1.0]
    """

    per_entry = ("values",)

    def __init__(self, indices: Tensor, values: Tensor, size: int | Sequence[int] | None = None) -> None:
        shape: Any = (size, size) if isinstance(size, Integral) else size
        values = torch.as_tensor(values).detach()
        if not (values.is_floating_point() or values.is_complex()):
            values = values.to(torch.get_default_dtype())
        initial = spmatrix(torch.as_tensor(indices), values, shape).coalesce()
        super().__init__(initial.pattern)
        self.values = torch.nn.Parameter(initial.val.clone())

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the values."""
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        """Where the values are."""
        return self.values.device

    def matrix(self) -> SparseMatrix:
        """A `SparseMatrix` on the parameter `values`, for the rest of the algebra."""
        return SparseMatrix(self.pattern, self.values)

    def forward(self, x: Tensor) -> Tensor:
        """The product with x, [M] or [M, F]: [N] or [N, F]."""
        return spmm(self.matrix(), x)

    def mm(self, x: Tensor) -> Tensor:
        """The product with x, [M] or [M, F], as calling the module gives it."""
        return self(x)

    def extra_repr(self) -> str:
        """The shape and the number of entries, for `repr`."""
        return f"shape={self.shape}, nnz={self.nnz}"
