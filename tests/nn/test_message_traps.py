"""Messages that a compiler could get wrong. Each must give PyG's outputs and gradients."""

import copy
import threading
from types import SimpleNamespace

import pytest
import torch
import torch_geometric.nn as pyg
from compiled_cases import NODES, WIDTH, Inputs, assert_as_pyg
from torch.nn import BatchNorm1d, Linear, ModuleList, functional
from torch.utils.checkpoint import checkpoint
from torch_geometric.utils import scatter, softmax

from sparsegnn import accelerate, report, use_backend

pytestmark = pytest.mark.usefixtures("float64")


class Layer(pyg.MessagePassing):
    """Its message is `formula(self, x_i, x_j, e, index)`."""

    def __init__(self, formula, *modules, aggr="sum", after=None):
        super().__init__(aggr)
        self.formula, self.parts, self.after = formula, ModuleList(modules), after

    def forward(self, x, edge_index, e=None):
        return self.propagate(edge_index, x=x, e=e)

    def message(self, x_i, x_j, e, index):
        return self.formula(self, x_i, x_j, e, index)

    def update(self, aggregated):
        return aggregated if self.after is None else self.after(aggregated)


def check(formula, *modules, **options):
    inputs = Inputs()
    return assert_as_pyg(Layer(formula, *modules, **options), (inputs.x(), inputs.graph, inputs.attr(WIDTH)))


def star(edges):
    """Many edges from node 0, each to a node of its own."""
    return torch.stack([torch.zeros(edges, dtype=torch.long), torch.arange(edges)]).repeat(1, 2)


# Randomness


def test_dropout_draws_for_each_edge(native):
    layer = accelerate(Layer(lambda _, x_i, x_j, *__: functional.dropout(x_j.exp(), 0.25)))
    x = torch.zeros(2000, 5, device=native.device, requires_grad=True)
    out = layer(x, star(2000).to(native.device))
    kept = (out * 0.75).round()
    torch.testing.assert_close(out * 0.75, kept)
    shares = torch.stack([(kept == count).double().mean() for count in (0, 1, 2)]).cpu()
    torch.testing.assert_close(shares, torch.tensor([1, 6, 9]) / 16, rtol=0, atol=0.02)
    torch.testing.assert_close(
        torch.autograd.grad(out.sum(), x)[0][0], out.sum(0)
    )  # the same mask in backward
    assert report(layer)[0].per_edge == ""


def test_noise_is_torch_s_own_draw_for_each_edge():
    check(lambda _, x_i, x_j, *__: x_j + torch.randn_like(x_j) * x_i)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_draws_the_same_mask_again(reentrant):
    layer = accelerate(
        Layer(lambda self, x_i, x_j, *_: functional.dropout(self.parts[0](x_j * x_i), 0.5), Linear(WIDTH, 3))
    )
    inputs, grads = Inputs(), []
    x = inputs.x()
    for forward in layer, lambda *args: checkpoint(layer, *args, use_reentrant=reentrant):
        torch.manual_seed(1)
        x.grad = None
        forward(x, inputs.graph).square().sum().backward()
        grads.append(x.grad)
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_the_message(reentrant):
    inputs, grads = Inputs(), []
    x, theirs = (
        inputs.x(),
        Layer(
            lambda self, x_i, x_j, *_: checkpoint(
                lambda z: self.parts[0](z.sin()).cumsum(1), x_j * x_i, use_reentrant=reentrant
            ),
            Linear(WIDTH, 3),
        ),
    )
    for layer in accelerate(copy.deepcopy(theirs)), theirs:
        x.grad = None
        layer(x, inputs.graph).square().sum().backward()
        grads.append([x.grad, layer.parts[0].weight.grad])
    torch.testing.assert_close(*grads)


# Across edges


def test_batch_norm_sees_the_edges():
    mine = check(lambda self, x_i, x_j, *_: self.parts[0](x_j), BatchNorm1d(WIDTH))
    assert report(mine)[0].per_edge == f"[{WIDTH}] for batch_norm"
    inputs = Inputs()
    theirs = Layer(mine.formula, copy.deepcopy(mine.parts[0])).eval()
    assert report(assert_as_pyg(theirs, (inputs.x(), inputs.graph)))[0].per_edge == ""


@pytest.mark.parametrize(
    "across",
    [
        lambda x: x - x.mean(0),
        lambda x: x / x.sum(),
        lambda x: x.softmax(0),
        lambda x: x[torch.arange(len(x)).flip(0)],
        lambda x: x.roll(1, 0),
        lambda x: x.t().reshape(len(x), -1),
        lambda x: x @ (x.t() @ x),
        lambda x: torch.cat([x[1:], x[:1]]),
        lambda x: functional.layer_norm(x, x.shape),
    ],
)
def test_reducing_or_indexing_across_edges(across):
    check(lambda _, x_i, x_j, *__: across(x_j.tanh() + 2))


