"""Mostly zero features, such as bags of words, that are given as a dense tensor.

They are read once in each call, and nothing is cached, so nothing can be stale. Only a tensor that needs no
gradient qualifies, since its zeros would have gradients too.
"""

from typing import Any
from weakref import ref

import torch
from torch import Tensor

from sparsegnn.compat import autocast_dtype, subclasses, tracing, under_functorch
from sparsegnn.kernels import chosen, has_host_backend, host_backend
from sparsegnn.ops.checks import WIDE_FLOATS
from sparsegnn.pattern import Structure
from sparsegnn.pattern.structure import LIMIT

_LEAST_NUMBERS = 1 << 17
_LEAST_WIDTH = 64
_SPARSITY = 16  # numbers for each non-zero, below which the dense product is faster
_SAMPLED_ROWS = 8


class Nonzeros:
    """The non-zeros of a matrix on the CPU. They are finite and need no gradient."""

    requires_grad = False

    def __init__(self, structure: Structure, values: Tensor, tensor: Tensor | None = None) -> None:
        self.structure, self.values = structure, values
        self.shape, self.dtype, self.device = torch.Size(structure.shape), values.dtype, values.device
        self.tensor = tensor  # the same numbers, if they have a tensor

    def dropped(self, seed: int, p: float) -> "Nonzeros":
        """With the mask that dense dropout draws from this seed."""
        return Nonzeros(self.structure, host_backend().dropout_at(self.structure, self.values, seed, p))

    def to_dense(self) -> Tensor:
        """The matrix as a plain tensor."""
        if self.tensor is None:
            places = self.structure.row, self.structure.col
            self.tensor = self.values.new_zeros(self.shape).index_put_(places, self.values)
        make_dense(self.tensor)
        return self.tensor


def nonzeros_of(x: Any) -> Nonzeros | None:
    """x by its non-zeros, if it is a tensor for which that pays."""
    if type(x) is not Tensor:
        return x.as_nonzeros() if type(x) is Unwritten else None
    if x.requires_grad or x.dim() != 2 or tracing() or x.numel() < _LEAST_NUMBERS or not _can_scan(x):
        return None
    sample = x[:: len(x) // _SAMPLED_ROWS + 1]
    if sample.count_nonzero() * _SPARSITY > 2 * sample.numel():
        return None
    found = host_backend().nonzeros(x, min(x.numel() // _SPARSITY, LIMIT - 1))
    return None if found is None else Nonzeros(Structure.of(*found[:2], (len(x), x.shape[1])), found[2], x)


def _can_scan(x: Tensor) -> bool:
    return (
        x.is_cpu
        and x.layout is torch.strided
        and not x.is_nested
        and x.shape[1] >= _LEAST_WIDTH
        and x.dtype in WIDE_FLOATS
        and x.is_contiguous()
        and not under_functorch()
        and autocast_dtype("cpu") is None
        and chosen.name in ("", "cpu")
        and has_host_backend()
    )


class Unwritten(Tensor):
    """A tensor whose zeros have not been written. Any use but a linear map turns it into a plain one, in place."""

    nonzeros: Nonzeros
    memory: Tensor | None = None  # its numbers, once C++ has read them

    @staticmethod
    def of(nonzeros: Nonzeros, made: "list[ref[Tensor]]") -> "Unwritten":
        """A new one, which is added to `made`."""
        new = subclasses.without_memory(Unwritten, tuple(nonzeros.shape), nonzeros.dtype, nonzeros.device)
        new.nonzeros = nonzeros
        made.append(ref(new))
        return new

    def as_nonzeros(self) -> Nonzeros | None:
        """Its non-zeros, whose `to_dense` gives this very tensor."""
        if self.memory is not None or tracing() or under_functorch() or autocast_dtype("cpu") is not None:
            return None
        return Nonzeros(self.nonzeros.structure, self.nonzeros.values, self)

    def numbers(self) -> Tensor:
        """A plain tensor with its numbers."""
        if self.memory is None:
            self.memory = self.nonzeros.to_dense()
        return self.memory

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in subclasses.METADATA:
            make_dense(args, kwargs)
        with subclasses.ignoring_overrides():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = subclasses.map_only(Unwritten, Unwritten.numbers, (args, kwargs or {}))
        return func(*args, **kwargs)


def make_dense(*trees: Any) -> None:
    """Turn each `Unwritten` among `trees` into a plain tensor, in place."""
    for x in subclasses.leaves(trees):
        if type(x) is Unwritten:
            with subclasses.ignoring_modes():
                old = x.numbers().detach()
                if subclasses.swap(x, old):
                    old.nonzeros = None  # type: ignore[attr-defined]
