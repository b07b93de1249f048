"""A module that owns a sparse pattern."""

from typing import Any

import torch
from torch import Tensor

from sparsegnn.compat import (
    ObservingModule,
    is_batched,
    outside_transient_modes,
    tracing,
    under_functorch,
    unwrapped,
)
from sparsegnn.pattern import Pattern, Traced
from sparsegnn.pattern.cache import claim, owned


class StoredPattern(ObservingModule):
    """Keeps a pattern in two buffers: `indices`, [2, E] with rows first, and `pattern_shape`, [2].

    Whatever moves, copies, swaps or broadcasts buffers therefore does the same to the pattern. A subclass
    lists in `per_entry` its tensors of shape [E, ...], which follow the E of a state dict that is loaded.
    """

    per_entry: tuple[str, ...] = ()
    indices: Tensor
    pattern_shape: Tensor

    def __init__(self, pattern: Pattern) -> None:
        super().__init__()
        self.shape = pattern.shape
        self.register_buffer(
            "indices", outside_transient_modes(lambda: torch.stack([pattern.row, pattern.col]))
        )
        self.register_buffer("pattern_shape", torch.tensor(pattern.shape, device=pattern.device))
        claim(self.indices)

    @property
    def pattern(self) -> Pattern:
        """Compared with `indices` on every use, and checked and sorted again only if they differ."""
        indices = self.indices
        if tracing() or (under_functorch() and is_batched(indices)):  # the latter: an ensemble under vmap
            return Pattern.wrap(Traced(indices[0], indices[1], *self.shape))
        return Pattern.wrap(owned(unwrapped(indices), self.shape))

    @property
    def nnz(self) -> int:
        """E, the number of entries."""
        return self.indices.shape[1]

    def replace_entries(self, indices: Tensor, **per_entry: Tensor) -> None:
        """Take copies of new `indices` and of each per-entry tensor. Parameters stay the same objects."""
        device = self.indices.device
        self.indices = outside_transient_modes(
            lambda: indices.to(device, torch.int64, copy=True).contiguous()
        )
        for name, new in per_entry.items():
            _refill(getattr(self, name), new)
        claim(self.indices)

    def _after_conversion(self) -> None:
        claim(self.indices)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        claim(self.indices)

    def _prepare_to_load(self, state_dict: dict[str, Any], prefix: str) -> str | None:
        if prefix + "indices" not in state_dict:
            return None
        per_entry: Any = {name: state_dict.get(prefix + name) for name in self.per_entry}
        indices = state_dict[prefix + "indices"]
        try:
            self._check_stored(indices, state_dict.get(prefix + "pattern_shape"), per_entry)
        except (TypeError, ValueError, IndexError) as error:
            return f"the sparse pattern in {prefix}indices cannot be loaded: {error}"
        if indices.shape != self.indices.shape:
            self.replace_entries(indices, **per_entry)
        return None

    def _check_stored(self, indices: Tensor, shape: Tensor | None, per_entry: dict[str, Any]) -> None:
        if shape is not None and shape.tolist() != list(self.shape):
            raise ValueError(f"its shape is {shape.tolist()}, but this module's is {list(self.shape)}")
        if not isinstance(indices, Tensor) or indices.dim() != 2 or len(indices) != 2:
            raise ValueError(
                f"expected a tensor of shape [2, E], got {getattr(indices, 'shape', type(indices))}"
            )
        nnz = Pattern(indices[0], indices[1], self.shape).nnz
        for name, tensor in per_entry.items():
            if not isinstance(tensor, Tensor):
                raise ValueError(f"{name} is missing, and the present one belongs to other entries")
            if list(tensor.shape) != (wanted := [nnz, *getattr(self, name).shape[1:]]):
                raise ValueError(f"{name} must have shape {wanted}, got {list(tensor.shape)}")


def _refill(tensor: Tensor, new: Tensor) -> None:
    data = outside_transient_modes(lambda: new.detach().to(tensor.device, tensor.dtype, copy=True))
    if tensor.requires_grad:
        # While an earlier loss is alive, autograd expects the old shape. A change of dtype makes it forget.
        tensor.grad = None
        tensor.data = data.new_empty(0, dtype=torch.float16 if data.dtype is torch.float32 else torch.float32)
    tensor.data = data
