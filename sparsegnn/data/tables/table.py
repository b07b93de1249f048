"""One table from any source, as Arrow columns that remember their row numbers."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparsegnn.data.errors import DataError, Wording, listed, option, phrase
from sparsegnn.data.tables.names import plain
from sparsegnn.data.tables.numbers import parse

GROUP_CELLS = 2**15  # the columns of a short table are worked on together, up to this many cells
_SERIALIZED = ("name", "names", "notes", "decimal", "likely_decimal", "semicolons", "vectors")


@dataclass
class Table:
    """Text cells are trimmed, and "" where empty. The numbers of Parquet and DataFrames keep their type."""

    name: str  # for messages
    names: list[str]
    columns: list[pa.ChunkedArray]
    notes: list[str] = field(default_factory=list)
    has_header: bool = True
    unsure: bool = False  # the first row is all text, like the others, and may yet be a header
    hashtags: bool = False  # its ids may start with "#"
    decimal: str | None = None  # as the user gave it
    likely_decimal: str | None = None
    semicolons: bool = False  # they separate its cells
    partitioned: bool = False  # its rows were regrouped into folders by their values
    index: int | None = None  # the column that was a DataFrame's index
    added: int = 0  # the last columns, which the user does not count when giving a position
    vectors: dict[str, int] = field(default_factory=dict)  # the length of each that became columns NAME[i]
    lists: set[str] = field(default_factory=set)  # columns of other nested values, whose cells are left empty
    categorical: set[str] = field(default_factory=set)  # columns of that type in a DataFrame
    rows: list[Any] = field(default_factory=list)  # the row numbers of each block of text
    parts: list[tuple["Table", np.ndarray]] = field(default_factory=list)  # if joined: their rows, or -1

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def add(self, name: str, cells: Any) -> int:
        """Append a column that is not one of the user's, and return its position."""
        self.names.append(name)
        self.columns.append(cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells]))
        self.added += 1
        return len(self.names) - 1

    def use_first_row_as_header(self) -> None:
        """Turn the first row of data into the column names."""
        self.names = [column[0].as_py() for column in self.columns]
        self.columns = [column[1:] for column in self.columns]
        self.rows[0] = self.rows[0][1:]
        self.has_header = True
        self.unsure = False

    def row(self, index: int) -> int:
        """The row's number as a spreadsheet shows it."""
        for rows in self.rows:
            if index < len(rows):
                return int(rows[index])
            index -= len(rows)
        return int(index) + 1  # where there is no text

    def error(self, column: int, index: Any, problem: str | Wording, cell: str | None = None) -> DataError:
        """An error that names the file, the row at `index`, the column and the cell, and then its `problem`."""
        cell = str(self.columns[column][int(index)].as_py()) if cell is None else cell
        name = self.names[column]
        for part, rows in self.parts:
            if name in part.names and rows[index] >= 0:
                return part.error(part.names.index(name), rows[index], problem, cell)
        return DataError(f"{self.name}, row {self.row(index)}, column {name!r}: {cell[:60]!r} ", problem)

    def find(self, column: str | int) -> int | None:
        """The position of a column, given by name or by position."""
        if isinstance(column, str):
            for form in (str, str.casefold) if re.fullmatch(r"-?\d+", column) else (str, str.casefold, plain):
                wanted = form(column.strip())
                matches = [i for i, name in enumerate(self.names) if form(name) == wanted]
                if len(matches) > 1:
                    raise DataError(
                        f"{self.name} has columns named {column!r} at positions {matches}; give one"
                    )
                if matches:
                    return matches[0]
        width = len(self.names) - self.added
        position = int(column) if re.fullmatch(r"-?\d+", str(column)) else width
        return position % width if -width <= position < width else None

    def require(self, column: str | int, purpose: str | Wording) -> int:
        """As `find`, but a missing column is an error that says for what `purpose` it was wanted."""
        if (position := self.find(column)) is None:
            if column in self.vectors:
                raise DataError(f"column {column!r} of {self.name} holds lists, and cannot serve ", purpose)
            raise DataError(
                f"{self.name} has no column {column!r} ", purpose, f"; it has {listed(self.names) or 'none'}"
            )
        return position

    def require_option(self, name: str, column: str | int) -> int:
        """The position of the `column` that the user gave for the option `name`."""
        return self.require(column, phrase("for ", option(name, ...)))

    def elements(self, name: str | int) -> list[int]:
        """The positions of the elements of the vector `name`. Empty if it is none."""
        length = self.vectors.get(str(name), 0)
        first = self.names.index(f"{name}[0]") if length else 0
        return list(range(first, first + length))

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

    def groups(self, columns: Sequence[Any]) -> Iterator[Sequence[Any]]:
        """`columns` in runs that are worth one call into Arrow: its cost per call would dominate a wide table."""
        size = max(1, GROUP_CELLS // len(self))
        return (columns[start : start + size] for start in range(0, len(columns), size))

    def stacked(self, columns: Sequence[int]) -> pa.ChunkedArray:
        """The text of `columns`, one after another."""
        chunks = [chunk for column in columns for chunk in self.text(column).chunks]
        return pa.chunked_array([pa.concat_arrays(chunks)] if len(columns) > 1 else chunks, pa.string())

    def numbers(self, columns: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """As `numbers.parse` but [K, N], with the decimal mark that each column, or else the table, calls for."""
        values = np.empty((len(columns), len(self)))
        is_text = np.zeros(values.shape, bool)
        written = []
        for place, column in enumerate(columns):
            if pa.types.is_string(self.columns[column].type):
                written.append(place)
            else:
                values[place] = self.columns[column].to_numpy()
        if written:
            values[written], is_text[written] = self._parsed([columns[place] for place in written])
        return values, is_text

    def serialized(self) -> Any:
        """The columns, and what decides how their numbers are read, as compressed bytes."""
        facts = json.dumps({name: getattr(self, name) for name in _SERIALIZED})
        table = pa.Table.from_arrays(self.columns, [""] * len(self.columns), metadata={"facts": facts})
        sink = pa.BufferOutputStream()
        how = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pa.ipc.new_stream(sink, table.schema, options=how) as writer:
            writer.write_table(table)
        return sink.getvalue()

    @classmethod
    def deserialized(cls, content: bytes) -> "Table":
        """The table that gave `content` as `serialized`."""
        table = pa.ipc.open_stream(content, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
        return cls(columns=table.columns, **json.loads(table.schema.metadata[b"facts"]))

    def _parsed(self, columns: list[int]) -> tuple[np.ndarray, np.ndarray]:
        cells = self.stacked(columns)
        values, is_text = (part.reshape(len(columns), -1) for part in parse(cells, self.decimal or "."))
        if self.decimal:
            return values, is_text
        marks = "[.,]" if self.likely_decimal == "," or self.semicolons else ","
        doubtful = pc.match_substring_regex(cells, marks).to_numpy().reshape(values.shape).any(1)
        if not doubtful.any():
            return values, is_text
        other, other_is_text = (part.reshape(values.shape) for part in parse(cells, ","))
        gained = is_text.sum(1) - other_is_text.sum(1)
        undecided = doubtful & (gained == 0) & (is_text.mean(1) < 0.5) & (self.likely_decimal is None)
        if (differs := (values != other) & ~np.isnan(values) & undecided[:, None]).any():
            place, row = np.argwhere(differs)[0]
            either = phrase(option("decimal", "."), " or ", option("decimal", ","))
            raise self.error(columns[place], row, phrase("can be read in two ways; give ", either))
        comma = (doubtful & np.where(gained == 0, self.likely_decimal == ",", gained > 0))[:, None]
        return np.where(comma, other, values), np.where(comma, other_is_text, is_text)
