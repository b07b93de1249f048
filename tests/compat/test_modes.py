"""Operators and matrices under inference mode, autocast, checkpoints and copies. The oracle is the eager result."""

import copy
import io
import pickle

import pytest
import torch
from programs import (
    close,
    each_program,
    inputs,
    on_tensors,
    same_with_gradients,
)
from torch.utils.checkpoint import checkpoint

import sparsegnn.sparse as sp


@each_program
def test_training_after_inference_mode(program):
    function, (indices, val, x) = on_tensors(program), inputs()
    with torch.inference_mode():
        for _ in range(2):
            out = function(indices, val, x)
        close(function(indices.clone(), val, x), out)
    close(function(indices, val, x), out)
    same_with_gradients(function(indices, val, x), function(indices.clone(), val, x), (val, x))


@each_program
def test_autocast(program):
    function, (indices, val, x) = on_tensors(program), inputs(dtype=torch.float32)
    x = x.detach().bfloat16().float().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        out = function(indices, val, x @ torch.eye(4))
    expected = function(indices, val, x)
    grad = torch.randn_like(expected)
    ours, exact = ((y, *torch.autograd.grad(y, (val, x), grad.to(y.dtype))) for y in (out, expected))
    for got, want in zip(ours, exact, strict=True):
        close(got.float(), want, rtol=0, atol=0.03 * want.abs().max().item())


@each_program
def test_checkpoint(program):
    function, args = on_tensors(program), inputs()
    same_with_gradients(checkpoint(function, *args, use_reentrant=False), function(*args), args[1:])


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded]
)
def test_copies(duplicate):
    indices, val, x = inputs()
    A = sp.spmatrix(indices, val, (7, 7))
    B = duplicate(A)
    close(B @ x, A @ x)
    assert B.val.requires_grad and B.val.data_ptr() != val.data_ptr()
    assert torch.equal(duplicate(A.pattern.T).row, A.col) and duplicate(sp.identity((2, 2))).is_diag()
