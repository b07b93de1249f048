# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs
"""Whether Triton can compile for a GPU and launch on it. Being installed does not say so."""

import os
import shutil
import sys

import torch
import triton
import triton.language as tl

from sparsegnn.compat import without_functorch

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


@triton.jit
def _store_zero(out):
    tl.store(out, 0.0)


def launch_trial(device: torch.device) -> None:
    """Launch the trial kernel. Triton 3.9 warns unless `enable_fp_fusion` is given."""
    _store_zero[(1,)](torch.empty(1, dtype=torch.float32, device=device), enable_fp_fusion=True)


def _trial(device: torch.device) -> None:
    # Outside `torch.func`, whose tensors have no address.
    with torch.cuda.device(device), without_functorch():
        launch_trial(device)
