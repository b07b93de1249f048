"""Infinities and NaN: results and gradients have NaN just where PyG's have."""

import pytest
import torch
from oracles import random_pattern
from torch.nn.functional import leaky_relu
from torch_geometric.utils import scatter, softmax

from sparsegnn import Pattern, ops
from sparsegnn.kernels import dropout
from sparsegnn.kernels.cpu.runtime.abi import Floats
from sparsegnn.kernels.cpu.runtime.kernel import kernel_factory
from sparsegnn.kernels.cpu.runtime.threads import Grid
from sparsegnn.kernels.cpu.simd.vector import exp, load, store, zeros
from sparsegnn.ops.attention import draw_seed

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter
each_fault = pytest.mark.parametrize("fault", [torch.inf, torch.nan], ids=str)


def assert_same(ours, theirs, inputs, grad=None, create_graph=False):
    results = []
    for function in ours, theirs:
        torch.manual_seed(1)
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = function(*leaves)
        grad = torch.randn_like(out) if grad is None else grad
        results.append([out, *torch.autograd.grad(out, leaves, grad, create_graph=create_graph)])
    torch.testing.assert_close(*results, equal_nan=True)
    return results[0]


def randn(pattern, *shapes):
    return [torch.randn(shape, dtype=torch.float64, device=pattern.device) for shape in shapes]


def pyg_attention(kind, pattern, p, a, b, c, bias):
    row, col = pattern.row, pattern.col
    if kind == "dot":
        scores = (a[row] * b[col]).sum(-1) * a.shape[-1] ** -0.5
    else:
        scores = leaky_relu(a[row] + b[col], 0.2)
        scores = (scores * c).sum(-1) if kind == "gatv2" else scores
    weights = softmax(scores + bias, row, num_nodes=pattern.shape[0])
    if p:
        weights = weights * dropout.factors(draw_seed(p, a.device), p, weights)
    return scatter(weights[..., None] * (b if kind == "gatv2" else c)[col], row, 0, pattern.shape[0])


def check_attention(kind, pattern, spoil, p=0.0, create_graph=False):
    own, other = ((size, 3, 5) for size in pattern.shape)
    shapes = {"dot": (own, other, other), "gat": (own[:2], other[:2], other), "gatv2": (own, other, own[1:])}
    inputs = randn(pattern, *shapes[kind], (pattern.nnz, 3))
    spoil(*inputs)
    return assert_same(
        lambda a, b, c, bias: getattr(ops, f"{kind}_attention")(pattern, a, b, c, edge_bias=bias, dropout=p),
        lambda *inputs: pyg_attention(kind, pattern, p, *inputs),
        inputs,
        create_graph=create_graph,
    )


@each_fault
@pytest.mark.parametrize("kind", ["dot", "gat", "gatv2"])
@pytest.mark.parametrize("path", ["fused", "dropout", "hub", "second derivative"])
def test_a_score_spoils_its_row_and_head_only(backend, kind, fault, path):
    nnz = 20 if path != "hub" else 100 if backend.interpreted else 60_000
    pattern = random_pattern(6, 7, nnz, backend.device)
    entry = int((pattern.row == 0).nonzero()[1])

    def spoil(a, b, c, bias):
        bias[entry, 1] = fault

    p = 0.4 if path == "dropout" else 0.0
    out, *_ = check_attention(kind, pattern, spoil, p=p, create_graph=path == "second derivative")
    assert out.isnan().any(2).nonzero().tolist() == [[0, 1]]


