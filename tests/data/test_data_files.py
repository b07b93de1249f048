import collections
import io
import pickle
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
from torch_geometric.io import read_planetoid_data
from torch_geometric.utils import is_undirected

from sparsegnn.data import DataError, NeighborLoader, TableOptions, load, read

ADJACENCY = np.array([[0, 2, 0], [0, 0, 3], [0, 0, 0]], np.float32)
X = np.array([[0, 1], [2, 0], [3, 4]], np.float32)
EDGES = np.array([[0, 1], [1, 2]])
MATRIX_MARKET = "%%MatrixMarket matrix coordinate real general\n"


def dense(data):
    weight = torch.ones(data.num_edges) if data.edge_weight is None else data.edge_weight
    return torch.zeros(data.num_nodes, data.num_nodes).index_put(tuple(data.edge_index), weight).numpy()


def csr_arrays(name, matrix):
    matrix = scipy.sparse.csr_array(matrix)
    return {f"{name}_{part}": getattr(matrix, part) for part in ("data", "indices", "indptr", "shape")}


@pytest.fixture
def npz(tmp_path):
    return lambda **arrays: (np.savez(tmp_path / "graph.npz", **arrays), tmp_path / "graph.npz")[1]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("name", "shape", "edges", "classes", "stored"),
    [
        ("cora", (2708, 1433), 10556, 7, 49216),
        ("CiteSeer", (3327, 3703), 9104, 6, 105165),
        ("pubmed", (19717, 500), 88648, 3, 988031),
    ],
)
def test_bundled_graphs(name, shape, edges, classes, stored):
    data = load(name)
    assert (data.x.shape, data.num_edges, data.x.count_nonzero()) == (shape, edges, stored)
    assert is_undirected(data.edge_index)
    assert data.y[data.train_mask].bincount().tolist() == [20] * classes
    assert (data.val_mask.sum(), data.test_mask.sum()) == (500, 1000)
    assert (data.train_mask | data.val_mask | data.test_mask).sum() == 20 * classes + 1500
    assert torch.equal(data.train_mask, load(name, seed=1).train_mask) == (name != "cora")
    assert (data.y[data.edge_index[0]] == data.y[data.edge_index[1]]).float().mean() > 0.7


def test_cora_keeps_its_paper_ids_and_class_names():
    cora = read("cora")
    assert (cora.node_ids[0], cora.class_names[cora.data.y[0]]) == (31336, "Neural_Networks")
    assert "not the public split" in cora.split().description


@pytest.fixture
def planetoid(tmp_path):
    rng = np.random.default_rng(0)
    x = scipy.sparse.csr_matrix(rng.integers(0, 2, (540, 5)).astype(np.float32))
    y = np.eye(3, dtype=np.int32)[rng.integers(0, 3, 540)]
    graph = collections.defaultdict(
        list, {node: [(node + 1) % 540, (node - 1) % 540, node] for node in range(540)}
    )
    parts = {
        "x": x[:9],
        "y": y[:9],
        "allx": x[:520],
        "ally": y[:520],
        "tx": x[520:],
        "ty": y[520:],
        "graph": graph,
    }
    for protocol, (name, part) in enumerate(parts.items()):
        (tmp_path / f"ind.toy.{name}").write_bytes(pickle.dumps(part, protocol=2 + protocol % 3))
    np.savetxt(tmp_path / "ind.toy.test.index", 520 + rng.permutation(20), fmt="%d")
    return tmp_path


def test_a_planetoid_folder_reads_as_in_pyg(planetoid):
    ours, theirs = load(planetoid), read_planetoid_data(str(planetoid), "toy")
    for key in ("x", "y", "train_mask", "val_mask", "test_mask"):
        assert torch.equal(ours[key], theirs[key]), key
    np.testing.assert_array_equal(dense(ours), dense(theirs))


@pytest.mark.parametrize("part", ["graph", "allx", "ty"])
def test_planetoid_pickles_cannot_run_code(planetoid, part):
    (planetoid / f"ind.toy.{part}").write_bytes(pickle.dumps(Trap(planetoid / "ran")))
    with pytest.raises(DataError, match=rf"ind\.toy\.{part}: it refers to _?io\.open"):
        read(planetoid)
    assert not (planetoid / "ran").exists()


@pytest.mark.parametrize("content", [b"", b"\x80\x02}q", pickle.dumps([1]), pickle.dumps({0: [10**6]})])
def test_a_damaged_planetoid_file_is_an_error(planetoid, content):
    (planetoid / "ind.toy.graph").write_bytes(content)
    with pytest.raises(DataError, match=r"ind\.toy\.graph"):
        read(planetoid)


def test_the_csr_npz_layout(npz):
    names = {"node_names": ["p", "q", "r"], "class_names": ["u", "v", "w"]}
    dataset = read(npz(**csr_arrays("adj", ADJACENCY), **csr_arrays("attr", X), labels=[2, -1, 0], **names))
    np.testing.assert_array_equal(dense(dataset.data), ADJACENCY + ADJACENCY.T)
    np.testing.assert_array_equal(dataset.data.x, X)
    assert (dataset.data.y.tolist(), dataset.class_names) == ([1, -1, 0], ["u", "w"])
    assert dataset.node_ids.tolist() == ["p", "q", "r"]


