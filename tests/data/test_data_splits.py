import pytest
import torch
from torch_geometric.data import Data, HeteroData

from sparsegnn.data import DataError, from_data, read

EDGE = torch.tensor([[0], [1]])
MASKS = dict(zip(["train_mask", "val_mask", "test_mask"], torch.eye(3, dtype=torch.bool), strict=True))


def labelled(counts):
    y = torch.arange(-1, len(counts) - 1).repeat_interleave(torch.tensor(counts))
    return from_data(Data(edge_index=EDGE, y=y[torch.randperm(len(y))]))


@pytest.mark.parametrize("counts", [[50, 1000, 100, 10], [0, 7, 3, 1, 1, 2], [3, 5, 5]])
def test_the_default_split_is_stratified(counts):
    dataset = labelled(counts)
    y, masks = dataset.data.y, torch.stack(dataset.split()[:3])
    assert torch.equal(masks.sum(0), (y >= 0).long())
    sizes = torch.stack([y[mask].bincount(minlength=len(counts) - 1) for mask in masks])
    assert (sizes - torch.tensor([[0.6], [0.2], [0.2]]) * torch.tensor(counts[1:])).abs().max() <= 1.5
    assert sizes[0].all()


def test_a_split_depends_on_the_seed_and_run_alone():
    dataset, state = labelled([0, 100, 100]), torch.get_rng_state()
    assert torch.equal(dataset.split(2, seed=3).test, dataset.split(0, seed=5).test)
    assert not torch.equal(dataset.split(0).test, dataset.split(1).test)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("counts", "words"), [([5], "no labels"), ([5, 1, 1], "too few")])
def test_too_few_labels(counts, words):
    with pytest.raises(DataError, match=words):
        labelled(counts).split()


def test_a_data_object_is_wrapped_unchanged():
    x, y = torch.eye(3).double().to_sparse(), torch.tensor([[1.0], [0.0], [1.0]])
    data = Data(x=x, edge_index=EDGE.int(), y=y, **MASKS)
    dataset = read(data)
    assert data.x is x
    assert torch.equal(dataset.data.x, torch.eye(3))
    assert (dataset.data.edge_index.tolist(), dataset.data.y.tolist()) == ([[0], [1]], [1, 0, 1])
    assert torch.equal(dataset.split(7).val, data.val_mask)
    with pytest.raises(DataError, match="3 features, but the model was trained on 5"):
        read(data, encoding=dataset.encoding | {"features": 5})


def test_unlabelled_nodes_leave_the_datas_own_split():
    dataset = from_data(Data(edge_index=EDGE, y=torch.tensor([0, torch.nan, 1]), **MASKS))
    with pytest.raises(DataError, match="no labelled validation node"):
        dataset.split()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"edge_index": None}, "no edge_index"),
        ({"edge_index": EDGE.float()}, "integers of shape"),
        ({"edge_index": EDGE - 1}, "node -1"),
        ({"edge_index": EDGE + 2}, "node 3"),
        ({"x": torch.tensor([[0], [1], [torch.inf]])}, "feature of node 2"),
        ({"y": torch.zeros(3, 2)}, "one class per node"),
        ({"y": torch.tensor([0, 1, 10**9])}, "node 2 has the label"),
        ({"edge_weight": torch.ones(2)}, r"shape \[1\]"),
        ({"edge_weight": torch.tensor([torch.nan])}, "weight of edge 0"),
        ({"train_mask": None}, "lacks train_mask"),
        ({"val_mask": torch.tensor([0, 1, 2])}, "val_mask must be booleans"),
        ({"val_mask": torch.ones(3, dtype=torch.bool)}, "node 0 is in more than one"),
    ],
)
def test_bad_data_objects(change, words):
    with pytest.raises(DataError, match=words):
        from_data(Data(**{"x": torch.eye(3), "edge_index": EDGE, **MASKS} | change))


def test_heterogeneous_data_is_refused():
    with pytest.raises(DataError, match="homogeneous"):
        read(HeteroData())
