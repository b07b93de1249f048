"""Tables whose cells have types: DataFrames, Arrow's columns and a graph's attributes."""

import uuid
from collections.abc import Iterable
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sparsegnn.data.errors import DataError
from sparsegnn.data.limits import MAX_COLUMNS
from sparsegnn.data.tables.table import Table

UNNAMED_INDEX = "__index_level_0__"  # as pandas calls it in Parquet


def table_of(name: str, columns: Iterable[tuple[str, Any]]) -> Table:
    """A column of equally long lists of numbers, such as an embedding, becomes one column per number."""
    table = Table(name, [], [])
    for column, values in columns:
        cells = _arrow(values)
        column = column.strip()
        if not pa.types.is_nested(cells.type):
            table.add(column, _scalars(cells))
        elif length := _vector_length(cells):
            table.vectors[column] = length
            for element in range(length):
                table.add(f"{column}[{element}]", pc.list_element(cells, element))
        else:
            table.lists.add(column)
            table.add(column, pa.repeat("", len(cells)))
    table.added = 0
    return table


def from_frame(frame: pd.DataFrame, name: str) -> Table:
    """The columns of `frame`, and after them its index, unless that merely counts the rows."""
    columns = [(str(column), values) for column, values in frame.items()]
    table = table_of(name, columns)
    table.categorical = {column.strip() for column, values in columns if values.dtype == "category"}
    table.has_header = not frame.columns.equals(pd.RangeIndex(frame.shape[1]))
    for level, level_name in enumerate(frame.index.names):
        values = frame.index.get_level_values(level)
        add_index(table, level_name, values.to_series(), only=frame.index.nlevels == 1)
    return table


def add_index(table: Table, name: Any, values: pd.Series, only: bool) -> None:
    """Add a level of an index, unless it counts the rows or is a column too. If the `only` one, it may be the id."""
    counts_rows = name is None and pd.Index(values).equals(pd.RangeIndex(len(values)))
    if counts_rows or (name is not None and str(name) in table.names):
        return
    cells = _arrow(values)
    cells = _arrow(values.map(str)) if pa.types.is_nested(cells.type) else cells
    column = table.add(UNNAMED_INDEX if name is None else str(name), _scalars(cells))
    if only:
        table.index = column


def _arrow(values: Any) -> pa.ChunkedArray:
    """Python objects of mixed or unknown types become text."""
    if isinstance(values, pa.ChunkedArray):
        return values
    if isinstance(values, list) or values.dtype == object:
        values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    try:
        cells = pa.array(values, from_pandas=True)
        kind = getattr(cells.type, "value_type", cells.type)
        if isinstance(kind, pa.ExtensionType):  # pandas' periods and intervals
            raise TypeError
    except (pa.ArrowException, TypeError, OverflowError):
        cells = pa.array([None if pd.isna(value) is True else str(value) for value in values], pa.string())
    return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])


def is_number(kind: pa.DataType) -> bool:
    """Whether cells of this type are kept as numbers."""
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def _vector_length(cells: pa.ChunkedArray) -> int:
    if not is_number(getattr(cells.type, "value_type", pa.null())):
        return 0
    lengths = pc.list_value_length(cells).drop_null().unique()
    if len(lengths) == 1 and lengths[0].as_py() > MAX_COLUMNS:
        raise DataError(f"a list of numbers is longer than the limit of {MAX_COLUMNS:,} columns")
    return lengths[0].as_py() if len(lengths) == 1 else 0


def _scalars(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Numbers as they are, and all else as text."""
    kind = getattr(cells.type, "value_type", getattr(cells.type, "storage_type", cells.type))
    cells = cells if kind == cells.type else cells.cast(kind)
    if is_number(kind):
        return cells
    try:
        if kind == pa.binary(16):
            raise pa.ArrowInvalid
        text = pc.cast(cells, pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        text = pa.chunked_array([list(map(_spelled, cells.to_pylist()))], pa.string())
    return pc.utf8_trim_whitespace(text).fill_null("")


def _spelled(value: Any) -> str | None:
    if isinstance(value, bytes):
        return str(uuid.UUID(bytes=value)) if len(value) == 16 else value.hex()
    return None if value is None else str(value)
