"""The options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from sparsegnn.data import TableOptions

DATA_HELP = (
    "cora, citeseer, pubmed, an edge table (text, Parquet or .xlsx), a GraphML, GML, GEXF, .npz or .mtx file, "
    "or a folder of Planetoid or .npy files."
)


def option(panel: str | None, text: str, *names: str, metavar: str | None = None) -> Any:
    """A Typer option with the help `text`, listed in `panel`. A switch has no `metavar`, and shows none."""
    return typer.Option(*names, help=text, metavar=metavar or " ", rich_help_panel=panel, show_default=False)


def _table_flag(kind: Any, text: str, *names: str, metavar: str | None = "COL") -> Any:
    panel = "Your own files (COL is a name, or a position from 0; -1 is the last)"
    return Annotated[kind, option(panel, text, *names, metavar=metavar)]


# A flag for each field of `TableOptions`, in the order of the help.
TABLE_FLAGS = {
    "nodes": _table_flag(
        list[str] | None,
        "The node table: ids, labels and features. Repeat it to join several.",
        metavar="TABLE",
    ),
    "label": _table_flag(str | None, "Its column of classes. An empty cell means unlabelled.", "--label"),
    "unlabelled": _table_flag(
        list[str] | None, "A label that means none. Repeatable; '' keeps every value.", metavar="VALUE"
    ),
    "id": _table_flag(str | None, "Its column of ids.", "--id"),
    "ignore": _table_flag(list[str] | None, "A column of it that must not be a feature. Repeatable."),
    "types": _table_flag(
        list[str] | None,
        "Read a column of it as number, category or vector. Repeatable.",
        "--type",
        metavar="COL=TYPE",
    ),
    "split": _table_flag(
        list[str] | None, "Its column of train, val and test, or 0, 1 and 2. Repeat it for masks."
    ),
    "split_by_time": _table_flag(
        str | None, "Its column of times: train on the oldest nodes, test on the newest."
    ),
    "source": _table_flag(str | None, "The edge table's column of sources."),
    "target": _table_flag(str | None, "Its column of targets."),
    "weight": _table_flag(str | None, "Its column of weights."),
    "directed": _table_flag(bool, "Keep edges one-way.", "--directed", metavar=None),
    "bipartite": _table_flag(
        bool | None,
        "Whether sources and targets each have ids of their own.",
        "--bipartite/--no-bipartite",
        metavar=None,
    ),
    "features": _table_flag(
        str | None, "A .npy matrix, memory-mapped, or .json lists of indices.", metavar="FILE"
    ),
    "header": _table_flag(
        bool | None, "Whether tables have a header. Default: detected.", "--header/--no-header", metavar=None
    ),
    "decimal": _table_flag(str | None, "The decimal mark, where it is ambiguous.", metavar="MARK"),
    "encoding": _table_flag(
        str | None, "The encoding of text, such as Excel's cp1252. Default: UTF-8 or UTF-16.", metavar="NAME"
    ),
}

Device = Annotated[str, option(None, "cpu (the default), cuda, cuda:1 or mps.", metavar="D")]
Json = Annotated[bool, option(None, "Print one JSON object on stdout, and nothing else there.", "--json")]
Overwrite = Annotated[bool, option(None, "Replace what is already at --out.", "--overwrite")]


def with_table_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the `TABLE_FLAGS` in place of the keyword `tables`, and pass them on as one `TableOptions`."""
    parameters = list(inspect.signature(command).parameters.values())
    place = [parameter.name for parameter in parameters].index("tables")
    parameters[place : place + 1] = [
        parameters[place].replace(name=name, annotation=flag, default=getattr(TableOptions, name))
        for name, flag in TABLE_FLAGS.items()
    ]

    @functools.wraps(command)
    def with_flags(**given: Any) -> None:
        tables = TableOptions(**{name: given.pop(name) for name in TABLE_FLAGS})
        command(tables=tables, **given)

    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags


def require_source(data: str | None) -> None:
    """Catch a mistyped path without the seconds that importing the readers takes. They judge all else."""
    if data is not None and not data.isalpha() and not Path(data).expanduser().exists():
        raise FileNotFoundError(f"there is no file or folder {data}")
