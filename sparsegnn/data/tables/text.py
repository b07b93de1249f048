"""From a text file to a table of trimmed cells, block by block."""

import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sparsegnn.data.errors import DataError
from sparsegnn.data.limits import MAX_DENSE_BYTES, MAX_ROW_BYTES
from sparsegnn.data.tables.layout import (
    BLANKS,
    COMMENT,
    Hints,
    Layout,
    find_layout,
    has_literal_quotes,
    uneven_row,
)
from sparsegnn.data.tables.numbers import FAILED_FORMULA
from sparsegnn.data.tables.table import Table

BLOCK = MAX_ROW_BYTES  # characters parsed at once, and the limit on a row
BLOCK_PER_COLUMN = 1024  # Arrow has a cost for each column of each block
SAMPLE_LINES = 200
FREE_LINES = 20_000  # the comments in a block, beyond nine for each row
FREE_TEXT = 2**24  # the characters of comments and empty lines, beyond 16 for each byte of data

Opener = Callable[[], Any]


def read_text(path: Path, opener: Opener, hints: Hints, encoding: str | None) -> Table:
    """The table in the bytes that `opener` streams. They are Unicode, unless `encoding` names another."""
    with opener() as file:
        marked = json.detect_encoding(file.read(4))
    encoding = encoding if encoding and marked == "utf-8" else marked  # a byte-order mark outranks the option
    start = next(_blocks(opener, encoding, 0, BLOCK), "")
    layout = find_layout(io.StringIO(start).readlines(BLOCK)[:SAMPLE_LINES], hints)
    names = layout.names or [str(position) for position in range(layout.width)]
    table = Table(str(path), names, [], has_header=bool(layout.names), unsure=layout.unsure)
    table.hashtags = layout.hashtags
    table.likely_decimal = layout.decimal
    table.semicolons = layout.separator == ";"
    chunks = []
    comments = 0
    size = 0
    characters = 0
    first = layout.skip + 1
    for block in _blocks(
        opener, encoding, layout.skip, max(BLOCK, BLOCK_PER_COLUMN * layout.width * (layout.width > 8))
    ):
        cells, rows, count = _cells(block, layout, first, hints.legacy)
        first += count
        is_comment = _starts_like(cells[0], layout.comment) & ~_starts_like(cells[0], FAILED_FORMULA)
        if not hints.legacy and is_comment.any() and (quoted := re.findall(r'(?m)^"([#%][^"]*)"', block)):
            is_comment &= ~pc.is_in(cells[0], pa.array(quoted)).to_numpy(zero_copy_only=False)
        is_empty = np.ones(len(rows), bool)
        for cell in cells:
            if not (is_empty := is_empty & (pc.binary_length(cell).to_numpy() == 0)).any():
                break
        if not (keep := ~is_comment & ~is_empty).all():
            mask = pa.array(keep)
            cells = [cell.filter(mask) for cell in cells]
            rows = rows[keep]
            comments += is_comment.sum()
        size += sum(cell.get_total_buffer_size() for cell in cells)
        characters += len(block)
        if size > MAX_DENSE_BYTES:
            raise DataError(f"it holds more than the limit of {MAX_DENSE_BYTES >> 30} GiB of text")
        if characters > FREE_TEXT + 16 * size:
            raise _mostly_comments()
        if len(rows):
            chunks.append(cells)
            table.rows.append(range(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else rows)
    table.columns = [pa.chunked_array(column, pa.string()) for column in zip(*chunks, strict=True)]
    if layout.titles:
        table.notes.append(f"{path.name}: rows above the table, skipped: {layout.titles:,}")
    if comments:
        table.notes.append(f"{path.name}: comment lines among the rows, skipped: {comments:,}")
    return table


def _mostly_comments() -> DataError:
    return DataError("it is almost all comments and empty lines, far more than the limit")


def _cells(block: str, layout: Layout, first: int, legacy: bool) -> tuple[list[pa.Array], np.ndarray, int]:
    """The columns of a block, the number of each row, and a count of rows that includes those skipped.

    Most empty rows and comments remain.
    """
    if layout.width > 8 and block.count("\n") * layout.width > FREE_TEXT + 16 * len(block):
        raise _mostly_comments()  # an empty line becomes a whole row of cells
    literal = layout.separator == "\t" and not legacy and has_literal_quotes(block, layout.width)
    cells, skipped = _parse(block, layout, first, quoted=not literal)
    count = len(cells[0]) + len(skipped)
    rows = first + np.delete(np.arange(count), skipped)
    if literal:
        cells = [_unquoted(column) for column in cells]
    if layout.remark and "#" in block:
        cells[-1] = pc.replace_substring_regex(cells[-1], layout.remark, r"\1")
    if layout.separator == BLANKS:
        cells = _split_at_blanks(cells[0], layout.width, rows)
    elif len(rows) and "\n" in cells[-1][-1].as_py() and block.count('"') % 2:
        # Arrow lets a quote in the last column take in all later rows.
        raise DataError(f"a quote in row {rows[-1]} is never closed")
    return cells, rows, count


def _unquoted(cells: pa.Array) -> pa.Array:
    inner = pc.replace_substring(pc.utf8_slice_codeunits(cells, 1, -1), '""', '"')
    return pc.if_else(pc.match_substring_regex(cells, r'^"([^"]|"")*"$'), inner, cells)


def _starts_like(cells: pa.Array, pattern: str) -> np.ndarray:
    """`pattern` starts with a comment's mark. A look at the raw bytes spares most blocks the expression."""
    content = cells.buffers()[2]
    raw = b"" if content is None else content.to_pybytes()
    if not any(mark in raw for mark in b"#%`"):
        return np.zeros(len(cells), bool)
    return pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)


