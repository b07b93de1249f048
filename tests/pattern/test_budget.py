"""What the pattern cache keeps. Graphs and the budget are a hundredth of their real size unless said."""

import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sparsegnn
from sparsegnn import Pattern, nn, ops
from sparsegnn.kernels.cpu import sorting
from sparsegnn.pattern import budget, cache

NODES, EDGES = 500, 5000


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr(budget, "BUDGET", budget.BUDGET // 100)
    monkeypatch.setattr(sorting, "_SORTED_AT_ONCE", sorting._SORTED_AT_ONCE // 100)
    sparsegnn.clear_cache()


@pytest.fixture
def built(monkeypatch):
    """A weak reference to the memo of each structure that the cache builds."""
    memos, checked = [], cache.checked

    def record(*args):
        structure = checked(*args)
        memos.append(weakref.ref(structure.memo))
        return structure

    monkeypatch.setattr(cache, "checked", record)
    return memos


def graphs(count, edges=EDGES, nodes=NODES):
    return [torch.randint(nodes, (2, edges)) for _ in range(count)]


def step(*edge_indices, nodes=NODES, layers=2, train=True):
    """One step of a model that uses all these graphs in each layer, with self-loops as GCN adds them."""
    x = torch.ones(nodes, 1, requires_grad=train)
    for _ in range(layers):
        structures = (Pattern.from_edge_index(edge_index, nodes).structure for edge_index in edge_indices)
        x = sum(ops.spmm(Pattern.wrap(s.without_loops().with_loops()), None, x) for s in structures)
    if train:
        x.sum().backward()


def tensor_bytes():
    """Of every live tensor, counted with no help from the cache."""
    tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor and x.layout is torch.strided]
    return sum(storage.nbytes() for storage in {x.untyped_storage() for x in tensors if x.is_cpu})


def test_a_hundred_graphs_of_real_size_stay_within_256_mb(monkeypatch):
    monkeypatch.setattr(budget, "BUDGET", budget.BUDGET * 100)
    edges = torch.randint(20_000, (2, 500_000), dtype=torch.int32)
    kept = [edges.clone() for _ in range(100)]
    before = tensor_bytes()
    step(kept[0], nodes=20_000, layers=1)
    one = tensor_bytes() - before
    for edge_index in kept[1:]:
        step(edge_index, nodes=20_000, layers=1)
    assert 256e6 - one < tensor_bytes() - before <= 256e6 + one
    sparsegnn.clear_cache()
    assert tensor_bytes() <= before


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("together", [1, 3])
def test_graphs_used_once_an_epoch_do_not_pile_up(built, shuffle, together):
    samples = [graphs(together) for _ in range(100)]
    one = 40 * EDGES  # bytes: three pairs of indices and two CSRs, all int32
    for epoch in range(3):
        if shuffle:
            random.Random(epoch).shuffle(samples)
        for sample in samples:
            step(*sample)
            assert sum(memo() is not None for memo in built) <= budget.BUDGET // one + together + 1


@pytest.mark.parametrize(
    ("steps", "train"),
    [([[0]], True), ([[0], [1]], True), ([[0]] * 5 + [[1], [2]], False), ([range(7), range(7, 14)], False)],
    ids=["one", "in_turn", "rare_validation", "heterogeneous"],
)
def test_graphs_beyond_the_budget_that_keep_coming_back_are_kept(built, steps, train):
    large = graphs(14, 200_000)
    counts = []
    for _ in range(5):
        for used in steps:
            step(*(large[i] for i in used), train=train)
        counts.append(len(built))
    assert counts[2] == counts[-1] <= 3 * len({i for used in steps for i in used})


def test_a_training_step_may_use_any_number_of_graphs(built):
    relations, counts = graphs(3 * budget.SOON), []
    for _ in range(5):
        step(*relations)
        counts.append(len(built))
    assert counts[2] == counts[-1]


def test_a_large_graph_is_kept_beside_fresh_ones_until_it_stops_coming_back(built):
    (large,) = graphs(1, 200_000)
    for fresh in graphs(10):
        step(large, fresh)
    assert len(built) <= 10 + 3
    memo = weakref.ref(Pattern.from_edge_index(large, NODES).structure.memo)
    for fresh in graphs(10):
        step(fresh)
    assert memo() is None


def test_what_is_derived_later_counts_too(built):
    kept = graphs(40)
    for edge_index in kept:
        Pattern.from_edge_index(edge_index, NODES)
    assert all(memo() is not None for memo in built)
    for edge_index in kept[:10]:  # hits, all of them
        Pattern.from_edge_index(edge_index, NODES).structure.derived("results", dict)
    for edge_index in kept[:10]:
        Pattern.from_edge_index(edge_index, NODES).structure.derived("results", dict)[0] = torch.ones(50_000)
    assert len(built) == 40 and 10 <= sum(memo() is not None for memo in built) < 40


def test_modules_keep_their_own_patterns(built):
    modules = [nn.TrainableAdjacency(edge_index, NODES) for edge_index in graphs(2 * budget.SOON, 20_000)]
    memos = [weakref.ref(module.pattern.structure.memo) for module in modules]
    sparsegnn.clear_cache()
    assert all(module.pattern.structure.memo is memo() for module, memo in zip(modules, memos, strict=True))


def test_clearing_spares_patterns_and_pending_backward_passes(built):
    first, second = graphs(2)
    x = torch.ones(NODES, 1, requires_grad=True)
    out = ops.spmm(Pattern.from_edge_index(first, NODES), None, x)
    step(second)
    sparsegnn.clear_cache()
    assert [memo() is None for memo in built] == [False, True]
    out.sum().backward()
    assert x.grad[:, 0].tolist() == first[0].bincount(minlength=NODES).tolist()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_hits_see_every_write_and_keep_no_memory_alive(built, dtype):
    edge_index = torch.randint(NODES - 1, (2, 50), dtype=dtype)
    for side in (0, 1, 0):
        for _ in range(3):
            pattern = Pattern.from_edge_index(edge_index, NODES)
            assert torch.equal(torch.stack([pattern.col, pattern.row]).to(dtype), edge_index)
        assert cache.cached(edge_index[1], edge_index[0], (NODES, NODES)) is pattern.structure
        edge_index.numpy()[side, -1] ^= 1
    assert len(built) == 3
    memory = weakref.ref(edge_index.untyped_storage())
    del edge_index, pattern
    assert memory() is None and all(memo() is None for memo in built)


def test_a_refused_graph_leaves_the_cache_usable(built):
    with pytest.raises(IndexError):
        Pattern.from_edge_index(torch.tensor([[0], [NODES]]), NODES)
    gc.collect()
    step(*graphs(1))
    assert len(built) == 1


def test_threads_that_evict_and_clear_get_their_own_graphs():
    kept = graphs(60, 20_000)

    def work(seed):
        for index in random.Random(seed).choices(range(len(kept)), k=200):
            out = ops.spmm(Pattern.from_edge_index(kept[index], NODES), None, torch.ones(NODES, 1))
            assert torch.equal(out[:, 0].long(), kept[index][1].bincount(minlength=NODES))
            if index == 0:
                sparsegnn.clear_cache()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert budget.ledger.total == sum(budget.ledger.sizes.values())
