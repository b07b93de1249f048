"""Each mode of sampling against a brute-force account of what a batch must hold."""

import itertools
import warnings
from collections import Counter

import pytest
import scipy.stats
import torch
import torch_geometric.nn as pyg
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import NegativeSampling
from torch_geometric.utils import trim_to_layer

import sparsegnn
from sparsegnn.data import LinkNeighborLoader, NeighborLoader

SIZES = {"a": 25, "b": 12, "c": 3}
RELATIONS = [("a", "x", "a"), ("b", "y", "a"), ("a", "z", "b"), ("c", "w", "b"), ("b", "none", "c")]


def hetero(timed=None, scale=1, floats=False):
    """Type "c" and its relation have no times."""
    data = HeteroData()

    def times(count):
        return torch.randn(count).round(decimals=1) if floats else torch.randint(-5, 5, (count,))

    for kind, size in SIZES.items():
        data[kind].x = torch.randn(size * scale, 2)
        if timed == "nodes" and kind != "c":
            data[kind].time = times(size * scale)
    for source, name, target in RELATIONS:
        count, store = 0 if name == "none" else 70 * scale, data[source, name, target]
        store.edge_index = torch.stack(
            [(torch.rand(count) ** 2 * SIZES[k] * scale).long() for k in (source, target)]
        )
        store.edge_weight = torch.rand(count) * (torch.rand(count) > 0.3)
        if timed == "edges" and source != "c":
            store.time = times(count)
    return data


def homogeneous(data):
    store = data["a", "x", "a"]
    return Data(**data["a"].to_dict(), **store.to_dict())


def stores(data):
    if isinstance(data, Data):
        return {"a": data}, {("a", "x", "a"): data}
    return dict(data.node_items()), dict(data.edge_items())


