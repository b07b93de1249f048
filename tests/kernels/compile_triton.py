"""Compile the Triton kernels for a GPU that need not be there, and print their names.

compile_triton.py 90              the hand-written kernels
compile_triton.py 90 generated    those of typical formulas and their gradients
"""

import sys
from types import SimpleNamespace

import torch
import triton
from oracles import random_pattern
from random_programs import random_sides, results_and_gradients
from triton.backends.compiler import GPUTarget

import sparsegnn
from sparsegnn.kernels import sum_dtype
from sparsegnn.kernels.cuda import BACKEND, probe
from sparsegnn.kernels.interpreter import result_shape

target = GPUTarget("cuda", int(sys.argv[1]), 32)
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
)
run = triton.JITFunction.run
assembly = []


def compile_only(kernel, *args, warmup, **options):
    compiled = run(kernel, *args, warmup=True, **options)
    assert compiled.asm["cubin"] and "tt.atomic" not in compiled.asm["ttir"]
    assembly.append(compiled.asm["ptx"])
    print(compiled.name)


triton.JITFunction.run = compile_only


def hand_written():
    probe.launch_trial(torch.device("cpu"))
    entries = random_pattern(4, 4, 99).structure
    x, values, scale = torch.ones(4, 8, 8), torch.ones(99, 8), torch.ones(4)
    BACKEND.copy_indices(entries.row.long(), entries.col.long(), entries.shape)
    BACKEND.same_indices(entries, entries.row.long(), entries.col.long())
    BACKEND.compress(entries)
    BACKEND.spmm(entries, values, x, scale, scale, x[0])
    BACKEND.spmm_backward(entries, values, x.half(), x.half(), scale, scale)
    BACKEND.extremum(entries, values.double(), x.double(), False)
    BACKEND.gated_spmm(entries, values, x, values, x, x, True)
    BACKEND.gated_sddmm(entries, x, x, values, x, x, False)
    BACKEND.gatv2_scores(entries, x.bfloat16(), x.bfloat16(), x[0], 0.2)
    BACKEND.gatv2_slopes(entries, values, x, x, 0.2)
    BACKEND.head_dots(entries, x.half(), x[:1], x[:1])
    BACKEND.head_dots_backward(x, [x[:1], x[:1]], [x[..., 0], x[..., 0]])
    BACKEND.edge_softmax(entries, values)
    for given in [
        ("dot", x.bfloat16(), x.bfloat16(), x.bfloat16(), None, 0.2, values[:, 0]),
        ("gat", x[..., 0], x[..., 0], x, None, 0.2, values),
        ("gatv2", x.double(), x.double(), None, x[0].double(), 0.2, None),
    ]:
        out, stats = BACKEND.attention(entries, *given, torch.tensor(1), 0.5)
        BACKEND.attention_backward(entries, *given, torch.tensor(1), 0.5, out, stats, out, True)


def generated():
    from test_generated_triton import TYPICAL, case_of

    sides = random_sides(4, 4, 99, "cpu")
    dtypes = {"narrow_map": torch.bfloat16, "gate": torch.float64}
    for name, formula in TYPICAL.items():
        dtype = dtypes.get(name, torch.float32)
        case = case_of(formula, sides, dtype)
        assert BACKEND.generates(case.program)
        grads = [torch.ones(result_shape(output, sides), dtype=dtype) for output in case.program.outputs]
        assembly.clear()
        results_and_gradients(case, BACKEND, sum_dtype(dtype), grads)
        if case.program.outputs[0].kind == "max":  # all its kernels must round alike
            assert not any("fma." in ptx for ptx in assembly)


with sparsegnn.use_backend("reference"):
    generated() if sys.argv[2:] == ["generated"] else hand_written()
