"""The edge table: which columns are the ends, and the ids that they hold."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparsegnn.data.errors import DataError, option, phrase
from sparsegnn.data.options import TableOptions
from sparsegnn.data.tables import ids, names
from sparsegnn.data.tables.names import listed
from sparsegnn.data.tables.table import Table


@dataclass
class Edges:
    """The rows of an edge table, with each distinct id stored once."""

    ends: np.ndarray  # [2, E], indices into `ids`
    ids: pa.Array  # the distinct ids, as first written
    keys: pa.Array  # the same, in the form in which they are compared
    weight: np.ndarray | None
    columns: dict[str, str | None]  # the names of the source, target and weight columns


def read_edges(table: Table, options: TableOptions, node_table: Table | None, notes: list[str]) -> Edges:
    """The edges in `table`, whose columns are freed on the way. What was decided is added to `notes`."""
    if len(table.names) < 2:
        raise DataError(f"{table.path} has one column, but an edge table needs a source and a target")
    source, target = _end_columns(table, options)
    if table.layout.unsure and not _starts_with_an_edge(table, source, target, node_table):
        if node_table is None or len(table) == 1:
            either = phrase(option("header", True), " or ", option("header", False))
            raise table.error(source, 0, phrase("may be a column name or a node; give ", either))
        table.use_first_row_as_header()
    weight = None if options.weight is None else table.require_option("weight", options.weight)
    chosen = {"source": source, "target": target, "weight": weight}
    columns = {role: None if column is None else table.reference(column) for role, column in chosen.items()}
    notes.append(f"edges from column {table.names[source]!r} to column {table.names[target]!r}")
    if unused := [name for column, name in enumerate(table.names) if name and column not in chosen.values()]:
        hint = " (see --weight)" if weight is None else ""
        notes.append(f"edge columns not used{hint}: {listed(unused)}")
    refuse_totals(table, (source, target))
    values = None if weight is None else _weights(table, weight)

    chunks = table.text(source).chunks + table.text(target).chunks
    table.columns = []  # the text is freed as it is encoded
    ends, written = _encoded(chunks)
    ends = ends.reshape(2, -1)
    if fault := ids.damaged(written, table.names):
        row, side = np.argwhere((ends == written.index(fault[0]).as_py()).T)[0]
        raise table.error((source, target)[side], row, fault[1], cell=fault[0])
    merged, keys = ids.factorize(pa.chunked_array([ids.keys(written)]))
    if len(keys) < len(written):
        first = written.take(np.unique(merged, return_index=True)[1])
        ends = merged[ends]
        written = first if ids.as_integers(keys) is None else keys
    return Edges(ends, written, keys, values, columns)


def refuse_totals(table: Table, columns: tuple[int, ...]) -> None:
    """A spreadsheet's last row of sums would pass for one more node or edge."""
    for column in {0, *columns}:
        last = table.columns[column][-1]
        if re.fullmatch(r"(grand |sub)?totals?:?|sum", str(last.as_py()), re.IGNORECASE):
            others = [table.text(other)[:-1] for other in {column, *columns}]
            if all(pc.index(cells, last).as_py() < 0 for cells in others):
                raise table.error(
                    column, len(table) - 1, "looks like a row of totals; remove it, or move it up"
                )


def _end_columns(table: Table, options: TableOptions) -> tuple[int, int]:
    source = table.conventional(names.SOURCE)
    if options.source is not None:
        source = table.require_option("source", options.source)
    target = table.conventional(names.TARGET)
    if options.target is not None:
        target = table.require_option("target", options.target)
    free = [column for column in range(len(table.names)) if column not in (source, target)]
    # Ids of the edges themselves, and weights, are the last choice.
    free.sort(
        key=lambda column: (
            names.plain(table.names[column]) in ("", "id", "edgeid", "index", "unnamed0", "weight")
        )
    )
    source, target = (free.pop(0) if column is None else column for column in (source, target))
    if source == target:
        raise DataError(
            f"the source and the target are both the column {table.names[source]!r} of {table.path}"
        )
    return source, target


def _starts_with_an_edge(table: Table, source: int, target: int, node_table: Table | None) -> bool:
    """Whether either end in the first row is seen again, as no column name would be."""
    first = pa.array([table.columns[column][0].as_py() for column in (source, target)])
    others = [table.columns[source][1:], table.columns[target][1:]]
    others += [] if node_table is None else map(node_table.text, range(len(node_table.names)))
    return any(pc.any(pc.is_in(cells, first)).as_py() for cells in others)


def _weights(table: Table, column: int) -> np.ndarray:
    values, _ = table.numbers(column)
    if not (finite := np.abs(values) <= np.finfo(np.float32).max).all():
        raise table.error(column, finite.argmin(), "is not a finite weight")
    return values.astype(np.float32)


def _encoded(chunks: list[pa.Array]) -> tuple[np.ndarray, pa.Array]:
    """As `factorize`, emptying `chunks`. Integers, the usual ids, hash faster than their text."""
    for done, chunk in enumerate(chunks):
        if (numbers := ids.as_integers(chunk)) is None:
            chunks[:done] = [pc.cast(earlier, pa.string()) for earlier in chunks[:done]]
            break
        chunks[done] = numbers
    codes, distinct = ids.factorize(pa.chunked_array(chunks))
    chunks.clear()
    return codes, pc.cast(distinct, pa.string())
