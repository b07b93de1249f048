"""Making matrices, and converting them to and from other libraries."""

import gc
import weakref

import numpy as np
import pytest
import scipy.sparse
import torch
from oracles import random_entries

import sparsegnn.sparse as sp

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CS. tensor support|invariant checks)")
close = torch.testing.assert_close
LAYOUTS = {"coo": torch.sparse_coo, "csr": torch.sparse_csr, "csc": torch.sparse_csc}


def matrix(*heads):
    return sp.from_coo(*random_entries(6, 5, 16), torch.randn(16, *heads, dtype=torch.float64), (6, 5))


def pruned(*heads):
    return (torch.randn(6, 5, *heads) * (torch.rand(6, 5, *(1 for _ in heads)) < 0.4)).double()


def memory(*tensors):
    return [x.data_ptr() for x in tensors]


def test_defaults_and_accessors():
    indices = torch.tensor([[1, 2, 1], [2, 4, 3]])
    A = sp.spmatrix(indices)
    assert (A.shape, A.nnz, A.dtype, A.device.type) == ((3, 5), 3, torch.float32, "cpu")
    assert A.val.tolist() == [1, 1, 1] and A.t().shape == (5, 3) and not A.is_diag()
    assert [x.tolist() for x in A.csr()] == [[0, 0, 2, 3], [2, 3, 4], [0, 2, 1]]
    assert [x.tolist() for x in A.csc()] == [[0, 0, 0, 1, 2, 3], [1, 1, 2], [0, 2, 1]]
    assert sp.spmatrix(indices[:, :0]).shape == (0, 0)
    assert repr(sp.val_like(A, torch.ones(3, 2))).endswith("shape=(3, 5), nnz=3, val_size=(2,))")


def test_dtypes():
    A = sp.identity((2, 3), dtype=torch.float16)
    assert [B.dtype for B in (A.float(), A.double(), A.int(), A.long())] == [
        torch.float32,
        torch.float64,
        torch.int32,
        torch.int64,
    ]
    assert A.to("cpu", torch.float16) is A and A.cpu() is A and A.to(dtype=torch.int8).is_diag()
    close(A.to_dense(), torch.eye(2, 3).half())
    assert sp.identity((3, 2), d=4).val.shape == (2, 4)


def test_memory_is_shared():
    indices, indptr, val = torch.tensor([[0, 1, 1], [2, 0, 1]]), torch.tensor([0, 1, 3]), torch.randn(3)
    A = sp.spmatrix(indices, val)
    assert A.val is val and A.T.val is val and A.indices() is indices
    assert memory(A.row, A.col, A.T.row) == memory(indices[0], indices[1], indices[1])
    for given in sp.from_csr(indptr, indices[1], val).csr(), sp.from_csc(indptr, indices[1], val).csc():
        assert memory(*given[:2]) == memory(indptr, indices[1]) and given[2] is None


def test_writing_to_indices_never_changes_a_matrix():
    indices, indptr = torch.tensor([[0, 1, 1], [2, 0, 1]]), torch.tensor([0, 1, 3])
    matrices = [sp.spmatrix(indices), sp.from_csr(indptr, indices[1])]
    indices.numpy()[1, 0], indptr.numpy()[1] = 99, 2
    for A in matrices:
        for x in (*A.coo(), A.indices(), *A.csr()[:2], *A.csc()):
            x.fill_(-7)
        assert A.indices().tolist() == [[0, 1, 1], [2, 0, 1]] and A.csr()[0].tolist() == [0, 1, 3]
        assert (A @ torch.arange(3.0)).tolist() == [2, 1]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_compressed_constructors(dtype):
    indptr, indices = torch.tensor([0, 2, 2, 3], dtype=dtype), torch.tensor([1, 0, 3], dtype=dtype)
    expected = torch.tensor([[1.0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 2]])
    close(sp.from_csr(indptr, indices, torch.arange(3.0)).to_dense(), expected)
    close(sp.from_csc(indptr, indices, torch.arange(3.0)).to_dense(), expected.T)
    assert sp.from_csr(indptr, indices, shape=(5, 6)).csr()[0].tolist() == [0, 2, 2, 3, 3, 3]


@pytest.mark.parametrize("heads", [(), (2,)])
@pytest.mark.parametrize("name", LAYOUTS)
def test_torch_round_trip_shares_memory(name, heads):
    tensor = pruned(*heads).to_sparse(layout=LAYOUTS[name], dense_dim=len(heads))
    A = sp.from_torch_sparse(tensor)
    close(A.to_dense(), tensor.to_dense())
    back = getattr(sp, f"to_torch_sparse_{name}")(A)
    parts = {
        "coo": ["_indices", "_values"],
        "csr": ["crow_indices", "col_indices", "values"],
        "csc": ["ccol_indices", "row_indices", "values"],
    }[name]
    assert memory(*(getattr(back, part)() for part in parts)) == memory(
        *(getattr(tensor, part)() for part in parts)
    )


