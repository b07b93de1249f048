"""Labels, splits, leaks and vectors among the columns of a node table."""

import numpy as np
import pandas as pd
import pytest
import torch
from table_cases import chain, chain_frames, features, labels, parts, reader, said
from torch_geometric.data import Data

from sparsegnn.data import DataError, TableOptions, read

CLASSES = np.random.default_rng(0).integers(0, 3, 150)
NAMES = np.array(["cat", "dog", "emu"])[CLASSES]
NOISE = np.random.default_rng(1).normal(size=150).round(3)


@pytest.fixture
def tables(tmp_path):
    return reader(tmp_path)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        ("x y unknown Unlabelled UNLABELED", {}, "x y - - -"),
        ("-1 0 1 2", {}, "- 0 1 2"),
        ("-1.0 0.0 1.0 2.0 unknown", {}, "- 0 1 2 -"),
        ("-999 0 1", {}, "- 0 1"),
        ("-1 x y", {}, "- x y"),
        ("-1 1 +1", {}, "-1 +1 +1"),
        ("-2 -1 0 1 2", {}, "-2 -1 0 1 2"),
        ("-1 0 1", {"unlabelled": -1}, "- 0 1"),
        ("-1.0 0.0 1.0", {"unlabelled": "-1"}, "- 0 1"),
        ("-1 0 1", {"unlabelled": ""}, "-1 0 1"),
        ("-1 0 1 2", {"unlabelled": ""}, "-1 0 1 2"),
        ("NA EU unknown ?", {"unlabelled": ""}, "NA EU unknown ?"),
        ("NA x y tbd", {"unlabelled": ["NA", "TBD"]}, "- x y -"),
        ("yes Yes YES yes no No no", {}, "yes yes yes yes no no no"),
        ("A a B", {"types": {"label": "category"}}, "A a B"),
    ],
)
def test_which_labels_are_classes(tables, cells, options, expected):
    text = chain(label=cells.split())
    dataset = tables(*text, **options)
    assert [name or "-" for name in labels(dataset).values()] == expected.split()
    assert said(dataset, "unlabelled (") == ("-" in expected.split())
    again = tables(*text, dataset.encoding)
    assert labels(again) == labels(dataset) and not said(again, "does not know")


@pytest.mark.parametrize(
    ("cells", "value"),
    [("-1 0 1", "-1"), ("NA EU AS", "NA"), ("None x y", "None"), ("fraud unknown", "unknown")],
)
def test_a_label_that_may_mean_none_stops(tables, cells, value):
    with pytest.raises(DataError, match="may or may not be a class") as caught:
        tables(*chain(label=cells.split()))
    assert (
        f"--unlabelled {value} if it means no label, or --unlabelled '' if"
        in caught.value.wording.command_line
    )


def test_a_newer_graph_may_spell_a_class_otherwise(tables):
    saved = tables(*chain(label=["yes", "no", "unknown"])).encoding
    assert tables(*chain(label=["NO", "Yes", "maybe", "NA"]), saved).data.y.tolist() == [0, 1, -1, -1]


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (np.random.default_rng(0).lognormal(5, 1.1, 2277).astype(int), "different values in 2,277 rows"),
        (np.arange(2277) % 764, "764 different values"),
        (np.arange(300) % 30 / 7, "measurements, not classes"),
        (["a;b", "b;a", "c"], "several labels, as in 'a;b'"),
        (["a", "b", "a, b"], "several labels"),
        (["['a', 'b']", "['a']", "['b']"], "several labels"),
    ],
)
def test_a_column_that_holds_no_classes_stops(tables, cells, words):
    with pytest.raises(DataError, match=words):
        tables(*chain(kind=cells), label="kind")
    assert len(tables(*chain(kind=cells), label="kind", types={"kind": "category"}).class_names) == len(
        set(cells)
    )


@pytest.mark.parametrize("cells", [np.arange(2000) % 172, ["Paris, France", "Lyon, France", "Bonn, Germany"]])
def test_many_classes_and_names_with_commas_are_classes(tables, cells):
    assert len(tables(*chain(kind=cells), label="kind").class_names) == len(set(cells))


def flags(letters, true=1, false=0):
    return [true if letter == "1" else false for letter in letters]


