"""Which columns hold the ids, and which ids are one node."""

import numpy as np
import pandas as pd
import pytest
from table_cases import LABELS, PATH, features, labels, links, reader, said

from sparsegnn.data import DataError

ABCD = {("a", "b"), ("b", "c"), ("c", "d")}
RATINGS = "user_id,item_id\n1,1\n1,2\n2,2\n3,1\n3,4\n"


@pytest.fixture
def tables(tmp_path):
    return reader(tmp_path)


def rows(header, form):
    return header + "".join(form.format(a, b, row) + "\n" for row, (a, b) in enumerate(sorted(ABCD)))


@pytest.mark.parametrize(
    "edges",
    [
        rows("date,sender,receiver\n", "2024-01-0{2},{0},{1}"),
        rows("subject,predicate,object\n", "{0},knows,{1}"),
        rows(":START_ID(User),since,:END_ID(User)\n", "{0},201{2},{1}"),
        rows("wann,wer,wie,wen\n", "Tag {2},{0},gut,{1}"),
        rows("receiver,note,sender\n", "{1},n{2},{0}"),
        rows("subject,from,to\n", "hello {2},{0},{1}"),
        rows("Payments,,,\nwann,wer,wen,betrag\n", "Tag {2},{0},{1},1{2}.5"),
        rows("", "170000000{2} {0} {1}"),
        rows("id,since,friend\n", "{0},201{2},{1}"),
    ],
)
@pytest.mark.parametrize("nodes", [LABELS, None])
def test_the_ends_are_the_columns_that_match_the_node_ids(tables, edges, nodes):
    header = True if nodes is None and edges.startswith("wann") else None
    assert links(tables(edges, nodes, directed=True, header=header)) == ABCD


def test_a_column_that_is_only_named_like_an_end_gives_way(tables):
    assert links(tables(rows("source,payer,target\n", "web,{0},{1}"), directed=True)) == ABCD


@pytest.mark.parametrize("header", ["a,b,strength\n", ""])
def test_small_numbers_beside_numbered_nodes_are_no_ends(tables, header):
    edges = header + "".join(f"{node},{node + 1},{node % 3}\n" for node in range(30))
    nodes = "id,label\n" + "".join(f"{node},{'xy'[node % 2]}\n" for node in range(31))
    for table in nodes, None:
        assert links(tables(edges, table, directed=True)) == {(node, node + 1) for node in range(30)}


@pytest.mark.parametrize(
    ("edges", "nodes"),
    [
        ("buyer,broker,seller\na,b,c\nb,c,d\nc,d,a\n", LABELS),
        ("shop,clerk,item,n\ns1,c1,i1,1\ns2,c2,i2,2\n", None),
        ("when,who,what\n1,a,p\n2,b,q\n", LABELS),
    ],
)
def test_ends_that_cannot_be_told_stop_the_reading(tables, edges, nodes):
    with pytest.raises(DataError, match=r"cannot tell which columns .* give source=\.\.\. and target="):
        tables(edges, nodes)
    assert tables(edges, None, source=0, target=2, header=True).data.num_edges >= 4


@pytest.mark.parametrize(
    "matrix",
    [
        "0,1,0,0\n1,0,1,0\n0,1,0,1\n0,0,1,0\n",
        "0 1 1\n1 0 0\n1 0 0\n",
        "0 1 0\n1 0 1\n0 1 1\n1 1 0\n",
        "0,2.5,0\n0,0,3\n7,0,0\n",
        ",a,b,c\na,0,1,0\nb,1,0,1\nc,0,1,0\n",
        "a,b,c\n0,1,0\n1,0,1\n0,1,0\n",
        "0,1,2\n0,1,0\n1,0,1\n0,1,0\n",
        pd.DataFrame(np.eye(3)[[1, 2, 0]], list("abc"), list("abc")),
    ],
)
def test_an_adjacency_matrix_is_not_taken_for_edges(tables, matrix):
    with pytest.raises(DataError, match="looks like an adjacency matrix"):
        tables(matrix, None)


def test_three_weighted_edges_are_no_matrix(tables):
    assert links(tables("0 1 1\n1 2 1\n2 3 5\n", None, directed=True)) == {(0, 1), (1, 2), (2, 3)}


@pytest.mark.parametrize(
    "header", ["user_id,item_id", "userId,movieId", "author,paper", ":START_ID(User),:END_ID(Film)"]
)
def test_two_id_spaces_stop_with_both_readings(tables, header):
    edges = RATINGS.replace("user_id,item_id", header)
    with pytest.raises(
        DataError, match="bipartite=True if those are two nodes, or bipartite=False"
    ) as caught:
        tables(edges, None)
    assert "--bipartite if" in caught.value.wording.command_line
    assert tables(edges, None, bipartite=False).data.num_nodes == 4
    assert tables(edges, None, bipartite=True).data.num_nodes == 6


