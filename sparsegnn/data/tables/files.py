"""What was asked for, and the edge and node tables that it names, whatever their format."""

import io
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from sparsegnn.data.errors import DataError, option
from sparsegnn.data.formats import NETWORKS, format_of, open_bytes
from sparsegnn.data.limits import reading
from sparsegnn.data.options import TableOptions, is_path
from sparsegnn.data.tables import names
from sparsegnn.data.tables.excel import sheet_as_csv
from sparsegnn.data.tables.frames import from_frame
from sparsegnn.data.tables.layout import Hints
from sparsegnn.data.tables.parquet import read_parquet
from sparsegnn.data.tables.table import Table
from sparsegnn.data.tables.text import read_text


@dataclass(frozen=True)
class Request:
    """The arguments of `read`. An option that the user leaves out is the one in the `saved` encoding."""

    options: TableOptions
    saved: dict[str, Any] | None
    seed: int

    def remembered(self, key: str, default: Any = None) -> Any:
        """An entry of the saved encoding."""
        return (self.saved or {}).get(key, default)

    def column(self, role: str) -> Any:
        """The column that was given or remembered for `role`, such as "source" or "label"; else None."""
        given = self.options.given().get(role)
        return self.remembered("columns", {}).get(role) if given is None else given

    def position(self, table: Table, role: str) -> int | None:
        """Where that column is. A remembered one may be missing, as the newer graph may have other names."""
        if (given := getattr(self.options, role)) is not None:
            return table.require_option(role, given)
        return None if self.column(role) is None else table.find(self.column(role))

    @property
    def legacy(self) -> bool:
        """Whether the encoding is of version 1. Its files are read as they were then, to give the same graph."""
        return self.remembered("version") == 1

    @property
    def directed(self) -> bool:
        """Whether edges stay one-way."""
        return bool(self.options.directed or self.remembered("directed"))

    @property
    def bipartite(self) -> bool:
        """Whether sources and targets have ids of their own."""
        given = self.options.bipartite
        return bool(self.remembered("bipartite") if given is None else given)


def edge_table(source: Any, request: Request) -> Table:
    """The table of a path or a DataFrame."""
    known = [*map(request.column, ("source", "target", "weight")), *names.SOURCE, *names.TARGET]
    if not request.legacy:
        known += [name for name in names.FIRST + names.SECOND if len(name) > 5]  # shorter ones may be ids
    return _open(source, "edges", request, known, None)


def node_tables(request: Request, hashtags: bool = False) -> list[Table]:
    """Each table of the option `nodes`. `hashtags`: whether the edges' ids may start with "#"."""
    options = request.options
    known = [*map(request.column, ("id", "label", "split_by_time")), *options.ignore, *options.split]
    known += [*dict(options.types), *names.ID, *names.LABEL]
    return [_open(source, "nodes", request, known, hashtags) for source in options.node_tables]


def _open(source: Any, role: str, request: Request, known: list[Any], hashtags: bool | None) -> Table:
    options = request.options
    if options.decimal not in (None, ".", ","):
        raise DataError(option("decimal"), f" must be . or , but is {options.decimal!r}")
    if isinstance(source, pd.DataFrame | pd.Series):
        table = from_frame(pd.DataFrame(source), f"the DataFrame of {role}")
    elif is_path(source):
        words = {
            names.plain(name) for name in known if isinstance(name, str) and not name.lstrip("-").isdigit()
        }
        hints = Hints(options.header, words - {""}, hashtags, role == "edges", request.legacy)
        with reading(path := Path(source).expanduser()):
            table = _from_file(path, role, request, hints)
    else:
        raise DataError(f"a table of {role} is a path or a DataFrame, not a {type(source).__name__}")
    if not len(table):
        raise DataError(f"{table.name} has a header but no rows")
    table.decimal = options.decimal or (None if table.likely_decimal else request.remembered("decimal"))
    return table


def _from_file(path: Path, role: str, request: Request, hints: Hints) -> Table:
    found = format_of(path)
    if found == "Parquet":
        return read_parquet(path, request.legacy)
    if found == "Excel":
        notes: list[str] = []
        content = partial(io.BytesIO, sheet_as_csv(path, role, notes))
        table = read_text(path, content, hints._replace(separator=","), None)
        table.notes += notes
        return table
    if found == "folder":
        raise DataError("it is a folder without Parquet files; name the table itself")
    if found in (*NETWORKS, "Matrix Market", "NumPy .npz") and not request.legacy:
        raise DataError(f"it is a graph in {found} format, not a table of {role}")
    if found != "text" and not request.legacy:
        raise DataError(
            f"it is in {found} format, which sparsegnn does not read; save it as CSV, Parquet or .xlsx, "
            "or a whole graph as GraphML, GML, GEXF, .npz or .mtx"
        )
    return read_text(path, partial(open_bytes, path), hints, request.options.encoding)
