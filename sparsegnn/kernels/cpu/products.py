"""Launching SpMM and SDDMM. `Backend` says what each computes."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sparsegnn.kernels.backend import Prepared
from sparsegnn.kernels.cpu.handwritten import products as kernels
from sparsegnn.kernels.cpu.runtime.abi import rounded, written_dtype
from sparsegnn.kernels.cpu.runtime.kernel import Kernel
from sparsegnn.kernels.cpu.runtime.threads import Grid, blocks_for
from sparsegnn.kernels.cpu.templates.rows import grid_of, int32s_of, over_rows, plan, prefetch_limit, walking
from sparsegnn.kernels.cpu.templates.tiles import tiles
from sparsegnn.kernels.cpu.value_cache import in_csr_order, may_keep_in_order
from sparsegnn.kernels.entries import Entries
from sparsegnn.kernels.results import allocator, empty, like_entries, like_rows

Maybe = Tensor | None

# Walking by rows saves a load of the row's features for each entry. That repays a sort, and scattered results,
# only with this many entries in a row, or with features that are this wide and leave the cache.
_DENSE_ROW = 48
_WIDE = 17
_UNCACHED_NUMBERS = 1 << 22
_LEAST_PADDED = 1 << 19  # entries


def _heads_and_width(x: Tensor) -> tuple[int, int]:
    shape = x.shape
    return (1, shape[1]) if len(shape) == 2 else (shape[1], shape[2])


def padding(entries: Entries, x: Tensor) -> int:
    """The zeros to append to x's rows, where each is gathered so often that it pays to keep it within a cache line."""
    shape = x.shape
    if entries.nnz < _LEAST_PADDED or len(shape) != 2 or not 0 < shape[1] < _WIDE or not _is_dense(entries):
        return 0
    return (1 << (shape[1] - 1).bit_length()) - shape[1]


def _is_dense(entries: Entries) -> bool:
    return 2 * entries.nnz >= _DENSE_ROW * sum(entries.shape)


def _launch(entries: Entries, x: Tensor, arguments: dict[str, Any], is_ordered: bool = False) -> None:
    """Launch `kernels.product`, which gathers x."""
    (heads, width), addend = _heads_and_width(x), arguments.get("addend")
    if not width and "dots" in arguments:  # no tile would write them
        arguments["dots"].zero_()
    arguments["addend_stride"] = heads * width if addend is not None and addend.dim() == x.dim() else 0
    over_rows(
        entries, kernels.passes(heads, width, x.dtype), kernels.ROLES, heads * width, arguments, is_ordered
    )


def spmm(
    entries: Entries,
    values: Maybe,
    x: Tensor,
    row_scale: Maybe = None,
    col_scale: Maybe = None,
    addend: Maybe = None,
) -> Tensor:
    """See `Backend.spmm`."""
    if extra := padding(entries, x):
        wider = None if addend is None else pad(addend, (0, extra))
        return spmm(entries, values, pad(x, (0, extra)), row_scale, col_scale, wider)[:, :-extra].clone(
            memory_format=torch.contiguous_format
        )
    out = like_rows(entries, x, written_dtype(x))
    ordered = None if values is None else in_csr_order(entries, values)
    arguments = {
        "out": out, "x": x, "values": values if ordered is None else ordered, "addend": addend,
        "row_scale": row_scale, "col_scale": col_scale,
    }  # fmt: skip
    _launch(entries, x, arguments, is_ordered=values is None or ordered is not None)
    return rounded(out, x)


def sddmm(entries: Entries, a: Tensor, b: Tensor, row_scale: Maybe = None, col_scale: Maybe = None) -> Tensor:
    """See `Backend.sddmm`."""
    dots = like_entries(entries, a)
    if row_scale is None and col_scale is None and (found := _as_given(entries, a)) is not None:
        kernel, grid, arguments = found
        kernel.launch(grid, dots=dots, a=a, b=b, **arguments)
        return dots
    transposed = entries.T
    if plan(transposed).addresses[3] is None:  # walk the side whose results need no scattering
        entries, a, b, row_scale, col_scale = transposed, b, a, col_scale, row_scale
    _launch(
        entries, b, {"dots": dots, "x": b, "sddmm_lhs": a, "row_scale": row_scale, "col_scale": col_scale}
    )
    return dots


def spmm_backward(
    entries: Entries, values: Tensor, x: Tensor, grad: Tensor, row_scale: Maybe, col_scale: Maybe
) -> tuple[Tensor, Tensor]:
    """See `Backend.spmm_backward`."""
    d_values, d_x = like_entries(entries, x), empty(x.shape, written_dtype(x))
    arguments = {
        "out": d_x, "dots": d_values, "x": grad, "values": values, "sddmm_lhs": x,
        "row_scale": col_scale, "col_scale": row_scale,
    }  # fmt: skip
    _launch(entries.T, grad, arguments)
    return d_values, rounded(d_x, x)


@cache
def _is_one_tile(heads: int, width: int, dtype: torch.dtype) -> bool:
    found = tiles(heads, width, dtype)
    return len(found) == 1 and found[0][0].is_whole_row


def _as_given(entries: Entries, a: Tensor) -> tuple[Kernel, Grid, dict[str, Any]] | None:
    """The launch of an SDDMM along the entries as they are given, which needs no sort; or None if that is slower."""
    (heads, width), nnz, nodes = _heads_and_width(a), entries.nnz, sum(entries.shape)
    size = heads * width
    if _is_dense(entries) or (size >= _WIDE and nodes * size >= _UNCACHED_NUMBERS):
        return None
    if not _is_one_tile(heads, width, a.dtype):
        return None
    row, col = int32s_of(entries.row), int32s_of(entries.col)
    arguments = {"row": row, "col": col, "prefetch_below": prefetch_limit(nnz, nodes * size)}
    return (
        kernels.dots_as_given(heads, width),
        Grid(nnz, blocks_for(16 * nnz), 2 * nnz * max(size, 16)),
        arguments,
    )


def prepare_spmm(entries: Entries, values: Maybe, x: Tensor, row_scale: Maybe) -> Prepared | None:
    """`Backend.prepare_spmm` where one launch does it, or None."""
    (heads, width), walk = _heads_and_width(x), plan(entries)
    passes = kernels.passes(heads, width, x.dtype)
    if len(passes) != 1 or walk.hubs is not None or x.dtype is torch.float16 or may_keep_in_order(entries):
        return None
    ((kernel, span),) = passes
    fixed = {"row_scale": row_scale, "addend_stride": 0, **span}
    grid = grid_of(entries, walk, walking(entries, walk, heads * width, fixed, values is None))
    launch = kernel.bound(
        grid, {"out": x.dtype, "values": None if values is None else values.dtype, "x": x.dtype}, fixed
    )
    allocate = allocator((entries.shape[0], *x.shape[1:]), x.dtype)
    return lambda entries, values, x: launch(allocate(), values, x)


def prepare_sddmm(entries: Entries, a: Tensor) -> Prepared | None:
    """`Backend.prepare_sddmm` where the entries are walked as given, or None."""
    found = _as_given(entries, a)
    if found is None:
        return None
    kernel, grid, fixed = found
    launch = kernel.bound(grid, {"dots": a.dtype, "a": a.dtype, "b": a.dtype}, fixed)
    allocate = allocator((entries.nnz, *a.shape[1:-1]), a.dtype)
    return lambda entries, a, b: launch(allocate(), a, b)
