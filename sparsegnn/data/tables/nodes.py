"""Which column of a node table holds the ids."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparsegnn.data.errors import DataError, option
from sparsegnn.data.tables import ids, names
from sparsegnn.data.tables.edges import Edges, refuse_totals
from sparsegnn.data.tables.files import Request
from sparsegnn.data.tables.table import Table

ROW_NUMBER = "row number"
SEARCHED_COLUMNS = 200


def named_id(table: Table, request: Request) -> int | None:
    """The id column as far as names show: the one given, a named index, or the one named like an id."""
    if request.column("id") is not None and (column := table.find(request.column("id"))) is not None:
        return column
    if table.index is not None and not names.INDEX.fullmatch(table.names[table.index]):
        return table.index
    if (column := table.conventional(names.ID)) is not None:
        return column
    is_text = table.index is not None and pa.types.is_string(table.columns[table.index].type)
    return table.index if is_text else None


def likely_ids(tables: list[Table], request: Request) -> pa.Array | None:
    """The cells that are probably node ids, before the edges can show it. None without a node table."""
    chunks = []
    for table in tables:
        named = named_id(table, request)
        searched = range(min(len(table.names), SEARCHED_COLUMNS))
        guesses = [column for column in searched if _holds_ids(table, column)] if named is None else [named]
        chunks += [chunk for column in guesses or [0] for chunk in table.text(column).chunks]
        if not guesses:
            chunks.append(pa.array(np.arange(len(table) + 1)).cast(pa.string()))
    return pa.concat_arrays(chunks) if chunks else None


def find_ids(table: Table, edges: Edges, request: Request, is_first: bool) -> int:
    """The id column, which is added if it is the row number. Stops unless its ids fit those of the `edges`."""
    if table.unsure and len(table) > 1 and _starts_with_names(table, edges):
        table.use_first_row_as_header()
    if request.options.id is not None and len(request.options.node_tables) == 1:
        table.require_option("id", request.options.id)
    column = named_id(table, request)
    start = request.remembered("first_row") if is_first and column is None else None
    if start is not None:
        return _number_rows(table, edges, start)
    if request.column("id") is None or table.find(request.column("id")) is None:
        if request.bipartite and column is None and table.has_header:
            column = table.conventional(
                names.plain(str(edges.columns.get(end))) for end in ("source", "target")
            )
        return _best_match(table, column, edges, request)
    assert column is not None
    return _checked(table, column, edges, _hits(table, column, edges))


def _starts_with_names(table: Table, edges: Edges) -> bool:
    """Whether no cell of the first row is an end of an edge, or is seen again in its column."""
    first = pa.array([cells[0].as_py() for cells in table.columns])
    seen = (pc.index(cells[1:], cells[0]).as_py() >= 0 for cells in table.columns if cells[0].as_py())
    return not any(seen) and not pc.any(pc.is_in(edges.ids, first)).as_py()


def _number_rows(table: Table, edges: Edges, start: int) -> int:
    """Rows that were reordered keep their numbers in an index, saved or not. So do a filtered DataFrame's."""
    rows = np.arange(len(table))
    column = table.conventional(("index", "", "unnamed0")) if table.index is None else table.index
    index = None if column is None else ids.as_integers(table.text(column).combine_chunks())
    is_filtered = table.index is not None and _first_row(table, edges) != start
    if index is not None and (is_filtered or np.array_equal(np.sort(index), rows)):
        rows = index.to_numpy()
    elif table.partitioned:
        raise DataError(f"{table.name} needs a column of ids, as partitions do not keep the order of rows")
    return table.add(ROW_NUMBER, pa.array(rows + start))


def _checked(table: Table, column: int, edges: Edges, hits: int) -> int:
    own = table.text(column).combine_chunks()
    refuse_totals(table, (column,))
    if fault := ids.damaged(own, table.names):
        raise table.error(column, own.index(fault[0]).as_py(), fault[1])
    if not _fits(hits, table, edges):
        raise _mismatch(table, column, _better(table, column, edges, hits), edges)
    return column


def _holds_ids(table: Table, column: int) -> bool:
    """Whether nearly every row has a value of its own, and that is no fraction."""
    cells = table.columns[column]
    is_fraction = re.fullmatch(r"-?\d*\.\d*[1-9]\d*", str(cells[0].as_py()))
    return not is_fraction and len(cells.unique()) >= 0.9 * len(table)