def check(data, batch, fanouts, limits, replace=False, last=False, weighted=False, induced=False, timed=None):
    """`limits` has each tree's time."""
    (nodes, edges), (own_nodes, own_edges) = stores(data), stores(batch)
    trees = {kind: getattr(store, "batch", None) for kind, store in own_nodes.items()}
    trees = {k: [0] * len(own_nodes[k].n_id) if t is None else t.tolist() for k, t in trees.items()}
    keys = {
        kind: list(zip(trees[kind], store.n_id.tolist(), strict=True)) for kind, store in own_nodes.items()
    }
    for kind, store in own_nodes.items():
        assert len(set(keys[kind])) == len(keys[kind]) and torch.equal(store.x, nodes[kind].x[store.n_id])
    reached = {kind: set() for kind in nodes}
    for relation, store in own_edges.items():
        (source, _, target), whole = relation, edges[relation]
        senders, receivers = whole.edge_index.tolist()
        times = None
        if source != "c" and timed:
            times = (whole.time if timed == "edges" else nodes[source].time[whole.edge_index[0]]).tolist()
        drawn = {place: [] for place in range(len(keys[target]))}
        for (j, i), edge in zip(store.edge_index.T.tolist(), store.e_id.tolist(), strict=True):
            tree = keys[target][i][0]
            assert (keys[source][j], keys[target][i]) == ((tree, senders[edge]), (tree, receivers[edge]))
            drawn[i].append(edge)
            reached[source].add(j)
        assert torch.equal(store.edge_weight, whole.edge_weight[store.e_id])
        assert (store.edge_index[1].diff() >= 0).all()
        hops = (
            []
            if induced
            else [h for h, n in enumerate(own_nodes[target].num_sampled_nodes) for _ in range(n)]
        )
        for place, (tree, node) in enumerate(keys[target]):
            allowed = [
                e for e, i in enumerate(receivers) if i == node and (not weighted or whole.edge_weight[e])
            ]
            if times is not None:
                allowed = sorted((e for e in allowed if times[e] <= limits[tree]), key=times.__getitem__)
            if induced:
                assert sorted(drawn[place]) == sorted(
                    e for e in allowed if (tree, senders[e]) in keys[source]
                )
                continue
            fanout = [*fanouts[relation], 0][hops[place]]
            if last and times is not None and fanout > 0:
                allowed = allowed[-fanout:]
            count = (
                len(allowed)
                if fanout < 0
                else fanout * bool(allowed)
                if replace
                else min(fanout, len(allowed))
            )
            assert len(drawn[place]) == count and set(drawn[place]) <= set(allowed)
            assert (replace and fanout > 0) or len(set(drawn[place])) == count
        if not induced:
            per_hop = Counter(hops[i] for i in store.edge_index[1].tolist())
            assert store.num_sampled_edges == [per_hop[hop] for hop in range(len(fanouts[relation]))]
    for kind, store in () if induced else own_nodes.items():
        assert reached[kind] >= set(range(store.num_sampled_nodes[0], len(keys[kind])))


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    is_hetero=st.booleans(),
    timed=st.sampled_from([None, "nodes", "edges"]),
    flags=st.fixed_dictionaries(dict.fromkeys(["replace", "last", "weighted", "induced"], st.booleans())),
    disjoint=st.booleans(),
    floats=st.tuples(st.booleans(), st.booleans()),
    hops=st.integers(0, 3),
    backend=st.sampled_from(["cpu", "reference"]),
    seed=st.integers(0, 9999),
)
def test_every_combination_of_modes(is_hetero, timed, flags, disjoint, floats, hops, backend, seed):
    torch.manual_seed(seed)
    data, seeds = hetero(timed, floats=floats[0]), torch.randperm(25)[:4]
    fanouts = {
        relation: torch.tensor([-1, 0, 1, 2, 4])[torch.randint(5, (hops,))].tolist() for relation in RELATIONS
    }
    times = None
    if timed == "edges" or (timed and seed % 2):
        times = torch.randn(4) * 2 if floats[1] else torch.randint(-3, 6, (4,))
    limits = timed and (data["a"].time[seeds] if times is None else times).tolist()
    data = data if is_hetero else homogeneous(data)
    with sparsegnn.use_backend(backend):
        loader = NeighborLoader(
            data,
            fanouts if is_hetero else fanouts[RELATIONS[0]],
            ("a", seeds) if is_hetero else seeds,
            times,
            flags["replace"],
            "induced" if flags["induced"] else "directional",
            disjoint,
            "last" if flags["last"] else "uniform",
            timed and "time",
            "edge_weight" if flags["weighted"] else None,
            batch_size=4,
        )
        for batch in itertools.chain(loader, loader):  # the second reuses the first one's scratch
            check(data, batch, fanouts, limits, timed=timed, **flags)
    store = stores(batch)[0]["a"]
    assert torch.equal(store.n_id[: store.batch_size], seeds) and ("batch" in store) == bool(
        disjoint or timed
    )


def star(**attributes):
    return Data(edge_index=torch.tensor([[1, 2, 3, 4, 5], [0] * 5]), num_nodes=6, **attributes)


def assert_distributed(outcomes, chances):
    counts = Counter(outcomes)
    assert set(counts) <= set(chances)
    likely = [key for key, chance in chances.items() if chance * len(outcomes) > 5]
    scale = sum(counts[key] for key in likely) / sum(chances[key] for key in likely)
    assert sum(counts[key] for key in likely) > 0.99 * len(outcomes)
    assert (
        scipy.stats.chisquare([counts[k] for k in likely], [chances[k] * scale for k in likely]).pvalue > 1e-3
    )


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize(
    "weights", [[1, 2, 3, 0, 6], [1e30, 1, 2, 3, 0], [1e-9, 2e-9, 1e-9, 0, 1e9]], ids=str
)
def test_weighted_draws_follow_the_weights(weights, replace, backend):
    """The last edge comes too late, except in the first case."""
    late = weights[0] != 1
    data = star(weight=torch.tensor(weights), time=torch.tensor([0, 0, 0, 0, int(late)]))
    options = {"time_attr": "time", "weight_attr": "weight", "batch_size": 1000}
    with sparsegnn.use_backend(backend):
        loader = NeighborLoader(data, [2], [0] * 4000, torch.zeros(4000), replace, **options)
        pairs = torch.cat([batch.e_id for batch in loader]).view(-1, 2).tolist()
    shares = weights[: 5 - late]
    chances = {
        (a, b): shares[a]
        / sum(shares)
        * shares[b]
        / sum(w for e, w in enumerate(shares) if replace or e != a)
        for a, b in itertools.product(range(len(shares)), repeat=2)
        if shares[a] and shares[b] and (replace or a != b)
    }
    if max(chances.values()) > 0.999:
        assert set(map(tuple, pairs)) == {max(chances, key=chances.get)}
    else:
        assert_distributed(list(map(tuple, pairs)), chances)


