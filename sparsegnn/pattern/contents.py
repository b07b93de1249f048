"""Finding all that a structure holds, however deeply it is nested."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

from torch import Tensor

_SCALARS = frozenset({int, float, bool, str, type(None)})


def contents(root: Any) -> list[Any]:
    """`root`, and once each all but the scalars that it holds in containers and in this package's own classes."""
    found, seen = [root], {id(root)}
    for item in found:  # which grows, and keeps its items alive so that their ids stay their own
        parts_of = _reader(type(item))  # type: ignore[arg-type]
        if parts_of is not None:
            for part in parts_of(item):
                if type(part) not in _SCALARS and id(part) not in seen:
                    seen.add(id(part))
                    found.append(part)
    return found


@cache
def _reader(kind: type) -> Callable[[Any], Iterable[Any]] | None:
    """What lists the parts of an object of this type."""
    if issubclass(kind, (tuple, list)):
        return tuple
    if issubclass(kind, Mapping):
        # A weak dictionary's own iterator would fail if another thread added to it.
        return lambda item: list(getattr(item, "data", item).values())
    if issubclass(kind, Tensor) or not kind.__module__.startswith("sparsegnn."):
        return None
    if kind.__dictoffset__:
        return lambda item: list(vars(item).values())
    return lambda item: [getattr(item, name) for name in item.__slots__]
