"""The reasons to doubt a result, in words."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from sparsegnn.train.baselines import TITLES as BASELINES
from sparsegnn.train.metrics import TITLES, shown
from sparsegnn.train.trials import Trial, standard_error

if TYPE_CHECKING:
    from sparsegnn.train.results import Result

NEARLY_PERFECT = 0.995
FEWEST_FOR_LEAK = 50  # validation nodes
LISTED_CLASSES = 5
LOSS_STILL_FALLING = 0.1  # the share of the validation loss's fall that came in the last fifth of the epochs


def doubts_about(result: "Result") -> Iterator[str]:
    """The data's own warnings, then those about the training and the predictions."""
    yield from result.dataset.warnings
    metric = result.metric
    val_nodes = int(result.split.val.sum())
    features = result.baselines.get("features_only")
    if features is not None and features.val >= NEARLY_PERFECT and val_nodes >= FEWEST_FOR_LEAK:
        yield (
            f"the features alone score {shown(features.val, metric)} on validation; check that none of them "
            "gives the label away"
        )
    y = result.dataset.data.y
    counts = result.predicted.bincount(minlength=len(result.dataset.class_names))
    never = [result.dataset.class_names[label] for label in y[y >= 0].unique().tolist() if not counts[label]]
    if never:
        more = f" and {len(never) - LISTED_CLASSES:,} more" if len(never) > LISTED_CLASSES else ""
        listed = ", ".join(f"{name!r:.60}" for name in never[:LISTED_CLASSES])
        yield f"no node is predicted to be of {'classes' if len(never) > 1 else 'class'} {listed}{more}"
    if _still_improving(result.best, val_nodes):
        cut_short = result.best.stop == "time" or result.settings.model == "auto"
        yield (
            f"{result.best.recipe.name} was still improving at its last epoch, {len(result.history):,}; allow "
            f"more epochs{' and a larger time budget' if cut_short else ''}"
        )
    for name, theirs in result.baselines.items():
        for part, ours, score in ("test", result.test, theirs.test), ("validation", result.val, theirs.val):
            if score > ours + 1e-6:
                yield (
                    f"{BASELINES[name]} beats the model on the {part} nodes, with {TITLES[metric]} "
                    f"{shown(score, metric)} against {shown(ours, metric)}"
                )
                break


def _still_improving(trial: Trial, val_nodes: int) -> bool:
    """Whether the last fifth of the epochs brought more than noise, and the best was at the very end."""
    epochs = len(trial.history)
    if trial.stop not in ("epochs", "time") or trial.best_epoch < 0.9 * epochs or trial.val == 1:
        return False
    earlier = trial.history[: epochs * 4 // 5]
    if not earlier:
        return True
    gain = trial.val - max(epoch.val_score for epoch in earlier)
    loss = trial.history[trial.best_epoch - 1].val_loss
    late_fall = min(epoch.val_loss for epoch in earlier) - loss
    falling = late_fall > LOSS_STILL_FALLING * abs(earlier[0].val_loss - loss)
    return gain > standard_error(trial.val, val_nodes) or falling
