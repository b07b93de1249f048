"""What a user can say about their files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """How to read a graph. A column is a name, in any letter case, or a position from 0 (-1 is the last).

    `directed` and `features` apply to every file format, the rest to tables only.

    Attributes:
        nodes: The node table.
        label: Its label column. Default: the one named label, class or target, if any.
        id: Its id column. Default: the one named like an id, else the first.
        source: The edge table's column of sources. Default: the one named like it, else the first.
        target: Its column of targets. Default: the one named like it, else the second.
        weight: Its column of weights. Default: no weights.
        directed: Keep edges as given, instead of adding their reverses.
        features: A `.npy` matrix with a row per node, which is memory-mapped and replaces other features,
            or a `.json` object from node id to a list of feature indices, which adds to them.
        ignore: Node columns that must not become features.
        header: Whether the tables have a header row. Default: detected.
        decimal: "." or ",". Needed only when a number such as 1,234 could be read both ways.
    """

    nodes: str | PathLike[str] | None = None
    label: str | int | None = None
    id: str | int | None = None
    source: str | int | None = None
    target: str | int | None = None
    weight: str | int | None = None
    directed: bool = False
    features: str | PathLike[str] | None = None
    ignore: Sequence[str | int] = ()
    header: bool | None = None
    decimal: str | None = None

    def __post_init__(self) -> None:
        ignore: Any = () if self.ignore is None else self.ignore
        object.__setattr__(self, "ignore", (ignore,) if isinstance(ignore, str | int) else tuple(ignore))

    def updated(self, other: "TableOptions") -> "TableOptions":
        """These options, with every field that `other` sets away from its default."""
        return replace(
            self,
            **{name: value for name, value in vars(other).items() if value != getattr(TableOptions, name)},
        )

    def as_json(self) -> dict[str, Any]:
        """These options as plain data, with absolute paths."""
        paths = {"nodes": self.nodes, "features": self.features}
        absolute = {name: str(Path(path).expanduser().absolute()) for name, path in paths.items() if path}
        return vars(self) | absolute | {"ignore": list(self.ignore)}

    @property
    def mapped_features(self) -> bool:
        """Whether `features` is a `.npy` matrix, which is memory-mapped and replaces the other features."""
        return str(self.features).lower().endswith(".npy")