def test_temporal_draws_are_uniform_and_hops_are_independent():
    loader = NeighborLoader(
        star(time=torch.tensor([3, 9, 1, 2, 3])),
        [2],
        [0] * 6000,
        torch.full((6000,), 3),
        time_attr="time",
        batch_size=500,
    )
    pairs = torch.cat([batch.e_id for batch in loader]).view(-1, 2).sort().values.tolist()
    assert_distributed(list(map(tuple, pairs)), dict.fromkeys(itertools.combinations([0, 2, 3, 4], 2), 1 / 6))

    twins = HeteroData(
        a={"num_nodes": 6}, **{f"a__{name}__a": {"edge_index": star().edge_index} for name in "xy"}
    )
    (batch,) = NeighborLoader(twins, [1], ("a", [0] * 5000), disjoint=True, batch_size=5000)
    pairs = list(zip(batch["x"].e_id.tolist(), batch["y"].e_id.tolist(), strict=True))
    assert_distributed(pairs, dict.fromkeys(itertools.product(range(5), repeat=2), 1 / 25))


@pytest.mark.parametrize("options", [{}, {"weight_attr": "edge_weight"}, {"time_attr": "time"}], ids=str)
def test_the_same_batches_at_any_thread_count(options):
    data, found, before = hetero("nodes", scale=800), [], torch.get_num_threads()
    for threads in 1, 3:
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        batch = next(iter(NeighborLoader(data, [3, 3], "a", batch_size=8000, **options)))
        found.append((batch.n_id_dict, batch.e_id_dict, batch.edge_index_dict))
    torch.set_num_threads(before)
    assert batch["x"].num_edges > 10_000
    torch.testing.assert_close(*found)


# Links


@pytest.mark.parametrize("timed", [None, "nodes", "edges"])
@pytest.mark.parametrize("relation", [None, RELATIONS[0], RELATIONS[1]], ids=str)
@pytest.mark.parametrize("mode", [None, "binary", "triplet"])
def test_links(mode, relation, timed):
    data = hetero(timed)
    source, _, target = relation or RELATIONS[0]
    links = data[relation or RELATIONS[0]].edge_index[:, :9]
    data = data if relation else homogeneous(data)
    labels = None if mode == "triplet" else torch.arange(9) % 3
    times = timed and torch.randint(5, (9,))
    loader = LinkNeighborLoader(
        data,
        [2, 2],
        (relation, links) if relation else links,
        labels,
        times,
        neg_sampling=mode and NegativeSampling(mode, 2),
        time_attr=timed and "time",
        batch_size=4,
        shuffle=True,
    )
    for batch in loader:
        nodes, edges = stores(batch)
        store = edges[relation or RELATIONS[0]]
        chosen, count = store.input_id, len(store.input_id)
        if mode == "triplet":
            ends = nodes[source].src_index, nodes[target].dst_pos_index
            negatives = nodes[target].n_id[nodes[target].dst_neg_index].T
        else:
            ends, negatives = (
                store.edge_label_index[:, :count],
                nodes[target].n_id[store.edge_label_index[1, count:]],
            )
            expected = (
                labels[chosen]
                if mode is None
                else torch.cat([labels[chosen] + 1, torch.zeros(2 * count).long()])
            )
            assert torch.equal(store.edge_label, expected)
        assert torch.equal(
            torch.stack([nodes[source].n_id[ends[0]], nodes[target].n_id[ends[1]]]), links[:, chosen]
        )
        assert negatives.numel() == (2 * count if mode else 0)
        if timed == "nodes":
            assert (stores(data)[0][target].time[negatives.view(-1, count)] <= times[chosen]).all()
        if timed is None:
            check(data, batch, dict.fromkeys(RELATIONS, (2, 2)), None)
        for (sender, _, receiver), sampled in edges.items() if timed else ():
            if sender != "c":
                found = sampled.time if timed == "edges" else nodes[sender].time[sampled.edge_index[0]]
                assert (found <= times[chosen][nodes[receiver].batch[sampled.edge_index[1]]]).all()


