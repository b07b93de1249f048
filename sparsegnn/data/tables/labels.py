"""The label column of a node table: which cells are classes, and which of them are the same class."""

import re
import shlex
from collections import defaultdict
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparsegnn.data.classes import spelling
from sparsegnn.data.errors import DataError, Wording, listed, option, phrase
from sparsegnn.data.graph import RawGraph
from sparsegnn.data.options import type_option
from sparsegnn.data.tables.files import Request
from sparsegnn.data.tables.ids import factorize, keys
from sparsegnn.data.tables.names import FEW
from sparsegnn.data.tables.numbers import NO_NUMBER, NO_VALUE, decimal_marks, parse
from sparsegnn.data.tables.table import Table

NO_LABEL = ("unknown", "unlabelled", "unlabeled")
DOUBTFUL = ("na", "none", "missing", "-", ".")  # among words, each may be a class: NA is North America
MANY = 50  # up to this many values may be classes, however few rows each has


def read_labels(raw: RawGraph, table: Table, column: int, request: Request, as_written: bool) -> None:
    """Give `raw` its `y` and class names. With `as_written`, each distinct value is a class of its own."""
    name = table.names[column]
    if name in table.lists:
        raise DataError(f"the label column {name!r} of {table.name} holds lists, but a node has one class")
    cells = table.text(column)
    if pa.types.is_floating(table.columns[column].type):
        cells = pc.if_else(pc.equal(cells, "nan"), "", cells)
    codes, distinct = factorize(cells)
    written = distinct.to_pylist()
    blanks = _blanks(written, table, column, request)
    known = np.array([spelling(cell) not in blanks for cell in written])
    values = distinct.filter(known)
    numeric = all(map(decimal_marks, values.to_pylist()))
    names = [
        name.capitalize() if name.lower() in ("true", "false") else normalize("NFC", name)
        for name in (keys(values) if numeric else values).to_pylist()
    ]
    counts = np.bincount(codes)[known]
    if request.saved is None and not as_written:
        names = _commonest_spellings(names, counts, raw.notes)
        if reason := _why_not_classes(names, counts, numeric):
            raise DataError(
                f"the label column {name!r} of {table.name} {reason}; if each value is a class, give ",
                type_option(table.reference(column), "category"),
            )
    raw.class_names = sorted(set(names), key=lambda name: (_as_integer(name) or 0, name))
    number = {name: index for index, name in enumerate(raw.class_names)}
    y = np.full(len(written), -1)
    y[known] = [number[name] for name in names]
    raw.y = np.pad(y[codes], (0, raw.nodes - len(table)), constant_values=-1)
    found = sorted({cell for cell, is_known in zip(written, known, strict=True) if not is_known})
    raw.encoding["unlabelled"] = sorted({*map(spelling, [*found, *request.options.unlabelled])} - {""})
    shown = ", ".join(cell or "empty" for cell in found)
    unlabelled = f"; unlabelled ({shown}): {(y[codes] < 0).sum():,}" if found else ""
    raw.notes.append(f"labels from column {name!r}{unlabelled}")


def _as_integer(name: str) -> int | None:
    return int(name) if re.fullmatch(r"-?\d{1,100}", name) else None


def _blanks(written: list[str], table: Table, column: int, request: Request) -> set[str]:
    """The spellings that mean "no label". Stops at one that may just as well be a class."""
    if request.options.unlabelled:
        return {"", *map(spelling, request.options.unlabelled)}
    cells = {spelling(cell): cell for cell in written}
    words = () if request.legacy else NO_LABEL
    rest = cells.keys() - {*NO_NUMBER, *words}
    numeric = bool(rest) and all(map(decimal_marks, rest))
    blanks = {*(NO_NUMBER if numeric else NO_VALUE), *words}
    if request.saved is not None:
        return {*blanks, *request.remembered("unlabelled", [])} - {*map(spelling, request.saved["classes"])}

    rest = cells.keys() - blanks
    doubtful = [] if "+" in rest else sorted(rest & {*DOUBTFUL})
    if len(rest) == 1:  # one class is nothing to learn
        doubtful += sorted(cells.keys() & {*NO_LABEL})
    negative = [cell for cell in rest if re.match(r"-\d", cell)]
    if len(negative) == 1 and re.fullmatch(r"-(1|9+)", negative[0]) and len(rest) > 2:
        if len(rest) == 3 and negative == ["-1"] and numeric:
            doubtful += negative
        else:
            blanks.add(negative[0])
    if doubtful:
        cell = cells[doubtful[0]]
        meant = [cells[blank] for blank in sorted(cells.keys() & blanks - {"", doubtful[0]})]
        either = phrase(_unlabelled([cell, *meant]), " if it means no label, or ", _unlabelled(meant))
        row = pc.index(table.text(column), cell).as_py()
        raise table.error(column, row, phrase("may or may not be a class; give ", either, " if it is one"))
    return blanks


def _unlabelled(values: list[str]) -> Wording:
    python = option("unlabelled", values if len(values) > 1 else "".join(values)).python
    return Wording(python, " ".join(f"--unlabelled {shlex.quote(value)}" for value in values or [""]))


def _commonest_spellings(names: list[str], counts: np.ndarray, notes: list[str]) -> list[str]:
    groups: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for name, count in zip(names, counts.tolist(), strict=True):
        groups[spelling(name)][name] += count
    if merged := [" = ".join(sorted(group)) for group in groups.values() if len(group) > 1]:
        notes.append(f"spellings of one class, merged: {listed(merged)}")
    chosen = {key: max(sorted(group), key=group.__getitem__) for key, group in groups.items()}
    return [chosen[spelling(name)] for name in names]


def _why_not_classes(names: list[str], counts: np.ndarray, numeric: bool) -> str | None:
    classes, which = np.unique(np.array(names, object), return_inverse=True)
    sizes = np.bincount(which, counts)
    rows = int(counts.sum())
    too_many = len(classes) > max(MANY, rows / 2)
    if numeric and len(classes) > FEW:
        values = parse(pa.chunked_array([classes.tolist()], pa.string()), ".")[0]
        # Class numbers are consecutive, or at least each has its rows. Counts thin out into a tail.
        thin = (sizes == 1).mean() > 0.25 and np.ptp(values) > 2 * len(classes)
        too_many |= thin or (values % 1 != 0).any() or (len(classes) > 2 * MANY and rows < 10 * len(classes))
    if too_many:
        return f"has {len(classes):,} different values in {rows:,} rows, so it holds ids or measurements, not classes"
    if not numeric and (several := _several_labels(classes.tolist())):
        return f"gives a node several labels, as in {several[:60]!r}, but a node has one class"
    return None


def _several_labels(classes: list[str]) -> str | None:
    """A class that lists others: its parts are classes themselves, or come in other places in other lists."""
    parts = {}
    for name in classes:
        inner = name[1:-1] if name[0] + name[-1] in ("[]", "{}", "()") else name  # (0, 10] is one range
        parts[name] = [part.strip(" '\"") for part in re.split(r"[;|,]", spelling(inner))]
    alone = {own[0] for own in parts.values() if len(own) == 1}
    places = defaultdict(set)
    for own in parts.values():
        for place, part in enumerate(own if len(own) > 1 else ()):
            places[part].add(place)
    for name, own in parts.items():
        if len(set(own)) > 1 and (
            alone >= set(own) or all(len(places[part]) > 1 for part in own[-1:] + own[:1])
        ):
            return name
    return None
