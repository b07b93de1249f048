"""One table, text or Parquet, as Arrow columns that remember their row numbers."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from sparsegnn.data.errors import DataError, Wording, option, phrase
from sparsegnn.data.limits import MAX_DENSE_BYTES, check_dense_size, reading
from sparsegnn.data.options import TableOptions
from sparsegnn.data.tables.layout import COMMENT, Layout, find_layout
from sparsegnn.data.tables.names import listed, plain
from sparsegnn.data.tables.numbers import FAILED_FORMULA, parse
from sparsegnn.data.tables.text import batches, first_lines, open_bytes, starts_like

SPREADSHEETS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # how .xlsx, .ods and .xls files start


class Table:
    """Text cells are trimmed, and "" where empty. Parquet's numbers keep their type."""

    def __init__(
        self, path: Path, options: TableOptions, known: Iterable[object], hashtags: bool | None
    ) -> None:
        self.path = path
        self.decimal = options.decimal
        self.notes: list[str] = []
        self.layout = Layout("", 0, 0, None, COMMENT, 0, False, None)
        self._rows: list[range | np.ndarray] = []  # the row numbers of each block
        with reading(path):
            with open_bytes(path) as file:
                start = file.read(4)
            if start in SPREADSHEETS:
                raise DataError("it is not a text or Parquet table; save a spreadsheet as CSV")
            if start == b"PAR1":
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
        """Turn the first row of data into the column names."""
        self.names = [column[0].as_py() for column in self.columns]
        self.columns = [column[1:] for column in self.columns]
        self._rows[0] = self._rows[0][1:]

    def row(self, index: int) -> int:
        """The row's number as a spreadsheet shows it."""
        for rows in self._rows:
            if index < len(rows):
                return int(rows[index])
            index -= len(rows)
        return int(index) + 1  # in a Parquet file

    def error(self, column: int, index: Any, problem: str | Wording, cell: str | None = None) -> DataError:
        """An error that names the file, the row at `index`, the column and the cell, and then its `problem`."""
        cell = str(self.columns[column][int(index)].as_py()) if cell is None else cell
        return DataError(
            f"{self.path}, row {self.row(index)}, column {self.names[column]!r}: {cell[:60]!r} ", problem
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

    def require(self, column: str | int, purpose: str | Wording) -> int:
        """As `find`, but a missing column is an error that says for what `purpose` it was wanted."""
        if (position := self.find(column)) is None:
            raise DataError(
                f"{self.path} has no column {column!r} ", purpose, f"; it has {listed(self.names)}"
            )
        return position

    def require_option(self, name: str, column: str | int) -> int:
        """The position of the `column` that the user gave for the option `name`."""
        return self.require(column, phrase("for ", option(name, ...)))

    def reference(self, column: int) -> str:
        """What `find` takes to give `column` again."""
        name = self.names[column]
        return name if name and self.names.count(name) == 1 else str(column)

    def conventional(self, names: Iterable[str]) -> int | None:
        """The position of the first of `names` that the table has."""
        own = [plain(name) for name in self.names]
        return next((own.index(name) for name in names if name in own), None)

    def text(self, column: int) -> pa.ChunkedArray:
        """The cells of a column as strings, "" where empty."""
        cells = self.columns[column]
        return cells if pa.types.is_string(cells.type) else pc.cast(cells, pa.string()).fill_null("")

    def numbers(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """As `numbers.parse`, with the decimal mark that the column, or else the table, calls for."""
        cells = self.columns[column]
        likely = self.layout.decimal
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
            either = phrase(option("decimal", "."), " or ", option("decimal", ","))
            raise self.error(column, differs.argmax(), phrase("can be read in two ways; give ", either))
        return (other, other_is_text) if likely == "," else (values, is_text)

    def _read_text(self, start: bytes, header: bool | None, known: set[str], hashtags: bool | None) -> None:
        self.layout = layout = find_layout(first_lines(self.path, start), header, known, hashtags)
        self.names = layout.names or [str(position) for position in range(layout.width)]
        chunks = []
        comments = 0
        size = 0
        for cells, rows in batches(self.path, start, layout):
            size += sum(cell.nbytes for cell in cells)
            if size > MAX_DENSE_BYTES:
                raise DataError(f"it holds more than the limit of {MAX_DENSE_BYTES >> 30} GiB of text")
            is_comment = starts_like(cells[0], layout.comment) & ~starts_like(cells[0], FAILED_FORMULA)
            keep = ~is_comment & np.any([pc.binary_length(cell).to_numpy() for cell in cells], axis=0)
            if not keep.all():
                cells = [cell.filter(keep) for cell in cells]
                rows = rows[keep]
                comments += is_comment.sum()
            if len(rows):
                chunks.append(cells)
                self._rows.append(range(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else rows)
        self.columns = [pa.chunked_array(column) for column in zip(*chunks, strict=True)]
        if layout.titles:
            self.notes.append(f"{self.path.name}: rows above the table, skipped: {layout.titles:,}")
        if comments:
            self.notes.append(f"{self.path.name}: comment lines among the rows, skipped: {comments:,}")


def _read_parquet(path: Path) -> tuple[list[str], list[pa.ChunkedArray]]:
    """A column of equally long lists of numbers, such as an embedding, becomes one column per number."""
    file = pyarrow.parquet.ParquetFile(path)
    check_dense_size("its table", (file.metadata.num_rows, file.metadata.num_columns), 8)
    table = file.read()
    columns = []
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
