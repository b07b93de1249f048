"""All use of torch's private API, so that a new release of torch has one place to break."""

import torch

from sparsegnn.compat.dynamo import operator_hook, without_dynamo
from sparsegnn.compat.modes import (
    autocast_dtype,
    capturing,
    current_backward_pass,
    inside_compiled_call,
    outside_transient_modes,
    portable,
    saves_operands,
    smaller,
    tracing,
    under_functorch,
    without_autocast,
    without_functorch,
)
from sparsegnn.compat.modules import (
    ObservingModule,
    descendants,
    has_global_hooks,
    has_own_hooks,
    parameter,
    submodule,
)
from sparsegnn.compat.private import CAN_RECORD, HAS_KERNELS
from sparsegnn.compat.profiling import memory_changes
from sparsegnn.compat.tensors import (
    is_batched,
    is_batched_gradient,
    is_zero_tensor,
    stored_count,
    stored_indices,
    stored_values,
    unwrapped,
    version_of,
)
from sparsegnn.compat.trees import register_tree

TORCH_EXTENSION = torch._C.__file__  # the shared library that links torch's OpenMP runtime

__all__ = [
    "CAN_RECORD",
    "HAS_KERNELS",
    "TORCH_EXTENSION",
    "ObservingModule",
    "autocast_dtype",
    "capturing",
    "current_backward_pass",
    "descendants",
    "has_global_hooks",
    "has_own_hooks",
    "inside_compiled_call",
    "is_batched",
    "is_batched_gradient",
    "is_zero_tensor",
    "memory_changes",
    "operator_hook",
    "outside_transient_modes",
    "parameter",
    "portable",
    "register_tree",
    "saves_operands",
    "smaller",
    "stored_count",
    "stored_indices",
    "stored_values",
    "submodule",
    "tracing",
    "under_functorch",
    "unwrapped",
    "version_of",
    "without_autocast",
    "without_dynamo",
    "without_functorch",
]
