"""The modes of torch in which a tensor is not plain memory."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from sparsegnn.compat.private import (
    HAS_KERNELS,
    any_autocast,
    disable_functorch,
    dispatch_depth,
    frame_callback,
    graph_task,
    is_jit_tracing,
    transforms_active,
)

Result = TypeVar("Result")

# `torch.jit.trace` warns of every check on a shape. The layers' checks leave nothing in the trace.
if hasattr(torch.jit, "TracerWarning"):
    warnings.filterwarnings(
        "ignore", category=torch.jit.TracerWarning, module=r"sparsegnn\.(nn|ops|pattern|compat)\."
    )


def tracing() -> bool:
    """Whether calls are recorded: by `torch.compile`, `torch.export`, `torch.jit.trace` or a dispatch mode."""
    return is_compiling() or is_jit_tracing() or dispatch_depth() > 0


def portable() -> bool:
    """Whether calls are recorded for a runtime that has torch's own operators only: ONNX or TorchScript."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return is_jit_tracing() or (tracing() and torch.onnx.is_in_onnx_export())


def saves_operands() -> bool:
    """Whether our operators keep their operands and results for backward.

    Portable programs hold torch's operators instead, and must be the same with and without gradients.
    """
    return torch.is_grad_enabled() and not portable()


def inside_compiled_call() -> bool:
    """Whether Dynamo is tracing, or has skipped this frame and will trace the next."""
    return torch.compiler.is_dynamo_compiling() or bool(frame_callback())


def under_functorch() -> bool:
    """Whether a `torch.func` transform or forward-mode AD is active, or may be for all that we can tell."""
    return not HAS_KERNELS or transforms_active() or forward_ad._current_level >= 0


def capturing(x: Tensor) -> bool:
    """Whether work on x goes into a CUDA graph. Nothing is computed until the replay, so nothing can be read."""
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def smaller(a: int, b: int) -> int:
    """`min` that leaves symbolic sizes free. Dynamo in torch 2.11 refuses `sym_min` of two constants."""
    if isinstance(a, Tensor) or isinstance(b, Tensor):  # sizes under `torch.jit.trace`
        return torch.minimum(torch.as_tensor(a), torch.as_tensor(b))
    return min(a, b) if torch.compiler.is_dynamo_compiling() else torch.sym_min(a, b)  # type: ignore[return-value]


def current_backward_pass() -> int:
    """A number for the backward pass that this thread is running, or -1 outside one."""
    return graph_task()


def without_functorch() -> AbstractContextManager[None]:
    """A block in which `torch.func` transforms do not see torch's calls."""
    return disable_functorch()


def autocast_dtype(device: str) -> torch.dtype | None:
    """What autocast casts to on this type of device, if it is on."""
    is_on = any_autocast() and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def without_autocast(device: str) -> AbstractContextManager[object]:
    """A block in which autocast is off on this type of device."""
    return nullcontext() if autocast_dtype(device) is None else torch.autocast(device, enabled=False)


def outside_transient_modes(build: Callable[[], Result]) -> Result:
    """Run `build` so that the tensors it makes outlive the current mode and can be saved for backward."""
    if not (torch.is_inference_mode_enabled() or transforms_active()):
        return build()
    with torch.inference_mode(False), without_functorch():
        return build()
