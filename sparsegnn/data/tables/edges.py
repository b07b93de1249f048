"""The rows of an edge table, and the ids that they hold."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparsegnn.data.errors import DataError, listed, option, phrase
from sparsegnn.data.tables import ids
from sparsegnn.data.tables.ends import end_columns, names_two_kinds
from sparsegnn.data.tables.files import Request
from sparsegnn.data.tables.names import names_an_id
from sparsegnn.data.tables.table import Table


@dataclass
class Edges:
    """The rows of an edge table, with each distinct id stored once."""

    ends: np.ndarray  # [2, E], indices into `ids`
    ids: pa.Array  # the distinct ids, as first written
    keys: pa.Array  # the same, in the form in which they are compared
    weight: np.ndarray | None
    columns: dict[str, str | None]  # the names of the source, target and weight columns
    hashtags: bool = False  # ids may start with "#"

    def side(self, end: int) -> np.ndarray:
        """A mask of the `ids` that are sources (0) or targets (1)."""
        used = np.zeros(len(self.ids), bool)
        used[self.ends[end]] = True
        return used

    def in_two_spaces(self, prefixes: list[str]) -> "Edges":
        """These edges, with a source and a target of the same id as two nodes, each named with its prefix."""
        sides = [self.side(0), self.side(1)]
        number = np.cumsum(sides, dtype=np.int32).reshape(2, -1) - 1
        written, keys = (
            pa.concat_arrays(
                [ids.prefixed(prefix, own.filter(side)) for prefix, side in zip(prefixes, sides, strict=True)]
            )
            for own in (self.ids, self.keys)
        )
        return replace(self, ends=np.take_along_axis(number, self.ends, axis=1), ids=written, keys=keys)


def read_edges(table: Table, request: Request, node_ids: pa.Array | None, notes: list[str]) -> Edges:
    """The edges in `table`, whose columns are freed on the way. What was decided is added to `notes`."""
    source, target = end_columns(table, request, node_ids)
    if table.unsure and not _starts_with_an_edge(table, (source, target), node_ids):
        if len(table) == 1 or not _is_header(table, (source, target), node_ids, request.legacy):
            either = phrase(option("header", True), " or ", option("header", False))
            raise table.error(source, 0, phrase("may be a column name or a node; give ", either))
        table.use_first_row_as_header()
        source, target = end_columns(table, request, node_ids)
    weight = (
        None if request.column("weight") is None else table.require_option("weight", request.column("weight"))
    )
    chosen = {"source": source, "target": target, "weight": weight}
    columns = {role: None if column is None else table.reference(column) for role, column in chosen.items()}
    notes.append(f"edges from column {table.names[source]!r} to column {table.names[target]!r}")
    used = {*chosen.values(), table.index}
    if unused := [name for column, name in enumerate(table.names) if name and column not in used]:
        hint = " (one can be the weight)" if weight is None else ""
        notes.append(f"edge columns not used{hint}: {listed(unused)}")
    refuse_totals(table, (source, target))
    values = None if weight is None else read_weights(table, weight)

    chunks = [chunk for column in (source, target) for chunk in _id_chunks(table, column)]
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
    edges = Edges(ends, written, keys, values, columns, table.hashtags)
    if request.saved is None and request.options.bipartite is None:
        _refuse_two_spaces(edges, table.name, table.names[source], table.names[target])
    return edges


def read_weights(table: Table, column: int) -> np.ndarray:
    """float32 [E], all finite."""
    values = table.numbers([column])[0][0]
    if not (finite := np.abs(values) <= np.finfo(np.float32).max).all():
        raise table.error(column, finite.argmin(), "is not a finite weight")
    return values.astype(np.float32)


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


def _refuse_two_spaces(edges: Edges, name: str, source: str, target: str) -> None:
    """Stop when columns that are named for two kinds of node share numbers, which may be two nodes each."""
    if not names_two_kinds(source, target) or (numbers := ids.try_cast(edges.keys, pa.int64())) is None:
        return
    sides = [edges.side(0), edges.side(1)]
    both_count_up = all(numbers.to_numpy()[side].min() in (0, 1) for side in sides)
    are_ids = names_an_id(source) and names_an_id(target)
    if (shared := sides[0] & sides[1]).any() and (are_ids or (both_count_up and not _avoids_loops(edges))):
        raise DataError(
            f"{edges.ids[shared.argmax()]} is in both {source!r} and {target!r} of {name}; give ",
            option("bipartite", True),
            " if those are two nodes, or ",
            option("bipartite", False),
            " if they are one",
        )


def _avoids_loops(edges: Edges) -> bool:
    """Whether no row holds one number twice, though several would if the two columns were numbered apart."""
    out, into = (np.bincount(end, minlength=len(edges.ids)) for end in edges.ends)
    expected = np.minimum(out / edges.ends.shape[1] * into, 0.5).sum()
    return expected > 6 and not (edges.ends[0] == edges.ends[1]).any()


def _starts_with_an_edge(table: Table, ends: tuple[int, int], node_ids: pa.Array | None) -> bool:
    """Whether either end in the first row is seen again, as no column name would be."""
    first = pa.array([table.columns[column][0].as_py() for column in ends])
    others = [table.columns[column][1:] for column in ends] + ([] if node_ids is None else [node_ids])
    return any(pc.any(pc.is_in(cells, first)).as_py() for cells in others)


def _is_header(table: Table, ends: tuple[int, int], node_ids: pa.Array | None, legacy: bool) -> bool:
    """Whether a first row of unknown words is surely no edge: it names ids, or the node table lists most ends."""
    if all(names_an_id(table.columns[column][0].as_py()) for column in ends):
        return True
    if node_ids is None or legacy:
        return node_ids is not None
    return any(pc.mean(pc.is_in(table.columns[column][1:1000], node_ids)).as_py() >= 0.5 for column in ends)


def _id_chunks(table: Table, column: int) -> list[pa.Array]:
    cells = table.columns[column]
    if pa.types.is_signed_integer(cells.type) and not cells.null_count:
        return cells.cast(pa.int64()).chunks
    return table.text(column).chunks


def _encoded(chunks: list[pa.Array]) -> tuple[np.ndarray, pa.Array]:
    """As `factorize`, emptying `chunks`. Integers, the usual ids, hash faster than their text."""
    for done, chunk in enumerate(chunks):
        if (numbers := chunk if chunk.type == pa.int64() else ids.as_integers(chunk)) is None:
            chunks[:] = [pc.cast(chunk, pa.string()) for chunk in chunks]
            break
        chunks[done] = numbers
    codes, distinct = ids.factorize(pa.chunked_array(chunks))
    chunks.clear()
    return codes, pc.cast(distinct, pa.string())
