"""Several node tables and repeated rows, as one table with a row for each id."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparsegnn.data.tables import ids, names
from sparsegnn.data.tables.table import Table


def merged(tables: list[tuple[Table, int]], notes: list[str]) -> tuple[Table, int]:
    """One table with a row for each id, and its id column, from `tables` and theirs.

    Columns of the same name are one column. Rows of the same id are one row, and must not contradict each other.
    """
    own_ids = [table.text(column).combine_chunks() for table, column in tables]
    codes, distinct = ids.factorize(pa.chunked_array([ids.keys(own) for own in own_ids]))
    head, id_column = tables[0]
    if len(tables) == 1 and len(distinct) == len(head):
        return head, id_column
    whole = replace(
        head, name=" and ".join(table.name for table, _ in tables), names=[], columns=[], rows=[], parts=[]
    )
    whole.vectors = {name: length for table, _ in tables for name, length in table.vectors.items()}
    whole.lists = {name for table, _ in tables for name in table.lists}
    whole.categorical = {name for table, _ in tables for name in table.categorical}
    whole.semicolons = any(table.semicolons for table, _ in tables)
    marks = {table.likely_decimal for table, _ in tables} - {None}
    whole.likely_decimal = marks.pop() if len(marks) == 1 else None
    whole.added = head.added if len(tables) == 1 else 0
    for number, (table, column) in enumerate(tables):
        own, codes = np.split(codes, [len(table)])
        rows = _distinct_rows(table, column, own, len(distinct), notes)
        if number and not table.has_header:
            table.names = [f"{number + 1}:{name}" for name in table.names]
        places = {name: place for place, name in enumerate(whole.names) if place != id_column}
        chosen = pa.array(rows, mask=rows < 0)
        for other, name in enumerate(table.names):
            cells = table.columns[other].take(chosen)
            cells = cells.fill_null("") if pa.types.is_string(cells.type) else cells
            if number == 0 or (other != column and name not in places):
                whole.names.append(name)
                whole.columns.append(cells)
            elif other != column and name and not names.INDEX.fullmatch(name):
                whole.columns[places[name]] = _combined(whole, places[name], cells, table, other, rows)
        whole.parts.append((table, rows))
    written = pa.concat_arrays(own_ids)
    first = ids.positions(distinct, pa.concat_arrays([ids.keys(own) for own in own_ids]))
    whole.columns[id_column] = pa.chunked_array([written.take(first)])
    return whole, id_column


def _distinct_rows(
    table: Table, id_column: int, codes: np.ndarray, nodes: int, notes: list[str]
) -> np.ndarray:
    """The table's first row for each node, or -1. A later row must be the same in every cell."""
    rows = np.full(nodes, -1)
    rows[codes[::-1]] = np.arange(len(codes))[::-1]
    later = np.flatnonzero(rows[codes] != np.arange(len(codes)))
    if not len(later):
        return rows
    for column, name in enumerate(table.names):
        if column != id_column and name and not names.INDEX.fullmatch(name):
            cells = table.text(column)
            differs = pc.not_equal(cells.take(later), cells.take(rows[codes[later]])).to_numpy()
            if differs.any():
                row = later[differs.argmax()]
                problem = f"is also the id in row {table.row(rows[codes[row]])}, which has another {name!r}"
                raise table.error(id_column, row, problem)
    notes.append(f"repeated rows of {table.name}, merged: {len(later):,}")
    return rows


def _combined(
    whole: Table, place: int, cells: pa.ChunkedArray, table: Table, column: int, rows: np.ndarray
) -> Any:
    """The column at `place`, with its gaps filled from the `cells` that `table` has under the same name."""
    earlier = whole.text(place)
    later = pc.cast(cells, pa.string()).fill_null("")
    is_gap = pc.equal(earlier, "")
    differs = pc.and_not(pc.and_(pc.not_equal(later, ""), pc.not_equal(earlier, later)), is_gap).to_numpy()
    if differs.any():
        node = int(differs.argmax())
        problem = f"is {earlier[node].as_py()!r:.60} in an earlier table; rename one of the two columns"
        raise table.error(column, rows[node], problem)
    return pc.if_else(is_gap, later, earlier)
