"""The register-blocked matrix product that the dense and the typed kernels share."""

from typing import Any, no_type_check

from numba.extending import register_jitable

from sparsegnn.kernels.cpu.simd.registers import REGISTER_BYTES
from sparsegnn.kernels.cpu.simd.vector import entry_at, fma, load, load_or, store

ROWS = 6  # accumulated at once; with the widest tile they fill the registers
TILE = 64 if REGISTER_BYTES == 64 else 16  # of float32


# fmt: off
@register_jitable(inline="always")
@no_type_check
def add_products(
    tile: Any, top: int, bottom: int, first_term: int, last_term: int,
    out: Any, place: int, out_rows: Any, stride: int, addend: Any, addend_stride: int,
    a: Any, a_place: int, row_step: int, term_step: int, b: Any, b_place: int, b_rows: Any, b_stride: int,
) -> None:
    """One tile of columns of out[r] = addend[r] + the sum of a[r, k] * b[k], for the given rows r and terms k.

    Places are offsets. `out_rows` and `b_rows` renumber the rows of those operands; they and `addend` may be None.
    """
    for r0 in range(top, bottom, ROWS):
        # Past the last row, that row is computed and stored again.
        r1, r2, r3 = min(r0 + 1, bottom - 1), min(r0 + 2, bottom - 1), min(r0 + 3, bottom - 1)
        r4, r5 = min(r0 + 4, bottom - 1), min(r0 + 5, bottom - 1)
        o0, o1, o2 = entry_at(out_rows, r0), entry_at(out_rows, r1), entry_at(out_rows, r2)
        o3, o4, o5 = entry_at(out_rows, r3), entry_at(out_rows, r4), entry_at(out_rows, r5)
        t0 = load_or(addend, place + o0 * addend_stride, tile, tile)
        t1 = load_or(addend, place + o1 * addend_stride, tile, tile)
        t2 = load_or(addend, place + o2 * addend_stride, tile, tile)
        t3 = load_or(addend, place + o3 * addend_stride, tile, tile)
        t4 = load_or(addend, place + o4 * addend_stride, tile, tile)
        t5 = load_or(addend, place + o5 * addend_stride, tile, tile)
        for k in range(first_term, last_term):
            factors = load(b, b_place + entry_at(b_rows, k) * b_stride, tile)
            at = a_place + k * term_step
            t0, t1 = fma(factors, a[r0 * row_step + at], t0), fma(factors, a[r1 * row_step + at], t1)
            t2, t3 = fma(factors, a[r2 * row_step + at], t2), fma(factors, a[r3 * row_step + at], t3)
            t4, t5 = fma(factors, a[r4 * row_step + at], t4), fma(factors, a[r5 * row_step + at], t5)
        store(out, place + o0 * stride, t0)
        store(out, place + o1 * stride, t1)
        store(out, place + o2 * stride, t2)
        store(out, place + o3 * stride, t3)
        store(out, place + o4 * stride, t4)
        store(out, place + o5 * stride, t5)
