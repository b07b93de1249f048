"""Learning curves, the confusion matrix and a map of the embeddings, drawn without pyplot or a display."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from sparsegnn.train.folder import atomic
from sparsegnn.train.metrics import TITLES
from sparsegnn.train.results import Result

MOST_CLASSES = 20  # the rarer ones are shown as one
LONGEST_NAME = 28
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # class names are text, whatever dollar signs they hold
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.titlesize": "medium",
}

TSNE_NEIGHBOURS = 15
TSNE_STEPS = 300
TSNE_EXAGGERATED_STEPS = 60


def save(path: Path, draw: Callable[..., Figure], *arguments: Any) -> None:
    """Write the figure `draw(*arguments)` to `path`, in the style of these plots."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(), atomic(path) as draft:
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw(*arguments).savefig(draft, dpi=130)


def curves(result: Result) -> Figure:
    """The losses and the validation score by epoch, with a line at the epoch that was kept."""
    figure = Figure((10, 4), layout="constrained")
    metric = TITLES[result.metric]
    loss, score = figure.subplots(1, 2)
    train_loss, val_loss, val_score, _ = np.array(result.history).T
    epochs = np.arange(1, len(val_loss) + 1)
    marker = "." if len(val_loss) < 30 else ""
    loss.plot(epochs, train_loss, marker=marker, label="training")
    loss.plot(epochs, val_loss, marker=marker, label="validation")
    score.plot(epochs, val_score, "C1", marker=marker, label="validation")
    for axes, name in (loss, "cross-entropy loss"), (score, metric):
        axes.axvline(
            result.best.best_epoch, color="gray", linestyle=":", label=f"kept: epoch {result.best.best_epoch}"
        )
        axes.set(xlabel="epoch", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    on_test = "" if np.isnan(result.best.test) else f", {result.best.test:.3f} on test"
    figure.suptitle(f"{_title(result)}: {metric} {result.best.val:.3f} on validation{on_test}")
    return figure


def confusion(result: Result) -> Figure:
    """True against predicted class, over the test nodes or, if none has a label, the validation nodes."""
    shown, names = _shown_classes(result)
    test = result.scored_nodes
    size = len(names)
    counts = np.zeros((size, size), int)
    np.add.at(
        counts,
        (shown[result.dataset.data.y[test].numpy()], shown[result.predicted[test].numpy()]),
        1,
    )
    share = counts / counts.sum(1, keepdims=True).clip(min=1)
    figure = Figure((5.5 + 0.3 * size, 4.2 + 0.3 * size), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(
        axes.imshow(share, cmap="Blues", vmin=0, vmax=1), label="share of the true class", shrink=0.8
    )
    for row, column in np.argwhere(counts).tolist():
        colour = "white" if share[row, column] > 0.55 else "black"
        axes.text(
            column,
            row,
            f"{counts[row, column]:,}",
            ha="center",
            va="center",
            color=colour,
            size=9 if size < 11 else 8,
        )
    axes.set_xticks(range(size), names)
    if max(map(len, names)) > 3:
        axes.set_xticklabels(names, rotation=40, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(size), names)
    axes.set(xlabel="predicted class", ylabel="true class")
    figure.suptitle(f"{_short(result.dataset.name)}: {counts.sum():,} {result.scored_on} nodes")
    return figure


def embedding(result: Result, nodes: Tensor, points: Tensor) -> Figure:
    """A scatter plot of `nodes` [n] at `points` [n, 2], coloured by class."""
    shown, names = _shown_classes(result)
    palette = matplotlib.colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)])
    labels = result.dataset.data.y[nodes].numpy()
    known = labels >= 0
    across, up = points.numpy().T
    colours = palette[shown[np.where(known, labels, result.predicted[nodes].numpy())]]
    figure = Figure((8.5, 6), layout="constrained")
    axes = figure.subplots()
    axes.scatter(
        across[~known], up[~known], s=14, facecolors="none", edgecolors=colours[~known], linewidths=0.7
    )
    axes.scatter(across[known], up[known], s=14, c=colours[known], linewidths=0)
    keys = [Line2D([], [], marker="o", linestyle="", color=colour) for colour in palette[: len(names)]]
    if not known.all():
        keys.append(Line2D([], [], marker="o", linestyle="", color="gray", fillstyle="none"))
        names = [*names, "unlabelled, as predicted"]
    figure.legend(keys, names, title="true class", loc="outside right center")
    axes.set_axis_off()
    figure.suptitle(
        f"{_title(result)}: t-SNE of the embeddings of {len(nodes):,} of {len(result.logits):,} nodes"
    )
    return figure