@pytest.mark.parametrize("name", LAYOUTS)
def test_to_torch_is_valid_and_differentiable(name):
    A, convert = matrix(), getattr(sp, f"to_torch_sparse_{name}")
    tensor = convert(A)
    if name != "coo":
        indices = (
            (tensor.crow_indices(), tensor.col_indices())
            if name == "csr"
            else (tensor.ccol_indices(), tensor.row_indices())
        )
        torch.sparse_compressed_tensor(
            *indices, tensor.values(), A.shape, layout=tensor.layout, check_invariants=True
        )
    close(tensor.to_dense(), A.to_dense())
    val, x = A.val.requires_grad_(), torch.randn(5, 3).double()
    assert torch.autograd.gradcheck(lambda val: sp.spmm(convert(sp.val_like(A, val)), x), val)
    assert torch.autograd.gradcheck(lambda val: convert(sp.val_like(A, val)).to_dense(), val)


@pytest.mark.parametrize("name", LAYOUTS)
def test_gradient_of_a_torch_tensor_stays_on_the_pattern(name):
    weight, x = pruned().requires_grad_(), torch.randn(5, 3).double()
    tensor = weight.detach().to_sparse(layout=LAYOUTS[name]).requires_grad_()
    (grad,) = torch.autograd.grad(sp.spmm(tensor, x).square().sum(), tensor)
    (weight @ x).square().sum().backward()
    assert grad.layout == tensor.layout and grad._nnz() == tensor._nnz()
    close(grad.to_dense(), weight.grad * (weight != 0))


@pytest.mark.parametrize("name", LAYOUTS)
def test_no_dense_gradient_through_torch(name):
    n, val = 10**6, torch.ones(3, requires_grad=True)
    A = sp.spmatrix(torch.tensor([[9, 0, n - 1], [1, 2, 3]]), val, (n, n))
    sp.spmm(getattr(sp, f"to_torch_sparse_{name}")(A), torch.arange(n).float()).sum().backward()
    assert val.grad.tolist() == [1, 2, 3]


def test_uncoalesced_tensor_keeps_its_entries():
    A = matrix()
    assert torch.equal(sp.from_torch_sparse(sp.to_torch_sparse_coo(A)).indices(), A.indices())
    indices, val = torch.tensor([[1, 0], [0, 1]]), torch.ones(2, requires_grad=True)
    B = sp.from_torch_sparse(torch.sparse_coo_tensor(indices, val))
    (B.val * torch.tensor([3, 4])).sum().backward()
    assert torch.equal(B.indices(), indices) and val.grad.tolist() == [3, 4]


@pytest.mark.parametrize("name", LAYOUTS)
def test_pattern_of_a_torch_tensor_is_cached_and_never_stale(name):
    tensor = torch.tensor([[1.0, 2, 0], [0, 0, 3], [0, 0, 0]]).to_sparse(layout=LAYOUTS[name])
    memo = weakref.ref(sp.from_torch_sparse(tensor).pattern.structure.memo)
    assert sp.from_torch_sparse(tensor).pattern.structure.memo is memo()
    if name == "coo":
        tensor._indices().numpy()[0, 2] = 2
    elif name == "csr":
        tensor.crow_indices().numpy()[2] = 2
    else:
        tensor.row_indices().numpy()[2] = 2
    close(sp.from_torch_sparse(tensor).to_dense(), tensor.to_dense())
    memo = weakref.ref(sp.from_torch_sparse(tensor).pattern.structure.memo)
    del tensor
    gc.collect()
    assert memo() is None


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16, np.bool_, np.complex64])
@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("name", ["coo", "csr", "csc", "bsr", "lil", "dok", "dia"])
def test_scipy_round_trip(name, kind, dtype):
    expected = (pruned() * 9).numpy().astype(dtype)
    A = sp.from_scipy(getattr(scipy.sparse, f"{name}_{kind}")(expected))
    close(A.to_dense(), torch.from_numpy(expected))
    back = sp.to_scipy(A, name)
    assert back.format == name and back.dtype == dtype and np.array_equal(back.toarray(), expected)


