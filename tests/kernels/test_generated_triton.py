"""Generated Triton kernels, against autograd and the plain-torch evaluator."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from random_programs import (
    SCALARS,
    Builder,
    Case,
    by_autograd,
    check,
    random_case,
    random_sides,
    results_and_gradients,
)

from sparsegnn import Pattern
from sparsegnn.formula import EDGE, SHARED, Output, Program, derivative
from sparsegnn.formula import expression as e
from sparsegnn.kernels import reference

pytest.importorskip("triton")

from sparsegnn.kernels.cuda import BACKEND
from sparsegnn.kernels.cuda.generated import run
from sparsegnn.kernels.cuda.work import work_of

# Triton's interpreter computes with NumPy, which warns about the garbage in lanes of padding.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
FLOAT32 = {"rtol": 1e-4, "atol": 1e-4}


def relu_sum(b, width=64, kind="sum"):
    return [Output(e.apply("relu", b.input((width,), 1) + b.input((width,), EDGE)), 0, kind)]


def narrow_map(b, inner=8, width=64, kind="sum"):
    mapped = e.linear(b.input((inner,), EDGE), b.input((inner, width), SHARED)) + b.input((width,), SHARED)
    return [Output(e.apply("relu", b.input((width,), 1) + mapped), 0, kind)]


def gate(b):
    return [Output(e.apply("sigmoid", b.input((64,), 0) + b.input((64,), 1)) * b.input((64,), 1), 0)]


def attention(b):
    edge = b.input((8, 8), EDGE)
    score = e.over_features("sum", b.input((8, 8), 0) * (b.input((8, 8), 1) + edge), [1]) * e.scalar(2)
    weight = e.apply("exp", score * 0.05 - b.input((8, 1), 0))
    message = weight * b.keep((8, 1)) * (b.input((8, 8), 1) + edge)
    return [Output(e.reshape(message, (64,)), 0), Output(weight, 0)]


def weighted(b, width):
    return [Output(b.input((), EDGE) * e.apply("relu", b.input((width,), 1)), 0)]


TYPICAL = {
    "relu_sum": relu_sum,
    "narrow_map": narrow_map,
    "gate": gate,
    "max": lambda b: relu_sum(b, kind="max"),
    "max_of_map": lambda b: narrow_map(b, 3, 20, "max"),
    "attention": attention,
    "look_up": lambda b: [Output(b.input((64,), 1) * b.input((64,), 2), 0)],
}


def case_of(formula, sides, dtype=torch.float64):
    builder = Builder(0, sides, dtype)
    return Case(sides, Program(formula(builder)), builder.operands)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def device(backend):
    return backend.device


@pytest.fixture
def sides(device):
    return random_sides(7, 9, 40, device)


@pytest.fixture
def launches(monkeypatch):
    """The generated kernels that were launched."""
    launched, original = [], run._run
    monkeypatch.setattr(
        run, "_run", lambda kernel, *args: (launched.append(kernel.launch), original(kernel, *args))
    )
    return launched


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
class TestKernels:
    @pytest.mark.parametrize(
        ("dtype", "seeds", "tolerance"),
        [(torch.float64, range(16), {}), (torch.float32, range(30, 40), FLOAT32)],
    )
    def test_random_programs(self, sides, launches, dtype, seeds, tolerance):
        generated = 0
        for seed in seeds:
            case, before = random_case(seed, sides, dtype), len(launches)
            check(case, BACKEND, dtype, **tolerance)
            assert (len(launches) > before) == BACKEND.generates(case.program)
            generated += len(launches) > before
        assert generated >= 0.8 * len(seeds)

    @pytest.mark.parametrize("name", TYPICAL)
    def test_typical_formulas_take_a_pass_for_each_side(self, sides, launches, name):
        check(case_of(TYPICAL[name], sides), BACKEND)
        assert len(launches) == (2 if name in ("relu_sum", "narrow_map") else 3)  # a maximum counts its ties

    def test_second_derivatives(self, sides):
        for formula in narrow_map, attention:
            case = case_of(formula, sides)
            outs = by_autograd(case, case.operands)
            needs = tuple(x.is_floating_point() for x in case.operands)
            backward, _ = derivative.gradients(case.program, needs, (True,) * len(outs))
            check(Case(sides, backward, [*case.operands, *outs, *map(torch.randn_like, outs)]), BACKEND)

    @pytest.mark.parametrize("kind", ["sum", "max", "min"])
    def test_hubs(self, device, launches, kind):
        sides = random_sides(4, 3, 200, device, table=3)
        assert all((work_of(side).segments[:, 3] >= 0).any() for side in sides)

        def formula(b):
            value = b.input((5,), 0) * b.input((5,), 1) + b.input((5,), 2) * b.input((5,), EDGE)
            return [Output(value * b.input((), SHARED), side, kind) for side in range(3)]

        check(case_of(formula, sides), BACKEND)
        assert launches

    def test_totals_have_few_partial_sums(self, device, monkeypatch):
        monkeypatch.setattr(run, "_PROGRAMS_WITH_TOTALS", 2)
        check(case_of(narrow_map, random_sides(30, 37, 60, device)), BACKEND)

    def test_wide_rows_are_tiled(self, device, launches):
        def formula(b):
            wide = e.apply("relu", b.input((3, 300), 1) + b.input((3, 300), EDGE)) * b.input((3, 300), SHARED)
            return [Output(wide, 0), Output(b.input((300,), 1), 0, "max"), Output(b.input((), 0), EDGE)]

        check(case_of(formula, random_sides(3, 3, 5, device)), BACKEND)
        assert launches

    def test_views_that_cross_dimensions(self, sides, launches):
        def formula(b):
            joined = e.cat([b.input((5, 2), 0), e.apply("exp", b.input((5, 1), EDGE)), b.input((5, 3), 1)], 1)
            crossed = e.transpose(e.reshape(joined, (3, 10)))
            part = e.narrow(e.reshape(crossed, (2, 15)), 1, 4, 7)
            return [Output(part * e.over_features("sum", part, [0, 1]), 0)]

        check(case_of(formula, sides), BACKEND)
        assert launches

    def test_the_winners_of_a_narrow_map_are_found_again(self, sides, launches):
        case = case_of(TYPICAL["max_of_map"], sides, torch.float32)
        check(case, BACKEND, torch.float32, **FLOAT32)
        assert launches

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
    def test_half_operands(self, sides, launches, dtype):
        check(case_of(narrow_map, sides, dtype), BACKEND, torch.float32, **FLOAT32)
        assert launches

    def test_strided_operands_and_no_copy_of_those_per_edge(self, sides, monkeypatch):
        case = case_of(lambda b: [Output(b.input((3, 5), EDGE) * b.input((3, 5), 1), 0)], sides)
        per_edge, x = case.operands
        copied, operand = [], run.operand
        monkeypatch.setattr(run, "operand", lambda x: (copied.append(x.shape), operand(x))[1])
        padded = torch.nn.functional.pad(per_edge, (1, 2), value=math.nan)
        for view in padded[..., 1:6], per_edge.mT.contiguous().mT, per_edge[:1, :, :1].expand(per_edge.shape):
            operands = [view, x.mT.contiguous().mT]
            actual = case.evaluate(BACKEND, case.program, torch.float64, operands)
            torch.testing.assert_close(list(actual), by_autograd(case, operands))
        assert x.shape in copied and per_edge.shape not in copied

    @pytest.mark.parametrize("shape", [(3, 4), (0, 4), (0, 0)])
    def test_no_edges(self, device, shape):
        none = torch.zeros(0, dtype=torch.long, device=device)
        entries = Pattern(none, none, shape).structure

        def formula(b):
            x = b.input((3,), 1) + b.input((3,), EDGE)
            return [Output(x, 0, "max"), Output(x, 1), Output(x, EDGE), Output(x, SHARED)]

        case = case_of(formula, (entries, entries.T))
        outs = case.evaluate(BACKEND, case.program, torch.float64, case.operands)
        assert [out.shape for out in outs] == [(shape[0], 3), (shape[1], 3), (0, 3), (3,)]
        assert not any(out.any() for out in outs)

    def test_no_features(self, sides):
        def formula(b):
            x = b.input((2, 0), 1)
            return [Output(x, 0), Output(e.over_features("sum", x, [1]) + b.input((2, 1), 0), 0)]

        check(case_of(formula, sides), BACKEND)
        check(case_of(lambda b: relu_sum(b, width=0), sides), BACKEND)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    def test_extreme_values(self, device, launches, dtype):
        info = torch.finfo(dtype)
        sizes = [
            0.0,
            info.tiny / 4,
            info.tiny,
            1e-9,
            0.5,
            2.5,
            80.0,
            100.0,
            800.0,
            1e9,
            1e30,
            info.max,
            math.inf,
        ]
        numbers = torch.tensor([*sizes, *(-size for size in sizes), math.nan], dtype=dtype, device=device)
        x, y = e.operand(0, EDGE, numbers.shape), e.operand(1, EDGE, numbers.shape)
        values = [e.apply(op, x) for op in ("exp", "log", "erf", "sin", "cos", "sqrt", "floor")]
        values += [x / y, 1 / -x, e.apply("ne", x, y), x + math.inf, x * math.nan]
        program = Program([Output(value, EDGE) for value in values])
        operands = numbers.expand(len(numbers), -1), numbers[:, None].expand(-1, len(numbers))
        case = Case(random_sides(3, 3, len(numbers), device), program, operands)
        actual, expected = (case.evaluate(b, program, dtype, operands) for b in (BACKEND, reference.BACKEND))
        torch.testing.assert_close(actual, expected, rtol=8 * info.eps, atol=info.tiny, equal_nan=True)
        assert launches

    def test_constants_and_scalars_keep_float64(self, sides):
        case = case_of(lambda b: [Output(b.input((), EDGE) * n, EDGE) for n in (0.1, e.scalar(1))], sides)
        actual = case.evaluate(BACKEND, case.program, torch.float64, case.operands)
        assert_same(actual, (case.operands[0] * 0.1, case.operands[1] * SCALARS[1]))

    def test_nan_reaches_only_its_own_results(self, device):
        def formula(b):
            x = e.apply("log", b.input((3,), EDGE))  # infinite in the padding
            x = x + e.over_features("sum", x, [0]) + e.over_features("largest", -x, [0])
            y = b.input((3,), EDGE)
            return [Output(x, 0), Output(x, SHARED), Output(y, 0, "max"), Output(y, 0, "min")]

        case = case_of(formula, random_sides(5, 3, 120, device))
        positive, y = case.operands[0].abs(), case.operands[1]
        y[:3, 0], y[:, 1] = math.nan, -math.inf
        actual, expected = (
            case.evaluate(b, case.program, torch.float64, [positive, y]) for b in (BACKEND, reference.BACKEND)
        )
        torch.testing.assert_close(actual, expected, equal_nan=True)
        assert actual[0].isfinite().all() and actual[2].isnan().any() and not actual[2][-1].any()

    def test_graph_sizes_and_scalars_share_a_kernel(self, device, launches):
        for edges, scalars in (10, SCALARS), (70, (0.9, 1.0, 16.0)):
            case = case_of(attention, random_sides(edges // 5, 4, edges, device))
            actual, expected = (
                b.evaluate(case.sides[0], (), case.program, torch.float64, scalars, *case.operands)
                for b in (BACKEND, reference.BACKEND)
            )
            torch.testing.assert_close(actual, expected)
        assert launches[0] is launches[1]

    @needs_gpu
    @pytest.mark.parametrize("name", TYPICAL)
    def test_a_large_step_is_right_and_repeats_in_a_cuda_graph(self, device, name):
        sides = random_sides(20_000, 20_000, 300_000, device)
        check(case_of(TYPICAL[name], sides), BACKEND)
        case = case_of(TYPICAL[name], sides, torch.float32)
        grads = [torch.randn_like(x).float() for x in by_autograd(case, case.operands)]
        expected, graph = results_and_gradients(case, BACKEND, torch.float32, grads), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            actual = results_and_gradients(case, BACKEND, torch.float32, grads)
        graph.replay()
        assert_same(actual, expected)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda b: relu_sum(b, 100_000, "max"), True),
        (lambda b: narrow_map(b, 16, 256), True),
        (lambda b: narrow_map(b, 16, 256, "max"), True),
        (lambda b: weighted(b, 4096), True),
        (lambda b: weighted(b, 4097), False),  # its derivative sums over the features
        (lambda b: narrow_map(b, 128, 128), False),
        (lambda b: narrow_map(b, 40, 8, "max"), False),
        (lambda b: [Output(e.apply("detach", narrow_map(b, 40, 8)[0].value), 0, "max")], True),
    ],
)
def test_which_programs_are_generated(formula, expected):
    program = case_of(formula, random_sides(2, 2, 2, "cpu")).program
    backward, _ = derivative.gradients(program, (True,) * len(program.slots), (True,))
    assert BACKEND.generates(program) is expected and BACKEND.generates(backward) is expected


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests compile them for this GPU")
def test_typical_kernels_compile_under_the_same_names_in_every_process():
    names = []
    for capability in "80", "90":
        environment = {
            "TRITON_INTERPRET": "0",
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PYTHONHASHSEED": capability,
        }
        command = [sys.executable, Path(__file__).with_name("compile_triton.py"), capability, "generated"]
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        assert done.returncode == 0 and "triton/" not in done.stderr, done.stderr  # nor any warning from it
        names.append([name for name in done.stdout.split() if name.startswith("generated_")])
    assert names[0] == names[1] and len(set(names[0])) >= 2 * len(TYPICAL)
