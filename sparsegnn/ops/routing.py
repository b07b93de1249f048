"""One kernel, one derivative, and the choice of how torch gets to see them.

- Under `torch.func` or forward AD, torch differentiates the plain-torch kernel itself.
- ONNX export and `torch.jit.trace` record the plain-torch kernel, since their programs run without Python.
- While another program is being traced, the call is a `torch.library` operator that finds its structure when run.
- Otherwise it is an `autograd.Function`, the cheapest route, or a bare call when nothing needs a gradient.

`Operator` has all four routes, and `EagerOperator` all but the third. `OpaqueOperator` is for a step with no
gradient, and `differentiable` for one that is no method of a backend.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from sparsegnn.compat import (
    is_batched_gradient,
    is_zero_tensor,
    portable,
    tracing,
    under_functorch,
    unwrapped,
)
from sparsegnn.compat.library import OpaqueOperator, define, dynamic_size
from sparsegnn.kernels import backend_for, backend_named, chosen
from sparsegnn.kernels.reference import DIFFERENTIABLE
from sparsegnn.pattern import AnyStructure, Structure, Traced, resolve

__all__ = [
    "EagerOperator",
    "Maybe",
    "Needs",
    "OpaqueOperator",
    "Operator",
    "differentiable",
    "dynamic_size",
    "needs_plain_torch",
    "on_cpu_kernels",
    "regraphed",
]

Maybe = Tensor | None
Needs = Sequence[bool]  # for each argument, whether it wants a gradient

# A library operator's first arguments: the fields of a `Traced`, then the backend's name.
_HANDLE = "Tensor row, Tensor col, SymInt rows, SymInt cols, str steps, SymInt kept, str backend"
_FIELDS = 6
_HANDLE_SIZE = _FIELDS + 1


def differentiable(
    name: str, forward: Callable[..., Any], backward: Callable[..., Any]
) -> Callable[..., Any]:
    """The function `forward(ctx, *arguments)`, with the derivative `backward(ctx, *grads)`, for eager calls.

    `ctx` is that of `torch.autograd.Function`. This defines a class, so call it once and keep the result. The caller
    takes torch's own operators while tracing and under `torch.func`; `backward` asks `needs_plain_torch`.
    """
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"sparsegnn_{name}", (torch.autograd.Function,), methods)  # noqa: TID251
    return function.apply


def on_cpu_kernels(structure: AnyStructure) -> TypeGuard[Structure]:
    """Whether this call may give raw memory to the `HostBackend`."""
    return (
        isinstance(structure, Structure)
        and not under_functorch()
        and backend_for(structure.row.device).name == "cpu"
    )


def needs_plain_torch(grad: Tensor) -> bool:
    """Whether a transform is watching this backward pass, so that no kernel may read `grad`."""
    return under_functorch() or is_batched_gradient(grad)


class Operator:
    """A method of `kernels.Backend`, called as `operator.apply(structure, *arguments)` with every argument given.

    `fake(structure, *arguments)` returns empty results. `keep(needs, result, *arguments)` returns what
    `backward(structure, needs, grad, *kept)` uses to return one gradient per argument; `needs` flags the
    arguments that want one, and by default all arguments are kept. Only the first result has a gradient.
    `backward` calls operators in turn, which gives higher derivatives.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        fake: Callable[..., Any],
        keep: Callable[..., tuple[Any, ...]] = lambda needs, result, *args: args,
        backward: Callable[..., tuple[Any, ...]] | None = None,
    ) -> None:
        self.name = name
        self.keep = keep
        self.backward = backward
        self.function = differentiable(name, self._eager_forward, self._eager_backward)
        self.library_op = define(
            name,
            f"({_HANDLE}, {schema}",
            run=self._library_run,
            fake=lambda *args: fake(Traced(*args[:_FIELDS]), *args[_HANDLE_SIZE:]),
            plain=self._library_plain,
            transformable=self._library_transformable,
            setup_context=self._library_setup,
            backward=None if backward is None else self._library_backward,
        )

    def apply(self, structure: AnyStructure, *args: Any) -> Any:
        """Call the kernel by the route that suits the current mode."""
        backend = chosen.name
        if under_functorch() or backend == DIFFERENTIABLE.name:
            return getattr(DIFFERENTIABLE, self.name)(structure, *args)
        if isinstance(structure, Traced):
            if portable():
                return getattr(DIFFERENTIABLE, self.name)(structure, *args)
            return self.library_op(*structure.fields, backend, *args)
        if torch.is_grad_enabled():
            for arg in args:
                if arg is not None and getattr(arg, "requires_grad", False):
                    return self.function(structure, *args)
        return getattr(backend_named(backend, structure.row.device), self.name)(structure, *args)

    def differentiate(
        self, backend: str, structure: AnyStructure, needs: Needs, grad: Tensor, kept: Sequence[Any]
    ) -> tuple[Any, ...]:
        """`backward` on the backend of that name, or in plain torch if `grad` stands for many."""
        assert self.backward is not None
        previous = chosen.name
        chosen.name = DIFFERENTIABLE.name if is_batched_gradient(grad) else backend
        try:
            return self.backward(structure, needs, grad, *kept)
        finally:
            chosen.name = previous

    def _eager_forward(self, ctx: Any, structure: Structure, *args: Any) -> Any:
        result = getattr(backend_named(chosen.name, structure.row.device), self.name)(structure, *args)
        ctx.call = structure, chosen.name
        ctx.set_materialize_grads(False)
        if isinstance(result, tuple):
            ctx.mark_non_differentiable(*result[1:])
        _save(ctx, self.keep(ctx.needs_input_grad[1:], result, *args))
        return result

    def _eager_backward(self, ctx: Any, grad: Maybe, *_: None) -> tuple[Any, ...]:
        if grad is None or is_zero_tensor(grad):
            return (None,) * len(ctx.needs_input_grad)
        structure, backend = ctx.call
        return None, *self.differentiate(backend, structure, ctx.needs_input_grad[1:], grad, _saved(ctx))

    def _library_run(
        self, row: Tensor, col: Tensor, rows: int, cols: int, steps: str, kept: int, backend: str, *args: Any
    ) -> Any:
        kernel = getattr(backend_named(backend, row.device), self.name)
        return kernel(resolve(row, col, rows, cols, steps), *args)

    def _library_plain(self, *args: Any) -> Any:
        return getattr(DIFFERENTIABLE, self.name)(Traced(*args[:_FIELDS]).spelled_out(), *args[_HANDLE_SIZE:])

    def _library_transformable(
        self, row: Tensor, col: Tensor, rows: int, cols: int, steps: str, kept: int, backend: str, *args: Any
    ) -> Any:
        kernel = getattr(DIFFERENTIABLE, self.name)
        if tracing():
            return kernel(Traced(row, col, rows, cols, steps, kept), *args)
        return kernel(resolve(unwrapped(row), unwrapped(col), rows, cols, steps), *args)

    def _library_setup(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        row, col, *ctx.handle = inputs[:_HANDLE_SIZE]
        args = inputs[_HANDLE_SIZE:]
        needs = [isinstance(arg, Tensor) and arg.requires_grad for arg in args]
        if isinstance(output, tuple):
            ctx.mark_non_differentiable(*output[1:])
        _save(ctx, (row, col, *self.keep(needs, output, *args)))

    def _library_backward(self, ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Any, ...]:
        row, col, *kept = _saved(ctx)
        *fields, backend = ctx.handle
        needs = ctx.needs_input_grad[_HANDLE_SIZE:]
        grads = self.differentiate(backend, Traced(row, col, *fields), needs, grad, kept)
        return (None,) * _HANDLE_SIZE + grads


class EagerOperator:
    """A method of `kernels.Backend` that takes any arguments, and returns a tuple whose results all have gradients.

    `keep(needs, results, *arguments)` returns what `backward(structure, needs, grads, *kept)` uses to return one
    gradient per argument. `grads` has None for each result that got no gradient. Each tensor is an argument of its
    own: autograd does not look inside a list. With no library operator, a traced program records the plain-torch
    kernel.
    """

    def __init__(
        self, name: str, keep: Callable[..., Sequence[Any]], backward: Callable[..., Sequence[Maybe]]
    ) -> None:
        self.name = name
        self.keep = keep
        self.backward = backward
        self.function = differentiable(name, self._eager_forward, self._eager_backward)

    def apply(self, structure: AnyStructure, *args: Any) -> tuple[Any, ...]:
        """Call the kernel by the route that suits the current mode."""
        backend = chosen.name
        if under_functorch() or backend == DIFFERENTIABLE.name or isinstance(structure, Traced):
            return tuple(getattr(DIFFERENTIABLE, self.name)(structure, *args))
        if torch.is_grad_enabled():
            for arg in args:
                if arg is not None and getattr(arg, "requires_grad", False):
                    return self.function(structure, *args)
        return tuple(getattr(backend_named(backend, structure.row.device), self.name)(structure, *args))

    def _eager_forward(self, ctx: Any, structure: Structure, *args: Any) -> tuple[Any, ...]:
        results = tuple(
            getattr(backend_named(chosen.name, structure.row.device), self.name)(structure, *args)
        )
        ctx.call = structure, chosen.name
        ctx.set_materialize_grads(False)
        _save(ctx, self.keep(ctx.needs_input_grad[1:], results, *args))
        return results

    def _eager_backward(self, ctx: Any, *given: Maybe) -> tuple[Maybe, ...]:
        structure, backend = ctx.call
        grads: list[Maybe] = []
        is_any = False
        for grad in given:
            if grad is None or is_zero_tensor(grad):
                grads.append(None)
                continue
            grads.append(grad)
            is_any = True
            if is_batched_gradient(grad):
                backend = DIFFERENTIABLE.name
        if not is_any:
            return (None,) * len(ctx.needs_input_grad)
        previous, chosen.name = chosen.name, backend
        try:
            return None, *self.backward(structure, ctx.needs_input_grad[1:], grads, *_saved(ctx))
        finally:
            chosen.name = previous


def _save(ctx: Any, kept: Sequence[Any]) -> None:
    tensors, plain = [], []
    for item in kept:
        is_tensor = item is not None and isinstance(item, Tensor)
        tensors.append(item if is_tensor else None)
        plain.append(None if is_tensor else item)
    ctx.save_for_backward(*tensors)
    ctx.plain = plain


def _saved(ctx: Any) -> list[Any]:
    kept = ctx.plain.copy()
    for place, saved in enumerate(ctx.saved_tensors):
        if saved is not None:
            kept[place] = saved
    return kept


def regraphed(
    compute: Callable[..., Tensor], inputs: Sequence[Tensor | None], needs: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """Differentiable gradients of `compute(*inputs)`, for a fused backward that has no derivative."""
    # Aliases keep two arguments apart when the caller passed one tensor for both.
    aliases = [x.view_as(x) if need and x is not None else x for x, need in zip(inputs, needs, strict=True)]
    wanted = [x for x, need in zip(aliases, needs, strict=True) if need and x is not None]
    grads = iter(torch.autograd.grad(compute(*aliases), wanted, grad, create_graph=True))
    return [next(grads) if need else None for need in needs]
