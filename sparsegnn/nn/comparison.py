"""Checking a swap on the user's own batch."""

import copy
import dataclasses
import random
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.profiler import ProfilerActivity, profile

from sparsegnn.compat import memory_changes, subclasses
from sparsegnn.nn.reports import Report, report
from sparsegnn.nn.swap import accelerate, restore

_SECONDS = 0.3  # of timing for each side, or `_ROUNDS` calls if they take longer
_ROUNDS = 3
_OPERATORS_SHOWN = 6


class Difference(NamedTuple):
    """The largest difference between PyG's tensors and ours."""

    absolute: float
    relative: float  # to PyG's largest number
    where: str


class Comparison(NamedTuple):
    """What `compare` found. Pairs are (PyG, sparsegnn). It prints as a summary."""

    outputs: Difference
    gradients: Difference | None  # None if the model has none
    seconds: tuple[float, float]
    peak_bytes: tuple[float, float]  # NaN if this torch does not tell
    remaining: dict[str, float]  # the share of our time that each of the longest operators takes
    report: Report

    @property
    def speed_up(self) -> float:
        """PyG's time over ours."""
        return self.seconds[0] / self.seconds[1]

    def __repr__(self) -> str:
        lines = [
            f"{name:<15}largest difference {found.absolute:.1e} (relative {found.relative:.1e}) in {found.where}"
            for name, found in (("outputs", self.outputs), ("gradients", self.gradients))
            if found is not None
        ]
        (before, after), (theirs, ours) = self.seconds, self.peak_bytes
        work = "forward" if self.gradients is None else "forward and backward"
        shares = ", ".join(f"{name} {share:.0%}" for name, share in self.remaining.items())
        lines += [
            f"time           PyG {before * 1e3:.3g} ms, sparsegnn {after * 1e3:.3g} ms: {self.speed_up:.1f}x ({work})",
            f"peak memory    PyG {theirs / 1e6:.3g} MB, sparsegnn {ours / 1e6:.3g} MB",
            f"our time is    {shares}",
        ]
        return "\n".join([*lines, "", repr(self.report)])


