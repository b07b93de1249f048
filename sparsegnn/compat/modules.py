"""The hooks and the children of a `torch.nn.Module`, and the steps that it lets only a subclass see."""

from typing import Any, Self

import torch

from sparsegnn.compat.private import HAS_MODULES

_ALL = torch.nn.modules.module


def submodule(module: torch.nn.Module, name: str) -> Any:
    """The child of that name, or None, without the cost of `Module.__getattr__`."""
    if not HAS_MODULES:
        return getattr(module, name, None)
    children = module._modules
    return children[name] if name in children else module.__dict__.get(name)


def parameter(module: torch.nn.Module, name: str) -> Any:
    """`getattr` for what is usually a parameter, without the cost of `Module.__getattr__`."""
    own = module._parameters if HAS_MODULES else {}
    return own[name] if name in own and name not in module.__dict__ else getattr(module, name)


def descendants(module: torch.nn.Module) -> list[torch.nn.Module]:
    """`module` and all modules inside it, each once. `Module.modules` also builds each name."""
    if not HAS_MODULES:
        return list(module.modules())
    found, seen = [module], {id(module)}
    for parent in found:
        for child in parent._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def has_own_hooks(module: torch.nn.Module) -> bool:
    """Whether `module` has forward or backward hooks, or may have."""
    return not HAS_MODULES or bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    """Whether forward or backward hooks are set on all modules, or may be."""
    return not HAS_MODULES or bool(
        _ALL._global_forward_hooks
        or _ALL._global_forward_pre_hooks
        or _ALL._global_backward_hooks
        or _ALL._global_backward_pre_hooks
    )


class ObservingModule(torch.nn.Module):
    """A module that is told when its tensors have been converted, and when a state dict is about to load."""

    def _after_conversion(self) -> None:
        """Called after `to`, `cuda`, `float` and their like."""

    def _prepare_to_load(self, state_dict: dict[str, Any], prefix: str) -> str | None:
        """Called before this module's own tensors are loaded. It returns an error message to refuse them."""
        return None

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._after_conversion()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        refusal = self._prepare_to_load(state_dict, prefix)
        if refusal is None:
            super()._load_from_state_dict(state_dict, prefix, *args)
        else:
            error_messages = args[-1]
            error_messages.append(refusal)
