"""Sharing a pattern between streams, with stand-ins for them. test_gpu.py has the real thing."""

from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from sparsegnn import Pattern, ops
from sparsegnn.pattern import resolve, streams, structure


class Stream:
    def __init__(self):
        self.events, self.awaited = [], []

    def record_event(self, event=None):
        self.events.append(SimpleNamespace(stream=self))
        return self.events[-1]

    def wait_event(self, event):
        self.awaited.append(event)


@pytest.fixture
def device(monkeypatch):
    """`current` is the current stream, and `recorded` has the streams recorded for each storage."""
    state = SimpleNamespace(current=Stream(), recorded=defaultdict(list))
    for module in streams, structure:
        monkeypatch.setattr(module, "has_streams", lambda x: True)
    monkeypatch.setattr(streams, "current_stream", lambda device: state.current)
    monkeypatch.setattr(streams, "stream_handle", lambda device: id(state.current))
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda x, stream: state.recorded[x.untyped_storage()].append(stream)
    )
    return state


def is_recorded(device, stream, *tensors):
    return all(stream in device.recorded[x.untyped_storage()] for x in tensors)


READERS = {
    "operator": lambda pattern, edge_index: ops.spmm(pattern, None, torch.ones(9, 1)),
    "indices": lambda pattern, edge_index: pattern.row,
    "cache": lambda pattern, edge_index: Pattern.from_edge_index(edge_index, 9),
    "compiled": lambda pattern, edge_index: resolve(pattern.structure.row, pattern.structure.col, 9, 9, ""),
}


@pytest.mark.parametrize("reader", READERS)
def test_another_stream_waits_and_is_recorded_on_all_that_it_may_read(device, reader):
    edge_index = torch.randint(9, (2, 40))
    pattern = Pattern.from_edge_index(edge_index, 9)
    plain, looped = pattern.structure, pattern.structure.with_loops()
    tensors = [plain.row, plain.col, *plain.csr, *plain.T.csr, looped.row, looped.col, *looped.csr]
    assert not device.recorded
    first, device.current = device.current, Stream()
    READERS[reader](pattern, edge_index)
    assert is_recorded(device, device.current, *tensors)
    assert any(event.stream is first for event in device.current.awaited)

    calls = sum(map(len, device.recorded.values()))
    READERS[reader](pattern, edge_index)
    assert sum(map(len, device.recorded.values())) == calls


def test_what_one_stream_derives_later_is_recorded_for_the_other(device):
    plain = Pattern(*torch.randint(9, (2, 40)), (9, 9)).structure
    first, device.current = device.current, Stream()
    assert is_recorded(device, first, *plain.csr)
    plain.derived("results", dict)[0] = result = torch.ones(3)
    second, device.current = device.current, first
    plain.derived("results", dict)
    assert is_recorded(device, first, result) and second.events[0] in first.awaited


def test_a_stream_waits_once_for_each_build_of_another(device):
    plain = Pattern(*torch.randint(9, (2, 40)), (9, 9)).structure
    first, second = device.current, Stream()
    for builds in (1, 2):
        device.current = first
        plain.derived(builds, lambda: torch.ones(3))
        device.current = second
        plain.on_this_stream().on_this_stream()
        assert len(second.awaited) == builds and second.awaited[-1] is first.events[-1]
    assert not first.awaited
