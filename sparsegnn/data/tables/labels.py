"""The label and split columns of a node table."""

from unicodedata import normalize

import numpy as np
import pyarrow.compute as pc

from sparsegnn.data.errors import DataError
from sparsegnn.data.splits import TEST, TRAIN, VAL
from sparsegnn.data.tables.ids import factorize, keys
from sparsegnn.data.tables.numbers import NO_NUMBER, NO_VALUE, decimal_marks
from sparsegnn.data.tables.table import Table

PARTS = {"train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST, "": -1}
PARTS |= dict.fromkeys(("val", "valid", "validation", "dev"), VAL)


def read_labels(table: Table, column: int, notes: list[str]) -> tuple[np.ndarray, list[str]]:
    """Each row's class number, -1 if it has none, and the class names in order."""
    codes, distinct = factorize(table.text(column))
    if len(distinct) > max(50, len(codes) / 2):
        raise DataError(
            f"the label column {table.names[column]!r} of {table.path} has {len(distinct):,} different "
            f"values in {len(codes):,} rows, so it holds ids or measurements, not classes"
        )
    cells = distinct.to_pylist()
    numeric = all(decimal_marks(cell) or cell.lower() in NO_NUMBER for cell in cells)
    numeric = numeric and any(map(decimal_marks, cells))
    known = np.array([cell.lower() not in (NO_NUMBER if numeric else NO_VALUE) for cell in cells])
    names = (keys(distinct.filter(known)) if numeric else distinct.filter(known)).to_pylist()
    names = [
        name.capitalize() if name.lower() in ("true", "false") else normalize("NFC", name) for name in names
    ]
    classes = sorted(set(names), key=lambda name: (int(name) if name.lstrip("-").isdecimal() else 0, name))
    number = {name: index for index, name in enumerate(classes)}
    y = np.full(len(cells), -1)
    y[known] = [number[name] for name in names]
    y = y[codes]
    blanks = sorted({cell or "empty" for cell in np.array(cells, object)[~known]})
    unlabelled = f"; unlabelled ({', '.join(blanks)}): {(y < 0).sum():,}" if blanks else ""
    notes.append(f"labels from column {table.names[column]!r}{unlabelled}")
    if "-1" in classes and len(classes) > 2:
        notes.append("the label -1 is a class of its own; an empty cell means unlabelled")
    if len({name.casefold() for name in classes}) < len(classes):
        notes.append("some classes differ only in letter case, and are kept apart")
    return y, classes


def read_split(table: Table, column: int, notes: list[str]) -> np.ndarray | None:
    """Each row's part, -1 if it has none; or None if the column says something else."""
    codes, distinct = factorize(pc.utf8_lower(table.text(column)))
    parts = np.array([PARTS.get(cell, -2) for cell in distinct.to_pylist()])[codes]
    if TRAIN not in parts or TEST not in parts:
        return None
    if -2 in parts:
        raise table.error(column, (parts == -2).argmax(), "is none of train, val, test and empty")
    notes.append(f"split from column {table.names[column]!r}")
    if VAL not in parts:
        parts[np.random.default_rng(0).permutation(np.flatnonzero(parts == TRAIN))[::5]] = VAL
        notes.append("it names no validation nodes, so a fixed fifth of its training nodes serve")
    return parts
