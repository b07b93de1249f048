"""The CPU's code generator, against autograd and the plain-torch evaluator."""

import math
import os
import platform
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numba
import pytest
import random_programs
import torch
from random_programs import SCALARS, Builder, Case, check, random_case, random_sides, results_and_gradients

from sparsegnn.formula import EDGE, SHARED, Output, Program, derivative
from sparsegnn.formula import expression as e
from sparsegnn.kernels import backend as interface
from sparsegnn.kernels.cpu import BACKEND
from sparsegnn.kernels.cpu.generated import launch
from sparsegnn.kernels.cpu.runtime import compiler
from sparsegnn.kernels.cpu.templates.rows import plan
from sparsegnn.kernels.interpreter import evaluate_in_blocks

FLOATS = [torch.float32, torch.float64]
SINGLE = {"rtol": 1e-4, "atol": 1e-4}  # float32 sums of up to a few thousand terms, against float64
WIDE_SHAPES = [(300,), (20, 33), (130, 3), (5, 7, 9), (2, 290), (150, 1), (3, 50, 2)]


@pytest.fixture(autouse=True)
def _only_kernels(monkeypatch):
    """A test fails if the CPU backend falls back on torch."""
    monkeypatch.setattr(interface, "evaluate_in_blocks", lambda *_, **__: pytest.fail("no kernel ran"))


@pytest.fixture(scope="module")
def sides():
    torch.manual_seed(0)
    return random_sides(9, 11, 60, "cpu")


@pytest.fixture(scope="module")
def hub_sides():
    torch.manual_seed(0)
    sides = random_sides(6, 7, 70_000, "cpu")
    assert all(plan(side).hubs is not None for side in sides)
    return sides


def case_of(sides, outputs, dtype=torch.float64):
    """The case whose outputs are `outputs(builder)`."""
    builder = Builder(0, sides, dtype)
    return Case(sides, Program([Output(*output) for output in outputs(builder)]), builder.operands)


def run(case, dtype=torch.float32):
    return case.evaluate(BACKEND, case.program, dtype, case.operands)


def in_torch(case, dtype=torch.float32):
    return evaluate_in_blocks(case.sides, case.program, dtype, SCALARS, case.operands, whole=False)


def every_side(builder, shape=(2, 5)):
    """Each side is read and written, and each kind of reduction occurs."""
    x = builder.input(shape, 0) * builder.input(shape, 1) + builder.input(shape, 2)
    x = (x + builder.input(shape, EDGE)) * builder.input(shape, SHARED)
    kept = x * builder.keep(shape)
    return [(kept, 0), (x, 0, "max"), (x, 1, "min"), (x, 2), (x, 2, "max"), (kept, EDGE), (x, SHARED)]


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_in_float64(sides, seed):
    check(random_case(seed, sides), BACKEND)


@pytest.mark.parametrize("seed", range(40, 70))
def test_random_programs_in_float32(sides, seed):
    check(random_case(seed, sides, torch.float32), BACKEND, torch.float32, **SINGLE)


@pytest.mark.parametrize("seed", range(25))
def test_random_programs_that_need_loops(sides, seed, monkeypatch):
    monkeypatch.setattr(random_programs, "SHAPES", WIDE_SHAPES)
    monkeypatch.setattr(BACKEND, "generates", lambda program: True)
    check(random_case(seed, sides), BACKEND)


@pytest.mark.parametrize(("inner", "width"), [(2, 64), (16, 256), (64, 1), (40, 3), (64, 64), (5, 100)])
@pytest.mark.parametrize("transposed", [False, True])
def test_linear_maps(sides, inner, width, transposed):
    def outputs(b):
        weight = (
            e.transpose(b.input((width, inner), SHARED)) if transposed else b.input((inner, width), SHARED)
        )
        return [(e.apply("tanh", e.linear(b.input((inner,), EDGE), weight) * 0.1 + b.input((width,), 1)), 0)]

    check(case_of(sides, outputs, torch.float32), BACKEND, torch.float32, **SINGLE)


