"""Programs in plain torch, over the edges in blocks that fit the cache."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from sparsegnn.compat import without_autocast
from sparsegnn.formula import EDGE, SHARED, Expr, Output, Program
from sparsegnn.kernels.entries import Entries
from sparsegnn.kernels.torch_calls import Inputs, TorchCalls, with_rows_of

_BLOCK_NUMBERS = {"cpu": 1 << 18}  # of the widest value in a block; other devices need larger ones
_DEVICE_BLOCK_NUMBERS = 1 << 24
_FEWEST_EDGES = 256  # in a block, below which matrix products are slow


def shaped(node: Expr, x: Tensor | None) -> Tensor:
    """An input's operand as [rows, *node.shape]. It may be given in any shape with as many numbers in a row."""
    assert x is not None
    return with_rows_of(node.shape, x)


def result_shape(output: Output, sides: Sequence[Entries]) -> tuple[int, ...]:
    """The shape of a program's result. The rows of `sides[s]` are the indices of side s."""
    if output.side == SHARED:
        return output.value.shape
    return (sides[0].nnz if output.side == EDGE else sides[output.side].shape[0], *output.value.shape)


def evaluate_in_blocks(
    sides: Sequence[Entries],
    program: Program,
    dtype: torch.dtype,
    scalars: Sequence[float],
    operands: Sequence[Tensor | None],
    whole: bool,
) -> tuple[Tensor, ...]:
    """`Backend.evaluate`. With `whole` there is one block and no write to a tensor, as `vmap` needs."""
    device, nnz = sides[0].row.device, sides[0].nnz
    numbers = _BLOCK_NUMBERS.get(device.type, _DEVICE_BLOCK_NUMBERS)
    step = max(nnz, 1) if whole else max(numbers // max(program.origin.widest, 1), _FEWEST_EDGES)
    results = [
        _Result(output, result_shape(output, sides), dtype, device, whole) for output in program.outputs
    ]
    roots = tuple(value for result in results for value in result.values)
    calls = _calls(roots)
    with without_autocast(device.type):
        for start in range(0, nnz, step):
            entries = range(start, min(start + step, nnz))
            indices = {side: of.row[entries.start : entries.stop].long() for side, of in enumerate(sides)}
            computed = calls.run(Inputs(operands, scalars, dtype, device, entries, indices))
            values = dict(zip(roots, computed, strict=True))
            for result in results:
                result.add(entries, indices, values)
    return tuple(result.finished(sides) for result in results)


_calls = lru_cache(maxsize=1024)(TorchCalls)


class _Result:
    """One output, which takes in a block of edges at a time."""

    def __init__(
        self, output: Output, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, whole: bool
    ) -> None:
        self.output, self.whole = output, whole
        start = {"sum": 0, "max": -math.inf, "min": math.inf}[output.kind]
        self.tensor = torch.empty(shape, dtype=dtype, device=device)
        if output.side != EDGE:
            self.tensor.fill_(start)
        # The total of a product, as a weight's gradient is, is one larger product of its factors.
        is_total_product = output.side == SHARED and output.value.op == "matmul"
        self.values = output.value.args if is_total_product else (output.value,)

    def add(self, entries: range, indices: Mapping[int, Tensor], values: Mapping[Expr, Tensor]) -> None:
        """Take in the `values` of some edges."""
        (_, side, kind), out = self.output, self.tensor
        x, *other = (values[value].expand(len(entries), *value.shape) for value in self.values)
        if side == SHARED:
            self.tensor = out + (torch.einsum("e...mk,e...kn->...mn", x, *other) if other else x.sum(0))
        elif side == EDGE and self.whole:
            self.tensor = x.clone(memory_format=torch.contiguous_format)
        elif side == EDGE:
            out[entries.start : entries.stop] = x
        elif kind != "sum":
            index = indices[side].view(-1, *[1] * (x.dim() - 1)).expand(x.shape)
            self.tensor = (out.scatter_reduce if self.whole else out.scatter_reduce_)(0, index, x, f"a{kind}")
        elif self.whole or x.is_cpu:
            self.tensor = (out.index_add if self.whole else out.index_add_)(0, indices[side], x)
        else:  # where `index_add_` would add in any order
            out.index_put_((indices[side],), x, accumulate=True)

    def finished(self, sides: Sequence[Entries]) -> Tensor:
        """The result."""
        if self.output.kind == "sum":
            return self.tensor
        has_edges = sides[self.output.side].csr.indptr.diff() > 0
        return torch.where(has_edges.view(-1, *[1] * (self.tensor.dim() - 1)), self.tensor, 0)
