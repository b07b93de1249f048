"""What becomes of each node column: numbers, categories, a vector, or nothing."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from sparsegnn.data.errors import DataError, listed
from sparsegnn.data.tables import vectors
from sparsegnn.data.tables.features import Step, categories, checked, squashed
from sparsegnn.data.tables.leaks import SUSPECT, Leaks
from sparsegnn.data.tables.names import FEW, INDEX, names_an_id
from sparsegnn.data.tables.table import Table

MAX_CATEGORIES = 256
DATE = re.compile(r"(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d? [a-z]{3} \d{4})([ t]\d\d?:.*)?")
_COPY = "left out, as a copy of the label (set a column's type to keep it)"


class Planner:
    """Judges columns by their contents, unless `types` names their type, and then gives the plan."""

    def __init__(self, table: Table, types: dict[int, str], leaks: Leaks, label: int | None) -> None:
        self.table = table
        self.types = types
        self.leaks = leaks
        self.label = label
        self.verdicts: dict[int, str] = {}
        self.steps: dict[int, Step] = {}
        self.vector_of = {column: name for name in table.vectors for column in table.elements(name)}

    def plan(self, columns: list[int], notes: list[str], warnings: list[str]) -> list[Step]:
        """The steps for `columns`. What became of each is added to `notes`, and suspects to `warnings`."""
        names = self.table.names
        pending = []
        text: list[int] = []
        for column in columns:
            kind = self.types.get(column)
            if kind == "vector" and column not in self.vector_of:
                pending += self._elements(column, insist=True)
            elif kind is None and INDEX.fullmatch(names[column]):
                self.verdicts[column] = "left out, as ids"
            else:
                (text if kind == "category" else pending).append(column)
        while pending:  # vectors add columns
            pending = [new for group in self.table.groups(pending) for new in self._judge(group, text)]
        for group in self.table.groups(sorted(text)):
            self._judge_text(group)

        recodings, suspects = self.leaks.verdict()
        recodings |= set(filter(self._is_copy, self.leaks.per_class))
        for column in recodings - self.types.keys():
            self.verdicts[column] = _COPY
            del self.steps[column]
        uses = Counter(names)
        if repeated := [names[column] for column in self.steps if uses[names[column]] > 1]:
            raise DataError(
                f"{self.table.name} has several columns named {repeated[0]!r}; rename all but one"
            )
        notes += [f"{verdict}: {shown}" for verdict, shown in self._grouped(self.verdicts).items()]
        kept = {column: reason for column, reason in suspects.items() if column in self.steps}
        warnings += [
            f"a likely leak: {shown} {reason}; ignore it unless it is known before the label is"
            for reason, shown in self._grouped(kept).items()
        ]
        return [{"name": names[column]} | self.steps[column] for column in sorted(self.steps)]

    def _grouped(self, verdicts: dict[int, str]) -> dict[str, str]:
        groups: dict[str, dict[str, None]] = defaultdict(dict)
        for column in sorted(verdicts):
            groups[verdicts[column]][self.vector_of.get(column, self.table.names[column])] = None
        return {verdict: listed(list(names)) for verdict, names in groups.items()}

    def _is_copy(self, column: int) -> bool:
        """Whether a column has the label's own cells. The same words need no more rows than that to show it."""
        assert self.label is not None
        if "categories" not in self.steps[column] and self.leaks.per_class[column][1] >= SUSPECT:
            return False
        own, labels = (self.table.text(other).take(self.leaks.rows) for other in (column, self.label))
        is_flag = str(own[0]).lower() in ("true", "false", "yes", "no")
        return own.equals(labels) and (not is_flag or self.leaks.per_class[column][1] < SUSPECT)

    def _elements(self, column: int, insist: bool) -> list[int]:
        elements = vectors.expand(self.table, column, insist)
        self.vector_of |= dict.fromkeys(elements, self.table.names[column])
        if insist:
            self.types |= dict.fromkeys(elements, "vector")
        return elements

    def _judge(self, columns: Sequence[int], text: list[int]) -> list[int]:
        """Plan the numeric `columns`, add others to `text`, and return the elements of the vectors among them."""
        table = self.table
        values, is_text = table.numbers(columns)
        counts = (~np.isnan(values)).sum(1).tolist()
        texts = is_text.sum(1).tolist()
        spans = (np.fmax.reduce(values, axis=1) - np.fmin.reduce(values, axis=1)).tolist()
        numeric = []
        elements = []
        for place, column in enumerate(columns):
            name = table.names[column]
            count = counts[place]
            if texts[place] and column not in self.types and name not in table.categorical:
                cell = table.columns[column][int(is_text[place].argmax())].as_py()
                if vectors.may_be_vector(cell) and (found := self._elements(column, insist=False)):
                    elements += found
                    continue
            if name in table.lists:
                self.verdicts[column] = "left out, as lists that are not numbers of one length"
            elif not count and not texts[place]:
                self.verdicts[column] = "left out, as empty"
            elif column in self.types or column in self.vector_of:
                numeric.append(place)
            elif (
                count <= texts[place]
                or names_an_id(name)
                or name in table.categorical
                or (texts[place] and self._is_scale(column, is_text[place]))
            ):
                text.append(column)
            elif (
                count > FEW and not texts[place] and spans[place] == count - 1 and _is_counter(values[place])
            ):
                self.verdicts[column] = "left out, as ids"
            else:
                numeric.append(place)
        own = [columns[place] for place in numeric]
        values = checked(table, own, values[numeric], is_text[numeric])
        self.leaks.add(own, values)
        for column, step in zip(own, _scalings(values), strict=True):
            self.steps[column] = step
            self.verdicts[column] = "vector features" if column in self.vector_of else "numeric features"
        return elements

    def _is_scale(self, column: int, is_text: np.ndarray) -> bool:
        """Whether text among numbers is a level of a short scale, such as 1, 2, 3+, rather than a slip."""
        codes, words = next(categories(self.table, [column]))
        return len(words) <= FEW and bool((np.bincount(codes)[codes[is_text]] > 1).all())

    def _judge_text(self, columns: Sequence[int]) -> None:
        kept = {}
        for column, (codes, words) in zip(columns, categories(self.table, columns), strict=True):
            filled = words != ""  # an empty cell is no category
            counts = np.bincount(codes) * filled
            verdict = (
                None if column in self.types else _reason_to_drop(words, counts, self.table.names[column])
            )
            self.verdicts[column] = verdict or "category features"
            if verdict is None:
                self.steps[column] = _common(words, counts, len(codes), keep_single=column in self.types)
                kept[column] = np.where(filled[codes], codes, np.nan)
        self.leaks.add(list(kept), np.array(list(kept.values())))