@pytest.mark.parametrize("size", [NODES, WIDTH])
def test_as_many_edges_as_nodes_or_features(size):
    edges, lin = Inputs().graph[:, -size:], Linear(WIDTH, WIDTH)
    theirs = Layer(
        lambda self, x_i, x_j, e, _: self.parts[0](x_j * x_i) * self.parts[0].bias * e, lin, after=None
    )
    assert_as_pyg(theirs, (torch.randn(NODES, WIDTH, requires_grad=True), edges, torch.randn(size, 1)))


# Numbers


@pytest.mark.parametrize("wrap", [lambda x: x, torch.tanh, lambda x: x.square().log()])
@pytest.mark.parametrize("filler", [torch.nan, 0.0])
def test_a_node_that_no_edge_reads_reaches_no_gradient(wrap, filler):
    inputs = Inputs()
    x = inputs.x()
    x.data[-1] = filler
    theirs = Layer(lambda self, x_i, x_j, *_: self.parts[0](wrap(x_j)) * self.parts[0](x_i), Linear(WIDTH, 3))
    assert_as_pyg(theirs, (x, inputs.graph))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "function",
    [torch.sigmoid, functional.softplus, torch.tanh, functional.elu, functional.logsigmoid, functional.silu],
)
def test_activations_of_500(backend, function, dtype):
    graph = Inputs(backend.device).graph
    x = (torch.randn(NODES, WIDTH).sign() * 250).to(backend.device, dtype).requires_grad_()
    assert_as_pyg(Layer(lambda _, x_i, x_j, *__: function(x_i + x_j + 0.5)), (x, graph))
    assert backend.calls["evaluate"]


@pytest.mark.parametrize("width", [3, 40])
@pytest.mark.parametrize(
    ("dtype", "centre", "spread"), [(torch.float32, 5e6, 1), (torch.bfloat16, 50, 0.1)], ids=str
)
def test_a_map_of_a_difference_does_not_cancel(native, dtype, centre, spread, width):
    graph = Inputs(native.device).graph
    pos = (centre + spread * torch.randn(NODES, width)).to(native.device, dtype).requires_grad_()
    theirs = Layer(lambda self, x_i, x_j, *_: self.parts[0](x_j - x_i).tanh(), Linear(width, 8)).to(pos)
    exact = copy.deepcopy(theirs).double()
    expected = exact(pos.double(), graph)
    mine = accelerate(theirs)
    out, tolerance = mine(pos, graph), 1e-5 if dtype is torch.float32 else 1e-2
    grads = [
        torch.autograd.grad(y.sum(), layer.parts[0].weight)[0]
        for y, layer in ((out, mine), (expected, exact))
    ]
    for actual, right in (out, expected), grads:
        assert (actual - right).norm() < tolerance * right.norm()


# Writes


def scaled_in_place(_, x_i, x_j, e, index):
    x_j *= e
    return x_j.add_(x_i, alpha=2).relu_()


def written_through_a_view(_, x_i, x_j, e, index):
    half = x_j[:, :3]
    half.mul_(2)
    return x_j * x_i


def written_under_a_view(_, x_i, x_j, e, index):
    m = x_j + e
    flat = m.view(-1, 2, 3)
    m.add_(x_i)
    return flat.flatten(1)


def assigned(_, x_i, x_j, e, index):
    before = x_j + 1
    x_j[:, 0] = e[:, 1]
    return before * x_j


def operand_written_later(_, x_i, x_j, e, index):
    own = e.detach().clone()
    m = x_j + own
    own.zero_()
    return m.sin() + own


@pytest.mark.parametrize(
    "formula",
    [scaled_in_place, written_through_a_view, written_under_a_view, assigned, operand_written_later],
)
def test_writes_in_place(formula):
    inputs = Inputs()
    x = inputs.x()
    before = x.detach().clone()
    mine = assert_as_pyg(Layer(formula), (x, inputs.graph, inputs.attr(WIDTH)))
    assert torch.equal(x, before)
    assert bool(report(mine)[0].per_edge) == (formula not in (scaled_in_place, operand_written_later))


@pytest.mark.parametrize(
    "formula", [lambda _, x_i, x_j, *__: (x_j - x_i).relu(), lambda self, x_i, x_j, *_: self.parts[0](x_j)]
)
@pytest.mark.parametrize("aggr", ["sum", "max"])
def test_a_residual_added_in_place(formula, aggr):
    inputs, theirs = Inputs(), Layer(formula, Linear(WIDTH, WIDTH), aggr=aggr, after=torch.sin)
    x, grads = inputs.x(), []
    for layer in accelerate(copy.deepcopy(theirs)), theirs:
        h = x * 2
        h += layer(h, inputs.graph)
        grads.append(torch.autograd.grad(h.square().sum(), [x, *layer.parameters()], materialize_grads=True))
    torch.testing.assert_close(*grads)


