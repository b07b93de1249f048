"""The stand-ins of one recording: making them, and turning them into real tensors."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor

from sparsegnn.compat import subclasses, under_functorch, without_autocast
from sparsegnn.formula import EDGE, Expr
from sparsegnn.formula import expression as e
from sparsegnn.ops.checks import FLOATS, PLAIN_TYPES
from sparsegnn.ops.generated import Run
from sparsegnn.ops.recorder.links import Link, attach, unwrapped
from sparsegnn.ops.recorder.operands import Operands
from sparsegnn.ops.recorder.stand_in import StandIn, Value
from sparsegnn.ops.sides import Sides


class Context(NamedTuple):
    """The state of autograd and autocast. A formula is computed in the one in which it was recorded."""

    grad: bool
    in_function: bool  # inside the forward of an autograd function, or in inference mode
    autocast: torch.dtype | None
    saved_tensor_hooks: Any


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
        self.context = Context(*subclasses.autograd_state(self.device_type))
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
        shape = list(value.expr.shape)
        shape[-1 - value.behind] = self.sides.size(value.side)
        return tuple(shape)

    # Making stand-ins

    def stand_in(self, value: Value) -> StandIn:
        """A new stand-in. Autograd can reach the operands through it, for code that cannot be recorded."""
        new = StandIn.make(self, self.shape_of(value), value.dtype)
        self._define(new, value)
        self._stand_ins.append(ref(new))
        return new

    def _define(self, stand_in: StandIn, value: Value) -> None:
        """Give a stand-in without a history its formula, and its node if it needs one."""
        if not torch.is_grad_enabled():
            stand_in.value = (
                value._replace(expr=e.apply("detach", value.expr)) if self.context.grad else value
            )
            return
        stand_in.value = value
        if value.dtype is not torch.bool and (slots := _learning_slots(value.expr, self.operands.learning)):
            link = Link(self.sides, self.operands, value, slots)
            self._links.append(ref(link))
            attach(stand_in, link)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> StandIn:
        """Zeros that take no memory until something other than a scatter needs them."""
        new = StandIn.make(self, shape, dtype)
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
        if target.value is None and target.tape is self:  # zeros, which have no history to part from
            self._define(target, value)
        elif subclasses.swap(target, self.stand_in(value)):
            self._stand_ins.pop()
        else:
            return False
        others = [weak for weak in self._stand_ins if (x := weak()) is not None and x is not target]
        self._stand_ins = [*others, ref(target)]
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
            if stand_in.value is not None:  # zeros are on no gradient's path
                escaped = self._escaped()
                known = None if escaped is None else set(map(id, escaped))
                for x, value in self._live():
                    if x.requires_grad and (value.side == EDGE if known is None else id(x) in known):
                        self._realize(x, "")
            self._realize(stand_in, cause)

    def finish(self) -> None:
        """Turn every stand-in that is still alive into a real tensor, in the order of their making."""
        with self._in_own_context():
            self._stand_ins = [weak for weak in self._stand_ins if type(weak()) is StandIn]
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
        return _reductions(*others)

    def _compute(self, stand_in: StandIn, cause: str, waiting: tuple[Expr, ...]) -> Tensor:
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
        if waiting:
            inputs = tuple(
                [
                    e.reshape(self.operands.read(x, node.data[1]), node.shape)
                    for node, x in zip(waiting, reduced, strict=True)
                ]
            )
            for other, its in self._live():
                other.value = its._replace(expr=_substituted(its.expr, waiting, inputs))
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
                other.value = its._replace(expr=_substituted(its.expr, (value.expr,), (read,)))

    def _live(self) -> list[tuple[StandIn, Value]]:
        return [
            (x, x.value) for weak in self._stand_ins if type(x := weak()) is StandIn and x.value is not None
        ]

    def _in_own_context(self) -> AbstractContextManager[None]:
        """A block outside all function modes and autocast, with autograd as it was when the tape began."""
        then, now = self.context, subclasses.autograd_state(self.device_type)
        if now == then and then.autocast is None and not (then.grad and then.in_function):
            return subclasses.ignoring_modes()
        return self._switched_from(Context(*now))

    @contextmanager
    def _switched_from(self, now: Context) -> Iterator[None]:
        then = self.context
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


@lru_cache(maxsize=4096)
def _reductions(*exprs: Expr) -> tuple[Expr, ...]:
    return tuple(node for node in _outside_reductions(*exprs) if node.op == "reduce")


@lru_cache(maxsize=4096)
def _substituted(expr: Expr, old: tuple[Expr, ...], new: tuple[Expr, ...]) -> Expr:
    return e.substitute([expr], dict(zip(old, new, strict=True)))[0]


@lru_cache(maxsize=4096)
def _learning_slots(expr: Expr, learning: int) -> tuple[int, ...]:
    """Those that the gradient of `expr` reaches, of the slots whose bit is set in `learning`."""
    reached = e.nodes([expr], stop=lambda node: node.op in ("detach", "largest", "lt", "le", "eq", "ne"))
    return tuple(node.data[0] for node in reached if node.op == "input" and learning >> node.data[0] & 1)