@pytest.mark.parametrize(
    "header",
    ["user_id,friend_id", "id_1,id_2", "from_user,to_user", "follower_id,followee_id", "userA,userB"],
)
def test_two_names_for_one_kind_of_node_do_not_stop(tables, header):
    assert tables(RATINGS.replace("user_id,item_id", header), None).data.num_nodes == 4


def test_each_node_table_of_a_bipartite_graph_goes_to_its_side(tables):
    users = "user_id,age,label\n1,20,x\n2,30,y\n3,40,x\n"
    items = "id,price\n1,5\n2,7\n4,9\n"
    dataset = tables(RATINGS, [users, items], bipartite=True, directed=True)
    assert labels(dataset) == {"user_id:1": "x", "user_id:2": "y", "user_id:3": "x"} | dict.fromkeys(
        ["item_id:1", "item_id:2", "item_id:4"]
    )
    assert ("user_id:3", "item_id:4") in links(dataset)
    assert (features(dataset), dataset.warnings) == (["age", "price"], [])
    again = tables(RATINGS, [users, items], dataset.encoding)
    assert links(again) == links(dataset) and again.data.x.equal(dataset.data.x)
    either = tables(RATINGS, "id,label\n1,x\n2,y\n", bipartite=True)
    assert labels(either)["user_id:2"] == "y" and "fit both kinds" in either.warnings[0]


@pytest.mark.parametrize(
    ("edges", "nodes", "pair"),
    [
        ("source,target\n7,8\n8,9\n", "id,label\n007,x\n008,y\n009,x\n", "'7' and '007'"),
        ("source,target\n007,8\n8,9\n", "id,label\n7,x\n8,y\n9,x\n", "'007' and '7'"),
        (PATH + "A,d\n", LABELS, "'A' and 'a'"),
        (PATH.upper(), LABELS, "'A' and 'a'"),
        (PATH + "#a,d\n", LABELS, "'#a' and 'a'"),
        (PATH + "d,Éva\nd,éva\n", None, "'éva' and 'Éva'"),
        (PATH, [LABELS, "id,age\nA,1\nb,2\nc,3\n"], "'A' and 'a'"),
    ],
)
def test_near_ids_stop_and_are_named(tables, edges, nodes, pair):
    with pytest.raises(DataError, match=f"the ids {pair} differ only"):
        tables(edges, nodes)


def test_near_ids_that_the_node_table_lists_are_two_nodes(tables):
    assert labels(tables(PATH + "A,d\n", LABELS + "A,y\n")) == dict(zip("abcdA", "xyxyy", strict=True))


def test_a_node_table_may_list_only_the_labelled_few(tables):
    edges = "source,target\n" + "".join(f"n{node},n{node + 1}\n" for node in range(40))
    found = labels(tables(edges, "id,label\nn3,x\nn30,y\n"))
    assert len(found) == 41 and {node: name for node, name in found.items() if name} == {
        "n3": "x",
        "n30": "y",
    }
    with pytest.raises(DataError, match="column 'code' would match: give id='code'"):
        tables(edges, "id,code,label\n1,n3,x\n2,n30,y\n")


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("nodes", ["age,label\n2,x\n1,y\n2,x\n40,z\n", "label,age\nx,2\ny,1\nx,2\nz,40\n"])
def test_the_row_number_is_the_id_if_the_edges_span_the_rows(tables, start, nodes):
    dataset = tables(f"source,target\n{start},{start + 1}\n{start + 1},{start + 3}\n", nodes)
    assert labels(dataset) == dict(enumerate("xyxz", start))
    assert features(dataset) == ["age"] and said(dataset, "node ids from its row numbers")
    newer = tables(f"source,target\n{start + 1},{start + 2}\n", nodes, dataset.encoding)
    assert labels(newer) == labels(dataset)


def test_the_row_number_is_not_guessed_otherwise(tables):
    with pytest.raises(DataError, match="not in column 'age'"):
        tables("source,target\n0,1\n1,7\n", "age,label\n20,x\n30,y\n25,x\n40,y\n")
    off_by_one = "source,target\n1,2\n2,3\n", "id,label\n0,x\n1,y\n2,z\n"
    with pytest.raises(DataError, match="give ignore='id' to number the rows, or id='id'"):
        tables(*off_by_one)
    assert labels(tables(*off_by_one, ignore="id")) == {1: "x", 2: "y", 3: "z"}
    assert labels(tables(*off_by_one, id="id")) == {0: "x", 1: "y", 2: "z", 3: None}


