"""Operators and matrices under `torch.compile`. The oracle is the eager result."""

import pytest
import torch
from programs import (
    PROGRAMS,
    close,
    each_program,
    inputs,
    normalized,
    on_tensors,
    same_with_gradients,
)

import sparsegnn.sparse as sp
from sparsegnn import Pattern, ops


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@each_program
def test_compile_serves_every_graph(program):
    function = on_tensors(program)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for count, size in enumerate([(7, 20), (9, 31), (12, 17)]):
        args = inputs(*size)
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            same_with_gradients(compiled(*args), function(*args), args[1:])


def test_inductor_with_a_matrix_as_input_and_output():
    def function(A, x):
        y = ops.dot_attention(A.pattern, x, x, normalized(A) @ x)
        return sp.sddmm(A, y, x.T)

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for count, size in enumerate([(7, 20), (9, 31), (9, 31)]):
        indices, val, x = inputs(*size, torch.float32)
        A = sp.spmatrix(indices, val, (len(x), len(x)))
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            for _ in range(2):  # the second call would show a write into a cached tensor
                same_with_gradients(compiled(A, x) @ x, function(A, x) @ x, (val, x))


def test_a_matrix_made_in_a_compiled_function_serves_outside_it():
    indices, val, x = inputs()
    make = on_tensors(lambda A, _: normalized(A).T)
    A, expected = (
        torch.compile(make, fullgraph=True, backend="aot_eager")(indices, val, x),
        make(indices, val, x),
    )
    same_with_gradients(A @ A @ x, expected @ expected @ x, (val, x))


def test_what_cannot_be_traced_falls_back():
    def function(tensor, x):
        A = sp.spmatrix(sp.from_torch_sparse(tensor).indices())
        return (
            sp.spmm(tensor, x) * A.has_duplicate()
            + A.sample(0, 9).sum()
            + sp.from_scipy(sp.to_scipy(A)).sum()
        )

    indices, val, x = inputs()
    tensor = sp.to_torch_sparse_coo(sp.spmatrix(indices, val.detach(), (7, 7)))
    same_with_gradients(torch.compile(function, backend="aot_eager")(tensor, x), function(tensor, x), (x,))


@pytest.mark.parametrize("name", ["spmm", "broadcast", "gcn"])
def test_compiled_program_checks_indices_on_every_call(name):
    function, (indices, val, x) = on_tensors(PROGRAMS[name]), inputs()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    compiled(indices, val, x)
    indices.numpy()[0, 3] = 6
    close(compiled(indices, val, x), function(indices, val, x))
    indices.numpy()[0, 3] = -1
    with pytest.raises(IndexError, match="-1"):
        compiled(indices, val, x)


def test_compiled_dropout_has_one_mask_for_forward_and_backward():
    indices, _, x = inputs()
    pattern, v = Pattern(*indices, (7, 7)), torch.eye(7, dtype=x.dtype, requires_grad=True)
    compiled = torch.compile(
        lambda v: ops.dot_attention(pattern, x, x, v, dropout=0.5), fullgraph=True, backend="aot_eager"
    )
    weights = compiled(v)
    close(torch.autograd.grad(weights, v, torch.eye(7).double())[0], weights.T)
    assert not torch.equal(weights, compiled(v))


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd])
def test_compile_around_a_transform(transform):
    indices, val, x = inputs()
    A = sp.spmatrix(indices, val.detach(), (7, 7))
    compiled = torch.compile(transform(lambda x: A @ x), fullgraph=True, backend="aot_eager")
    close(compiled(x[:, 0].detach()), A.to_dense())