def test_the_result_can_be_changed_in_place():
    inputs, theirs = Inputs(), Layer(lambda _, x_i, x_j, *__: x_j * x_i, aggr="mean")
    x = inputs.x()
    outs = [layer(x, inputs.graph).relu_() for layer in (accelerate(copy.deepcopy(theirs)), theirs)]
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), x) for out in outs))


# What escapes


def stored(self, x_i, x_j, e, index):
    self.alpha = softmax((x_i * x_j).sum(-1), index, num_nodes=NODES)
    return self.alpha[:, None] * x_j


@pytest.mark.parametrize("after", [None, lambda x: x.cumsum(1)], ids=["lazy", "forced"])
def test_a_stored_tensor_is_real_and_on_the_gradient_s_path(after):
    inputs, theirs = Inputs(), Layer(stored, after=after)
    x, results = inputs.x(), []
    for layer in accelerate(copy.deepcopy(theirs)), theirs:
        out = layer(x, inputs.graph)
        assert type(layer.alpha) is torch.Tensor
        results.append((layer.alpha, torch.autograd.grad(out.square().sum(), [layer.alpha, x])))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("after", [None, lambda x: x.cumsum(1)], ids=["lazy", "forced"])
@pytest.mark.parametrize("where", ["module", "message"])
def test_what_a_hook_keeps_is_real(where, after):
    inputs, theirs = (
        Inputs(),
        Layer(lambda self, x_i, x_j, *_: self.parts[0](x_j).tanh() * 2, Linear(WIDTH, 3), after=after),
    )
    x, results = inputs.x(), []
    for layer in accelerate(copy.deepcopy(theirs)), theirs:
        seen = []
        register = (
            layer.parts[0].register_forward_hook if where == "module" else layer.register_message_forward_hook
        )
        register(lambda _, __, out, seen=seen: seen.append(out))
        out = layer(x, inputs.graph)
        assert [type(kept) for kept in seen] == [torch.Tensor] and len(seen[0]) == inputs.edges
        results.append((seen[0], torch.autograd.grad(out.square().sum(), [seen[0], x])))
    torch.testing.assert_close(*results)


def test_a_backward_hook_on_a_module():
    lin = Linear(WIDTH, 3)
    lin.register_full_backward_hook(lambda _, grads, __: (grads[0] * 0.5,))
    check(lambda self, x_i, x_j, *_: self.parts[0](x_j * x_i), lin)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return -grad * ctx.saved_tensors[0]


class Untouched(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: 3 * grad)


def scaled(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x.mul_(factor).sin()


def on_a_thread(x):
    results = []
    thread = threading.Thread(target=lambda: results.append(x.cos()))
    thread.start()
    thread.join()
    return results[0]


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    "kind", ["function", "identity function", "TorchScript", "thread", "NumPy", "no_grad"]
)
def test_code_that_cannot_be_recorded(kind):
    step = {
        "function": lambda: Reversed.apply,
        "identity function": lambda: Untouched.apply,
        "TorchScript": lambda: lambda x: torch.jit.script(scaled)(x, 2.0) + x,
        "thread": lambda: on_a_thread,
        "NumPy": lambda: lambda x: x * torch.from_numpy(x.detach().numpy() + 1),
        "no_grad": lambda: lambda x: x * torch.no_grad()(torch.sigmoid)(x),
    }[kind]()
    check(lambda self, x_i, x_j, e, _: step(self.parts[0](x_j * x_i + e)) * 2, Linear(WIDTH, 3))


# Python state


def branching(self, x_i, x_j, e, index):
    self.calls = getattr(self, "calls", 0) + 1
    m = x_j * (0.9**self.calls) if self.calls % 2 else x_j + x_i
    return m.relu() if m.sum() > 0 else -m


def test_a_message_runs_once_per_call_as_written():
    inputs, theirs = Inputs(), Layer(branching)
    mine = accelerate(copy.deepcopy(theirs))
    for sign in 1, -1, -1, 1:
        assert_as_pyg(theirs, (inputs.x().abs() * sign, inputs.graph), mine)
    assert mine.calls == 4


