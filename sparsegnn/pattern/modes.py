"""The modes of torch in which a tensor is not plain memory, and torch's private API for them."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

Result = TypeVar("Result")

# For every library operator. It decides on the host what to run, which a replayed CUDA graph would skip.
ON_HOST = (torch.Tag.cudagraph_unsafe,)

# `torch.jit.trace` warns of every check on a shape. The layers' checks leave nothing in the trace.
warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"sparsegnn\.(nn|ops|pattern)\.")


def tracing() -> bool:
    """Whether calls are recorded: by `torch.compile`, `torch.export`, `torch.jit.trace` or a dispatch mode."""
    if torch.compiler.is_compiling():
        return True
    return torch._C._is_tracing() or torch._C._len_torch_dispatch_stack() > 0


def portable() -> bool:
    """Whether calls are recorded for a runtime that has torch's own operators only: ONNX or TorchScript."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return torch._C._is_tracing() or (tracing() and torch.onnx.is_in_onnx_export())


def saves_operands() -> bool:
    """Whether our operators keep their operands and results for backward.

    Portable programs hold torch's operators instead, and must be the same with and without gradients.
    """
    return torch.is_grad_enabled() and not portable()


def inside_compiled_call() -> bool:
    """Whether Dynamo is tracing, or has skipped this frame and will trace the next."""
    return torch.compiler.is_dynamo_compiling() or bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())


def transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode AD is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def capturing(x: Tensor) -> bool:
    """Whether work on x goes into a CUDA graph. Nothing is computed until the replay, so nothing can be read."""
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def smaller(a: int, b: int) -> int:
    """`min` that leaves symbolic sizes free. Dynamo in torch 2.11 refuses `sym_min` of two constants."""
    if isinstance(a, Tensor) or isinstance(b, Tensor):  # sizes under `torch.jit.trace`
        return torch.minimum(torch.as_tensor(a), torch.as_tensor(b))
    return min(a, b) if torch.compiler.is_dynamo_compiling() else torch.sym_min(a, b)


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


def lasting(build: Callable[[], Result]) -> Result:
    """Run `build` so that the tensors it makes outlive the current mode and can be saved for backward."""
    if not (torch.is_inference_mode_enabled() or torch._C._are_functorch_transforms_active()):
        return build()
    with torch.inference_mode(False), torch._C._DisableFuncTorch():
        return build()
