"""torch's trees of containers, through which `torch.export` and `torch.func` find tensors."""

from collections.abc import Callable
from typing import Any

from sparsegnn.compat import private


def register_tree(kind: type, flatten: Callable[[Any], Any], unflatten: Callable[..., Any]) -> None:
    """Let `torch.export` and `torch.func` look inside a type. `flatten` gives named parts and a context."""
    if private.register_node is None:  # they then refuse the type by name
        return

    def plain(node: Any) -> tuple[list[Any], Any]:
        parts, context = flatten(node)
        return list(parts.values()), context

    def with_keys(node: Any) -> tuple[list[Any], Any]:
        parts, context = flatten(node)
        return [(private.attribute_key(name), part) for name, part in parts.items()], context

    private.register_node(
        kind,
        plain,
        unflatten,
        serialized_type_name=f"sparsegnn.{kind.__name__}",
        flatten_with_keys_fn=with_keys,
    )