def test_a_number_that_changes_needs_no_new_kernel():
    from sparsegnn.ops.generated import _prepared

    inputs, layer = (
        Inputs(),
        accelerate(Layer(lambda self, x_i, x_j, *_: (x_j * x_i / self.temperature).tanh())),
    )
    x, misses = inputs.x(), []
    for layer.temperature in 0.3, 0.7, 11:
        source, target = inputs.graph
        expected = scatter((x[source] * x[target] / layer.temperature).tanh(), target, dim_size=NODES)
        torch.testing.assert_close(layer(x, inputs.graph), expected)
        misses.append(_prepared.cache_info().misses)
    assert len(set(misses)) == 1


def test_nothing_decided_for_one_call_is_stale_in_the_next():
    def formula(self, x_i, x_j, e, _):
        mapped = self.parts[0](torch.cat([x_i, x_j], -1))
        return (mapped * self.scale if self.training else mapped - self.scale) * e

    stock = Layer(formula, Linear(2 * WIDTH, 3), aggr="mean")
    ours = accelerate(copy.deepcopy(stock))
    usual = {"nodes": NODES, "edges": 60, "e_width": 3, "dtype": torch.float64, "scale": 0.3}
    usual |= {"x_learns": True, "weight_learns": True, "training": True}
    changes = [
        {"nodes": 7, "edges": 30},
        {"nodes": 40, "edges": 30},
        {"e_width": 1},
        {"dtype": torch.float32},
    ]
    changes += [
        {"scale": 0.7},
        {"scale": 1},
        {"x_learns": False},
        {"weight_learns": False},
        {"training": False},
    ]
    for change in [{}, *changes, {}]:
        call = SimpleNamespace(**usual | change)
        graph = torch.randint(call.nodes, (2, call.edges))
        x = torch.randn(call.nodes, WIDTH, dtype=call.dtype, requires_grad=call.x_learns)
        e = torch.randn(call.edges, call.e_width, dtype=call.dtype)
        found = []
        for layer in ours, stock:
            layer.to(call.dtype).train(call.training).requires_grad_(call.weight_learns).scale = call.scale
            with use_backend("reference"):  # which compiles nothing
                out = layer(x, graph, e)
            learning = [leaf for leaf in (x, *layer.parameters()) if leaf.requires_grad]
            found.append((out, *torch.autograd.grad(out.square().sum(), learning)))
        torch.testing.assert_close(*found)
        assert report(ours)[0].per_edge == ""


def test_an_error_in_the_message_is_torch_s_and_leaves_no_trace():
    inputs = Inputs()
    with pytest.raises(RuntimeError, match=r"size of tensor a \(6\) must match the size of tensor b \(4\)"):
        accelerate(Layer(lambda _, x_i, x_j, e, __: x_j * e))(inputs.x(), inputs.graph, inputs.attr(4))
    assert type(inputs.x().index_select(0, inputs.graph[0])) is torch.Tensor
    check(lambda _, x_i, x_j, e, __: x_j * e)


@pytest.mark.parametrize("bad", [-1, NODES])
@pytest.mark.parametrize("end", [0, 1])
def test_indices_are_checked(bad, end):
    inputs = Inputs()
    inputs.graph[end, 3] = bad
    with pytest.raises(IndexError, match=f"{bad}, outside the range"):
        accelerate(Layer(lambda _, x_i, x_j, *__: x_j * x_i))(inputs.x(), inputs.graph)


def test_a_look_up_is_checked_and_may_count_from_the_end():
    inputs, table = Inputs(), torch.nn.Embedding(3, WIDTH)
    kinds = inputs.types(3)
    assert_as_pyg(
        Layer(lambda self, x_i, x_j, e, _: x_j * self.parts[0].weight[e], table),
        (inputs.x(), inputs.graph, kinds - 2),
    )
    with pytest.raises(IndexError, match="3, outside the range"):
        accelerate(Layer(lambda self, x_i, x_j, e, _: x_j * self.parts[0](e), table))(
            inputs.x(), inputs.graph, kinds + 1
        )


@pytest.mark.parametrize("style", ["index_add_", "scatter_add_", "torch.zeros", "into a tensor"])
def test_an_aggregate_of_the_user_s_own(style):
    class Own(Layer):
        def aggregate(self, m, index, dim_size):
            start = torch.zeros(dim_size, WIDTH) if style == "torch.zeros" else m.new_zeros(dim_size, WIDTH)
            start = start + 1 if style == "into a tensor" else start
            if style == "scatter_add_":
                start.scatter_add_(0, index[:, None].expand(-1, WIDTH), m)
            else:
                start.index_add_(0, index, m)
            return torch.cat([start, scatter(m, index, 0, dim_size, "max")], 1).cumsum(1)

    inputs = Inputs()
    mine = assert_as_pyg(Own(lambda _, x_i, x_j, *__: x_j * x_i), (inputs.x(), inputs.graph))
    assert report(mine)[0].per_edge == ""
