"""Compile the Triton kernels for a GPU that need not be there, and print their names: compile_triton.py 90"""

import sys
from types import SimpleNamespace

import torch
import triton
from oracles import random_pattern
from triton.backends.compiler import GPUTarget

import sparsegnn
from sparsegnn.kernels.cuda import BACKEND, probe

target = GPUTarget("cuda", int(sys.argv[1]), 32)
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
)
run = triton.JITFunction.run


def compile_only(kernel, *args, warmup, **options):
    compiled = run(kernel, *args, warmup=True, **options)
    assert compiled.asm["cubin"] and "tt.atomic" not in compiled.asm["ttir"]
    print(compiled.name)


triton.JITFunction.run = compile_only

probe.launch_trial(torch.device("cpu"))
with sparsegnn.use_backend("reference"):
    entries = random_pattern(4, 4, 99).structure
    x, values, scale = torch.ones(4, 8, 8), torch.ones(99, 8), torch.ones(4)
    BACKEND.spmm(entries, values, x, scale, scale, x[0])
    BACKEND.spmm_backward(entries, values, x.half(), x.half(), scale, scale)
    BACKEND.extremum(entries, values.double(), x.double(), False)
    BACKEND.gated_spmm(entries, values, x, values, x, x, True)
    BACKEND.gated_sddmm(entries, x, x, values, x, x, False)
    BACKEND.gatv2_scores(entries, x.bfloat16(), x.bfloat16(), x[0], 0.2)
    BACKEND.gatv2_slopes(entries, values, x, x, 0.2)
    BACKEND.edge_softmax(entries, values)
    for given in [
        ("dot", x.bfloat16(), x.bfloat16(), x.bfloat16(), None, 0.2, values[:, 0]),
        ("gat", x[..., 0], x[..., 0], x, None, 0.2, values),
        ("gatv2", x.double(), x.double(), None, x[0].double(), 0.2, None),
    ]:
        out, stats = BACKEND.attention(entries, *given, torch.tensor(1), 0.5)
        BACKEND.attention_backward(entries, *given, torch.tensor(1), 0.5, out, stats, out, True)
