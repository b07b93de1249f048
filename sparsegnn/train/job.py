"""The loop over runs, recipes and epochs."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from sparsegnn.data import Dataset, Split
from sparsegnn.data.errors import option
from sparsegnn.kernels import backend_for
from sparsegnn.train import devices, ranks
from sparsegnn.train.ensemble import Ensemble
from sparsegnn.train.features import SPARSE_WIDTH
from sparsegnn.train.judge import Judge, choose_metric, mean_score
from sparsegnn.train.labelling import graph_of, logits_of
from sparsegnn.train.model import NodeClassifier
from sparsegnn.train.propagation import Propagation
from sparsegnn.train.recipes import Recipe, Settings, TrainError, Traits
from sparsegnn.train.results import Result
from sparsegnn.train.selection import Selection
from sparsegnn.train.structure import is_directed, statistics_of
from sparsegnn.train.trainer import Trainer, trained_tensors
from sparsegnn.train.trials import Outcome, Trial
from sparsegnn.train.views import infer

Progress = Callable[[Trial, float], None]  # a trial, and how many of its epochs are done
Weights = dict[str, torch.Tensor]  # by parameter name

CHECKPOINT_SPACING = 50  # times what one takes to write, which can be longer than a full-batch epoch
COUNTED_SHARE = 0.7  # of the time budget; the rest is slack, so that the clock seldom decides anything
FEWEST_EPOCHS = 100  # that make another recipe worth starting


@dataclass
class State:
    """All that a job has done so far, which is what a checkpoint holds."""

    request: dict[str, Any] = field(default_factory=dict)  # the settings, and hashes of the data
    metric: str = ""  # of all the scores below
    trials: list[Trial] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)  # of the runs that have ended
    kept: dict[int, Weights] = field(
        default_factory=dict
    )  # by trial, of the best of those runs and the current one
    best: Weights = field(default_factory=dict)  # of the last trial's best epoch
    current: Weights = field(default_factory=dict)  # of its last epoch
    adam: dict[int, Weights] = field(default_factory=dict)  # by parameter number
    saved: NodeClassifier | Ensemble | None = (
        None  # the model, if an earlier call finished the job and saved it
    )

    def best_outcome(self) -> Outcome:
        """That of the run that did best on validation."""
        return max(
            self.outcomes, key=lambda outcome: (outcome.scores.val, self.trials[outcome.trial].validation_key)
        )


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
        self.sampled = settings.batch_size is not None
        self.graph = graph_of(dataset)
        self.logits: dict[int, torch.Tensor] = {}  # by trial, of the kept weights that this call trained
        self.model = state.saved  # of the best run, if this call has seen it
        state.metric = state.metric or choose_metric(
            dataset, [self._split(run) for run in range(settings.runs)]
        )
        self.metric = state.metric
        self.sizes = devices.Sizes.of(dataset.data, len(dataset.class_names))
        directed = settings.model == "auto" and is_directed(self.graph.edge_index)
        traits = Traits(dataset.name, directed, self.sizes.dense >= SPARSE_WIDTH)
        recipes = _recipes_for_weights(settings.recipes(traits), dataset)
        self.recipes = ranks.run_on_rank_zero(
            lambda: recipes if self.sampled else devices.recipes_that_fit(recipes, self.sizes, device)
        )
        if settings.model == "auto" or any(recipe.has_context for recipe in recipes):
            self.graph.statistics = statistics_of(self.graph)

    def run(self) -> Result:
        """Train the remaining trials. After Ctrl-C, the result is the best so far and is marked `interrupted`."""
        state = self.state
        try:
            for run in self._unfinished_runs():
                for trial in self._unfinished_trials(run):
                    self._train(trial)
                self._end_run(run)
            return self._result(interrupted=False)
        except KeyboardInterrupt:
            if not state.outcomes and state.kept:  # later, a half-trained run would only drag the mean down
                self._end_run(state.trials[min(state.kept)].run)
            if not state.outcomes:
                raise
            return self._result(interrupted=True)

    def _result(self, interrupted: bool) -> Result:
        state = self.state
        if not state.outcomes:
            raise TrainError(
                "the loss was not finite in the first epoch; check the features, or lower ", option("lr")
            )
        outcome = state.best_outcome()
        if self.model is None:
            place = state.outcomes.index(outcome)
            outcome, self.model = self._conclude(outcome.run)
            state.outcomes[place] = outcome
        model = self.model.to(self.device).eval()
        logits = self.logits.get(outcome.trial) if isinstance(model, NodeClassifier) else None
        return Result(
            model=model,
            logits=logits_of(model, self.graph, self.device, self.sampled) if logits is None else logits,
            outcome=outcome,
            split=self._split(outcome.run),
            outcomes=state.outcomes,
            trials=state.trials,
            dataset=self.dataset,
            settings=self.settings,
            metric=self.metric,
            majority=mean_score(self._judge(outcome.run).majority() for outcome in state.outcomes),
            backend=backend_for(self.device).name,
            interrupted=interrupted,
        )

    def _unfinished_runs(self) -> range:
        ended = self.state.outcomes[-1].run + 1 if self.state.outcomes else 0
        return range(ended, self.settings.runs if self.state.saved is None else 0)

    def _unfinished_trials(self, run: int) -> Iterator[Trial]:
        """Each run searches the recipes anew: another run's validation nodes may be this run's test nodes."""
        earlier = [trial for trial in self.state.trials if trial.run == run]
        for recipe in self.recipes:
            trial = next((t for t in earlier if replace(t.recipe, epochs=recipe.epochs) == recipe), None)
            if trial is None and (epochs := self._affordable_epochs(recipe, run)):
                trial = Trial(run, replace(recipe, epochs=epochs))
                self.state.trials.append(trial)
            if trial is not None and not trial.stop:
                yield trial

    def _end_run(self, run: int) -> None:
        """Record what the run came to, and drop the weights of every run but the best."""
        state = self.state
        if not self._kept(run):
            return
        outcome, model = self._conclude(run)
        state.outcomes.append(outcome)
        if state.best_outcome() is outcome:
            self.model = model
        best = self._kept(state.best_outcome().run)
        state.kept = {place: state.kept[place] for place in best}
        self.logits = {place: self.logits[place] for place in best if place in self.logits}

    def _conclude(self, run: int) -> tuple[Outcome, NodeClassifier | Ensemble]:
        """The run's outcome and its model, from the kept weights of its trials."""
        judge = self._judge(run)
        places = self._kept(run)
        models = [self._restored(place, judge) for place in places]
        logits = [self.logits[place] for place in places]
        propagation = Propagation(self.graph, torch.device("cpu") if self.sampled else self.device)
        selection = Selection(self.graph, judge, propagation, models, logits)
        if self.settings.model == "auto":
            return selection.best_ensemble(
                run, places, use_labels=self.settings.overrides.get("label_rate") != 0
            )
        return selection.named_model(run, places)

    def _kept(self, run: int) -> list[int]:
        return sorted(place for place in self.state.kept if self.state.trials[place].run == run)

    def _restored(self, place: int, judge: Judge) -> NodeClassifier:
        """The network of the trial at `place`, as of its best epoch. Its logits are then in `logits`."""
        model = NodeClassifier.untrained(self.state.trials[place].recipe, self.graph, self.sizes.classes)
        _load_weights(model.to(self.device).eval(), self.state.kept[place])
        if place not in self.logits:
            self.logits[place] = infer(
                model, self.graph, self.device, piecewise=self.sampled, labels=judge.train_labels
            )
        return model

    def _affordable_epochs(self, recipe: Recipe, run: int) -> int:
        """The budget is spent in estimated time, so a seed tries the same recipes on any machine."""
        done = [trial for trial in self.state.trials if trial.run == run]
        budget = self.settings.seconds
        if not done or budget is None or self.settings.model != "auto":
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
        leader = self._leader(trial)
        progress = self.progress or (lambda trial, epochs: None)
        try:
            while not trial.stop:
                if trainer.epochs >= recipe.epochs:
                    trial.stop = "epochs"
                elif recipe.patience and trainer.epochs - trial.best_epoch >= recipe.patience:
                    trial.stop = "patience"
                elif leader and trial.is_behind(leader, len(trainer.val_nodes)):
                    trial.stop = "behind"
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
            if not state.outcomes:
                self._finish(trial, trainer)
            raise
        progress(trial, trainer.epochs)

    def _leader(self, trial: Trial) -> float:
        """The best score among the run's finished trials of the same kind, so that label-free ones race apart."""
        if self.settings.model != "auto" or not trial.recipe.patience:
            return 0.0
        rivals = [self.state.trials[place] for place in self._kept(trial.run)]
        uses_labels = trial.recipe.label_rate > 0
        return max((rival.val for rival in rivals if uses_labels or not rival.recipe.label_rate), default=0.0)

    def _finish(self, trial: Trial, trainer: Trainer) -> None:
        if not trial.best_epoch:
            return
        weights = {name: tensor.cpu() for name, tensor in self.state.best.items()}
        if trial.recipe.batch_norm and trial.stop != "interrupted":
            weights = ranks.broadcast(weights)  # each rank has running statistics of its own
        _load_weights(trainer.model, weights)
        place = next(place for place, other in enumerate(self.state.trials) if other is trial)
        self.logits[place] = trainer.logits().cpu()
        trial.test = self._judge(trial.run).scores(self.logits[place]).test
        self.state.kept[place] = weights

    def _checkpoint(self, trainer: Trainer) -> None:
        start = time.monotonic()
        every_epoch = self.settings.batch_size or trainer.ranks > 1
        if self.save is not None and (every_epoch or start >= self.next_checkpoint):
            self.state.current = trainer.weights
            self.state.adam = trainer.optimizer.state_dict()["state"]
            self.save(self.state)
            self.next_checkpoint = start + CHECKPOINT_SPACING * (time.monotonic() - start)

    def _split(self, run: int) -> Split:
        return self.dataset.split(run, self.settings.seed)

    def _trainer(self, trial: Trial) -> Trainer:
        return Trainer(
            trial.recipe,
            self.graph,
            self._split(trial.run),
            classes=self.sizes.classes,
            metric=self.metric,
            seed=self.settings.seed + trial.run,
            device=self.device,
            batch_size=self.settings.batch_size,
            fanout=self.settings.neighbours,
        )

    def _judge(self, run: int) -> Judge:
        return Judge(self.graph.y, self._split(run), self.sizes.classes, self.metric)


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
    return {name: tensor.detach().clone() for name, tensor in trainer.weights.items()}


@torch.no_grad()
def _load_weights(model: NodeClassifier, weights: Weights) -> None:
    for name, tensor in trained_tensors(model).items():
        tensor.copy_(weights[name])
