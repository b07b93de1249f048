"""The loop over runs, recipes and epochs."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import attrgetter
from typing import Any

import torch

from sparsegnn.data import Dataset, Split
from sparsegnn.data.errors import option
from sparsegnn.kernels import backend_for
from sparsegnn.train import devices, ranks
from sparsegnn.train.model import NodeClassifier
from sparsegnn.train.recipes import Recipe, Settings, TrainError
from sparsegnn.train.results import Result, Trial
from sparsegnn.train.trainer import Trainer
from sparsegnn.train.views import infer

Progress = Callable[[Trial, float], None]  # a trial, and how many of its epochs are done
Weights = dict[str, torch.Tensor]  # by parameter name

CHECKPOINT_SPACING = 50  # times what one takes to write, which can be longer than a full-batch epoch
COUNTED_SHARE = 0.6  # of the time budget; the rest is slack, so that the clock seldom decides anything
FEWEST_EPOCHS = 100  # that make another recipe worth starting


@dataclass
class State:
    """All that a job has done so far, which is what a checkpoint holds."""

    request: dict[str, Any] = field(default_factory=dict)  # the settings, and hashes of the data
    trials: list[Trial] = field(default_factory=list)
    kept: Weights = field(default_factory=dict)  # of the best finished trial
    best: Weights = field(default_factory=dict)  # of the last trial's best epoch
    current: Weights = field(default_factory=dict)  # of its last epoch
    adam: dict[int, Weights] = field(default_factory=dict)  # by parameter number
    finished: bool = False  # and saved, by an earlier call

    def scored(self) -> list[Trial]:
        """The trials that have ended with a test score."""
        return [trial for trial in self.trials if not math.isnan(trial.test)]


class Job:
    """Trains every trial that `state` does not yet hold. `save` is called whenever the job could resume."""

    def __init__(
        self,
        dataset: Dataset,
        settings: Settings,
        device: torch.device,
        state: State,
        save: Callable[[State], None] | None,
        progress: Progress | None,
    ) -> None:
        self.dataset = dataset
        self.settings = settings
        self.device = device
        self.state = state
        self.save = save
        self.progress = progress
        self.next_checkpoint = -float("inf")
        self.logits: torch.Tensor | None = None  # of the kept weights, unless those came from a checkpoint
        self.metric = _choose_metric(dataset, [self._split(run) for run in range(settings.runs)])
        self.sizes = devices.Sizes.of(dataset.data, len(dataset.class_names))
        recipes = _recipes_for_weights(settings.recipes(dataset.name), dataset)
        self.recipes = ranks.run_on_rank_zero(
            lambda: recipes if settings.batch_size else devices.recipes_that_fit(recipes, self.sizes, device)
        )

    def run(self) -> Result:
        """Train the remaining trials. After Ctrl-C, the result is the best so far and is marked `interrupted`."""
        interrupted = False
        try:
            for trial in self._unfinished():
                self._train(trial)
        except KeyboardInterrupt:
            if not self.state.scored():
                raise
            interrupted = True
        scored = self.state.scored()
        if not scored:
            raise TrainError(
                "the loss was not finite in the first epoch; check the features, or lower ", option("lr")
            )
        by_validation = attrgetter("validation_key")
        best = max(scored, key=by_validation)
        runs = [max(trials, key=by_validation) for _, trials in groupby(scored, attrgetter("run"))]
        data = self.dataset.data
        split = self._split(best.run)
        model = NodeClassifier.untrained(best.recipe, data, self.sizes.classes).to(self.device).eval()
        _load_weights(model, self.state.kept)
        if self.logits is None:
            self.logits = infer(model, data, self.device, piecewise=self.settings.batch_size is not None)
        return Result(
            model=model,
            logits=self.logits,
            best=best,
            split=split,
            runs=runs,
            trials=self.state.trials,
            dataset=self.dataset,
            settings=self.settings,
            metric=self.metric,
            majority=statistics.fmean(self._majority(self._split(trial.run)) for trial in runs),
            backend=backend_for(self.device).name,
            interrupted=interrupted,
        )

    def _unfinished(self) -> Iterator[Trial]:
        """Each run searches the recipes anew: another run's validation nodes may be this run's test nodes."""
        if self.state.finished:
            return
        for run in range(self.settings.runs):
            earlier = [trial for trial in self.state.trials if trial.run == run]
            for recipe in self.recipes:
                trial = next((t for t in earlier if replace(t.recipe, epochs=recipe.epochs) == recipe), None)
                if trial is None and (epochs := self._affordable_epochs(recipe, run)):
                    trial = Trial(run, replace(recipe, epochs=epochs))
                    self.state.trials.append(trial)
                if trial is not None and not trial.stop:
                    yield trial

    def _affordable_epochs(self, recipe: Recipe, run: int) -> int:
        """The budget is spent in estimated time, so a seed tries the same recipes on any machine."""
        done = [trial for trial in self.state.trials if trial.run == run]
        budget = self.settings.seconds
        if not done or budget is None:
            return recipe.epochs
        train_nodes = int(self._split(run).train.sum())

        def seconds(recipe: Recipe) -> float:
            return devices.epoch_seconds(
                recipe, self.sizes, train_nodes, self.settings.neighbours, self.device
            )

        left = COUNTED_SHARE * budget - sum(seconds(trial.recipe) * len(trial.history) for trial in done)
        epochs = min(recipe.epochs, int(left / seconds(recipe)))
        return epochs if epochs >= min(recipe.epochs, FEWEST_EPOCHS) and self._seconds_left(run) > 0 else 0

    def _seconds_left(self, run: int) -> float:
        spent = sum(epoch.ms for trial in self.state.trials if trial.run == run for epoch in trial.history)
        return (self.settings.seconds or float("inf")) - spent / 1000

    def _train(self, trial: Trial) -> None:
        state = self.state
        trainer = self._trainer(trial)
        recipe = trial.recipe
        if trial.history:
            _load_weights(trainer.model, state.current)
            trainer.optimizer.load_state_dict(trainer.optimizer.state_dict() | {"state": state.adam})
            trainer.epochs = len(trial.history)
        seconds_left = self._seconds_left(trial.run)
        progress = self.progress or (lambda trial, epochs: None)
        try:
            while not trial.stop:
                if trainer.epochs >= recipe.epochs:
                    trial.stop = "epochs"
                elif recipe.patience and trainer.epochs - trial.best_epoch >= recipe.patience:
                    trial.stop = "patience"
                elif seconds_left <= 0:
                    trial.stop = "time"
                else:
                    epoch = trainer.epoch(lambda share: progress(trial, trainer.epochs + share))
                    seconds_left -= epoch.ms / 1000
                    if trial.record(epoch):
                        state.best = _copy_weights(trainer)
                        trial.best_epoch = trainer.epochs
                    if not trial.stop:
                        ranks.run_on_rank_zero(lambda: self._checkpoint(trainer))
                        progress(trial, trainer.epochs)
            self._finish(trial, trainer)
        except KeyboardInterrupt:
            trial.stop = "interrupted"
            if trial.run == 0:  # later, a half-trained run would only drag the mean down
                self._finish(trial, trainer)
            raise
        progress(trial, trainer.epochs)

    def _finish(self, trial: Trial, trainer: Trainer) -> None:
        if not trial.best_epoch:
            return
        _load_weights(trainer.model, self.state.best)
        logits = trainer.logits()
        test = trainer.test_nodes
        score = float(trainer.metric(logits[test], trainer.y[test]))
        if all(trial.validation_key > other.validation_key for other in self.state.scored()):
            self.logits = logits.cpu()
            self.state.kept = self.state.best
        trial.test = score

    def _checkpoint(self, trainer: Trainer) -> None:
        start = time.monotonic()
        every_epoch = self.settings.batch_size or trainer.ranks > 1
        if self.save is not None and (every_epoch or start >= self.next_checkpoint):
            self.state.current = dict(trainer.parameters)
            self.state.adam = trainer.optimizer.state_dict()["state"]
            self.save(self.state)
            self.next_checkpoint = start + CHECKPOINT_SPACING * (time.monotonic() - start)

    def _split(self, run: int) -> Split:
        return self.dataset.split(run, self.settings.seed)

    def _trainer(self, trial: Trial) -> Trainer:
        return Trainer(
            trial.recipe,
            self.dataset.data,
            self._split(trial.run),
            classes=self.sizes.classes,
            metric=self.metric,
            seed=self.settings.seed + trial.run,
            device=self.device,
            batch_size=self.settings.batch_size,
            fanout=self.settings.neighbours,
        )

    def _majority(self, split: Split) -> float:
        if self.metric == "roc_auc":
            return 0.5
        y = self.dataset.data.y
        return float((y[split.test] == y[split.train].bincount().argmax()).double().mean())


def _choose_metric(dataset: Dataset, splits: list[Split]) -> str:
    """ROC AUC for two classes, if it is defined on every validation and test set."""
    y = dataset.data.y
    if len(y[y >= 0].unique()) < 2:
        raise TrainError(
            f"every labelled node of {dataset.name} has the same class, so there is nothing to learn"
        )
    both = len(dataset.class_names) == 2 and all(
        y[mask].unique().numel() == 2 for split in splits for mask in split[1:3]
    )
    return "roc_auc" if both else "accuracy"


def _recipes_for_weights(recipes: list[Recipe], dataset: Dataset) -> list[Recipe]:
    """Learned weights start above 0, and degrees and attention need at least 0. A mean takes any weight."""
    weight = dataset.data.edge_weight
    if weight is None or (weight > 0).all():
        return recipes
    edge = int(weight.argmin())
    usable = [recipe for recipe in recipes if weight[edge] == 0 or recipe.model in ("sage", "mlp")]
    if usable and not usable[0].learn_edges:
        return usable
    source, target = dataset.node_ids[dataset.data.edge_index[:, edge].tolist()]
    problem = f"the edge from {source} to {target} weighs {weight[edge]:g}, but "
    if usable:
        raise TrainError(problem, option("learn_edges", True), " needs weights above 0")
    raise TrainError(problem, "only sage takes negative weights")


def _copy_weights(trainer: Trainer) -> Weights:
    return {name: parameter.detach().clone() for name, parameter in trainer.parameters.items()}


@torch.no_grad()
def _load_weights(model: NodeClassifier, weights: Weights) -> None:
    for name, parameter in model.named_parameters():
        parameter.copy_(weights[name])
