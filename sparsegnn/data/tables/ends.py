"""Which two columns of an edge table are the ends, and whether it is an edge table at all."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparsegnn.data.errors import DataError, listed, option
from sparsegnn.data.tables import ids, names
from sparsegnn.data.tables.files import Request
from sparsegnn.data.tables.numbers import parse
from sparsegnn.data.tables.table import Table

SAMPLE_ROWS = 20_000
SAMPLE_COLUMNS = 100


def end_columns(table: Table, request: Request, node_ids: pa.Array | None) -> tuple[int, int]:
    """The source and the target: those given, else those named so, else those that match the `node_ids`."""
    if len(table.names) < 2:
        raise DataError(f"{table.name} has one column, but an edge table needs a source and a target")
    source, target = (request.position(table, role) for role in ("source", "target"))
    if source is None or target is None:
        taken = (source, target, request.position(table, "weight"))
        free = [column for column in range(len(table.names)) if column not in taken]
        named = [
            table.conventional(words) for words in (names.SOURCE + names.FIRST, names.TARGET + names.SECOND)
        ]
        given = [end for end in (source, target) if end is not None]
        if not given and (None in named or table.index is not None):
            _refuse_matrix(table)
        found = _choose(table, free, given, named, node_ids)
        found.sort(key=lambda column: (column == named[1]) - (column == named[0]))
        source, target = (found.pop(0) if end is None else end for end in (source, target))
    if source == target:
        raise DataError(
            f"the source and the target are both the column {table.names[source]!r} of {table.name}"
        )
    return source, target


def _choose(
    table: Table, free: list[int], given: list[int], named: list[int | None], node_ids: pa.Array | None
) -> list[int]:
    """The ends that were not `given`, among the `free` columns."""
    needed = 2 - len(given)
    if len(free) < needed:
        raise DataError(f"{table.name} needs a source and a target beside its weights")
    plain = {column: names.plain(table.names[column]) for column in free}
    is_counter = {column: bool(names.COUNTER.fullmatch(name)) for column, name in plain.items()}
    candidates = [column for column in free if plain[column] not in names.MEASURES]
    candidates = (candidates if len(candidates) >= needed else free)[:SAMPLE_COLUMNS]
    by_name = [column for column in named if column is not None and column in candidates]
    if len(candidates) == needed or (len(by_name) == needed and node_ids is None):
        return candidates if len(candidates) == needed else by_name

    hits, shares = _matches(table, [*candidates, *given], node_ids)
    if len(by_name) == needed and all(hits[column] for column in by_name):
        return by_name
    most = max((hits[column] for column in candidates if not is_counter[column]), default=0)
    # Part of the ends match when the node table lists only the labelled few.
    partly = {column for column in candidates if node_ids is not None and 2 * hits[column] >= most}
    matching = [
        column for column in candidates if hits[column] and (shares[column] >= 0.5 or column in partly)
    ]
    for kept in (matching, candidates):  # the edges' own ids are the last choice
        if len(others := [column for column in kept if not is_counter[column]]) >= needed:
            kept[:] = others
    best = matching[:needed]
    if len(best) == needed and (best == candidates[:needed] or not _may_be_chance(table, best, hits)):
        if len(matching) == needed or _first_stand_out(table, matching, needed, hits, shares):
            return best
    elif len(candidates) == needed or len(by_name) == needed:
        return candidates if len(candidates) == needed else by_name
    elif not table.has_header and (hits[candidates[0]] or set(matching) <= set(candidates[:needed])):
        return candidates[:needed]  # as is the custom
    shown = listed([table.names[column] for column in candidates])
    raise DataError(
        f"cannot tell which columns of {table.name} are the ends of its edges, among {shown}; give ",
        option("source", ...),
        " and ",
        option("target", ...),
    )


def _may_be_chance(table: Table, columns: list[int], hits: dict[int, int]) -> bool:
    """Whether one of `columns` holds numbers that match few of the nodes, as a rating or a count would."""
    enough = max(max(hits.values()) / 2, min(names.FEW, len(table) // 10))
    return any(hits[column] < enough and not table.numbers([column])[1].any() for column in columns)


def _first_stand_out(
    table: Table, matching: list[int], needed: int, hits: dict[int, int], shares: dict[int, float]
) -> bool:
    """Whether the first `needed` of too many `matching` columns are the ends."""
    counts = [hits[column] for column in matching]
    rival = max(counts[needed:])
    if not table.has_header:  # the custom holds, unless one of the first numbers the edges or their kinds
        is_numbering = shares[matching[0]] < 0.8 * min(shares[column] for column in matching[1 : needed + 1])
        is_outdone = rival > 2 * min(counts[:needed]) and 2 * rival >= max(counts)
        return not (is_numbering or is_outdone)
    first, second, *others = (names.kind_of(table.names[column]) for column in matching)
    is_pair = needed == 2 and first == second and first not in ("", *others)  # as in city1, city2, km
    return is_pair or min(counts[:needed]) >= 2 * rival


def _matches(
    table: Table, columns: list[int], node_ids: pa.Array | None
) -> tuple[dict[int, int], dict[int, float]]:
    """How many of each column's distinct values are node ids, and what share of them.

    Without `node_ids`, a value counts as one if two columns hold it.
    """
    step = max(1, len(table) // SAMPLE_ROWS)
    samples = []
    for column in columns:
        cells = table.columns[column]
        sample = pa.chunked_array([chunk[::step] for chunk in cells.chunks], cells.type).unique().drop_null()
        samples.append(ids.near_keys(sample.cast(pa.string()), hashtags=True).unique())
    values = pa.concat_arrays(samples)
    if node_ids is None:
        codes, _ = ids.factorize(pa.chunked_array([values]))
        found = np.bincount(codes)[codes] > 1
    else:
        found = ids.positions(values, ids.near_keys(node_ids, hashtags=True)) >= 0
    found &= pc.binary_length(values).to_numpy() > 0
    pieces = dict(
        zip(columns, np.split(found, np.cumsum([len(sample) for sample in samples[:-1]])), strict=True)
    )
    hits = {column: int(piece.sum()) for column, piece in pieces.items()}
    return hits, {column: hits[column] / max(len(piece), 1) for column, piece in pieces.items()}


def _refuse_matrix(table: Table) -> None:
    """Stop at an adjacency matrix, with or without the names of its rows and columns."""
    width = len(table.names) - table.added
    for first_column, first_row in ((0, 0), (1, 0), (0, 1), (1, 1)):
        size = width - first_column
        is_square = size == len(table) - first_row
        if size < 3 or len(table) < 3 or not (is_square or first_column == first_row == 0):
            continue
        corner = min(size, SAMPLE_COLUMNS)
        columns = [
            table.columns[first_column + i][first_row:][: corner if is_square else 1000]
            for i in range(corner)
        ]
        cells = pa.chunked_array(
            [chunk.cast(pa.string()).fill_null("") for cells in columns for chunk in cells.chunks]
        )
        values, is_text = (part.reshape(corner, -1) for part in parse(cells, "."))
        values = np.nan_to_num(values)
        is_binary = np.isin(values, (0, 1)).all()
        is_regular = is_square and (
            (values == values.T).all() or not values.diagonal().any() or (values == 0).mean() > 0.5
        )
        if not is_text.any() and (is_binary or is_regular or (is_square and size > 8)):
            raise DataError(
                f"{table.name} looks like an adjacency matrix, not a list of edges; give it as a SciPy sparse "
                "matrix, .npz or .mtx, or else name the ends with ",
                option("source", ...),
                " and ",
                option("target", ...),
            )


def names_two_kinds(source: str, target: str) -> bool:
    """Whether these columns are named for different kinds of node, as "user_id" and "item_id" are."""
    kinds = [names.kind_of(name) for name in (source, target)]
    return all(kinds) and kinds[0] != kinds[1] and not any(re.fullmatch(names.ROLES, kind) for kind in kinds)
