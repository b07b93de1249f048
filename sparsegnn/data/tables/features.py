"""Node columns as features. A plan, which is plain JSON data, says how each column is encoded."""

from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparsegnn.data.errors import DataError, option, phrase
from sparsegnn.data.limits import check_dense_size
from sparsegnn.data.tables.ids import factorize, positions
from sparsegnn.data.tables.names import listed, names_an_id
from sparsegnn.data.tables.table import Table

# {"name", "categories"}, or {"name", "squash", "shift", "scale", "fill", "flag"} for numbers.
Step = dict[str, Any]

MAX_CATEGORIES = 256
FEW = 20  # up to this many distinct values prove nothing about ids or free text
DATE = r"^(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d? [a-z]{3} \d{4})([ t]\d\d?:.*)?$"


def plan_features(table: Table, columns: list[int], label: int | None, notes: list[str]) -> list[Step]:
    """Decide what becomes of each of `columns`, and say so in `notes`."""
    plan = []
    groups = defaultdict(list)
    for column in columns:
        name = table.names[column]
        copied = label is not None and table.columns[column].equals(table.columns[label])
        verdict, step = ("left out, as a copy of the label", None) if copied else _judge(table, column)
        groups[verdict].append(name)
        if step is not None:
            if table.names.count(name) > 1:
                raise DataError(f"{table.path} has several columns named {name!r}; rename all but one")
            plan.append({"name": name} | step)
    notes += [f"{verdict}: {listed(names)}" for verdict, names in groups.items()]
    return plan


def encode_features(table: Table, plan: list[Step], nodes: int, notes: list[str]) -> np.ndarray:
    """`[nodes, F]`. Nodes past the table's rows are encoded as rows of empty cells."""
    widths = [len(step["categories"]) if "categories" in step else 1 + step["flag"] for step in plan]
    check_dense_size("features", (nodes, sum(widths)))
    x = np.zeros((nodes, sum(widths)), np.float32)
    exact = {name: column for column, name in enumerate(table.names)}
    gaps = []
    rare = []
    for step, start in zip(plan, np.cumsum([0, *widths]), strict=False):
        name = step["name"]
        column = exact[name] if name in exact else table.require(name, "that the model was trained on")
        if "categories" in step:
            codes, distinct = _categories(table, column)
            found = positions(distinct, pa.array(step["categories"], pa.string()))[codes]
            rows = np.flatnonzero(found >= 0)
            x[rows, start + found[rows]] = 1
            unmatched_lengths = pc.binary_length(distinct).to_numpy()[codes[found < 0]]
            if unmatched_lengths.any():
                rare.append(name)
            continue
        values = np.full(nodes, np.nan)
        values[: len(table)] = _checked(table, column, *table.numbers(column))
        missing = np.isnan(values)
        scaled = (_squashed(values, step["squash"]) - step["shift"]) / step["scale"]
        x[:, start] = np.where(missing, step["fill"], scaled)
        if step["flag"]:
            x[:, start + 1] = missing
        if missing[: len(table)].any():
            gaps.append(name)
    if gaps:
        notes.append(f"empty numbers filled with the mean: {listed(gaps)}")
    if rare:
        notes.append(f"rare or new categories encoded as empty: {listed(rare)}")
    return x


def _judge(table: Table, column: int) -> tuple[str, Step | None]:
    values, is_text = table.numbers(column)
    numbers = values[~np.isnan(values)]
    id_name = names_an_id(table.names[column])
    if not is_text.any() and not len(numbers):
        return "left out, as empty", None
    if id_name or len(numbers) <= is_text.sum() or (is_text.any() and _is_scale(table, column, is_text)):
        return _judge_text(table, column, id_name)
    _checked(table, column, values, is_text)
    if len(numbers) > FEW and np.ptp(numbers) == len(numbers) - 1 and (np.diff(np.sort(numbers)) == 1).all():
        return "left out, as ids", None
    return "numeric features", _scaling(numbers) | {"flag": len(numbers) < len(values)}


def _is_scale(table: Table, column: int, is_text: np.ndarray) -> bool:
    """Whether text among numbers is a level of a short scale, such as 1, 2, 3+, rather than a slip."""
    codes, distinct = _categories(table, column)
    return len(distinct) <= FEW and bool((np.bincount(codes)[codes[is_text]] > 1).all())


def _judge_text(table: Table, column: int, id_name: bool) -> tuple[str, Step | None]:
    codes, distinct = _categories(table, column)
    counts = np.bincount(codes)
    counts[pc.binary_length(distinct).to_numpy() == 0] = 0  # an empty cell is no category
    levels = np.count_nonzero(counts)
    words = pc.count_substring(distinct, " ").to_numpy().mean() + 1
    if len(distinct) == 1:
        return "left out, as constant", None
    if pc.all(pc.match_substring_regex(distinct.filter(counts > 0), DATE)).as_py():
        return "left out, as dates", None
    if counts.max() == 1 or (levels > FEW and (levels > counts.sum() / 2 or words > 5)):
        return "left out, as ids" if id_name or words < 1.2 else "left out, as free text", None
    common = np.sort(np.argsort(-counts, kind="stable")[: min(levels, MAX_CATEGORIES)])
    common = common[counts[common] > 1] if levels > FEW else common
    return "category features", {"categories": distinct.take(common).to_pylist()}


def _categories(table: Table, column: int) -> tuple[np.ndarray, pa.Array]:
    """As `factorize`, but blind to letter case and to how accents and whole numbers are written."""
    codes, distinct = factorize(table.text(column))
    folded = pc.replace_substring_regex(
        pc.utf8_lower(pc.utf8_normalize(distinct, "NFKD")), r"^(\d+)\.0$", r"\1"
    )
    merged, distinct = factorize(pa.chunked_array([folded]))
    return merged[codes], distinct


def _checked(table: Table, column: int, values: np.ndarray, is_text: np.ndarray) -> np.ndarray:
    if (bad := is_text | (np.abs(values) > np.finfo(np.float32).max)).any():
        advice = phrase("correct or empty it, or leave the column out with ", option("ignore", ...))
        raise table.error(column, bad.argmax(), phrase("is not a finite number; ", advice))
    return values


def _scaling(numbers: np.ndarray) -> Step:
    """Mean 0 and variance 1, after squashing a long tail. Flags and counts keep their zeros."""
    squash = 0.0
    shift = 0.0
    scale = float(np.abs(numbers).max()) or 1.0
    is_flag = ((numbers == 0) | (numbers == 1)).all()
    is_count = numbers.min() == 0 and (numbers == 0).mean() > 0.9
    if not (is_flag or is_count):
        centred = (numbers - numbers.mean()) / (numbers.std() or 1)
        if abs((centred**3).mean()) > 3:
            squash = float(np.median(np.abs(numbers[numbers != 0])))
        numbers = _squashed(numbers, squash)
        shift = float(numbers.mean())
        scale = float(numbers.std()) if np.ptp(numbers) else scale
    return {"squash": squash, "shift": shift, "scale": scale, "fill": float(numbers.mean() - shift) / scale}


def _squashed(values: np.ndarray, knee: float) -> np.ndarray:
    return np.arcsinh(values / knee) if knee else values