def compare(model: torch.nn.Module, *inputs: Any, **keywords: Any) -> Comparison:
    """Run `model(*inputs, **keywords)` as PyG does and after `accelerate`; print and return what differs.

    Both sides are copies in the model's present mode, so the model, the inputs and the random state stay as
    they were. Results are compared under the same dropout masks. Times and memory are those of a plain
    `accelerate`, forward and, if anything needs a gradient, backward.

    >>> import torch_geometric.nn as pyg
    >>> found = compare(pyg.GCN(16, 32, 2), torch.randn(50, 16), torch.randint(50, (2, 200)))  # doctest: +ELLIPSIS
    outputs        largest difference ...
    >>> found.outputs.relative < 1e-5
    True
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    tensors = [
        *model.parameters(),
        *(x for x in subclasses.leaves((inputs, keywords)) if isinstance(x, Tensor)),
    ]
    devices = list({x.device for x in tensors if x.is_cuda})
    with _forked_random_state(devices):
        theirs, ours = (_Side(restore(_copied(model)), inputs, keywords) for _ in range(2))
        accelerate(ours.model, torch_masks=True)
        with _forked_random_state(devices):
            expected = theirs.results()
        outputs, gradients = (
            _largest_difference(*both) for both in zip(expected, ours.results(), strict=True)
        )
        if outputs is None:
            raise ValueError("the model returned no tensor to compare")
        del expected
        with warnings.catch_warnings(action="ignore"):  # what it has said already
            accelerate(ours.model)
        seconds = _timed([theirs, ours], devices)
        (their_peak, _), (our_peak, shares) = (_profiled(side, bool(devices)) for side in (theirs, ours))
    found = Comparison(
        outputs, gradients, (seconds[0], seconds[1]), (their_peak, our_peak), shares, report(ours.model)
    )
    print(found)
    return found


@contextmanager
def _forked_random_state(devices: list[torch.device]) -> Iterator[None]:
    """PyG draws from Python's and NumPy's generators too."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class _Replacing(TorchFunctionMode):
    """In it, `copy.deepcopy` puts `replace(x)` for each tensor x that is no parameter."""

    def __init__(self, replace: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.replace = replace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.replace(args[0]) if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def _copied(original: Any) -> Any:
    """A deep copy, in which the tensors that have a history, such as a stored attention weight, are leaves."""
    with _Replacing(lambda x: x.detach().clone().requires_grad_(x.requires_grad)):
        return copy.deepcopy(original)


class _Side:
    """A model, and inputs of its own."""

    def __init__(self, model: torch.nn.Module, inputs: Any, keywords: dict[str, Any]) -> None:
        self.model, self.arguments = model, _copied((inputs, keywords))
        given = _tensors("input", dict(enumerate(self.arguments[0])) | self.arguments[1])
        self.leaves = {name: x for name, x in given.items() if x.requires_grad}

    def results(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The outputs and gradients by name, for a weighted sum of the outputs."""
        outputs = self.run(
            self.fresh_arguments(), lambda x: torch.arange(x.numel()).view(x.shape).cos().to(x)
        )
        leaves = dict(self.model.named_parameters()) | self.leaves
        learns = any(x.requires_grad for x in outputs.values())
        used = {name: x for name, x in leaves.items() if learns and x.requires_grad and not is_lazy(x)}
        gradients = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in used.items()}
        return {name: x.detach() for name, x in outputs.items()}, gradients

    def fresh_arguments(self) -> Any:
        """For one call, which may assign to a batch or write to its features. It also clears the gradients."""
        for x in (*self.model.parameters(), *self.leaves.values()):
            x.grad = None
        with _Replacing(lambda x: x.clone() if x.requires_grad and x.layout is torch.strided else x):
            return copy.deepcopy(self.arguments)

    def run(self, arguments: Any, weights: Callable[[Tensor], Tensor] = torch.ones_like) -> dict[str, Tensor]:
        """Forward and backward."""
        outputs = _tensors("output", self.model(*arguments[0], **arguments[1]))
        outputs = {name: x.to_dense() for name, x in outputs.items()}
        learning = [x for x in outputs.values() if x.requires_grad]
        if learning:
            torch.autograd.backward(learning, [weights(x) for x in learning])
        return outputs


def _tensors(name: str, tree: Any) -> dict[str, Tensor]:
    """The tensors in nested tuples, lists, dicts, dataclasses and PyG's data objects, by their paths."""
    if isinstance(tree, Tensor):
        return {name: tree}
    if hasattr(type(tree), "stores"):
        tree = tree.to_dict()
    elif dataclasses.is_dataclass(tree):
        tree = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    items = (
        tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, (tuple, list)) else ()
    )
    return {path: x for key, item in items for path, x in _tensors(f"{name}[{key!r}]", item).items()}


def _largest_difference(expected: dict[str, Tensor], actual: dict[str, Tensor]) -> Difference | None:
    found, largest = [], 0.0
    for name, theirs in expected.items():
        ours = actual.get(name)
        if ours is None or ours.shape != theirs.shape:
            found.append((torch.inf, name))
        elif theirs.numel():
            theirs, ours = (x.to_dense().cpu().to(torch.complex128) for x in (theirs, ours))
            agree = (theirs == ours) | (theirs.isnan() & ours.isnan())
            errors = (theirs - ours).abs().masked_fill(agree, 0).nan_to_num(torch.inf, torch.inf)
            found.append((float(errors.max()), name))
            largest = max(largest, float(theirs.abs().nan_to_num(0, 0).max()))
    if not found:
        return None
    absolute, where = max(found)
    return Difference(absolute, absolute / largest if largest else absolute, where)


def _timed(sides: list[_Side], devices: list[torch.device]) -> list[float]:
    """Each side's median seconds, in turns. The first call, which may compile, does not count."""
    times: list[list[float]] = [[] for _ in sides]
    while len(times[0]) <= _ROUNDS or max(sum(own[1:]) for own in times) < _SECONDS:
        for side, own in zip(sides, times, strict=True):
            arguments = side.fresh_arguments()
            start = time.perf_counter()
            side.run(arguments)
            for device in devices:
                torch.cuda.synchronize(device)
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in times]


def _profiled(side: _Side, on_gpu: bool) -> tuple[float, dict[str, float]]:
    """The most bytes that torch's allocator adds in one call, and the shares of its longest operators."""
    arguments = side.fresh_arguments()
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    with (
        warnings.catch_warnings(action="ignore"),
        profile(activities=activities, profile_memory=True) as recorded,
        torch.profiler.record_function("Python"),
    ):
        side.run(arguments)
    changes = memory_changes(recorded, on_gpu)
    peak = torch.nan if changes is None else max(accumulate(changes, initial=0))
    spent: Counter[str] = Counter()
    for event in recorded.key_averages():
        name = "autograd" if event.key.startswith("autograd::") else event.key.removeprefix("aten::")
        spent[name] += event.self_device_time_total if on_gpu else event.self_cpu_time_total
    total = sum(spent.values()) or 1
    return peak, {name: own / total for name, own in spent.most_common(_OPERATORS_SHOWN)}
