"""What a user can say about their files."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

from sparsegnn.data.errors import DataError, Wording, option

TYPES = ("number", "category", "vector")


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """How to read a graph. A column is a name, in any letter case, or a position from 0 (-1 is the last).

    `directed` and `features` apply to every file format, the rest to tables only.

    Attributes:
        nodes: The node table, as a path or a DataFrame; or a list of them, which are joined by id.
        label: Its label column. Default: the one named label, class or target, if any. Or the labels
            themselves: an array in the order of the nodes, or a Series or dict by id.
        id: Its id column. Default: the one named like an id, else the first, else the row number.
        source: The edge table's column of sources. Default: found by its name and by the node ids.
        target: Its column of targets. Default: found in the same way.
        weight: Its column of weights. Default: no weights.
        directed: Keep edges as given, instead of adding their reverses.
        features: A matrix with a row per node, which replaces other features: an array, a SciPy matrix or a
            `.npy` file, which is memory-mapped. Or a `.json` object from node id to a list of feature indices,
            which adds to them.
        ignore: Node columns that must not become features.
        header: Whether the tables have a header row. Default: detected.
        decimal: "." or ",". Needed only when a number such as 1,234 could be read both ways.
        split: The node column that holds train, val and test, or 0, 1 and 2; or the mask columns, in that order.
        split_by_time: A node column of dates or numbers. The oldest 60% train, and the newest 20% test.
        unlabelled: The labels that mean "no label", beside an empty cell. "" keeps every value as a class.
        bipartite: Whether sources and targets are different kinds of node, each with ids of its own.
        encoding: The encoding of text files, such as Excel's "cp1252". Default: UTF-8 or UTF-16.
        types: From node column to "number", "category" or "vector". Kept as a tuple of pairs.

    >>> TableOptions(label="topic", directed=True).updated(TableOptions(label="genre")).given()
    {'label': 'genre', 'directed': True}
    """

    nodes: Any = None
    label: Any = None
    id: str | int | None = None
    source: str | int | None = None
    target: str | int | None = None
    weight: str | int | None = None
    directed: bool = False
    features: Any = None
    ignore: Sequence[str | int] = ()
    header: bool | None = None
    decimal: str | None = None
    split: Any = ()
    split_by_time: str | int | None = None
    unlabelled: Any = ()
    bipartite: bool | None = None
    encoding: str | None = None
    types: Any = ()

    def __post_init__(self) -> None:
        pairs = self.types.items() if isinstance(self.types, Mapping) else _several(self.types)
        settled: dict[str, Any] = {
            "ignore": _several(self.ignore),
            "split": _several(self.split),
            "unlabelled": tuple(map(str, _several(self.unlabelled))),
            "types": tuple(map(_typed_column, pairs)),
        }
        if isinstance(self.nodes, list | tuple):
            settled["nodes"] = tuple(self.nodes) if len(self.nodes) > 1 else next(iter(self.nodes), None)
        single = [getattr(self, name) for name in ("id", "source", "target", "weight", "split_by_time")]
        if not all(isinstance(column, str | Integral | None) for column in single):
            raise DataError(
                "id, source, target, weight and split_by_time each take a column's name or position"
            )
        for name, value in settled.items():
            object.__setattr__(self, name, value)

    def given(self) -> dict[str, Any]:
        """The fields that are set away from their defaults."""
        return {
            field.name: value
            for field in fields(self)
            if (value := getattr(self, field.name)) is not None
            and not (isinstance(value, bool | tuple) and value == field.default)
        }

    def updated(self, other: "TableOptions") -> "TableOptions":
        """These options, with every field that `other` sets away from its default."""
        return replace(self, **other.given())

    def refuse(self, names: Iterable[str], subject: str) -> None:
        """Stop if one of the options `names`, which mean nothing for `subject`, is given."""
        for name in sorted(self.given().keys() & set(names)):
            worded = Wording(name, "--type") if name == "types" else option(name)
            raise DataError(worded, f" is an option for tables, and does not apply to {subject}")

    def as_json(self) -> dict[str, Any]:
        """These options as plain data, with absolute paths. None of them may be `in_memory`."""
        plain = {
            name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()
        }
        nodes = [_absolute(table) for table in self.node_tables]
        return plain | {
            "nodes": nodes if len(nodes) > 1 else next(iter(nodes), None),
            "features": self.features and _absolute(self.features),
            "types": [list(pair) for pair in self.types],
        }

    @property
    def node_tables(self) -> tuple[Any, ...]:
        """Each node table, as it was given."""
        return self.nodes if isinstance(self.nodes, tuple) else () if self.nodes is None else (self.nodes,)

    @property
    def has_labels(self) -> bool:
        """Whether `label` holds the labels themselves, rather than naming a column."""
        return not isinstance(self.label, str | Integral | None)

    @property
    def in_memory(self) -> bool:
        """Whether a node table, the labels or the features are objects rather than files."""
        parts = (*self.node_tables, self.features)
        return self.has_labels or not all(part is None or is_path(part) for part in parts)

    @property
    def feature_matrix(self) -> bool:
        """Whether `features` is a matrix, which replaces the other features."""
        return (
            str(self.features).lower().endswith(".npy")
            if is_path(self.features)
            else self.features is not None
        )


def is_path(source: object) -> bool:
    """Whether `source` names a file, rather than being the data itself."""
    return isinstance(source, str | PathLike)


def type_option(column: str, kind: str) -> Wording:
    """The option that gives `column` the type `kind`."""
    return Wording(f"types={{{column!r}: {kind!r}}}", f"--type {column}={kind}")


def _several(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)


def _typed_column(given: Any) -> tuple[str | int, str]:
    """From a pair, or from the text COL=TYPE."""
    column, kind = given.rpartition("=")[::2] if isinstance(given, str) else given
    if kind not in TYPES or column == "":
        raise DataError(
            "a column's type is number, category or vector, as in ",
            type_option("zip", "category"),
            f", not {given if isinstance(given, str) else kind!r}",
        )
    return column, kind


def _absolute(path: str | PathLike[str]) -> str:
    return str(Path(path).expanduser().absolute())
