"""`Dropout` and `Linear`, on dense and sparse features."""

import pytest
import torch

from sparsegnn import nn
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
