"""The router's operators for eager calls, on a kernel that takes any number of tensors."""

import subprocess
import sys

import pytest
import torch

from sparsegnn import Pattern
from sparsegnn.kernels import Backend, chosen, use_backend
from sparsegnn.ops.routing import EagerOperator, differentiable
from sparsegnn.pattern import structure_of

ROW = torch.tensor([0, 2, 2, 1])


@pytest.fixture
def seen():
    return []


@pytest.fixture
def powers(monkeypatch, seen):
    """x[row] ** exponent for each x."""

    def kernel(backend, entries, exponent, *tensors):
        seen.append(backend.name)
        return tuple(x[entries.row.long()] ** exponent for x in tensors)

    def backward(structure, needs, grads, exponent, *tensors):
        seen.append((chosen.name, tuple(needs), [grad is not None for grad in grads]))
        row = structure.row.long()
        return None, *(
            None
            if grad is None
            else torch.zeros_like(x).index_add(0, row, grad * exponent * x[row] ** (exponent - 1))
            for x, grad in zip(tensors, grads, strict=True)
        )

    monkeypatch.setattr(Backend, "powers", kernel, raising=False)
    operator = EagerOperator("powers", keep=lambda needs, results, *args: args, backward=backward)
    pattern = Pattern(ROW, ROW, (3, 3))
    return lambda *tensors: operator.apply(structure_of(pattern), 3, *tensors)


def leaves(count):
    return [torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(count)]


@pytest.mark.parametrize("count", [1, 3])
def test_every_result_has_gradients(powers, count):
    assert torch.autograd.gradcheck(powers, leaves(count), check_batched_grad=True)
    assert torch.autograd.gradgradcheck(powers, leaves(count))


def test_backward_gets_none_for_unused_results_and_the_backend_of_forward(powers, seen):
    a, b = leaves(2)
    with use_backend("reference"):
        _, second, _ = powers(a, b, a.detach())
    second.sum().backward()
    assert seen == ["reference", ("reference", (False, True, True, False), [False, True, False])]
    assert a.grad is None and chosen.name == ""


def test_transforms_and_tracing_take_plain_torch(powers, seen):
    x = torch.tensor([1.0, 2.0, 3.0])
    assert torch.func.grad(lambda x: powers(x)[0].sum())(x).tolist() == [3, 12, 54]
    assert torch.jit.trace(powers, (x,), check_trace=False)(2 * x)[0].tolist() == [8, 216, 216, 64]
    assert seen == ["differentiable"] * 2


def test_a_function_from_two_callables():
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.round()

    straight_through = differentiable("round", forward, lambda ctx, grad: (grad * ctx.factor, None))
    x = torch.tensor([0.4, 1.6], requires_grad=True)
    out = straight_through(x, 2.0)
    assert out.tolist() == [0, 2] and torch.autograd.grad(out.sum(), x)[0].tolist() == [2, 2]


def test_spmm_is_the_function_even_if_its_module_is_imported_first():
    script = "import sparsegnn.ops.spmm, sparsegnn.sparse; assert callable(sparsegnn.ops.spmm)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
