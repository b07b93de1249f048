"""A linear layer that stores and multiplies only the weights that survived pruning."""

import torch
from torch import Tensor

from sparsegnn.nn.stored_pattern import StoredPattern
from sparsegnn.ops.batch_product import sparse_linear
from sparsegnn.pattern import Pattern
from sparsegnn.sparse import SparseMatrix


class SparseLinear(StoredPattern):
    """y = x @ W.T + bias, for x of shape [..., in_features]. No dense W is made, forward or backward.

    Args:
        weight: [out_features, in_features]. Its non-zeros are copied into `values`, row by row.
        bias: [out_features], which is copied; True for a bias that starts at zero; None or False for no bias.

    Example:
        >>> import torch
        >>> layer = SparseLinear(torch.tensor([[0.0, 2.0], [0.0, 0.0]]), bias=True)
        >>> layer.nnz, layer.sparsity
        (1, 0.75)
        >>> layer(torch.tensor([[1.0, 10.0]])).tolist()
        [[20.0, 0.0]]
    """

    per_entry = ("values",)

    def __init__(self, weight: Tensor, bias: Tensor | bool | None = None) -> None:
        if (
            not isinstance(weight, Tensor)
            or weight.layout is not torch.strided
            or not weight.is_floating_point()
        ):
            got = f"{weight.layout} {weight.dtype}" if isinstance(weight, Tensor) else type(weight).__name__
            raise TypeError(
                f"weight must be a dense floating-point tensor, got {got}; see SparseLinear.from_linear"
            )
        if weight.dim() != 2:
            raise ValueError(f"weight must have shape [out_features, in_features], got {list(weight.shape)}")
        if isinstance(bias, bool):
            bias = weight.new_zeros(len(weight)) if bias else None
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(f"bias must have shape [{len(weight)}], got {list(bias.shape)}")
        row, col = weight.nonzero(as_tuple=True)
        super().__init__(Pattern(row, col, weight.shape))
        self.out_features, self.in_features = self.shape
        self.values = torch.nn.Parameter(weight.detach()[row, col])
        self.bias: Tensor | None
        self.register_parameter(
            "bias", None if bias is None else torch.nn.Parameter(bias.detach().to(weight, copy=True))
        )

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear) -> "SparseLinear":
        """A copy of an `nn.Linear`, whether its weight holds zeros or `torch.nn.utils.prune` masks it."""
        layer = cls(_pruned(linear, "weight"), _pruned(linear, "bias"))
        for name, parameter in ("weight", layer.values), ("bias", layer.bias):
            if parameter is not None:  # what was frozen stays frozen
                parameter.requires_grad_(getattr(linear, f"{name}_orig", getattr(linear, name)).requires_grad)
        return layer.train(linear.training)

    @property
    def sparsity(self) -> float:
        """The share of the weights that are not stored."""
        return 1 - self.nnz / max(self.in_features * self.out_features, 1)

    def matrix(self) -> SparseMatrix:
        """W as a `SparseMatrix` on the parameter `values`."""
        return SparseMatrix(self.pattern, self.values)

    def forward(self, x: Tensor) -> Tensor:
        """From [..., in_features] to [..., out_features]."""
        device = x.device.type
        if x.dtype is torch.float32 and torch.is_autocast_enabled(device):  # as nn.Linear does
            x = x.to(torch.get_autocast_dtype(device))
        return sparse_linear(x, self.pattern, self.values, self.bias)

    def extra_repr(self) -> str:
        """The sizes and the sparsity, for `repr`."""
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, nnz={self.nnz}, sparsity={self.sparsity:.2%}"
        )


def _pruned(linear: torch.nn.Linear, name: str) -> Tensor:
    # `prune` refreshes the plain attribute only in forward, so it is stale after a step or a load.
    if hasattr(linear, f"{name}_mask") and hasattr(linear, f"{name}_orig"):
        return getattr(linear, f"{name}_orig") * getattr(linear, f"{name}_mask")
    return getattr(linear, name)
