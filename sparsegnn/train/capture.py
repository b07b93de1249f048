"""Replaying a step as a CUDA graph. Small graphs are bound by kernel launches, and a replay is one launch."""

from collections.abc import Callable

import torch
from torch import Tensor

WARM_UP_CALLS = 3


class Captured:
    """Repeats a `step` that does not synchronise once warm, and reads only tensors that stay in place.

    The first calls are real steps that also compile kernels, sort patterns and create the optimiser's state.
    Each replay draws from the device's generator as it then stands, so dropout is fresh.
    """

    def __init__(self, device: torch.device) -> None:
        self.calls = 0
        self.stream = torch.cuda.Stream(device)
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, step: Callable[[], Tensor]) -> Tensor:
        """The result is overwritten by the next call.

        `step` is not kept: in a cycle with its owner, this graph could be collected during another's capture.
        """
        self.calls += 1
        if self.calls <= WARM_UP_CALLS:
            current = torch.cuda.current_stream(self.stream.device)
            self.stream.wait_stream(current)
            with torch.cuda.stream(self.stream):
                self.result = step()
            current.wait_stream(self.stream)
            return self.result
        if self.graph is None:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=self.stream):
                self.result = step()
            self.graph = graph
        self.graph.replay()
        return self.result
