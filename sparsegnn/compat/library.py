"""Defining the `sparsegnn::` operators that traced programs call. Saved programs hold their names and schemas."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from sparsegnn.compat import private
from sparsegnn.compat.modes import portable, tracing, under_functorch

_LIBRARY = torch.library.Library("sparsegnn", "FRAGMENT")
# One for each kind of device: `custom_op` has taken the key that stands for them all.
_AUTOGRAD_KEYS = [f"Autograd{kind}" for kind in ("CPU", "CUDA", "MPS", "XPU", "HPU", "XLA", "PrivateUse1")]
# Every operator decides on the host what to run, which a replayed CUDA graph would skip.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def define(
    name: str,
    schema: str,
    *,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    plain: Callable[..., Any],
    transformable: Callable[..., Any] | None = None,
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Any:
    """Register `sparsegnn::name`, and return it. `run` computes its results and `fake` returns empty ones.

    An exported program calls the operator itself, so the operator too has to step aside: for `plain` when the
    program goes on to ONNX or TorchScript, and for `transformable` under `torch.func`, where its own `jvp` would
    be zero. Both use torch's operators only.
    """
    definition = torch.library.custom_op(
        f"sparsegnn::{name}", run, mutates_args=(), tags=_TAGS, schema=schema
    )
    definition.register_fake(fake)
    if backward is not None:
        definition.register_autograd(backward, setup_context=setup_context)
    op = getattr(torch.ops.sparsegnn, name).default

    def autograd(recorded: Any, keys: Any, *args: Any) -> Any:
        if portable():
            return plain(*args)
        if transformable is not None and under_functorch():
            return transformable(*args)
        return recorded(keys, *args)

    def unrecorded(keys: Any, *args: Any) -> Any:
        return (run if backward is None else plain)(*args)

    for key in _AUTOGRAD_KEYS:
        _LIBRARY.impl(
            name, partial(autograd, _own_autograd(op, definition, key) or unrecorded), key, with_keyset=True
        )
    return op


def _own_autograd(op: Any, definition: Any, key: str) -> Callable[..., Any] | None:
    """What `custom_op` has registered for that key, as a function of the dispatch keys and the arguments."""
    if private.get_kernel is not None:
        return private.get_kernel(op, key).call_boxed
    return private.autograd_impl and private.autograd_impl(op, definition)


def dynamic_size() -> Any:
    """For a `fake`: a size that depends on the data."""
    return torch.library.get_ctx().new_dynamic_size()


class OpaqueOperator:
    """A function that reads the contents of tensors and has no gradient, such as a check on indices.

    A traced program calls `run` as one step. ONNX and TorchScript cannot, and record `plain`, which checks nothing.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        *,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        plain: Callable[..., Any],
    ) -> None:
        self.run = run
        self.plain = plain
        self.library_op = define(name, schema, run=run, fake=fake, plain=plain)

    def apply(self, *args: Any) -> Any:
        """Call it by the route that suits the current mode."""
        if not tracing():
            return self.run(*args)
        return self.plain(*args) if portable() else self.library_op(*args)
