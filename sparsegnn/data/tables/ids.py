"""Node ids. They are text, so "007" is not "7"; but "7.0" is "7" when all of them are whole numbers."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparsegnn.data.tables.numbers import FAILED_FORMULA, NO_NUMBER, try_cast

INTEGER = r"^-?\d+$"
ROUNDED = r"^\d(\.\d{1,5})?E\+[1-9]\d$"  # what a spreadsheet saves for a number of 12 digits or more


def damaged(ids: pa.Array, header: list[str]) -> tuple[str, str] | None:
    """One of `ids` that is no id, and why. Left in, it would join all its edges to one false node."""
    is_number = pc.match_substring_regex(ids, r"^-?\d[\d.eE+]*$")
    words = ids.filter(pc.invert(is_number))
    suspects = {
        "is empty, but an id is needed": words.filter(pc.equal(words, "")),
        "is a spreadsheet's error, not an id": words.filter(pc.match_substring_regex(words, FAILED_FORMULA)),
        "was rounded by a spreadsheet; save ids as text": ids.filter(pc.match_substring_regex(ids, ROUNDED)),
    }
    if len(words) < len(ids) / 2:
        blank = pc.is_in(pc.utf8_lower(words), pa.array(NO_NUMBER))
        suspects["marks a missing value, but an id is needed"] = words.filter(blank)
        suspects["repeats the header"] = words.filter(pc.is_in(words, pa.array(header)))
    return next(((found[0].as_py(), problem) for problem, found in suspects.items() if len(found)), None)


def keys(ids: pa.Array) -> pa.Array:
    """The form in which ids are compared."""
    as_float = pc.match_substring_regex(ids, r"^-?\d+(\.0+|(\.\d+)?[eE]\+\d\d?)$")
    if pc.any(as_float).as_py() and pc.all(pc.or_(as_float, pc.match_substring_regex(ids, INTEGER))).as_py():
        floats = pc.cast(pc.if_else(as_float, ids, "0"), pa.float64()).to_numpy()
        if (floats % 1 == 0).all() and (np.abs(floats) < 2**53).all():
            return pc.if_else(as_float, pc.cast(pa.array(floats.astype(np.int64)), pa.string()), ids)
    return ids if pc.all(pc.string_is_ascii(ids)).as_py() else pc.utf8_normalize(ids, "NFD")


def near_keys(ids: pa.Array, hashtags: bool) -> pa.Array:
    """The form in which ids that were probably meant to be one are equal: "007" and "7", or "Ann" and "ann".

    Unless ids may be `hashtags`, "#ann" is a row that was commented out.
    """
    if as_integers(ids) is not None:
        return ids
    folded = pc.utf8_lower(ids if pc.all(pc.string_is_ascii(ids)).as_py() else pc.utf8_normalize(ids, "NFKD"))
    folded = pc.replace_substring_regex(folded if hashtags else pc.utf8_ltrim(folded, "#"), r"\s\s+", " ")
    return pc.replace_substring_regex(folded, r"(^|:)['+]?0*(\d+)(\.0+)?$", r"\1\2")


def as_integers(ids: pa.Array) -> pa.Array | None:
    """`ids` as int64, if that loses nothing of how they are written."""
    numbers = try_cast(ids, pa.int64())
    return numbers if numbers is not None and pc.cast(numbers, pa.string()).equals(ids) else None


def as_array(ids: pa.Array) -> np.ndarray:
    """`ids` for the user: int64 if that loses nothing of how they are written, else strings."""
    numbers = as_integers(ids)
    return (ids if numbers is None else numbers).to_numpy(zero_copy_only=False, writable=True)


def factorize(cells: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """Each cell's index among the distinct cells, and those, in order of appearance."""
    encoded = cells.dictionary_encode()
    codes = np.concatenate([chunk.indices.to_numpy() for chunk in encoded.chunks])
    return codes, encoded.chunks[-1].dictionary


def positions(wanted: pa.Array, among: pa.Array) -> np.ndarray:
    """Where each of `wanted` is in `among`, or -1."""
    return pc.index_in(wanted, among).fill_null(-1).to_numpy(zero_copy_only=False, writable=True)


def prefixed(prefix: Any, ids: pa.Array) -> pa.Array:
    """Each of `ids` as PREFIX:ID. `prefix` is one string, or one for each."""
    return pc.binary_join_element_wise(prefix, ids, ":")