@each_fault
@pytest.mark.parametrize("kind", ["dot", "gat", "gatv2"])
@pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])
def test_a_node_that_is_not_finite(backend, monkeypatch, kind, fault, fused):
    if not fused and backend.name != "reference":
        limit = "cpu.attention.WIDEST_HEAD" if backend.name == "cpu" else "cuda.backend.WIDEST_HEAD"
        monkeypatch.setattr(f"sparsegnn.kernels.{limit}", 0)
    pattern = random_pattern(6, 7, 20, backend.device)

    def spoil_isolated(a, b, c, bias):
        a[-1] = b[-1] = fault

    def spoil_row(a, b, c, bias):
        a[1].view(-1)[0] = fault
        if kind != "gat":  # so that the scores are not -inf
            (b if kind == "dot" else c).abs_()

    assert all(x.isfinite().all() for x in check_attention(kind, pattern, spoil_isolated))
    out, *_ = check_attention(kind, pattern, spoil_row)
    assert out.isnan().any(2).nonzero().tolist() == [[1, 0]]
    assert bool(backend.calls["spmm"]) == (not fused or backend.name == "reference")


@each_fault
@pytest.mark.parametrize("hub", [False, True])
def test_edge_softmax(backend, fault, hub):
    nnz = 20 if not hub else 100 if backend.interpreted else 60_000
    pattern = random_pattern(6, 7, nnz, backend.device)
    (scores,) = randn(pattern, (nnz, 3))
    scores[int((pattern.row == 0).nonzero()[1]), 1] = fault
    out, _ = assert_same(
        lambda s: ops.edge_softmax(pattern, s), lambda s: softmax(s, pattern.row, num_nodes=6), [scores]
    )
    assert torch.equal(out.isnan().any(1), pattern.row == 0) and out[:, ::2].isfinite().all()

    scores[pattern.row == 1] = -torch.inf
    assert not ops.edge_softmax(pattern, scores)[pattern.row == 1].any()


@pytest.mark.parametrize("reduce", ["max", "min"])
@pytest.mark.parametrize("where", ["x", "values", "grad"])
@pytest.mark.parametrize("hub", [False, True])
def test_nan_through_an_extremum(backend, reduce, where, hub):
    nnz = 20 if not hub else 100 if backend.interpreted else 60_000
    pattern = random_pattern(6, 7, nnz, backend.device)
    values, x, grad = randn(pattern, (nnz, 3), (7, 3, 5), (6, 3, 5))
    {"x": x, "values": values, "grad": grad}[where][1].view(-1)[0] = torch.nan

    def theirs(values, x):
        terms, index = values[..., None] * x[pattern.col], pattern.row[:, None, None].expand(nnz, 3, 5)
        return x.new_zeros(6, 3, 5).scatter_reduce(0, index, terms, f"a{reduce}", include_self=False)

    _, d_values, d_x = assert_same(lambda v, x: ops.spmm(pattern, v, x, reduce), theirs, [values, x], grad)
    assert d_values.isnan().any() and d_x.isnan().any() and d_x[:, 1:].isfinite().all()


def test_nan_through_an_unweighted_maximum(backend):
    pattern = Pattern(torch.tensor([0, 0, 1]), torch.tensor([0, 1, 2]), (3, 3)).to(backend.device)
    x = torch.tensor([[torch.nan], [1.0], [2.0]], device=backend.device, requires_grad=True)
    ops.spmm(pattern, None, x, "max").sum().backward()
    assert x.grad[:2].isnan().all() and x.grad[2] == 1


@kernel_factory
def exponentials():
    def kernel(block, first, last, out: Floats, x: Floats):
        for i in range(first, last):
            store(out, i, exp(load(x, i, zeros(x, 1, 1))))

    return kernel


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 79), (torch.float64, 699)], ids=str)
def test_the_vector_exp_over_its_whole_range(dtype, limit):
    special = torch.tensor([88.72, 88.73, 100, 709.78, 709.79, 1e30, -1e30, torch.inf, -torch.inf, torch.nan])
    x = torch.cat([torch.linspace(-limit, 2 * limit, 9999), special]).to(dtype)
    out = torch.empty_like(x)
    exponentials().launch(Grid(len(x)), out=out, x=x)
    torch.testing.assert_close(out, x.exp(), rtol=4 * torch.finfo(dtype).eps, atol=0, equal_nan=True)
