"""Running a program: allocate its results, and launch the kernel of each pass."""

import ctypes
import struct
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsegnn.formula import EDGE, SHARED, Expr, Program
from sparsegnn.kernels import dropout
from sparsegnn.kernels.cpu.generated.kernel import ELEMENTS, Layout, generated
from sparsegnn.kernels.cpu.generated.lowering import is_transposed
from sparsegnn.kernels.cpu.generated.passes import Pass, passes
from sparsegnn.kernels.cpu.runtime import compiler, threads
from sparsegnn.kernels.cpu.runtime.abi import ARGUMENTS, KERNEL
from sparsegnn.kernels.cpu.runtime.threads import Grid
from sparsegnn.kernels.cpu.templates.rows import plan, prefetch_limit
from sparsegnn.kernels.entries import Entries
from sparsegnn.kernels.interpreter import result_shape, shaped
from sparsegnn.kernels.results import empty
from sparsegnn.kernels.storage import in_memory

_EDGES_PER_BLOCK = 512
_MOST_BLOCKS = 1024
# Each block has its own part of a shared total, so a large total makes do with fewer blocks.
_PARTIAL_NUMBERS = 1 << 15
_FEWEST_BLOCKS = 64

_NUMPY_TYPES = {torch.float32: np.float32, torch.float64: np.float64}

_Operand = tuple[Tensor, int, Layout]  # with the distance between its rows


def evaluate(
    sides: Sequence[Entries],
    program: Program,
    dtype: torch.dtype,
    scalars: Sequence[float],
    operands: Sequence[Tensor | None],
) -> tuple[Tensor, ...]:
    """`Backend.evaluate`. The rows of `sides[s]` are the indices of side s."""
    if not sides[0].nnz:
        return tuple(empty(result_shape(output, sides), dtype).zero_() for output in program.outputs)
    results: list[Any] = [None] * len(program.outputs)
    readable: dict[Expr, _Operand] = {}
    for launcher in _launchers(program, dtype):
        launcher.run(sides, scalars, operands, readable, results)
    for number, output in enumerate(program.outputs):
        if results[number] is None:  # it has no numbers, so it is in no pass
            results[number] = empty(result_shape(output, sides), dtype)
    return tuple(results)


@lru_cache(maxsize=1024)
def _launchers(program: Program, dtype: torch.dtype) -> list["_Launcher"]:
    return [_Launcher(work, dtype) for work in passes(program, 8 * dtype.itemsize)]


def _readable(node: Expr, x: Tensor | None) -> _Operand:
    """An input's operand as a kernel reads it. One with a row for each edge is too large to copy lightly."""
    assert x is not None
    x = in_memory(x)
    if x.dtype not in ELEMENTS:
        x = x.float()
    if not node.sides and is_transposed(node):
        x = x.t()
    if x.is_contiguous():
        return x, node.size, (x.dtype, None)
    if node.sides:
        x = shaped(node, x)
        stride, *within = x.stride()
        if stride == 0:
            x = x[0].contiguous()
        if stride == 0 or x[0].is_contiguous():
            return x, stride, (x.dtype, None)
        # Strides that exceed the row's would depend on the number of edges, and so would the kernel.
        if EDGE in node.sides and max(within) <= stride:
            return x, stride, (x.dtype, tuple(within))
    return x.contiguous(), node.size, (x.dtype, None)


