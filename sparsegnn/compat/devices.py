"""What torch offers for asking a device nothing, and a stream little."""

from torch import Tensor

from sparsegnn.compat import private

# The handle of a GPU's current stream. `torch.cuda.current_stream` takes microseconds to wrap it in an object.
stream_handle = private.stream_handle
# `torch.cuda.current_device`, for callers who hold a CUDA tensor and so need no initialisation.
current_gpu = private.current_gpu


def assert_on_device(holds: Tensor, message: str) -> None:
    """Have the device check a boolean scalar, without waiting. On a GPU, a failure fails all later work."""
    if private.assert_async is not None:
        private.assert_async(holds, message)
    elif not holds:
        raise RuntimeError(message)


def version_owner(x: Tensor) -> Tensor:
    """The tensor whose count of writes x shares as a view of it, or x."""
    base = private.base(x)
    return x if base is None else base
