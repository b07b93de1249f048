"""Lists of numbers that are written in one cell, as "[0.1, 0.3]" or "0,1,0"."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparsegnn.data.errors import DataError, option, phrase
from sparsegnn.data.limits import MAX_COLUMNS, check_dense_size
from sparsegnn.data.tables.numbers import NO_VALUE
from sparsegnn.data.tables.table import Table

_NUMBER = r"([+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan)"
_NUMBERS = rf"\s*{_NUMBER}([\s,;|]+{_NUMBER})*[\s,]*"
_LIST = rf"(?i)^({_NUMBERS}|\[{_NUMBERS}\]|\({_NUMBERS}\)|\{{{_NUMBERS}\}})$"
# A few whole numbers with spaces between are more likely a telephone number or a date.
_LIKELY = re.compile(
    r"[\[({]\s*[-+.\dn]|[-+.\de]+\s*[,;|]|[-+\d]*\.[-+\de]*\s|([-+\d]+\s+){5}", re.IGNORECASE
)


def may_be_vector(cell: str) -> bool:
    """Whether `cell` starts as a list of numbers does."""
    return bool(_LIKELY.match(cell))


def expand(table: Table, column: int, insist: bool) -> list[int]:
    """Add a column NAME[i] for each element, and return their positions.

    A column that holds other text gives none, unless the caller does `insist`. So does one of lists of many
    lengths, which may be entered in `table.lists`. A few cells that differ from the rest are an error.
    """
    cells = table.text(column).combine_chunks()
    filled = ~pc.is_in(pc.utf8_lower(cells), pa.array([*NO_VALUE, "[]"])).to_numpy(zero_copy_only=False)
    valid = pc.match_substring_regex(cells, _LIST).to_numpy(zero_copy_only=False) & filled
    if not insist and valid.sum() < 0.9 * filled.sum():
        return []
    blanked = pc.utf8_trim(cells.filter(valid), "[](){}, \t\n")
    for mark in ",;|":
        blanked = pc.replace_substring(blanked, mark, " ")
    words = pc.ascii_split_whitespace(blanked)
    lengths = np.zeros(len(cells), np.int64)
    lengths[valid] = pc.list_value_length(words)
    length = int(np.bincount(lengths[valid], minlength=1).argmax())
    odd = filled & ((lengths != length) | ~valid)
    name = table.names[column]
    if not insist and odd.sum() > max(1, 0.1 * filled.sum()):
        if len(cells.unique()) > len(cells) / 2:  # those that repeat are categories
            table.lists.add(name)
        return []
    if odd.any():
        problem = (
            f"is not a list of {length:,} numbers like the others" if length else "is not a list of numbers"
        )
        advice = phrase("; correct or empty it, or leave the column out with ", option("ignore", ...))
        raise table.error(column, odd.argmax(), phrase(problem, advice))
    if length > MAX_COLUMNS:
        raise DataError(f"the lists in column {name!r} are longer than the limit of {MAX_COLUMNS:,} columns")
    check_dense_size(f"the column {name!r}", (len(cells), length), 8)
    values = np.full((length, len(cells)), np.nan)
    values[:, valid] = pc.cast(words.flatten(), pa.float64()).to_numpy().reshape(valid.sum(), length).T
    table.vectors[name] = length
    return [table.add(f"{name}[{element}]", pa.array(values[element])) for element in range(length)]