def test_node_tables_are_joined_by_id(tables):
    dataset = tables(
        PATH, ["name,flag\nd,1\nc,0\nb,0\na,1\n", "id,label\nb,y\na,x\n", "id,label\nb,y\nd,y\n"]
    )
    assert labels(dataset) == {"d": "y", "c": None, "b": "y", "a": "x"}
    assert dataset.data.x.flatten().tolist() == [1, 0, 0, 1]
    assert len(dataset.files) == len(dataset.origin["options"]["nodes"]) + 1 == 4
    with pytest.raises(
        DataError, match=r"nodes1\.csv, row 3, column 'label': 'x' is 'y' in an earlier table"
    ):
        tables(PATH, [LABELS, "id,label\na,x\nb,x\n"])
    with pytest.raises(DataError, match=r"nodes1\.csv, row 4, column 'age': 'old' is not a finite number"):
        tables(PATH, [LABELS, "id,age\nd,1\nc,2\na,old\nb,3\n"])


def test_a_row_that_is_repeated_exactly_is_merged(tables):
    dataset = tables(PATH, LABELS + "b,y\nb,y\n")
    assert labels(dataset) == dict(zip("abcd", "xyxy", strict=True)) and said(dataset, "merged: 2")
    with pytest.raises(DataError, match=r"row 6, .* also the id in row 3, which has another 'label'"):
        tables(PATH, LABELS + "b,x\n")


RANDOM = np.random.default_rng(0)
FIRST = RANDOM.integers(1, 201, 2000)
SECOND = (FIRST + RANDOM.integers(0, 199, 2000)) % 200 + 1  # never the first
PEOPLE = pd.DataFrame({"id": range(1, 201), "label": list("xy" * 100)})


@pytest.mark.parametrize("nodes", [PEOPLE, None])
@pytest.mark.parametrize("top", [5, 40])
def test_ratings_and_counts_that_match_numbered_nodes_are_no_ends(tables, nodes, top):
    edges = pd.DataFrame({"user": FIRST, "film": SECOND + 5000, "stars": FIRST % top + 1, "day": SECOND % 7})
    found = tables(edges.to_csv(index=False, header=False), nodes, directed=True)
    assert links(found) == set(zip(FIRST, SECOND + 5000, strict=True))
    with pytest.raises(DataError, match="cannot tell which columns"):
        tables(edges, nodes)


@pytest.mark.parametrize("leading", [np.arange(2000), FIRST % 3 + 1])
def test_other_numbers_before_the_ends_stop_a_table_without_a_header(tables, leading):
    with pytest.raises(DataError, match="cannot tell which columns"):
        tables(pd.DataFrame([leading, FIRST, SECOND]).T.to_csv(header=False, index=False), PEOPLE)


@pytest.mark.parametrize("header", ["winner,loser", "home_team,away_team", "city1,city2,km"])
def test_one_set_of_numbers_shows_in_the_names_or_in_the_lack_of_loops(tables, header):
    edges = pd.DataFrame(dict(zip(header.split(","), [FIRST, SECOND, FIRST[::-1]], strict=False)))
    assert links(tables(edges, PEOPLE, directed=True)) == set(zip(FIRST, SECOND, strict=True))


def test_columns_that_are_numbered_apart_stop_at_any_size(tables):
    with pytest.raises(DataError, match="bipartite=True"):
        tables(pd.DataFrame({"author": FIRST, "paper": SECOND[::-1]}), None)


@pytest.mark.parametrize("start", [0, 1])
def test_the_rows_of_a_dataframe_keep_their_numbers_when_reordered(tables, start):
    edges = pd.DataFrame({"source": [0, 1, 2], "target": [1, 2, 3]}) + start
    nodes = pd.DataFrame({"age": [20, 20, 30, 40], "label": list("wxyz")})
    expected = dict(enumerate("wxyz", start))
    saved = tables(edges, nodes).encoding
    for encoding in None, saved:
        assert labels(tables(edges, nodes.iloc[[2, 0, 3, 1]], encoding)) == expected
        assert labels(tables(edges, nodes.set_axis([0, 2, 3, 5]), encoding)) == expected
    assert labels(tables(edges[1:], nodes[1:], saved)) == dict(enumerate("xyz", start + 1))


def test_a_saved_index_numbers_the_rows_and_partitions_do_not(tables, tmp_path):
    edges = "source,target\n0,1\n1,2\n2,3\n"
    nodes = pd.DataFrame({"age": [20, 20, 30, 40], "label": list("zyxw")})
    saved = tables(edges, nodes).encoding
    for newer in nodes[::-1].to_csv(), nodes[::-1].reset_index():
        assert labels(tables(edges, newer, saved)) == dict(enumerate("zyxw"))
    nodes.to_parquet(tmp_path / "parts", partition_cols=["label"])
    with pytest.raises(DataError, match="needs a column of ids"):
        tables(edges, tmp_path / "parts")
