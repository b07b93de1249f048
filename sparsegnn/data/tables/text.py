"""From a text file to columns of trimmed cells, block by block."""

import io
import json
import lzma
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sparsegnn.data.errors import DataError
from sparsegnn.data.tables.layout import BLANKS, COMMENT, Layout, uneven_row
from sparsegnn.data.tables.names import listed

BLOCK = 1 << 22  # characters parsed at once, and the limit on a row
SAMPLE_LINES = 200


def open_bytes(path: Path) -> Any:
    """A binary stream of the file's contents, decompressed according to its suffix."""
    suffix = path.suffix.lower()
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if not re.search(r"^__MACOSX/|/$", name)]
            if len(members) != 1:
                raise DataError(f"it must hold one table, but holds {listed(members) or 'nothing'}")
            return archive.open(members[0])
    if suffix == ".xz":
        return lzma.open(path)
    return pa.input_stream(path, compression={".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}.get(suffix))


def first_lines(path: Path, start: bytes) -> list[str]:
    """`start` holds the file's first four bytes."""
    block = next(_blocks(path, start, 0), "")
    return io.StringIO(block).readlines(BLOCK)[:SAMPLE_LINES]


def batches(path: Path, start: bytes, layout: Layout) -> Iterator[tuple[list[pa.Array], np.ndarray]]:
    """The columns of each block of rows, and the number of each row. Most empty rows and comments remain."""
    first = layout.skip + 1
    for block in _blocks(path, start, layout.skip):
        cells, skipped = _parse(block, layout, first)
        count = len(cells[0]) + len(skipped)
        rows = first + np.delete(np.arange(count), skipped)
        if "#" in block:  # a remark at the end of a line, but only after numbers: elsewhere it may be text
            cells[-1] = pc.replace_substring_regex(cells[-1], r"^([\d\s.,eE+-]*\d)\s+#.*", r"\1")
        if layout.separator == BLANKS:
            cells = _split_at_blanks(cells[0], layout.width, rows)
        elif len(rows) and "\n" in cells[-1][-1].as_py() and block.count('"') % 2:
            # Arrow lets a quote in the last column take in all later rows.
            raise DataError(f"a quote in row {rows[-1]} is never closed")
        yield cells, rows
        first += count


def starts_like(cells: pa.Array, pattern: str) -> np.ndarray:
    """`pattern` starts with a comment's mark. A look at the raw bytes spares most blocks the expression."""
    content = cells.buffers()[2]
    if content is None or not _has_comment_mark(content.to_pybytes()):
        return np.zeros(len(cells), bool)
    return pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)


def _has_comment_mark(content: bytes) -> bool:
    return any(mark in content for mark in b"#%`")


def _blocks(path: Path, start: bytes, skip: int) -> Iterator[str]:
    """Runs of whole rows. Arrow could stream the file itself, but its read-ahead thread aborts the
    interpreter if that exits after an error."""
    try:
        with io.TextIOWrapper(open_bytes(path), json.detect_encoding(start)) as file:
            for _ in range(skip):
                _line(file)
            while block := file.read(BLOCK):
                parts = [block, _line(file)]
                quotes = sum(part.count('"') for part in parts)
                size = 0
                while quotes % 2 and size < BLOCK and (line := _line(file)):  # a quoted cell goes on
                    parts.append(line)
                    quotes += line.count('"')
                    size += len(line)
                yield "".join(parts)
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20].decode(errors="replace")
        raise DataError(f"it is not UTF-8 near {near!r}; save it as CSV UTF-8") from error


def _line(file: IO[str]) -> str:
    if len(line := file.readline(BLOCK)) == BLOCK:
        raise DataError(f"a row is longer than the limit of {BLOCK >> 20} MiB")
    return line


def _parse(block: str, layout: Layout, first: int) -> tuple[list[pa.Array], list[int]]:
    """The block's columns, and the positions of the comments and blank rows that are of another width."""
    skipped = []
    errors = []

    def on_uneven_row(row: Any) -> str:
        if not row.text.strip(BLANKS + layout.separator) or re.match(COMMENT, row.text.lstrip()):
            skipped.append(row.number - 1)
            return "skip"
        errors.append(uneven_row(first + row.number - 1, row.actual_columns, layout.width))
        return "error"

    by_line = layout.separator == BLANKS  # Arrow knows no runs of separators, so it is given whole lines
    names = [str(position) for position in range(1 if by_line else layout.width)]
    content = pa.BufferOutputStream()  # Arrow's own memory, which any of its threads may free
    content.write(block.encode())
    read = pyarrow.csv.ReadOptions(use_threads=False, block_size=content.tell() + 1, column_names=names)
    split = pyarrow.csv.ParseOptions(
        delimiter="\x1f" if by_line else layout.separator,
        quote_char=False if by_line else '"',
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
        wrong = uneven & ~starts_like(lines, COMMENT) & (pc.binary_length(lines).to_numpy() > 0)
        if wrong.any():
            raise uneven_row(rows[wrong.argmax()], counts[wrong.argmax()], width)
        words = pc.if_else(uneven, pa.scalar([""] * width, words.type), words)
    return [pc.list_element(words, position) for position in range(width)]
