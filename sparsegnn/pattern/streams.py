"""Sharing a structure between CUDA streams."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from sparsegnn.pattern.contents import contents


def current_stream(device: torch.device) -> Any:
    """The stream that work on `device` goes to, or None while a CUDA graph captures that work instead."""
    return None if torch.cuda.is_current_stream_capturing() else torch.cuda.current_stream(device.index)


def has_streams(x: Tensor) -> bool:
    """Whether work on x is queued on streams."""
    return x.is_cuda


class Streams:
    """The streams that have read one structure, and the builds that they may still have to wait for.

    torch gives freed memory straight back to the stream that allocated it. `record_stream` makes it wait for
    another stream first, and holds until the tensor is freed, so once for each tensor and stream is enough.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.readers: set[Any] = set()
        self.builds: list[Any] = []  # events

    def built(self, result: Any) -> None:
        """Note that the current stream has queued the work that fills the tensors in `result`."""
        stream = current_stream(self.device)
        if stream is not None:
            self.readers.add(stream)
            self.builds.append(stream.record_event())
            self.protect(result)

    def protect(self, result: Any) -> None:
        """Keep the memory of the tensors in `result` from being reused while any reader may need it."""
        if len(self.readers) > 1:
            _record(result, list(self.readers))

    def read(self, structure: Any) -> None:
        """Let the current stream read `structure` and all that is derived from it."""
        stream = current_stream(self.device)
        if stream is None:
            return
        if stream not in self.readers:
            self.readers.add(stream)
            _record(structure, [stream])
        for event in list(self.builds):
            if not event.query():
                stream.wait_event(event)
            else:
                with suppress(ValueError):  # another thread was first
                    self.builds.remove(event)


def _record(holder: Any, streams: list[Any]) -> None:
    for item in contents(holder):
        if isinstance(item, Tensor) and has_streams(item):
            for stream in streams:
                item.record_stream(stream)
