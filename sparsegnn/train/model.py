"""The model that `fit` returns.

Every network is a row-wise encoder, blocks of one hop each, and a row-wise head. That one shape serves the whole
graph, sampled batches and layer-by-layer inference. Saved weights and pickles name the classes and attributes
here, so those names are fixed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import ELU, BatchNorm1d, LayerNorm, Module, ModuleList, ReLU, Sequential
from torch_geometric.data import Data

from sparsegnn import nn
from sparsegnn.nn import TrainableAdjacency
from sparsegnn.nn.graphs import Graph
from sparsegnn.pattern import Pattern
from sparsegnn.sparse import SparseMatrix
from sparsegnn.train.features import Context, Features, Identities, Scaling, structure_columns
from sparsegnn.train.recipes import ATTENTION, STACKED, Recipe
from sparsegnn.train.structure import statistics_of

_TAKE_PAIRS = (nn.SAGEConv, nn.GATConv, nn.GATv2Conv, nn.TransformerConv)  # of source and target features


class Hop(NamedTuple):
    """The graph of one block. With `targets`, only that many leading nodes get an output."""

    graph: Graph
    targets: int | None = None
    reverse: Graph | None = None  # the graph with its edges turned round, for a block that reads both


class WithContext(NamedTuple):
    """The input of a network whose recipe `has_context`."""

    features: Features  # [N, F]
    context: Tensor  # [N, K]


def _leading(x: Features, rows: int) -> Features:
    return x.range_select(0, slice(0, rows)) if isinstance(x, SparseMatrix) else x[:rows]


class Block(Module):
    """after(conv(before(h)))."""

    uses_initial = False

    def __init__(self, conv: Module, before: Module | None = None, after: Module | None = None) -> None:
        super().__init__()
        self.before = before
        self.conv = conv
        self.after = after

    @property
    def takes_pairs(self) -> bool:
        """Whether the layer takes (source, target) features, and so computes the targets' rows alone."""
        return isinstance(self.conv, _TAKE_PAIRS)

    def forward(self, h: Features, initial: Tensor, hop: Hop) -> Tensor:
        """The output [targets, F_out] for h [N, F_in]. `initial` [N, F] is the encoder's output."""
        out = self.convolve(h if self.before is None else self.before(h), initial, hop)
        if hop.targets is not None:
            out = out[: hop.targets]
        return out if self.after is None else self.after(out)

    def convolve(self, h: Features, initial: Tensor, hop: Hop) -> Tensor:
        """The graph layer alone. One that is not bipartite gives a row for each of the N nodes."""
        if hop.targets is not None and self.takes_pairs:
            return self.conv((h, _leading(h, hop.targets)), hop.graph)
        return self.conv(h, hop.graph)


class ResidualBlock(Block):
    """h + conv(before(h))."""

    def forward(self, h: Features, initial: Tensor, hop: Hop) -> Tensor:
        """The output [targets, F] for h [N, F]."""
        return super().forward(h, initial, hop) + (h if hop.targets is None else _leading(h, hop.targets))  # type: ignore[operator]


class BranchedBlock(ResidualBlock):
    """h + conv(a) + root(a) + reverse(a), where a is before(h) and `reverse` runs on the outgoing edges."""

    def __init__(self, conv: Module, before: Module, root: Module | None, reverse: Module | None) -> None:
        super().__init__(conv, before)
        self.root = root
        self.reverse = reverse

    def convolve(self, h: Features, initial: Tensor, hop: Hop) -> Tensor:
        """The sum of the branches."""
        out = super().convolve(h, initial, hop)
        if self.root is not None:
            out = out + self.root(h if hop.targets is None else _leading(h, len(out)))
        return out if self.reverse is None else out + self.reverse(h, hop.reverse)


class InitialBlock(Block):
    """A GCNII layer, which also reads the encoder's output."""

    uses_initial = True

    def convolve(self, h: Features, initial: Tensor, hop: Hop) -> Tensor:
        """The layer's output [N, F], from h and `initial`, both [N, F]."""
        return self.conv(h, initial, hop.graph)


class PageRankBlock(Block):
    """One step of APPNP: (1 - alpha) P h + alpha initial. With alpha 0 it is one of SGC."""

    def __init__(self, alpha: float, edge_dropout: float) -> None:
        super().__init__(nn.APPNP(K=1, alpha=0.0, dropout=edge_dropout))
        self.alpha = alpha
        self.uses_initial = alpha > 0

    def convolve(self, h: Features, initial: Tensor, hop: Hop) -> Tensor:
        """The step's output [N, classes], from h and `initial` of that shape."""
        out = self.conv(h, hop.graph)
        return torch.lerp(out, initial[: len(out)], self.alpha) if self.alpha else out


