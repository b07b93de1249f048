"""The user's own split: a column of its parts, a mask column for each, or a column of times."""

import re
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from sparsegnn.data.classes import spelling
from sparsegnn.data.errors import DataError, listed, option, phrase
from sparsegnn.data.graph import RawGraph
from sparsegnn.data.splits import TEST, TRAIN, VAL, fifth_of
from sparsegnn.data.tables import names
from sparsegnn.data.tables.files import Request
from sparsegnn.data.tables.ids import factorize
from sparsegnn.data.tables.numbers import NO_NUMBER
from sparsegnn.data.tables.table import Table

NONE, HELD_OUT, OTHER = -1, 3, 4  # held-out rows are the test, unless there is one and no validation
_VERSION_1 = {"train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST, "": NONE}
_VERSION_1 |= dict.fromkeys(("val", "valid", "validation", "dev"), VAL)
WORDS = (
    _VERSION_1 | {"validate": VAL} | dict.fromkeys((*NO_NUMBER, "unused", "unlabelled", "unlabeled"), NONE)
)
WORDS |= dict.fromkeys(
    ("holdout", "hold-out", "hold_out", "heldout", "held-out", "held_out", "eval"), HELD_OUT
)
MAX_SPELLINGS = 100
NUMBERS = {"0": TRAIN, "1": VAL, "2": TEST, "-1": NONE}
FLAGS = dict.fromkeys(("1", "true", "yes", "t", "y"), 1) | dict.fromkeys(
    ("0", "false", "no", "f", "n", ""), 0
)
_MASK_NAME = re.compile(
    r"(is|in|mask)?(train|training|val|valid|validation|dev|test|testing|holdout)(mask|set)?"
)
_SURELY_A_MASK = re.compile(r"(is)?holdout|is(train|test)\w*|\w+mask|mask\w+")


def read_split(raw: RawGraph, table: Table, free: list[int], request: Request) -> set[int]:
    """Give `raw` the masks of the user's split, if any. Returns the columns that hold splits, used or not.

    A split that was not named is looked for among the `free` columns.
    """
    if request.saved is not None:
        try:
            _apply(raw, table, *_remembered(table, free, request))
        except DataError:  # a newer graph need not have a split
            raw.masks = []
        return set()
    time = request.position(table, "split_by_time")
    columns = [table.require_option("split", column) for column in request.options.split]
    if columns and time is not None:
        raise DataError("give either ", option("split", ...), " or ", option("split_by_time", ...))
    given = columns if time is None else [time]
    others = _find(table, [column for column in free if column not in given], settled=bool(given))
    if others and not given:
        given = columns = others.pop(0)
    unused = [column for split in others for column in split]
    if unused:
        raw.notes.append(f"left out, as another split: {listed([table.names[i] for i in unused])}")
    _apply(raw, table, columns, time)
    return {*given, *unused}


def _remembered(table: Table, free: list[int], request: Request) -> tuple[list[int], int | None]:
    """The columns of the split and that of the times, for a graph that is read in a saved encoding."""
    if not request.legacy:
        time = request.position(table, "split_by_time")
        return [table.require_option("split", column) for column in request.column("split") or ()], time
    column = table.conventional(names.SPLIT)
    if column is None or column not in free:
        return [], None
    parts = _coded(table, column, _VERSION_1)
    return [column] if TRAIN in parts and TEST in parts else [], None


def _apply(raw: RawGraph, table: Table, columns: list[int], time: int | None) -> None:
    if time is not None:
        labelled = np.ones(len(table), bool) if raw.y is None else raw.y[: len(table)] >= 0
        parts = _by_time(table, time, labelled, raw.notes)
        raw.encoding["columns"]["split_by_time"] = table.reference(time)
        raw.split_description = (
            f"by time: the oldest nodes by {table.names[time]!r} train, and the newest test"
        )
    elif columns:
        parts = (
            _from_masks(table, columns)
            if len(columns) > 1 or _is_mask(table, columns[0])
            else _from_column(table, columns[0])
        )
        parts[parts == HELD_OUT] = VAL if TEST in parts and VAL not in parts else TEST
        shown = ", ".join(repr(table.names[column]) for column in columns)
        if TRAIN not in parts:
            raise DataError(f"the split in {shown} of {table.name} has no training row")
        raw.encoding["columns"]["split"] = list(map(table.reference, columns))
        raw.notes.append(f"split from column{'s' * (len(columns) > 1)} {shown}")
        if VAL not in parts:
            parts[fifth_of(parts == TRAIN)] = VAL
            raw.notes.append("it names no validation nodes, so a fixed fifth of its training nodes serve")
    else:
        return
    raw.masks = [np.pad(parts == part, (0, raw.nodes - len(table))) for part in (TRAIN, VAL, TEST)]


def _coded(table: Table, column: int, meanings: dict[str, int]) -> np.ndarray:
    codes, distinct = factorize(table.text(column))
    parts = [meanings.get(spelling(cell), OTHER) for cell in distinct[:MAX_SPELLINGS].to_pylist()]
    return np.array([*parts, OTHER])[codes.clip(max=len(parts))]


def _find(table: Table, free: list[int], settled: bool) -> list[list[int]]:
    """The columns of each split among `free`, the likeliest first. Unless `settled`, a doubtful one stops."""
    found: list[list[int]] = []
    for column in free:
        name = names.plain(table.names[column])
        is_named = name in names.SPLIT
        if not is_named and str(table.columns[column][0].as_py()).lower() not in WORDS:
            continue
        parts = set(np.unique(_coded(table, column, WORDS)).tolist()) - {NONE}
        # Under a split's name, one other word beside two of ours is a slip, which `_from_column` reports.
        is_split = len(parts) > 2 or OTHER not in parts if is_named else len(parts) > 1 and OTHER not in parts
        if TRAIN in parts and is_split:
            found.insert(0 if is_named else len(found), [column])
        elif name == "split" and parts and settled:
            found.append([column])
        elif name == "split" and parts:
            raise DataError(
                f"column {table.names[column]!r} of {table.name} does not hold train, val and test; give ",
                option("split", table.reference(column)),
                " if it holds them as 0, 1 and 2, or else ",
                option("ignore", table.reference(column)),
                ", or set its type",
            )
    masks = [column for column in free if _is_mask(table, column)]
    # Alone, a flag called "test", "train" or "valid" may be about anything.
    sure = [column for column in masks if _SURELY_A_MASK.fullmatch(names.plain(table.names[column]))]
    is_whole = len(masks) > 1 and (sure or TRAIN in (_mask_part(table, column) for column in masks))
    if is_whole and np.sum([_coded(table, column, FLAGS) for column in masks], axis=0).max() == 1:
        found.append(masks)
    elif sure:
        found.append(sure)
    return found


def _mask_part(table: Table, column: int) -> int | None:
    named = _MASK_NAME.fullmatch(names.plain(table.names[column]))
    return None if named is None else WORDS[named[2]]


def _is_mask(table: Table, column: int) -> bool:
    return _mask_part(table, column) is not None and OTHER not in _coded(table, column, FLAGS)


def _from_column(table: Table, column: int) -> np.ndarray:
    parts = _coded(table, column, WORDS | NUMBERS)
    if OTHER in parts:
        raise table.error(column, (parts == OTHER).argmax(), "is none of train, val, test, 0, 1, 2 and empty")
    return parts


def _from_masks(table: Table, columns: list[int]) -> np.ndarray:
    """A mask is for the part in its name, or else in its place. One mask alone divides training from test."""
    if len(columns) > 3:
        raise DataError(option("split"), " takes one column, or the masks of training, validation and test")
    parts = np.full(len(table), NONE)
    meant = [_mask_part(table, column) for column in columns]
    for column, part in zip(columns, (TRAIN, VAL, TEST) if None in meant else meant, strict=False):
        flags = _coded(table, column, FLAGS)
        if OTHER in flags:
            raise table.error(column, (flags == OTHER).argmax(), "is neither true nor false, as in a mask")
        if (twice := (flags == 1) & (parts != NONE)).any():
            raise table.error(column, twice.argmax(), "puts the row in a second part of the split")
        parts[flags == 1] = part
    if TRAIN not in meant and None not in meant:
        parts[parts == NONE] = TRAIN
    elif len(columns) == 1:
        parts[parts == NONE] = TEST
    return parts


def _by_time(table: Table, column: int, labelled: np.ndarray, notes: list[str]) -> np.ndarray:
    """60/20/20 of the rows, as nearly as keeping equal times together allows.

    The cuts ignore the labels, unless training or validation would then have none.
    """
    times = _times(table, column)
    dated = ~np.isnan(times)
    for counted in (dated, dated & labelled):
        distinct, counts = np.unique(times[counted], return_counts=True)
        if len(distinct) < 3:
            raise DataError(
                f"column {table.names[column]!r} of {table.name} has fewer than three times to split by"
            )
        share = np.cumsum(counts) / counts.sum()
        first = int(np.abs(share[:-2] - 0.6).argmin())
        second = first + 1 + int(np.abs(share[first + 1 : -1] - 0.8).argmin())
        parts = np.where(dated, np.searchsorted(distinct[[first, second]], times), NONE)
        if TRAIN in parts[labelled] and VAL in parts[labelled]:
            break
    undated = f"; rows without one, in no part: {(~dated).sum():,}" if not dated.all() else ""
    notes.append(f"split by the times in column {table.names[column]!r}{undated}")
    return parts


def _times(table: Table, column: int) -> np.ndarray:
    """Numbers in the order of the times, NaN where there is none."""
    (values,), (is_text,) = table.numbers([column])
    if not is_text.any():
        return values
    codes, distinct = factorize(table.text(column))
    cells = pd.Series(
        pc.if_else(pc.is_in(pc.utf8_lower(distinct), pa.array([*NO_NUMBER, "nat"])), None, distinct)
    )
    with warnings.catch_warnings(action="ignore"):
        first = next(iter(cells.dropna()), "")
        guesses = [guess_datetime_format(first, dayfirst=dayfirst) for dayfirst in (False, True)]
    forms = ["ISO8601"] if re.match(r"\d{4}-\d", first) else [form for form in guesses if form] or ["ISO8601"]
    readings = [pd.to_datetime(cells, format=form, errors="coerce", utc=True) for form in forms]
    failed = [(reading.isna() & cells.notna()).to_numpy() for reading in readings]
    ranks = [
        reading.rank(method="dense").to_numpy()
        for reading, bad in zip(readings, failed, strict=True)
        if not bad.any()
    ]
    advice = "; write dates as 2024-12-31"
    if not ranks:
        raise table.error(
            column, min(failed, key=sum)[codes].argmax(), phrase("is not a time like the others", advice)
        )
    if (differs := (ranks[0] != ranks[-1]) & ~np.isnan(ranks[0])).any():
        raise table.error(
            column, differs[codes].argmax(), phrase("may have the day or the month first", advice)
        )
    return ranks[0][codes]
