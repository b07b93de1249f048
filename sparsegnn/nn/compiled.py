"""Our `propagate`: PyG's own, run inside a recording, so that any layer's messages are fused."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch

from sparsegnn.compat import descendants, inside_compiled_call
from sparsegnn.nn import pyg
from sparsegnn.nn.graphs import as_edge_index, edge_count, is_pyg_form
from sparsegnn.nn.scope import in_scope, resume, suspend
from sparsegnn.ops.recorder import Recording, StandIn, Tape, can_record
from sparsegnn.ops.sides import Sides


class LastRun(NamedTuple):
    """What `report` says of a layer's last `propagate` or `edge_updater`."""

    fused: str
    per_edge: str


TOO_SMALL = LastRun("", "all, since the call was too small to gain")
_LEAST_FUSED = 1 << 18  # recording takes as long as PyG does for messages of about this many numbers in all
_WIDEST_MESSAGE = 1 << 12  # that is looked for among the parameters


def repays_fusing(edges: int, width: int) -> bool:
    """Whether that many messages of that many numbers are faster in a generated kernel."""
    return edges * width >= _LEAST_FUSED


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

    _strict = _torch_masks = False  # set by `accelerate`
    _last_runs: dict[str, LastRun] | None = None
    _needs_scope: ClassVar[bool] = True  # whether `forward` leaves dropout and linear maps to torch

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls._needs_scope and not hasattr(cls.forward, "opens_scope"):
            cls.forward = in_scope(cls, "forward")

    def _run_step(self, step: str, stock: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_pyg_form(graph):
            takes_weights = "edge_weight" in kwargs or pyg.takes_edge_weight(self, step)
            kwargs = {"edge_weight": None} | kwargs if takes_weights else kwargs
            graph, kwargs = as_edge_index(
                type(self).__name__, graph, kwargs, takes_weights, takes_size=not args
            )
        if inside_compiled_call():
            return stock(self, graph, *args, **kwargs)
        outer = suspend()  # which would see each call a second time
        try:
            edges, device = edge_count(graph)
            if not can_record(device) or pyg.AGAINST_RECORDING:
                return stock(self, graph, *args, **kwargs)
            if edges < 2 or not _repays_recording(self, edges, kwargs.values()):
                self.__dict__["_last_runs"] = {**(self._last_runs or {}), step: TOO_SMALL}
                return stock(self, graph, *args, **kwargs)
            escaped = partial(_outliving, self)
            with Recording(Tape(Sides(edges, device), True, escaped, self._torch_masks)) as tape:
                out = stock(self, graph, *args, **kwargs)
        finally:
            resume(outer)
        self.__dict__["_last_runs"] = {**(self._last_runs or {}), step: _summary(tape)}
        return out

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_scripting(self)


def refuse_scripting(module: torch.nn.Module) -> NoReturn:
    """The `__prepare_scriptable__` of our classes."""
    raise RuntimeError(
        f"torch.jit.script cannot compile sparsegnn's {type(module).__name__}. Call sparsegnn.restore(model) "
        "first if the model was accelerated, or use torch.jit.trace, torch.export or torch.onnx.export"
    )


def _repays_recording(layer: MessagePassing, edges: int, arguments: Iterable[Any]) -> bool:
    """A message is taken to be as wide as the widest argument, or as the result of the widest linear map."""
    if repays_fusing(edges, _widest_row(arguments, layer.node_dim)):
        return True
    return repays_fusing(edges, _WIDEST_MESSAGE) and repays_fusing(edges, _widest_map(layer))


def _widest_row(arguments: Iterable[Any], node_dim: int) -> int:
    widest = 0
    for x in arguments:
        if type(x) is tuple:
            widest = max(widest, _widest_row(x, node_dim))
        elif isinstance(x, torch.Tensor) and x.layout is torch.strided and x.dim() > 1 and x.numel():
            rank = x.dim()
            widest = max(widest, x.numel() // x.shape[node_dim if -rank <= node_dim < rank else 0])
    return widest


def _widest_map(layer: torch.nn.Module) -> int:
    widest = 0
    for module in descendants(layer):
        width = module.__dict__.get("out_features")
        if isinstance(width, int) and width > widest:
            widest = width
    return widest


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
