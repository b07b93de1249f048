"""Launching the kernels of a program."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsegnn.formula import EDGE, SHARED, Program
from sparsegnn.kernels import dropout
from sparsegnn.kernels.cuda.generated.kernel import Kernel, kernels_of
from sparsegnn.kernels.cuda.rows import parts_for, reduce_rows
from sparsegnn.kernels.cuda.tiles import launch, operand
from sparsegnn.kernels.cuda.work import work_of
from sparsegnn.kernels.entries import Entries
from sparsegnn.kernels.interpreter import result_shape, shaped
from sparsegnn.kernels.storage import has_memory

_PROGRAMS_WITH_TOTALS = 1024  # enough to fill a large GPU


def evaluate(
    sides: Sequence[Entries],
    program: Program,
    dtype: torch.dtype,
    scalars: Sequence[float],
    operands: Sequence[Tensor | None],
) -> tuple[Tensor, ...]:
    """`Backend.evaluate`, for a program that `fits`."""
    allocate = torch.empty if sides[0].nnz else torch.zeros
    device = sides[0].row.device
    outs = tuple(allocate(result_shape(x, sides), dtype=dtype, device=device) for x in program.outputs)
    if not sides[0].nnz:
        return outs
    per_edge = {n.data[0]: shaped(n, operands[n.data[0]]) for n in program.inputs if n.data[1] == EDGE}
    strided = frozenset(slot for slot, x in per_edge.items() if _is_read_in_place(x))
    tensors = {slot: per_edge[slot] if slot in strided else operand(operands[slot]) for slot in program.slots}
    for kernel in kernels_of(program, dtype is torch.float64, strided):
        _run(kernel, sides, outs, _inputs(kernel, sides, scalars, tensors))
    return outs


def _is_read_in_place(x: Tensor) -> bool:
    """Whether a per-edge operand is a strided view, such as the gradient of a sum. A copy would be [E, F]."""
    return not x.is_contiguous() and has_memory(x) and not x.is_neg()


def _inputs(
    kernel: Kernel, sides: Sequence[Entries], scalars: Sequence[float], tensors: dict[int, Any]
) -> dict[str, Any]:
    body = kernel.body
    return {
        **{f"x{slot}": tensors[slot] for slot in body.slots},
        **{f"stride{slot}_{dim}": tensors[slot].stride(dim) for slot, dim in body.strides},
        **{f"side{side}": operand(sides[side].row) for side in body.sides},
        **{f"scalar{number}": float(scalars[number]) for number in body.scalars},
        **{f"threshold{rate}": dropout.threshold(scalars[rate]) for rate in body.rates},
    }


def _run(kernel: Kernel, sides: Sequence[Entries], outs: Sequence[Tensor], arguments: dict[str, Any]) -> None:
    walk, tile = kernel.body.walk, kernel.tile
    work = work_of(sides[walk.side])
    groups = -(-work.size // tile.walkers)
    if kernel.has_totals:
        groups = min(groups, max(_PROGRAMS_WITH_TOTALS // tile.count, 1))
        arguments["size"] = work.size
    for number, output in walk.outputs.items():
        out = outs[number]
        if output.side == SHARED:
            arguments[f"parts{number}"] = out.new_empty(groups, *out.shape)
            continue
        arguments[f"out{number}"] = out
        if output.side != EDGE:
            arguments[f"parts{number}"] = parts_for(work, out)
    launch(kernel.function, tile, groups * tile.walkers, kernel.options, **work.arguments(), **arguments)

    for number, (value, side, kind) in walk.outputs.items():
        if side == SHARED:
            torch.sum(arguments[f"parts{number}"], 0, out=outs[number])
        elif side != EDGE and work.hubs is not None:
            parts = arguments[f"parts{number}"].view(-1, value.size)
            reduce_rows(work.hubs, outs[number].view(-1, value.size), None, parts, mode=kind)
