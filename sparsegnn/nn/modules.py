"""Swapping the modules around the layers, for subclasses whose methods run in a `Scope`."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch_geometric.nn
from torch.nn.utils import parametrize

from sparsegnn.nn import pyg
from sparsegnn.nn.compiled import refuse_scripting
from sparsegnn.nn.hetero_linear import HeteroLinear
from sparsegnn.nn.scope import in_scope
from sparsegnn.nn.unet import GraphUNet

# Modules that replace some of PyG's methods.
_REWRITTEN: dict[type, type] = {
    torch_geometric.nn.HeteroLinear: HeteroLinear,
    torch_geometric.nn.GraphUNet: GraphUNet,
}
# Our layers know these by their exact class, or they hold nothing that a scope would gain on.
_LEFT = (torch_geometric.nn.Linear, torch_geometric.nn.BatchNorm)
_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict)


def swap_modules(module: torch.nn.Module, is_entry: bool = True, in_layer: bool = False) -> None:
    """Swap `module` and all below it that has code of its own, or that is an entry: no swapped module calls it."""
    cls = type(module)
    if isinstance(module, torch.jit.ScriptModule):
        return
    is_layer = isinstance(module, torch_geometric.nn.MessagePassing)
    if in_layer and isinstance(
        module, torch_geometric.nn.Aggregation
    ):  # which the layer's `propagate` records
        return
    if cls.__module__.startswith("torch."):
        wanted = isinstance(module, torch.fx.GraphModule) or (is_entry and cls is torch.nn.Sequential)
    else:
        wanted = not (is_layer or cls in _LEFT or cls.__module__.startswith("sparsegnn."))
    if wanted and not is_swapped(module) and not parametrize.is_parametrized(module):
        module.__class__ = _swapped_class(cls, "forward" in vars(module))
    for child in module.children():
        swap_modules(child, is_entry and isinstance(module, _CONTAINERS), in_layer or is_layer)


def is_swapped(module: torch.nn.Module) -> bool:
    """Whether `swap_modules` has given it its class."""
    return "_is_scoped" in vars(type(module))


def namespace_like(cls: type, rebuild: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    """For a subclass that passes for `cls`. Pickle cannot find it by its name, and so calls `rebuild(*arguments)`."""

    def reduce(self: Any, protocol: Any) -> Any:
        parts = cls.__reduce_ex__(self, protocol)  # type: ignore[call-arg]
        if vars(type(self)).get("__reduce_ex__") is not reduce:
            return parts
        if parts[0] is type(self):  # the class's own `__reduce__`, which makes a new and so unswapped module
            return cls, *parts[1:]
        return (rebuild, arguments, *parts[2:]) if parts[1][:1] == (type(self),) else parts

    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    return names | {"__reduce_ex__": reduce, "_unswapped_class": cls}


class _Unannounced:
    """As a first base, it keeps a new class from the user's `__init_subclass__`, and from a registry there."""

    def __init_subclass__(cls) -> None:
        hooked = (base for base in cls.__mro__[2:] if "__init_subclass__" in vars(base))
        if (
            ours := next((base for base in hooked if base.__module__.startswith("sparsegnn.")), None)
        ) is not None:
            vars(ours)["__init_subclass__"].__func__(cls)


def new_subclass(cls: type, bases: tuple[type, ...], namespace: dict[str, Any]) -> Any:
    """The class that is to pass for `cls`."""
    hooked = (base for base in cls.__mro__[:-1] if "__init_subclass__" in vars(base))
    is_watched = any(not base.__module__.startswith(("sparsegnn.", "torch.")) for base in hooked)
    return type(cls)(cls.__name__, (_Unannounced, *bases) if is_watched else bases, namespace)


def _recompile(module: Any) -> Any:
    """A `GraphModule` keeps its code in its class."""
    module.__class__ = module._unswapped_class
    code = module.recompile()
    swap_modules(module)
    return code


def _own_methods(cls: type) -> list[str]:
    """The public methods that `cls` adds to torch's, such as `encode`."""
    names = [
        name for name in dir(cls) if not (name.startswith(("_", "reset_")) or hasattr(torch.nn.Module, name))
    ]
    found = {name: inspect.getattr_static(cls, name, None) for name in names}
    return [
        name
        for name, x in found.items()
        if inspect.isfunction(x) and not x.__module__.startswith(("torch.", "sparsegnn."))
    ]


def _new_class(cls: type, has_own_forward: bool) -> type:
    namespace = namespace_like(cls, _new_swapped, cls, has_own_forward)
    namespace |= {"_is_scoped": True, "__prepare_scriptable__": refuse_scripting}
    stock = next((base for base in cls.__mro__ if base in _REWRITTEN and not pyg.AGAINST_HAND_WRITTEN), None)
    bases = (cls,) if stock is None else (_REWRITTEN[stock],) if stock is cls else (cls, _REWRITTEN[stock])
    if issubclass(cls, torch.fx.GraphModule):
        namespace["recompile"] = _recompile
    new = new_subclass(cls, bases, namespace)
    if stock is not torch_geometric.nn.HeteroLinear:  # which only ever calls our kernels
        # An instance's own `forward`, such as that of PyG's `Sequential`, hides the class's.
        for name in ["__call__" if has_own_forward else "forward", *_own_methods(cls)]:
            setattr(new, name, in_scope(new, name))
    return new


_shared_class = cache(_new_class)


def _swapped_class(cls: type, has_own_forward: bool) -> type:
    """Each traced module has a class of its own, which must not be kept alive."""
    return (_new_class if issubclass(cls, torch.fx.GraphModule) else _shared_class)(cls, has_own_forward)


def _new_swapped(cls: type, has_own_forward: bool) -> Any:
    return object.__new__(_swapped_class(cls, has_own_forward))
