"""What torch knows about a tensor and does not publish."""

from torch import Tensor

from sparsegnn.compat import private

# Whether autograd only marks a tensor as zero, and has given it no memory. An alias saves every launch a call.
is_zero_tensor = private.is_zero_tensor


def version_of(x: Tensor) -> object:
    """How often torch has written to x in place. An inference tensor has no such count."""
    return private.version(x)


def stored_count(x: Tensor) -> int:
    """The number of entries of a sparse tensor in any layout."""
    return private.count(x)


def stored_indices(x: Tensor) -> Tensor:
    """The indices [2, E] of a COO tensor, coalesced or not."""
    return private.indices(x)


def stored_values(x: Tensor) -> Tensor:
    """The values [E, ...] of a COO tensor, coalesced or not. No gradient flows through them."""
    return private.values(x)


def is_batched_gradient(grad: Tensor) -> bool:
    """Whether `grad` stands for many, as under `autograd.grad(is_grads_batched=True)`."""
    return private.is_legacy_batched(grad)


def is_batched(x: Tensor) -> bool:
    """Whether `vmap` maps over x."""
    while private.is_wrapped(x):
        if private.is_batched(x):
            return True
        x = private.unwrap(x)
    return False


def unwrapped(index: Tensor) -> Tensor:
    """An index tensor without the wrappers that `torch.func` puts on it."""
    while private.is_wrapped(index):
        if private.is_batched(index):
            raise ValueError("vmap cannot map over a graph's indices; map over features or edge values")
        index = private.unwrap(index)
    return index
