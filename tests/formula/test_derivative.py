"""Symbolic derivatives and lowering, against autograd, on the plain-torch backend."""

import pytest
import torch
from random_programs import by_autograd, check, random_case, random_sides

from sparsegnn.formula.elementwise import DERIVATIVES, PRIMITIVES
from sparsegnn.kernels import interpreter, reference


@pytest.mark.parametrize("backend", [reference.BACKEND, reference.DIFFERENTIABLE], ids=lambda b: b.name)
def test_gradients_of_random_programs(backend, monkeypatch):
    monkeypatch.setattr(interpreter, "_BLOCK_NUMBERS", {"cpu": 1})
    monkeypatch.setattr(interpreter, "_FEWEST_EDGES", 16)
    sides = random_sides(7, 9, 40, "cpu")
    for seed in range(300):
        check(random_case(seed, sides), backend)


def test_lowering_keeps_the_values():
    sides = random_sides(7, 9, 40, "cpu")
    for seed in range(300):
        case = random_case(seed, sides)
        lowered = case.program.lowered(double=True)
        assert not {node.op for node in lowered.nodes} & ({*DERIVATIVES, "linear", "matmul"} - PRIMITIVES)
        actual = by_autograd(case._replace(program=lowered), case.operands)
        torch.testing.assert_close(actual, by_autograd(case, case.operands), rtol=1e-12, atol=1e-12)
