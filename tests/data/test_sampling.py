import copy
import itertools
from collections import Counter

import numpy as np
import pytest
import scipy.stats
import torch
import torch_geometric.nn as pyg
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Data
from torch_geometric.utils import is_undirected, k_hop_subgraph, trim_to_layer

import sparsegnn
from sparsegnn.data import NeighborLoader


def graph(nodes=200, edges=1500, seed=0):
    generator = torch.Generator().manual_seed(seed)
    edge_index = (torch.rand(2, edges, generator=generator) ** 2 * nodes).long()
    x, weight = torch.randn(nodes, 4, generator=generator), torch.rand(edges, generator=generator)
    return Data(x=x, edge_index=edge_index, edge_weight=weight)


def drawn(loader):
    return [batch.e_id.tolist() for batch in loader]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    size=st.sampled_from([(1, 0), (1, 3), (30, 0), (30, 400), (5000, 9000)]),
    fanouts=st.lists(st.sampled_from([-1, 0, 1, 3, 40]), max_size=3),
    replace=st.booleans(),
    ordered=st.booleans(),
    seed=st.integers(0, 99),
)
def test_a_batch_is_a_faithful_sample(size, fanouts, replace, ordered, seed):
    data = graph(*size, seed)
    data = data.sort(sort_by_row=False) if ordered and size[1] > 3 else data
    seeds = torch.arange(data.num_nodes).flip(0)[-7:]
    batch = next(iter(NeighborLoader(data, fanouts, seeds, replace=replace, batch_size=7)))

    assert torch.equal(batch.n_id[: batch.batch_size], seeds)
    assert len(batch.n_id.unique()) == len(batch.n_id) == sum(batch.num_sampled_nodes)
    assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
    assert torch.equal(batch.x, data.x[batch.n_id])
    assert torch.equal(batch.edge_weight, data.edge_weight[batch.e_id])
    degree = data.edge_index[1].bincount(minlength=data.num_nodes)[batch.n_id]
    bounds = [0, *itertools.accumulate(batch.num_sampled_nodes)]
    hops = zip(fanouts, torch.arange(batch.num_edges).split(batch.num_sampled_edges), strict=False)
    for hop, (fanout, edges) in enumerate(hops if fanouts else ()):
        source, target = batch.edge_index[:, edges]
        own = degree[bounds[hop] : bounds[hop + 1]]
        expected = own if fanout < 0 else (own > 0) * fanout if replace else own.clamp(max=fanout)
        assert torch.equal((target - bounds[hop]).bincount(minlength=len(own)), expected)
        assert source[source >= bounds[hop + 1]].unique().tolist() == list(range(*bounds[hop + 1 : hop + 3]))
    assert replace or len(batch.e_id.unique()) == batch.num_edges


def test_all_neighbours_give_the_k_hop_subgraph_and_the_full_batch_output():
    data, seeds = graph(edges=500), torch.tensor([5, 0, 150, 5])
    batch = next(iter(NeighborLoader(data, [-1, -1], seeds, batch_size=4)))
    assert torch.equal(batch.n_id.unique(), k_hop_subgraph(seeds, 2, data.edge_index, num_nodes=200)[0])
    layers = [pyg.SAGEConv(4, 4), pyg.SAGEConv(4, 4)]
    x, edge_index = batch.x, batch.edge_index
    for hop, layer in enumerate(layers):
        x, edge_index, _ = trim_to_layer(hop, batch.num_sampled_nodes, batch.num_sampled_edges, x, edge_index)
        x = layer(x, edge_index)
    torch.testing.assert_close(x[:4], layers[1](layers[0](data.x, data.edge_index), data.edge_index)[seeds])


@pytest.mark.parametrize(("replace", "outcomes"), [(False, 35), (True, 7**3)])
def test_every_outcome_is_equally_likely(replace, outcomes):
    star = Data(edge_index=torch.tensor([[1, 2, 3, 4, 5, 6, 7], [0] * 7]), num_nodes=8)
    loader = NeighborLoader(star, [3], [0] * 20_000, replace=replace, batch_size=200)
    triples = torch.cat([batch.e_id for batch in loader]).view(-1, 3)
    counts = Counter(map(tuple, (triples if replace else triples.sort().values).tolist()))
    assert len(counts) == outcomes
    assert scipy.stats.chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("own_generator", [False, True])
def test_a_seed_repeats_the_draws_and_no_two_batches_share_them(workers, own_generator):
    def two_epochs(seed):
        generator = torch.Generator().manual_seed(seed) if own_generator else None
        if not own_generator:
            torch.manual_seed(seed)
        loader = NeighborLoader(graph(), [5, 5], [0] * 4, num_workers=workers, generator=generator)
        return drawn(loader) + drawn(loader)

    first = two_epochs(1)
    assert first == two_epochs(1) != two_epochs(2)
    assert len(set(map(tuple, first))) == 8


