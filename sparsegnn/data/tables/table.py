"""One table, text or Parquet, as Arrow columns that remember their row numbers."""

import io
import json
import lzma
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from sparsegnn.data.limits import MAX_DENSE_BYTES, DataError, check_dense_size, reading
from sparsegnn.data.options import TableOptions
from sparsegnn.data.tables.layout import BLANKS, COMMENT, Layout, find_layout
from sparsegnn.data.tables.names import plain
from sparsegnn.data.tables.numbers import FAILED_FORMULA, parse

MAX_LINE_BYTES = 1 << 22
SAMPLE_LINES = 200


class Table:
    """Text cells are trimmed, and "" where empty. Parquet's numbers keep their type."""

    def __init__(
        self, path: Path, options: TableOptions, known: Iterable[object], hashtags: bool | None
    ) -> None:
        self.path, self.decimal = path, options.decimal
        self.notes: list[str] = []
        self.layout = Layout("", 0, 0, None, COMMENT, 0, False, None)
        self._left_out: list[np.ndarray] = []  # the row positions that each stage of reading skipped
        with reading(path):
            with _open(path) as file:
                start = file.read(MAX_LINE_BYTES)
            if start.startswith(b"PAR1"):
                self.names, self.columns = _read_parquet(path)
            else:
                words = {
                    plain(name) for name in known if isinstance(name, str) and not name.lstrip("-").isdigit()
                }
                self._read_text(start, options.header, words - {""}, hashtags)
        if not len(self):
            raise DataError(f"{path} has a header but no rows")

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def use_first_row_as_header(self) -> None:
        self.names = [column[0].as_py() for column in self.columns]
        self.columns = [column[1:] for column in self.columns]
        self._left_out.append(np.zeros(1, np.int64))

    def row(self, index: int) -> int:
        """The row's number as a spreadsheet shows it."""
        for skipped in reversed(self._left_out):
            index += int(np.searchsorted(skipped - np.arange(len(skipped)), index, side="right"))
        return self.layout.skip + int(index) + 1

    def error(self, column: int, index: Any, problem: str, cell: str | None = None) -> DataError:
        cell = str(self.columns[column][int(index)].as_py()) if cell is None else cell
        return DataError(
            f"{self.path}, row {self.row(index)}, column {self.names[column]!r}: {cell[:60]!r} {problem}"
        )

    def find(self, column: str | int) -> int | None:
        """The position of a column, given by name or by position."""
        if isinstance(column, str):
            for form in (str, str.casefold) if re.fullmatch(r"-?\d+", column) else (str, str.casefold, plain):
                matches = [i for i, name in enumerate(self.names) if form(name) == form(column.strip())]
                if len(matches) > 1:
                    raise DataError(
                        f"{self.path} has columns named {column!r} at positions {matches}; give one"
                    )
                if matches:
                    return matches[0]
        position = int(column) if re.fullmatch(r"-?\d+", str(column)) else len(self.names)
        return position % len(self.names) if -len(self.names) <= position < len(self.names) else None

    def require(self, column: str | int, purpose: str) -> int:
        if (position := self.find(column)) is None:
            raise DataError(f"{self.path} has no column {column!r} {purpose}; it has {listed(self.names)}")
        return position

    def reference(self, column: int) -> str:
        """What `find` takes to give `column` again."""
        name = self.names[column]
        return name if name and self.names.count(name) == 1 else str(column)

    def conventional(self, names: Iterable[str]) -> int | None:
        """The position of the first of `names` that the table has."""
        own = [plain(name) for name in self.names]
        return next((own.index(name) for name in names if name in own), None)

    def text(self, column: int) -> pa.ChunkedArray:
        cells = self.columns[column]
        return cells if pa.types.is_string(cells.type) else pc.cast(cells, pa.string()).fill_null("")

    def numbers(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """As `numbers.parse`, with the decimal mark that the column, or else the table, calls for."""
        cells, likely = self.columns[column], self.layout.decimal
        values, is_text = parse(cells, self.decimal or ".")
        if self.decimal or not pa.types.is_string(cells.type):
            return values, is_text
        doubtful = "[.,]" if likely == "," or self.layout.separator == ";" else ","
        if not pc.any(pc.match_substring_regex(cells, doubtful)).as_py():
            return values, is_text
        other, other_is_text = parse(cells, ",")
        if other_is_text.sum() != is_text.sum():
            likely = "," if other_is_text.sum() < is_text.sum() else "."
        differs = (values != other) & ~np.isnan(values)
        if likely is None and differs.any() and is_text.mean() < 0.5:
            raise self.error(
                column, differs.argmax(), "can be read in two ways; give --decimal . or --decimal ,"
            )
        return (other, other_is_text) if likely == "," else (values, is_text)

    def _read_text(self, start: bytes, header: bool | None, known: set[str], hashtags: bool | None) -> None:
        charset = json.detect_encoding(start).removesuffix("-sig")
        sample = io.TextIOWrapper(io.BytesIO(start), charset.replace("utf-8", "utf-8-sig"), errors="replace")
        lines = sample.readlines()[: None if len(start) < MAX_LINE_BYTES else -1][:SAMPLE_LINES]
        if not lines and len(start) == MAX_LINE_BYTES:
            raise DataError(f"its first line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
        if start.startswith(b"PK\x03\x04") or "\0" in "".join(lines[:1]):
            raise DataError("it is not a text or Parquet table; save a spreadsheet as CSV")
        self.layout = layout = find_layout(lines, header, known, hashtags)
        self.names = layout.names or [str(position) for position in range(layout.width)]
        if layout.titles:
            self.notes.append(f"{self.path.name}: rows above the table, skipped: {layout.titles}")
        batches, dropped, seen, size, comments = [], [np.empty(0, np.int64)], 0, 0, 0
        for cells in self._batches(charset):
            is_comment = _matches(cells[0], layout.comment) & ~_matches(cells[0], FAILED_FORMULA)
            skip = is_comment | np.logical_and.reduce(
                [pc.binary_length(cell).to_numpy() == 0 for cell in cells]
            )
            batches.append([cell.filter(~skip) for cell in cells] if skip.any() else cells)
            dropped.append(seen + np.flatnonzero(skip))
            seen, comments = seen + len(skip), comments + is_comment.sum()
            if (size := size + sum(cell.nbytes for cell in cells)) > MAX_DENSE_BYTES:
                raise DataError(f"it holds more than the limit of {MAX_DENSE_BYTES >> 30} GiB of text")
        self._left_out.append(np.concatenate(dropped))
        self.columns = [pa.chunked_array(chunks) for chunks in zip(*batches, strict=True)]
        if comments:
            self.notes.append(f"{self.path.name}: comment lines among the rows, skipped: {comments:,}")

    def _batches(self, charset: str) -> Iterator[list[pa.Array]]:
        layout, uneven, skipped = self.layout, [], []

        def on_uneven_row(row: Any) -> str:
            if not row.text.strip(BLANKS + layout.separator) or re.match(COMMENT, row.text.lstrip()):
                skipped.append(row.number - layout.skip - 1)
                return "skip"
            uneven.append(_uneven(row.number, row.actual_columns, layout.width))
            return "error"

        by_line = layout.separator == BLANKS  # Arrow knows no runs of separators, so it is given whole lines
        names = [str(position) for position in range(1 if by_line else layout.width)]
        read = pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=MAX_LINE_BYTES,
            skip_rows=layout.skip,
            column_names=names,
            encoding=charset,
        )
        split = pyarrow.csv.ParseOptions(
            delimiter="\x1f" if by_line else layout.separator,
            newlines_in_values=not by_line,
            quote_char=not by_line and '"',
            ignore_empty_lines=False,
            invalid_row_handler=on_uneven_row,
        )
        convert = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        first = layout.skip + 1
        try:
            with _open(self.path) as file:
                for batch in pyarrow.csv.open_csv(file, read, split, convert):
                    cells = [pc.utf8_trim_whitespace(column) for column in batch.columns]
                    cells[-1] = _without_remarks(cells[-1])
                    _check_quotes(cells[-1], layout, first)
                    yield _split_at_blanks(cells[0], layout, first) if by_line else cells
                    first += len(batch)
        except pa.ArrowInvalid as error:
            if uneven:
                raise uneven[0] from error
            if "UTF8" in str(error):
                raise DataError(f"it is not UTF-8; save it as CSV UTF-8 ({error})") from error
            if "straddl" in str(error):
                raise DataError(
                    f"a quote is never closed, or a row is over {MAX_LINE_BYTES >> 20} MiB"
                ) from error
            if not re.search("Empty CSV|Could not skip", str(error)):
                raise
        self._left_out.append(np.array(skipped, np.int64))


def listed(names: list[str], limit: int = 8) -> str:
    shown = ", ".join(name if name.isprintable() and name else repr(name) for name in names[:limit])
    return shown + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def _open(path: Path) -> Any:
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


def _uneven(row: int, cells: int, width: int) -> DataError:
    return DataError(f"row {row} has {cells} cell{'' if cells == 1 else 's'}, but most rows have {width}")


def _holds(cells: pa.Array, characters: bytes) -> bool:
    """A quick test on the raw bytes, which spares most batches a regular expression."""
    content = cells.buffers()[2]
    return content is not None and any(map(content.to_pybytes().__contains__, characters))


def _matches(cells: pa.Array, pattern: str) -> np.ndarray:
    """`pattern` starts with one of the characters that open a comment."""
    if not _holds(cells, b"#%`"):
        return np.zeros(len(cells), bool)
    return pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)


