import oracles
import pytest
import torch
from oracles import assert_matches, random_pattern

import sparsegnn
from sparsegnn import Pattern, ops

KINDS = ["dot_attention", "gat_attention", "gatv2_attention"]


def operands(kind, pattern, heads, width, dtype=torch.float32, bias=None):
    rows, cols = pattern.shape
    shapes = {
        "dot_attention": [(rows, heads, width), (cols, heads, width), (cols, heads, width)],
        "gat_attention": [(rows, heads), (cols, heads), (cols, heads, width)],
        "gatv2_attention": [(rows, heads, width), (cols, heads, width), (heads, width)],
    }[kind] + ([] if bias is None else [(pattern.nnz, *bias)])
    tensors = [torch.randn(shape, device=pattern.device) for shape in shapes]
    if kind == "gatv2_attention":
        tensors[2] *= width**-0.5
    return [tensor.to(dtype) for tensor in tensors]


def bound(source, kind, pattern, **options):
    return lambda a, b, c, bias=None: getattr(source, kind)(pattern, a, b, c, edge_bias=bias, **options)


def check(kind, pattern, inputs, **options):
    assert_matches(bound(ops, kind, pattern, **options), bound(oracles, kind, pattern, **options), inputs)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("heads", "width"), [(1, 7), (3, 5), (8, 8), (6, 40), (2, 150), (1, 1100)])
def test_shapes(backend, kind, heads, width):
    pattern = random_pattern(6, 7, 20, backend.device)
    check(kind, pattern, operands(kind, pattern, heads, width))
    assert backend.calls["attention"] == backend.calls["attention_backward"] == 1
    assert width > 150 or backend.name == "reference" or not backend.calls["spmm"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("bias", [(), (3,)], ids=["shared", "per_head"])
def test_bias_and_masks(backend, kind, bias):
    pattern = random_pattern(9, 13, 40, backend.device)
    inputs = operands(kind, pattern, 3, 5, bias=bias)
    inputs[3][::3] = -torch.inf
    inputs[3][pattern.row == 1] = -torch.inf
    check(kind, pattern, inputs, **({"scale": 0.7} if kind == "dot_attention" else {"negative_slope": 0.05}))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_dtypes(backend, kind, dtype):
    pattern = random_pattern(6, 7, 20, backend.device)
    check(kind, pattern, operands(kind, pattern, 3, 5, dtype, bias=(3,)))


@pytest.mark.parametrize("kind", KINDS)
def test_hubs(backend, kind):
    pattern = random_pattern(6, 5, 1500 if backend.interpreted else 150_000, backend.device)
    inputs = operands(kind, pattern, 3, 5, torch.float64, bias=(3,))
    inputs[3][pattern.row == 1] = -torch.inf
    check(kind, pattern, inputs)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(0, 0, 0), (4, 0, 0), (4, 5, 0)], ids=str)
def test_empty(backend, kind, shape):
    pattern = random_pattern(*shape, backend.device)
    check(kind, pattern, operands(kind, pattern, 3, 5))


def test_dot_attention_with_another_value_width_or_no_heads(backend):
    pattern = random_pattern(6, 7, 20, backend.device)
    q, k, _ = operands("dot_attention", pattern, 3, 5)
    v = torch.randn(7, 3, 2, device=backend.device)
    check("dot_attention", pattern, [q, k, v])
    one = ops.dot_attention(pattern, q[:, 0], k[:, 0], v[:, 0])
    torch.testing.assert_close(one, ops.dot_attention(pattern, q, k, v)[:, 0])


def test_a_large_finite_mask_keeps_a_row_normalised(backend):
    pattern = random_pattern(6, 7, 20, backend.device)
    a, b, v = operands("gat_attention", pattern, 3, 5)
    bias = torch.full((20,), -1e9, device=backend.device)
    assert_matches(
        lambda v: ops.gat_attention(pattern, a, b, v, edge_bias=bias),
        lambda v: oracles.spmm(pattern, None, v, "mean"),
        [v],
    )


def test_nan_scores_reach_the_result(backend):
    pattern = random_pattern(6, 7, 20, backend.device)
    a, b, v = operands("gat_attention", pattern, 3, 5)
    a[0, 1] = torch.nan
    assert ops.gat_attention(pattern, a, b, v).isnan().any(2).nonzero().tolist() == [[0, 1]]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dropout", [0.0, 0.4])
def test_gradcheck(backend, kind, dropout):
    pattern = random_pattern(4, 5, 9, backend.device)
    inputs = [x.requires_grad_() for x in operands(kind, pattern, 3, 5, torch.float64, bias=(3,))]

    def attend(*inputs):
        torch.manual_seed(1)
        return bound(ops, kind, pattern, dropout=dropout)(*inputs)

    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(attend, inputs, fast_mode=True)
    fused = torch.autograd.grad(attend(*inputs).square().sum(), inputs)
    torch.testing.assert_close(
        torch.autograd.grad(attend(*inputs).square().sum(), inputs, create_graph=True), fused
    )