class _Launcher:
    """A pass, with all that can be decided before its operands are known."""

    def __init__(self, work: Pass, dtype: torch.dtype) -> None:
        self.work, self.dtype = work, dtype
        self.outputs = outputs = work.program.outputs
        self.totals = [place for place, output in enumerate(outputs) if output.side == SHARED]
        self.reduced = [place for place, output in enumerate(outputs) if output.side >= 0]
        total_size = sum(outputs[place].value.size for place in self.totals)
        self.most_blocks = min(max(_PARTIAL_NUMBERS // max(total_size, 1), _FEWEST_BLOCKS), _MOST_BLOCKS)
        # The numbers in a row of each side that is visited out of order.
        self.scattered: Counter[int] = Counter()
        for node in work.inputs:
            self.scattered[node.data[1]] += node.size
        self.scattered[EDGE] += sum(output.value.size for output in outputs if output.side == EDGE)
        del self.scattered[work.side], self.scattered[SHARED]
        # An edge's cost, in features of an SpMM, whose gather and multiply-add are about four nodes.
        self.effort = max(sum(node.size for node in work.program.nodes if node.sides) // 4, 16)

        integers = len(Pass.HEADER) + len(work.indexed) + 2 * len(work.inputs + work.keeps)
        self.words = struct.Struct(f"={ARGUMENTS - KERNEL + integers}q{len(work.scalars)}d{len(outputs)}q")
        self.frame = ctypes.c_int64 * (KERNEL + self.words.size // 8)
        self.kernels: dict[tuple[Layout, ...], int] = {}

    def run(
        self,
        sides: Sequence[Entries],
        scalars: Sequence[float],
        operands: Sequence[Tensor | None],
        readable: dict[Expr, _Operand],
        results: list[Any],
    ) -> None:
        """Put this pass's outputs into `results`. `readable` keeps the copies of operands for the other passes."""
        work = self.work
        indices = [sides[side].row.contiguous() for side in work.indexed]
        words: list[float] = list(map(Tensor.data_ptr, indices))
        layouts: tuple[Layout, ...] = ()
        for node in work.inputs:
            if node not in readable:
                readable[node] = _readable(node, operands[node.data[0]])
            x, stride, layout = readable[node]
            words += x.data_ptr(), stride
            layouts += (layout,)
        for node in work.keeps:
            seed = operands[node.data[0]]
            assert seed is not None
            words += int(seed), dropout.threshold(scalars[node.data[1]])
        words += map(scalars.__getitem__, work.scalars)
        kernel = self.kernels.get(layouts)
        if kernel is None:
            kernel = self.kernels[layouts] = compiler.build_ir(generated, (work, self.dtype, layouts))
        for number, out in zip(work.numbers, self._walk(sides, kernel, words), strict=True):
            results[number] = out

    def _walk(self, sides: Sequence[Entries], kernel: int, words: list[float]) -> list[Tensor]:
        """Launch over the rows, then over the hubs' segments, and merge. `words` describe the operands."""
        work, nnz = self.work, sides[0].nnz
        scattered = 0
        for side, width in self.scattered.items():
            scattered += width * (nnz if side == EDGE else sides[side].shape[0])
        prefetch_below = prefetch_limit(nnz, scattered)
        if work.side == EDGE:
            hubs, walk = None, [0, 0, 0, 0]
            grid = Grid(nnz, min(nnz // _EDGES_PER_BLOCK + 1, self.most_blocks), nnz * self.effort)
        else:
            entries = sides[work.side]
            rows = plan(entries)
            hubs, walk = rows.hubs, [0 if array is None else array.address for array in rows.addresses]
            grid = Grid(
                entries.shape[0], min(rows.blocks, self.most_blocks), rows.cost * self.effort, walk[0]
            )
        segments = 0 if hubs is None else len(hubs.owner)

        outs: list[Any] = []
        targets = []
        for output in self.outputs:
            if output.side == SHARED:  # each block's part, in float64
                outs.append(np.zeros((grid.blocks + segments, output.value.size)))
                targets.append(ctypes.addressof(ctypes.c_char.from_buffer(outs[-1])))
            else:
                outs.append(empty(result_shape(output, sides), self.dtype))
                targets.append(outs[-1].data_ptr())
        self._launch(kernel, grid, *walk, 0, prefetch_below, *words, *targets)

        if hubs is not None:
            parts = {place: empty((segments, *outs[place].shape[1:]), self.dtype) for place in self.reduced}
            for place, part in parts.items():
                targets[place] = part.data_ptr()
            walk = [hubs.starts.data_ptr(), hubs.stops.data_ptr(), *walk[2:], hubs.owner.data_ptr()]
            grid = Grid(segments, segments, grid.work, first_block=grid.blocks)
            self._launch(kernel, grid, *walk, prefetch_below, *words, *targets)
            for place, part in parts.items():
                outs[place][hubs.rows] = hubs.reduce(part, self.outputs[place].kind)
        if self.totals:
            with np.errstate(all="ignore"):
                for place in self.totals:
                    # NumPy adds the blocks in one order, whatever torch's thread count.
                    total = np.add.reduce(outs[place], 0).astype(_NUMPY_TYPES[self.dtype])
                    outs[place] = torch.from_numpy(total.reshape(self.outputs[place].value.shape))
        return outs

    def _launch(self, kernel: int, grid: Grid, *words: float) -> None:
        frame = self.frame()
        self.words.pack_into(
            frame, 8 * KERNEL, kernel, grid.rows, grid.blocks, grid.first_block, grid.starts, *words
        )
        threads.run(frame, grid.blocks, grid.work)
