"""Tensors with no memory of their own. A slice of one has an address, which is only its offset."""

import pytest
import torch
import torch.distributed as dist
from oracles import random_pattern
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate

from sparsegnn import Pattern, nn, ops, sparse
from sparsegnn.ops import dense

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")


@pytest.fixture(scope="module")
def sliced():
    """From a tensor to a DTensor of the same numbers, which is a slice of a longer one."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,))
    yield lambda x: DTensor.from_local(torch.cat([x[:1], x]), mesh, [Replicate()])[1:]
    dist.destroy_process_group()


X, SCORES = (5, 3, 5), (9, 3)
CALLS = {
    "spmm": (lambda p, w, x: ops.spmm(p, w, x), SCORES, X),
    "max": (lambda p, w, x: ops.spmm(p, w, x, "max"), SCORES, X),
    "sddmm": (ops.sddmm, X, X),
    "softmax": (ops.edge_softmax, SCORES),
    "gatv2_scores": (ops.gatv2_scores, X, X, X[1:]),
    "dot": (lambda p, q, k, v, bias: ops.dot_attention(p, q, k, v, edge_bias=bias), X, X, X, SCORES),
    "gat": (ops.gat_attention, X[:2], X[:2], X),
    "wide gat": (ops.gat_attention, (5, 1), (5, 1), (5, 1, 1100)),
    "sparse product": (
        lambda p, a, b: (sparse.SparseMatrix(p, a) @ sparse.SparseMatrix(p, b)).val,
        (9,),
        (9,),
    ),
    "batch product": (lambda p, x, w: x @ sparse.SparseMatrix(p, w), (8, 5), (9,)),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_operand_of_each_kernel_is_refused(backend, sliced, name):
    if backend.device.type != "cpu":
        pytest.skip("the mesh is of CPUs")
    if name == "sparse product" and backend.name != "cpu":
        pytest.skip("it has no kernel here: torch's own operators compute it")
    call, *shapes = CALLS[name]
    pattern, operands = random_pattern(5, 5, 9), [torch.randn(shape) for shape in shapes]
    for place, operand in enumerate(operands):
        with pytest.raises(TypeError, match="DTensor without memory of its own"):
            call(pattern, *operands[:place], sliced(operand), *operands[place + 1 :])


def test_indices_are_refused(sliced):
    edge_index = torch.randint(5, (2, 9))
    with pytest.raises(TypeError, match="DTensor without memory of its own"):
        Pattern(sliced(edge_index[0]), sliced(edge_index[1]), (5, 5))
    with pytest.raises(TypeError, match="DTensor without memory of its own"):
        Pattern.from_edge_index(sliced(edge_index), 5)


def test_dense_operators_leave_them_to_torch(sliced):
    x, weight = torch.randn(20_000, 64), torch.randn(64, 64)
    assert nn.Dropout(0.5)(sliced(torch.ones(99))).to_local().unique().tolist() == [0, 2]
    torch.testing.assert_close(dense.linear(sliced(x), sliced(weight)).to_local(), x @ weight.T)
    assert torch.equal(dense.add(sliced(x), sliced(x)).to_local(), 2 * x)
    assert torch.equal(dense.transpose(sliced(x)).to_local(), x.T)


def test_a_slice_of_a_tensor_whose_storage_was_freed_is_refused():
    whole = torch.ones(6, 7)
    x = whole[1:]
    whole.untyped_storage().resize_(0)  # as FSDP does between uses
    with pytest.raises((TypeError, RuntimeError), match=r"without memory|not allocated"):
        ops.spmm(random_pattern(5, 5, 9), None, x)
