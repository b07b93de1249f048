"""Several kernels in one launch. Each takes a run of rows while the one before has left it in the cache.

    chain = Chain(
        stage(scale(8), out=Scratch("scaled", 8), x="x", factor=0.5),
        stage(scale(8), out="out", x=Scratch("scaled", 8), factor="factor"),
    )
    chain.launch(Grid(rows), out=out, x=x, factor=3.0)

A chain compiles nothing of its own. Which kernels run, and where each of their arguments comes from, is decided
once for each set of dtypes and written into a table, which one driver replays.
"""

import struct
from array import array
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core.typing import signature
from numba.extending import intrinsic

from sparsegnn.kernels.cpu.runtime import compiler
from sparsegnn.kernels.cpu.runtime.abi import Parameter
from sparsegnn.kernels.cpu.runtime.kernel import Kernel, Launchable
from sparsegnn.kernels.cpu.runtime.threads import invoke, pointer_to

SCRATCH_BYTES = 96 << 10  # on each thread's stack
_MOST_ARGUMENTS = 64
_RUN_STEP = 6  # the rows that a matrix product takes at once
_CONSTANT, _SCRATCH = 0, -1  # where a word comes from, if not from the launch's word of that number


class Scratch(NamedTuple):
    """A launch's argument with `width` numbers in each row. If it is left out, only a run of rows is kept."""

    name: str
    width: int


class Stage(NamedTuple):
    """A kernel with its arguments: the name of one of the launch's, a `Scratch`, or a number."""

    kernel: Kernel
    arguments: Mapping[str, str | Scratch | float]


def stage(kernel: Kernel, **arguments: str | Scratch | float) -> Stage:
    """A stage. It is skipped in a launch that leaves out an argument which its kernel needs."""
    names = [parameter.name for parameter in kernel.parameters]
    needed = {parameter.name for parameter in kernel.parameters if not parameter.is_optional}
    if len(names) > _MOST_ARGUMENTS or not needed <= arguments.keys() <= set(names):
        raise TypeError(f"the kernel takes {names}, got {list(arguments)}")
    return Stage(kernel, arguments)


class Chain(Launchable):
    """Stages that run in turn on each `run` of a block's rows. Every argument of a launch may be left out.

    `dtype` is that of scratch rows. A run is shortened until they fit.
    """

    def __init__(self, *stages: Stage, run: int = 96, dtype: torch.dtype = torch.float32) -> None:
        self._stages, self._run, self._dtype = stages, run, dtype
        self._tables: list[array[int]] = []
        parameters: dict[str, Parameter] = {}
        for kernel, arguments in stages:
            for parameter in kernel.parameters:
                source = arguments.get(parameter.name)
                if isinstance(source, (str, Scratch)):
                    name = source if isinstance(source, str) else source.name
                    parameters.setdefault(name, Parameter(name, parameter.kind, is_optional=True))
        super().__init__(list(parameters.values()), _driver())

    def specialize(self, given: Mapping[str, Any]) -> int:
        """The table: the run and the number of stages; then each one's address, its count of words, and those."""
        run, places = self._layout(given)
        numbers = {parameter.name: number for number, parameter in enumerate(self.parameters, 1)}
        table = array("q", [run, 0])
        for kernel, arguments in self._stages:
            kinds: dict[str, Any] = {}
            words: list[
                int
            ] = []  # for each: its source, what to add, and what to take off for each earlier row
            for name, kind, _ in kernel.parameters:
                source = arguments.get(name)
                if isinstance(source, Scratch) and source in places:
                    kinds[name] = self._dtype
                    words += _SCRATCH, places[source], source.width * self._dtype.itemsize
                elif isinstance(source, (str, Scratch)):
                    source = source if isinstance(source, str) else source.name
                    kinds[name] = given[source]
                    words += numbers[source], 0, 0
                else:
                    kinds[name] = source
                    bits = struct.pack("=d" if kind is float else "=q", source or 0)
                    words += _CONSTANT, *struct.unpack("=q", bits), 0
            if all(p.is_optional or kinds[p.name] is not None for p in kernel.parameters):
                table[1] += 1
                table.extend([kernel.specialize(kinds), len(kinds), *words])
        self._tables.append(table)
        return table.buffer_info()[0]

    def _layout(self, given: Mapping[str, Any]) -> tuple[int, dict[Scratch, int]]:
        """The length of a run, and where each scratch begins."""
        sources = (source for _, arguments in self._stages for source in arguments.values())
        wanted = dict.fromkeys(x for x in sources if isinstance(x, Scratch) and given[x.name] is None)
        row_bytes = sum(x.width for x in wanted) * self._dtype.itemsize
        run = min(self._run, SCRATCH_BYTES // row_bytes // _RUN_STEP * _RUN_STEP) if row_bytes else self._run
        if not run:
            raise ValueError(f"scratch rows of {row_bytes} bytes are too wide for a chain")
        places, end = {}, 0
        for scratch in wanted:
            places[scratch], end = end, end + run * scratch.width * self._dtype.itemsize
        return run, places


_words_at = pointer_to(types.int64)


@intrinsic(prefer_literal=True)
def _on_stack(typing: Any, size: Any) -> Any:
    """The address of that many bytes. Call it outside loops."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        memory = builder.alloca(ir.ArrayType(ir.IntType(8), size.literal_value))
        memory.align = 64
        return builder.ptrtoint(memory, ir.IntType(64))

    return signature(types.int64, size), emit


def _replay() -> Callable[..., None]:
    argument_bytes = 8 * _MOST_ARGUMENTS

    def drive(block: int, first: int, last: int, words: Any) -> None:
        table, arguments = _words_at(words[0]), _words_at(_on_stack(argument_bytes))
        scratch = _on_stack(SCRATCH_BYTES)
        low = first
        while low < last:
            high, at = min(low + table[0], last), 2
            for _ in range(table[1]):
                kernel, count = table[at], table[at + 1]
                at += 2
                for k in range(count):
                    source = table[at]
                    base = 0 if source == _CONSTANT else scratch if source == _SCRATCH else words[source]
                    arguments[k] = base + table[at + 1] - low * table[at + 2]
                    at += 3
                invoke(kernel, block, low, high, arguments, 0)
            low = high

    return drive


@cache
def _driver() -> int:
    word = types.int64
    return compiler.build(_replay, (), types.void(word, word, word, types.CPointer(word)), from_frame=False)
