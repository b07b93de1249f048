"""What training returns."""

import statistics
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from sparsegnn.data import Dataset, Split
from sparsegnn.data.summary import describe
from sparsegnn.train.model import NodeClassifier
from sparsegnn.train.recipes import Recipe, Settings
from sparsegnn.train.trainer import Epoch


@dataclass
class Trial:
    """One recipe trained on one run's split."""

    run: int
    recipe: Recipe
    history: list[Epoch] = field(default_factory=list)
    best_epoch: int = 0  # from 1; 0 until an epoch has finite figures
    stop: str = ""  # why it ended: "epochs", "patience", "time", "diverged" or "interrupted"
    test: float = float("nan")  # of the best epoch's weights, measured once, after training

    @property
    def val(self) -> float:
        """The validation score of the best epoch, from 0 to 1."""
        return self.history[self.best_epoch - 1].val_score

    @property
    def validation_key(self) -> tuple[float, float]:
        """What trials are compared by: validation figures only."""
        return self.val, -self.history[self.best_epoch - 1].val_loss

    def record(self, epoch: Epoch) -> bool:
        """Add an epoch, and say whether it is the best so far."""
        self.history.append(epoch)
        if not epoch.val_loss < float("inf"):
            self.stop = "diverged"
            return False
        if self.best_epoch:
            best = self.history[self.best_epoch - 1]
            if self.recipe.select == "score" and epoch.val_score != best.val_score:
                return epoch.val_score > best.val_score
            return epoch.val_loss < best.val_loss
        return True


@dataclass
class Result:
    """The scores of every run, and the model that did best on validation.

    Attributes:
        model: In evaluation mode, as of its best epoch. Call it on raw features and `edge_index`.
        logits: `[N, classes]`, that model's output for every node.
        best: The trial that made the model, and `split` its masks.
        runs: For each run, the trial that did best on validation. `trials` has the others too.
        metric: "accuracy", or "roc_auc" for two classes.
        majority: The test score of always answering the commonest training class, averaged over runs.
    """

    model: NodeClassifier
    logits: Tensor
    best: Trial
    split: Split
    runs: list[Trial]
    trials: list[Trial]
    dataset: Dataset
    settings: Settings
    metric: str
    majority: float
    backend: str
    interrupted: bool

    @property
    def scores(self) -> list[float]:
        """The test score of each run, from 0 to 1."""
        return [trial.test for trial in self.runs]

    @property
    def test(self) -> float:
        """The mean test score over the runs, from 0 to 1."""
        return statistics.fmean(self.scores)

    @property
    def test_std(self) -> float:
        """The sample standard deviation of `scores`, or 0 for a single run."""
        return statistics.stdev(self.scores) if len(self.runs) > 1 else 0.0

    @property
    def val(self) -> float:
        """The mean validation score over the runs, from 0 to 1."""
        return statistics.fmean(trial.val for trial in self.runs)

    @property
    def history(self) -> list[Epoch]:
        """The losses, validation score and time of each epoch of the trial that made `model`."""
        return self.best.history

    @property
    def epoch_ms(self) -> float:
        """The median time of an epoch over `runs`, in milliseconds, evaluation included."""
        return statistics.median(epoch.ms for trial in self.runs for epoch in trial.history)

    def summary(self) -> dict[str, Any]:
        """The figures as plain data, as `--json` prints them."""
        return describe(self.dataset) | {
            "model": self.best.recipe.model,
            "recipe": self.best.recipe.name,
            "split": self.split.description,
            "metric": self.metric,
            "test": self.test,
            "test_std": self.test_std,
            "test_scores": self.scores,
            "val": self.val,
            "majority": self.majority,
            "runs": len(self.runs),
            "epochs": len(self.history),
            "best_epoch": self.best.best_epoch,
            "epoch_ms": self.epoch_ms,
            "backend": self.backend,
            "interrupted": self.interrupted,
        }

    def __repr__(self) -> str:
        return f"Result({self.best.recipe.name}, test {self.metric} {self.test:.4f}, runs={len(self.runs)})"


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during training.

    Attributes:
        result: The best model so far.
        saved: Whether it is in `out`. A finished run there is kept instead, beside this job's checkpoint.
    """

    def __init__(self, result: Result, saved: bool = False) -> None:
        super().__init__()
        self.result = result
        self.saved = saved
