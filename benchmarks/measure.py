"""Check that contenders agree, then time them in turns and measure their peak memory."""

import ctypes
import gc
import re
import statistics
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.registry import OURS, Case, Run

_ROUNDS = 5
_HOPELESS = 4  # a peer this many times slower than the best peer is timed in the first round only


class Result(NamedTuple):
    milliseconds: dict[str, float]
    megabytes: dict[str, float]


def measure(case: Case, device: torch.device, seconds: float) -> Result:
    """Each contender's median time over rounds of calls, which take about `seconds` in all."""
    runs: dict[str, Run] = {}
    expected = None
    for name in sorted(case.contenders, key=lambda name: name != OURS):
        try:
            run = case.contenders[name]()
            result = _tensors(run())
        except (RuntimeError, NotImplementedError) as error:  # out of memory, or an unsupported dtype
            if name == OURS:
                raise
            print(f"  {name} cannot run {case.name}: {str(error).splitlines()[0][:100]}", file=sys.stderr)
            continue
        expected = result if expected is None else expected
        if case.tolerance is not None:
            _compare(expected, result, case, name)
        runs[name] = run
    del expected, result

    samples: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(_ROUNDS):
        best_peer = min(
            (min(times) for name, times in samples.items() if name != OURS and times), default=0.0
        )
        for name, run in runs.items():
            if turn == 0 or name == OURS or min(samples[name]) < _HOPELESS * best_peer:
                samples[name].append(_time(run, device, seconds / _ROUNDS))
    peaks = {name: _peak(run, device) for name, run in runs.items()} if case.memory else {}
    return Result({name: statistics.median(times) * 1e3 for name, times in samples.items()}, peaks)


def _tensors(result: Any) -> list[torch.Tensor]:
    items = result if isinstance(result, (tuple, list)) else [result]
    return [item.detach().clone() for item in items if isinstance(item, torch.Tensor)]


def _compare(expected: list[torch.Tensor], actual: list[torch.Tensor], case: Case, name: str) -> None:
    for ours, theirs in zip(expected, actual, strict=True):
        error = float((ours - theirs.view_as(ours)).float().norm() / ours.float().norm().clamp(min=1e-30))
        if not error <= case.tolerance:
            raise AssertionError(f"{case.group}, {case.name}: {name} differs from {OURS} by {error:.1e}")


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _time(run: Run, device: torch.device, seconds: float) -> float:
    """Seconds per call: the median of batches that are long enough to time."""
    times, batch, deadline = [], 1, time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        _wait(device)
        start = time.perf_counter()
        for _ in range(batch):
            run()
        _wait(device)
        times.append((time.perf_counter() - start) / batch)
        batch = max(1, int(2e-3 / times[-1]))
    return statistics.median(times)


def _peak(run: Run, device: torch.device) -> float:
    """The megabytes that one call adds at its peak: in CUDA's allocator, or on Linux in resident memory."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    if sys.platform != "linux":
        return float("nan")
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _high_water()
    run()
    return (_high_water() - before) / 1e6


def _high_water() -> int:
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
