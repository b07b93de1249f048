"""`Dropout` and `Linear`, on dense and sparse features."""

import pytest
import torch
from layer_cases import LAYERS, WIDTH, call, twins
from oracles import assert_matches

from sparsegnn import nn
from sparsegnn.nn.linear import affine
from sparsegnn.ops import dense
from sparsegnn.sparse import from_torch_sparse


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_dropout(dtype):
    x = torch.ones(1001, 37, dtype=dtype, requires_grad=True)
    out = nn.Dropout(0.75)(x.T).T
    assert out.dtype is dtype and out.unique().tolist() == [0, 4]
    assert float((out == 0).float().mean()) == pytest.approx(0.75, abs=0.01)
    assert (torch.corrcoef(out.detach().float().T) - torch.eye(37)).abs().max() < 0.15
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)
    assert not torch.equal(nn.Dropout(0.75)(x.T).T, out)
    assert nn.Dropout(0.75).eval()(x) is x and not nn.Dropout(1)(x).any()


def test_dropout_derivatives():
    def drop(x):
        torch.manual_seed(0)
        return nn.Dropout(0.4)(x).square()

    x = torch.randn(5, 7, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(drop, x, check_batched_grad=True) and torch.autograd.gradgradcheck(
        drop, x
    )


def test_sparse_features():
    x, layer = torch.rand(50, 20).round(), nn.Linear(20, 3)
    for matrix in x.to_sparse_csr(), from_torch_sparse(x.to_sparse()):
        dropped = nn.Dropout(0.5)(matrix)
        assert dropped.nnz == x.sum() and dropped.val.unique().tolist() == [0, 2]
        torch.testing.assert_close(layer(matrix), torch.nn.functional.linear(x, layer.weight, layer.bias))
    with pytest.raises(ValueError, match="x has 19 features but the layer expects 20"):
        layer(x[:, 1:].to_sparse())
    with pytest.raises(ValueError, match="between 0 and 1"):
        nn.Dropout(2)


@pytest.fixture
def all_dense_kernels(monkeypatch):
    """Whether or not they are the faster on this CPU."""
    monkeypatch.setattr("sparsegnn.kernels.cpu.blas.IS_AHEAD", True)


@pytest.mark.usefixtures("all_dense_kernels")
@pytest.mark.parametrize(
    ("rows", "inner", "width"), [(1001, 64, 64), (4001, 100, 7), (9000, 3, 150), (701, 301, 16)]
)
@pytest.mark.parametrize("addend", [None, "bias", "rows"])
def test_linear_kernel(rows, inner, width, addend):
    extra = {None: [], "bias": [(width,)], "rows": [(rows, width)]}[addend]
    inputs = [torch.randn(shape) for shape in [(rows, inner), (width, inner), *extra]]
    assert_matches(dense.linear, lambda x, weight, addend=0: x @ weight.T + addend, inputs)
    name = dense.linear(inputs[0].requires_grad_(), *inputs[1:]).grad_fn.__class__.__name__
    assert name == "sparsegnn_linearBackward"


@pytest.mark.usefixtures("all_dense_kernels")
def test_linear_kernel_second_derivative():
    def second(linear):
        return lambda x, w: torch.autograd.grad(linear(x, w).square().sum(), w, create_graph=True)[0]

    assert_matches(
        second(dense.linear), second(lambda x, w: x @ w.T), [torch.randn(1001, 64), torch.randn(64, 64)]
    )


@pytest.mark.parametrize("name", LAYERS)
def test_layers_on_a_graph_large_enough_for_the_dense_kernels(name):
    arguments = {"GINConv": (lambda: torch.nn.Sequential(torch.nn.Linear(48, 48), torch.nn.Tanh()),)}.get(
        name
    )
    arguments = arguments or [
        {WIDTH: 48, 3: 48, 5: 16, 15: 48}.get(a, a) if i < 2 and name != "APPNP" else a
        for i, a in enumerate(LAYERS[name][0])
    ]
    mine, theirs = twins(name, arguments)
    edge_index, mine = torch.randint(22_000, (2, 30_000)), mine.float()
    x = torch.randn(22_000, 48)
    out, expected = call(mine, x, edge_index), call(theirs, x.double(), edge_index)
    for layer, y in (mine, out), (theirs, expected):
        y.square().sum().backward() if list(layer.parameters()) else None
    pairs = [
        (out, expected),
        *((a.grad, b.grad) for a, b in zip(mine.parameters(), theirs.parameters(), strict=True)),
    ]
    size = max(wanted.norm() for _, wanted in pairs[1:] or pairs)
    assert (out - expected).norm() < 1e-5 * expected.norm()
    assert all((got - wanted).norm() < 1e-4 * size for got, wanted in pairs)


def test_sparse_features_with_a_large_weight():
    x = torch.rand(50, 1433).round()
    assert_matches(lambda w: affine(x.to_sparse(), w), lambda w: x.double() @ w.T, [torch.randn(20, 1433)])
