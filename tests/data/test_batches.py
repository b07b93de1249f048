"""Our `DataLoader` against PyG's, field for field."""

import copy

import numpy as np
import pytest
import torch
import torch_geometric.loader
from torch.utils.data import random_split
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset

import sparsegnn
from sparsegnn.data import DataLoader


class Stored(InMemoryDataset):
    def __init__(self, graphs, transform=None):
        super().__init__(transform=transform)
        self.data, self.slices = self.collate(graphs)


def edges(sources, targets):
    count = int(torch.randint(6, ())) if sources and targets else 0
    return torch.stack([torch.randint(max(size, 1), (count,)) for size in (sources, targets)])


def molecule(n):
    graph = edges(n, n)
    return Data(
        torch.randn(n, 3),
        graph,
        torch.randn(graph.shape[1]),
        y=torch.tensor(n),
        smiles="C" * n,
        energy=0.5 * n,
    )


class Pair(Data):
    def __inc__(self, key, value, *args, **kwargs):
        if key == "cross_index":
            return torch.tensor([[len(self.x)], [len(self.x_t)]])
        return {"cluster": len(self.x_t), "shift": 0.5, "stacked": 1}.get(
            key, super().__inc__(key, value, *args)
        )

    def __cat_dim__(self, key, value, *args, **kwargs):
        return None if key == "stacked" else 1 if key == "columns" else super().__cat_dim__(key, value, *args)


def hetero(n):
    data = HeteroData(
        a={"x": torch.randn(n, 2)},
        b={"num_nodes": n + 1, "z": torch.ones(1)},
        y=torch.randn(1, 2),
        name=str(n),
    )
    data["a", "to", "b"].edge_index = edges(n, n + 1).int()
    data["b", "to", "b"].update({"edge_label_index": edges(n + 1, n + 1), "edge_index": edges(n + 1, n + 1)})
    return data


GATHERED = {
    "molecules": molecule,
    "num_nodes": lambda n: Data(edge_index=edges(n, n).int(), num_nodes=n + 2, face=torch.zeros(3, n).long()),
    "named nodes": lambda n: Data(
        node_feature=torch.randn(n), root_index=torch.tensor([0]), array=np.arange(n)
    ),
    "own batch": lambda n: Data(
        pos=torch.randn(n + 1, 3), sub_batch=torch.arange(n + 1), batch=torch.zeros(n + 1).long()
    ),
    "own rules": lambda n: Pair(
        x=torch.randn(n, 2),
        x_t=torch.randn(n + 1, 2),
        cross_index=edges(n, n + 1),
        cluster=torch.zeros(n).long(),
        stacked=torch.randint(9, (2, 3)),
        columns=torch.randn(2, n),
    ),
    "heterogeneous": hetero,
}
LEFT_TO_PYG = {
    "a fraction added": lambda n: Pair(x=torch.randn(n, 2), x_t=torch.ones(1), shift=torch.ones(n)),
    "nested": lambda n: Data(
        x=torch.randn(n, 2), extra={"a": torch.randn(n)}, parts=[torch.randn(n), torch.ones(1)]
    ),
    "EdgeIndex": lambda n: Data(x=torch.randn(n, 2), edge_index=EdgeIndex(edges(n, n), sparse_size=(n, n))),
}


def stored(make, count=11, **options):
    return Stored([make(n % 5) for n in range(count)], **options)


def assert_same(a, b):
    assert type(a) is type(b)
    if hasattr(a, "stores"):
        fields = [[(dict(store), getattr(store, "_num_nodes", None)) for store in x.stores] for x in (a, b)]
        assert_same(*fields)
        for name in ("_slice_dict", "_inc_dict", "_num_graphs") if isinstance(a, Batch) else ():
            assert_same(getattr(a, name), getattr(b, name))
    elif isinstance(a, dict):
        assert_same(list(a.items()), list(b.items()))
    elif isinstance(a, (list, tuple)):
        for pair in zip(a, b, strict=True):
            assert_same(*pair)
    elif isinstance(a, (torch.Tensor, np.ndarray)):
        assert a.dtype == b.dtype and a.shape == b.shape and a.tolist() == b.tolist()
    else:
        assert a == b