def _hits(table: Table, column: int, edges: Edges) -> int:
    """How many of the edges' ids the column holds, or nearly does."""
    own = table.text(column).combine_chunks()
    hits = int((ids.positions(edges.keys, ids.keys(own)) >= 0).sum())
    if hits == min(len(edges.keys), len(table)):
        return hits
    return max(
        hits, int((ids.positions(ids.near_keys(edges.keys, True), ids.near_keys(own, True)) >= 0).sum())
    )


def _fits(hits: int, table: Table, edges: Edges) -> bool:
    """Whether most ends are in the table, or most of its rows are ends, as when it lists the labelled few."""
    return 2 * hits >= min(len(edges.keys), len(table))


def _better(table: Table, column: int, edges: Edges, hits: int) -> int | None:
    """A column that holds more of the edges' ids. Unless `column` lacks most, it must be named as ids are."""
    is_poor = 2 * hits < len(edges.keys) and hits < len(table)
    others = [
        other
        for other, name in enumerate(table.names)
        if (names.names_an_id(name) or other == table.index or (is_poor and other < SEARCHED_COLUMNS))
        and other != column
        and _holds_ids(table, other)
    ]
    most, best = max(((_hits(table, other, edges), -other) for other in others), default=(0, 0))
    is_better = (
        most > hits and _fits(most, table, edges) and (is_poor or most in (len(edges.keys), len(table)))
    )
    return -best if is_better else None


def _best_match(table: Table, named: int | None, edges: Edges, request: Request) -> int:
    """The `named` column, or else the first, unless another column or the row number fits the edges better."""
    column = _first_column(table, edges, request) if named is None else named
    start = _first_row(table, edges)
    is_label = named is None and start is not None and column == table.conventional(names.LABEL)
    hits = 0 if is_label else _hits(table, column, edges)
    if hits == len(edges.keys):
        return _checked(table, column, edges, hits)
    if (better := _better(table, column, edges, hits)) is not None:
        most = _hits(table, better, edges)
        is_like_an_id = better == table.index or names.names_an_id(table.names[better])
        if named is not None or start is None or most == len(edges.keys):
            if named is None and is_like_an_id:
                return _checked(table, better, edges, most)
            raise _mismatch(table, column, better, edges)
        if names.names_an_id(table.names[better]):
            column = better
            hits = most
    if start is None:
        return _checked(table, column, edges, hits)
    is_id = named is not None or (hits and names.names_an_id(table.names[column]))
    if is_id and column not in map(table.find, request.options.ignore):
        name = table.reference(column)
        raise DataError(
            f"the edges name the nodes {start} to {start + len(table) - 1:,}, which fits the rows of "
            f"{table.name} better than its column {name!r}; give ",
            option("ignore", name),
            " to number the rows, or ",
            option("id", name),
        )
    return _number_rows(table, edges, start)


def _first_column(table: Table, edges: Edges, request: Request) -> int:
    """The first that is not the label, nor an index of pandas that only counts the rows."""
    label = None if request.options.has_labels else request.column("label")
    column = int(label is not None and table.find(label) == 0 and len(table.names) > 1)
    is_index = not table.names[column] or names.INDEX.fullmatch(table.names[column])
    if is_index and column + 1 < len(table.names) and _holds_ids(table, column + 1):
        return max((column + 1, column), key=lambda other: _hits(table, other, edges))
    return column


def _first_row(table: Table, edges: Edges) -> int | None:
    """0 or 1, if the edges' ids span exactly as many numbers from there as the table has rows."""
    numbers = ids.as_integers(edges.keys)
    if numbers is None:
        return None
    low, high = (int(extreme.as_py()) for extreme in pc.min_max(numbers).values())
    return low if low in (0, 1) and high - low + 1 == len(table) else None


def _mismatch(table: Table, column: int, better: int | None, edges: Edges) -> DataError:
    own = ids.keys(table.text(column).combine_chunks())
    lacking = edges.ids.filter(ids.positions(edges.keys, own) < 0)
    problem = (
        f"{len(lacking):,} of the {len(edges.keys):,} nodes in the edges, such as {lacking[0].as_py()!r:.60}, "
        f"are not in column {table.names[column]!r} of {table.name}"
    )
    if better is not None:
        advice = f"; column {table.names[better]!r} would match: give "
        return DataError(problem, advice, option("id", table.reference(better)))
    if edges.columns.get("source") is None:
        return DataError(problem, ", nor in any other")
    ends = " and ".join(repr(edges.columns[role]) for role in ("source", "target"))
    return DataError(
        f"{problem}, nor in any other; check that the edges' ends are the columns {ends} (",
        option("source", ...),
        ", ",
        option("target", ...),
        ")",
    )
