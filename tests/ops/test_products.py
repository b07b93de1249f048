import oracles
import pytest
import torch
from oracles import assert_matches, random_pattern

from sparsegnn import Pattern, ops

REDUCTIONS = ["sum", "mean", "max", "min"]
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def randn(pattern, *shapes, dtype=torch.float32):
    return [torch.randn(shape, device=pattern.device).to(dtype) for shape in shapes]


def check_spmm(pattern, value_shape, feature_shape, reduce="sum", dtype=torch.float32):
    shapes = [(pattern.shape[1], *feature_shape)] + (
        [] if value_shape is None else [(pattern.nnz, *value_shape)]
    )
    assert_matches(
        lambda x, values=None: ops.spmm(pattern, values, x, reduce),
        lambda x, values=None: oracles.spmm(pattern, values, x, reduce),
        randn(pattern, *shapes, dtype=dtype),
    )


def check_sddmm(pattern, feature_shape, dtype=torch.float32):
    inputs = randn(pattern, *[(size, *feature_shape) for size in pattern.shape], dtype=dtype)
    assert_matches(lambda a, b: ops.sddmm(pattern, a, b), lambda a, b: oracles.sddmm(pattern, a, b), inputs)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(("values", "features"), [(None, (7,)), ((), (7,)), ((), (2, 3)), ((3,), (3, 5))])
def test_spmm(backend, reduce, values, features):
    check_spmm(random_pattern(9, 13, 40, backend.device), values, features, reduce)
    assert backend.calls["spmm" if reduce in ("sum", "mean") else "extremum"]


@pytest.mark.parametrize(
    "features", [(1,), (16,), (100,), (128,), (301,), (1, 3), (8, 8), (6, 40), (2, 150)], ids=str
)
def test_widths(backend, features):
    pattern = random_pattern(6, 5, 17, backend.device)
    check_spmm(pattern, features[:-1], features)
    check_sddmm(pattern, features)
    assert backend.calls["spmm"] and backend.calls["sddmm"]


@pytest.mark.parametrize("features", [(301,), (2, 150)], ids=str)
def test_wide_extremum(backend, features):
    check_spmm(random_pattern(6, 5, 17, backend.device), features[:-1], features, "max")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(backend, dtype):
    pattern = random_pattern(9, 13, 40, backend.device)
    check_spmm(pattern, (), (7,), "mean", dtype)
    check_spmm(pattern, None, (7,), "max", dtype)
    check_sddmm(pattern, (3, 5), dtype)


@pytest.mark.parametrize(
    "shape", [(0, 0, 0, 7), (4, 0, 0, 7), (0, 4, 0, 7), (4, 5, 0, 7), (4, 5, 6, 0)], ids=str
)
def test_empty(backend, shape):
    pattern = random_pattern(*shape[:3], backend.device)
    for reduce in REDUCTIONS:
        check_spmm(pattern, (), shape[3:], reduce)
    check_sddmm(pattern, shape[3:])


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_hubs(backend, reduce):
    pattern = random_pattern(6, 5, 1500 if backend.interpreted else 150_000, backend.device)
    check_spmm(pattern, (3,), (3, 5), reduce, torch.float64)
    check_spmm(pattern, None, (7,), reduce, torch.float64)
    check_sddmm(pattern, (3, 5), torch.float64)


def test_sorted_entries(backend):
    pattern = random_pattern(9, 13, 40, backend.device)
    row, order = pattern.row.sort()
    check_spmm(Pattern(row, pattern.col[order], pattern.shape), (), (7,))
    check_spmm(Pattern(row, pattern.col[order], pattern.shape).T, (), (7,))


def test_strided_inputs(backend):
    pattern = random_pattern(9, 13, 40, backend.device)
    assert_matches(
        lambda values, x: ops.spmm(pattern, values[::2], x.T[:, ::2]).T,
        lambda values, x: oracles.spmm(pattern, values[::2], x.T[:, ::2]).T,
        randn(pattern, (80,), (14, 13)),
    )
    a, b = randn(pattern, (1, 7), (13, 9))
    a, b = a.expand(9, 7), b[:, 1:8]
    torch.testing.assert_close(ops.sddmm(pattern, a, b), oracles.sddmm(pattern, a, b))


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_gradcheck(backend, reduce):
    pattern = random_pattern(4, 5, 9, backend.device)
    values, x, a = (
        t.requires_grad_() for t in randn(pattern, (9, 3), (5, 3, 5), (4, 3, 5), dtype=torch.float64)
    )

    def both(values, x, a):
        return ops.sddmm(pattern, a * ops.spmm(pattern, values, x, reduce), x)

    assert torch.autograd.gradcheck(both, (values, x, a), fast_mode=True)
    assert torch.autograd.gradgradcheck(both, (values, x, a), fast_mode=True)


