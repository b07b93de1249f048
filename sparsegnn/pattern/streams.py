"""Sharing a structure between CUDA streams."""

from typing import Any

import torch
from torch import Tensor

from sparsegnn.compat.devices import stream_handle
from sparsegnn.pattern.contents import contents

_streams: dict[tuple[int, int], Any] = {}  # by device and handle


def current_stream(device: int) -> Any:
    """The stream that work on a GPU goes to, or None while a CUDA graph captures that work instead."""
    if torch.cuda.is_current_stream_capturing():
        return None
    key = device, stream_handle(device)
    stream = _streams.get(key)
    if stream is None:
        stream = _streams[key] = torch.cuda.current_stream(device)
    return stream


def has_streams(x: Tensor) -> bool:
    """Whether work on x is queued on streams."""
    return x.is_cuda


class Streams:
    """The streams that have read one structure, and the builds that they may still have to wait for.

    torch gives freed memory straight back to the stream that allocated it. `record_stream` makes it wait for
    another stream first, and holds until the tensor is freed, so once for each tensor and stream is enough.
    Streams are known by their handles.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device.index
        self.readers: dict[int, Any] = {}
        self.builds: dict[int, Any] = {}  # for each stream, an event that follows its last build
        self.up_to_date: set[int] = set()  # readers that have waited for every build

    def built(self, result: Any) -> None:
        """Note that the current stream has queued the work that fills the tensors in `result`."""
        stream = current_stream(self.device)
        if stream is not None:
            handle = stream_handle(self.device)
            self.readers[handle] = stream
            self.builds[handle] = stream.record_event(self.builds.get(handle))
            self.up_to_date = {handle} if len(self.builds) == 1 else set()
            self.protect(result)

    def protect(self, result: Any) -> None:
        """Keep the memory of the tensors in `result` from being reused while any reader may need it."""
        if len(self.readers) > 1:
            _record(result, list(self.readers.values()))

    def read(self, structure: Any) -> None:
        """Let the current stream read `structure` and all that is derived from it."""
        # A build in another thread replaces the set, so this stream does not count as having waited for that one.
        handle, up_to_date = stream_handle(self.device), self.up_to_date
        if handle in up_to_date or (stream := current_stream(self.device)) is None:
            return
        if handle not in self.readers:
            self.readers[handle] = stream
            _record(structure, [stream])
        for builder, event in list(self.builds.items()):
            if builder != handle:
                stream.wait_event(event)
        up_to_date.add(handle)


def _record(holder: Any, streams: list[Any]) -> None:
    for item in contents(holder):
        if isinstance(item, Tensor) and has_streams(item):
            for stream in streams:
                item.record_stream(stream)
