# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs
"""Whether Triton can compile for a GPU and launch on it. Being installed does not say so."""

import os
import shutil
import sys

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsegnn.compat import capturing, without_functorch
from sparsegnn.kernels.cuda.launchers import launcher
from sparsegnn.kernels.cuda.tiles import FLAT

_OLDEST_CAPABILITY = (7, 0)  # on older GPUs the compiler may end the process instead of raising


def obstacle(device: torch.device) -> str | None:
    """Why Triton cannot run on this CUDA device, or None if it can."""
    capability = torch.cuda.get_device_capability(device)
    if torch.version.hip is None and capability < _OLDEST_CAPABILITY:
        return f"the GPU's compute capability, {capability[0]}.{capability[1]}, is too old for Triton"
    if not _has_c_compiler():  # the trial alone could pass on a launcher that was cached elsewhere
        return "Triton finds no C compiler (install gcc or clang, or set CC)"
    try:
        _trial(device)
    except Exception as error:  # from the C compiler, the assembler or the driver, each with its own types
        return f"Triton fails on a trial kernel ({type(error).__name__}: {error})"
    return None


def _has_c_compiler() -> bool:
    if sys.platform != "linux" or triton.knobs.build.impl is not None:
        return True
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return any(map(shutil.which, names))


@launcher
def _store(out, value: tl.float64, T: tl.constexpr):
    tl.store(out, tl.full((), value, tl.float64).to(tl.float32))


def launch_trial(device: torch.device) -> Tensor:
    """Store 1 through Triton's dispatch, and then 2 through our replay of it, which rests on Triton's internals."""
    out = torch.empty(1, dtype=torch.float32, device=device)
    for value in 1.0, 2.0:
        _store(FLAT, 1, out=out, value=value)
    return out


def _trial(device: torch.device) -> None:
    # Outside `torch.func`, whose tensors have no address.
    with torch.cuda.device(device), without_functorch():
        out = launch_trial(device)
        if not capturing(out) and out.item() != 2:
            raise RuntimeError("its result is wrong")