def star(count, device):
    return Pattern(torch.zeros(count, dtype=torch.long), torch.arange(count), (1, count)).to(device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_sums_in_float32(backend, dtype):
    pattern, ones = star(3000, backend.device), torch.ones(3000, 1, dtype=dtype, device=backend.device)
    assert ops.spmm(pattern, None, ones).item() == pytest.approx(3000, abs=0 if dtype == torch.float16 else 8)
    assert ops.spmm(pattern, None, ones, "mean").item() == pytest.approx(
        1, abs=0 if dtype == torch.float16 else 4e-3
    )


def test_ties_share_the_gradient(backend):
    x = torch.zeros(2, 1, device=backend.device, requires_grad=True)
    ops.spmm(star(2, backend.device), None, x, "max").sum().backward()
    assert x.grad.flatten().tolist() == [0.5, 0.5]


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_extremum_passes_nan_and_infinity_on(backend, reduce):
    inf = torch.inf if reduce == "min" else -torch.inf
    x = torch.tensor(
        [[torch.nan, 1, 1, inf], [1, torch.nan, 1, inf], [1, 1, torch.nan, inf]], device=backend.device
    )
    out = ops.spmm(star(3, backend.device), None, x, reduce)[0]
    assert out[:3].isnan().all() and out[3] == inf


def test_second_derivative(backend):
    pattern = Pattern.from_edge_index(torch.tensor([[0, 1], [1, 0]], device=backend.device), 2)
    w = torch.tensor([1.0, 2.0], device=backend.device, requires_grad=True)
    x = torch.tensor([[1.0], [2.0]], device=backend.device)
    (first,) = torch.autograd.grad(ops.spmm(pattern, w, x).square().sum(), w, create_graph=True)
    assert first.tolist() == [2, 16]
    assert torch.autograd.grad(first.sum(), w)[0].tolist() == [2, 8]


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes(native, seed):
    torch.manual_seed(seed)
    rows, cols, nnz, heads, width = (int(torch.randint(1, top, ())) for top in (200, 200, 3000, 5, 20))
    pattern = random_pattern(rows, cols, nnz, native.device, seed)
    check_spmm(pattern, (heads,), (heads, width), REDUCTIONS[seed % 2])
    check_sddmm(pattern, (heads, width))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda p: ops.spmm(p, None, torch.ones(4, 2)),
            ValueError,
            r"x must have shape \[5, F\] or \[5, H, F\]",
        ),
        (lambda p: ops.spmm(p, torch.ones(8), torch.ones(5, 2)), ValueError, r"values must have shape \[9\]"),
        (lambda p: ops.spmm(p, torch.ones(9, 3), torch.ones(5, 2, 2)), ValueError, r"\[9, 2\].*got \[9, 3\]"),
        (lambda p: ops.spmm(p, None, torch.ones(5, 2).long()), TypeError, "torch.int64"),
        (lambda p: ops.spmm(p, torch.ones(9).double(), torch.ones(5, 2)), TypeError, "torch.float64"),
        (lambda p: ops.spmm(p, None, torch.ones(5, 2, device="meta")), ValueError, "x is on meta"),
        (lambda p: ops.spmm(p, None, torch.ones(5, 2).to_sparse()), TypeError, "dense"),
        (lambda p: ops.spmm(p, None, torch.ones(5, 2), "prod"), ValueError, "'prod'"),
        (lambda p: ops.spmm(torch.ones(2, 3), None, torch.ones(5, 2)), TypeError, "Pattern"),
        (
            lambda p: ops.sddmm(p, torch.ones(4, 2), torch.ones(5, 3)),
            ValueError,
            r"b must have shape \[5, 2\]",
        ),
        (lambda p: ops.sddmm(p, torch.ones(4, 2), torch.ones(5, 2).half()), TypeError, "share a dtype"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(random_pattern(4, 5, 9))