def test_scipy_keeps_stored_zeros_and_order():
    given = scipy.sparse.csr_array(([0.0, 5, 0, 7], [2, 0, 1, 1], [0, 2, 4]), shape=(2, 3))
    A = sp.from_scipy(given)
    assert A.indices().tolist() == [[0, 0, 1, 1], [2, 0, 1, 1]] and A.val.tolist() == [0, 5, 0, 7]
    assert sp.to_scipy(A).data.tolist() == [0, 5, 0, 7] and sp.to_scipy(A, "csr").data.tolist() == [5, 0, 7]
    A.val.zero_()
    assert given.data[1] == 5
    banded = sp.from_scipy(scipy.sparse.dia_array(([[9.0, 0, 4]], [1]), shape=(3, 3)))
    assert banded.indices().tolist() == [[0, 1], [1, 2]] and banded.val.tolist() == [0, 4]


def test_edge_index_has_targets_as_rows():
    edge_index, weight = torch.tensor([[0, 0, 1], [2, 2, 0]]), torch.tensor([1.0, 2, 3])
    A = sp.from_edge_index(edge_index, weight)
    assert (A @ torch.tensor([1.0, 10, 100])).tolist() == [30, 0, 3]
    back, val = sp.to_edge_index(A)
    assert torch.equal(back, edge_index) and val is weight
    assert sp.from_edge_index(edge_index, num_nodes=(2, 4)).shape == (4, 2)


@pytest.mark.parametrize("cols", [5, 6])
def test_dgl_passes_the_same_messages(cols):
    dgl = pytest.importorskip("dgl")
    A, x = sp.from_coo(*random_entries(6, cols, 16), torch.randn(16), (6, cols)), torch.randn(6, 3)
    graph = sp.to_dgl(A)
    close(dgl.ops.u_mul_e_sum(graph, x, graph.edata["weight"][:, None]), A.T @ x)
    for stored in graph, graph.int(), graph.formats("csc"):
        B = sp.from_dgl(stored, "weight")
        assert (
            B.shape == A.shape and torch.equal(B.indices().long(), A.indices()) and torch.equal(B.val, A.val)
        )
    assert np.array_equal(sp.from_dgl(graph).to_dense(), graph.adj_external(scipy_fmt="coo").toarray())


def test_dgl_blocks_and_relations():
    dgl = pytest.importorskip("dgl")
    assert sp.from_dgl(dgl.create_block(([0, 3], [1, 0]), num_src_nodes=5, num_dst_nodes=2)).shape == (5, 2)
    graph = dgl.heterograph({("a", "x", "b"): ([0], [3]), ("b", "y", "b"): ([1], [2])})
    assert sp.from_dgl(graph, etype="x").shape == (1, 4)


PAIR = torch.tensor([[0, 1], [2, 0]])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sp.spmatrix(PAIR, shape=(2, 2)), IndexError, "column.* 2, outside"),
        (lambda: sp.spmatrix(-PAIR), IndexError, "row.* -1"),
        (lambda: sp.spmatrix(PAIR.float()), TypeError, "float32"),
        (lambda: sp.spmatrix(torch.zeros(3, 2).long()), ValueError, r"\[2, E\]"),
        (lambda: sp.spmatrix(PAIR, torch.ones(3)), ValueError, r"\[2\] or \[2, D\]"),
        (lambda: sp.spmatrix(PAIR, shape=(2**31, 3)), ValueError, "fewer than"),
        (lambda: sp.identity((2**40, 2**40)), ValueError, "fewer than"),
        (lambda: sp.from_csr(torch.tensor([0, 3]), PAIR[0]), ValueError, "indptr must rise"),
        (lambda: sp.from_csr(torch.tensor([0, 9, 2]), PAIR[0]), ValueError, "indptr must rise"),
        (lambda: sp.from_csr(torch.tensor([0, 1, 2]), PAIR[0], shape=(1, 2)), ValueError, "indptr"),
        (lambda: sp.diag(torch.ones(3), (2, 5)), ValueError, r"shape \[2\]"),
        (lambda: sp.from_torch_sparse(torch.eye(2)), TypeError, "strided"),
        (lambda: sp.from_torch_sparse(torch.ones(2, 2, 2).to_sparse()), ValueError, "3 sparse"),
        (lambda: sp.from_torch_sparse(torch.ones(2, 2, 2).to_sparse_csr()), ValueError, "two sparse"),
        (lambda: sp.from_scipy(np.eye(2)), TypeError, "ndarray"),
        (lambda: sp.to_scipy(matrix(2)), ValueError, "one number"),
        (lambda: sp.from_dgl(PAIR), TypeError, "DGL graph"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