def _without_remarks(cells: pa.Array) -> pa.Array:
    """Cut "  # remark" from the ends of lines, but only after numbers: elsewhere it may be part of a text."""
    return (
        pc.replace_substring_regex(cells, r"^([\d\s.,eE+-]*\d)\s+#.*", r"\1")
        if _holds(cells, b"#")
        else cells
    )


def _check_quotes(last: pa.Array, layout: Layout, first: int) -> None:
    """An unclosed quote in the last column takes in all later rows, and Arrow does not object."""
    if layout.width > 1 and _holds(last, b"\n\r"):
        cell = rf"[^\r\n{layout.separator}]*"
        row = rf"[\r\n]({cell}[{layout.separator}]){{{min(layout.width - 1, 999)}}}[^\r\n]*$"
        if pc.match_substring_regex(last[-1:], row)[0].as_py():
            raise DataError(f"a quote in row {first + len(last) - 1} is never closed")


def _split_at_blanks(lines: pa.Array, layout: Layout, first: int) -> list[pa.Array]:
    words = pc.ascii_split_whitespace(lines)
    counts = pc.list_value_length(words).to_numpy()
    if (uneven := counts != layout.width).any():
        wrong = uneven & ~_matches(lines, COMMENT) & (pc.binary_length(lines).to_numpy() > 0)
        if wrong.any():
            raise _uneven(first + wrong.argmax(), counts[wrong.argmax()], layout.width)
        words = pc.if_else(uneven, pa.scalar([""] * layout.width, words.type), words)
    return [pc.list_element(words, position) for position in range(layout.width)]


def _read_parquet(path: Path) -> tuple[list[str], list[pa.ChunkedArray]]:
    """A column of equally long lists of numbers, such as an embedding, becomes one column per number."""
    file = pyarrow.parquet.ParquetFile(path)
    check_dense_size("its table", (file.metadata.num_rows, file.metadata.num_columns), 8)
    table, columns = file.read(), []
    for name, cells in zip(table.column_names, table.columns, strict=True):
        kind = getattr(cells.type, "value_type", cells.type)
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        if not pa.types.is_nested(cells.type):
            text = None if is_number else pc.utf8_trim_whitespace(pc.cast(cells, pa.string())).fill_null("")
            columns.append((name.strip(), cells.cast(kind) if is_number else text))
        elif is_number and len(lengths := pc.list_value_length(cells).drop_null().unique()) == 1:
            columns += [(f"{name}[{i}]", pc.list_element(cells, i)) for i in range(lengths[0].as_py())]
        else:
            columns.append((name, pa.chunked_array([pa.repeat("", len(cells))])))
    return [name for name, _ in columns], [cells for _, cells in columns]
