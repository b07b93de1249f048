"""What torch knows about a tensor and does not publish."""

import torch
from torch import Tensor

# Whether autograd only marks a tensor as zero, and has given it no memory. An alias saves every launch a call.
is_zero_tensor = Tensor._is_zerotensor


def version_of(x: Tensor) -> int:
    """How often torch has written to x in place. An inference tensor has no such count."""
    return x._version


def stored_count(x: Tensor) -> int:
    """The number of entries of a sparse tensor in any layout."""
    return x._nnz()


def stored_indices(x: Tensor) -> Tensor:
    """The indices [2, E] of a COO tensor, coalesced or not."""
    return x._indices()


def stored_values(x: Tensor) -> Tensor:
    """The values [E, ...] of a COO tensor, coalesced or not. No gradient flows through them."""
    return x._values()


def is_batched_gradient(grad: Tensor) -> bool:
    """Whether `grad` stands for many, as under `autograd.grad(is_grads_batched=True)`."""
    return torch._C._functorch.is_legacy_batchedtensor(grad)


def is_batched(x: Tensor) -> bool:
    """Whether `vmap` maps over x."""
    while torch._C._functorch.is_functorch_wrapped_tensor(x):
        if torch._C._functorch.is_batchedtensor(x):
            return True
        x = torch._C._functorch.get_unwrapped(x)
    return False


def unwrapped(index: Tensor) -> Tensor:
    """An index tensor without the wrappers that `torch.func` puts on it."""
    while torch._C._functorch.is_functorch_wrapped_tensor(index):
        if torch._C._functorch.is_batchedtensor(index):
            raise ValueError("vmap cannot map over a graph's indices; map over features or edge values")
        index = torch._C._functorch.get_unwrapped(index)
    return index
