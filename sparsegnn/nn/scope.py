"""The mode in which a model's own code runs: it hands a few of torch's calls to our kernels, and lets the rest pass.

Whether a call opens a scope depends on its arguments alone, and a scope leaves alone what runs under a `checkpoint`
that began inside it. So a recomputation takes the same steps, and draws the same masks, as the first run.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparsegnn.compat import inside_compiled_call, subclasses
from sparsegnn.kernels import chosen, has_host_backend
from sparsegnn.nn import pyg
from sparsegnn.nn.steps import STEPS, as_gather
from sparsegnn.ops.checks import PLAIN_TYPES
from sparsegnn.ops.nonzeros import make_dense
from sparsegnn.ops.recorder import Recording, StandIn, Tape, can_record
from sparsegnn.ops.sides import Sides
from sparsegnn.pattern.comparing import open_call

# A scope costs about 2 microseconds for each call of torch, which smaller inputs do not repay.
_LEAST_ROWS = 1024
_LEAST_NUMBERS = 1 << 15
# Gathers are recorded if they read many rows, as a link decoder's do, and repeat them.
_LEAST_GATHERED = 1 << 17
_MOST_ITEMS = 16  # of a list, that are looked at
_CPU = torch.device("cpu")


def _recomputation_state() -> tuple[Any, bool]:
    return subclasses.saved_tensor_hooks(), subclasses.in_function()


class Scope(TorchFunctionMode):
    """A `with` block. When it ends, every tensor that it has made is a plain one."""

    def __init__(self, torch_masks: bool) -> None:
        super().__init__()
        self.torch_masks = torch_masks
        self.steps: Counter[str] = Counter()  # that ran on our kernels
        self.unwritten: list[ref[Tensor]] = []
        self._state = _recomputation_state()
        self._recording: Recording | None = None

    @property
    def is_current(self) -> bool:
        """Whether no `checkpoint` or autograd function has begun since the scope did."""
        return self._state == _recomputation_state()

    def __exit__(self, kind: Any, *details: Any) -> None:
        super().__exit__(kind, *details)
        self.end_recording()
        if self.unwritten:
            make_dense([weak() for weak in self.unwritten])

    def end_recording(self) -> None:
        """Compute the formulas that are still waiting."""
        recording, self._recording = self._recording, None
        if recording is not None:
            recording.tape.finish()
            self.steps["fused gathers"] += len(recording.tape.sides.indices) > 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if inside_compiled_call():
            return func(*args, **(kwargs or {}))
        step = STEPS.get(func)
        if step is None and self._recording is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        recording = self._recording
        if recording is not None:
            if StandIn in types:
                # One gather has nothing to fuse with.
                if func in subclasses.METADATA or len(recording.tape.sides.indices) > 1:
                    return recording.__torch_function__(func, types, args, kwargs)
                self.end_recording()
            elif recording.tape.is_idle():
                self.end_recording()
            else:
                recording.before_call(func, args, kwargs)
        if step is not None and self.is_current and can_record(_CPU):
            gather = as_gather(func, args, kwargs)
            if gather is not None and (recording := self._recording_for(*gather)) is not None:
                out = recording.__torch_function__(func, types, args, kwargs)
                recording.tape.sides.before_write(gather[1])  # a sampler may refill its buffer through NumPy
                return out
            with subclasses.ignoring_modes():
                out = step(self, args, kwargs)
            if out is not None:
                return out
        return func(*args, **kwargs)

    def _recording_for(self, x: Tensor, index: Tensor) -> Recording | None:
        edges = len(index)
        if x.dim() < 2 or not x.is_floating_point():
            return None
        joins = self._recording is not None and self._recording.tape.sides.edges == edges
        if not (
            joins or (_LEAST_ROWS < len(x) <= edges and edges * (x.numel() // len(x)) >= _LEAST_GATHERED)
        ):
            return None
        lowest, highest = map(int, index.aminmax())
        if lowest < 0 or highest >= len(
            x
        ):  # torch counts from the end, or raises where the caller expects it
            return None
        if not joins:
            self.end_recording()
            tape = Tape(Sides(edges, _CPU), copies=True, escaped=lambda: None, torch_masks=self.torch_masks)
            self._recording = Recording(tape)
        return self._recording


def suspend() -> Scope | None:
    """Leave the innermost mode if it is a scope, for code that needs none. Pass the result to `resume`."""
    if inside_compiled_call() or type(scope := subclasses.innermost_mode()) is not Scope:
        return None
    scope.end_recording()
    return subclasses.pop_mode()


def resume(scope: Scope | None) -> None:
    """Undo `suspend`."""
    if scope is not None:
        subclasses.push_mode(scope)


def note_steps(module: torch.nn.Module, method: str, steps: dict[str, int]) -> None:
    """Tell `report` how often each step ran on our kernels in the last call of `method`."""
    state = module.__dict__
    state["_last_steps"] = {**state.get("_last_steps", {}), method: steps}


def _has_large(items: Iterable[Any], depth: int = 3) -> bool:
    """Whether one of them is, or holds, a tensor on the CPU on which a scope may gain."""
    for x in items:
        if type(x) in PLAIN_TYPES:
            if (numbers := x.numel()) >= _LEAST_ROWS and x.is_cpu and not x.is_nested:
                least = _LEAST_NUMBERS if x.is_floating_point() else 4 * _LEAST_ROWS
                if numbers >= least or x.shape[0] >= _LEAST_ROWS:
                    return True
        elif depth and x is not None and _has_large(_contents(x), depth - 1):
            return True
    return False


def _contents(x: Any) -> Iterable[Any]:
    if isinstance(x, (tuple, list)):
        return x[:_MOST_ITEMS]
    return x.values() if isinstance(x, dict) else pyg.attributes_of(x)


def _may_open_scope() -> bool:
    outer = subclasses.innermost_mode()
    if type(outer) is Scope and outer.is_current:
        return False
    return can_record(_CPU) and chosen.name in ("", "cpu") and has_host_backend()


def in_scope(cls: type, name: str) -> Callable[..., Any]:
    """The method `name` of `cls`, run in a `Scope` if an argument is large enough to gain.

    The outermost of these calls is also the one within which a graph on a device is waited for once.
    """
    owner: Any = next(base for base in cls.__mro__ if name in vars(base))
    own = vars(cls).get(name)  # else it is looked up on each call, since a class may be patched

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        original = own or getattr(owner, name)
        if inside_compiled_call():
            return original(self, *args, **kwargs)
        is_outermost = open_call.graphs is None
        try:
            if is_outermost:
                open_call.graphs = {}
            # A `forward` without arguments reads its graph from elsewhere.
            is_large = _has_large((*args, *kwargs.values())) if args or kwargs else name == "forward"
            if not (is_large and _may_open_scope()):
                return original(self, *args, **kwargs)
            with Scope(self.__dict__.get("_torch_masks", False)) as scope:
                out = original(self, *args, **kwargs)
        finally:
            if is_outermost:
                open_call.graphs = None
        note_steps(self, "forward" if name == "__call__" else name, dict(+scope.steps))
        return out

    # Dynamo limits the recompilations of a code object, so each class needs its own.
    method.__code__ = method.__code__.replace(co_qualname=f"{cls.__name__}.{name}")
    functools.update_wrapper(method, getattr(cls, name))
    method.opens_scope = True  # type: ignore[attr-defined]
    return method
