"""Finding all that a structure holds, however deeply it is nested."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

_LEAVES = (Tensor, int, float, str, type(None))


def contents(root: Any) -> Iterator[Any]:
    """`root`, and once each every object that it holds in containers and in this package's own classes."""
    seen: dict[int, Any] = {}
    pending = [root]
    while pending:
        item = pending.pop()
        if id(item) not in seen:
            seen[id(item)] = item  # kept alive, so that its id stays its own
            yield item
            if not isinstance(item, _LEAVES):
                pending.extend(_parts(item))


def _parts(item: Any) -> list[Any]:
    if isinstance(item, (tuple, list)):
        return list(item)
    if isinstance(item, Mapping):
        # A weak dictionary's own iterator would fail if another thread added to it.
        return list(getattr(item, "data", item).values())
    if not type(item).__module__.startswith("sparsegnn."):
        return []
    if hasattr(item, "__dict__"):
        return list(vars(item).values())
    return [getattr(item, name) for name in item.__slots__]