def _blocks(opener: Opener, encoding: str, skip: int, length: int) -> Iterator[str]:
    """Runs of whole rows. Arrow could stream the file itself, but its read-ahead thread aborts the
    interpreter if that exits after an error."""
    with io.TextIOWrapper(opener(), encoding) as file:
        for _ in range(skip):
            _line(file)
        while block := file.read(length):
            parts = [block, _line(file)]
            quotes = sum(part.count('"') for part in parts)
            size = 0
            while quotes % 2 and size < BLOCK and (line := _line(file)):  # a quoted cell goes on
                parts.append(line)
                quotes += line.count('"')
                size += len(line)
            yield "".join(parts)


def _line(file: IO[str]) -> str:
    if len(line := file.readline(BLOCK)) == BLOCK:
        raise DataError(f"a row is longer than the limit of {BLOCK >> 20} MiB")
    return line


def _parse(block: str, layout: Layout, first: int, quoted: bool) -> tuple[list[pa.Array], list[int]]:
    """The block's columns, and the positions of the comments and blank rows that are of another width."""
    skipped = []
    errors = []

    def on_uneven_row(row: Any) -> str:
        if not row.text.strip(BLANKS + layout.separator) or re.match(COMMENT, row.text.lstrip()):
            skipped.append(row.number - 1)
            if len(skipped) <= FREE_LINES + 0.9 * row.number:
                return "skip"
            errors.append(_mostly_comments())
        errors.append(uneven_row(first + row.number - 1, row.actual_columns, layout.width))
        return "error"

    by_line = layout.separator == BLANKS  # Arrow knows no runs of separators, so it is given whole lines
    names = [str(position) for position in range(1 if by_line else layout.width)]
    content = pa.BufferOutputStream()  # Arrow's own memory, which any of its threads may free
    content.write(block.encode())
    read = pyarrow.csv.ReadOptions(use_threads=False, block_size=content.tell() + 1, column_names=names)
    split = pyarrow.csv.ParseOptions(
        delimiter="\x1f" if by_line else layout.separator,
        quote_char='"' if quoted and not by_line else False,
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=on_uneven_row,
    )
    convert = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    try:
        table = pyarrow.csv.read_csv(content.getvalue(), read, split, convert)
    except pa.ArrowInvalid:
        if errors:
            raise errors[0] from None
        raise
    return [pc.utf8_trim_whitespace(column.combine_chunks()) for column in table.columns], skipped


def _split_at_blanks(lines: pa.Array, width: int, rows: np.ndarray) -> list[pa.Array]:
    words = pc.ascii_split_whitespace(lines)
    counts = pc.list_value_length(words).to_numpy()
    if (uneven := counts != width).any():
        wrong = uneven & ~_starts_like(lines, COMMENT) & (pc.binary_length(lines).to_numpy() > 0)
        if wrong.any():
            raise uneven_row(rows[wrong.argmax()], counts[wrong.argmax()], width)
        words = pc.if_else(uneven, pa.scalar([""] * width, words.type), words)
    return [pc.list_element(words, position) for position in range(width)]
