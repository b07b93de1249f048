"""Our `propagate`: PyG's own, run inside a recording, so that any layer's messages are fused."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch

from sparsegnn.compat import inside_compiled_call, subclasses
from sparsegnn.nn import pyg
from sparsegnn.nn.dense_mode import DenseMode, with_dense_kernel
from sparsegnn.nn.graphs import as_edge_index, edge_count, is_pyg_form
from sparsegnn.ops.recorder import Recording, StandIn, Tape, can_record
from sparsegnn.ops.sides import Sides


class LastRun(NamedTuple):
    """What `report` says of a layer's last `propagate` or `edge_updater`."""

    fused: str
    per_edge: str


class MessagePassing(pyg.Untemplated):
    """PyG's base class for layers, with `message` and the aggregation fused into one kernel.

    Write a layer as you would for PyG. `propagate` also takes a `Pattern`, a `SparseMatrix`, a trainable matrix
    or a DGL graph; a matrix's values become the `edge_weight` argument of `message`.

    >>> class Difference(MessagePassing):
    ...     def forward(self, x, edge_index):
    ...         return self.propagate(edge_index, x=x)
    ...
    ...     def message(self, x_i, x_j):
    ...         return (x_j - x_i).abs()
    >>> Difference(aggr="max")(torch.tensor([[1.0], [5.0], [2.0]]), torch.tensor([[0, 1], [2, 2]])).tolist()
    [[0.0], [0.0], [3.0]]
    """

    _strict = False  # set by `accelerate`
    _last_runs: dict[str, LastRun] | None = None
    _maps_densely: ClassVar[bool] = True  # whether `forward` leaves its linear maps to torch

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls._maps_densely and not hasattr(cls.forward, "has_dense_kernel"):
            forward: Any = with_dense_kernel(cls.__name__, cls.forward)
            forward.has_dense_kernel = True
            cls.forward = forward

    def _run_step(self, step: str, stock: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_pyg_form(graph):
            takes_weights = "edge_weight" in kwargs or pyg.takes_edge_weight(self, step)
            kwargs = {"edge_weight": None} | kwargs if takes_weights else kwargs
            graph, kwargs = as_edge_index(
                type(self).__name__, graph, kwargs, takes_weights, takes_size=not args
            )
        if inside_compiled_call():
            return stock(self, graph, *args, **kwargs)
        outer = subclasses.pop_mode(DenseMode)  # which would see each call a second time
        try:
            edges, device = edge_count(graph)
            if edges < 2 or not can_record(device):
                return stock(self, graph, *args, **kwargs)
            with Recording(
                Tape(Sides(edges, device), copies=True, escaped=partial(_outliving, self))
            ) as tape:
                out = stock(self, graph, *args, **kwargs)
        finally:
            if outer is not None:
                subclasses.push_mode(outer)
        self.__dict__["_last_runs"] = {**(self._last_runs or {}), step: _summary(tape)}
        return out

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            f"torch.jit.script cannot compile sparsegnn's {type(self).__name__}. Call sparsegnn.restore(model) "
            "first if the model was accelerated, or use torch.jit.trace, torch.export or torch.onnx.export"
        )


def _outliving(layer: torch.nn.Module) -> Iterable[object] | None:
    """What the layer has stored on itself, or None if a hook may have stored anything anywhere."""
    if pyg.may_hook_messages(layer):
        return None
    found: list[object] = []
    for value in vars(layer).values():
        if type(value) is StandIn:
            found.append(value)
        elif type(value) in (list, tuple, dict):
            found.extend(value.values() if isinstance(value, dict) else value)
    return found


def _summary(tape: Tape) -> LastRun:
    rows = [
        f"{[size for size in shape if size != 1] or [1]} for {cause or 'the result or what it keeps'}"
        for cause, shape in tape.causes
    ]
    return LastRun(", ".join(dict.fromkeys(tape.methods)), ", ".join(dict.fromkeys(rows)))
