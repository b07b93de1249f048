"""What a benchmark case is. A file in `cases/` registers each of its suites with `@suite`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import torch

from benchmarks.graphs import UNTUNED, Graph, named

Run = Callable[[], Any]  # one timed call; it returns a tensor or a sequence of tensors to compare
SetUp = Callable[[], Run]  # untimed

OURS = "sparsegnn"


@dataclass
class Case:
    group: str  # cases of a group share a target and a geometric mean
    name: str
    contenders: dict[str, SetUp]  # by name; `OURS` is one of them
    tolerance: float | None = 1e-3  # on the relative error of each result; None when results are random
    memory: bool = False  # whether to measure peak memory too


@dataclass
class Settings:
    device: torch.device
    graph_names: list[str] = field(default_factory=list)  # empty: each suite's own choice
    widths: list[int] = field(default_factory=list)  # likewise
    dtype: torch.dtype = torch.float32
    compiled: bool = False  # whether peers also run under torch.compile

    def graphs(self, *defaults: str) -> Iterator[Graph]:
        return (named(name, self.device) for name in self.graph_names or defaults)

    def sizes(self, graphs: Sequence[str], widths: Sequence[int]) -> Iterator[tuple[Graph, Sequence[int]]]:
        """Each graph with its widths. Unless the arguments choose either, the untuned ones follow."""
        yield from ((graph, self.widths or widths) for graph in self.graphs(*graphs))
        if not (self.graph_names or self.widths):
            yield from ((named(name, self.device), widths) for name, widths in UNTUNED.items())

    def has(self, peer: str) -> bool:
        """Whether a peer is installed for this device."""
        return find_spec(peer) is not None and self.device.type == "cpu"


SUITES: dict[str, Callable[[Settings], Iterator[Case]]] = {}


def suite(function: Callable[[Settings], Iterator[Case]]) -> Callable[[Settings], Iterator[Case]]:
    """Register a generator of cases under its name. Each case is finished before the next is asked for."""
    SUITES[function.__name__] = function
    return function
