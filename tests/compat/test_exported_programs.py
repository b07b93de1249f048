"""Operators and matrices under `torch.export`. The oracle is the eager result."""

import io
from pathlib import Path

import pytest
import torch
from programs import (
    PROGRAMS,
    Module,
    close,
    each_program,
    inputs,
    on_tensors,
    same_with_gradients,
)
from torch.utils._python_dispatch import TorchDispatchMode

import sparsegnn.sparse as sp


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@each_program
def test_export_serves_every_graph(program):
    function, auto = on_tensors(program), torch.export.Dim.AUTO
    exported = torch.export.export(
        Module(function), inputs(), dynamic_shapes=(({1: auto}, {0: auto}, {0: auto}),)
    )
    args = inputs(9, 31)
    same_with_gradients(exported.module()(*args), function(*args), args[1:])


@pytest.mark.parametrize("strict", [False, True])
def test_export_takes_and_returns_matrices(strict):
    def function(A, x):
        return sp.sddmm(A, A @ x, x.T)

    A, B = (
        sp.spmatrix(indices.flip(flip), val.detach(), (7, 7))
        for flip, (indices, val, _) in enumerate([inputs(), inputs()])
    )
    x, file = torch.randn(7, 4).double(), io.BytesIO()
    torch.export.save(torch.export.export(Module(function), (A, x), strict=strict), file)
    close(torch.export.load(file).module()(B, x).to_dense(), function(B, x).to_dense())


class LibraryCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "sparsegnn":
            self.calls.setdefault(op, args)
        return op(*args, **(kwargs or {}))


def test_opcheck_passes_for_every_library_operator():
    with LibraryCalls() as seen:
        for program in PROGRAMS.values():
            on_tensors(program)(*inputs()).sum().backward()
    assert len(seen.calls) >= 15
    for op, args in seen.calls.items():
        has_derivative = not op.name().endswith("_backward") and "gated" not in op.name()
        fresh = [
            arg.detach()
            .clone()
            .requires_grad_(has_derivative and arg.is_floating_point() and arg.requires_grad)
            if isinstance(arg, torch.Tensor)
            else arg
            for arg in args
        ]
        torch.library.opcheck(op, fresh)


def test_operators_keep_the_schemas_that_saved_programs_name():
    released = (Path(__file__).parents[1] / "fixtures/release-0.1.0/operators.txt").read_text().splitlines()
    assert len(released) >= 15
    for schema in released:
        name = schema.removeprefix("sparsegnn::").partition("(")[0]
        assert str(getattr(torch.ops.sparsegnn, name).default._schema) == schema


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_of_the_algebra_holds_only_torch_s_operators():
    function = on_tensors(
        lambda A, x: ((A + A.T) / (A.T + A)).index_select(0, torch.tensor([2, 0])) @ x + A.coalesce().sum()
    )
    traced = torch.jit.trace(function, inputs())
    assert "sparsegnn::" not in str(traced.inlined_graph)
    args = inputs(7, 31)
    close(traced(*args), function(*args))
