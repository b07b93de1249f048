"""The options that several commands share."""

from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from sparsegnn.data import TableOptions

DATA_HELP = (
    "cora, citeseer, pubmed, an edge table, a .npz or .mtx file, or a folder of Planetoid or .npy files."
)


def option(panel: str | None, text: str, *names: str, metavar: str | None = None) -> Any:
    """A switch has no `metavar`; the blank keeps the help from showing one."""
    return typer.Option(*names, help=text, metavar=metavar or " ", rich_help_panel=panel, show_default=False)


def _table(text: str, *names: str, metavar: str | None = "COL") -> Any:
    return option(
        "Your own files (COL is a name, or a position from 0; -1 is the last)", text, *names, metavar=metavar
    )


Nodes = Annotated[str | None, _table("The node table: ids, labels and features.", metavar="TABLE")]
Label = Annotated[str | None, _table("Its column of classes. An empty cell means unlabelled.", "--label")]
Id = Annotated[str | None, _table("Its column of ids.", "--id")]
Ignore = Annotated[list[str] | None, _table("A column of it that must not be a feature. Repeatable.")]
Source = Annotated[str | None, _table("The edge table's column of sources.")]
Target = Annotated[str | None, _table("Its column of targets.")]
Weight = Annotated[str | None, _table("Its column of weights.")]
Directed = Annotated[bool, _table("Keep edges one-way.", "--directed", metavar=None)]
Features = Annotated[
    str | None, _table("A .npy matrix, memory-mapped, or .json lists of indices.", metavar="FILE")
]
Header = Annotated[
    bool | None,
    _table("Whether tables have a header. Default: detected.", "--header/--no-header", metavar=None),
]
Decimal = Annotated[str | None, _table("The decimal mark, where it is ambiguous.", metavar="MARK")]

Device = Annotated[str, option(None, "cpu (the default), cuda, cuda:1 or mps.", metavar="D")]
Json = Annotated[bool, option(None, "Print one JSON object on stdout, and nothing else there.", "--json")]
Overwrite = Annotated[bool, option(None, "Replace what is already at --out.", "--overwrite")]


def table_options(given: dict[str, Any]) -> "TableOptions":
    """From a command's parameters, which are named after the fields."""
    from sparsegnn.data import TableOptions

    values = {field.name: given[field.name] for field in fields(TableOptions)}
    values["ignore"] = tuple(values["ignore"] or ())
    return TableOptions(**values)


def require_source(data: str | None) -> None:
    """Catch a mistyped path without the seconds that importing the readers takes. They judge all else."""
    if data is not None and not data.isalpha() and not Path(data).expanduser().exists():
        raise FileNotFoundError(f"there is no file or folder {data}")
