"""Numbers as people write them: 1234.5, 1,234.5, 1.234,5, 1 234,5, $12 and the accountant's (12) and 12-."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# The spellings of "no value" that can mean nothing else, and those that do so only among numbers.
NO_VALUE = ("", "nan", "null", "n/a", "#n/a", "<na>", "\\n", "?")
NO_NUMBER = (*NO_VALUE, "na", "none", "-", ".")
FAILED_FORMULA = r"^#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)$"


def _pattern(decimal: str, thousands: str) -> str:
    digits = rf"(\d+|[1-9]\d{{0,2}}([{thousands} ']\d{{3}})+)"
    return rf"^[$€£]?[+-]?(({digits}([{decimal}]\d*)?|[{decimal}]\d+)(e[+-]?\d+)?|inf|infinity) ?[%$€£]?$"


PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_COMPILED = {decimal: re.compile(pattern, re.IGNORECASE) for decimal, pattern in PATTERNS.items()}


def decimal_marks(cell: str) -> set[str]:
    """The decimal marks with which `cell` is a number. Empty if it is text."""
    return {decimal for decimal, pattern in _COMPILED.items() if pattern.match(cell)}


def proven_decimal(cells: Iterable[str]) -> str | None:
    """The decimal mark that some of `cells` need, unless others need the opposite."""
    needed = {min(marks) for marks in map(decimal_marks, set(cells)) if len(marks) == 1}
    return min(needed) if len(needed) == 1 else None


def try_cast(cells: Any, kind: pa.DataType) -> Any:
    """`cells` as `kind`, or None. Arrow words an error for every bad cell, so a few are tried first."""
    try:
        pc.cast(cells[:20], kind)
        return pc.cast(cells, kind)
    except pa.ArrowInvalid:
        return None


def parse(cells: pa.ChunkedArray, decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """The value of each cell, NaN where it has none, and a mask of the cells that hold text instead."""
    if decimal == "." and (values := try_cast(pc.if_else(pc.equal(cells, ""), None, cells), pa.float64())):
        return values.to_numpy(), np.zeros(len(cells), bool)
    distinct = cells.unique()
    text = pc.replace_substring(pc.utf8_lower(pc.utf8_normalize(distinct, "NFKC")), "\N{MINUS SIGN}", "-")
    text = pc.replace_substring_regex(text, r"^\((.*\d.?)\)$|^(.*\d)-$", r"-\1\2")
    valid = pc.match_substring_regex(text, PATTERNS[decimal])
    digits = pc.replace_substring_regex(pc.if_else(valid, text, None), rf"[^\w+{decimal}-]", "")
    values = pc.cast(pc.replace_substring(digits, ",", "."), pa.float64())
    is_text = pc.invert(pc.or_(valid, pc.is_in(text, pa.array(NO_NUMBER))))
    index = pc.index_in(cells, distinct)
    return values.take(index).to_numpy(), is_text.take(index).to_numpy()
