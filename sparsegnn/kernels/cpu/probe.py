"""Whether this Numba can compile and run our kernels. They rest on its internals, and on llvmlite's."""

from array import array
from collections.abc import Callable
from typing import no_type_check

import numba
import torch
from llvmlite import ir

from sparsegnn.kernels.cpu.runtime import compiler
from sparsegnn.kernels.cpu.runtime.abi import Address, Floats
from sparsegnn.kernels.cpu.runtime.kernel import kernel_factory
from sparsegnn.kernels.cpu.runtime.threads import Grid
from sparsegnn.kernels.cpu.simd.vector import head_sums, load, store, zeros


@kernel_factory
@no_type_check
def _sum_of_squares() -> Callable[..., None]:
    def kernel(block: int, first: int, last: int, x: Floats) -> None:
        numbers = load(x, 0, zeros(x, 1, 3))
        store(x, 0, head_sums(numbers * numbers))

    return kernel


def _nothing(function: ir.Function) -> None:
    ir.IRBuilder(function.append_basic_block()).ret_void()


def obstacle() -> str | None:
    """Why the CPU kernels cannot run, or None if they can. It uses no tensor, which a mode of torch might wrap."""
    if numba.config.DISABLE_JIT:
        return "NUMBA_DISABLE_JIT is set"
    numbers = array("f", [1, 2, 3])
    try:
        _sum_of_squares().launch(Grid(1), x=Address(numbers.buffer_info()[0], torch.float32))
        compiler.build_ir(_nothing, ())
    except Exception as error:
        return f"Numba {numba.__version__} fails on a trial kernel ({type(error).__name__}: {error})"
    return None if list(numbers) == [14, 2, 3] else f"Numba {numba.__version__} gets a trial kernel wrong"
