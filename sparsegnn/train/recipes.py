"""What to train and how, as plain data that is checked when it is made. Nothing here imports torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple

from sparsegnn.data.errors import UserError, option

AUTO_SECONDS = 240.0
DEFAULT_FANOUT = 10


class TrainError(UserError):
    """A job that cannot be done as asked. The message is one line that names the cause."""


class ResultWarning(UserWarning):
    """A reason to doubt a score or a prediction, such as a likely leak or drift."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A model and how to train it. `RECIPES` holds the named ones, and `fit` overrides any field by keyword.

    Saved runs store these fields, so a new field's default must keep the old behaviour.

    >>> Recipe(model="sage", layers=3, hidden=64, residual=True).name
    'residual sage 3x64'
    """

    model: str
    hidden: int = 16  # over all heads
    layers: int = 2  # graph layers, or propagation steps
    heads: int = 1
    output_heads: int = 1  # averaged in the last layer
    residual: bool = False  # a linear layer at each end, and skip connections with layer norm between
    dropout: float = 0.5
    edge_dropout: float = 0.0  # of attention or propagation weights
    alpha: float = 0.1  # appnp, gcnii: the share of the initial features in each step
    theta: float = 0.5  # gcnii: layer l mixes in its weight matrix by log(theta / l + 1)
    normalize_rows: bool = True  # applies to counts, such as bags of words
    learn_edges: bool = False
    # The next six need `residual`.
    batch_norm: bool = False  # in place of layer norm
    root_weight: bool = False  # each layer adds a linear map of the node's own row
    both_directions: bool = False  # a second layer of each block aggregates over the outgoing edges
    edge_statistics: bool = False  # inputs: each node's count of edges and statistics of their weights
    label_rate: float = 0.0  # inputs: this share of the training labels in each epoch; the rest give the loss
    input_dropout: float = 0.0
    lr: float = 0.01
    weight_decay: float = 5e-4
    deep_decay: float | None = None  # replaces weight_decay in the graph layers after the model's first layer
    epochs: int = 200
    patience: int = 0  # stop after this many epochs with no better one; 0 never stops early
    select: Literal["loss", "score"] = "loss"  # the validation figure that picks the epoch

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value < high:
                limit = f" and below {high}" if high < math.inf else ""
                raise TrainError(option(name), f" must be at least {low}{limit}, not {value}")
        if self.select not in ("loss", "score"):
            raise TrainError(f"select must be 'loss' or 'score', not {self.select!r}")
        if self.model in ATTENTION and self.hidden % self.heads:
            raise TrainError(
                option("hidden"),
                f" ({self.hidden}) must be a multiple of ",
                option("heads"),
                f" ({self.heads})",
            )
        if self.residual and self.model not in STACKED:
            raise TrainError(option("residual"), f" applies to {', '.join(STACKED)}, not to {self.model}")
        for name in RESIDUAL_ONLY:
            if getattr(self, name) and not self.residual:
                raise TrainError(option(name), " needs ", option("residual", True))
        if self.learn_edges and self.both_directions:
            raise TrainError(option("both_directions"), " cannot be combined with ", option("learn_edges"))
        if self.learn_edges and self.model == "mlp":
            raise TrainError("mlp does not use the edges, so it cannot learn their weights")

    @property
    def hops(self) -> int:
        """How far a node's prediction reaches into the graph."""
        return 0 if self.model == "mlp" else self.layers

    @property
    def has_context(self) -> bool:
        """Whether the network reads edge statistics or labels beside the features."""
        return self.edge_statistics or self.label_rate > 0

    @property
    def name(self) -> str:
        """The model with its depth and width, as in "gcn 2x16"."""
        if self.model == "mlp" and self.layers == 1:
            return "logistic regression"
        extras = [" + batch norm"] if self.batch_norm else []
        extras += [" + labels"] if self.label_rate else []
        return (
            f"{'residual ' if self.residual else ''}{self.model} {self.layers}x{self.hidden}{''.join(extras)}"
        )


