"""Columns that give the label away, judged on the training rows alone."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import gammaln

ROWS_PER_CLASS = 5000
CERTAIN = math.log(1e-3)  # the chance, over all columns, that an unrelated one looks the same
SUSPECT = math.log(0.05)


class Leaks:
    """Takes columns as numbers or category codes, and then tells which recode the label and which are suspect."""

    def __init__(self, y: np.ndarray, train: np.ndarray, columns: int) -> None:
        """`train` is a mask over `y`, and `columns` the number that will be judged."""
        rows = np.random.default_rng(0).permutation(np.flatnonzero(train & (y >= 0)))
        order = np.argsort(y[rows], kind="stable")
        rank = np.arange(len(rows)) - np.searchsorted(y[rows][order], y[rows][order])
        self.rows = rows[np.sort(order[rank < ROWS_PER_CLASS])]  # shuffled, so that ties fall in no order
        _, self.y, self.sizes = np.unique(y[self.rows], return_inverse=True, return_counts=True)
        self.by_class = np.argsort(self.y, kind="stable")
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.tries = math.log(max(columns, 1))
        self.suspects: dict[int, str] = {}
        self.per_class: dict[int, tuple[np.ndarray, float]] = {}  # each class's level, and their log chance

    def add(self, columns: Sequence[int], values: np.ndarray) -> None:
        """Judge `columns` by their `values` [K, N], which are NaN where empty."""
        if len(self.sizes) < 2 or not len(columns):
            return
        values = values[:, self.rows]
        grouped = values[:, self.by_class]
        low = np.fmin.reduceat(grouped, self.starts, axis=1)
        high = np.fmax.reduceat(grouped, self.starts, axis=1)
        filled = np.add.reduceat(~np.isnan(grouped), self.starts, axis=1, dtype=np.int64)
        # An empty cell is a level of its own if it goes with whole classes, and otherwise says nothing.
        whole = ((filled == 0) | (filled == self.sizes)).all(1)
        low = np.nan_to_num(low, nan=np.inf)
        constant = ~(high > low).any(1) & (low != low[:, :1]).any(1) & (whole | filled.all(1))
        for place in np.flatnonzero(constant).tolist():
            levels = np.unique(low[place], return_inverse=True)[1]
            counts = np.bincount(levels, self.sizes if whole[place] else filled[place])
            ways = min(len(levels) * math.log(len(counts)), gammaln(len(levels) + 1))
            chance = self.tries + ways + gammaln(counts + 1).sum() - gammaln(counts.sum() + 1)
            self.per_class[columns[place]] = levels, chance
        values = np.nan_to_num(values, nan=np.inf)
        order = np.argsort(values, axis=1, kind="stable")
        for place in np.flatnonzero(self._marks_one_class(grouped)).tolist():
            self.suspects[columns[place]] = "is set for one class only"
        for place in np.flatnonzero(self._predicts(self.y[order])).tolist():
            self.suspects[columns[place]] = "alone gives nearly every training label"

    def verdict(self) -> tuple[set[int], dict[int, str]]:
        """The columns that recode the label, alone or together as one-hot columns do; and why others are suspect."""
        classes = len(self.sizes)
        certain = {column: levels for column, (levels, chance) in self.per_class.items() if chance < CERTAIN}
        recodings = {column for column, levels in certain.items() if levels.max() + 1 == classes}
        coarser = {column: levels for column, levels in certain.items() if column not in recodings}
        if coarser and np.unique(np.stack(list(coarser.values())), axis=1).shape[1] == classes:
            recodings |= coarser.keys()
        constant = [column for column, (_, chance) in self.per_class.items() if chance < SUSPECT]
        return recodings, self.suspects | dict.fromkeys(constant, "is the same within each class")

    def _predicts(self, ordered: np.ndarray) -> np.ndarray:
        """Whether labels, `ordered` by each column's values, change far less often than by chance."""
        rows = len(self.y)
        expected = (rows - 1) * (1 - ((self.sizes / rows) ** 2).sum())
        changes = (ordered[:, 1:] != ordered[:, :-1]).sum(1)
        # So few changes have a chance of about exp(-expected / 2).
        return (changes < 0.15 * expected) & (self.tries - expected / 2 < CERTAIN)

    def _marks_one_class(self, grouped: np.ndarray) -> np.ndarray:
        """Whether all other classes share one value, from which much of one class differs, as "fraud date" would."""
        grouped = np.nan_to_num(grouped, nan=np.inf)
        marks = np.zeros(len(grouped), bool)
        for start in self.starts[:2]:  # one of two classes is not the marked one
            differing = np.add.reduceat(
                grouped != grouped[:, start, None], self.starts, axis=1, dtype=np.int64
            )
            most = differing.max(1)
            size = self.sizes[differing.argmax(1)]
            chance = self.tries + math.log(len(self.sizes)) + most * np.log(size / len(self.y))
            marks |= (most == differing.sum(1)) & (most >= np.maximum(30, size / 3)) & (chance < CERTAIN)
        return marks
