"""What torch offers for asking a device nothing, and a stream little."""

import torch
from torch import Tensor


def _no_stream(device: int) -> int:
    raise RuntimeError("this build of torch has no CUDA")


# The handle of a GPU's current stream. `torch.cuda.current_stream` takes microseconds to wrap it in an object.
stream_handle = getattr(torch._C, "_cuda_getCurrentRawStream", _no_stream)
# `torch.cuda.current_device`, for callers who hold a CUDA tensor and so need no initialisation.
current_gpu = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


def assert_on_device(holds: Tensor, message: str) -> None:
    """Have the device check a boolean scalar, without waiting. On a GPU, a failure fails all later work."""
    torch._assert_async(holds, message)


def version_owner(x: Tensor) -> Tensor:
    """The tensor whose count of writes x shares as a view of it, or x."""
    base = x._base
    return x if base is None else base
