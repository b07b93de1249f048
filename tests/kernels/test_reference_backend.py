"""The plain-torch kernels as the fallback: which devices get them, and that they work in chunks."""

import pytest
import torch
from oracles import OPERATORS, random_pattern

import sparsegnn
from sparsegnn.kernels import reference, selection


@pytest.mark.parametrize(
    ("device", "has_triton", "name"),
    [("cuda", False, "reference"), ("mps", True, "reference"), ("cpu", False, "cpu")],
)
def test_default_backend(monkeypatch, device, has_triton, name):
    monkeypatch.setattr(selection, "find_spec", lambda _: has_triton or None)
    assert selection.backend_named.__wrapped__("", torch.device(device)).name == name


@pytest.mark.parametrize("name", OPERATORS)
def test_chunks_bound_the_memory_and_keep_the_numbers(monkeypatch, name):
    nodes, nnz, heads, width = 20, 3000, 2, 64
    monkeypatch.setattr(reference.BACKEND, "chunk", 300 * heads * width)
    pattern = random_pattern(nodes, nodes, nnz)
    x, w = (torch.randn(shape, dtype=torch.float64) for shape in ((nodes, heads, width), (nnz, heads)))

    def step():
        leaves = [x.requires_grad_(), w.requires_grad_()]
        out = OPERATORS[name](pattern, *leaves)
        return out, *torch.autograd.grad(out, leaves, out.detach().cos())

    with sparsegnn.use_backend("reference"), torch.profiler.profile(profile_memory=True) as profile:
        chunked = step()
    torch.testing.assert_close(chunked, step())
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest <= nnz * heads * width * 8 // 10  # a chunk is a tenth of the entries
