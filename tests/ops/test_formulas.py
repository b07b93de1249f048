"""`aggregate`, `per_edge` and `attend` against eager torch on gathered rows.

SPARSEGNN_TRIALS sets how many formulas are random.
"""

import os
import random

import pytest
import torch
from torch.nn import functional

import sparsegnn
from sparsegnn import Pattern, ops
from sparsegnn.ops.recorder import Recording

ROWS, COLS, EDGES = 7, 9, 40
TRIALS = int(os.environ.get("SPARSEGNN_TRIALS", 24))
REDUCTIONS = ["sum", "mean", "max", "min", "var", "std", "softmax"]


def random_pattern(device="cpu", rows=ROWS, cols=COLS, edges=EDGES):
    """Unsorted and skewed, with an empty last row and column, and no repeats, which would tie in a maximum."""
    ends = torch.stack([(torch.rand(edges) ** 2 * (size - 1)).long() for size in (rows, cols)]).unique(dim=1)
    row, col = ends[:, torch.randperm(ends.shape[1])].to(device)
    return Pattern(row, col, (rows, cols))


def reduce_by_rows(pattern, messages, kind):
    def one_row(x):
        if not len(x):
            return messages.new_zeros(messages.shape[1:])
        if kind == "softmax":
            return (x.softmax(0) * x).sum(0)
        if kind in ("var", "std"):
            return getattr(x, kind)(0, correction=0)
        return getattr(x, {"max": "amax", "min": "amin"}.get(kind, kind))(0)

    return torch.stack([one_row(messages[pattern.row == row]) for row in range(pattern.shape[0])])


def assert_same(out, expected, leaves, **tolerance):
    torch.testing.assert_close(out, expected, **tolerance)
    grad = torch.randn_like(out)
    grads = (torch.autograd.grad(y, leaves, grad, materialize_grads=True) for y in (out, expected))
    torch.testing.assert_close(*grads, **tolerance)


@pytest.fixture
def unfused(monkeypatch):
    """The operations that made a stand-in with a row for each edge real."""
    causes, leave = [], Recording.__exit__

    def spy(self, *details):
        leave(self, *details)
        causes.extend(cause for cause, _ in self.tape.causes if cause)

    monkeypatch.setattr(Recording, "__exit__", spy)
    return causes


