"""Remembering the structure that two patterns give together."""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import ref

from sparsegnn.compat import outside_transient_modes
from sparsegnn.pattern.traced import AnyStructure, Traced

Result = TypeVar("Result")

_PARTNERS = 4
_NOT_KEPT: Any = object()


def for_pair(name: str, first: AnyStructure, second: AnyStructure, build: Callable[[], Result]) -> Result:
    """`build()`, kept on `first` from the second time that it meets `second`.

    A training loop then builds twice in all, while a single `P = P @ A` chain does not keep every power.
    """
    if isinstance(first, Traced) or isinstance(second, Traced):
        return build()
    met: dict[tuple[int, bool], tuple[Any, Any]] = first.derived(name, dict)
    key = id(second.memo), second.flipped
    partner, result = met.pop(key, (lambda: None, _NOT_KEPT))
    known = partner() is second.memo
    if not known or result is _NOT_KEPT:
        result = outside_transient_modes(build)
    met[key] = ref(second.memo), result if known else _NOT_KEPT
    for age, (old, (partner, _)) in enumerate(reversed(list(met.items()))):
        if age >= _PARTNERS or partner() is None:
            met.pop(old, None)
    return result
