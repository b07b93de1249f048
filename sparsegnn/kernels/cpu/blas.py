"""Where our dense kernel is known to beat BLAS, for [rows, inner] @ [inner, width]. Elsewhere torch multiplies."""

import llvmlite.binding

from sparsegnn.kernels.cpu.simd.registers import REGISTER_BYTES

# MKL leaves AVX-512 unused on AMD's CPUs. With AVX2 the two are level there.
IS_LEVEL = REGISTER_BYTES >= 32 and llvmlite.binding.get_host_cpu_name().startswith("znver")
IS_AHEAD = IS_LEVEL and REGISTER_BYTES >= 64

_LEAST_PRODUCT = 1 << 19  # multiply-adds, in whole registers; below that the call costs more than it saves
_LEAST_ROWS = 512
_MOST_WEIGHTS = 1 << 18  # a larger weight leaves the cache, and BLAS does better
_MOST_LEVEL_WEIGHTS = 1 << 14
_LEAST_RESULT = 1 << 20  # numbers, from which a result gains from huge pages
_MOST_SMALL = 1 << 19  # multiply-adds that take less time than the calls which fusing saves


def is_beaten(rows: int, inner: int, width: int) -> bool:
    """For one product."""
    return (
        (IS_AHEAD or (IS_LEVEL and rows * max(inner, width) >= _LEAST_RESULT))
        and rows >= max(4 * width, _LEAST_ROWS)
        and rows * max(inner, 16) * max(width, 16) >= _LEAST_PRODUCT
        and 0 < inner * width <= _MOST_WEIGHTS
    )


def is_beaten_by_fusing(rows: int, inner: int, width: int) -> bool:
    """For products that share a launch, and rows in the cache, with other work."""
    weights = inner * width
    if rows * weights <= _MOST_SMALL or (IS_LEVEL and weights <= _MOST_LEVEL_WEIGHTS):
        return True
    return IS_AHEAD and is_beaten(rows, inner, width)
