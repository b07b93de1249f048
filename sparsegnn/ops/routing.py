"""One kernel, one derivative, and the choice of how torch gets to see them.

- Under `torch.func` or forward AD, torch differentiates the plain-torch kernel itself.
- ONNX export and `torch.jit.trace` record the plain-torch kernel, since their programs run without Python.
- While another program is being traced, the call is a `torch.library` operator that finds its structure when run.
- Otherwise it is an `autograd.Function`, the cheapest route, or a bare call when nothing needs a gradient.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsegnn.kernels import backend_named, chosen
from sparsegnn.kernels.reference import DIFFERENTIABLE
from sparsegnn.pattern import AnyStructure, Traced, resolve, tracing, transformed
from sparsegnn.pattern.modes import ON_HOST, is_batched_gradient, portable, unwrapped

_HANDLE = "Tensor row, Tensor col, SymInt rows, SymInt cols, str steps, SymInt kept, str backend"
_HANDLE_SIZE = 7
_LIBRARY = torch.library.Library("sparsegnn", "FRAGMENT")
# One for each kind of device: `custom_op` has taken the key that stands for them all.
_AUTOGRAD_KEYS = [f"Autograd{kind}" for kind in ("CPU", "CUDA", "MPS", "XPU", "HPU", "XLA", "PrivateUse1")]


class Operator:
    """A method of `kernels.Backend`, called as `operator(structure, *arguments)` with every argument given.

    `fake(structure, *arguments)` returns empty results. `keep(needs, result, *arguments)` returns what
    `backward(structure, needs, grad, *kept)` uses to return one gradient per argument; `needs` flags the
    arguments that want one. Only the first result has a gradient. `backward` calls operators in turn, which
    gives higher derivatives.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        fake: Callable[..., Any],
        keep: Callable[..., tuple[Any, ...]] | None = None,
        backward: Callable[..., tuple[Any, ...]] | None = None,
    ) -> None:
        self.name = name
        self.keep = keep
        self.backward = backward
        self.function = type(f"sparsegnn_{name}", (_Function,), {})

        def run(
            row: Tensor, col: Tensor, rows: int, cols: int, steps: str, kept: int, backend: str, *args: Any
        ) -> Any:
            kernel = getattr(backend_named(backend, row.device), name)
            return kernel(resolve(row, col, rows, cols, steps), *args)

        op = torch.library.custom_op(
            f"sparsegnn::{name}",
            run,
            mutates_args=(),
            tags=ON_HOST,
            schema=f"({_HANDLE}, {schema}",
        )
        op.register_fake(lambda *args: fake(Traced(*args[:6]), *args[_HANDLE_SIZE:]))
        if backward is not None:
            op.register_autograd(self._library_backward, setup_context=self._library_setup)
        self.library_op = getattr(torch.ops.sparsegnn, name).default

        def autograd(recorded: Any, keys: Any, *args: Any) -> Any:
            """An exported program calls the operator itself, whose own `jvp` would be zero."""
            if portable():
                return getattr(DIFFERENTIABLE, name)(Traced(*args[:6]).spelled_out(), *args[_HANDLE_SIZE:])
            if transformed():
                structure = (
                    Traced(*args[:6])
                    if tracing()
                    else resolve(unwrapped(args[0]), unwrapped(args[1]), *args[2:5])
                )
                return getattr(DIFFERENTIABLE, name)(structure, *args[_HANDLE_SIZE:])
            return recorded.call_boxed(keys, *args)

        for key in _AUTOGRAD_KEYS:
            _LIBRARY.impl(
                name, partial(autograd, torch.library.get_kernel(self.library_op, key)), key, with_keyset=True
            )

    def __call__(self, structure: AnyStructure, *args: Any) -> Any:
        backend = chosen.name
        if transformed() or backend == DIFFERENTIABLE.name:
            return getattr(DIFFERENTIABLE, self.name)(structure, *args)
        if isinstance(structure, Traced):
            if portable():
                return getattr(DIFFERENTIABLE, self.name)(structure, *args)
            return self.library_op(*structure.fields, backend, *args)
        if torch.is_grad_enabled():
            for arg in args:
                if isinstance(arg, Tensor) and arg.requires_grad:
                    return self.function.apply(self, structure, *args)  # type: ignore[attr-defined]
        return getattr(backend_named(backend, structure.row.device), self.name)(structure, *args)

    def save(self, ctx: Any, needs: Sequence[bool], result: Any, args: Sequence[Any], *extra: Tensor) -> None:
        assert self.keep is not None
        if isinstance(result, tuple):
            ctx.mark_non_differentiable(*result[1:])
        kept = (*extra, *self.keep(needs, result, *args))
        ctx.save_for_backward(*[item if isinstance(item, Tensor) else None for item in kept])
        ctx.plain = [None if isinstance(item, Tensor) else item for item in kept]

    def differentiate(
        self, backend: str, structure: AnyStructure, needs: Sequence[bool], grad: Tensor, kept: list[Any]
    ) -> tuple[Any, ...]:
        assert self.backward is not None
        previous, chosen.name = chosen.name, DIFFERENTIABLE.name if is_batched_gradient(grad) else backend
        try:
            return self.backward(structure, needs, grad, *kept)
        finally:
            chosen.name = previous

    def _library_setup(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.handle = inputs[2:_HANDLE_SIZE]
        self.save(ctx, _needs(inputs), output, inputs[_HANDLE_SIZE:], *inputs[:2])

    def _library_backward(self, ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Any, ...]:
        row, col, *kept = _kept(ctx)
        *fields, backend = ctx.handle
        needs = ctx.needs_input_grad[_HANDLE_SIZE:]
        grads = self.differentiate(backend, Traced(row, col, *fields), needs, grad, kept)
        return (None,) * _HANDLE_SIZE + grads


def _needs(inputs: tuple[Any, ...]) -> list[bool]:
    return [isinstance(arg, Tensor) and arg.requires_grad for arg in inputs[_HANDLE_SIZE:]]


def _kept(ctx: Any) -> list[Any]:
    return [
        plain if saved is None else saved for saved, plain in zip(ctx.saved_tensors, ctx.plain, strict=True)
    ]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Operator, structure: AnyStructure, *args: Any) -> Any:
        result = getattr(backend_named(chosen.name, structure.row.device), operator.name)(structure, *args)
        ctx.call = operator, structure, chosen.name
        ctx.set_materialize_grads(False)
        operator.save(ctx, ctx.needs_input_grad[2:], result, args)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Any, ...]:
        if grad is None or grad._is_zerotensor():  # the latter has no memory
            return (None,) * len(ctx.needs_input_grad)
        operator, structure, backend = ctx.call
        return (
            None,
            None,
            *operator.differentiate(backend, structure, ctx.needs_input_grad[2:], grad, _kept(ctx)),
        )


def regraphed(
    compute: Callable[..., Tensor], inputs: Sequence[Tensor | None], needs: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """Differentiable gradients of `compute(*inputs)`, for a fused backward that has no derivative."""
    # Aliases keep two arguments apart when the caller passed one tensor for both.
    aliases = [x.view_as(x) if need and x is not None else x for x, need in zip(inputs, needs, strict=True)]
    wanted = [x for x, need in zip(aliases, needs, strict=True) if need and x is not None]
    grads = iter(torch.autograd.grad(compute(*aliases), wanted, grad, create_graph=True))
    return [next(grads) if need else None for need in needs]