@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        ({"split": ["train", "train", "valid", "valid"]}, {}, "rrvv"),
        ({"split": ["train", "val", "holdout", "holdout"]}, {}, "rvtt"),
        ({"split": ["train", "holdout", "test", "unused"]}, {}, "rvt-"),
        ({"usage": ["TRAIN", "dev", "test", "train"]}, {}, "rvtr"),
        ({"fold": [0, 1, 2, -1]}, {"split": "fold"}, "rvt-"),
        ({"fold": [0, 1, 2, None]}, {"split": -1}, "rvt-"),
        ({"train_mask": flags("1100"), "val_mask": flags("0010"), "test_mask": flags("0001")}, {}, "rrvt"),
        (
            {"test": flags("1000", True, False), "train": flags("0110", True, False), "valid": flags("0001")},
            {},
            "trrv",
        ),
        ({"p": flags("1000"), "q": flags("0100"), "r": flags("0011")}, {"split": ["p", "q", "r"]}, "rvtt"),
        ({"split": ["train", "val", "test", "test"], "fold": [2, 1, 0, 0]}, {"split": "fold"}, "tvrr"),
    ],
)
def test_the_users_split_is_used_and_is_no_feature(tables, columns, options, expected):
    text = chain(label=list("xyxy"), **columns)
    dataset = tables(*text, **options)
    assert (parts(dataset), dataset.data.x) == (expected, None)
    assert [int(mask.sum()) for mask in dataset.split()[:3]] == [expected.count(part) for part in "rvt"]
    assert parts(tables(*text, dataset.encoding)) == expected
    assert tables(*chain(other=range(4)), dataset.encoding, **options).splits is None


@pytest.mark.parametrize(
    "columns",
    [
        {"set": ["train"] * 10 + ["holdout"] * 2},
        {"holdout": flags("000000000011", True, False)},
        {"is_train": flags("111111111100")},
    ],
)
def test_a_fifth_of_training_serves_for_validation(tables, columns):
    found = parts(tables(*chain(label=list("xy" * 6), **columns)))
    assert sorted(found[:10]) == list("rrrrrrrrvv") and found[10:] == "tt"


def test_columns_that_only_sound_like_a_split_are_features(tables):
    columns = {
        "by": ["train", "bus"] * 2,
        "test": flags("1001"),
        "valid": flags("1100"),
        "partition": [0, 1, 2, 0],
    }
    dataset = tables(*chain(label=list("xyyx"), **columns))
    assert (dataset.splits, features(dataset)) == (None, list(columns))


@pytest.mark.parametrize(
    ("columns", "options", "words"),
    [
        ({"split": [0, 1, 2]}, {}, "give split='split' if it holds them as 0, 1 and 2"),
        ({"split": ["train", "test", "tets"]}, {}, "row 4, .*'tets' is none of"),
        ({"fold": [0, 1, 3]}, {"split": "fold"}, "'3' is none of"),
        ({"fold": [1, 1, 2]}, {"split": "fold"}, "no training row"),
        ({"train_mask": [1, 1, 0], "test_mask": [0, 1, 1]}, {}, "row 3, .*second part"),
        ({"t": [1, 2, 3]}, {"split": "t", "split_by_time": "t"}, "either split=... or split_by_time="),
        ({"t": [1, 1, 2]}, {"split_by_time": "t"}, "fewer than three times"),
        (
            {"t": ["2024-01-01", "soon", "2024-01-03"]},
            {"split_by_time": "t"},
            "row 3, .*'soon' is not a time",
        ),
        ({"t": ["01/02/2024", "02/01/2024", "03/03/2024"]}, {"split_by_time": "t"}, "day or the month first"),
    ],
)
def test_a_doubtful_split_stops(tables, columns, options, words):
    with pytest.raises(DataError, match=words):
        tables(*chain(label=list("xyx"), **columns), **options)


def test_test_rows_need_no_label(tables):
    dataset = tables(*chain(label=["x", "y", "x", "", ""], split=["train", "train", "val", "test", "test"]))
    assert parts(dataset) == "rrvtt" and not dataset.split().test.any()


def test_a_data_object_needs_only_two_masks():
    graph = {
        "edge_index": torch.tensor([[0], [1]]),
        "y": torch.arange(12) % 2,
        "train_mask": torch.arange(12) < 10,
    }
    rest = torch.arange(12) >= 10
    assert [int(mask.sum()) for mask in read(Data(**graph, val_mask=rest)).split()[:3]] == [10, 2, 0]
    assert [int(mask.sum()) for mask in read(Data(**graph, test_mask=rest)).split()[:3]] == [8, 2, 2]
    assert graph["train_mask"].sum() == 10


