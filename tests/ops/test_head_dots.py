"""GAT's scores of the nodes, against plain torch."""

import pytest
import torch
from oracles import random_pattern

from sparsegnn.ops import scores


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(scores, "_LEAST_FOR_KERNEL", 1)


def operands(backend, shape, count, dtype=torch.float64):
    wide = torch.promote_types(dtype, torch.float32)
    x = torch.randn(shape, dtype=dtype, device=backend.device, requires_grad=True)
    vectors = [
        torch.randn(1, *shape[1:], dtype=wide, device=x.device, requires_grad=True) for _ in range(count)
    ]
    return random_pattern(3, 3, 3, backend.device).structure, [x, *vectors]


@pytest.mark.parametrize(
    ("shape", "count", "dtype"),
    [((900, 3, 5), 2, torch.float64), ((9, 3, 130), 1, torch.float64), ((9, 8, 8), 2, torch.float16)],
)
def test_values_and_gradients(backend, shape, count, dtype):
    graph, given = operands(backend, shape, count, dtype)
    ours = scores.head_dots(graph, *given)
    theirs = [torch.einsum("nhf,hf->nh", given[0].to(vector.dtype), vector[0]) for vector in given[1:]]
    torch.testing.assert_close(ours, theirs)
    grads = [torch.randn_like(dots) for dots in theirs]
    expected = torch.autograd.grad(theirs, given, grads)
    rounding = (
        {"atol": 4e-3, "rtol": 2e-3} if dtype is torch.float16 else {}
    )  # torch rounds each vector's share
    torch.testing.assert_close(torch.autograd.grad(ours, given, grads), expected, **rounding)
    assert backend.calls["head_dots"] == backend.calls["head_dots_backward"] == 1


def test_one_unused_result_and_second_derivatives(native):
    graph, given = operands(native, (4, 3, 5), 2)
    assert torch.autograd.gradcheck(lambda *given: scores.head_dots(graph, *given)[1], given)
    assert torch.autograd.gradgradcheck(lambda *given: scores.head_dots(graph, *given), given)


def test_a_head_s_nan_stays_in_it(backend):
    graph, (x, *vectors) = operands(backend, (4, 3, 5), 2)
    x.data[1, 2, 0] = torch.nan
    for dots in scores.head_dots(graph, x, *vectors):
        assert dots.isnan().nonzero().tolist() == [[1, 2]]
