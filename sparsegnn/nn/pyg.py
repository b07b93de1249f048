"""Everything that rests on PyG's private API.

On a release that it has not been tested on, no hand-written layer runs, since PyG's formula may have changed. Messages
are still fused, as that runs PyG's own code, unless a private name that it needs has gone.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
import torch_geometric
from torch import Tensor
from torch_geometric.data import Data, HeteroData, TemporalData
from torch_geometric.nn import MessagePassing

from sparsegnn.compat import descendants, has_global_hooks, has_own_hooks
from sparsegnn.pyg_releases import is_tested

# Whether GAT and GATv2 return their weights for `return_attention_weights=False` too.
RETURNS_WEIGHTS_FOR_FALSE = torch_geometric.__version__.startswith("2.7.")

_STAGES = ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
_HOOKS = tuple(f"_{stage}_forward{when}_hooks" for stage in _STAGES for when in ("_pre", ""))
_TEMPLATED = ("propagate", "edge_updater")
_STEPS = (
    "message",
    "aggregate",
    "message_and_aggregate",
    "update",
    "edge_update",
    "explain_message",
    "__norm__",
)
_CACHES = ("_cached_edge_index", "_cached_adj_t", "_cached_x", "_cached_h")


class Untemplated(MessagePassing):
    """A `MessagePassing` for which PyG generates no code.

    PyG caches that code by class name, so a subclass named like its parent would break it for both. A swapped
    layer runs the code that was generated for `_unswapped_class`, which differs from the generic code in details.
    """

    _unswapped_class: ClassVar[Any]
    _swapped = False  # set by `accelerate`

    def propagate(self, edge_index: Any, *args: Any, **kwargs: Any) -> Any:
        """Compute the messages, aggregate them and update the nodes. The arguments are those of PyG's method."""
        stock = MessagePassing.propagate
        if self._swapped:
            cls = self._unswapped_class
            stock = (
                cls.propagate if uses_generated_code(self) else getattr(cls, "_orig_propagate", cls.propagate)
            )
        return self._run_step("propagate", stock, edge_index, *args, **kwargs)

    def edge_updater(self, edge_index: Any, *args: Any, **kwargs: Any) -> Any:
        """Compute `edge_update` for each edge. The arguments are those of PyG's method."""
        stock = (self._unswapped_class if self._swapped else MessagePassing).edge_updater
        return self._run_step("edge_updater", stock, edge_index, *args, **kwargs)

    def _run_step(self, step: str, stock: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        pass

    def __init_subclass__(cls, **options: Any) -> None:
        if "_unswapped_class" not in vars(cls):  # the user's own hook is not told of a swapped class
            super().__init_subclass__(**options)
        # PyG's `explain` and `decomposed_layers` setters put one of these in the place of `propagate`.
        cls._orig_propagate = cls._jinja_propagate = cls.propagate

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("_swapped"):  # this process may not have generated the code yet
            MessagePassing.__setstate__(object.__new__(self._unswapped_class), state)
        super().__setstate__(state)

    def _collect(self, args: Any, edge_index: Any, size: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        # Our layers read a pair as (senders, receivers) under either flow; the generic code does not.
        if self.flow == "target_to_source" and not self._swapped:
            kwargs = {
                key: item[::-1] if isinstance(item, (tuple, list)) else item for key, item in kwargs.items()
            }
        return super()._collect(args, edge_index, size, kwargs)


def _obstacles() -> tuple[str | None, str | None]:
    layer, version = Untemplated(), torch_geometric.__version__
    gone = [
        name for name in (*_HOOKS, "_user_args", "_edge_user_args", "_explain") if not hasattr(layer, name)
    ]
    gone += [name for name in ("_collect", "_set_jittable_templates") if not hasattr(MessagePassing, name)]
    if gone:
        reason = f"PyG {version} has no MessagePassing.{gone[0]}"
        warnings.warn(f"sparsegnn leaves the layers to PyG, since {reason}", RuntimeWarning, stacklevel=1)
        return reason, reason
    return None if is_tested(version) else f"PyG {version} is a release that we have not tested", None


# Why no hand-written layer may run, and why no layer may even be recorded; or None.
AGAINST_HAND_WRITTEN, AGAINST_RECORDING = _obstacles()


def overridden_steps(cls: type, original: type) -> tuple[str, ...]:
    """The steps of message passing that `cls` defines otherwise than PyG's layer `original`."""
    changed = [name for name in _STEPS if getattr(cls, name, None) is not getattr(original, name, None)]
    return *changed, *(name for name in _TEMPLATED if getattr(cls, name) is not getattr(Untemplated, name))


def keeps_steps(cls: type, original: type) -> bool:
    """Whether `cls`, which knows nothing of us, passes messages as its base `original` does."""
    if any(getattr(cls, name, None) is not getattr(original, name, None) for name in _STEPS):
        return False
    methods = [getattr(cls, name) for name in _TEMPLATED]
    return all(
        method.__module__.endswith(("_propagate", "_edge_updater", ".message_passing")) for method in methods
    )


def untemplated_methods() -> dict[str, Any]:
    """What a class needs in which PyG's generated methods would come before ours."""
    return {name: getattr(Untemplated, name) for name in _TEMPLATED}


def has_own_propagate(layer: MessagePassing) -> bool:
    """Whether this one instance replaces `propagate`."""
    return "propagate" in layer.__dict__ and not _is_stock(layer, "propagate")


def attributes_of(data: object) -> list[Any]:
    """The values in a `Data` or its like, and none for any other object."""
    if not isinstance(data, (Data, HeteroData, TemporalData)):
        return []
    return [value for store in data.stores for value in getattr(store, "_mapping", store).values()]


def takes_edge_weight(layer: MessagePassing, step: str) -> bool:
    """Whether what `step` calls has the argument `edge_weight`."""
    return "edge_weight" in (layer._user_args if step == "propagate" else layer._edge_user_args)


def may_hook_messages(layer: MessagePassing) -> bool:
    """Whether a hook may see a tensor inside `propagate`."""
    if has_global_hooks() or any(layer.__dict__[name] for name in _HOOKS):
        return True
    return any(map(has_own_hooks, descendants(layer)[1:]))


def patched_step(layer: MessagePassing) -> str | None:
    """A step of message passing that this one instance replaces or hooks."""
    own = layer.__dict__
    for name in _HOOKS:
        if own[name]:
            return name.strip("_")
    for name in _STEPS:
        if name in own:
            return name
    for name in _TEMPLATED:
        if name in own and not _is_stock(layer, name):
            return name
    return None


def _is_stock(layer: MessagePassing, name: str) -> bool:
    """Whether an instance's own method is one that PyG's `explain` or `decomposed_layers` setter put there."""
    function = getattr(layer.__dict__[name], "__func__", None)
    return any(function is getattr(type(layer), f"{kind}{name}", False) for kind in ("_orig_", "_jinja_"))


def change_class(layer: MessagePassing, cls: type) -> None:
    """Make `layer` an instance of `cls`, in place."""
    for name in _TEMPLATED:
        if name in layer.__dict__ and _is_stock(layer, name):
            del layer.__dict__[name]
    layer.__class__ = cls
    if not uses_generated_code(layer) and hasattr(cls, "_orig_propagate"):
        layer.propagate = cls._orig_propagate.__get__(layer)


def uses_generated_code(layer: MessagePassing) -> bool:
    """Explaining and `decomposed_layers` need PyG's generic `propagate`."""
    return not layer._explain and layer.decomposed_layers == 1


def has_matrix_product(layer: MessagePassing) -> bool:
    """Whether PyG's layer can multiply by a matrix, in place of passing messages."""
    return type(layer).message_and_aggregate is not MessagePassing.message_and_aggregate


def multiplies_matrices(layer: MessagePassing, reduce: str) -> bool:
    """Whether PyG's layer would now do so, and under `reduce`."""
    return layer.fuse and not layer._explain and ("sum" if layer.aggr == "add" else layer.aggr) == reduce


def multiplies_edge_index(layer: MessagePassing, edge_index: Any) -> bool:
    """Whether PyG's layer takes this `EdgeIndex` as a matrix."""
    return layer.SUPPORTS_FUSED_EDGE_INDEX and edge_index.is_sorted_by_col and not layer._explain


# `cached=True`. Swapped layers keep PyG's own caches, so that a cache survives `accelerate` and `restore`.


def cached_graph(layer: MessagePassing, graph: Any) -> tuple[Any, Tensor | None] | None:
    """The normalised graph and edge weights that PyG would use in place of `graph`."""
    if isinstance(graph, Tensor):
        return layer._cached_edge_index
    return None if layer._cached_adj_t is None else (layer._cached_adj_t, None)


def cache_graph(
    layer: MessagePassing, graph: Any, edge_weight: Tensor | None, x: Any, improved: bool
) -> Tensor | None:
    """Fill the cache that `cached_graph` reads, and return its edge weights."""
    nodes = x.shape[layer.node_dim]
    gcn_norm = torch_geometric.nn.conv.gcn_conv.gcn_norm
    normalized = gcn_norm(graph, edge_weight, nodes, improved, layer.add_self_loops, layer.flow, x.dtype)
    if not isinstance(graph, Tensor):
        layer._cached_adj_t = normalized
        return None
    layer._cached_edge_index = normalized
    return normalized[1]


def cached_features(layer: MessagePassing) -> Tensor | None:
    """The smoothed features that `SGConv` or `SSGConv` has cached."""
    return getattr(layer, _features_cache(layer))


def cache_features(layer: MessagePassing, smoothed: Tensor) -> None:
    """Fill the cache that `cached_features` reads. `SGConv` fills it only in a hop."""
    if layer.K > 0 or _features_cache(layer) == "_cached_h":
        setattr(layer, _features_cache(layer), smoothed)


def _features_cache(layer: MessagePassing) -> str:
    return "_cached_x" if isinstance(layer, torch_geometric.nn.SGConv) else "_cached_h"


@contextmanager
def caches_set_aside(layer: MessagePassing) -> Iterator[None]:
    """Let PyG's `forward` neither use nor change the layer's caches."""
    saved = {name: getattr(layer, name) for name in _CACHES if name in layer.__dict__}
    for name in saved:
        setattr(layer, name, None)
    try:
        yield
    finally:
        for name, cache in saved.items():
            setattr(layer, name, cache)


# Explainers and hooks


def is_explained(layer: MessagePassing) -> bool:
    """Whether an explainer is at work on the layer."""
    return bool(layer._explain)


def explainer_mask(layer: MessagePassing, shape: tuple[int, int], edges: int) -> Tensor | None:
    """The factor that an explainer puts on each edge of a graph with this `shape` and number of `edges`."""
    if not layer._explain or "explain_message" in layer.__dict__:
        return None
    if layer._edge_mask is None:
        raise ValueError("the layer is being explained, but no edge mask has been set")
    mask = layer._edge_mask.sigmoid() if layer._apply_sigmoid else layer._edge_mask
    has_added_loops = layer.__dict__.get("_cached_edge_index") is not None
    if has_added_loops and mask.shape[0] != edges:
        return torch.cat([mask[layer._loop_mask], mask.new_ones(shape[0])])
    return mask
