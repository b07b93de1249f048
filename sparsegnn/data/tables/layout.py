"""The separator, header and first row of a text table, judged from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from sparsegnn.data.errors import DataError
from sparsegnn.data.limits import MAX_COLUMNS, MAX_ROW_BYTES
from sparsegnn.data.tables.names import plain
from sparsegnn.data.tables.numbers import FAILED_FORMULA, NO_NUMBER, decimal_marks, proven_decimal

BLANKS = " \t"  # as a separator: any run of spaces and tabs
COMMENT = r"^(#|%(\s|%|$)|```)"
COMMENT_AMONG_HASHTAGS = r"^([#%](\s|[#%]|$)|```)"
HEADER_ROWS = 30  # how far down a header is looked for
SAMPLE_COLUMNS = 2000  # how many of a row's cells are looked at, half of them at each end
LONE_QUOTE = r'(?m)(^|\t)"([^"\t\n]|"")*($|\t|"[^"\t\n])'  # it starts a cell, but does not enclose it


class Hints(NamedTuple):
    """What is known about a text table before it is read."""

    header: bool | None
    known: Collection[str]  # plain names that mark a header
    hashtags: bool | None  # whether ids may start with "#"
    of_edges: bool
    legacy: bool  # as for an encoding of version 1: "#" always starts a comment, and a quote always quotes
    separator: str | None = None


class Row(NamedTuple):
    """One row of a text table. With a quoted line break it spans several lines."""

    end: int  # the number of lines up to its end
    cells: list[str]


@dataclass
class Layout:
    """How a text table is written: what separates its cells, and where its header and data are."""

    separator: str
    skip: int  # lines above the first row of data
    width: int
    names: list[str] | None
    comment: str  # matches the first cell of a comment that is as wide as the table
    remark: str | None  # matches a last cell that ends in a comment
    hashtags: bool
    titles: int  # rows above the header that are neither empty nor comments
    unsure: bool  # the first row is all text, like the others, and may yet be a header
    decimal: str | None


def find_layout(lines: list[str], hints: Hints) -> Layout:
    """The layout of the table that starts with `lines`."""
    header, known, hashtags = hints[:3]
    spaces = " " if any('"' in line for line in lines if not re.match(COMMENT, line)) else BLANKS
    separators = hints.separator or ("\t", ";", ",", "|", spaces)
    splits = {separator: _split(lines, separator, hints.legacy) for separator in separators}
    separator = max(splits, key=lambda separator: _fit(splits[separator], separator))
    filled = splits[separator]
    if any(len(row.cells) > MAX_COLUMNS + 2 for row in filled):  # beside an id and a label
        raise DataError(f"it has more than the limit of {MAX_COLUMNS:,} columns")
    if hashtags is None:
        first, second = (
            [row for row in filled if re.match(r"#\w", "".join(row.cells[i : i + 1]))] for i in (0, 1)
        )
        hashtags = bool(second) or len(first) > max(2, 0.9 * len(filled))
    comment = COMMENT_AMONG_HASHTAGS if hashtags else COMMENT
    rows = _without(filled, comment)
    width = _usual_width(rows or _without(filled, COMMENT_AMONG_HASHTAGS))
    full = [row for row in rows if len(row.cells) == width]
    if not hints.legacy and separator not in (BLANKS, " ") and 0 not in _numeric_columns(full)[:1]:
        comment = COMMENT_AMONG_HASHTAGS
        rows = _with_marked_rows(rows, filled, width)
    if not rows:
        raise DataError("it has no rows")
    numeric = _numeric_columns([row for row in rows if len(row.cells) == width])
    above = _first_data_row(rows, width, numeric)
    at = None if header is False else _named_header(rows, width, known)
    if at is None and header is not False:
        at = _fullest(rows[:above], width)
    if at is None and (header or rows[above].cells == ["", *map(str, range(width - 1))]):
        at = above
    if header is False:
        above = next(i for i, row in enumerate(rows) if len(row.cells) == width)
    if at is not None:
        names = rows[at].cells
        skip = rows[at].end
        titles = at
    else:
        before = [row for row in filled if row.end < rows[above].end]
        names = None
        skip = before[-1].end if before else 0
        titles = above
        if before and re.match(COMMENT, before[-1].cells[0]) and header is None:
            names = _commented_header(before[-1].cells, separator, width)
    for row in rows[:titles]:
        if len(row.cells) > 1 and all(map(decimal_marks, row.cells)):  # no title, but a short or long row
            raise uneven_row(row.end, len(row.cells), width)
    unsure = header is None and at is None and not numeric
    decimal = proven_decimal(cell for row in rows[titles:] for cell in _sampled(row.cells))
    remark = None
    if hints.legacy or hints.of_edges or separator == BLANKS:
        # Only after numbers: elsewhere it may be text.
        remark = r"^([\d\s.,eE+-]*\d)\s+#" + (".*" if hints.legacy or separator == BLANKS else r"\s.*")
    return Layout(separator, skip, width, names, comment, remark, hashtags, titles, unsure, decimal)


def has_literal_quotes(text: str, width: int) -> bool:
    """Whether tab-separated `text` has a quote that is part of its cell, as in rows that are whole without it."""
    if '"' not in text or not pc.match_substring_regex(pa.scalar(text), LONE_QUOTE).as_py():
        return False
    quoted = (line for line in text.split("\n") if '"' in line and not re.match(COMMENT, line))
    return all(line.count("\t") == width - 1 for line in quoted)


def uneven_row(row: int, cells: int, width: int) -> DataError:
    """The error for row number `row`, which has `cells` cells in a table of `width` columns."""
    return DataError(f"row {row} has {cells} cell{'' if cells == 1 else 's'}, but most rows have {width}")


def _split(lines: list[str], separator: str, legacy: bool) -> list[Row]:
    """The rows that are not empty."""
    if separator == BLANKS:
        rows = [Row(end, re.split(r"\s#\s", line.lstrip())[0].split()) for end, line in enumerate(lines, 1)]
        return [row for row in rows if row.cells]
    tabs = Counter(line.count("\t") for line in lines if line.strip()).most_common(1) or [(0, 0)]
    literal = separator == "\t" and not legacy and has_literal_quotes("".join(lines), tabs[0][0] + 1)
    reader = csv.reader(
        (
            line.replace('"', "") if line[0] == "#" and (legacy or line.count('"') % 2) else line
            for line in lines
        ),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
    )
    marks = '"' if literal else ""
    limit = csv.field_size_limit(2 * MAX_ROW_BYTES)
    try:
        rows = [Row(reader.line_num, [cell.strip().strip(marks) for cell in cells]) for cells in reader]
    except csv.Error:
        return []
    finally:
        csv.field_size_limit(limit)
    return [row for row in rows if any(row.cells)]


def _without(rows: list[Row], comment: str) -> list[Row]:
    return [
        row for row in rows if not re.match(comment, row.cells[0]) or re.match(FAILED_FORMULA, row.cells[0])
    ]


def _with_marked_rows(rows: list[Row], filled: list[Row], width: int) -> list[Row]:
    """`rows`, and those of the right width whose first cell is a word such as "#1 Pizza" or "#rust".

    Above all other rows that is more likely a comment, unless it is a number or is seen again.
    """
    ends = {row.end for row in rows}
    start = min(ends, default=0)
    uses = Counter(cell for row in filled for cell in row.cells[:3])
    return [
        row
        for row in _without(filled, COMMENT_AMONG_HASHTAGS)
        if row.end in ends
        or (
            len(row.cells) == width
            and (row.end > start or row.cells[0][1:2].isdigit() or uses[row.cells[0]] > 1)
        )
    ]


def _sampled(cells: Any) -> Any:
    half = SAMPLE_COLUMNS // 2
    return cells if len(cells) <= SAMPLE_COLUMNS else [*cells[:half], *cells[-half:]]


def _usual_width(rows: list[Row]) -> int:
    return next(iter(Counter(len(row.cells) for row in reversed(rows)).most_common(1)), (0, 0))[0]


def _fit(rows: list[Row], separator: str) -> float:
    """The share of rows that `separator` splits into the usual number of cells."""
    rows = [row for row in rows if not re.match(COMMENT_AMONG_HASHTAGS, row.cells[0])]
    if not rows or (width := _usual_width(rows)) == 1:
        return 0.01 if separator == "," else 0.0  # a single column is taken for CSV
    share = sum(len(row.cells) == width for row in rows) / len(rows)
    # "1 2 0,5" splits evenly at commas too, but only spaces leave nothing but numbers.
    if separator == "," and all(
        re.fullmatch(r"[\d.-]+( +[\d.-]+)+", row.cells[0]) for row in rows[1:] or rows
    ):
        return share / 4
    return share / 2 if separator in BLANKS and separator != "\t" and share < 1 else share


def _numeric_columns(rows: list[Row]) -> list[int]:
    lower = [row.cells for row in rows[min(len(rows) // 2, HEADER_ROWS) :][:50]]
    columns = {
        i: [row[i] for row in lower if row[i].lower() not in NO_NUMBER]
        for i in _sampled(range(len(lower[0]) if lower else 0))
    }
    return [i for i, cells in columns.items() if sum(map(bool, map(decimal_marks, cells))) > 0.8 * len(cells)]


def _first_data_row(rows: list[Row], width: int, numeric: list[int]) -> int:
    """A row with only its first cell filled is a title if a header follows, and otherwise data."""
    start = 0
    for place, row in enumerate(rows):
        if _above_data(row, width, numeric):
            start = place + 1 if start == place or len(row.cells) == width else start
        elif any(row.cells[1:]) or width == 1:
            break
    return min(start, len(rows) - 1)


def _above_data(row: Row, width: int, numeric: list[int]) -> bool:
    """Whether `row` is a title or a header: of another width, or with only text where numbers belong."""
    if len(row.cells) != width:
        return True
    cells = [row.cells[i] for i in numeric if row.cells[i].lower() not in NO_NUMBER]
    return bool(cells) and not any(map(decimal_marks, cells))


def _fullest(rows: list[Row], width: int) -> int | None:
    counts = [(sum(map(bool, row.cells)), i) for i, row in enumerate(rows) if len(row.cells) == width]
    count, at = max(counts, default=(0, 0))
    return at if count >= min(width, 2) else None


def _named_header(rows: list[Row], width: int, known: Collection[str]) -> int | None:
    """The row with the most known names. A word that recurs below it is a value, not a name."""
    uses = Counter(cell for cells in {tuple(row.cells) for row in rows} for cell in _sampled(cells))
    best = 0
    at = None
    for i, row in enumerate(rows[:HEADER_ROWS]):
        hits = sum(uses[cell] == 1 and plain(cell) in known for cell in _sampled(row.cells))
        is_first = all(len(above.cells) != width or not any(above.cells[1:]) for above in rows[:i])
        if len(row.cells) == width and hits > best and (hits > 1 or is_first):
            best = hits
            at = i
    return at


def _commented_header(cells: list[str], separator: str, width: int) -> list[str] | None:
    """The names in a line such as "# source,target"."""
    names = [cells[0].lstrip("#% "), *cells[1:]]
    names = names[1:] if separator in BLANKS and len(names) > width and not names[0] else names
    return names if len(names) == width and not any(map(decimal_marks, names)) else None