@pytest.mark.parametrize("shape", [(7,), (8, 8), (3, 40), (32, 64)])
def test_the_derivative_finds_the_winners_of_a_long_formula(sides, shape):
    def outputs(b):
        x = b.input(shape, 0) * b.input(shape, 1) + e.linear(
            b.input((3,), EDGE), b.input((3, shape[-1]), SHARED)
        )
        x = (
            e.apply("sigmoid", e.over_features("sum", x * b.input(shape, 2), [len(shape) - 1]) * 0.1) * x
            + x * x
        )
        return [(x, 0, "max"), (x, 1, "min")]

    case = case_of(sides, outputs, torch.float32)
    counting = derivative.ties(case.program, len(case.operands), (0, 1))
    ties = case.evaluate(BACKEND, counting, torch.float32, [*case.operands, *run(case)])
    for side, count in zip(sides, ties, strict=False):
        assert torch.equal(count.flatten(1).amin(1) >= 1, side.csr.indptr.diff() > 0)


def test_hubs(hub_sides):
    check(case_of(hub_sides, every_side), BACKEND)


def test_thread_count_changes_no_bit(hub_sides):
    case = case_of(hub_sides, every_side, torch.float32)
    grads = [torch.randn_like(out) for out in run(case)]
    before, found = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            outs, gradients = results_and_gradients(case, BACKEND, torch.float32, grads)
            found.append([*outs, *gradients])
    finally:
        torch.set_num_threads(before)
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], rtol=0, atol=0)


def test_a_long_total_keeps_its_precision():
    sides = random_sides(3, 3, 1_000_000, "cpu")
    case = case_of(sides, lambda b: [(x := b.input((), 0), SHARED), (x, 0)], torch.float32)
    case.operands[0].fill_(0.1)
    assert run(case)[0].item() == pytest.approx(100_000, rel=5e-6)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("given", [torch.float16, torch.bfloat16, *FLOATS])
def test_operands_of_any_float_type(sides, given, dtype):
    case = case_of(sides, every_side, given)
    torch.testing.assert_close(run(case, dtype), in_torch(case, dtype))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: torch.stack([x, x], 1)[:, 1],
        lambda x: torch.stack([x, x], -1)[..., 1],
        lambda x: x[:1].expand(x.shape),
        lambda x: x[..., :1].expand(x.shape),
        lambda x: x.mT.contiguous().mT,
        lambda x: x.flatten()[3].expand(x.shape),
        lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
        torch._neg_view,
    ],
)
def test_strided_operands(sides, view):
    case = case_of(sides, every_side, torch.float32)
    case = case._replace(operands=[view(x) if x.dim() else x for x in case.operands])
    torch.testing.assert_close(run(case), in_torch(case))


def test_nothing_is_allocated_for_each_edge(sides):
    case = case_of(sides, lambda b: [(b.input((64,), EDGE) * b.input((64,), EDGE) * b.input((64,), 1), 0)])
    case.operands[:2] = torch.randn(60, 128)[:, ::2], torch.ones(()).expand(60, 64)
    run(case)
    with torch.profiler.profile(profile_memory=True) as profile:
        (out,) = run(case)
    assert max(event.cpu_memory_usage for event in profile.events()) == out.nbytes


@pytest.mark.parametrize(("rows", "shape"), [(5, (2, 5)), (0, (2, 5)), (5, (2, 0))])
def test_no_edges_rows_or_features(sides, rows, shape):
    case = case_of(
        random_sides(rows, rows, 0, "cpu") if all(shape) else sides, lambda b: every_side(b, shape)
    )
    assert [out.shape for out in run(case)] == [(n, *shape) for n in _row_counts(case)] + [shape]
    assert not any(out.any() for out in run(case))


def _row_counts(case):
    rows, cols, table = (side.shape[0] for side in case.sides)
    return [rows, rows, cols, table, table, case.sides[0].nnz]


def test_a_sum_over_no_features_is_zero(sides):
    case = case_of(sides, lambda b: [(e.over_features("sum", b.input((3, 0), 1), [1]) + 1, EDGE)])
    assert torch.equal(run(case)[0], torch.ones(60, 3, 1))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_reductions_pass_on_what_is_not_finite(hub_sides, value):
    def outputs(b):
        x = b.input((19,), EDGE)
        return [(x, 0, "max"), (x, 0, "min"), (x, 2, "max"), (e.over_features("largest", x, [0]), EDGE)]

    case = case_of(hub_sides, outputs, torch.float32)
    case.operands[0][[0, 30_000, 69_999], [0, 9, 18]] = value
    case.operands[0][:, 5] = value
    case.operands[0][100:200, 5] = 1
    torch.testing.assert_close(run(case), in_torch(case), rtol=0, atol=0, equal_nan=True)