@pytest.fixture
def compare(monkeypatch):
    """It returns how many of our batches PyG's code made."""

    def run(dataset, batch_size=4, **options):
        def epoch(loader):
            return list(
                loader(dataset, batch_size, True, generator=torch.Generator().manual_seed(0), **options)
            )

        calls, stock = [], Batch.from_data_list
        with monkeypatch.context() as patch:
            patch.setattr(Batch, "from_data_list", lambda *a, **k: (calls.append(1), stock(*a, **k))[1])
            ours = epoch(DataLoader)
        theirs = epoch(torch_geometric.loader.DataLoader)
        assert_same(ours, theirs)
        if isinstance(ours[0], Batch) and "num_nodes" not in options.get("exclude_keys", ()):
            assert_same([ours[0][0], ours[0][len(ours[0]) - 1]], [theirs[0][0], theirs[0][len(ours[0]) - 1]])
        return len(calls)

    return run


@pytest.mark.parametrize("name", GATHERED)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 1},
        {"follow_batch": ["x", "x_t", "smiles", "edge_index"]},
        {"exclude_keys": ["x", "num_nodes"]},
    ],
    ids=str,
)
def test_batches_equal_pyg_s(compare, name, options):
    dataset = stored(GATHERED[name])
    assert compare(dataset, **options) == compare(dataset, **options) == 0  # the second with cached graphs


@pytest.mark.parametrize("name", GATHERED)
def test_without_the_kernel(compare, name):
    with sparsegnn.use_backend("reference"):
        assert compare(stored(GATHERED[name])) == 0


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_slices_that_do_not_fit_the_storage(backend):
    dataset = stored(molecule)
    dataset.slices["x"][-1] += 100
    with sparsegnn.use_backend(backend), pytest.raises(IndexError, match="a range is outside"):
        list(DataLoader(dataset, 4))


def test_subsets(compare):
    dataset = stored(molecule, 30)
    for subset in (
        dataset.shuffle()[3:20],
        dataset[torch.arange(30) % 3 == 0],
        random_split(dataset[2:], [19, 9])[1],
    ):
        assert compare(subset) == 0
    assert DataLoader(subset).dataset is subset


class OwnGet(Stored):
    def get(self, idx):
        return super().get(idx).update({"number": idx})


def test_what_takes_pyg_s_route(compare):
    graphs = [molecule(n) for n in range(8)]
    datasets = [stored(make, 8) for make in LEFT_TO_PYG.values()]
    datasets += [
        graphs,
        OwnGet(graphs),
        Stored(graphs, transform=lambda graph: graph.update({"x": graph.x * 2})),
    ]
    assert [compare(dataset) for dataset in datasets] == [2] * 6
    assert compare(Stored(graphs[3:4])) == 1 and compare([1.0, 2.0]) == 0


def test_changes_to_the_data_set_are_seen():
    dataset = stored(molecule)
    ours, theirs = DataLoader(dataset, 4), torch_geometric.loader.DataLoader(dataset, 4)
    changes = [
        lambda: dataset._data.x.numpy().fill(3),
        lambda: setattr(dataset, "transform", lambda graph: graph.update({"y": -graph.y})),
        lambda: setattr(dataset, "transform", None),
        lambda: setattr(dataset._data, "y", dataset._data.y * 2),  # which PyG's cached graphs do not show
        lambda: setattr(dataset, "_data_list", None),
        lambda: setattr(dataset._data, "x", dataset._data.x[:, :2]),
        lambda: setattr(dataset, "_data_list", [molecule(2) for _ in range(11)]),
    ]
    for change in changes:
        assert_same(list(ours), list(theirs))
        change()
        assert_same(list(ours), list(theirs))


def test_a_batch_shares_no_memory_with_the_data_set():
    dataset = stored(molecule)
    before = copy.deepcopy(list(dataset))
    for batch in DataLoader(dataset, 11):
        batch.apply(torch.Tensor.zero_)
    assert_same(list(dataset), before)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers(method):
    dataset = stored(hetero)
    loader = DataLoader(dataset, 4, num_workers=1, multiprocessing_context=method, persistent_workers=True)
    first, second = iter(loader), iter(loader)
    assert first is second
    assert_same(list(loader), list(torch_geometric.loader.DataLoader(dataset, 4)))


def negate_labels(_):
    torch.utils.data.get_worker_info().dataset.transform = lambda graph: graph.update({"y": -graph.y})


def test_a_worker_s_changes_to_its_data_set():
    (batch,) = DataLoader(stored(molecule, 3), 3, num_workers=1, worker_init_fn=negate_labels)
    assert batch.y.tolist() == [0, -1, -2]


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(IndexError):
        list(DataLoader(stored(molecule), sampler=[11]))
