"""torch's trees of containers, through which `torch.export` and `torch.func` find tensors."""

from collections.abc import Callable
from typing import Any

from torch.utils import _pytree


def register_tree(kind: type, flatten: Callable[[Any], Any], unflatten: Callable[..., Any]) -> None:
    """Let `torch.export` and `torch.func` look inside a type. `flatten` gives named parts and a context."""

    def plain(node: Any) -> tuple[list[Any], Any]:
        parts, context = flatten(node)
        return list(parts.values()), context

    def with_keys(node: Any) -> tuple[list[Any], Any]:
        parts, context = flatten(node)
        return [(_pytree.GetAttrKey(name), part) for name, part in parts.items()], context

    _pytree.register_pytree_node(
        kind,
        plain,
        unflatten,
        serialized_type_name=f"sparsegnn.{kind.__name__}",
        flatten_with_keys_fn=with_keys,
    )
