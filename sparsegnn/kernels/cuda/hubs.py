# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs
"""The partial results of hubs: room for them, and their merging."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsegnn.kernels.backend import sum_dtype
from sparsegnn.kernels.cuda.blocks import STEP, advance, features, read, running_max, segment, write
from sparsegnn.kernels.cuda.launchers import launcher
from sparsegnn.kernels.cuda.tiles import tile_for
from sparsegnn.kernels.cuda.work import Work


@triton.jit
def _merged(parts, start, length, f, MODE: tl.constexpr, WIDTH: tl.constexpr, T: tl.constexpr):
    sign: tl.constexpr = -1 if MODE == "min" else 1
    first: tl.constexpr = 0 if MODE == "sum" else -float("inf")
    result = tl.full((T.width_block, 1, T.walkers, 1), first, parts.dtype.element_ty)
    done, longest = 0, tl.max(length)
    while done < longest:
        slot, _, live = advance(None, None, start, length, done, T)
        done += T.steps
        terms = read(parts, slot, live, 0, f, 1, WIDTH)
        if MODE == "sum":
            result += tl.sum(terms, STEP, keep_dims=True)
        else:
            result = running_max(result, sign * terms, live)
    return sign * result


@launcher
def _merge(
    segments, out, parts, addend, second, second_parts,
    MODE: tl.constexpr, ADDEND_ROWS: tl.constexpr, WIDTH: tl.constexpr, SECOND_WIDTH: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    row, start, length, _ = segment(segments, T)
    f = features(T)
    result = _merged(parts, start, length, f, MODE, WIDTH, T)
    if addend is not None:
        result += read(addend, row * ADDEND_ROWS, row >= 0, 0, f, 1, WIDTH)
    write(out, row, row >= 0, 0, f, 1, WIDTH, result)
    if second is not None:
        result = _merged(second_parts, start, length, f, MODE, SECOND_WIDTH, T)
        write(second, row, row >= 0, 0, f, 1, SECOND_WIDTH, result)


def parts_for(work: Work, out: Tensor | None) -> Tensor | None:
    """Room for the partial results of hubs."""
    if out is None or work.indices is None:
        return None
    return torch.empty(work.slots, *out.shape[1:], dtype=sum_dtype(out.dtype), device=out.device)


def merge(
    work: Work,
    mode: str,
    out: Tensor,
    parts: Tensor | None,
    second: Tensor | None = None,
    second_parts: Tensor | None = None,
    addend: Tensor | None = None,
) -> None:
    """Fill the hubs' rows of `out` with the "sum", "max" or "min" of their `parts`, plus a contiguous `addend`.

    A `second` result, of any width, shares the launch.
    """
    hubs = work.hubs
    if hubs is None or parts is None:
        return
    width = parts.numel() // work.slots
    second_width = 0 if second_parts is None else second_parts.numel() // work.slots
    _merge(
        tile_for("merge", 1, max(width, second_width), parts.itemsize), hubs.size,
        segments=hubs.segments, out=out, parts=parts, addend=addend, second=second, second_parts=second_parts,
        MODE=mode, ADDEND_ROWS=int(addend is not None and addend.dim() == out.dim()),
        WIDTH=width, SECOND_WIDTH=second_width,
    )  # fmt: skip
