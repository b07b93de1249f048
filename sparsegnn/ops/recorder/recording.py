"""The mode that sees every torch call, and applies its rule or else makes its stand-ins real."""

import threading
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparsegnn.compat import CAN_RECORD, inside_compiled_call, subclasses, tracing, under_functorch
from sparsegnn.formula import EDGE
from sparsegnn.formula import expression as e
from sparsegnn.ops.nonzeros import Unwritten, make_dense
from sparsegnn.ops.recorder.rules import RULES, Rule, Unknown, hollow, require
from sparsegnn.ops.recorder.stand_in import StandIn, Value, make_real, stand_ins_among
from sparsegnn.ops.recorder.tape import Tape

_OPERATORS = (
    "add",
    "sub",
    "mul",
    "truediv",
    "div",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
_WRITING_OPERATORS = frozenset(["__setitem__", "__set__", *(f"__i{name}__" for name in _OPERATORS)])
_NORMS = ("batch_norm", "instance_norm")


class _Active(threading.local):
    is_on = False


_active = _Active()


def can_record(device: torch.device) -> bool:
    """Whether calls run eagerly on real memory, and outside any other recording."""
    return CAN_RECORD and not (tracing() or under_functorch() or device.type == "meta" or _active.is_on)


class Recording(TorchFunctionMode):
    """A `with` block that records on `tape`. When it ends, every stand-in that is still alive becomes real."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __enter__(self) -> Tape:
        _active.is_on = True
        super().__enter__()
        return self.tape

    def __exit__(self, kind: Any, *details: Any) -> None:
        _active.is_on = False
        super().__exit__(kind, *details)
        if kind is None:
            self.tape.finish()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if inside_compiled_call():  # of a module that the recorded code calls
            return func(*args, **(kwargs or {}))
        has_stand_ins = StandIn in types
        if func in subclasses.METADATA:  # most calls
            if not has_stand_ins:
                return func(*args, **kwargs) if kwargs else func(*args)
            with subclasses.ignoring_overrides():
                return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        if Unwritten in types:
            make_dense(args, kwargs)
        rule = RULES.get(func)
        if rule is not None and (has_stand_ins or rule.starts):
            try:
                return self._follow(rule, func, args, kwargs)
            except (Unknown, TypeError, ValueError, LookupError, AttributeError):
                pass  # if the call is wrong, torch says why
        if has_stand_ins:
            for stand_in in stand_ins_among(args, kwargs):
                make_real(stand_in, _label(func))
        self.before_call(func, args, kwargs)
        return func(*args, **kwargs)

    def before_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Keep what formulas read of the real tensors that this call writes to."""
        name = getattr(func, "__name__", "")
        if kwargs or name in _NORMS or _writes_first_argument(name):
            for written in _written(name, args, kwargs):
                self.tape.before_write(written)

    def _follow(self, rule: Rule, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tape, target = self.tape, args[0]
        record, in_place, is_view, on_nodes, _, autocasts = rule
        now, then = subclasses.autograd_state(tape.device_type), tape.context
        if now != then:  # which only a `no_grad` may bring about
            require(now == (False, *then[1:]))
        in_place = in_place or kwargs.get("inplace", False)
        with subclasses.ignoring_overrides():
            if type(target) is StandIn:
                if not on_nodes:
                    require(target.value is not None and target.value.side == EDGE)
                if in_place:  # it must share its memory with nothing, and must not keep an older history
                    require(target.base is None and not (target.views and target.live_views()))
                    require(torch.is_grad_enabled() or not target.requires_grad)
            result = record(tape, *args, **kwargs)
            if type(result) is list:
                pick = partial(_pick_view, func, args[1:], kwargs)
                return tuple(tape.view_of(target, value, partial(pick, k)) for k, value in enumerate(result))
            if type(result) is not Value:
                return result
            if is_view:
                others = [hollow(arg) for arg in args[1:]]  # those of `view_as` must not be kept alive
                return tape.view_of(target, result, lambda real: func(real, *others, **kwargs))
            if in_place:
                return self._assign(target, result)
            if autocasts and then.autocast is not None:
                result = result._replace(dtype=self._dtype_under_autocast(func, args, kwargs, result))
            return tape.stand_in(result)

    def _assign(self, target: Tensor, value: Value) -> Tensor:
        tape = self.tape
        dtype = target.dtype
        require(tape.shape_of(value) == target.shape and dtype.is_floating_point)
        if type(target) is StandIn:
            require(tape.assign(target, value if value.dtype is dtype else value._replace(dtype=dtype)))
            return target
        require(value.side != EDGE)  # so this is a scatter into the caller's tensor
        new = tape.stand_in(value)
        tape.before_write(target)
        make_real(new, "a scatter")
        return target.copy_(new)

    def _dtype_under_autocast(self, func: Any, args: Any, kwargs: Any, result: Value) -> torch.dtype:
        """Each device has its own list of what autocast widens, so the call is tried on one row."""

        def one_row(x: Tensor) -> Tensor:
            if type(x) is StandIn and x.value is not None:
                return torch.ones(x.value.expr.shape, dtype=x.dtype, device=x.device)
            axis = x.dim() - 1 - result.behind
            has_rows = axis >= 0 and x.shape[axis] == self.tape.sides.size(result.side)
            return x.new_ones(e.resized(tuple(x.shape), axis, 1)) if has_rows else x.detach()

        args, kwargs = subclasses.map_only(Tensor, one_row, (args, kwargs))
        return func(*args, **kwargs).dtype


def _pick_view(func: Any, args: Any, kwargs: Any, place: int, real: Tensor) -> Tensor:
    return func(real, *args, **kwargs)[place]


def _label(func: Any) -> str:
    name = getattr(func, "__name__", str(func))
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name


@lru_cache(maxsize=1024)
def _writes_first_argument(name: str) -> bool:
    return (name.endswith("_") and not name.endswith("__")) or name in _WRITING_OPERATORS


def _written(name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a call changes."""
    if kwargs.get("out") is not None:
        return subclasses.leaves(kwargs["out"])
    if _writes_first_argument(name) or kwargs.get("inplace"):
        return subclasses.leaves(args[:1] or list(kwargs.values())[:1])
    if name in _NORMS:  # their running statistics
        return [*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")]
    return list(args[:2]) if kwargs.get("max_norm") is not None else []  # an embedding's table