STACKED = ("gcn", "sage", "gat", "gatv2", "transformer")
ATTENTION = ("gat", "gatv2", "transformer", "agnn")
NORMALIZED = ("gcn", "sgc", "appnp", "gcnii")  # whose layers weigh an edge by the degrees of its ends
RESIDUAL_ONLY = (
    "batch_norm",
    "root_weight",
    "both_directions",
    "edge_statistics",
    "label_rate",
    "input_dropout",
)
WHOLE_GRAPH_ONLY = ("batch_norm", "both_directions")
_RANGES = {
    **dict.fromkeys(("hidden", "layers", "heads", "output_heads", "epochs"), (1, math.inf)),
    **dict.fromkeys(("lr", "weight_decay", "deep_decay", "patience", "theta"), (0, math.inf)),
    **dict.fromkeys(("dropout", "edge_dropout", "input_dropout", "label_rate", "alpha"), (0, 1)),
}

_GAT = Recipe(
    model="gat", hidden=64, heads=8, dropout=0.6, edge_dropout=0.6, lr=0.005, epochs=1000, patience=100
)
RECIPES = {
    "gcn": Recipe(model="gcn", deep_decay=0.0),
    "sage": Recipe(model="sage", hidden=64),
    "gat": _GAT,
    "gatv2": replace(_GAT, model="gatv2"),
    "transformer": replace(_GAT, model="transformer"),
    "sgc": Recipe(model="sgc", dropout=0.0, lr=0.2, weight_decay=1.3e-5, epochs=100),
    "appnp": Recipe(model="appnp", hidden=64, layers=10),
    "agnn": Recipe(model="agnn", epochs=400),
    "gcnii": Recipe(
        model="gcnii", hidden=64, layers=64, dropout=0.6, deep_decay=0.01, epochs=1500, patience=100
    ),
    "mlp": Recipe(model="mlp", hidden=64),
}

# Where a citation graph has settings of its own, from the papers unless noted.
_PUBMED_GAT = {"output_heads": 8, "lr": 0.01, "weight_decay": 1e-3}
PER_DATASET: dict[tuple[str, str], dict[str, Any]] = {
    ("gat", "pubmed"): _PUBMED_GAT,
    ("gatv2", "pubmed"): _PUBMED_GAT,
    ("sgc", "citeseer"): {"weight_decay": 2.4e-5},
    ("sgc", "pubmed"): {"weight_decay": 7.4e-5},
    ("appnp", "cora"): {"dropout": 0.8, "epochs": 1000, "patience": 100},  # ours, chosen on validation
    ("agnn", "citeseer"): {"layers": 4},
    ("agnn", "pubmed"): {"layers": 4},
    ("gcnii", "citeseer"): {"layers": 32, "hidden": 256, "theta": 0.6, "dropout": 0.7},
    ("gcnii", "pubmed"): {"layers": 16, "hidden": 256, "theta": 0.4, "dropout": 0.5, "deep_decay": 5e-4},
}

_WIDE = Recipe(model="gcn", hidden=64, normalize_rows=False, epochs=300, patience=50, select="score")
_DEEP = replace(
    _WIDE, residual=True, edge_statistics=True, layers=3, weight_decay=0.0, epochs=500, patience=100
)
_LABELS = replace(_DEEP, label_rate=0.5)
_NARROW = replace(_LABELS, hidden=32, batch_norm=True, dropout=0.1)
# What `auto` tries, in order, for as long as its budget lasts.
AUTO = (
    replace(_DEEP, model="sage", dropout=0.4, epochs=300),
    replace(_LABELS, model="gcn", layers=4, dropout=0.3, label_rate=0.8),
    _WIDE,
    replace(_NARROW, model="sage", layers=8, label_rate=0.7),
    replace(_NARROW, model="gat", heads=4, root_weight=True, dropout=0.2),
    replace(RECIPES["appnp"], epochs=300, patience=50),
    replace(_LABELS, model="gcn", layers=4, root_weight=True, batch_norm=True),
    replace(_LABELS, model="gat", heads=4, root_weight=True),
    replace(_LABELS, model="transformer", heads=4),
    replace(_LABELS, model="sage", layers=6),
    replace(_NARROW, model="gcn", layers=12, root_weight=True, dropout=0.2, label_rate=0.0),
    replace(_WIDE, model="mlp"),
)
WIDE_INPUT_DROPOUT = 0.3


