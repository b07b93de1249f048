"""What torch's profiler has recorded and does not offer in order."""

from typing import Any

import torch


def memory_changes(recorded: Any, on_gpu: bool) -> list[int]:
    """The bytes of each allocation, and negated of each release, on the CPU or on GPUs, in the order of time."""
    kind = torch.autograd.DeviceType.CUDA if on_gpu else torch.autograd.DeviceType.CPU
    events = [
        x
        for x in recorded.profiler.kineto_results.events()
        if x.name() == "[memory]" and x.device_type() == kind
    ]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
