import pytest
import torch
from oracles import assert_matches
from torch.nn.utils import prune

from sparsegnn.nn import SparseLinear

close = torch.testing.assert_close


def pruned(rows, cols, density=0.2, **options):
    return torch.randn(rows, cols, **options) * (
        torch.rand(rows, cols, device=options.get("device")) < density
    )


def call(layer):
    return lambda x, values, bias: torch.func.functional_call(layer, {"values": values, "bias": bias}, x)


def dense_call(weight):
    def run(x, values, bias):
        return torch.nn.functional.linear(
            x, torch.zeros_like(weight, dtype=x.dtype).masked_scatter(weight != 0, values), bias
        )

    return run


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("lead", [(), (1,), (0,), (3, 7), (64,), (150,)])
def test_matches_dense(native, lead, dtype):
    weight = pruned(37, 50, dtype=dtype, device=native.device)
    layer, x = SparseLinear(weight, True), torch.randn(*lead, 50).to(weight)
    assert torch.equal(layer.values, weight[weight != 0])
    assert_matches(call(layer), dense_call(weight), [x, layer.values, torch.randn(37).to(weight)])
    assert layer(x).is_contiguous() and layer(x).dtype == dtype


@pytest.mark.parametrize("shape", [(2100, 40), (5, 2100), (0, 4), (4, 0)])
def test_many_slabs_and_strided_input(shape):
    weight = pruned(*shape, 0.05)
    layer, x = SparseLinear(weight, True), torch.randn(shape[1], 260).T[::2]
    assert_matches(call(layer), dense_call(weight), [x, layer.values, torch.randn(shape[0])])


@pytest.mark.parametrize("trained", [0, 1, 2])
def test_each_gradient_alone_and_second_derivatives(trained):
    layer = SparseLinear(pruned(4, 5, 0.5).double(), True)
    inputs = [torch.randn(3, 5).double(), layer.values.detach(), layer.bias.detach()]
    inputs[trained].requires_grad_()
    assert torch.autograd.gradcheck(call(layer), inputs, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call(layer), [x.requires_grad_() for x in inputs])


def test_no_dense_weight_in_either_direction():
    n = 200_000  # as a dense weight, 160 GB
    layer = SparseLinear(torch.ones(1, 1))
    layer.shape = (n, n)
    layer.replace_entries(torch.stack([torch.arange(n), torch.arange(n).flip(0)]), values=torch.ones(n))
    x = torch.arange(n).float().expand(2, n).requires_grad_()
    layer(x).sum().backward()
    assert torch.equal(layer.values.grad, 2 * x[0].flip(0)) and x.grad.eq(1).all()


def test_from_a_linear_pruned_by_torch():
    linear, x = torch.nn.Linear(20, 10), torch.randn(4, 20)
    prune.l1_unstructured(linear, "weight", 0.9)
    prune.l1_unstructured(linear, "bias", 0.5)
    linear(x).sum().backward()
    torch.optim.SGD(linear.parameters(), 1.0).step()  # which leaves `linear.weight` stale
    linear.bias_orig.requires_grad_(False)
    layer = SparseLinear.from_linear(linear)
    close(layer(x), linear(x))
    assert layer.values.requires_grad and not layer.bias.requires_grad
    assert repr(layer) == "SparseLinear(in_features=20, out_features=10, bias=True, nnz=20, sparsity=90.00%)"


def test_training_leaves_the_source_and_the_zeros_alone():
    linear = torch.nn.Linear(6, 4)
    linear.weight.data[:, ::2] = 0
    before = [parameter.clone() for parameter in linear.parameters()]
    layer = SparseLinear.from_linear(linear)
    layer(torch.randn(3, 6)).sum().backward()
    torch.optim.SGD(layer.parameters(), 1.0).step()
    close(list(linear.parameters()), before)
    assert torch.equal(layer.matrix().to_dense() != linear.weight, linear.weight != 0)


def test_bias_options():
    for layer in (
        SparseLinear(torch.eye(2)),
        SparseLinear(torch.eye(2), False),
        SparseLinear.from_linear(torch.nn.Linear(2, 2, bias=False)),
    ):
        assert layer.bias is None and len(list(layer.parameters())) == 1
    assert SparseLinear(torch.zeros(2, 3), torch.tensor([1.0, 2]))(torch.ones(3)).tolist() == [1, 2]


def test_autocast_gives_the_dtype_that_linear_gives():
    weight, x = pruned(8, 9), torch.randn(4, 9)
    layer = SparseLinear(weight, True)
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(x)
        close(out, torch.nn.functional.linear(x, weight), atol=0.03, rtol=0.03)
    out.sum().backward()
    close(layer.values.grad, x.sum(0)[layer.indices[1]], atol=0.05, rtol=0.03)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: SparseLinear(torch.ones(3)), ValueError, "out_features, in_features"),
        (lambda: SparseLinear(torch.nn.Linear(2, 2)), TypeError, "from_linear"),
        (lambda: SparseLinear(torch.ones(2, 2).long()), TypeError, "int64"),
        (lambda: SparseLinear(torch.ones(2, 3), torch.ones(3)), ValueError, r"bias must have shape \[2\]"),
        (lambda: SparseLinear(torch.ones(2, 3))(torch.ones(3, 2)), ValueError, r"\[\.\.\., 3\]"),
        (lambda: SparseLinear(torch.ones(2, 3))(torch.ones(3).double()), TypeError, "float64"),
        (lambda: SparseLinear(torch.ones(2, 3))(torch.eye(3).to_sparse()), TypeError, "dense"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()
