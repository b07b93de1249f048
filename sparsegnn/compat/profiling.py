"""What torch's profiler has recorded and does not offer in order."""

from typing import Any

import torch


def memory_changes(recorded: Any, on_gpu: bool) -> list[int] | None:
    """The bytes of each allocation, and negated of each release, on the CPU or on GPUs, in the order of time.

    It is None if this torch keeps them elsewhere.
    """
    kind = torch.autograd.DeviceType.CUDA if on_gpu else torch.autograd.DeviceType.CPU
    try:
        events = [x for x in recorded.profiler.kineto_results.events() if x.name() == "[memory]"]
        return [x.nbytes() for x in sorted(events, key=lambda x: x.start_ns()) if x.device_type() == kind]
    except AttributeError:
        return None
