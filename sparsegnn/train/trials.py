"""The record of a job: each recipe's training, and what each run came to."""

import math
from dataclasses import dataclass, field

from sparsegnn.train.judge import Scores
from sparsegnn.train.recipes import Recipe
from sparsegnn.train.trainer import Epoch

GRACE_EPOCHS = 80  # before a trial can be stopped for being behind


@dataclass
class Trial:
    """One recipe trained on one run's split."""

    run: int
    recipe: Recipe
    history: list[Epoch] = field(default_factory=list)
    best_epoch: int = 0  # from 1; 0 until an epoch has finite figures
    stop: str = ""  # why it ended: "epochs", "patience", "behind", "time", "diverged" or "interrupted"
    test: float = float("nan")  # of the best epoch's weights, measured once, after training; NaN if undefined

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

    def is_behind(self, leader: float, val_nodes: int) -> bool:
        """Whether it would stay a standard error below the score `leader`, even by repeating its recent gain.

        That gain is the one of the later half of its epochs, which training for as long again seldom beats.
        """
        if len(self.history) < GRACE_EPOCHS:
            return False
        halfway = max(epoch.val_score for epoch in self.history[: len(self.history) // 2])
        hope = self.val + max(0.0, self.val - halfway)
        return hope < leader - standard_error(leader, val_nodes)


@dataclass
class Outcome:
    """What one run's model came to."""

    run: int
    trial: int  # the place, in the job's trials, of the network that counts most
    scores: Scores
    class_weights: list[float]
    baselines: dict[str, Scores] = field(default_factory=dict)
    members: list[tuple[str, float]] = field(default_factory=list)  # of an ensemble, with their weights
    label_free: Scores | None = None  # of the model for other graphs, if that is another model
    label_free_weights: list[float] | None = None  # its class weights


def standard_error(score: float, nodes: int) -> float:
    """Of an accuracy `score` on that many nodes. It serves as a rough one for the other scores too."""
    return math.sqrt(max(0.0, score * (1 - score)) / nodes)