class Bias(Module):
    """Adds a learned vector to every row."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.bias = torch.nn.Parameter(torch.zeros(width))

    def forward(self, h: Tensor) -> Tensor:
        """h [N, width] plus the bias."""
        return h + self.bias


class ContextEncoder(Module):
    """features(x) + a linear map of the context."""

    def __init__(self, features: Module, context_width: int, hidden: int) -> None:
        super().__init__()
        self.features = features
        self.context = nn.Linear(context_width, hidden, bias=False)

    def forward(self, inputs: WithContext) -> Tensor:
        """The first hidden rows [N, hidden]."""
        return self.features(inputs.features) + self.context(inputs.context)


class Network(Module):
    """The trainable part of a model: from prepared features to logits."""

    adjacency: nn.TrainableAdjacency | None

    def __init__(self, recipe: Recipe, features: int, classes: int, context_width: int = 0) -> None:
        super().__init__()
        encoder, blocks, head = _stages(recipe, features, classes)
        if context_width:
            encoder = [ContextEncoder(Sequential(*encoder), context_width, recipe.hidden)]
        self.encoder = Sequential(*encoder) if encoder else None
        self.blocks = ModuleList(blocks)
        self.head = Sequential(*head) if head else None
        self.adjacency = None

    def forward(self, x: Features | WithContext, hops: Sequence[Hop]) -> tuple[Tensor, Tensor]:
        """The logits [N, classes], and as embeddings the input of the last stage. `hops` has a graph per block."""
        h = embeddings = initial = x if self.encoder is None else self.encoder(x)
        for block, hop in zip(self.blocks, hops, strict=True):
            embeddings = h
            h = block(h, initial, hop)
        if self.head is not None:
            embeddings = h
            h = self.head(h)
        return h, embeddings if isinstance(embeddings, Tensor) else h  # type: ignore[return-value]


def _stages(recipe: Recipe, features: int, classes: int) -> tuple[list[Module], list[Block], list[Module]]:
    hidden = recipe.hidden
    layers = range(recipe.layers)

    def drop() -> Module:
        return nn.Dropout(recipe.dropout)

    def activation() -> list[Module]:
        return [BatchNorm1d(hidden) if recipe.batch_norm else LayerNorm(hidden), ReLU(), drop()]

    if recipe.residual:
        convs = [_conv(recipe, hidden, hidden, last=False) for _ in layers]
        residual = [_residual_block(recipe, conv, Sequential(*activation())) for conv in convs]
        first: list[Module] = [nn.Dropout(recipe.input_dropout)] if recipe.input_dropout else []
        return [*first, nn.Linear(features, hidden)], residual, [*activation(), nn.Linear(hidden, classes)]
    if recipe.model == "sgc":  # the linear map commutes with the hops, and makes them narrow
        steps: list[Block] = [PageRankBlock(0.0, recipe.edge_dropout) for _ in layers]
        return [drop(), nn.Linear(features, classes, bias=False)], steps, [Bias(classes)]
    if recipe.model in STACKED:
        widths = [features, *[hidden] * layers[-1], classes]
        blocks = []
        for layer in layers:
            last = layer == layers[-1]
            after = None if last else ELU() if recipe.model in ATTENTION else ReLU()
            blocks.append(Block(_conv(recipe, widths[layer], widths[layer + 1], last), drop(), after))
        return [], blocks, []
    encoder = [drop(), nn.Linear(features, hidden), ReLU()]
    head = [drop(), nn.Linear(hidden, classes)]
    if recipe.model == "appnp":
        return encoder + head, [PageRankBlock(recipe.alpha, recipe.edge_dropout) for _ in layers], []
    if recipe.model == "agnn":
        return encoder, [Block(nn.AGNNConv(requires_grad=layer > 0)) for layer in layers], head
    if recipe.model == "gcnii":
        convs = [nn.GCN2Conv(hidden, recipe.alpha, recipe.theta, layer + 1) for layer in layers]
        return encoder, [InitialBlock(conv, drop(), ReLU()) for conv in convs], head
    for _ in layers[2:]:
        encoder += [drop(), nn.Linear(hidden, hidden), ReLU()]
    return (encoder, [], head) if recipe.layers > 1 else ([drop(), nn.Linear(features, classes)], [], [])


def _residual_block(recipe: Recipe, conv: Module, before: Module) -> Block:
    if not (recipe.root_weight or recipe.both_directions):
        return ResidualBlock(conv, before)
    hidden = recipe.hidden
    root = nn.Linear(hidden, hidden, bias=False) if recipe.root_weight else None
    reverse = _conv(recipe, hidden, hidden, last=False) if recipe.both_directions else None
    return BranchedBlock(conv, before, root, reverse)


def _conv(recipe: Recipe, width_in: int, width_out: int, last: bool) -> Module:
    if recipe.model == "gcn":
        return nn.GCNConv(width_in, width_out)
    if recipe.model == "sage":
        return nn.SAGEConv(width_in, width_out)
    layer = {"gat": nn.GATConv, "gatv2": nn.GATv2Conv, "transformer": nn.TransformerConv}[recipe.model]
    heads, width = (recipe.output_heads, width_out) if last else (recipe.heads, width_out // recipe.heads)
    return layer(width_in, width, heads=heads, concat=not last or heads == 1, dropout=recipe.edge_dropout)


class NodeClassifier(torch.nn.Module):
    """Maps raw features and a graph to logits [N, classes]. `inputs` prepares features for `network`.

    Edge weights are divided by `edge_unit`, their mean in training, so that their units do not matter.
    """

    edge_unit: Tensor

    def __init__(
        self, recipe: Recipe, inputs: Scaling | Identities, classes: int, statistics: int = 0
    ) -> None:
        """`statistics` is the number of edge statistics per node that the network reads."""
        super().__init__()
        self.recipe = recipe
        self.inputs = inputs
        if recipe.has_context:
            self.context = Context(statistics, classes if recipe.label_rate else 0)
        self.network = Network(recipe, inputs.width, classes, self.context.width if recipe.has_context else 0)
        self.register_buffer("edge_unit", torch.tensor(1.0))
        self.float()  # like the data, whatever torch's default dtype is

    @staticmethod
    def untrained(recipe: Recipe, data: Data, classes: int) -> "NodeClassifier":
        """A new model for `data`, with weights drawn from torch's generator."""
        inputs: Scaling | Identities
        if data.x is None:
            inputs = Identities.for_recipe(recipe, data.num_nodes)
        else:
            inputs = Scaling(data.x.shape[1]).fit(data.x, recipe.normalize_rows)
        if recipe.edge_statistics:
            statistics = statistics_of(data)
            model = NodeClassifier(recipe, inputs, classes, statistics.shape[1])
            model.context.fit(statistics)
        else:
            model = NodeClassifier(recipe, inputs, classes)
        if data.edge_weight is not None and data.edge_weight.any():
            model.edge_unit.copy_(data.edge_weight.abs().mean(dtype=torch.float64))
        if recipe.learn_edges:
            model.network.adjacency = model.trainable(data)
        return model

    @property
    def knows_nodes(self) -> bool:
        """Whether it reads the labels of the training graph's nodes, or has an embedding for each."""
        return self.recipe.label_rate > 0 or (
            isinstance(self.inputs, Identities) and self.inputs.known_nodes > 0
        )

    def in_units(self, edge_weight: Tensor | None) -> Tensor | None:
        """`edge_weight` [E] as the layers take it: divided by `edge_unit`."""
        if edge_weight is None:
            return None
        return edge_weight.to(self.edge_unit.dtype) / self.edge_unit.to(edge_weight.device)

    def trainable(self, data: Data) -> TrainableAdjacency:
        """New learnable weights for the edges of `data`, which start from its own."""
        return TrainableAdjacency(data.edge_index, data.num_nodes, self.in_units(data.edge_weight)).float()

    def raw_features(self, data: Data) -> Tensor:
        """What `inputs` takes: x [N, F], or for a model without features [N, 2] from `structure_columns`.

        In that case `data.places` [N], if present, says where each node was in training.
        """
        if isinstance(self.inputs, Scaling):
            return data.x
        places = data.get("places", torch.arange(data.num_nodes))
        return structure_columns(data.edge_index, places if self.inputs.known_nodes else places * 0 - 1)

    def hops(self, edge_index: Tensor, edge_weight: Tensor | None, nodes: int) -> list[Hop]:
        """The whole graph for each block, in the form that costs the layers no check."""
        if self.network.adjacency is not None:
            return [Hop(self.network.adjacency)] * len(self.network.blocks)
        pattern = Pattern(edge_index[1], edge_index[0], (nodes, nodes))
        values = self.in_units(edge_weight)
        graph = pattern if values is None else SparseMatrix(pattern, values)
        return [Hop(graph, reverse=graph.T if self.recipe.both_directions else None)] * len(
            self.network.blocks
        )

    def run(self, data: Data, labels: Tensor | None = None) -> Tensor:
        """The differentiable logits [N, classes] of `data`. `labels` [N] are the inputs, -1 where hidden."""
        learned = self.network.adjacency
        if learned is not None and not torch.equal(learned.edge_index, data.edge_index):
            raise ValueError(
                "this model's edge weights belong to its own graph; for another, use train.predict"
            )
        x: Features | WithContext = (features := self.inputs(self.raw_features(data)))
        if self.recipe.has_context:
            x = WithContext(features, self.context(data.get("statistics"), labels))
        return self.network(x, self.hops(data.edge_index, data.edge_weight, data.num_nodes))[0]

    def forward(self, x: Tensor | None, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        """The logits [N, classes] of every node.

        A model without features, or with learned edges, takes its training graph only; `predict` takes newer ones.

        Args:
            x: [N, F] features as they were given to `fit`, or None if there were none.
            edge_index: [2, E] sources above targets.
            edge_weight: [E], in the units of training.
        """
        if self.recipe.has_context:
            raise ValueError("this model reads more than the features; call the ensemble that holds it")
        if isinstance(self.inputs, Identities):
            nodes = self.inputs.known_nodes
        elif x is None:
            raise ValueError(f"this model needs x with {self.inputs.width} features")
        else:
            nodes = len(x)
        return self.run(Data(x=x, edge_index=edge_index, edge_weight=edge_weight, num_nodes=nodes))
