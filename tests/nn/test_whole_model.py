"""What `accelerate` does around the layers: dropout, mostly zero inputs, pooling and decoders."""

import copy
import pickle
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from compiled_cases import assert_as_pyg, outputs_and_gradients
from layer_cases import LAYERS
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Data

import sparsegnn
from sparsegnn import accelerate, report, restore

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.real_thresholds,
    pytest.mark.filterwarnings("ignore:accelerate changed no"),
]
NODES, WORDS = 1100, 130


class Model(torch.nn.Module):
    """`function(self, *inputs)`, with the given children."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def words():
    return torch.rand(NODES, WORDS) * (torch.rand(NODES, WORDS) < 0.02)


def features(width=16):
    return torch.randn(NODES, width, requires_grad=True)


def edges(count=5000):
    return torch.randint(NODES, (2, count))


def steps(model):
    return report(model).steps.get("forward", {})


def classify(model, x, edge_index):
    x = model.first(F.dropout(x, 0.3, model.training), edge_index).relu()
    return model.last(model.drop(x))


def classifier(first=None):
    return Model(
        classify, first=first or pyg.GCNConv(WORDS, 16), drop=torch.nn.Dropout(), last=torch.nn.Linear(16, 3)
    )


# Dropout


@pytest.mark.parametrize("make", [words, lambda: torch.rand(NODES, WORDS) + 1], ids=["mostly zero", "dense"])
def test_dropout_drops_its_share_and_follows_the_seed(make):
    model, x = accelerate(Model(lambda _, x: F.dropout(x, 0.25))), make()
    results = [model(x) for seed in (0, 0, 1) if torch.manual_seed(seed)]
    assert torch.equal(*results[:2]) and not torch.equal(*results[1:]) and type(results[0]) is torch.Tensor
    kept = results[0] != 0
    torch.testing.assert_close(results[0][kept], x[kept] / 0.75)
    assert abs(kept.sum() / x.count_nonzero() - 0.75) < 0.03
    assert steps(model) == {"dropout on non-zeros" if make is words else "dropout": 1}


def test_the_mask_does_not_depend_on_whether_zeros_are_skipped():
    model, x = accelerate(classifier()), words()
    graph = edges()
    skipped = outputs_and_gradients(model, (x, graph))
    assert steps(model)["dropout on non-zeros"] == 1
    outputs, gradients = outputs_and_gradients(model, (x.requires_grad_(), graph))
    assert "dropout on non-zeros" not in steps(model)
    torch.testing.assert_close(skipped, (outputs, gradients[1:]))


def test_dropout_in_place_and_on_strided_features():
    def drop(_, x):
        y = x * 1
        assert F.dropout(y, inplace=True) is y
        return y, F.dropout(x.T)

    model, x = accelerate(Model(drop)), features()
    y, transposed = model(x)
    assert transposed.stride() == x.T.stride() and steps(model) == {"dropout": 2}
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], (y != 0) * 2.0)


WITH_DROPOUT = {
    "GAT": lambda: pyg.GATConv(WORDS, 8, 2, dropout=0.4),
    "GATv2": lambda: pyg.GATv2Conv(WORDS, 8, 2, dropout=0.4),
    "Transformer": lambda: pyg.TransformerConv(WORDS, 8, 2, dropout=0.4),
    "ARMA": lambda: pyg.ARMAConv(WORDS, 16, 2, 2, dropout=0.4),
    "APPNP": lambda: Model(
        lambda m, x, g: m.hops(m.lin(x), g),
        lin=torch.nn.Linear(WORDS, 16),
        hops=pyg.APPNP(3, 0.1, dropout=0.4),
    ),
    "RGAT": lambda: Model(
        lambda m, x, g: m.conv(x, g, g[0] % 3), conv=pyg.RGATConv(WORDS, 16, 3, dropout=0.4)
    ),
    "a message": lambda: pyg.EdgeConv(pyg.MLP([2 * WORDS, 16, 16], dropout=0.4, norm=None), "sum"),
}


@pytest.mark.parametrize("name", WITH_DROPOUT)
def test_torch_masks_are_drawn_inside_layers_too(name):
    theirs = classifier(WITH_DROPOUT[name]())
    mine = accelerate(copy.deepcopy(theirs), strict=True, torch_masks=True)
    assert_as_pyg(theirs, (words(), edges()), mine)
    assert "dropout" not in steps(mine)


def block(model, x):
    return model.inner(F.dropout(model.lin(x)))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["inside", "around"])
def test_checkpointed_dropout_draws_the_same_mask_again(where, reentrant):
    def forward(model, x):
        run = partial(checkpoint, use_reentrant=reentrant) if where == "inside" else lambda f, *args: f(*args)
        return run(partial(block, model), F.dropout(x))

    inner = Model(lambda _, x: F.dropout(x))
    model = accelerate(Model(forward, lin=torch.nn.Linear(16, 16, bias=False), inner=inner))
    x = features()
    out = model(x) if where == "inside" else checkpoint(model, x, use_reentrant=reentrant)
    out.sum().backward()
    # The model is linear in x and in the weight, so each gradient gives the sum back only under the same masks.
    for leaf in x, model.lin.weight:
        torch.testing.assert_close((leaf.grad * leaf).sum(), out.sum())


# Mostly zero inputs


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "GCN2Conv"])
def test_every_hand_written_layer_on_mostly_zero_features(name):
    sizes = {
        "ChebConv": (WORDS, 4, 3),
        "SSGConv": (WORDS, 4, 0.1),
        "APPNP": (2, 0.1),
        "GatedGraphConv": (WORDS, 1),
    }
    sizes |= {"GINConv": (torch.nn.Linear(WORDS, 4),), "SimpleConv": (), "LGConv": (), "AGNNConv": ()}
    theirs = Model(
        lambda m, x, g: m.conv(F.dropout(x), g), conv=getattr(pyg, name)(*sizes.get(name, (WORDS, 4)))
    )
    mine, x, graph = accelerate(copy.deepcopy(theirs), strict=True), words(), edges(2000)
    assert_as_pyg(theirs.conv, (x, graph), mine.conv)
    skipped = outputs_and_gradients(mine, (x, graph))
    dropped = outputs_and_gradients(accelerate(Model(lambda _, x: F.dropout(x))), (x,))[0][0]
    torch.testing.assert_close(skipped, outputs_and_gradients(theirs.conv, (dropped, graph)))


def test_zeros_are_neither_written_nor_multiplied():
    model, arguments = accelerate(classifier()), (words(), edges())
    model(*arguments)
    with torch.profiler.profile(profile_memory=True) as profile:
        model(*arguments).sum().backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < arguments[0].nbytes / 4


def test_the_zeros_have_gradients_when_asked_and_writes_are_seen():
    theirs = Model(lambda m, x: m.lin(x) + x @ m.lin.weight.T, lin=torch.nn.Linear(WORDS, 4))
    mine, x = accelerate(copy.deepcopy(theirs)), words()
    for _ in range(2):
        assert_as_pyg(theirs, (x,), mine)
        assert steps(mine) == {"linear map of non-zeros": 2}
        x.numpy()[:] = words().numpy()
    assert_as_pyg(theirs, (x.requires_grad_(),), mine)
    assert "linear map of non-zeros" not in steps(mine)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        return x * factor

    @staticmethod
    def backward(ctx, grad):
        return None, (grad * ctx.saved_tensors[0]).sum()


USES = {
    "numpy": lambda m, x: torch.from_numpy(x.numpy() * 2),
    "a write, then a map": lambda m, x: m.lin(x.add_(1)),
    "a map, then a write": lambda m, x: (m.lin(x).detach(), x[:5].zero_(), m.lin(x)),
    "kept": lambda m, x: setattr(m, "kept", x) or m.lin(x),
    "a function": lambda m, x: Doubled.apply(x, m.lin.bias[0]),
    "an operator": lambda m, x: sparsegnn.ops.spmm(
        sparsegnn.Pattern.from_edge_index(m.graph, NODES), None, x
    ),
    "a compiled layer": lambda m, x: m.conv(x, m.graph),
    "autocast": lambda m, x: torch.autocast("cpu")(m.lin)(x),
    "a list": lambda m, x: torch.cat([x, x]),
}


@pytest.mark.parametrize("use", USES)
def test_any_other_use_of_dropped_features_sees_a_dense_tensor(use):
    children = {"lin": torch.nn.Linear(WORDS, 4), "conv": pyg.EdgeConv(torch.nn.Linear(2 * WORDS, 4), "sum")}
    theirs, x = Model(USES[use], **children), words()
    theirs.graph = edges()
    mine = accelerate(copy.deepcopy(theirs))
    mine.function = lambda m, x: USES[use](m, F.dropout(x))
    dropped = outputs_and_gradients(accelerate(Model(lambda _, x: F.dropout(x))), (x,))[0][0]
    torch.testing.assert_close(outputs_and_gradients(mine, (x,)), outputs_and_gradients(theirs, (dropped,)))
    assert type(getattr(mine, "kept", x)) is torch.Tensor


def test_nan_among_the_non_zeros():
    theirs, x, graph = pyg.SAGEConv(WORDS, 4, root_weight=False), words(), edges(300) % 1000
    x[-1, 0] = torch.nan
    assert_as_pyg(theirs, (x, graph))


# Pooling


def pooled(pool, size=None):
    return Model(lambda _, x, batch: pool(x, batch, size))


@pytest.mark.parametrize("width", [1000, 1008])
@pytest.mark.parametrize("name", ["add", "mean", "max"])
def test_global_pools(name, width):
    x = torch.randn(NODES, width).round().requires_grad_()  # with ties, also at 0
    batch = torch.randint(0, 600, (NODES,)) * 2
    model = assert_as_pyg(pooled(getattr(pyg, f"global_{name}_pool"), 1300), (x, batch))
    assert steps(model) == {f"{'max' if name == 'max' else 'sum'} pooling": 1}


def test_pooling_of_nan_and_infinities_and_its_second_derivative():
    x, batch = torch.randn(NODES, 19), torch.randint(40, (NODES,))
    x[::50, 0], x[:, 1], x[::70, 2] = torch.nan, -torch.inf, torch.inf
    minimum = pooled(lambda x, batch, _: pyg.MinAggregation()(x, batch))
    for model in pooled(pyg.global_max_pool), minimum:
        assert_as_pyg(model, (x.requires_grad_(), batch), equal_nan=True)

    def penalty_gradient(model, x=torch.randn(NODES, 1000, requires_grad=True)):  # noqa: B008
        (slope,) = torch.autograd.grad(model(x, batch).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    for pool in pyg.global_max_pool, pyg.global_add_pool:
        torch.testing.assert_close(penalty_gradient(accelerate(pooled(pool))), penalty_gradient(pooled(pool)))


@pytest.mark.parametrize("bad", [-1, 40])
def test_an_index_out_of_range_is_torch_s_error(bad):
    batch = torch.randint(40, (NODES,))
    batch[7] = bad
    with pytest.raises(RuntimeError, match="out of bounds"):
        accelerate(pooled(pyg.global_max_pool, 40))(features(), batch)


OVER_BATCHES = {
    "GraphNorm": lambda: pyg.GraphNorm(1000),
    "InstanceNorm": lambda: pyg.InstanceNorm(1000),
    "LayerNorm": lambda: pyg.LayerNorm(1000),
    "PairNorm": pyg.PairNorm,
    "softmax": lambda: pyg.SoftmaxAggregation(learn=True),
    "several": lambda: pyg.MultiAggregation(["std", "max"]),
    "attention": lambda: pyg.AttentionalAggregation(torch.nn.Linear(1000, 1)),
}


@pytest.mark.parametrize("name", OVER_BATCHES)
def test_norms_and_aggregations_over_a_batch(name):
    model = assert_as_pyg(OVER_BATCHES[name](), (features(1000), torch.randint(30, (NODES,)).sort()[0]))
    assert steps(model)["sum pooling"]


def test_top_k_pooling_and_graph_unet():
    assert_as_pyg(
        pyg.TopKPooling(16), (features(), edges(), torch.rand(5000), torch.randint(9, (NODES,)).sort()[0])
    )
    graph = torch.cat([edges(2000), torch.tensor([[0, 1, 1], [0, 2, 2]])], 1)
    model = assert_as_pyg(pyg.GraphUNet(16, 8, 3, depth=2, act="tanh"), (features(), graph))
    assert report(model).steps["augment_adj"] == {"sparse product": 1}
    assert type(restore(model)) is pyg.GraphUNet


# Decoders


def returns_rows(_, z, pairs):
    a, b = z[pairs[0]], z[pairs[1]]
    return a, (a * b).sum(-1)


def differentiates_rows(_, z, pairs):
    offset = z[pairs[0]] - z[pairs[1]]
    return torch.autograd.grad(offset.square().sum(), offset, create_graph=True)[0]


def writes_between(_, z, pairs):
    z = z * 1
    a = z[pairs[0]]
    z.mul_(2)
    return (a * z[pairs[1]]).sum(-1)


def feeds_a_layer(model, z, pairs):
    return model.conv(z[pairs[0]] * z[pairs[1]], pairs)


DECODERS = {
    "PyG's": pyg.InnerProductDecoder,
    "an MLP": lambda: Model(
        lambda m, z, p: m.mlp(torch.cat([z[p[0]], z[p[1]]], -1)), mlp=pyg.MLP([64, 8, 1], norm=None)
    ),
    "negative indices": lambda: Model(lambda _, z, p: (z[p[0] - NODES] * z[p[1]]).sum(-1)),
    **{f.__name__: partial(Model, f) for f in (returns_rows, differentiates_rows, writes_between)},
    "feeds_a_layer": lambda: Model(feeds_a_layer, conv=pyg.GCNConv(32, 4)),
}


@pytest.mark.parametrize("name", DECODERS)
def test_decoders(name):
    model = assert_as_pyg(DECODERS[name](), (features(32), edges()))
    assert ("fused gathers" in steps(model)) == (name != "negative indices")


def test_a_decoder_stores_no_row_for_each_pair():
    model, z, pairs = accelerate(pyg.GAE(torch.nn.Identity())), features(32), edges(50_000)
    with torch.profiler.profile(profile_memory=True) as profile:
        model.recon_loss(z, pairs, pairs.flip(0)).backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 50_000 * 32 * 8 / 8


# What stays as it was


def test_restore_copies_and_pickles():
    model, arguments = accelerate(classifier().eval()), (words(), edges())
    expected = model(*arguments)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert type(twin) is type(model) is not Model and isinstance(twin, Model)
        torch.testing.assert_close(twin(*arguments), expected)
    model.train()(*arguments)
    assert "forward: dropout on non-zeros, dropout" in repr(report(model))
    assert type(restore(model)) is Model and vars(model).keys() == vars(classifier()).keys()
    assert not report(model).steps


@pytest.mark.parametrize("kind", ["Sequential", "to_hetero"])
def test_pyg_s_generated_models(kind):
    if kind == "Sequential":
        theirs = pyg.Sequential("x, g", [(torch.nn.Dropout(), "x -> x"), (pyg.SAGEConv(16, 4), "x, g -> x")])
        arguments = features(), edges()
    else:
        relation = ("a", "to", "a")
        theirs = pyg.to_hetero(accelerate(pyg.GraphSAGE(16, 16, 2, dropout=0.5)), (["a"], [relation]))
        arguments = {"a": features()}, {relation: edges()}
    mine = accelerate(copy.deepcopy(theirs))
    if kind == "to_hetero":
        mine.recompile()
    mine(*arguments)
    assert steps(mine)["dropout"] == 1
    for twin in mine, copy.deepcopy(mine):
        assert_as_pyg(theirs.eval(), arguments, twin.eval())


def test_a_graph_given_as_data_or_not_at_all():
    data = Data(x=features())
    for function, arguments in (lambda _, data: F.dropout(data.x), [data]), (lambda _: F.dropout(data.x), []):
        model = accelerate(Model(function))
        model(*arguments)
        assert steps(model) == {"dropout": 1}


def test_small_inputs_other_threads_and_later_calls_get_torch_s_own():
    x, found = torch.ones(NODES, 16), []

    def draw():
        generator_state = torch.get_rng_state()
        found.append(F.dropout(x))
        torch.set_rng_state(generator_state)

    def forward(_, given):
        if len(given) < NODES:
            return draw()
        (thread := threading.Thread(target=draw)).start()
        thread.join()
        raise KeyError

    model = accelerate(Model(forward))
    draw()
    model(x[:10])
    with pytest.raises(KeyError):
        model(x)
    draw()
    assert len(found) == 4 and all(torch.equal(mask, found[0]) for mask in found)


def test_compile_export_transforms_and_inference_mode():
    model, arguments = accelerate(classifier().eval()), (words(), edges())
    expected = model(*arguments)
    for run in (
        torch.compile(model, backend="aot_eager", fullgraph=True),
        torch.export.export(model, arguments).module(),
        torch.inference_mode()(model),
        lambda x, graph: torch.func.vmap(model, (0, None))(x[None], graph)[0],
    ):
        torch.testing.assert_close(run(*arguments), expected)
    with pytest.raises(RuntimeError, match="restore"):
        torch.jit.script(model)


@pytest.mark.filterwarnings("error:Dynamo")  # as it warns if it traces the recorder
def test_a_compiled_part_inside_the_model():
    def forward(model, z, pairs):
        return model.lin(model.score(z[pairs[0]], z[pairs[1]]))

    theirs = Model(forward, lin=torch.nn.Linear(32, 4), score=Model(lambda _, a, b: a * b))
    mine = accelerate(copy.deepcopy(theirs))
    mine.lin.compile(backend="eager")
    mine.score.compile(backend="eager")
    assert_as_pyg(theirs, (features(32), edges()), mine)


def refill(model, z, pairs):
    pairs.numpy()[0] = 0


def out_of_range(model, z, pairs):
    with pytest.raises(IndexError):
        z[pairs[0] + 1000]


MEANWHILE = {
    "an initialiser": lambda m, z, pairs: torch.nn.init.uniform_(z),
    "max_norm": lambda m, z, pairs: F.embedding(pairs[0, :500], z.detach(), max_norm=1.0),
    "batch norm": lambda m, z, pairs: m.norm(z.detach()),
    "a transform": lambda m, z, pairs: torch.func.grad(torch.sum)(torch.ones(3)),
    "NumPy": refill,
    "a bad index": out_of_range,
}


@pytest.mark.parametrize("name", [*MEANWHILE, "inference mode"])
def test_what_happens_while_gathers_wait(name):
    def forward(model, z, pairs):
        z, pairs = z * 1, pairs.clone()
        scores = (z[pairs[0]] * z[pairs[1]] + model.norm.running_mean).sum(-1)
        if name in MEANWHILE:
            MEANWHILE[name](model, z, pairs)
        else:
            torch.inference_mode()(scores.max)()
        return scores.detach() if name == "NumPy" else scores

    assert_as_pyg(Model(forward, norm=torch.nn.BatchNorm1d(32)), (features(32), edges()))


def test_classes_with_hooks_of_their_own():
    registry = {}

    class Registered(torch.nn.Module):
        def __init_subclass__(cls, key):
            registry[key] = cls

    class Conv(Registered, pyg.GCNConv, key="conv"):
        pass

    class Edge(Registered, pyg.EdgeConv, key="edge"):
        pass

    class Net(Registered, Model, key="net"):
        pass

    theirs = Net(lambda m, x, g: m.b(m.a(x, g), g), a=Conv(16, 4), b=Edge(torch.nn.Linear(8, 4)))
    assert [row.path for row in report(assert_as_pyg(theirs, (features(), edges())))] == ["fast", "compiled"]
    assert registry == {"conv": Conv, "edge": Edge, "net": Net}
    assert type(pickle.loads(pickle.dumps(accelerate(Reducing())))) is Reducing


class Reducing(torch.nn.Module):
    def __reduce__(self):
        return self.__class__, ()
