"""One epoch: the optimiser's steps, then the scores on the validation nodes."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch_geometric.data import Data

from sparsegnn.data import Split
from sparsegnn.kernels import backend_for
from sparsegnn.train import ranks
from sparsegnn.train.judge import class_rarity
from sparsegnn.train.metrics import METRICS
from sparsegnn.train.model import NodeClassifier
from sparsegnn.train.recipes import Recipe
from sparsegnn.train.views import SampledGraph, WholeGraph

WARM_UP_CALLS = 3
IGNORED = -100  # a label that `cross_entropy` leaves out


class Captured:
    """Replays a `step` as a CUDA graph: small graphs are bound by kernel launches, and a replay is one launch.

    The step must not synchronise once warm, and may read only tensors that stay in place.
    The first calls are real steps that also compile kernels, sort patterns and create the optimiser's state.
    Each replay draws from the device's generator as it then stands, so dropout is fresh.
    """

    def __init__(self, device: torch.device) -> None:
        self.calls = 0
        self.stream = torch.cuda.Stream(device)
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, step: Callable[[], Tensor]) -> Tensor:
        """The result is overwritten by the next call.

        `step` is not kept: in a cycle with its owner, this graph could be collected during another's capture.
        """
        self.calls += 1
        if self.calls <= WARM_UP_CALLS:
            current = torch.cuda.current_stream(self.stream.device)
            self.stream.wait_stream(current)
            with torch.cuda.stream(self.stream):
                self.result = step()
            current.wait_stream(self.stream)
            return self.result
        if self.graph is None:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=self.stream):
                self.result = step()
            self.graph = graph
        self.graph.replay()
        return self.result


class Epoch(NamedTuple):
    """The figures of one epoch: mean cross-entropy losses, and the validation score from 0 to 1."""

    train_loss: float
    val_loss: float
    val_score: float
    ms: float  # steps and evaluation


class _Batch(NamedTuple):
    seeds: Tensor
    labels: Tensor
    weight: float  # turns this rank's mean loss into its share of the mean over all ranks' seeds
    share: float  # of the epoch's seeds, over all ranks


class Trainer:
    """A new model for `data`, its optimiser, and `epoch()` to advance them.

    Randomness follows from `seed`, the epoch's number and the rank, so resuming needs no generator state.

    Args:
        data: The `data` of a `Dataset`, and `split` its masks.
        classes: Default: the largest label plus one.
        metric: "accuracy", "macro_f1", or for two classes "roc_auc".
        batch_size: Seed nodes per step, over all ranks. Default: the whole graph at once.
        fanout: With `batch_size`, the neighbours to sample for each layer, -1 for all.
    """

    def __init__(
        self,
        recipe: Recipe,
        data: Data,
        split: Split,
        *,
        classes: int | None = None,
        metric: str = "accuracy",
        seed: int = 0,
        device: torch.device | str = "cpu",
        batch_size: int | None = None,
        fanout: Sequence[int] = (),
    ) -> None:
        self.device = torch.device(device)
        self.seed = seed
        self.batch_size = batch_size
        self.epochs = 0
        self.rank = ranks.rank()
        self.ranks = ranks.world_size()
        self.metric = METRICS[metric]
        self._reseed(seed)
        classes = classes or int(data.y.max()) + 1
        self.model = NodeClassifier.untrained(recipe, data, classes)
        _start_at_class_shares(self.model, data.y[split.train].bincount(minlength=classes))
        self.model.to(self.device)
        self.view = (
            WholeGraph(self.model, data, self.device)
            if batch_size is None
            else SampledGraph(self.model, data, self.device, fanout)
        )
        self.y = data.y.to(self.device)
        self.train_nodes, self.val_nodes = (
            mask.nonzero()[:, 0].to(self.view.index_device) for mask in (split.train, split.val)
        )
        self.val_labels = self.y[self.val_nodes]
        self.train_labels = data.y.where(split.train, -1).to(self.view.index_device)  # [N]
        self.shown: Tensor | None = None  # [N], the labels that are inputs in this epoch
        self.view.show(self.train_labels)
        self.full_batch = self._batch(self.train_nodes)
        self.network = ranks.data_parallel(self.model.network)
        self.modules = list(self.model.modules())
        self.parameters = dict(self.model.named_parameters())
        self.weights = trained_tensors(self.model)
        captures = batch_size is None and self.ranks == 1 and self.device.type == "cuda"
        captures = captures and backend_for(self.device).name == "triton"  # the reference kernels synchronise
        self.optimizer = torch.optim.Adam(
            _parameter_groups(self.model), lr=recipe.lr, fused=True, capturable=captures
        )
        self.captured = Captured(self.device) if captures else None

    def epoch(self, on_batch: Callable[[float], None] | None = None) -> Epoch:
        """Train for an epoch and evaluate. `on_batch` gets the share of the mini-batches that is done."""
        start = time.perf_counter()
        self._reseed(hash((self.seed, self.epochs, self.rank)))
        figures = self._epoch(on_batch) if self.captured is None else self.captured(self._epoch)
        train_loss, val_loss, val_score = figures.tolist()
        self.epochs += 1
        return ranks.broadcast(Epoch(train_loss, val_loss, val_score, 1000 * (time.perf_counter() - start)))

    def logits(self) -> Tensor:
        """The model's output [N, classes] for every node, in evaluation mode."""
        self._set_training(False)
        self.view.show(self.train_labels)
        return self.view.infer(torch.arange(len(self.y), device=self.view.index_device))

    def backward(self, batch: _Batch) -> Tensor:
        """Set the gradients to those of the batch's mean loss. Returns this rank's loss."""
        for parameter in self.parameters.values():
            parameter.grad = None
        logits = self.view.training_logits(self.network, batch.seeds)
        if self.shown is None:
            loss = cross_entropy(logits, batch.labels)
        else:  # no node is scored on a label that it was given
            hidden = (self.shown[batch.seeds] < 0).to(self.device)
            total = cross_entropy(logits, batch.labels.where(hidden, IGNORED), reduction="sum")
            loss = total / hidden.sum().clamp(min=1)
        weighted = loss if batch.weight == 1 else loss * batch.weight
        weighted.backward()
        return loss.detach()

    def batches(self) -> list[_Batch]:
        """This rank's part of each step of the coming epoch. Every rank makes the same number of steps."""
        if self.batch_size is None:
            return [self.full_batch]
        generator = torch.Generator().manual_seed(hash((self.seed, self.epochs)))
        order = self.train_nodes[torch.randperm(len(self.train_nodes), generator=generator)]
        return [self._batch(seeds) for seeds in order.split(self.batch_size)]

    def _batch(self, seeds: Tensor) -> _Batch:
        mine = seeds[self.rank :: self.ranks].contiguous()
        weight = len(mine) * self.ranks / len(seeds)
        mine = mine if len(mine) else seeds[:1]  # at weight 0, so that this rank still joins the average
        return _Batch(mine, self.y[mine], weight, len(seeds) / len(self.train_nodes))

    def _epoch(self, on_batch: Callable[[float], None] | None = None) -> Tensor:
        self._set_training(True)
        if label_rate := self.model.recipe.label_rate:
            draws = torch.rand_like(self.train_labels, dtype=torch.float32)
            self.shown = self.train_labels.where(draws < label_rate, -1)
            self.view.show(self.shown)
        batches = self.batches()
        train_loss = None
        for done, batch in enumerate(batches, 1):
            loss = self.backward(batch)
            share = batch.weight * batch.share / self.ranks
            self.optimizer.step()
            loss = loss if share == 1 else loss * share
            train_loss = loss if train_loss is None else train_loss + loss
            if on_batch is not None and self.batch_size is not None:
                on_batch(done / len(batches))
        assert train_loss is not None
        self._set_training(False)
        if label_rate:
            self.view.show(self.train_labels)
        logits = self.view.infer(self.val_nodes)
        labels = self.val_labels
        return torch.stack(
            [ranks.all_reduce_sum(train_loss), cross_entropy(logits, labels), self.metric(logits, labels)]
        )

    def _set_training(self, training: bool) -> None:
        for module in self.modules:  # `train()` and `eval()` would add a tenth to an epoch on a small graph
            module.__dict__["training"] = training

    def _reseed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)