def test_negatives_follow_their_weights_times_and_the_generator():
    data = star(time=torch.tensor([0, 0, 0, 7, 0, 0]))
    negatives = NegativeSampling("triplet", 900, dst_weight=torch.tensor([1.0, 0, 2, 50, 3, 4]))

    def draw():
        options = {"time_attr": "time", "batch_size": 5, "generator": torch.Generator().manual_seed(1)}
        (batch,) = LinkNeighborLoader(data, [], None, None, torch.ones(5), neg_sampling=negatives, **options)
        return batch.n_id[batch.dst_neg_index].flatten().tolist()

    assert_distributed(draw(), {0: 0.1, 2: 0.2, 4: 0.3, 5: 0.4})
    assert draw() == draw()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_heterogeneous_links_in_workers(method):
    data = hetero("edges")
    options = {
        "time_attr": "time",
        "neg_sampling": "binary",
        "batch_size": 40,
        "multiprocessing_context": method,
    }
    loader = LinkNeighborLoader(data, [-1], ("b", "a"), None, data["y"].time - 1, num_workers=1, **options)
    for batch in loader:
        own = batch["y"].input_id[batch["a"].batch[batch["y"].edge_index[1]]]
        assert len(own) and (batch["y"].e_id != own).all()


# Forms of graph, and what works around the loaders


@pytest.mark.parametrize("form", ["EdgeIndex", "COO", "CSR", "CSC", "SparseTensor"])
@pytest.mark.parametrize("is_hetero", [False, True])
@pytest.mark.filterwarnings("ignore:.*[Ss]parse")
def test_forms_of_graph(form, is_hetero):
    data = hetero() if is_hetero else homogeneous(hetero())
    for (source, _, target), store in stores(data)[1].items():
        shape = SIZES[target], SIZES[source]
        matrix = torch.sparse_coo_tensor(store.edge_index.flip(0), store.edge_weight + 1, shape).coalesce()
        del store.edge_index, store.edge_weight
        if form == "EdgeIndex":
            store.edge_index = EdgeIndex(matrix.indices().flip(0), sparse_size=shape[::-1], sort_order="col")
        elif form == "SparseTensor":
            store.adj_t = pytest.importorskip("torch_sparse").SparseTensor.from_torch_sparse_coo_tensor(
                matrix
            )
        else:
            store.adj_t = matrix.to_sparse(layout=getattr(torch, f"sparse_{form.lower()}"))
        store.edge_attr = (matrix.to_sparse_csc() if form == "CSC" else matrix).values()[:, None]
    seeds = torch.tensor([0, 7, 3])
    batch = next(iter(NeighborLoader(data, [-1, 2], ("a", seeds) if is_hetero else seeds, batch_size=3)))
    nodes, edges = stores(batch)
    for relation, store in edges.items():
        whole, rows, cols = stores(data)[1][relation], nodes[relation[2]].n_id, nodes[relation[0]].n_id
        if form == "EdgeIndex":
            ends = torch.stack([cols[store.edge_index[0]], rows[store.edge_index[1]]])
            assert torch.equal(ends, whole.edge_index.as_tensor()[:, store.e_id])
            continue
        dense, expected = store.adj_t.to_dense(), whole.adj_t.to_dense()[rows][:, cols]
        assert "edge_index" not in store and torch.equal(dense, expected * (dense != 0))
        assert relation[2] != "a" or torch.equal(dense[:3], expected[:3])
        assert torch.equal(store.edge_attr[:, 0], dense[dense != 0])


