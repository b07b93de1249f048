"""A linear map for each type of row, in one product."""

import torch
import torch_geometric.nn
from torch import Tensor

from sparsegnn.compat import autocast_dtype, inside_compiled_call, tracing, under_functorch
from sparsegnn.nn.scope import note_steps, resume, suspend
from sparsegnn.ops.checks import PLAIN_TYPES, WIDE_FLOATS
from sparsegnn.ops.spmm import spread_rows
from sparsegnn.ops.typed import Typed, typed_spmm
from sparsegnn.pattern import Structure
from sparsegnn.pattern.cache import cached

# With fewer types, and fewer rows, PyG's loop over the types takes less time than sorting them does.
_LEAST_TYPES = 8
_LEAST_ROWS = 4096


class HeteroLinear(torch_geometric.nn.HeteroLinear):
    """PyG's `HeteroLinear`, at a cost that does not grow with the number of types.

    >>> HeteroLinear(16, 4, num_types=100)(torch.randn(3, 16), torch.tensor([99, 0, 7])).shape
    torch.Size([3, 4])
    """

    def forward(self, x: Tensor, type_vec: Tensor) -> Tensor:
        """From x [N, in_channels] and each row's type [N] to [N, out_channels]."""
        if tracing() or inside_compiled_call() or under_functorch():
            return super().forward(x, type_vec)
        scope = suspend()
        try:
            types = self._types(x, type_vec)
            note_steps(self, "forward", {} if types is None else {"typed product": 1})
            return super().forward(x, type_vec) if types is None else self._product(x, types)
        finally:
            resume(scope)

    def _product(self, x: Tensor, types: Structure) -> Tensor:
        numbers = types.incidence.col
        diagonal = types.derived("diagonal", lambda: Structure.of(numbers, numbers, (len(x), len(x))))
        # Unless the rows are sorted, PyG's backward reads a copy, and so the caller may change x.
        x = x.clone() if torch.is_grad_enabled() and not self.is_sorted else x
        out = typed_spmm(Typed(diagonal, types), None, x, self.weight)
        return out if self.bias is None else out + spread_rows(types, self.bias)

    def _types(self, x: Tensor, type_vec: Tensor) -> Structure | None:
        """The structure whose rows are the types, if the typed product gives PyG's result, and sooner."""
        weight = self.weight
        if not all(
            type(tensor) in PLAIN_TYPES and tensor.device == weight.device for tensor in (x, type_vec, weight)
        ):
            return None
        fits = x.layout is torch.strided and x.shape == (*type_vec.shape, weight.shape[1]) and x.dim() == 2
        is_wide = x.dtype is weight.dtype and x.dtype in WIDE_FLOATS
        if not (fits and is_wide and type_vec.dtype is torch.int64) or weight.is_meta:
            return None
        if autocast_dtype(x.device.type) is not None or (
            self.num_types < _LEAST_TYPES and len(x) < _LEAST_ROWS
        ):
            return None
        if self.is_sorted and (type_vec[1:] < type_vec[:-1]).any():  # PyG takes the caller's word
            return None
        try:
            return cached(type_vec, type_vec, (self.num_types, self.num_types))
        except IndexError:
            return None