DAYS = pd.Timestamp("2023-12-20") + pd.to_timedelta([45, 0, 5, 10, 15, 20, 25, 30, 35, 40], "D")


@pytest.mark.parametrize(
    "times",
    [
        [100, 1, 2, 3, 9, 10, 11, 20, 21, 99],
        *(DAYS.strftime(form) for form in ("%F", "%d/%m/%Y", "%b %d, %Y %H:%M")),
    ],
)
def test_a_split_by_time_tests_on_the_newest(tables, times):
    dataset = tables(*chain(label=list("xy" * 5), joined=times), split_by_time="joined")
    assert (parts(dataset), dataset.data.x) == ("trrrrrrvvt", None)
    assert "by time" in dataset.split().description


def test_equal_times_stay_together_and_late_rows_may_lack_labels(tables):
    tied = chain_frames(label=list("xy" * 5), year=[1, 1, 1, 1, 2, 2, 2, 3, 4, None])
    assert parts(tables(*tied, split_by_time="year")) == "rrrrvvvtt-"
    early = chain_frames(label=[*"xyxyx", *[None] * 5], day=DAYS.sort_values())
    assert parts(tables(*early, split_by_time="day")) == "rrrvtttttt"


@pytest.mark.parametrize(
    "leak",
    [
        {"code": np.array([7.5, -2, 30])[CLASSES]},
        {"code": np.array(["k", "p", "z"])[CLASSES]},
        {"code": np.array(["k", "", "z"])[CLASSES]},
        {"code": np.where(NOISE > 1, np.nan, CLASSES)},
        {f"is_{number}": number == CLASSES for number in range(3)},
        {"code": [str(np.eye(3, dtype=int)[number].tolist()) for number in CLASSES]},
    ],
)
def test_a_recoding_of_the_label_is_left_out_unless_it_has_a_type(tables, leak):
    text = chain(label=NAMES, noise=NOISE, **leak)
    dataset = tables(*text)
    assert (features(dataset), dataset.warnings) == (["noise"], [])
    assert said(dataset, f"as a copy of the label (set a column's type to keep it): {', '.join(leak)}")
    kept = tables(*text, types=dict.fromkeys(leak, "category"))
    assert features(kept) == ["noise", *leak] and "likely leak" in kept.warnings[0]


def test_an_index_that_pandas_saved_is_left_out(tables):
    text = chain(label=sorted(NAMES), __index_level_0__=np.arange(150) * 3 % 200)
    assert tables(*text).data.x is None
    assert features(tables(*text, types={"__index_level_0__": "number"})) == ["__index_level_0__"]


@pytest.mark.parametrize(
    "suspect",
    [
        CLASSES + NOISE / 20,
        np.where(np.arange(150) % 50, NAMES, "cat"),
        np.where(CLASSES == 0, "mammal", "other"),
        np.char.add(NAMES, (np.arange(150) % 3).astype(str)),
    ],
)
def test_a_suspect_column_is_kept_with_a_warning(tables, suspect):
    dataset = tables(*chain(label=NAMES, noise=NOISE, hint=suspect))
    assert features(dataset) == ["noise", "hint"]
    assert len(dataset.warnings) == 1 and dataset.warnings[0].startswith("a likely leak: hint ")


def test_a_column_that_only_one_class_fills_is_suspect(tables):
    row = np.arange(2000)
    dataset = tables(*chain(label=row % 10 == 0, flagged_on=np.where(row % 20 == 0, row, -1)))
    assert "flagged_on is set for one class only" in dataset.warnings[0]


def test_chance_and_good_features_are_no_leak(tables):
    few = tables(*chain(label=list("xyxyxy"), flag=[0, 1] * 3))
    assert (features(few), few.warnings) == (["flag"], [])
    coins = {f"c{i}": coin for i, coin in enumerate(np.random.default_rng(0).integers(0, 2, (500, 12)))}
    wide = tables(*chain(label=list("xy" * 6), **coins))
    assert (len(features(wide)), wide.warnings) == (500, [])
    assert tables(*chain(label=NAMES, good=CLASSES + NOISE / 2)).warnings == []


