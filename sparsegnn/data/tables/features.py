"""Node columns as features, following a plan: plain JSON data that says how each column is encoded."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sparsegnn.data.drift import width_of
from sparsegnn.data.errors import DataError, listed, option, phrase
from sparsegnn.data.limits import check_dense_size
from sparsegnn.data.tables import vectors
from sparsegnn.data.tables.ids import factorize
from sparsegnn.data.tables.table import Table

# {"name", "categories", "blank"}, or {"name", "squash", "shift", "scale", "fill", "flag"} for numbers.
Step = dict[str, Any]


def encode_features(table: Table, encoding: dict[str, Any], nodes: int, notes: list[str]) -> np.ndarray:
    """x `[nodes, F]`. Nodes past the table's rows are encoded as rows of empty cells."""
    plan = encoding.get("plan", [])
    _expand_vectors(table, encoding.get("vectors", {}))
    starts = np.cumsum([0, *map(width_of, plan)])
    check_dense_size("features", (nodes, int(starts[-1])))
    x = np.zeros((nodes, starts[-1]), np.float32)
    exact = {name: column for column, name in enumerate(table.names)}
    names = [step["name"] for step in plan]
    columns = [
        exact[name] if name in exact else table.require(name, "that the model was trained on")
        for name in names
    ]

    gaps = []
    for group in table.groups([place for place, step in enumerate(plan) if "categories" not in step]):
        own = [columns[place] for place in group]
        values = np.full((len(group), nodes), np.nan)
        values[:, : len(table)] = checked(table, own, *table.numbers(own))
        squash, shift, scale, fill, flag = (
            np.array([plan[place][key] for place in group])[:, None]
            for key in ("squash", "shift", "scale", "fill", "flag")
        )
        missing = np.isnan(values)
        x[:, starts[group]] = np.where(missing, fill, (squashed(values, squash) - shift) / scale).T
        x[:, starts[group][flag[:, 0]] + 1] = missing[flag[:, 0]].T
        gaps += [names[place] for place in np.array(group)[missing[:, : len(table)].any(1)]]

    rare = []
    places = [place for place, step in enumerate(plan) if "categories" in step]
    for place, (codes, words) in zip(places, categories(table, [columns[i] for i in places]), strict=True):
        number = {word: index for index, word in enumerate(plan[place]["categories"])}
        found = np.array([number.get(word, -1 if word else -2) for word in words])[codes]
        rows = np.flatnonzero(found >= 0)
        x[rows, starts[place] + found[rows]] = 1
        if -1 in found:
            rare.append(names[place])
    if gaps:
        notes.append(f"empty numbers filled with the mean: {listed(gaps)}")
    if rare:
        notes.append(f"rare or new categories encoded as empty: {listed(rare)}")
    return x


def categories(table: Table, columns: Sequence[int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each column's codes, and its words in order of appearance, blind to letter case and to "7.0" for "7"."""
    for group in table.groups(columns):
        codes, distinct = factorize(table.stacked(group))
        folded = pc.utf8_lower(pc.utf8_normalize(distinct, "NFKD"))
        merged, distinct = factorize(
            pa.chunked_array([pc.replace_substring_regex(folded, r"^(\d+)\.0$", r"\1")])
        )
        words = distinct.to_numpy(zero_copy_only=False)
        # With a range of numbers for each column, one pass orders the words of them all.
        shared = merged[codes].reshape(len(group), -1) + len(words) * np.arange(len(group))[:, None]
        codes, used = pd.factorize(shared.reshape(-1))
        for own in codes.reshape(shared.shape):
            yield own - own[0], words[used[own[0] : own.max() + 1] % len(words)]


def checked(table: Table, columns: Sequence[int], values: np.ndarray, is_text: np.ndarray) -> np.ndarray:
    """The `values` [K, N] of `columns`, unless one is text or past float32."""
    if (bad := is_text | (np.abs(values) > np.finfo(np.float32).max)).any():
        place, row = np.argwhere(bad)[0]
        advice = phrase("correct or empty it, or leave the column out with ", option("ignore", ...))
        raise table.error(columns[place], row, phrase("is not a finite number; ", advice))
    return values


def squashed(values: np.ndarray, knee: np.ndarray) -> np.ndarray:
    """`values` [K, N], with the tail of each row beyond its `knee` [K, 1] made logarithmic, unless that is 0."""
    return np.where(knee, np.arcsinh(values / np.where(knee, knee, 1)), values) if knee.any() else values


def _expand_vectors(table: Table, lengths: dict[str, int]) -> None:
    for name, length in lengths.items():
        if name not in table.vectors and (column := table.find(name)) is not None:
            table.names[column] = name
            vectors.expand(table, column, insist=True)
        if table.vectors.get(name, length) != length:
            raise DataError(
                f"column {name!r} of {table.name} holds {table.vectors[name]:,} numbers a row, but the model was "
                f"trained on {length:,}"
            )
