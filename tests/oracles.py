"""Dense-torch versions of the operators, and the graphs that tests run them on."""

import torch

from sparsegnn import Pattern, ops


def random_entries(rows, cols, nnz, seed=0):
    """Unsorted, with duplicates, a hub on each side, and an empty last row and column."""
    generator = torch.Generator().manual_seed(seed)
    row, col = (
        (torch.rand(nnz, generator=generator) ** 2 * max(size - 1, 1)).long() for size in (rows, cols)
    )
    row[: nnz // 8], col[: nnz // 8] = (
        row[nnz // 8 : nnz // 8 * 2].clone(),
        col[nnz // 8 : nnz // 8 * 2].clone(),
    )
    return row, col


def random_pattern(rows, cols, nnz, device="cpu", seed=0):
    row, col = random_entries(rows, cols, nnz, seed)
    return Pattern(row.to(device), col.to(device), (rows, cols))


def membership(pattern):
    """[N, E]: whether entry e lies in row i."""
    return pattern.row == torch.arange(pattern.shape[0], device=pattern.device)[:, None]


def spmm(pattern, values, x, reduce="sum"):
    terms = x[pattern.col]
    if values is not None:
        terms = terms * values.reshape(values.shape + (1,) * (x.dim() - values.dim()))
    inside = membership(pattern)
    counts = inside.sum(1).reshape((pattern.shape[0],) + (1,) * (x.dim() - 1))
    if reduce in ("sum", "mean") or pattern.nnz == 0:
        sums = torch.tensordot(inside.to(x.dtype), terms, 1)
        return sums / counts.clamp(min=1) if reduce == "mean" else sums
    sign = 1 if reduce == "max" else -1
    masked = torch.where(inside.reshape(inside.shape + (1,) * (x.dim() - 1)), sign * terms, -torch.inf)
    return torch.where(counts > 0, sign * masked.amax(1), 0)


def sddmm(pattern, a, b):
    return torch.einsum("n...f,m...f->nm...", a, b)[pattern.row, pattern.col]


def edge_softmax(pattern, scores):
    inside = membership(pattern)
    inside = inside.reshape(inside.shape + (1,) * (scores.dim() - 1)) & (scores > -torch.inf)
    alive = inside.any(1, keepdim=True)
    return (torch.where(alive, torch.where(inside, scores, -torch.inf), 0).softmax(1) * alive).sum(0)


def gatv2_scores(pattern, x_row, x_col, att, negative_slope=0.2):
    return (
        torch.nn.functional.leaky_relu(x_row[pattern.row] + x_col[pattern.col], negative_slope) * att
    ).sum(-1)


def _attend(pattern, scores, v, edge_bias):
    if edge_bias is not None:
        scores = scores + (edge_bias[:, None] if edge_bias.dim() == 1 else edge_bias)
    return spmm(pattern, edge_softmax(pattern, scores), v)


def dot_attention(pattern, q, k, v, scale=None, edge_bias=None):
    return _attend(pattern, sddmm(pattern, q, k) * (scale or q.shape[-1] ** -0.5), v, edge_bias)


def gat_attention(pattern, score_row, score_col, v, negative_slope=0.2, edge_bias=None):
    scores = torch.nn.functional.leaky_relu(score_row[pattern.row] + score_col[pattern.col], negative_slope)
    return _attend(pattern, scores, v, edge_bias)


def gatv2_attention(pattern, x_row, x_col, att, negative_slope=0.2, edge_bias=None):
    return _attend(pattern, gatv2_scores(pattern, x_row, x_col, att, negative_slope), x_col, edge_bias)


TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def assert_matches(ours, oracle, inputs):
    """Compare a result and all its gradients with the oracle's in float64, relative to their largest number."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    out, expected = ours(*leaves), oracle(*exact)
    grad = torch.randn(expected.shape, device=out.device).to(out.dtype)
    actual = [out, *torch.autograd.grad(out, leaves, grad)]
    wanted = [expected, *torch.autograd.grad(expected, exact, grad.double(), materialize_grads=True)]
    for got, want in zip(actual, wanted, strict=True):
        size = max(float(want.detach().abs().max()), 1) if want.numel() else 1
        torch.testing.assert_close(got.double(), want, rtol=0, atol=TOLERANCE[out.dtype] * size)


# Every operator, as a function of a square pattern, features [N, H, F] and values [E, H].
OPERATORS = {
    "sum": lambda p, x, w: ops.spmm(p, w, x),
    "mean": lambda p, x, w: ops.spmm(p, w[:, 0], x, "mean"),
    "max": lambda p, x, w: ops.spmm(p, w, x, "max"),
    "sddmm": lambda p, x, w: ops.sddmm(p, x, x.flip(1)) * w,
    "softmax": lambda p, x, w: ops.edge_softmax(p, ops.gatv2_scores(p, x, x.flip(1), x[0]) + w),
    "dot": lambda p, x, w: ops.dot_attention(p, x, x.flip(1), x, edge_bias=w),
    "gat": lambda p, x, w: ops.gat_attention(p, x[..., 0], x[..., 1], x, edge_bias=w),
    "gatv2": lambda p, x, w: ops.gatv2_attention(p, x, x.flip(1), x[0], edge_bias=w),
}