@pytest.mark.parametrize("is_hetero", [False, True])
@pytest.mark.filterwarnings("ignore:.*[Ss]parse", "ignore:Cannot convert")
def test_bidirectional_matrices(is_hetero):
    data = hetero() if is_hetero else homogeneous(hetero())
    store = stores(data)[1][RELATIONS[0]]
    store.adj_t = torch.sparse_coo_tensor(
        store.edge_index.flip(0), store.edge_weight + 1, (25, 25)
    ).to_sparse_csr()
    del store.edge_index, store.edge_weight
    batch = next(
        iter(NeighborLoader(data, [2, 2], "a" if is_hetero else None, subgraph_type="bidirectional"))
    )
    present = stores(batch)[1][RELATIONS[0]].adj_t.to_dense() != 0
    assert present.any() and torch.equal(present, present.T)


def test_pyg_s_inference_and_trimming():
    data, model = homogeneous(hetero()), pyg.GraphSAGE(2, 4, 2).eval()
    torch.testing.assert_close(
        model.inference(NeighborLoader(data, [-1], batch_size=7)), model(data.x, data.edge_index)
    )

    data = hetero()
    layers = [pyg.HeteroConv({relation: pyg.SAGEConv(2, 2) for relation in RELATIONS}) for _ in range(2)]
    batch = next(iter(NeighborLoader(data, [-1, -1], "a", batch_size=5)))
    x, graphs, expected = batch.x_dict, batch.edge_index_dict, data.x_dict
    for hop, layer in enumerate(layers):
        x, graphs, _ = trim_to_layer(
            hop, batch.num_sampled_nodes_dict, batch.num_sampled_edges_dict, x, graphs
        )
        x, expected = layer(x, graphs), layer(expected, data.edge_index_dict)
    torch.testing.assert_close(x["a"][:5], expected["a"][:5])


def test_layers_do_not_sort_a_batch_s_edges_again():
    batch = next(iter(NeighborLoader(homogeneous(hetero()), [3, 3], batch_size=5)))
    assert sparsegnn.Pattern.from_edge_index(batch.edge_index, batch.num_nodes).structure.csr.order is None


def test_lightning_makes_each_loader_anew_with_its_options():
    lightning = pytest.importorskip("pytorch_lightning")
    from torch_geometric.datasets import FakeDataset

    class Echo(lightning.LightningModule):
        def predict_step(self, batch, *_):
            return batch

    data, options = hetero("edges"), {"time_attr": "time", "temporal_strategy": "last", "batch_size": 30}
    del data["w"]  # which has no times, and so would be drawn at random
    loaders = [
        NeighborLoader(data, [2], "a", torch.zeros(25), **options),
        LinkNeighborLoader(data, [2], RELATIONS[1], torch.arange(70), torch.zeros(70), **options),
        sparsegnn.data.DataLoader(FakeDataset(5, avg_num_nodes=9), 3, follow_batch=["x"]),
    ]
    with warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
        for loader, batches in zip(loaders, trainer.predict(Echo(), loaders), strict=True):
            torch.testing.assert_close([b.to_dict() for b in batches], [b.to_dict() for b in loader])


