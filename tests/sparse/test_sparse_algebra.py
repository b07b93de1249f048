"""Each function of the algebra against dense torch: values, gradients and second derivatives."""

import operator

import numpy as np
import pytest
import torch
from oracles import random_entries
from torch.autograd import gradcheck, gradgradcheck

import sparsegnn
import sparsegnn.sparse as sp

close = torch.testing.assert_close
SIZES = [(6, 5, 16), (1, 1, 2), (4, 7, 0), (0, 3, 0), (40, 30, 300)]


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def matrix(rows=6, cols=5, nnz=16, heads=(), seed=0):
    return sp.from_coo(*random_entries(rows, cols, nnz, seed), randn(nnz, *heads), (rows, cols))


def dense(A):
    rows, cols = (torch.eye(size, dtype=A.dtype)[index] for size, index in zip(A.shape, A.coo(), strict=True))
    return torch.einsum("ei,ej,e...->ij...", rows, cols, A.val)


def agree(ours, oracle, *operands):
    """Compare results, and for small operands check first and second derivatives numerically."""

    def run(*leaves):
        rebuilt = [
            sp.val_like(x, leaf) if isinstance(x, sp.SparseMatrix) else leaf
            for x, leaf in zip(operands, leaves, strict=True)
        ]
        out = ours(*rebuilt)
        return out.val if isinstance(out, sp.SparseMatrix) else out

    result = ours(*operands)
    expected = oracle(*(dense(x) if isinstance(x, sp.SparseMatrix) else x for x in operands))
    close(dense(result) if isinstance(result, sp.SparseMatrix) else result, expected)
    leaves = [getattr(x, "val", x).detach().clone().requires_grad_() for x in operands]
    if all(leaf.numel() for leaf in leaves) and run(*leaves).numel():
        assert gradcheck(run, leaves, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
        assert gradgradcheck(run, leaves, fast_mode=True)
    return result


def is_coalesced(A):
    return bool(((A.row * A.shape[1] + A.col).diff() > 0).all())


@pytest.mark.parametrize("size", SIZES)
class TestAgainstDense:
    @pytest.mark.parametrize("heads", [(), (3,)])
    def test_structure(self, size, heads):
        A = matrix(*size, heads)
        agree(lambda A: A.to_dense(), lambda A: A, A)
        agree(lambda A: A.T, lambda A: A.transpose(0, 1), A)
        merged = agree(lambda A: A.coalesce(), lambda A: A, A)
        assert is_coalesced(merged) and not merged.has_duplicate()
        assert A.has_duplicate() == (merged.nnz < A.nnz)

    @pytest.mark.parametrize("tail", [(), (3,), (3, 2)])
    def test_spmm(self, size, tail):
        agree(sp.spmm, lambda A, X: torch.tensordot(A, X, 1), matrix(*size), randn(size[1], *tail))

    def test_bspmm(self, size):
        out = agree(
            sp.bspmm,
            lambda A, X: torch.einsum("ijh,jfh->ifh", A, X),
            matrix(*size, (2,)),
            randn(size[1], 3, 2),
        )
        assert out.is_contiguous()

    @pytest.mark.parametrize("lead", [(), (3,), (2, 3), (0,)])
    def test_dense_times_sparse(self, size, lead):
        agree(operator.matmul, torch.matmul, randn(*lead, size[0]), matrix(*size))

    def test_sddmm(self, size):
        (rows, cols, _), A = size, matrix(*size)
        out = agree(sp.sddmm, lambda A, a, b: a @ b * A, A, randn(rows, 3), randn(3, cols))
        assert out.pattern is A.pattern
        agree(sp.sddmm, lambda A, a, b: a.outer(b) * A, A, randn(rows), randn(cols))

    @pytest.mark.parametrize("heads", [(), (2,)])
    def test_bsddmm(self, size, heads):
        def oracle(A, a, b):
            return torch.einsum("ifh,fjh->ijh", a, b) * (A if heads else A[..., None])

        agree(sp.bsddmm, oracle, matrix(*size, heads), randn(size[0], 3, 2), randn(3, size[1], 2))

    @pytest.mark.parametrize("name", ["cpu", "reference"])
    def test_spspmm(self, size, name):
        A, B = matrix(*size), matrix(size[1], 8, 25, seed=1)
        with sparsegnn.use_backend(name):
            C = agree(sp.spspmm, torch.matmul, A, B)
            agree(operator.matmul, torch.matmul, A, A.T)
        reach = dense(sp.val_like(A, A.val.abs())) @ dense(sp.val_like(B, B.val.abs()))
        assert torch.equal(C.indices(), reach.nonzero().T)

    def test_products_with_diagonals(self, size):
        (rows, cols, _), A = size, matrix(*size)
        out = agree(
            lambda D, A, E: D @ A @ E,
            lambda D, A, E: D @ A @ E,
            sp.diag(randn(rows)),
            A,
            sp.diag(randn(cols)),
        )
        assert out.pattern is A.pattern
        agree(operator.matmul, torch.matmul, A, sp.diag(randn(cols), (cols, cols + 2)))
        agree(operator.matmul, torch.matmul, sp.diag(randn(min(rows, 2)), (2, rows)), A)

    @pytest.mark.parametrize("heads", [(), (2,)])
    @pytest.mark.parametrize("name", ["add", "sub", "mul"])
    def test_between_matrices(self, size, name, heads):
        A, D = matrix(*size, heads), sp.diag(randn(min(size[:2]), *heads), size[:2])
        for pair in (
            (A, matrix(*size, heads, seed=1)),
            (A, sp.val_like(A, A.val.cos())),
            (A, D),
            (D, A),
            (D, D),
        ):
            out = agree(getattr(sp, name), getattr(operator, name), *pair)
            assert is_coalesced(out)
            close(getattr(operator, name)(*pair).val, out.val)

    @pytest.mark.parametrize("dim", [0, 1])
    def test_selection(self, size, dim):
        A, index = matrix(*size, (2,)), torch.randint(max(size[dim], 1), (9 if size[dim] else 0,))
        agree(lambda A: A.index_select(dim, index), lambda A: A.index_select(dim, index), A)
        for span in slice(1, 4), slice(None), slice(-3, None, 2), slice(5, 2):
            agree(
                lambda A, span=span: A.range_select(dim, span),
                lambda A, span=span: A[(slice(None),) * dim + (span,)],
                A,
            )

    @pytest.mark.parametrize("heads", [(), (2,)])
    @pytest.mark.parametrize("dim", [None, 0, 1])
    @pytest.mark.parametrize(
        ("name", "how"),
        [("sum", "sum"), ("smean", "mean"), ("smax", "amax"), ("smin", "amin"), ("sprod", "prod")],
    )
    def test_reductions(self, size, name, how, dim, heads):
        A = matrix(*size, heads)
        groups = [A.val] if dim is None else [A.val[A.coo()[1 - dim] == i] for i in range(size[1 - dim])]
        results = [getattr(group, how)(0) if len(group) else group.sum(0) for group in groups]
        expected = results[0] if dim is None else torch.stack(results) if results else randn(0, *heads)
        agree(lambda A: getattr(sp, name)(A, dim), lambda _: expected, A)
        close(getattr(A, name)(dim), expected)
        close(A.reduce(dim, name), expected)

    @pytest.mark.parametrize("dim", [0, 1])
    def test_softmax(self, size, dim):
        A = matrix(*size, (2,)).coalesce()
        stored = dense(A) != 0
        agree(
            lambda A: A.softmax(dim),
            lambda A: A.masked_fill(~stored, -torch.inf).softmax(dim).nan_to_num(),
            A,
        )


@pytest.mark.parametrize("name", ["add", "mul"])
@pytest.mark.parametrize("seed", range(12))
def test_sorted_operands(native, name, seed):
    generator = torch.Generator().manual_seed(seed)
    a, b = (
        torch.randn(7, 9, generator=generator)
        .masked_fill(torch.rand(7, 9, generator=generator) >= density, 0)
        .to(native.device)
        for density in (seed % 4 / 3, seed // 4 / 2)
    )
    out = getattr(sp, name)(*(sp.from_torch_sparse(x.to_sparse()) for x in (a, b)))
    expected = getattr(torch, name)(a, b).to_sparse()
    close((out.indices(), out.val), (expected.indices(), expected.values()))


def test_the_largest_indices():
    last = 2**31 - 3
    A, B = (
        sp.spmatrix(torch.tensor(at), shape=(last + 1, last + 1))
        for at in ([[0, last], [last, last]], [[last, 1, last], [last, 0, 0]])
    )
    assert (A + B.coalesce()).indices().tolist() == [[0, 1, last, last], [last, 0, 0, last]]
    assert (A * B).indices().tolist() == [[last], [last]]
    wide = sp.spmatrix(torch.tensor([[0], [last]]))
    assert (sp.spmatrix(torch.tensor([[1], [0]])) @ wide).indices().tolist() == [[1], [last]]


def test_same_bits_at_any_thread_count():
    A, x = matrix(1500, 1500, 20_000), randn(200, 1500).requires_grad_()
    A.val.requires_grad_()
    results, before = [], torch.get_num_threads()
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            B = sp.spmatrix(A.indices(), A.val, A.shape)
            outs = (B @ B).val, x @ B
            results.append([*outs, *torch.autograd.grad(outs, (A.val, x), outs)])
    finally:
        torch.set_num_threads(before)
    close(*results, rtol=0, atol=0)


def test_scalars():
    A = matrix()
    for two in 2, 2.0, np.float32(2), torch.tensor(2.0):
        for out in A * two, two * A, sp.mul(two, A), A / (1 / two):
            close(out.val, A.val * 2)
        close((A**two).val, A.val**2)
    agree(sp.mul, torch.mul, A, randn())
    agree(sp.div, torch.div, A, randn() + 5)
    agree(sp.neg, torch.neg, A)
    agree(lambda A: sp.power(A, 3), lambda A: A**3, A.coalesce())


def test_division_keeps_the_order_of_the_dividend():
    A = matrix()
    B = sp.from_coo(A.row.flip(0), A.col.flip(0), randn(A.nnz).abs() + 1, A.shape)
    assert agree(sp.div, lambda A, B: (A / B).nan_to_num(), A, B).pattern is A.pattern
    fewer = B.coalesce()
    fewer = sp.spmatrix(fewer.indices()[:, 1:], fewer.val[1:], A.shape)
    for pair in (A, fewer), (fewer, A):
        with pytest.raises(ValueError, match="same positions"):
            sp.div(*pair)


def test_inverse():
    assert agree(sp.inv, torch.inverse, sp.diag(randn(4).abs() + 1)).is_diag()
    shuffled = sp.spmatrix(torch.tensor([[1, 0], [1, 0]]), torch.tensor([2, 4]))
    close(shuffled.inv().to_dense(), torch.tensor([[0.25, 0], [0, 0.5]]))
    for A in (
        matrix(5, 5, 5),
        sp.identity((2, 3)),
        sp.identity((2, 2), 2),
        sp.spmatrix(torch.zeros(2, 2).long(), shape=(2, 2)),
    ):
        with pytest.raises(ValueError, match="square diagonal"):
            A.inv()


@pytest.mark.parametrize("heads", [(), (2,)])
@pytest.mark.parametrize("shape", [(5,), (1, 5), (6, 1)])
@pytest.mark.parametrize("op", ["add", "sub", "mul", "truediv"])
def test_broadcast(op, shape, heads):
    A, v = matrix(heads=heads).coalesce(), randn(*shape).abs() + 1
    stored = dense(A) != 0
    shorthand = getattr(sp, f"sp_{op.removeprefix('true')}_v")
    out = agree(shorthand, lambda A, v: getattr(operator, op)(A, v[..., None] if heads else v) * stored, A, v)
    close(sp.sp_broadcast_v(A, v, op).val, out.val)


def test_whole_numbers_stay_exact():
    big = 2**53 + 1
    A = sp.spmatrix(torch.tensor([[1, 0, 1], [0, 2, 0]]), torch.tensor([big, 2, 4]), (3, 3))
    assert A.sum(1).tolist() == [2, big + 4, 0] and A.smin(0).tolist() == [4, 0, 2]
    assert A.sprod(1).tolist() == [2, 4 * big, 0] and A.smean(1)[0] == 2.0
    D = A.to_dense()
    for ours, expected in (
        (A @ A, D @ D),
        (A + A.T, D + D.T),
        (sp.diag(torch.arange(3)) @ A, torch.arange(3)[:, None] * D),
    ):
        close(ours.to_dense(), expected, rtol=0, atol=0)
    assert sp.sp_add_v(A, torch.arange(3)).val.tolist() == [big, 4, 4]
    close(A @ torch.eye(3), D.float())


def test_complex_values():
    A = sp.val_like(matrix(5, 5), torch.randn(16, dtype=torch.complex128, requires_grad=True))
    close((A @ A - A).sum(1), (dense(A) @ dense(A) - dense(A)).sum(1))


def test_sprod_with_zeros():
    A = sp.spmatrix(torch.tensor([[0, 0, 0, 1, 1], [0, 1, 2, 0, 1]]))
    val = torch.tensor([2.0, 0, 3, 0, 0])
    expected = torch.tensor([[0.0, 6, 0, 0, 0], [0] * 5])
    for jacobian in torch.func.jacfwd, torch.func.jacrev:
        close(jacobian(lambda val: sp.val_like(A, val).sprod(1))(val), expected)
    close(torch.autograd.functional.jacobian(lambda val: sp.val_like(A, val).sprod(1), val), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_sums_in_float32(dtype):
    A = sp.spmatrix(torch.zeros(2, 3072, dtype=torch.long), torch.ones(3072, dtype=dtype))
    for total in A.sum(1), A.coalesce().val, A.to_dense(), (A @ A.coalesce().float().to(dtype) ** 0).val:
        assert total.dtype == dtype and total.item() == 3072


def test_spspmm_with_many_columns_matches_scipy():
    A, B = matrix(300, 200, 4000), matrix(200, 600_000, 3000, seed=1)
    C, expected = A @ B, (sp.to_scipy(A).tocsr() @ sp.to_scipy(B).tocsr()).sorted_indices().tocoo()
    assert np.array_equal(C.indices(), np.stack(expected.coords))
    close(C.val, torch.from_numpy(expected.data))


def test_structure_is_reused_in_a_training_loop():
    A, B = matrix(5, 5, 12), matrix(5, 5, 12, seed=1)
    for combine in operator.add, operator.mul, operator.matmul, lambda A, _: A + sp.identity(A.shape):
        *_, second, third = (combine(A, B).pattern.structure.memo for _ in range(3))
        assert second is third
    for seed in range(8):  # each partner dies, and the next may take its address
        for partner in [matrix(5, 5, 12, seed=seed).T] * 3:
            close(dense(A @ partner), dense(A) @ dense(partner))


def test_masked_matmul():
    mask = torch.stack(random_entries(6, 5, 16))
    a, b = randn(6, 3).requires_grad_(), randn(3, 5).requires_grad_()
    out = sp.masked_matmul(a, b, mask)
    assert out.shape == (6, 5) and torch.equal(out.indices(), mask)
    close(out.val, (a @ b)[mask[0], mask[1]])
    assert gradcheck(lambda a, b: sp.masked_matmul(a, b, mask).val, (a, b))
    assert gradgradcheck(lambda a, b: sp.masked_matmul(a, b, mask).val, (a, b))


def test_masked_matmul_of_a_million_by_a_million():
    n = 10**6
    a, b = torch.ones(n, 2, requires_grad=True), torch.ones(2, n, requires_grad=True)
    mask = torch.tensor([[n - 1, 5, 5], [0, n - 1, n - 1]])
    sp.masked_matmul(a, b, mask).val.sum().backward()
    assert a.grad[5].tolist() == b.grad[:, -1].tolist() == [2, 2] and a.grad.sum() == 6


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_sample(dim, replace, bias):
    rows = sp.spmatrix(
        torch.tensor([[2, 0, 0, 0, 0], [1, 3, 0, 1, 2]]), torch.tensor([5.0, 6, 0, 1, 3]), (3, 4)
    )
    A, draws = rows.T if dim else rows, 4000
    picked = A.sample(dim, 1, torch.zeros(draws, dtype=torch.long), replace, bias)
    picked = picked.T if dim else picked
    odds = torch.tensor([0, 0.1, 0.3, 0.6] if bias else [0.25] * 4)
    close(picked.col.bincount(minlength=4) / draws, odds, atol=0.03, rtol=0)
    close(picked.val, rows.to_dense()[0, picked.col])

    out = A.sample(dim, 4, replace=replace, bias=bias)
    assert out.shape == A.shape and (replace or not out.has_duplicate())
    assert out.coo()[dim].bincount().tolist() == ([4, 0, 4] if replace else [3 if bias else 4, 0, 1])
    assert A.sample(dim, 0, replace=replace, bias=bias).nnz == 0
    assert A.sample(dim, 2, [1], replace, bias).nnz == 0


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    ("leading", "kept"), [(None, [0, 3, 4]), ([4, 1], [4, 1, 0, 3]), (torch.tensor([2]), [2, 0, 3, 4])]
)
def test_compact(dim, leading, kept):
    A = sp.spmatrix(torch.tensor([[4, 0, 3, 4], [0, 1, 1, 2]]), randn(4), (6, 3))
    A = A.T if dim else A
    out, old = A.compact(dim, leading)
    assert old.tolist() == kept and out.val is A.val
    close(dense(out), dense(A).index_select(dim, old))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda A: A @ randn(6, 2), ValueError, r"\[5\], \[5, F\].*got \[6, 2\]"),
        (lambda A: matrix(heads=(2,)) @ randn(5, 2), ValueError, r"\[5, F, 2\]"),
        (lambda A: A @ torch.ones(5, 2), TypeError, "float64"),
        (lambda A: randn(2, 5) @ A, ValueError, r"\[\.\.\., 6\]"),
        (lambda A: A @ A, ValueError, r"\[6, 5\] and \[6, 5\]"),
        (lambda A: A + A.T, ValueError, "same shape"),
        (lambda A: A + 1, TypeError, "SparseMatrix, got int"),
        (lambda A: A * randn(5), TypeError, "sp_broadcast_v"),
        (lambda A: A**A, TypeError, "a number"),
        (lambda A: sp.sddmm(A, randn(6, 3), randn(5, 3)), ValueError, r"\[F, 5\]"),
        (lambda A: sp.sp_add_v(A, randn(6)), ValueError, r"\[6, 1\]"),
        (lambda A: sp.sp_broadcast_v(A, randn(5), "pow"), ValueError, "truediv"),
        (lambda A: A.sum(2), ValueError, "dim must be"),
        (lambda A: A.reduce(0, "max"), ValueError, "smax"),
        (lambda A: A.index_select(0, torch.tensor([6])), IndexError, "holds 6"),
        (lambda A: A.index_select(1, torch.tensor([-1])), IndexError, "holds -1"),
        (lambda A: A.index_select(0, torch.tensor([True])), TypeError, "torch.bool"),
        (lambda A: A.sample(0, 2, bias=True), ValueError, "at least 0"),
        (lambda A: A.compact(0, [1, 1]), ValueError, "repeat"),
        (
            lambda A: sp.masked_matmul(randn(2, 3), randn(3, 2), torch.tensor([[0], [2]])),
            IndexError,
            "column.* 2",
        ),
        (lambda A: sp.masked_matmul(randn(2, 3), randn(2, 2), A.indices()), ValueError, r"\[M, K\]"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(matrix())