def trained_tensors(model: NodeClassifier) -> dict[str, Tensor]:
    """All that training changes in `model`, by name: its parameters, and the running statistics of batch norm."""
    tensors: dict[str, Tensor] = dict(model.named_parameters())
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            tensors |= module.named_buffers(name)
    return tensors


@torch.no_grad()
def _start_at_class_shares(model: NodeClassifier, counts: Tensor) -> None:
    """With rare classes, the first epochs would otherwise learn nothing but that they are rare."""
    rarity = class_rarity(counts.cpu())
    biases = {
        name: value
        for name, value in model.named_parameters()
        if name.endswith("bias") and value.shape == rarity.shape
    }
    last = list(biases)[-1]
    of_layer = (
        last.rsplit(".", 2)[0] + ".bias"
    )  # a layer's own bias is listed before those of its linear maps
    biases.get(of_layer, biases[last]).sub_(rarity)


def _parameter_groups(model: NodeClassifier) -> list[dict[str, object]]:
    """The parameters, grouped by weight decay. Learned edge weights get none."""
    recipe = model.recipe
    network = model.network
    decay = dict.fromkeys(model.parameters(), recipe.weight_decay)
    if recipe.deep_decay is not None:
        after_first_layer = network.blocks[1:] if network.encoder is None else network.blocks
        decay |= dict.fromkeys(after_first_layer.parameters(), recipe.deep_decay)
    if network.adjacency is not None:
        decay[network.adjacency.raw_weight] = 0.0
    return [
        {"params": [parameter for parameter in decay if decay[parameter] == rate], "weight_decay": rate}
        for rate in dict.fromkeys(decay.values())
    ]
