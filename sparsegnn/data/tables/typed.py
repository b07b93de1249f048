"""Tables whose cells have types: Parquet files and folders, DataFrames, and a graph's attributes."""

import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sparsegnn.data.errors import DataError
from sparsegnn.data.formats import parquet_files
from sparsegnn.data.limits import MAX_COLUMNS, check_dense_size, check_expansion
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
    table.has_header = not frame.columns.equals(pd.RangeIndex(frame.shape[1]))
    for level, level_name in enumerate(frame.index.names):
        values = frame.index.get_level_values(level)
        _add_index(table, level_name, values.to_series(), only=frame.index.nlevels == 1)
    return table


def read_parquet(path: Path, legacy: bool) -> Table:
    """A file, or a folder of parts. Its size once decoded is checked before it is decoded."""
    files = parquet_files(path)
    packed = sum(file.stat().st_size for file in files)
    size = 0
    parts = []
    for file in files:
        part, size = _read_part(file, size, packed)
        # A partitioned folder keeps some columns in its paths, as in year=2024/part-0.parquet.
        for folder in file.relative_to(path).parts[:-1]:
            if "=" in folder:
                column, value = _partition(folder)
                part = part.append_column(column, pa.repeat(value, len(part)))
        parts.append(part)
    whole = pa.concat_tables(parts, promote_options="permissive") if len(parts) > 1 else parts[0]
    table = table_of(str(path), zip(whole.column_names, whole.columns, strict=True))
    indices = [] if legacy else (whole.schema.pandas_metadata or {}).get("index_columns", [])
    if len(indices) == 1 and isinstance(indices[0], str) and indices[0] in table.names:
        table.index = table.names.index(indices[0])
    elif len(indices) == 1 and isinstance(
        indices[0], dict
    ):  # consecutive ids, of which pandas saves the ends
        ranges = [part.schema.pandas_metadata["index_columns"][0] for part in parts]
        spans = [pd.RangeIndex(span["start"], span["stop"], span["step"]) for span in ranges]
        if list(map(len, spans)) == list(map(len, parts)):
            _add_index(table, indices[0]["name"], spans[0].append(spans[1:]).to_series(), only=True)
        elif indices[0]["name"] is not None:
            raise DataError(
                f"its index {indices[0]['name']!r} was not saved with its rows; save it as a column"
            )
    return table


def _add_index(table: Table, name: Any, values: pd.Series, only: bool) -> None:
    counts_rows = name is None and pd.Index(values).equals(pd.RangeIndex(len(values)))
    if counts_rows or (name is not None and str(name) in table.names):
        return
    cells = _arrow(values)
    cells = _arrow(values.map(str)) if pa.types.is_nested(cells.type) else cells
    column = table.add(UNNAMED_INDEX if name is None else str(name), _scalars(cells))
    if only:
        table.index = column


def _partition(folder: str) -> tuple[str, str]:
    column, _, value = map(unquote, folder.partition("="))
    return column, "" if value == "__HIVE_DEFAULT_PARTITION__" else value


def _read_part(file: Path, size: int, packed: int) -> tuple[pa.Table, int]:
    """One file, and `size` with its decoded bytes added. Text that repeats is not yet written out."""
    metadata = pq.read_metadata(file)
    if metadata.num_columns > MAX_COLUMNS:
        raise DataError(f"it has more than the limit of {MAX_COLUMNS:,} columns")
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [group.column(column) for group in groups for column in range(metadata.num_columns)]
    check_dense_size("its table", (sum(chunk.num_values for chunk in chunks),), 8)
    widths = [metadata.schema.column(column).length or 1 for column in range(metadata.num_columns)]
    for number, chunk in enumerate(chunks):
        size += max(chunk.total_uncompressed_size, chunk.num_values * max(widths[number % len(widths)], 1))
    check_expansion(size, packed)
    # These encodings cannot be read as dictionaries, so their text is measured a few rows at a time.
    deltas = {chunk.path_in_schema for chunk in chunks if any("BYTE_ARRAY" in way for way in chunk.encodings)}
    if deltas:
        for batch in pq.ParquetFile(file).iter_batches(256, columns=sorted(deltas), use_threads=False):
            size += batch.nbytes
            check_expansion(size, packed)
    texts = {chunk.path_in_schema for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"} - deltas
    part = pq.ParquetFile(file, read_dictionary=sorted(texts)).read()
    for cells in part.columns:
        for chunk in cells.chunks if pa.types.is_dictionary(cells.type) else ():
            if not _is_number(chunk.type.value_type):
                size += pc.sum(pc.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0
    check_expansion(size, packed)
    return part, size


def _arrow(values: Any) -> pa.ChunkedArray:
    """Python objects of mixed or unknown types become text."""
    if isinstance(values, pa.ChunkedArray):
        return values
    if isinstance(values, list) or values.dtype == object:
        values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    try:
        cells = pa.array(values, from_pandas=True)
        if isinstance(cells.type, pa.ExtensionType):  # pandas' periods and intervals
            raise TypeError
    except (pa.ArrowException, TypeError, OverflowError):
        cells = pa.array([None if pd.isna(value) is True else str(value) for value in values], pa.string())
    return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def _vector_length(cells: pa.ChunkedArray) -> int:
    if not _is_number(getattr(cells.type, "value_type", pa.null())):
        return 0
    lengths = pc.list_value_length(cells).drop_null().unique()
    if len(lengths) == 1 and lengths[0].as_py() > MAX_COLUMNS:
        raise DataError(f"a list of numbers is longer than the limit of {MAX_COLUMNS:,} columns")
    return lengths[0].as_py() if len(lengths) == 1 else 0


def _scalars(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Numbers as they are, and all else as text."""
    kind = getattr(cells.type, "value_type", getattr(cells.type, "storage_type", cells.type))
    cells = cells if kind == cells.type else cells.cast(kind)
    if _is_number(kind):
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
