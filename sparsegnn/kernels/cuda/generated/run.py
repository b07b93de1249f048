"""Launching the kernels of a program."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from sparsegnn.formula import EDGE, SHARED, Program
from sparsegnn.kernels import dropout
from sparsegnn.kernels.cuda.generated.kernel import Kernel, kernels_of
from sparsegnn.kernels.cuda.hubs import merge, parts_for
from sparsegnn.kernels.cuda.tiles import operand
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
    body, inputs = kernel.body, {}
    for slot in body.slots:
        inputs[f"x{slot}"] = tensors[slot]
    for slot, dim in body.strides:
        inputs[f"stride{slot}_{dim}"] = tensors[slot].stride(dim)
    for side in body.sides:
        inputs[f"side{side}"] = operand(sides[side].row)
    for number in body.scalars:
        inputs[f"scalar{number}"] = float(scalars[number])
    for rate in body.rates:
        inputs[f"threshold{rate}"] = dropout.threshold(scalars[rate])
    return inputs


def _run(kernel: Kernel, sides: Sequence[Entries], outs: Sequence[Tensor], arguments: dict[str, Any]) -> None:
    walk, tile = kernel.body.walk, kernel.tile
    work = work_of(sides[walk.side])
    groups = -(-work.size // tile.walkers)
    if kernel.has_totals:
        groups = min(groups, max(_PROGRAMS_WITH_TOTALS // tile.count, 1))
        arguments["size"] = work.size
    totals, merged = [], []
    for number, (_, side, kind) in walk.outputs.items():
        out = outs[number]
        if side == SHARED:
            arguments[f"parts{number}"] = partial_sums = out.new_empty(groups, *out.shape)
            totals.append((out, partial_sums))
            continue
        arguments[f"out{number}"] = out
        if side != EDGE:
            arguments[f"parts{number}"] = parts = parts_for(work, out)
            merged.append((kind, out, parts))
    kernel.launch(
        tile, groups * tile.walkers, segments=work.segments, indices=work.indices, order=work.order,
        **arguments,
    )  # fmt: skip

    for out, partial_sums in totals:
        torch.sum(partial_sums, 0, out=out)
    merged.sort(key=itemgetter(0))  # two results of one kind share a launch
    while merged:
        kind, out, parts = merged.pop()
        second = merged.pop()[1:] if merged and merged[-1][0] == kind else ()
        merge(work, kind, out, parts, *second)
