"""Node ids. They are text, so "007" is not "7"; but "7.0" is "7" when all of them are whole numbers."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def keys(ids: pa.Array) -> pa.Array:
    """The form in which ids are compared."""
    if pc.all(pc.match_substring_regex(ids, r"^-?\d+(\.0+)?$")).as_py():
        return pc.replace_substring_regex(ids, r"\.0+$", "")
    return ids if pc.all(pc.string_is_ascii(ids)).as_py() else pc.utf8_normalize(ids, "NFKD")


def as_integers(ids: pa.Array) -> pa.Array | None:
    """`ids` as int64, if that loses nothing of how they are written."""
    try:
        numbers = pc.cast(ids, pa.int64())
    except pa.ArrowInvalid:
        return None
    return numbers if pc.cast(numbers, pa.string()).equals(ids) else None


def as_array(ids: pa.Array) -> np.ndarray:
    numbers = as_integers(ids)
    return (ids if numbers is None else numbers).to_numpy(zero_copy_only=False, writable=True)


def factorize(cells: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """Each cell's index among the distinct cells, and those, in order of appearance."""
    encoded = cells.dictionary_encode()
    return np.concatenate([chunk.indices.to_numpy() for chunk in encoded.chunks]), encoded.chunks[
        -1
    ].dictionary


def positions(wanted: pa.Array, among: pa.Array) -> np.ndarray:
    """Where each of `wanted` is in `among`, or -1."""
    return pc.index_in(wanted, among).fill_null(-1).to_numpy(zero_copy_only=False, writable=True)
