"""Whether a newer graph's features are far from those of training.

A profile holds, for each feature: its median, the share of rows that differ from it, and four quantiles of
those rows. Setting the median aside lets a column that is mostly zeros be judged by its other values.
"""

import base64
from typing import Any

import numpy as np
from scipy.special import bdtrc
from torch import Tensor

from sparsegnn.data.errors import DataError, listed
from sparsegnn.data.limits import MAX_COLUMNS

LEVELS = np.array([0.05, 0.35, 0.65, 0.95])[:, None]
SHIFT = 0.25  # the share of the rows that must have moved
FALSE_ALARM = 1e-3  # over all columns, for a fresh sample of the same distribution
FAR = 10  # times the range of training


def profile(x: Tensor | None) -> dict[str, Any] | None:
    """The profile of x [N, F] as plain data: the rows sampled, and float32 [6, F] in base 64."""
    if x is None or x.shape[1] > MAX_COLUMNS:
        return None
    sample = np.sort(_sample(x), axis=0)
    median = sample[len(sample) // 2]
    below, above = (sample < median).sum(0), (sample > median).sum(0)
    others = below + above
    rank = (LEVELS * others).astype(np.int64)
    rank = np.where(rank < below, rank, rank + len(sample) - others).clip(max=len(sample) - 1)
    figures = np.vstack([median, others / len(sample), np.take_along_axis(sample, rank, 0)])
    return {"rows": len(sample), "figures": base64.b64encode(figures.astype("<f4").tobytes()).decode()}


def _drifted(sample: np.ndarray, trained: dict[str, Any]) -> np.ndarray:
    """The numbers of the columns of `sample` [N, F] that do not fit the profile `trained`."""
    try:
        figures = np.frombuffer(base64.b64decode(trained["figures"]), "<f4").reshape(6, sample.shape[1])
    except ValueError as error:
        raise DataError("the feature encoding lacks a valid 'profile'") from error
    median, share, quantiles = figures[0], figures[1], figures[2:].astype(np.float64)
    slack = 1e-5 * np.abs(figures)  # the same value, saved with fewer digits
    differs = np.abs(sample - median) > slack[0]
    others = differs.sum(0)
    trained_others = np.round(share * trained["rows"])

    def beyond_chance(gap: np.ndarray, old: Any, new: Any) -> np.ndarray:
        """By Hoeffding's inequality, which holds for any distribution."""
        spread = 1 / np.maximum(old, 1e-9) + 1 / np.maximum(new, 1e-9)
        return gap > np.maximum(SHIFT, np.sqrt(np.log(10 * len(median) / FALSE_ALARM) / 2 * spread))

    def share_below(limits: np.ndarray) -> np.ndarray:
        return np.stack([(differs & (sample < limit)).sum(0) for limit in limits]) / others.clip(min=1)

    under = share_below(quantiles - slack[2:])
    up_to = share_below(quantiles + slack[2:] + 1e-30)
    moved = beyond_chance(np.maximum(under - LEVELS, LEVELS - up_to).max(0), trained_others, others)
    moved |= beyond_chance(np.abs(others / len(sample) - share), trained["rows"], len(sample))
    # A few rows are enough when they are of another order of magnitude.
    reach = FAR * np.abs(quantiles - median).max(0)
    far = (np.abs(sample - median) > reach).sum(0)
    moved |= (trained_others >= 10) & (far >= 3) & (2 * far > others)
    return np.flatnonzero(moved)


def drift_warnings(x: Tensor | None, saved: dict[str, Any]) -> list[str]:
    """Warnings that name the columns of x whose categories are new, and those that are far from training's."""
    if x is None:
        return []
    sample = _sample(x)
    plan = saved.get("plan", [])
    names = [step["name"] for step in plan for _ in range(width_of(step))]
    ends = np.cumsum([width_of(step) for step in plan], dtype=np.int64)
    new = [
        step["name"]
        for step, end in zip(plan, ends, strict=True)
        if "blank" in step and _mostly_blank(sample[:, end - width_of(step) : end], step["blank"], len(plan))
    ]
    if saved.get("profile"):
        columns = _drifted(sample, saved["profile"])
    else:  # version 1 has none, but its table columns were scaled to about 1
        columns = np.flatnonzero(np.median(np.abs(sample[:, : len(names)]), axis=0) > FAR)
    found = dict.fromkeys(names[column] if column < len(names) else f"feature {column}" for column in columns)
    moved = [name for name in found if name not in new]
    problems = {
        "most categories were not seen in training, and count as empty": new,
        "values are far from those of training, so check their units and meaning": moved,
    }
    return [f"{problem}: {listed(named)}" for problem, named in problems.items() if named]


def _mostly_blank(one_hot: np.ndarray, expected: float, columns: int) -> bool:
    """Whether far more than the `expected` share of the rows of `one_hot` [N, C] are of no known category."""
    blank = np.count_nonzero(~one_hot.any(1))
    is_most = blank > len(one_hot) * (1 + expected) / 2
    return bool(is_most and bdtrc(blank - 1, len(one_hot), expected) * columns < FALSE_ALARM)


def width_of(step: dict[str, Any]) -> int:
    """The number of features that a step of an encoding's plan makes of its column."""
    return len(step["categories"]) if "categories" in step else 1 + step["flag"]


def _sample(x: Tensor) -> np.ndarray:
    """About a million numbers, so that a mapped file is not read whole."""
    rows = min(len(x), 5000, max(40, 2**20 // max(x.shape[1], 1)))
    chosen = np.sort(np.random.default_rng(0).choice(len(x), rows, replace=False))
    return x[chosen.tolist()].float().cpu().numpy()
