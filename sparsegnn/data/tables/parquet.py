"""Parquet files, and folders of them."""

import math
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sparsegnn.data.errors import DataError
from sparsegnn.data.formats import parquet_files
from sparsegnn.data.limits import MAX_COLUMNS, check_dense_size, check_expansion
from sparsegnn.data.tables.frames import add_index, is_number, table_of
from sparsegnn.data.tables.table import Table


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
    table.partitioned = any("=" in str(file.relative_to(path).parent) for file in files)
    indices = [] if legacy else (whole.schema.pandas_metadata or {}).get("index_columns", [])
    if len(indices) == 1 and isinstance(indices[0], str) and indices[0] in table.names:
        table.index = table.names.index(indices[0])
    elif len(indices) == 1 and isinstance(indices[0], dict):  # consecutive ids, saved as a range
        ranges = [part.schema.pandas_metadata["index_columns"][0] for part in parts]
        spans = [pd.RangeIndex(span["start"], span["stop"], span["step"]) for span in ranges]
        if list(map(len, spans)) == list(map(len, parts)):
            add_index(table, indices[0]["name"], spans[0].append(spans[1:]).to_series(), only=True)
        elif indices[0]["name"] is not None:
            raise DataError(
                f"its index {indices[0]['name']!r} was not saved with its rows; save it as a column"
            )
    return table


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
    coded = pq.ParquetFile(file, read_dictionary=sorted(texts))
    if _longest_word(coded) * sum(chunk.num_values for chunk in chunks) < 100 * file.stat().st_size:
        return pq.ParquetFile(file).read(), size  # which is faster, when most words are distinct
    part = coded.read()
    for cells in part.columns:
        for chunk in cells.chunks if pa.types.is_dictionary(cells.type) else ():
            if not is_number(chunk.type.value_type):
                size += pc.sum(pc.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0
    check_expansion(size, packed)
    return part, size


def _longest_word(file: pq.ParquetFile) -> float:
    """The length of the longest text in the dictionaries, which come whole with a row group's first row."""
    longest = 0
    for group in range(file.num_row_groups):
        for batch in islice(file.iter_batches(1, [group], use_threads=False), 1):
            for cells in batch.columns:
                if pa.types.is_nested(cells.type) and not is_number(
                    getattr(cells.type, "value_type", cells.type)
                ):
                    return math.inf
                if pa.types.is_dictionary(cells.type) and not is_number(cells.type.value_type):
                    longest = max(longest, pc.max(pc.binary_length(cells.dictionary)).as_py() or 0)
    return longest