def _is_counter(values: np.ndarray) -> bool:
    return bool((np.diff(np.sort(values[~np.isnan(values)])) == 1).all())


def _reason_to_drop(words: np.ndarray, counts: np.ndarray, name: str) -> str | None:
    levels = np.count_nonzero(counts)
    if len(words) == 1:
        return "left out, as constant"
    if all(DATE.fullmatch(word) for word in words if word):
        return "left out, as dates"
    length = "".join(words).count(" ") / len(words) + 1
    if counts.max() == 1 or (levels > FEW and (levels > counts.sum() / 2 or length > 5)):
        return "left out, as ids" if length < 1.2 or names_an_id(name) else "left out, as free text"
    return None


def _common(words: np.ndarray, counts: np.ndarray, rows: int, keep_single: bool) -> Step:
    """The commonest categories, and the share of a fresh sample's rows that would be of none of them."""
    levels = np.count_nonzero(counts)
    common = np.sort(np.argsort(-counts, kind="stable")[: min(levels, MAX_CATEGORIES)])
    repeated = common[counts[common] > 1]
    blank = 1 - int(counts[repeated].sum()) / (rows + 1)
    return {
        "categories": words[common if keep_single or levels <= FEW else repeated].tolist(),
        "blank": blank,
    }


def _scalings(values: np.ndarray) -> list[Step]:
    """For each row: mean 0 and variance 1, after squashing a long tail. Flags and counts keep their zeros."""
    if not len(values):
        return []
    missing = np.isnan(values)
    zero = values == 0
    is_flag = (zero | (values == 1) | missing).all(1)
    is_count = (np.nanmin(values, axis=1) == 0) & (zero.sum(1) / (~missing).sum(1) > 0.9)
    centre = ~(is_flag | is_count)
    largest = np.nanmax(np.abs(values), axis=1)
    deviation = np.nanstd(values, axis=1, keepdims=True)
    centred = (values - np.nanmean(values, axis=1, keepdims=True)) / np.where(deviation, deviation, 1)
    squash = np.zeros(len(values))
    for row in np.flatnonzero(centre & (np.abs(np.nanmean(centred * centred * centred, axis=1)) > 3)):
        squash[row] = np.nanmedian(np.abs(values[row][~zero[row]]))
    values = squashed(values, squash[:, None])
    mean = np.nanmean(values, axis=1)
    shift = np.where(centre, mean, 0.0)
    varies = np.nanmax(values, axis=1) > np.nanmin(values, axis=1)
    scale = np.where(centre & varies, np.nanstd(values, axis=1), np.where(largest, largest, 1.0))
    figures = {
        "squash": squash,
        "shift": shift,
        "scale": scale,
        "fill": (mean - shift) / scale,
        "flag": missing.any(1),
    }
    rows = zip(*(figure.tolist() for figure in figures.values()), strict=True)
    return [dict(zip(figures, row, strict=True)) for row in rows]
