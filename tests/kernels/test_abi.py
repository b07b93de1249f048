"""Kernel arguments are named and typed."""

import pytest
import torch

from sparsegnn.kernels.cpu.runtime.abi import Floats, Int64s, counters
from sparsegnn.kernels.cpu.runtime.kernel import Kernel, kernel_factory
from sparsegnn.kernels.cpu.runtime.threads import Grid


@kernel_factory
def affine():
    def kernel(
        block, first, last, out: Floats, scale: float, x: Floats, step: int, shift: float | None,
        calls: Int64s | None,
    ):  # fmt: skip
        for i in range(first, last):
            out[i] = x[i] * scale + i * step
            if shift is not None:
                out[i] += shift
        if calls is not None:
            calls[block] += 1

    return kernel


def run(**changes):
    arguments = {"out": torch.zeros(3), "x": torch.tensor([2.0, 4, 6]), "scale": 0.5, "step": 10} | changes
    arguments = {name: value for name, value in arguments.items() if value is not ...}
    affine().launch(Grid(rows=3, blocks=2), **arguments)
    return arguments["out"].tolist()


def test_a_float_arrives_as_a_float_and_optional_arguments_may_be_left_out():
    assert run() == [1, 12, 23]
    assert run(scale=2, step=-1) == [4, 7, 10]
    assert run(shift=0.25) == [1.25, 12.25, 23.25]
    calls, address = counters(2)
    assert run(calls=address) == [1, 12, 23] and list(calls) == [1, 1]


@pytest.mark.parametrize(
    "x",
    [
        torch.tensor([2.0, 0, 4, 0, 6])[::2],
        torch.tensor([0.0, 2, 4, 6])[1:],
        torch.tensor([2.0, 4, 6], dtype=torch.float16),
        torch._neg_view(torch.tensor([-2.0, -4, -6])),
    ],
    ids=["strided", "sliced", "float16", "negated"],
)
def test_inputs_are_made_readable(x):
    assert run(x=x) == [1, 12, 23]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step": 0.5}, "'step' takes a 64-bit integer, got 0.5"),
        ({"step": 1 << 63}, "'step' takes a 64-bit integer"),
        ({"scale": None}, "'scale' takes a float"),
        ({"shift": torch.ones(3)}, "'shift' takes a float"),
        ({"x": 4096}, "'x' takes a tensor"),
        ({"x": None}, "'x' must not be None"),
        ({"x": torch.arange(3)}, "'x' takes Floats, got torch.int64"),
        ({"calls": torch.zeros(2, dtype=torch.int32)}, "'calls' takes Int64s"),
        ({"scale": ...}, "missing .* 'scale'"),
        ({"shfit": 1.0}, "unexpected keyword argument 'shfit'"),
    ],
)
def test_a_wrong_type_count_or_name_is_an_error(changes, message):
    with pytest.raises(TypeError, match=message):
        run(**changes)


def test_arguments_cannot_be_positional_and_parameters_must_be_annotated():
    with pytest.raises(TypeError, match="positional"):
        affine().launch(Grid(3), torch.zeros(3), 0.5, torch.zeros(3), 1)
    with pytest.raises(TypeError, match="'x' must be annotated"):
        Kernel(lambda: lambda block, first, last, x: None)
    with pytest.raises(TypeError, match="block, first and last"):
        Kernel(lambda: lambda first, last: None)


def test_more_parameters_than_a_cpu_passes_in_registers():
    def many():
        names = ", ".join(f"p{i}: {'float' if i % 2 else 'int'}" for i in range(50))
        body = "; ".join(f"out[{i}] = p{i}" for i in range(50))
        namespace = {"Floats": Floats}
        exec(f"def kernel(block, first, last, {names}, out: Floats): {body}", namespace)
        return namespace["kernel"]

    out, numbers = torch.zeros(50), [i + 0.5 if i % 2 else -i for i in range(50)]
    Kernel(many).launch(Grid(1), out=out, **{f"p{i}": number for i, number in enumerate(numbers)})
    assert out.tolist() == numbers