def test_the_edge_list_npz_layout_has_a_split_per_run(npz):
    masks = {
        f"{part}_masks": np.eye(3, dtype=bool)[[i, i - 1]] for i, part in enumerate(["train", "val", "test"])
    }
    dataset = read(
        npz(edges=EDGES, node_features=X, node_labels=[0, 1, 0], **masks), TableOptions(directed=True)
    )
    np.testing.assert_array_equal(dense(dataset.data), ADJACENCY > 0)
    assert [dataset.split(run).train.nonzero().item() for run in range(3)] == [0, 2, 0]


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "mtx"])
def test_scipy_matrices(tmp_path, layout):
    path = tmp_path / ("graph.mtx" if layout == "mtx" else "graph.npz")
    write = scipy.io.mmwrite if layout == "mtx" else scipy.sparse.save_npz
    write(path, scipy.sparse.coo_array(ADJACENCY).asformat(layout.replace("mtx", "coo")))
    data = load(path, directed=True)
    np.testing.assert_array_equal(dense(data), ADJACENCY)
    assert data.x is None
    assert not data.train_mask.any()


def test_a_rectangular_matrix_is_bipartite_and_keeps_stored_zeros(tmp_path):
    (tmp_path / "a.mtx").write_text(MATRIX_MARKET + "1 2 2\n1 1 0\n1 2 5\n")
    data = load(tmp_path / "a.mtx")
    assert (data.edge_index.tolist(), data.edge_weight.tolist()) == (
        [[1, 2, 0, 0], [0, 0, 1, 2]],
        [0, 5, 0, 5],
    )


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("9999999999 9999999999 1\n1 1 1\n", "past the limit"),
        ("2000000000 2000000000 1\n1 1 1\n", "nodes per edge"),
        ("3 3 2000000000\n1 1 1\n", "more than a file of its size"),
        ("3 3 1\n1 4 1\n", "out of bounds"),
        ("3 3 2\n1 2 1\n", "Truncated"),
        ("3 3 2\n1 2 1\n2 3 nan\n", "entry 2 has the weight nan"),
    ],
)
def test_bad_matrix_market_files(tmp_path, body, words):
    (tmp_path / "a.mtx").write_text(MATRIX_MARKET + body)
    with pytest.raises(DataError, match=words):
        read(tmp_path / "a.mtx")


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"other": X}, "found no edge_index.*other"),
        ({"edges": EDGES + 5, "x": X}, "names node 6"),
        ({"edges": -EDGES, "x": X}, "names node -2"),
        ({"edges": EDGES * 10**9}, "nodes per edge"),
        ({"edge_index": EDGES * 0.5}, "integers of shape"),
        ({"edges": EDGES, "x": np.where(X == 2, np.nan, X)}, "feature of node 1"),
        ({"edges": EDGES, "x": X, "y": [0, 1]}, "3 nodes, but labels for 2"),
        ({"edges": EDGES, "y": [0, 1, 0.5]}, "node 2 has the label 0.5"),
        ({"edges": EDGES, "y": X}, "several classes"),
        ({"edges": EDGES, "node_ids": [4, 5, 4]}, "id 4 is repeated"),
        ({"edges": EDGES, "train_mask": [True] * 3}, "lacks val_mask and test_mask"),
        (csr_arrays("adj", ADJACENCY) | {"adj_indices": [1, 99]}, "indices must be < 3"),
        (csr_arrays("attr", X) | {"edges": EDGES, "attr_shape": [3, 10**11]}, "limit is 16 GiB"),
    ],
)
def test_bad_npz_files(npz, arrays, words):
    with pytest.raises(DataError, match=words):
        read(npz(**arrays))


def test_npz_pickles_are_never_opened(npz, tmp_path):
    trap = np.array([Trap(tmp_path / "ran")] * 3)
    with pytest.raises(DataError, match="labels is pickled"):
        read(npz(edges=EDGES, labels=trap))
    assert "node_names is pickled, and was not read" in read(npz(edges=EDGES, node_names=trap)).notes
    assert not (tmp_path / "ran").exists()


def test_an_array_that_declares_more_than_it_holds_is_refused(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<i8", "fortran_order": False, "shape": (10**9, 2)}
    )
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("edges.npy", header.getvalue())
    with pytest.raises(DataError, match="more than the file holds"):
        read(tmp_path / "a.npz")


def test_sources_that_are_not_graphs(tmp_path):
    (tmp_path / "a.npz").write_text("text")
    for source, words in [
        ("corra", "bundled graph"),
        (tmp_path, "no Planetoid"),
        (tmp_path / "a.npz", "zip"),
    ]:
        with pytest.raises(DataError, match=words):
            read(source)
    with pytest.raises(DataError, match=r"^label is an option for tables"):
        load("cora", label="topic")


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_folder_of_arrays_maps_its_features(tmp_path, order):
    x = np.array(X, np.float64, order=order)
    for name, array in {"edge_index": EDGES.T, "x": x, "y": ["b", "", "a"]}.items():
        np.save(tmp_path / name, array)
    dataset = read(tmp_path)
    assert (dataset.mapped, dataset.data.x.dtype, dataset.data.y.tolist()) == (
        True,
        torch.float64,
        [1, -1, 0],
    )
    batch = next(iter(NeighborLoader(dataset.data, [-1], [2])))
    np.testing.assert_array_equal(batch.x, X[[2, 1]])
    dataset.data.x.zero_()
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), X)
    x[1, 0] = np.inf
    np.save(tmp_path / "other", x)
    with pytest.raises(DataError, match=r"row 1 of other\.npy"):
        load(tmp_path, features=tmp_path / "other.npy")


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_features_larger_than_memory_and_edges_in_little_more_than_their_size(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.int8, (2**14, 2**24))  # 256 GiB of holes
    np.save(tmp_path / "edge_index", np.random.default_rng(0).integers(0, 2**14, (2, 10**6)))
    tracemalloc.start()
    data = read(tmp_path).data
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert data.x[-1, -1] == 0
    assert peak < 1.5 * data.edge_index.nbytes
    (tmp_path / "x.npy").unlink()