def _shown_classes(result: Result) -> tuple[np.ndarray, list[str]]:
    """For each class its place among those shown, and their names."""
    names = short_names(result.dataset.class_names)
    y = result.dataset.data.y.numpy()
    if len(names) <= MOST_CLASSES:
        return np.arange(len(names)), names
    common = np.argsort(-np.bincount(y[y >= 0], minlength=len(names)), kind="stable")[: MOST_CLASSES - 1]
    shown = np.full(len(names), len(common))
    shown[common] = range(len(common))
    return shown, [*(names[number] for number in common), f"{len(names) - len(common):,} others"]


def _title(result: Result) -> str:
    return f"{result.best.recipe.name} on {_short(result.dataset.name)}"


def _short(name: str) -> str:
    name = " ".join(name.split())
    half = LONGEST_NAME // 2
    return name if len(name) <= LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"


def short_names(names: list[str]) -> list[str]:
    """Distinct labels for a plot. Long names lose the start that all share, then their middles."""
    if max(map(len, names)) > LONGEST_NAME:
        shared = os.path.commonprefix([name[:-1] for name in names])  # noqa: RUF071 - these are not paths
        shared = re.sub(r"[^\W_]{1,12}$", "", shared)  # so that no word is cut
        names = [f"…{name[len(shared) :]}" for name in names] if len(shared) > 1 else names
    labels = list(map(_short, names))
    counts = Counter(labels)
    return [f"{label} ({number})" if counts[label] > 1 else label for number, label in enumerate(labels, 1)]


def tsne(x: Tensor) -> Tensor:
    """Points [N, 2] that keep the neighbours of x [N, F].

    It is a small exact t-SNE (van der Maaten and Hinton, 2008), with equal affinity among nearest neighbours,
    that starts from the principal components.
    """
    count = len(x)
    x = x - x.mean(0)
    nearest = (
        torch.cdist(x, x)
        .fill_diagonal_(torch.inf)
        .topk(min(TSNE_NEIGHBOURS, count - 1), largest=False)
        .indices
    )
    affinity = x.new_zeros(count, count).scatter_(1, nearest, 1.0)
    affinity = (affinity + affinity.T) / (2 * nearest.numel())
    left, singular_values, _ = torch.linalg.svd(torch.nn.functional.pad(x, (0, 1)), full_matrices=False)
    points = left[:, :2] * singular_values[:2]
    points = points * 0.01 / points.std().clamp(min=1e-12)
    velocity = x.new_zeros(count, 2)
    for step in range(TSNE_STEPS):
        exaggeration = 8 if step < TSNE_EXAGGERATED_STEPS else 1
        norms = points.square().sum(1, True)
        ones = x.new_ones(count, 1)
        # 1 / (1 + squared distance), as one product
        kernel = torch.cat([points, norms + 1, ones], 1) @ torch.cat([-2 * points, ones, norms], 1).T
        kernel.reciprocal_().fill_diagonal_(0)
        pull = torch.add(affinity, kernel, alpha=-1 / (exaggeration * float(kernel.sum()))).mul_(kernel)
        velocity = 0.85 * velocity + count / 2 * (pull @ points - pull.sum(1, True) * points)
        points = points + velocity
    return points