class Traits(NamedTuple):
    """What the recipes need to know of a graph."""

    name: str = ""  # the citation graphs have published settings; `auto` does not look at it
    directed: bool = False
    wide: bool = False  # it has so many features that any one of them can be dropped


def _auto_recipes(graph: Traits, given: dict[str, Any], sampled: bool) -> list[Recipe]:
    usable = []
    refusals = []
    for recipe in AUTO:
        if recipe.residual:
            recipe = replace(
                recipe,
                batch_norm=recipe.batch_norm and not sampled,
                both_directions=graph.directed and not sampled and not given.get("learn_edges"),
                input_dropout=WIDE_INPUT_DROPOUT if graph.wide else 0.0,
            )
        plain = (
            {name: getattr(Recipe, name) for name in RESIDUAL_ONLY} if given.get("residual") is False else {}
        )
        try:
            usable.append(replace(recipe, **plain | given))
        except TrainError as refusal:  # the overrides may not suit every recipe
            refusals.append(refusal)
    if not usable:
        raise refusals[0]
    return list(dict.fromkeys(usable))


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `fit` that decide its result. A job can be resumed only with the same ones."""

    model: str
    runs: int = 1
    seed: int = 0
    batch_size: int | None = None
    fanout: Sequence[int] | None = None
    time_budget: float | None = None
    overrides: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("runs", "batch_size", "time_budget"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise TrainError(option(name), f" must be above 0, not {value}")
        if not 0 <= self.seed < 2**32:
            raise TrainError(option("seed"), f" must be from 0 to {2**32 - 1}, not {self.seed}")
        if self.fanout is not None:
            if self.batch_size is None:
                raise TrainError(option("fanout"), " needs ", option("batch_size"))
            if not self.fanout or not all(count == -1 or 0 < count < 2**31 for count in self.fanout):
                raise TrainError(
                    f"a fanout is a count per layer, or -1 for all neighbours, not {list(self.fanout)}"
                )
            if self.overrides.get("layers") not in (None, len(self.fanout)):
                raise TrainError(
                    option("fanout"), f" needs one count for each of the {self.overrides['layers']} layers"
                )
        for name in WHOLE_GRAPH_ONLY:
            if self.batch_size is not None and self.overrides.get(name):
                raise TrainError(option(name), " needs the whole graph, so leave out ", option("batch_size"))
        self.recipes()

    @property
    def neighbours(self) -> list[int]:
        """How many neighbours each hop samples. Empty in full-batch training."""
        if self.batch_size is None:
            return []
        return list(self.fanout or [DEFAULT_FANOUT] * (self.overrides.get("layers") or 2))

    @property
    def seconds(self) -> float | None:
        """The time that a run may spend on epochs."""
        return self.time_budget or (AUTO_SECONDS if self.model == "auto" else None)

    def recipes(self, graph: Traits = Traits()) -> list[Recipe]:  # noqa: B008
        """The recipes to try on `graph`, in order, with the overrides. At least one of them reads no labels."""
        known = [field.name for field in fields(Recipe)]
        if unknown := sorted(self.overrides.keys() - known):
            raise TrainError(f"unknown option {unknown[0]!r}; a recipe has {', '.join(known)}")
        given = {name: value for name, value in self.overrides.items() if value is not None}
        if self.neighbours:
            given["layers"] = len(self.neighbours)
        if self.model == "auto":
            recipes = _auto_recipes(graph, given, sampled=self.batch_size is not None)
        elif self.model in RECIPES:
            published = PER_DATASET.get((self.model, graph.name.lower()), {})
            recipes = [replace(RECIPES[self.model], **published | given)]
        else:
            raise TrainError(f"unknown model {self.model!r}; choose from auto, {', '.join(RECIPES)}")
        if all(recipe.label_rate for recipe in recipes):
            recipes.insert(1, replace(recipes[0], label_rate=0.0))
        return recipes

    def flat(self) -> dict[str, Any]:
        """The options by name, as `fit` takes them."""
        return {name: value for name, value in vars(self).items() if name != "overrides"} | self.overrides