@pytest.mark.parametrize("own_generator", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_spawned_workers_draw_what_forked_ones_do(own_generator):
    def epoch(method):
        torch.manual_seed(0)
        options = {"generator": torch.Generator().manual_seed(1), "shuffle": True} if own_generator else {}
        return drawn(
            NeighborLoader(graph(), [2], [0, 1], num_workers=1, multiprocessing_context=method, **options)
        )

    assert epoch("spawn") == epoch(None)


def test_a_copy_of_a_loader_keeps_its_generator():
    loader = NeighborLoader(graph(), [2], [0, 1], generator=torch.Generator().manual_seed(1), shuffle=True)
    assert drawn(copy.deepcopy(loader)) == drawn(loader)


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("fanouts", [[3, 20, 1], [-1, 2], [0, 2], []], ids=str)
@pytest.mark.parametrize("ordered", [False, True])
def test_the_fallback_draws_what_the_kernels_draw(replace, fanouts, ordered):
    data = graph().sort(sort_by_row=False) if ordered else graph()

    def epoch(backend):
        torch.manual_seed(0)
        with sparsegnn.use_backend(backend):
            return [
                (
                    b.n_id.tolist(),
                    b.e_id.tolist(),
                    b.edge_index.tolist(),
                    b.num_sampled_nodes,
                    b.num_sampled_edges,
                )
                for b in NeighborLoader(data, fanouts, [5, 0, 199, 5, 7, 1], replace=replace, batch_size=4)
            ]

    assert epoch("reference") == epoch("cpu")


def test_places_start_again_before_they_overflow():
    loader = NeighborLoader(graph(), [-1, -1], batch_size=50)
    expected = [batch.edge_index.tolist() for batch in loader]
    loader.node_sampler._sampler._spare[0][None].base = 2**32 - 500
    assert [batch.edge_index.tolist() for batch in loader] == expected


@pytest.mark.parametrize(
    "options", [{"shuffle": True, "drop_last": True}, {"sampler": range(195, 0, -1)}], ids=str
)
def test_each_seed_comes_once_in_an_epoch(options):
    loader = NeighborLoader(graph(), [1], batch_size=15, **options)
    seeds = torch.cat([batch.input_id for batch in loader])
    assert len(loader) == 13 and len(seeds.unique()) == 195 and seeds.diff().min() < 0


def test_input_id_follows_masks_and_indices():
    data, mask = graph(), torch.arange(200) % 50 == 3
    assert next(iter(NeighborLoader(data, [1], mask, batch_size=9))).input_id.tolist() == [3, 53, 103, 153]
    seeds = torch.tensor([9, 4, 7], dtype=torch.int32)
    for batch in NeighborLoader(data, [1], seeds, batch_size=2, shuffle=True):
        assert batch.n_id[: batch.batch_size].tolist() == seeds[batch.input_id].tolist()


def test_bidirectional_batches_are_undirected():
    batch = next(iter(NeighborLoader(graph(), [3, 3], batch_size=8, subgraph_type="bidirectional")))
    assert batch.num_edges > 0
    assert is_undirected(batch.edge_index)


def test_memory_mapped_features_are_gathered_by_row(tmp_path):
    data = graph()
    np.save(tmp_path / "x.npy", data.x.numpy())
    mapped = Data(x=np.load(tmp_path / "x.npy", mmap_mode="r"), edge_index=data.edge_index)
    batch = next(iter(NeighborLoader(mapped, [3], batch_size=8)))
    assert torch.equal(batch.x, data.x[batch.n_id])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"data": Data(edge_index=torch.tensor([[0], [5]]), num_nodes=2)}, IndexError, "5"),
        ({"num_neighbors": 5}, TypeError, "one per hop"),
        ({"num_neighbors": [-2]}, ValueError, "-1 for all"),
        ({"input_nodes": [200]}, IndexError, "node 200"),
        ({"input_nodes": [-1]}, IndexError, "node -1"),
        ({"input_nodes": [0.5]}, ValueError, "integers"),
        ({"input_nodes": torch.ones(3, dtype=torch.bool)}, ValueError, r"shape \[200\]"),
    ],
)
def test_bad_arguments_are_named(options, error, words):
    with pytest.raises(error, match=words):
        NeighborLoader(**{"data": graph(), "num_neighbors": [2]} | options)


def test_seeds_changed_after_construction_are_still_checked():
    seeds = torch.tensor([1, 2])
    loader = NeighborLoader(graph(), [2], seeds)
    seeds[0] = 10**9
    with pytest.raises(IndexError, match="1000000000"):
        next(iter(loader))
