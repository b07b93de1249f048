"""Class names: which spellings are one class, and their numbers in a saved encoding."""

import re
from typing import Any
from unicodedata import normalize

import numpy as np


def spelling(name: str) -> str:
    """The form in which labels are compared: "Yes" is "YES", and "+1" and "1.0" are "1"."""
    name = " ".join(normalize("NFC", name).casefold().replace("\N{MINUS SIGN}", "-").split())
    return re.sub(r"^\+?(-?\d+)(\.0+)?$", r"\1", name)


def renumbered(y: np.ndarray, names: list[str], saved: dict[str, Any], notes: list[str]) -> np.ndarray:
    """`y`, whose values index `names`, with the class numbers of the `saved` encoding."""
    exact = {name: number for number, name in enumerate(saved["classes"])}
    near = {} if saved["version"] == 1 else {spelling(name): number for name, number in exact.items()}
    numbers = np.array([*(exact.get(name, near.get(spelling(name), -1)) for name in names), -1])[y]
    if unknown := np.count_nonzero((numbers < 0) & (y >= 0)):
        notes.append(f"nodes whose class the model does not know, taken as unlabelled: {unknown:,}")
    return numbers