def test_second_derivative_with_one_tensor_in_every_role(backend):
    pattern = random_pattern(4, 4, 9, backend.device)
    x = torch.randn(4, 3, 5, dtype=torch.float64, device=backend.device, requires_grad=True)

    def second(source):
        (first,) = torch.autograd.grad(
            source.dot_attention(pattern, x, x, x).square().sum(), x, create_graph=True
        )
        return torch.autograd.grad(first.square().sum(), x)

    torch.testing.assert_close(second(ops), second(oracles))


def test_dropout_drops_its_share_of_weights_and_rescales(backend):
    count = 400 if backend.interpreted else 20_000
    index = torch.arange(count, device=backend.device)
    pattern, ones = (
        Pattern(index.flip(0), index, (count, count)),
        torch.ones(count, 3, 5, device=backend.device),
    )

    def draw(seed, p=0.25):
        torch.manual_seed(seed)
        return ops.gat_attention(pattern, ones[..., 0], ones[..., 0], ones, dropout=p)[..., 0]

    weights = draw(0)
    assert weights.unique().tolist() == pytest.approx([0, 4 / 3])
    assert float((weights == 0).float().mean()) == pytest.approx(
        0.25, abs=4 * (0.25 * 0.75 / 3 / count) ** 0.5
    )
    samples = torch.cat([weights, weights.roll(1, 0), draw(1)], 1).T  # heads, neighbours and seeds
    assert (torch.corrcoef(samples).cpu() - torch.eye(9)).abs().max() < 4.5 / count**0.5
    assert not draw(0, p=1.0).any()
    with sparsegnn.use_backend("reference"):
        torch.testing.assert_close(draw(0), weights)


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_per_entry_is_saved(native, kind):
    def saved_bytes(nnz):
        pattern, sizes = random_pattern(500, 500, nnz, native.device), []
        inputs = [x.requires_grad_() for x in operands(kind, pattern, 8, 8)]
        with torch.autograd.graph.saved_tensors_hooks(lambda x: (sizes.append(x.nbytes), x)[1], lambda x: x):
            bound(ops, kind, pattern, dropout=0.5)(*inputs)
        return sum(sizes)

    assert saved_bytes(20_000) == saved_bytes(200) > 0


@pytest.mark.parametrize("heads", [(), (3,), (200,)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_edge_softmax(backend, heads, dtype):
    pattern = random_pattern(9, 13, 40, backend.device)
    scores = (torch.randn(40, *heads, device=backend.device) * 3 + 100).to(dtype)
    scores[pattern.row == 1] = -torch.inf
    assert_matches(
        lambda s: ops.edge_softmax(pattern, s), lambda s: oracles.edge_softmax(pattern, s), [scores]
    )
    assert not ops.edge_softmax(pattern, scores)[pattern.row == 1].any()
    assert backend.calls["edge_softmax"]


@pytest.mark.parametrize("nnz", [0, 150_000])
def test_scores_and_softmax_on_empty_graphs_and_hubs(backend, nnz):
    pattern = random_pattern(6, 5, nnz // 100 if backend.interpreted else nnz, backend.device)

    def weights(source):
        return lambda *inputs: source.edge_softmax(pattern, source.gatv2_scores(pattern, *inputs))

    assert_matches(weights(ops), weights(oracles), operands("gatv2_attention", pattern, 3, 5, torch.float64))


@pytest.mark.parametrize(("heads", "width"), [(3, 5), (2, 150)])
def test_gatv2_scores(backend, heads, width):
    pattern = random_pattern(6, 7, 20, backend.device)
    assert_matches(
        lambda *inputs: ops.gatv2_scores(pattern, *inputs, negative_slope=0.1),
        lambda *inputs: oracles.gatv2_scores(pattern, *inputs, negative_slope=0.1),
        operands("gatv2_attention", pattern, heads, width),
    )


def test_bad_input():
    pattern = random_pattern(4, 5, 9)
    q, k, v = operands("dot_attention", pattern, 2, 3)
    with pytest.raises(ValueError, match=r"k must have shape \[5, 2, 3\]"):
        ops.dot_attention(pattern, q, k[:4], v)
    with pytest.raises(ValueError, match=r"edge_bias must have shape \[9\] or \[9, 2\]"):
        ops.dot_attention(pattern, q, k, v, edge_bias=torch.ones(9, 3))
    with pytest.raises(ValueError, match="between 0 and 1"):
        ops.dot_attention(pattern, q, k, v, dropout=1.5)
    with pytest.raises(TypeError, match="to learn a scale"):
        ops.dot_attention(pattern, q, k, v, scale=torch.ones((), requires_grad=True))
    with pytest.raises(ValueError, match=r"score_col must have shape \[5, 2\]"):
        ops.gat_attention(pattern, q[..., 0], k[:, :1, 0], v)
    with pytest.raises(ValueError, match=r"att must have shape \[2, 3\]"):
        ops.gatv2_attention(pattern, q, k, v)
    with pytest.raises(ValueError, match=r"scores must have shape \[9\] or \[9, H\]"):
        ops.edge_softmax(pattern, torch.ones(8))