def test_many_operands_and_a_deep_formula(sides):
    def outputs(b):
        x = b.input((3,), 1)
        terms = [b.input((3,)) for _ in range(40)]
        for step in range(600):
            x = x * 0.5 + terms[step % 40]
        return [(x, 0)]

    case = case_of(sides, outputs)
    torch.testing.assert_close(run(case, torch.float64), in_torch(case, torch.float64))


def _of_each(name, x):
    """A function of each number of x, which has a multiple of 16."""
    x = x.view(-1, 16)
    program = Program([Output(e.apply(name, e.operand(0, EDGE, (16,))), EDGE)])
    return BACKEND.evaluate(random_sides(2, 2, len(x), "cpu")[0], (), program, x.dtype, (), x)[0].flatten()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "name", ["exp", "log", "erf", "sin", "cos", "sqrt", "floor", "sigmoid", "tanh", "expm1", "log1p"]
)
def test_functions_on_the_whole_real_line(name, dtype):
    info = torch.finfo(dtype)
    smallest = info.tiny * info.eps
    special = [0, smallest, info.tiny, 1, 500, info.max, math.inf, math.nan]
    limits = torch.tensor([info.max, info.tiny, smallest], dtype=torch.float64).log().abs()
    parts = [
        torch.tensor(special, dtype=torch.float64),
        torch.linspace(math.log(smallest), math.log(info.max), 8000, dtype=torch.float64).exp(),
        torch.linspace(0, 8, 16000, dtype=torch.float64),
        torch.linspace(0, 800, 8000, dtype=torch.float64),
        torch.cat([torch.arange(4000), torch.randint(1 << 20, (4000,))]).double() * (math.pi / 2),
        (limits[:, None] + torch.linspace(-1, 1, 800)).flatten(),
    ]
    x = torch.cat([*parts, *(-part for part in parts)]).to(dtype)
    ulps = 4 if name in ("exp", "log", "erf", "sin", "cos", "sqrt", "floor") else 8
    # Below the normal range, sigmoid is the inverse of an overflow.
    least = info.tiny if name == "sigmoid" else smallest
    expected = getattr(torch, name)(x.double()).to(dtype)
    torch.testing.assert_close(_of_each(name, x), expected, rtol=ulps * info.eps, atol=least, equal_nan=True)


def test_a_constant_may_overflow_float32(sides):
    case = case_of(sides, lambda b: [(e.apply("minimum", b.input((3,), EDGE), 1e300), EDGE)], torch.float32)
    assert torch.equal(run(case)[0], case.operands[0])


def test_kernels_are_compiled_once_and_then_loaded(sides, tmp_path, monkeypatch):
    case = case_of(sides, lambda b: [(b.input((3,), EDGE) * e.scalar(0) + 0.125, EDGE)], torch.float32)
    run(case)  # whatever a first launch builds goes to the usual place
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "counts", Counter())
    for counts in ({"compiled": 1}, {"compiled": 1, "loaded": 1}):
        launch._launchers.cache_clear()  # as in a new process
        monkeypatch.setattr(compiler, "_addresses", {})
        for factor in (2.0, -0.5):
            (out,) = BACKEND.evaluate(sides[0], (), case.program, torch.float32, [factor], *case.operands)
            assert torch.equal(out, case.operands[0] * factor + 0.125)
        assert compiler.counts == counts


def test_large_products_and_their_derivatives_are_left_to_torch(sides, monkeypatch):
    case = case_of(sides, lambda b: [(e.linear(b.input((256,), EDGE), b.input((256, 256), SHARED)), 0)])
    assert not BACKEND.generates(case.program)
    assert not BACKEND.generates(derivative.gradients(case.program, (False, True), (True,))[0])
    monkeypatch.undo()
    monkeypatch.setattr(compiler, "build_ir", lambda *_: pytest.fail("a kernel was built"))
    check(case, BACKEND)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="names x86 CPUs")
@pytest.mark.parametrize("features", ["+avx,+avx2,+fma", "+sse2"])
def test_narrower_registers(features):
    """SSE2 has the 16-byte registers of Arm, and no fused multiply-add."""
    tests = "whole_real_line or winners or any_float_type or (random and 7)"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", __file__, "-k", tests],
        env={**os.environ, "NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
