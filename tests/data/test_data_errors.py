"""An error names keywords to Python and flags to the command line, and leaves the user's text alone."""

import pickle

import pytest

from sparsegnn.data import DataError, load
from sparsegnn.data.errors import option


@pytest.mark.parametrize(
    ("arguments", "keyword", "flag"),
    [
        (["batch_size"], "batch_size", "--batch-size"),
        (["nodes", ...], "nodes=...", "--nodes"),
        (["overwrite", True], "overwrite=True", "--overwrite"),
        (["header", False], "header=False", "--no-header"),
        (["seed", 0], "seed=0", "--seed 0"),
        (["id", "user_id"], "id='user_id'", "--id user_id"),
        (["fanout", [10, 5]], "fanout=[10, 5]", "--fanout 10,5"),
    ],
)
def test_both_forms_survive_the_trip_to_another_process(arguments, keyword, flag):
    error = pickle.loads(pickle.dumps(DataError("give ", option(*arguments))))
    assert (str(error), error.wording.command_line) == (f"give {keyword}", f"give {flag}")


def test_files_and_columns_that_look_like_options_are_not_rewritten(tmp_path):
    path = tmp_path / "--overwrite  {0}.csv"
    path.write_text("source,target,--nodes,label=...\n1,2,3,4\n")
    with pytest.raises(DataError) as caught:
        load(path, weight="--out")
    message = f"{path} has no column '--out' for WEIGHT; it has source, target, --nodes, label=..."
    assert str(caught.value) == message.replace("WEIGHT", "weight=...")
    assert caught.value.wording.command_line == message.replace("WEIGHT", "--weight")


def test_an_error_inside_a_file_keeps_both_forms(tmp_path):
    (tmp_path / "x.txt").touch()
    with pytest.raises(DataError, match=r"cannot read .* with nodes=\.\.\.$") as caught:
        load("cora", features=tmp_path / "x.txt")
    assert caught.value.wording.command_line.endswith("with --nodes")
