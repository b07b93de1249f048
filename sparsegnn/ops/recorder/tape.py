"""The stand-ins of one recording: making them, and turning them into real tensors."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor

from sparsegnn.compat import autocast_dtype, subclasses, under_functorch, without_autocast
from sparsegnn.formula import EDGE, Expr
from sparsegnn.formula import expression as e
from sparsegnn.ops.checks import FLOATS
from sparsegnn.ops.generated import Run
from sparsegnn.ops.recorder.links import Link, linked, unwrapped
from sparsegnn.ops.recorder.operands import PLAIN_TYPES, Operands
from sparsegnn.ops.recorder.stand_in import StandIn, Value
from sparsegnn.ops.sides import Sides


class Context(NamedTuple):
    """The state of autograd and autocast. A formula is computed in the one in which it was recorded."""

    grad: bool
    in_function: bool  # inside the forward of an autograd function, or in inference mode
    autocast: torch.dtype | None
    saved_tensor_hooks: Any

    @staticmethod
    def now(device: str) -> "Context":
        """This thread's."""
        return Context(
            torch.is_grad_enabled(),
            subclasses.in_function(),
            autocast_dtype(device),
            subclasses.saved_tensor_hooks(),
        )


class Tape:
    """Everything that has been recorded over one set of edges.

    Args:
        sides: The edges, and any index vectors that are known beforehand.
        copies: Whether backward must not read the caller's node tensors, as it would not after real gathers.
        escaped: Returns the objects that will outlive the recording, or None if any may. Stand-ins among them
            become real before others do, so that gradients flow through them.
        torch_masks: Whether dropout is left to torch.
    """

    def __init__(
        self,
        sides: Sides,
        copies: bool = False,
        escaped: Callable[[], Iterable[object] | None] = tuple,
        torch_masks: bool = False,
    ) -> None:
        self.torch_masks = torch_masks
        self.sides, self.device, self.operands = sides, sides.device, Operands(sides.device)
        self.device_type = sides.device.type
        self.context = Context.now(self.device_type)
        self.causes: list[tuple[str, e.Shape]] = []  # for each real row per edge: what needed it, its shape
        self.methods: list[str] = []  # how the formulas ran
        self._copies, self._escaped = copies, escaped
        self._stand_ins: list[ref[StandIn]] = []
        self._links: list[ref[Link]] = []

    def accepts(self, x: Any) -> bool:
        """Whether x is a real floating tensor that a kernel can read."""
        return (
            type(x) in PLAIN_TYPES
            and x.dtype in FLOATS
            and x.layout is torch.strided
            and x.device == self.device
            and x.numel() > 0
        )

    def is_idle(self) -> bool:
        """Whether no stand-in is alive."""
        return not any(type(weak()) is StandIn for weak in self._stand_ins)

    def shape_of(self, value: Value) -> tuple[int, ...]:
        """The shape of the tensor that `value` stands for."""
        return e.resized(value.expr.shape, value.axis, self.sides.size(value.side))

    # Making stand-ins

    def stand_in(self, value: Value) -> StandIn:
        """A new stand-in. Autograd can reach the operands through it, for code that cannot be recorded."""
        learning, slots = [], self.operands.slots
        if not torch.is_grad_enabled():
            value = value._replace(expr=e.apply("detach", value.expr)) if self.context.grad else value
        elif value.dtype is not torch.bool:
            learning = [slot for slot in _differentiated_slots(value.expr) if slots[slot].learns]
        new = StandIn.make(self, value, self.shape_of(value), value.dtype)
        if learning:
            link = Link(self.sides, slots.copy(), self.operands.scalars, value, learning)
            self._links.append(ref(link))
            new = linked(new, link)
        self._stand_ins.append(ref(new))
        return new

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> StandIn:
        """Zeros that take no memory until something other than a scatter needs them."""
        new = StandIn.make(self, None, shape, dtype)
        self._stand_ins.append(ref(new))
        return new

    def view_of(self, base: StandIn, value: Value, replay: Callable[[Tensor], Tensor]) -> StandIn:
        """A stand-in that, once real, is `replay` of the real `base`, so that they share memory as they should."""
        new = self.stand_in(value)
        new.base, new.replay = base, replay if torch.is_grad_enabled() else torch.no_grad()(replay)
        base.views = (*base.views, ref(new))
        return new

    def assign(self, target: StandIn, value: Value) -> bool:
        """Let `target`, which shares its memory with nothing, stand for `value` from now on, if it can."""
        if not subclasses.swap(target, self.stand_in(value)):
            return False
        self._stand_ins = [weak for weak in self._stand_ins[:-1] if weak() is not target] + [ref(target)]
        return True

    def before_write(self, x: Any) -> None:
        """Keep what formulas read of the real tensor x, which is about to change."""
        # A `torch.func` transform cannot write to the tensors outside it.
        if type(x) in PLAIN_TYPES and x.layout is torch.strided and not under_functorch():
            with self._in_own_context():
                self.operands.before_write(x)
                self.sides.before_write(x)

    # Becoming real

    def realize(self, stand_in: StandIn, cause: str) -> None:
        """Turn `stand_in`, and all that shares its memory, into real tensors. `cause` is what needs it."""
        with self._in_own_context():
            escaped = self._escaped()
            known = None if escaped is None else {id(x) for x in escaped}
            for x, value in self._live():
                if x.requires_grad and (value.side == EDGE if known is None else id(x) in known):
                    self._realize(x, "")
            self._realize(stand_in, cause)

    def finish(self) -> None:
        """Turn every stand-in that is still alive into a real tensor, in the order of their making."""
        with self._in_own_context():
            for weak in self._stand_ins:
                self._realize(weak(), "")
            for weak_link in self._links:
                if (link := weak_link()) is not None:  # an autograd function has kept a stand-in's node
                    link.protect()

    def numbers_of(self, stand_in: StandIn, cause: str) -> Tensor:
        """Its value, outside autograd, while it stays a stand-in."""
        with torch.no_grad(), without_autocast(self.device_type), subclasses.ignoring_modes():
            return self._compute(stand_in, cause, waiting=()).detach()

    def _realize(self, stand_in: Any, cause: str) -> None:
        if type(stand_in) is not StandIn:
            return
        value, views, base = stand_in.value, stand_in.live_views(), stand_in.base
        if type(base) is StandIn:
            self._realize(base, cause)
            return
        if stand_in.memory is not None:
            real = unwrapped(stand_in)
        elif base is not None:
            real = stand_in.replay(base)
            real = real.view_as(real) if real is base else real
        else:
            real = self._compute(stand_in, cause, self._waiting_reductions(stand_in))
        if not (subclasses.swap(stand_in, real) or subclasses.swap(stand_in, real := real.view_as(real))):
            stand_in.memory = real.detach()  # it goes on as a wrapper, as it does for TorchScript
            return
        real.memory, real.base = stand_in.detach(), None  # `real` is now the old stand-in, which C++ may hold
        for view in views:
            self._realize(view, cause)
        if value is not None and value.dtype in FLOATS and base is None:
            self._read_from_now_on(value, stand_in)

    def _waiting_reductions(self, stand_in: StandIn) -> tuple[Expr, ...]:
        """Those of other scatters, which can share a pass with the scatters in `stand_in`."""
        if stand_in.value is None or stand_in.value.side == EDGE:
            return ()
        others = [
            value.expr for x, value in self._live() if value.side != EDGE and _root_of(x) is not stand_in
        ]
        return _reductions(tuple(others))

    def _compute(self, stand_in: StandIn, cause: str, waiting: Sequence[Expr]) -> Tensor:
        value = stand_in.value
        if value is None:
            return torch.zeros(stand_in.shape, dtype=stand_in.dtype, device=self.device)
        if value.side == EDGE:
            self.causes.append((cause, value.expr.shape))
        run = Run(
            self.sides,
            [operand.tensor for operand in self.operands.slots],
            self.operands.scalars,
            self._copies,
        )
        rows, *reduced = run.results(((value.expr, value.side), *[(node, node.data[1]) for node in waiting]))
        self.methods += run.methods
        inputs = {
            node: e.reshape(self.operands.read(x, node.data[1]), node.shape)
            for node, x in zip(waiting, reduced, strict=True)
        }
        for other, its in self._live() if waiting else ():
            other.value = its._replace(expr=e.substitute([its.expr], inputs)[0])
        return value.laid_out(rows, self.shape_of(value), copy=bool(waiting) or run.is_shared(rows))

    def _read_from_now_on(self, value: Value, real: Tensor) -> None:
        """Let formulas that contain `value` read the real tensor: it is computed once, and gets their gradients."""
        if (
            value.expr.op == "input" and not real.requires_grad
        ):  # a gather is as cheap, and leaves more to rewrite
            return
        for other, its in self._live():
            # A tensor with a row for each edge is of no use outside the reductions of one with a row for each node.
            misfits = value.side == EDGE and its.side != EDGE and value.expr in _outside_reductions(its.expr)
            if value.expr in _nodes(its.expr) and not misfits:
                read = self.operands.read(real, value.side, value.axis)
                other.value = its._replace(expr=e.substitute([its.expr], {value.expr: read})[0])

    def _live(self) -> list[tuple[StandIn, Value]]:
        return [
            (x, x.value) for weak in self._stand_ins if type(x := weak()) is StandIn and x.value is not None
        ]

    @contextmanager
    def _in_own_context(self) -> Iterator[None]:
        then, now = self.context, Context.now(self.device_type)
        with subclasses.ignoring_modes(), ExitStack() as stack:
            if then.grad and torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
            if torch.is_grad_enabled() != then.grad:
                stack.enter_context(torch.set_grad_enabled(then.grad))
            if now.autocast is not None:
                stack.enter_context(torch.autocast(self.device_type, enabled=False))
            if now.saved_tensor_hooks != then.saved_tensor_hooks:  # as inside a `checkpoint` that began later
                hooks = then.saved_tensor_hooks or (Tensor.detach, lambda x: x)
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
            yield


def _root_of(x: StandIn) -> Tensor:
    while type(x) is StandIn and x.base is not None:
        x = x.base
    return x


@lru_cache(maxsize=4096)
def _nodes(expr: Expr) -> frozenset[Expr]:
    return frozenset(e.nodes([expr]))


@lru_cache(maxsize=4096)
def _outside_reductions(*exprs: Expr) -> tuple[Expr, ...]:
    return tuple(e.nodes(exprs, stop=lambda node: node.op == "reduce"))


def _reductions(exprs: tuple[Expr, ...]) -> tuple[Expr, ...]:
    return tuple(node for node in _outside_reductions(*exprs) if node.op == "reduce")


@lru_cache(maxsize=4096)
def _differentiated_slots(expr: Expr) -> tuple[int, ...]:
    reached = e.nodes([expr], stop=lambda node: node.op in ("detach", "largest", "lt", "le", "eq", "ne"))
    return tuple(node.data[0] for node in reached if node.op == "input")