# Each takes x [E, 12] and y [E, 12], and may read the closed-over tensors `p`.
STEPS = {
    "arithmetic": lambda x, y, p: (2 - x) * y / 3 + 1 / (y.abs() + 1) - torch.add(x, y, alpha=0.3),
    "powers": lambda x, y, p: x**2 + (y.abs() + 0.1) ** -0.5 + (x.abs() + 0.1).pow(0.7) + 1.1 ** y.tanh(),
    "roots": lambda x, y, p: (x.square() + 1).sqrt() * (y.square() + 1).rsqrt() * (y.abs() + 1).reciprocal(),
    "logs": lambda x, y, p: (x.abs() + 0.1).log() + y.abs().log1p() + x.tanh().exp() - y.sigmoid().expm1(),
    "waves": lambda x, y, p: x.sin() * y.cos() + x.erf(),
    "comparisons": lambda x, y, p: (x > y) * x + ((x <= 0.2) & ~(y < 0) | (x == y)).to(x.dtype) * y.sign(),
    "where": lambda x, y, p: torch.where(x >= y, x, 0.5 * y).masked_fill(y > 1, -0.3),
    "clamp": lambda x, y, p: x.clamp(-0.4, 0.9) + y.clamp_min(0.1) + x.clamp(max=y),
    "extremes": lambda x, y, p: torch.maximum(x, y) - torch.min(x, p["bias"]),
    "relus": lambda x, y, p: functional.relu(x) + functional.leaky_relu(y, 0.1) + functional.relu6(x * 4),
    "elus": lambda x, y, p: functional.elu(x, 0.7) + functional.selu(y) + functional.prelu(x, p["bias"]),
    "gelus": lambda x, y, p: functional.gelu(x) + functional.gelu(y, approximate="tanh"),
    "gates": lambda x, y, p: functional.silu(x) + functional.mish(y) + torch.lerp(x, y, x.sigmoid()),
    "soft": lambda x, y, p: functional.softplus(x, 2) + functional.logsigmoid(y) + functional.softsign(x),
    "hard": lambda x, y, p: functional.hardtanh(x) + torch.addcmul(x, x.detach(), y, value=0.1),
    "heads": lambda x, y, p: (x.view(-1, 3, 4) * y.reshape(len(y), 3, 4).sum(-1, keepdim=True)).flatten(1),
    "transpose": lambda x, y, p: x.unflatten(1, (3, 4)).transpose(1, 2).contiguous().view_as(y) + y,
    "cat": lambda x, y, p: torch.cat([x[:, :5], y[..., 5:11], x[:, 3, None]], dim=1),
    "stack": lambda x, y, p: torch.stack([*x.chunk(2, -1), *y.split(6, 1)], 1).mean(1).repeat(1, 2),
    "select": lambda x, y, p: (
        x.narrow(1, 2, 1).squeeze(1).unsqueeze(-1).expand(-1, 12) * y.unbind(1)[4][:, None]
    ),
    "norms": lambda x, y, p: (
        x.norm(dim=1, keepdim=True) * functional.normalize(y, dim=-1) + x.norm(1, -1, True)
    ),
    "cosine": lambda x, y, p: (
        functional.cosine_similarity(x, y)[:, None] * torch.linalg.norm(y, dim=1, keepdim=True) + x
    ),
    "softmax": lambda x, y, p: x.view(-1, 3, 4).softmax(1).view(-1, 12) + functional.log_softmax(y, dim=-1),
    "layer_norm": lambda x, y, p: functional.layer_norm(x, (12,), p["bias"], p["bias"]) + y,
    "linear": lambda x, y, p: functional.linear(torch.cat([x, y - x], -1), p["weight"], p["bias"]),
    "matmul": lambda x, y, p: x @ p["weight"][:, :12] + (y @ p["bias"])[:, None],
    "bmm": lambda x, y, p: torch.bmm(x.view(-1, 4, 3), y[:, :9].reshape(-1, 3, 3)).view(-1, 12),
    "look-up": lambda x, y, p: x * functional.embedding(p["kinds"], p["table"]) + p["table"][p["kinds"]] * y,
}


def operands(pattern, dtype=torch.float64):
    def leaf(*shape):
        return torch.randn(shape, dtype=dtype).to(pattern.device).requires_grad_()

    closed = {"weight": leaf(12, 24), "bias": leaf(12), "table": leaf(3, 12)}
    tensors = {"x": (leaf(COLS, 12), leaf(ROWS, 12)), "e": leaf(pattern.nnz, 12)}
    leaves = [*tensors["x"], tensors["e"], *closed.values()]
    return tensors, closed | {"kinds": torch.randint(3, (pattern.nnz,)).to(pattern.device)}, leaves


def gathered(pattern, tensors):
    return tensors["x"][1][pattern.row], tensors["x"][0][pattern.col], tensors["e"]


@pytest.mark.parametrize("name", STEPS)
def test_each_operation_is_fused(native, unfused, name):
    pattern = random_pattern(native.device)
    tensors, closed, leaves = operands(pattern)

    def message(x_i, x_j, e):
        return STEPS[name](x_j + e, x_i, closed)

    expected = reduce_by_rows(pattern, message(*gathered(pattern, tensors)), "sum")
    assert_same(ops.aggregate(pattern, message, **tensors), expected, leaves)
    assert not unfused and native.calls