@pytest.mark.parametrize("options", [{}, {"split_by_time": "day"}])
@pytest.mark.parametrize("change", [lambda names: np.roll(names, 1), lambda names: [""] * len(names)])
def test_the_labels_of_test_rows_change_no_feature_and_no_mask(tables, change, options):
    split = ["train"] * 90 + ["val"] * 30 + ["test"] * 30
    columns = {
        "split": split,
        "day": np.arange(150) * 2,
        "copy": NAMES,
        "code": CLASSES,
        "hint": CLASSES + NOISE / 20,
    }
    before = tables(*chain(label=NAMES, **columns), **options)
    after = tables(*chain(label=[*NAMES[:120], *change(NAMES[120:])], **columns), **options)
    assert "copy" not in features(after) and "hint" in features(after)
    assert after.data.x.equal(before.data.x) and after.splits.equal(before.splits)
    assert after.warnings == before.warnings and not after.data.y.equal(before.data.y)


def test_without_a_split_leaks_are_judged_on_the_training_rows_of_the_seed(tables):
    train = tables(*chain(label=NAMES)).split(0, seed=5).train.numpy()
    text = chain(label=NAMES, code=np.where(train, CLASSES, (CLASSES + 1) % 3))
    assert features(tables(*text, seed=5)) == []
    assert features(tables(*text, seed=6)) == ["code"]


@pytest.mark.parametrize(
    "form", ["[{}, {}, {}]", "{},{},{}", "[{}. {}.\n {}.]", "({}; {}; {})", "{}.0 {}.0 {}.0"]
)
def test_a_vector_in_a_cell_gives_a_feature_for_each_number(tables, form):
    x = [[0, 1, 0], [1, 1, 0], [0, 0, 1]]
    dataset = tables(*chain(v=[form.format(*row) for row in x], label=list("xyx")))
    assert dataset.data.x.tolist() == x and said(dataset, "vector features: v")
    assert tables(*chain_frames(v=x[::-1]), dataset.encoding).data.x.tolist() == x[::-1]
    with pytest.raises(DataError, match="holds 4 numbers a row, but the model was trained on 3"):
        tables(*chain(v=["[1, 2, 3, 4]"] * 2), dataset.encoding)


def test_vectors_with_gaps_and_slips(tables):
    gap = tables(*chain(v=["[0.1, 0.3]", "", "[0.3, 0.1]"]))
    torch.testing.assert_close(gap.data.x, torch.tensor([[-1.0, 0, 1, 0], [0, 1, 0, 1], [1, 0, -1, 0]]))
    with pytest.raises(DataError, match=r"row 4, .* is not a list of 2 numbers like the others"):
        tables(*chain(v=["[1, 2]", "[3, 4]", "[5]"]))
    ragged = tables(*chain(v=["[1]", "[1, 2]", "[1, 2, 3]", "[1, 2, 3, 4]"], phone=["555 010 1234"] * 4))
    assert ragged.data.x is None and said(ragged, "not numbers of one length: v")


def test_a_columns_type_overrides_the_judgement(tables):
    text = chain(zip=[10, 20, 10], rank_id=[0, 1, 1], pair=["0,1", "1,0", "1,1"])
    dataset = tables(*text, types={"zip": "category", "rank_id": "number", -1: "vector"})
    assert dataset.data.x.tolist() == [[1, 0, 0, 0, 1], [0, 1, 1, 1, 0], [1, 0, 1, 1, 1]]
    assert tables(*text, dataset.encoding).data.x.equal(dataset.data.x)
    assert TableOptions(types=["a=b=number"]).types == (("a=b", "number"),)
    for types, words in [
        ({"zip": "text"}, "number, category or vector"),
        ({"zap": "number"}, "no column 'zap'"),
    ]:
        with pytest.raises(DataError, match=words):
            tables(*text, types=types)
    with pytest.raises(DataError, match="'x' is not a finite number"):
        tables(*chain(n=["x", "y"]), types={"n": "number"})


def test_ranges_are_classes(tables):
    ranges = pd.cut(range(1, 41), [0, 10, 20, 30, 40])
    assert tables(*chain(label=ranges)).class_names == ["(0, 10]", "(10, 20]", "(20, 30]", "(30, 40]"]


def test_levels_and_lists_that_repeat_are_features(tables):
    dataset = tables(*chain(level_1=list("abab") * 5, tags=["1,2", "1,2,3", "4;5;6;7", "7"] * 5))
    assert (features(dataset), dataset.data.x.shape) == (["level_1", "tags"], (20, 6))


def test_a_flag_that_overlaps_the_masks_is_a_feature(tables):
    masks = {"train_mask": flags("1100"), "val_mask": flags("0010"), "test_mask": flags("0001")}
    dataset = tables(*chain(label=list("xyxy"), valid=flags("1011"), **masks))
    assert (parts(dataset), features(dataset)) == ("rrvt", ["valid"])
