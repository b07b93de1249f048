# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
"""What all kernels share. Blocks have the axes [feature, head, walker, step], of size 1 where constant.

A walker owns one segment and takes `steps` of its entries at a time. Triton deals threads to the first axes
first, so steps lie in one thread's registers: their loads overlap, and summing over them needs no exchange.
"""

import torch
import triton
import triton.language as tl

FEATURE, HEAD, WALKER, STEP = map(tl.constexpr, range(4))

INTERPRETED = triton.knobs.runtime.interpret  # fixed when the kernels are defined
_HAS_PTX = tl.constexpr(not INTERPRETED and torch.version.hip is None)
_MASKED_LOAD = tl.constexpr(
    "{ .reg .pred p; setp.ne.b32 p, $2, 0; mov.b32 $0, 0; @p ld.global.nc.b32 $0, [$1]; }"
)


@triton.jit
def walkers(T: tl.constexpr):
    """The number of each of this program's walkers."""
    return (tl.program_id(0) // T.count).to(tl.int64) * T.walkers + tl.arange(0, T.walkers)[
        None, None, :, None
    ]


@triton.jit
def heads(T: tl.constexpr):
    """The heads that this program handles."""
    return (
        tl.program_id(0) % T.count // T.across * T.head_block
        + tl.arange(0, T.head_block)[None, :, None, None]
    )


@triton.jit
def features(T: tl.constexpr):
    """The features of each head that this program handles."""
    return tl.program_id(0) % T.across * T.width_block + tl.arange(0, T.width_block)[:, None, None, None]


@triton.jit
def segment(segments, T: tl.constexpr):
    """Each walker's row, first position, length and slot."""
    fields = segments + 4 * walkers(T)
    return tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)


@triton.jit
def fetch(at, live, T: tl.constexpr):
    """`tl.load(at, live, 0)` for a block without features.

    Triton gives a load its own layout over the threads, and would then pass whole blocks of features through
    shared memory to match it. Written as an instruction, it runs in the threads that use the result.
    """
    dtype: tl.constexpr = at.dtype.element_ty
    if _HAS_PTX and T.width > 1 and dtype.primitive_bitwidth == 32:
        operands = at.to(tl.int64), live.to(tl.int32)
        found = tl.inline_asm_elementwise(_MASKED_LOAD, "=r,l,r", operands, tl.int32, True, 1)
        found = found.to(dtype, bitcast=True)
    else:
        found = tl.load(at, live, 0)
    return found


@triton.jit
def advance(indices, order, start, length, done, T: tl.constexpr):
    """The next columns and entries of each walker, and which of them exist."""
    step = done + tl.arange(0, T.steps)[None, None, None, :]
    live = step < length
    col = start + step
    entry = col
    if order is not None:
        entry = fetch(order + col, live, T)
    if indices is not None:
        col = fetch(indices + col, live, T)
    return col, entry, live


@triton.jit
def read(x, index, live, h, f, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    """x[index, h, f] of a tensor [*, HEADS, WIDTH], in the dtype of sums; 0 outside it or if not `live`."""
    found = tl.load(
        x + index.to(tl.int64) * (HEADS * WIDTH) + (h * WIDTH + f), live & (h < HEADS) & (f < WIDTH), 0
    )
    return found.to(tl.float64 if found.dtype == tl.float64 else tl.float32)


@triton.jit
def per_head(x, index, live, h, T: tl.constexpr):
    """`read` for a tensor [*, heads]."""
    found = fetch(x + index.to(tl.int64) * T.heads + h, live & (h < T.heads), T)
    return found.to(tl.float64 if found.dtype == tl.float64 else tl.float32)


@triton.jit
def write(x, index, live, h, f, HEADS: tl.constexpr, WIDTH: tl.constexpr, block):
    """Store `block` where `read` with the same arguments loads."""
    tl.store(
        x + index.to(tl.int64) * (HEADS * WIDTH) + (h * WIDTH + f), block, live & (h < HEADS) & (f < WIDTH)
    )


@triton.jit
def deliver(out, parts, row, slot, h, f, HEADS: tl.constexpr, WIDTH: tl.constexpr, block):
    """Write a whole row's result to `out`, and a part of a hub's to its slot."""
    write(out, row, (row >= 0) & (slot < 0), h, f, HEADS, WIDTH, block)
    if parts is not None:
        write(parts, slot, slot >= 0, h, f, HEADS, WIDTH, block)


@triton.jit
def largest(block, live, AXIS: tl.constexpr):
    """The maximum of the `live` numbers along an axis, or NaN if one is NaN, which `tl.max` would skip."""
    block = tl.where(live, block, -float("inf"))
    nans = tl.sum(tl.where(block != block, block, 0), AXIS, keep_dims=True)
    return tl.max(block, AXIS, keep_dims=True) + nans


@triton.jit
def running_max(result, terms, live):
    """The maximum of `result` and the `live` steps of `terms`. It passes NaN on."""
    best = largest(terms, live, -1)
    return tl.where((best > result) | (best != best), best, result)


@triton.jit
def leaky(z, block, slope):
    """`block` times the derivative of leaky_relu at z."""
    return tl.where(z > 0, block, block * slope)


@triton.jit
def gate(values, entry, live, h, own, other, FLIPPED: tl.constexpr, T: tl.constexpr):
    """Where a term won its row's maximum or minimum; see `Backend.extremum`."""
    if values is not None:
        if FLIPPED:
            own = own * per_head(values, entry, live, h, T)
        else:
            other = other * per_head(values, entry, live, h, T)
    return own == other