def broken(attribute, value):
    data = hetero("edges", floats=True)
    data["y"][attribute][..., 3] = value
    return data


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        (lambda: {"data": (object(), object())}, NotImplementedError, "feature and graph stores"),
        (lambda: {"input_nodes": "d"}, ValueError, "no nodes of type 'd'"),
        (lambda: {"input_nodes": None}, ValueError, "a type of node"),
        (lambda: {"input_nodes": ("c", [3])}, IndexError, r"node 3, outside the range \[0, 3\)"),
        (lambda: {"num_neighbors": {("a", "q", "a"): [1]}}, ValueError, "'q'"),
        (lambda: {"num_neighbors": {RELATIONS[0]: [1]}}, ValueError, "Missing number of neighbors"),
        (lambda: {"time_attr": "when"}, ValueError, "'when'"),
        (lambda: {"time_attr": "time"}, ValueError, "input_time is needed"),
        (lambda: {"input_time": torch.zeros(25)}, ValueError, "needs time_attr"),
        (lambda: {"time_attr": "time", "input_time": torch.zeros(3)}, ValueError, "input_time must be 25"),
        (lambda: {"time_attr": "time", "input_time": torch.full((25,), 1e30)}, ValueError, "out of range"),
        (
            lambda: {"time_attr": "time", "data": broken("time", torch.nan)},
            ValueError,
            "'y'.*nan at position 3",
        ),
        (
            lambda: {"weight_attr": "edge_weight", "data": broken("edge_weight", -1)},
            ValueError,
            "'y'.*negative",
        ),
        (lambda: {"weight_attr": "w"}, ValueError, "'w'"),
        (lambda: {"data": broken("edge_index", 12)}, IndexError, "'y'.*node 12"),
        (lambda: {"temporal_strategy": "first"}, ValueError, "'first'"),
    ],
)
def test_bad_input_is_named(options, error, words):
    with pytest.raises(error, match=words):
        NeighborLoader(**{"data": hetero("edges"), "num_neighbors": [2], "input_nodes": "a"} | options())


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"edge_label_index": ("a", "q", "b")}, ValueError, "not one of the graph's edge types"),
        ({"edge_label_index": (("a", "q", "d"), [[0], [0]])}, ValueError, "type 'd'"),
        ({"edge_label_index": (RELATIONS[1], [[12], [0]])}, IndexError, "node 12"),
        ({"edge_label": torch.ones(3)}, ValueError, "3 labels for 70 links"),
        ({"time_attr": "time"}, ValueError, "both edge_label_time and time_attr"),
        (
            {"neg_sampling": NegativeSampling("binary", dst_weight=-torch.ones(25))},
            ValueError,
            "dst_weight.*negative",
        ),
    ],
)
def test_bad_links_are_named(options, error, words):
    with pytest.raises(error, match=words):
        LinkNeighborLoader(hetero("edges"), [2], **{"edge_label_index": RELATIONS[1]} | options)


def test_a_hop_that_is_too_large_is_refused_before_it_is_drawn():
    with pytest.raises(ValueError, match="lower num_neighbors"):
        next(iter(NeighborLoader(star(), [2**30], [0] * 4, replace=True, batch_size=4)))


@pytest.mark.filterwarnings("ignore:.*[Ss]parse")
def test_a_matrix_that_disagrees_with_the_edges_is_refused():
    edges = torch.tensor([[0, 0, 1], [1, 1, 0]])
    matrix = torch.sparse_coo_tensor(edges.flip(0), torch.ones(3)).to_sparse_csr()
    for other in {"edge_index": edges}, {"edge_attr": torch.ones(3, 2)}:
        with pytest.raises(ValueError, match="coalesce the graph first"):
            NeighborLoader(Data(adj_t=matrix, num_nodes=2, **other), [1])


def test_times_that_could_be_those_of_nodes_or_of_edges():
    times = torch.tensor([9, 0, 0])
    ring = Data(edge_index=torch.tensor([[1, 2, 0], [0, 1, 2]]), num_nodes=3, time=times, edge_time=times)
    with pytest.raises(ValueError, match="as many nodes as edges"):
        NeighborLoader(ring, [1], [0], [5], time_attr="time")
    assert next(iter(NeighborLoader(ring, [1], [0], [5], time_attr="edge_time"))).num_edges == 0
    assert next(iter(NeighborLoader(ring, [1], [0], time_attr="time"))).num_edges == 1


def test_no_negative_has_the_weight_0_and_numpy_inputs_are_taken():
    data, times = star(time=torch.arange(6)), torch.zeros(5).numpy()
    negatives = NegativeSampling("binary", dst_weight=torch.tensor([0.0, 0, 0, 1, 1, 0]))
    for batch in LinkNeighborLoader(data, [], None, times, times, neg_sampling=negatives, time_attr="time"):
        assert batch.n_id[batch.edge_label_index[1, 1]] == 3