@pytest.mark.parametrize("seed", range(TRIALS))
def test_random_formulas(backend, unfused, seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    pattern = random_pattern(backend.device)
    tensors, closed, leaves = operands(pattern)
    if seed % 3 == 0:
        for leaf in leaves[:3]:
            for value in 500, -500, 1e-30, 1e4:
                leaf.data.view(-1)[chance.randrange(leaf.numel())] = value
    steps = [(chance.choice(list(STEPS)), chance.randrange(3 + k), chance.randrange(3 + k)) for k in range(3)]
    kind = chance.choice([*REDUCTIONS, "per edge", "per edge"])

    def formula(x_i, x_j, e):
        values = [x_i, x_j, e]
        for name, first, second in steps:
            values.append(STEPS[name](values[first] + 0.01, values[second], closed))
        return values[-1] + values[-2] * x_j + e

    expected = formula(*gathered(pattern, tensors))
    if kind == "per edge":
        out = ops.per_edge(pattern, formula, **tensors)
    else:
        out, expected = (
            ops.aggregate(pattern, formula, kind, **tensors),
            reduce_by_rows(pattern, expected, kind),
        )
    grad = torch.randn_like(out)
    for actual, right in zip(
        *((y, *torch.autograd.grad(y, leaves, grad, materialize_grads=True)) for y in (out, expected)),
        strict=True,
    ):
        torch.testing.assert_close(
            actual, right, rtol=1e-7, atol=1e-9 * max(float(right.detach().abs().max()), 1)
        )
    assert not unfused and backend.calls["evaluate"]


def test_reductions_share_a_pass(backend):
    pattern = random_pattern(backend.device)
    tensors, _, leaves = operands(pattern)

    def message(x_i, x_j, e):
        return x_j * e - x_i

    outs = ops.aggregate(pattern, message, REDUCTIONS, **tensors)
    assert backend.calls == {"evaluate": 2}  # var, std and softmax need the first pass's results
    expected = [reduce_by_rows(pattern, message(*gathered(pattern, tensors)), kind) for kind in REDUCTIONS]
    assert_same(torch.stack(outs), torch.stack(expected), leaves)


def test_a_weight_times_a_source_is_the_hand_written_product(native):
    pattern = random_pattern(native.device)
    x, w = torch.randn(COLS, 3, 4, device=native.device), torch.rand(pattern.nnz, 3, device=native.device)
    out = ops.aggregate(pattern, lambda x_j, w: w.log().unsqueeze(-1) * x_j, x=x, w=w)
    assert native.calls == {"spmm": 1}
    torch.testing.assert_close(out, ops.spmm(pattern, w.log(), x))


def attention(pattern, q, k, v, dropout=0.0, mask=0):
    return ops.attend(
        pattern, lambda q_i, k_j: (q_i * k_j).sum(-1) + mask, lambda v_j: v_j, dropout, q=q, k=k, v=v
    )


def heads(device, dtype=torch.float64):
    return [torch.randn(rows, 2, 3, dtype=dtype).to(device).requires_grad_() for rows in (ROWS, COLS, COLS)]


def test_attend_is_attention_with_a_mask(backend):
    pattern, (q, k, v) = random_pattern(backend.device), heads(backend.device)
    mask = torch.where((pattern.row == 0) | (pattern.col == 1), -torch.inf, 0.0).double()
    out = attention(pattern, q, k, v, mask=mask[:, None])
    assert backend.calls == {"evaluate": 2} and not out[0].any()
    assert_same(out, ops.dot_attention(pattern, q, k, v, scale=1.0, edge_bias=mask), [q, k, v])


def test_attention_dropout_is_seeded_unbiased_and_differentiable(native):
    pattern, inputs = random_pattern(native.device), heads(native.device)

    def dropped(*inputs, seed=0):
        torch.manual_seed(seed)
        return attention(pattern, *inputs, dropout=0.3)

    assert torch.autograd.gradcheck(dropped, inputs, fast_mode=True)
    draws = torch.stack([dropped(*inputs, seed=seed) for seed in range(400)])
    assert not torch.equal(draws[0], draws[1])
    torch.testing.assert_close(draws.mean(0), attention(pattern, *inputs), rtol=0, atol=0.25)


@pytest.mark.parametrize("kind", ["sum", "max", "std", "softmax"])
def test_second_derivatives(native, kind):
    pattern = random_pattern(native.device)
    x, y, weight = (
        torch.randn(*shape, dtype=torch.float64, device=native.device)
        for shape in ((COLS, 3), (ROWS, 3), (2, 3))
    )

    def aggregate(x, y, weight):
        return ops.aggregate(
            pattern, lambda x_j, y_i: functional.linear(x_j * y_i, weight).tanh(), kind, x=x, y=y
        )

    inputs = [leaf.requires_grad_() for leaf in (x, y, weight)]
    assert torch.autograd.gradcheck(aggregate, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(aggregate, inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [1, 100, 5000])
def test_widths_and_dtypes(native, width, dtype):
    pattern = random_pattern(native.device)
    x, e = (
        torch.randn(rows, width).to(native.device, dtype).requires_grad_() for rows in (COLS, pattern.nnz)
    )
    out = ops.aggregate(pattern, lambda x_j, e: (x_j + e).tanh(), x=x, e=e)
    expected = reduce_by_rows(pattern, (x.double()[pattern.col] + e.double()).tanh(), "sum").to(dtype)
    assert_same(out, expected, [x, e], rtol=4 * torch.finfo(dtype).eps, atol=16 * torch.finfo(dtype).eps)


def test_a_hub_gives_the_same_bits_at_any_thread_count():
    row, col = torch.randint(50, (120_000,)) * (torch.rand(120_000) < 0.3), torch.randint(3000, (120_000,))
    pattern, lin = Pattern(row, col, (50, 3000)), torch.nn.Linear(2, 24)
    x, e = torch.randn(3000, 24, requires_grad=True), torch.randn(120_000, 2)

    def run(threads):
        torch.set_num_threads(threads)
        out = ops.aggregate(pattern, lambda x_j, e: (x_j + lin(e)).sigmoid(), "mean", x=x, e=e)
        return out, torch.autograd.grad(out.square().sum(), [x, *lin.parameters()])

    before = torch.get_num_threads()
    try:
        results = run(1), run(3)
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    torch.testing.assert_close(results[0][0], reduce_by_rows(pattern, (x[col] + lin(e)).sigmoid(), "mean"))


def test_an_unknown_operation_still_runs(unfused):
    pattern = random_pattern()
    tensors, _, leaves = operands(pattern)

    def message(x_i, x_j, e):
        return (x_j * e).cumsum(1) * x_i

    expected = reduce_by_rows(pattern, message(*gathered(pattern, tensors)), "max")
    assert_same(ops.aggregate(pattern, message, "max", **tensors), expected, leaves)
    assert unfused == ["cumsum"]


@pytest.mark.parametrize("edges", [0, 1])
@pytest.mark.parametrize("kind", REDUCTIONS)
def test_one_edge_or_none(edges, kind):
    pattern, x = Pattern(torch.zeros(edges).long(), torch.ones(edges).long(), (2, 3)), torch.randn(3, 4)
    expected = reduce_by_rows(pattern, x[pattern.col].exp(), kind)
    torch.testing.assert_close(ops.aggregate(pattern, lambda x_j: x_j.exp(), kind, x=x), expected)


def test_compile_export_and_transforms():
    pattern, (q, k, v) = random_pattern(), heads("cpu")

    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return attention(pattern, q, k, v) + ops.aggregate(pattern, lambda v_j: v_j.sin(), "max", v=v)

    model = Model()
    torch.compiler.reset()
    assert_same(torch.compile(model, fullgraph=True, backend="aot_eager")(q, k, v), model(q, k, v), [q, k, v])
    torch.testing.assert_close(torch.export.export(model, (q, k, v)).module()(q, k, v), model(q, k, v))
    jacobian = torch.autograd.functional.jacobian(lambda q: model(q, k, v), q)
    torch.testing.assert_close(torch.func.jacfwd(model)(q, k, v), jacobian)


def test_backward_runs_on_the_backend_of_forward(native):
    pattern, x = random_pattern(), torch.randn(COLS, 4, requires_grad=True)
    with sparsegnn.use_backend("reference"):
        out = ops.aggregate(pattern, lambda x_j: x_j * x_j, x=x)
    out.sum().backward()
    assert x.grad.any() and not native.calls


def test_bad_arguments():
    pattern, x = random_pattern(), torch.randn(COLS, 4)
    with pytest.raises(TypeError, match="the message takes y_j, but no y was given"):
        ops.aggregate(pattern, lambda y_j: y_j, x=x)
    with pytest.raises(ValueError, match=r"for x_i, x must have shape \[7, ...\], got \[9, 4\]"):
        ops.aggregate(pattern, lambda x_i: x_i, x=x)
    with pytest.raises(ValueError, match="reduce must be one of"):
        ops.aggregate(pattern, lambda x_j: x_j, "median", x=x)
    with pytest.raises(
        ValueError, match=r"the formula must return a tensor of shape \[\d+, ...\], got \[4\]"
    ):
        ops.per_edge(pattern, lambda x_j: x_j.sum(0), x=x)
    with pytest.raises(ValueError, match="must start with the score's"):
        ops.attend(pattern, lambda x_j: x_j[:, :2], lambda x_j: x_j, x=x)
    with pytest.raises(TypeError, match="must be floating-point"):
        ops.aggregate(pattern, lambda x_j: x_j > 0, x=x)
